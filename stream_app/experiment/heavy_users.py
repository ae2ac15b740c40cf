"""Bounded user weights for a stream of searches, in constant memory."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats
from stream_app.evaluation.robust import bound_user_weights, compute_user_search_limit
from stream_app.experiment.lift import assign_buckets

MAX_HEAVY_USERS = 8
_COUNTER_SIZE = 1024
_PERIOD_SECONDS = 86400
_MIN_HEAVY_FRACTION, _MIN_HEAVY_FACTOR = 0.01, 3


class HeavyUser(Struct):
    """A user with so many searches that estimates leave out the user's whole bucket, earlier searches included."""

    user_id: str | None  # None once the user has been erased
    bucket: int
    fraction: float  # of the searches of the day
    seen_at: float


class UserSearchCounter(Struct):
    """A Misra-Gries summary of one day's searches by randomization unit. It stores checksums, not ids.

    A count is too low by at most 1/1024 of the day's searches.
    """

    counts: dict[int, int] = {}
    search_count: int = 0
    has_overflowed: bool = False
    started_at: float = 0.0

    def count_searches(self, unit_ids: Sequence[str], now: float) -> tuple[Floats, list[HeavyUser]]:
        """Count a search of each of `unit_ids`. Return their weights [search], and the heavy users among them."""
        if now > self.started_at + _PERIOD_SECONDS:
            self.counts, self.search_count, self.has_overflowed, self.started_at = {}, 0, False, now
        checksums = [zlib.crc32(unit_id.encode()) for unit_id in unit_ids]
        counts = Counter(self.counts)
        counts.update(checksums)
        self.search_count += len(unit_ids)
        untracked_count = max(0, _COUNTER_SIZE - len(counts)) if self.has_overflowed else 0
        search_limit = compute_user_search_limit([*counts.values(), *[1] * untracked_count])
        search_counts = np.array([counts[checksum] for checksum in checksums], np.float64)

        threshold = max(_MIN_HEAVY_FACTOR * search_limit, _MIN_HEAVY_FRACTION * self.search_count)
        heavy_counts = {
            unit_id: count for unit_id, count in zip(unit_ids, search_counts, strict=True) if count > threshold
        }
        heavy_users = [
            HeavyUser(user_id, int(assign_buckets([user_id])[0]), float(count / self.search_count), now)
            for user_id, count in heavy_counts.items()
        ]

        decrement = sorted(counts.values())[-_COUNTER_SIZE - 1] if len(counts) > _COUNTER_SIZE else 0
        self.counts = {checksum: count - decrement for checksum, count in counts.items() if count > decrement}
        self.has_overflowed |= decrement > 0
        return bound_user_weights(search_counts, search_limit), heavy_users


def merge_heavy_users(known: Sequence[HeavyUser], latest: Sequence[HeavyUser], min_time: float) -> list[HeavyUser]:
    """Return the heaviest of the `known` and the `latest` heavy users that were seen after `min_time`."""
    by_user = {(user.user_id, user.bucket): user for user in (*known, *latest) if user.seen_at > min_time}
    by_recency = sorted(
        by_user.values(), key=lambda user: (user.seen_at // _PERIOD_SECONDS, user.fraction), reverse=True
    )
    return by_recency[:MAX_HEAVY_USERS]
