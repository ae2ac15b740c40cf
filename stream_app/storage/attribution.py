"""Attribution of outcomes that name a user and an item, but no search.

Such an outcome is credited to the user's last search at or before it that showed the item. Searches and outcomes
arrive by different topics, so it first waits in a sorted set until the journal has caught up with it.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import batched

from msgspec import Struct

from stream_app.messages.outcome_decoder import Outcome
from stream_app.messages.user_ids import hash_user_id
from stream_app.storage.journal import EARLY_OUTCOME_SECONDS, READ_BATCH_SIZE, Journal
from stream_app.storage.journal_entries import UserIndexMember
from stream_app.storage.records import RecordFormat

_MAX_SEARCHES_OF_A_USER = 200  # an outcome is compared with this many of the user's latest searches
_USER_HASH_LENGTH = len(hash_user_id(""))
_PENDING_BYTES, _PENDING_FRACTION = 250, 0.1  # the size of a pending outcome, and their limit in JUGGLER_JOURNAL_BYTES
_RETRY_FACTOR = 3


class _PendingOutcome(Struct, array_like=True):
    item_id: str
    type: str
    value: float | None
    timestamp: float | None  # the message's own
    received_at: float


_PENDING_FORMAT = RecordFormat("An unattributed outcome", _PendingOutcome, version=1)


class OutcomeAttributor:
    """All methods block, are idempotent, and raise RedisUnavailableError."""

    def __init__(self, journal: Journal, attribution_days: float) -> None:
        self._max_age_seconds = attribution_days * 86_400
        self._journal, self._store, self._settings = journal, journal.store, journal.store.settings
        self._key = journal.build_key("unattributed")
        # A search reaches the journal after it is ranked. This allows for that, and leaves time to count the outcome.
        self._delay_seconds = min(self._settings.max_age, self._settings.outcome_wait / 2)

    def add_outcomes(self, outcomes: Sequence[tuple[Outcome, float]], now: float) -> None:
        """Queue `outcomes`, each with the time at which it reached Kafka. Those past the queue's limit are counted."""
        for chunk in batched(outcomes, READ_BATCH_SIZE, strict=False):
            members = {
                hash_user_id(outcome.user_id or "").encode()
                + _PENDING_FORMAT.encode(
                    _PendingOutcome(outcome.item_id, outcome.type, outcome.value, outcome.timestamp, received_at)
                ): now + self._delay_seconds
                for outcome, received_at in chunk
            }
            with self._store.open_client() as client:
                is_full = client.zcard(self._key) * _PENDING_BYTES > _PENDING_FRACTION * self._settings.journal_bytes
                if not is_full:
                    client.zadd(self._key, members, nx=True)
                    client.pexpire(self._key, round(self._settings.journal_window * 1000))
            self._journal.count_outcomes("unattributed", len(chunk) * is_full)

    def attribute_due_outcomes(self) -> bool:
        """Credit the queued outcomes that the watermark has passed, and return whether there were any.

        An outcome that matches no search is retried with backoff, for as long as any outcome waits for its search.
        """
        watermark = self._journal.get_watermark()
        with self._store.open_client() as client:
            members: list[bytes] = client.zrangebyscore(self._key, "-inf", watermark, 0, READ_BATCH_SIZE)
        if not members:
            return False
        pending = {member: _PENDING_FORMAT.decode(member[_USER_HASH_LENGTH:]) for member in members}
        search_ids = self._find_searches(pending)
        attributed = [
            Outcome(search_ids[member], outcome.item_id, outcome.type, value=outcome.value)
            for member, outcome in pending.items()
            if member in search_ids
        ]
        self._journal.add_outcomes(attributed, watermark)
        retry_times = {
            member: watermark + max(1, _RETRY_FACTOR * age)
            for member, outcome in pending.items()
            if member not in search_ids and (age := watermark - outcome.received_at) < EARLY_OUTCOME_SECONDS
        }
        with self._store.open_client() as client:
            if retry_times:
                client.zadd(self._key, retry_times, xx=True)
            if finished_members := pending.keys() - retry_times.keys():
                client.zrem(self._key, *finished_members)
        self._journal.count_outcomes("unattributed", len(finished_members) - len(attributed))
        return True

    def _find_searches(self, pending: dict[bytes, _PendingOutcome]) -> dict[bytes, str]:
        """Return the id of the search to credit, for each of the `pending` outcomes that has one."""
        with self._store.open_client() as client:
            pipeline = client.pipeline(transaction=False)
            for member in pending:
                prefix = UserIndexMember.get_prefix(member[:_USER_HASH_LENGTH].decode())
                pipeline.zrevrangebylex(
                    self._journal.build_key("users"), f"({prefix}~", f"[{prefix}", 0, _MAX_SEARCHES_OF_A_USER
                )
            replies = pipeline.execute()
        candidates = {
            member: entry_ids
            for (member, outcome), reply in zip(pending.items(), replies, strict=True)
            if (entry_ids := _select_candidates(outcome, map(UserIndexMember.decode, reply), self._max_age_seconds))
        }
        search_ids = {}
        while candidates:  # each round tries every outcome's latest remaining search
            searches = self._journal.fetch_searches(list({entry_ids[-1] for entry_ids in candidates.values()}))
            for member, entry_ids in candidates.items():
                search = searches.get(entry_ids.pop())
                if search and pending[member].item_id in search.get_positions():
                    search_ids[member] = search.first_record.search_id
            candidates = {member: ids for member, ids in candidates.items() if ids and member not in search_ids}
        return search_ids


def _select_candidates(outcome: _PendingOutcome, searches: Iterable[UserIndexMember], max_age: float) -> list[str]:
    """Return the entries of `searches` in the `max_age` seconds before `outcome`, the latest last.

    The messages' own timestamps are compared if both have one, and otherwise their times of receipt.
    """
    ages = []
    for search in searches:
        if outcome.timestamp is None or math.isnan(search.timestamp):
            age = round(outcome.received_at - search.received_at, 3)
        else:
            age = outcome.timestamp - search.timestamp
        if 0 <= age <= max_age:
            ages.append((-age, search.received_at, search.entry_id))
    return [entry_id for _, _, entry_id in sorted(ages)]
