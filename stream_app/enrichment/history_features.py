"""History features: how each item of a search compares with the items that its user had outcomes on.

Every feature is 0 for a user without history, and shrinks toward 0 for a short one.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from stream_app.batch import Batch, CategoryLists, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.jit.kernel import kernel, kernel_helper

type Column = Floats | CategoryLists

_PRIOR_SQUARED_NORM = 4.0  # added to the squared norm of a user's category counts
_PRIOR_ITEM_COUNT = 5.0  # added to the length of a user's history


def compute_history_features(
    definition: Definition, batch: Batch, histories: Sequence[Sequence[str]], history_columns: Mapping[str, Column]
) -> Floats:
    """Return [feature, item] in the order of `list_history_features`, rounded to float32.

    `histories` has the distinct item ids of each search's history. `history_columns` has, for each history field,
    the values of all those items, concatenated.
    """
    features = np.zeros((2 + 2 * len(history_columns), len(batch.item_ids)))
    history_sizes = np.array([len(history) for history in histories], np.int64)
    history_offsets = np.append(0, np.cumsum(history_sizes))
    features[0] = history_sizes.repeat(batch.sizes)
    for history, (start, stop) in zip(histories, pairwise(batch.offsets.tolist()), strict=True):
        if history and not (item_ids := set(history)).isdisjoint(
            search_item_ids := batch.item_ids[start:stop].tolist()
        ):
            features[1, start:stop] = [item_id in item_ids for item_id in search_item_ids]
    for index, name in enumerate(definition.history.fields):
        output, history_column = features[2 + 2 * index : 4 + 2 * index], history_columns[name]
        column = batch.items[list(definition.items).index(name)].copy()
        if isinstance(history_column, CategoryLists):
            lists = batch.item_lists[name]
            history_lists = history_column.offsets[history_offsets], history_column.codes
            _compare_categories(batch.offsets, lists.offsets, lists.codes, *history_lists, output)
        elif definition.items[name] == "category":
            code_offsets = np.arange(len(column) + 1)
            _compare_categories(batch.offsets, code_offsets, column, history_offsets, history_column.copy(), output)
        else:
            _compare_numbers(batch.offsets, column, history_offsets, history_column.copy(), output)
    return features.astype(np.float32).astype(np.float64)


@kernel_helper
def find_hash_slot(keys: Floats, code: float) -> int:
    """Return the slot of the category `code` in the open-addressing table `keys`, or the empty slot where it belongs.

    The length of `keys` is a power of 2, and an empty slot is negative. Codes are hashes already.
    """
    mask = len(keys) - 1
    slot = int(code) & mask
    while (keys[slot] != code) & (keys[slot] >= 0):
        slot = (slot + 1) & mask
    return slot


@kernel
def _compare_categories(
    offsets: Ints, code_offsets: Ints, codes: Floats, history_offsets: Ints, history_codes: Floats, output: Floats
) -> None:
    """Write each item's cosine with the history's category counts, and the fraction of its categories in them."""
    for search in range(len(offsets) - 1):
        history = history_codes[history_offsets[search] : history_offsets[search + 1]]
        if len(history):
            slot_count = 64
            while slot_count < 4 * len(history):
                slot_count *= 2
            keys, counts = np.full(slot_count, -1.0), np.zeros(slot_count)
            norm = _count_categories(history, keys, counts)
            _match_categories(offsets[search], offsets[search + 1], code_offsets, codes, keys, counts, norm, output)


@kernel_helper
def _count_categories(codes: Floats, keys: Floats, counts: Floats) -> float:
    """Count `codes` into the table (`keys`, `counts`), and return the regularized norm of the counts."""
    squared_norm = _PRIOR_SQUARED_NORM
    for code in codes:
        if code == code:
            slot = find_hash_slot(keys, code)
            squared_norm += 2 * counts[slot] + 1
            keys[slot] = code
            counts[slot] += 1
    return float(np.sqrt(squared_norm))


@kernel_helper
def _match_categories(
    start: int, stop: int, code_offsets: Ints, codes: Floats, keys: Floats, counts: Floats, norm: float, output: Floats
) -> None:
    for item in range(start, stop):
        product, match_count, code_count = 0.0, 0.0, code_offsets[item + 1] - code_offsets[item]
        for index in range(code_offsets[item], code_offsets[item + 1]):
            if codes[index] == codes[index]:
                count = counts[find_hash_slot(keys, codes[index])]
                product += count
                match_count += count > 0
        if match_count:
            output[0, item] = product / (np.sqrt(code_count) * norm)
            output[1, item] = match_count / code_count


@kernel
def _compare_numbers(
    offsets: Ints, values: Floats, history_offsets: Ints, history_values: Floats, output: Floats
) -> None:
    """Write the product and the closeness of each item's percentile and the history's mean percentile.

    Percentiles are among the values of the search, from −0.5 to 0.5.
    """
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        total, count = 0.0, 0.0
        for value in history_values[history_offsets[search] : history_offsets[search + 1]]:
            if value == value:
                total += _compute_percentile(values[start:stop], value)
                count += 1
        confidence = count / (count + _PRIOR_ITEM_COUNT)
        for item in range(start, stop if count else start):
            if values[item] == values[item]:
                percentile = _compute_percentile(values[start:stop], values[item])
                output[0, item] = confidence * percentile * total / count
                output[1, item] = confidence * (0.25 - abs(percentile - total / count))


@kernel_helper
def _compute_percentile(values: Floats, value: float) -> float:
    balance, count = 0, 0
    for index in range(len(values)):
        balance += int(values[index] < value) - int(values[index] > value)
        count += values[index] == values[index]
    return balance / (2 * max(count, 1))
