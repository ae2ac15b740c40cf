"""A hash table from item ids to row numbers, in one array.

It stores the key of each id, not the id: a quarter of a dict's memory, and no pointers to follow in a lookup.
"""

from typing import NoReturn

import numpy as np

from stream_app.batch import Ints
from stream_app.jit.kernel import kernel, kernel_helper, prefetch

NO_ROW = 0
_KEY, _ROW = range(2)
_EMPTY_KEY = 0
_MIN_CAPACITY = 1024
_PREFETCH_DISTANCE = 24  # keys


class RowIndex:
    """Maps the keys of `hash_ids` to positive rows, by linear probing."""

    def __init__(self) -> None:
        self.table = np.zeros((_MIN_CAPACITY, 2), np.int64)
        self._max_used_count = 0  # an upper bound on the entries with a key, those of deleted ids included

    def __reduce__(self) -> NoReturn:
        raise TypeError("a catalog cannot be pickled; load it in each process, or fork after loading it")

    def get_rows(self, keys: Ints) -> Ints:
        """Return the row of each of `keys`, or NO_ROW."""
        return _get_rows(self.table, keys)

    def set_rows(self, keys: Ints, rows: Ints) -> None:
        """Map `keys` to `rows`. NO_ROW deletes a key."""
        if 3 * (self._max_used_count + len(keys)) > 2 * len(self.table):
            is_live = self.table[:, _ROW] != NO_ROW
            live_keys, live_rows = self.table[is_live, _KEY], self.table[is_live, _ROW]
            self._max_used_count = len(live_keys)
            capacity = max(_MIN_CAPACITY, 1 << (2 * (len(live_keys) + len(keys))).bit_length())
            self.table = np.zeros((capacity, 2), np.int64)
            _set_rows(self.table, live_keys, live_rows)
        self._max_used_count += len(keys)
        _set_rows(self.table, keys, rows)


@kernel_helper
def _find_entry(table: Ints, key: int) -> int:
    """Return the index of the entry that has `key`, or of the empty one that it would take."""
    mask = len(table) - 1
    index = key & mask
    while table[index, _KEY] != key and table[index, _KEY] != _EMPTY_KEY:
        index = (index + 1) & mask
    return index


@kernel
def _get_rows(table: Ints, keys: Ints) -> Ints:
    rows = np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        prefetch(table, 2 * (keys[min(index + _PREFETCH_DISTANCE, len(keys) - 1)] & (len(table) - 1)))
        rows[index] = table[_find_entry(table, keys[index]), _ROW]
    return rows


@kernel
def _set_rows(table: Ints, keys: Ints, rows: Ints) -> None:
    for index in range(len(keys)):
        key = keys[index]
        entry = _find_entry(table, key)
        table[entry, _KEY], table[entry, _ROW] = key, rows[index]
