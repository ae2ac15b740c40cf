"""Selection of the ranked searches that go to the journal."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from stream_app.batch import Ints
from stream_app.storage.served_record import compute_sampling_hashes

# The token bucket that applies while the journal's sample rate is unknown.
BURST_SEARCHES = 5000
SEARCHES_PER_SECOND = 250


class JournalSampler:
    """Samples by a hash of the search id, which is independent of the search's arm and outcomes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        #: The fraction of searches that the journal has capacity for, or None while no journal is known.
        self.sample_rate: float | None = None
        self._clock = clock
        self._token_count, self._refilled_at = float(BURST_SEARCHES), clock()

    def select_searches(self, search_ids: Sequence[str]) -> Ints:
        """Return the ascending indices of the `search_ids` that are in the sample."""
        if self.sample_rate is not None:
            if self.sample_rate >= 1:
                return np.arange(len(search_ids))
            return np.flatnonzero(compute_sampling_hashes(search_ids) < self.sample_rate)
        now = self._clock()
        self._token_count = min(BURST_SEARCHES, self._token_count + SEARCHES_PER_SECOND * (now - self._refilled_at))
        self._refilled_at = now
        if self._token_count < 1:
            return np.arange(0)
        selected = np.sort(np.argsort(compute_sampling_hashes(search_ids))[: int(self._token_count)])
        self._token_count -= len(selected)
        return selected
