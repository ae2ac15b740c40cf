"""Ranks of values within their search, and sorting by score."""

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.jit.simd import VECTOR_WIDTH, fill, load, store, where

_MAX_PAIRWISE_SIZE = 192  # up to this item count, comparing all pairs with SIMD is faster than sorting
_RUN_LENGTH = 32


@kernel_helper
def get_max_item_count(offsets: Ints) -> int:
    """Return the item count of the longest search."""
    size = 0
    for search in range(len(offsets) - 1):
        size = max(size, offsets[search + 1] - offsets[search])
    return size


@kernel
def allocate_scratch(offsets: Ints) -> Floats:
    """Return the `scratch` argument of `count_lower_and_higher`, large enough for any of these searches."""
    return np.zeros((7, get_max_item_count(offsets) + 2 * VECTOR_WIDTH))


@kernel_helper
def _count_lower_pairwise(values: Floats, size: int, lower_counts: Floats) -> None:
    """Reads and writes up to two vectors past `size`. Two rows at a time keep the adders busy."""
    for row in range(0, (size + VECTOR_WIDTH - 1) // VECTOR_WIDTH, 2):
        first, second, first_counts, second_counts = load(values, row), load(values, row + 1), fill(0.0), fill(0.0)
        for other in range(np.uint64(size)):
            first_counts += where(first > values[other], 1.0, 0.0)
            second_counts += where(second > values[other], 1.0, 0.0)
        store(lower_counts, row, first_counts)
        store(lower_counts, row + 1, second_counts)


@kernel_helper
def _merge_runs(
    keys: Floats, items: Floats, start: int, middle: int, stop: int, out_keys: Floats, out_items: Floats
) -> None:
    left, right = start, middle
    for index in range(start, stop):
        from_right = (left >= middle) | ((right < stop) & (keys[right] < keys[left]))
        source = right if from_right else left
        out_keys[index], out_items[index] = keys[source], items[source]
        right += from_right
        left += 1 - from_right


@kernel_helper
def _count_by_sorting(values: Floats, scratch: Floats) -> None:
    lower_counts, higher_counts = scratch[0], scratch[1]
    keys, items, out_keys, out_items = scratch[2], scratch[3], scratch[4], scratch[5]
    size = 0
    for item in range(len(values)):
        if values[item] == values[item]:
            out_keys[size], out_items[size] = values[item], item
            size += 1
    tie_counts = higher_counts
    for start in range(0, size, _RUN_LENGTH):  # sort short runs by counting, then merge them
        run_length = min(_RUN_LENGTH, size - start)
        _count_lower_pairwise(out_keys[start:], run_length, lower_counts)
        tie_counts[:run_length] = 0
        for item in range(run_length):
            rank = int(lower_counts[item])
            index = start + rank + int(tie_counts[rank])
            tie_counts[rank] += 1
            keys[index], items[index] = out_keys[start + item], out_items[start + item]
    width = _RUN_LENGTH
    while width < size:
        for start in range(0, size, 2 * width):
            middle, stop = min(start + width, size), min(start + 2 * width, size)
            _merge_runs(keys, items, start, middle, stop, out_keys, out_items)
        keys, items, out_keys, out_items = out_keys, out_items, keys, items
        width *= 2
    start = 0
    for stop in range(1, size + 1):
        if stop == size or keys[stop] != keys[start]:
            for index in range(start, stop):
                lower_counts[int(items[index])], higher_counts[int(items[index])] = start, size - stop
            start = stop


@kernel_helper
def count_lower_and_higher(values: Floats, scratch: Floats) -> None:
    """For each of `values` that is not NaN, count the lower ones into `scratch[0]` and the higher into `scratch[1]`."""
    if len(values) > _MAX_PAIRWISE_SIZE:
        _count_by_sorting(values, scratch)
        return
    size, lower_counts, higher_counts, padded, tie_counts = len(values), scratch[0], scratch[1], scratch[2], scratch[3]
    present_count = 0
    for item in range(size):
        padded[item], tie_counts[item] = values[item], 0.0
        present_count += values[item] == values[item]
    _count_lower_pairwise(padded, size, lower_counts)
    for item in range(size):  # equal values, and only those, have equal counts
        tie_counts[np.uint64(int(lower_counts[item]))] += values[item] == values[item]
    for item in range(size):
        higher_counts[item] = present_count - lower_counts[item] - tie_counts[np.uint64(int(lower_counts[item]))]


@kernel
def compute_centered_ranks(offsets: Ints, items: Floats, field_indices: Ints) -> Floats:
    """Return [field, item]: the count of lower values in the item's search, minus the count of higher ones.

    A missing value gives NaN. Only the rows at `field_indices` are initialized.
    """
    centered_ranks, scratch = np.empty_like(items), allocate_scratch(offsets)
    for field in field_indices:
        _write_centered_ranks(offsets, items[field], scratch, centered_ranks[field])
    return centered_ranks


@kernel_helper
def _write_centered_ranks(offsets: Ints, values: Floats, scratch: Floats, out: Floats) -> None:
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        search_values, search_out = values[start:stop], out[start:stop]
        count_lower_and_higher(search_values, scratch)
        for item in range(len(search_values)):
            centered_rank = scratch[0, item] - scratch[1, item]
            search_out[item] = centered_rank if search_values[item] == search_values[item] else np.nan


@kernel
def compute_weighted_scores(
    offsets: Ints, terms: Floats, mirrored_terms: Floats, weights: Floats, weight_indices: Ints
) -> Floats:
    """Return [item]: the weighted sum of `terms` [term, item], where search `s` uses `weights[weight_indices[s]]`.

    A term that has a row in `mirrored_terms` adds the lower of its two products; see `Constraints`.
    """
    scores = np.zeros(terms.shape[1])
    for search in range(len(offsets) - 1):
        start, stop = np.uint64(offsets[search]), np.uint64(offsets[search + 1])
        for term in range(len(terms)):
            weight = weights[weight_indices[search], term]
            if term < len(mirrored_terms):
                for item in range(start, stop):
                    scores[item] += min(weight * terms[term, item], weight * mirrored_terms[term, item])
            else:
                for item in range(start, stop):
                    scores[item] += weight * terms[term, item]
    return scores


@kernel
def sort_by_score(offsets: Ints, scores: Floats) -> Ints:
    """Return [item]: item indices by descending score, search by search, with no rules. Ties keep arrival order."""
    order, scratch = np.empty(len(scores), np.int64), allocate_scratch(offsets)
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        sort_search(scores[start:stop], start, scratch, order[start:stop])
    return order


@kernel_helper
def sort_search(scores: Floats, start: int, scratch: Floats, out: Ints) -> None:
    """Write to `out` the indices of `scores`, plus `start`, by descending score. The sort is stable; NaN is last."""
    size, higher_counts, tie_counts = len(scores), scratch[1], scratch[2]
    keys, is_sorted = scratch[6], True
    for item in range(size):
        keys[item] = scores[item] if scores[item] == scores[item] else -np.inf
    for item in range(1, size):
        is_sorted &= keys[item - 1] >= keys[item]
    if is_sorted:  # as default scores usually are
        for item in range(size):
            out[item] = start + item
        return
    if size > _MAX_PAIRWISE_SIZE:
        _count_by_sorting(keys[:size], scratch)
    else:
        for item in range(size):
            keys[item] = -keys[item]
        _count_lower_pairwise(keys, size, higher_counts)
    tie_counts[:size] = 0
    for item in range(size):
        rank = np.uint64(int(higher_counts[item]))
        out[rank + np.uint64(int(tie_counts[rank]))] = start + item
        tie_counts[rank] += 1
