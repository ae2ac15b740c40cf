"""Last-touch attribution of outcomes that have a user and no search id."""

from collections.abc import Iterable

import numpy as np

from stream_app.batch import Floats, Ints


def attribute_outcomes(
    keys: Ints, timestamps: Floats, impressions: Iterable[tuple[Ints, Ints]], search_timestamps: Floats, max_age: float
) -> Ints:
    """Return [outcome]: the index of the last search at or before it that showed its item to its user, or -1.

    `keys` and `timestamps` are [outcome]; a key identifies a (user, item) pair. `impressions` has blocks of
    (keys, search indices). `search_timestamps` is [search], ascending after any NaN. The search is at most
    `max_age` seconds older, unless its timestamp or the outcome's is NaN.
    """
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    stride = len(search_timestamps) + 1
    candidates = [np.array([-1])]  # key index * stride + search index
    for impression_keys, searches in impressions:
        indices = np.minimum(np.searchsorted(distinct_keys, impression_keys), len(distinct_keys) - 1)
        candidates.append((indices * stride + searches)[distinct_keys[indices] == impression_keys])
    sorted_candidates = np.sort(np.concatenate(candidates))
    earlier_counts = np.searchsorted(
        np.nan_to_num(search_timestamps, nan=-np.inf), np.nan_to_num(timestamps, nan=np.inf), side="right"
    )
    last = sorted_candidates[np.searchsorted(sorted_candidates, key_indices * stride + earlier_counts) - 1]
    is_match = last >= key_indices * stride
    searches = np.where(is_match, last % stride, 0)
    return np.where(is_match & ~(timestamps - search_timestamps[searches] > max_age), searches, -1)
