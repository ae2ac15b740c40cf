"""The catalog: item fields in memory, looked up by item id."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from stream_app.batch import Batch, Bools, CategoryLists, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.enrichment.row_index import NO_ROW, RowIndex
from stream_app.jit.kernel import kernel, prefetch
from stream_app.messages.catalog_decoder import CatalogUpdate
from stream_app.messages.item_keys import get_item_keys, hash_ids

_MIN_CAPACITY = 1024
_PREFETCH_DISTANCE = 12  # items


class CatalogColumns(NamedTuple):
    """Some items' catalog fields, in the representation of `Batch`."""

    values: Floats  # [catalog field, item]
    item_lists: dict[str, CategoryLists]  # one entry for each `categories` field
    known: Bools  # [item]: whether the catalog has the item


class Catalog:
    """The values of `definition.catalog.fields` for each item id. Not thread-safe.

    Memory is proportional to the current items: rows, list entries and labels that are no longer used are reclaimed.
    """

    def __init__(self, definition: Definition) -> None:
        self.fields = definition.catalog.fields
        self.labels: dict[float, str] = {}
        self._batch_rows = np.array([list(definition.items).index(name) for name in self.fields], np.int64)
        kinds = [definition.items[name] for name in self.fields]
        self._category_columns = [column for column, kind in enumerate(kinds) if kind == "category"]
        list_columns = [column for column, kind in enumerate(kinds) if kind == "categories"]
        self._lists = {column: _ListColumn(column, len(kinds) + index) for index, column in enumerate(list_columns)}
        self._index = RowIndex()
        self._row_count = 1
        self._free_rows: list[int] = []
        # [row, field]: one item's values are adjacent. NO_ROW is all NaN, so an unknown id needs no branch.
        # A `categories` field has its list's length there, and the start of its codes in one more column.
        self._values = np.full((1, len(self.fields) + len(self._lists)), np.nan)
        self._max_label_count = _MIN_CAPACITY
        self._merged_labels: ChainMap[float, str] = ChainMap({}, self.labels)

    def __len__(self) -> int:
        return self._row_count - 1 - len(self._free_rows)

    def __contains__(self, item_id: str) -> bool:
        return bool(self.find_known([item_id])[0])

    @property
    def byte_count(self) -> int:
        """The memory of the arrays. Each entry of `labels` costs about 150 bytes more."""
        return (
            self._values.nbytes + self._index.table.nbytes + sum(lists.codes.nbytes for lists in self._lists.values())
        )

    def warm_up(self) -> None:
        """Compile every kernel that a catalog calls."""
        no_rows = np.zeros(0, np.int64)
        self.delete([])
        _ListColumn(0, 0).read_lists(self._values, no_rows)
        _fill_missing_values(np.zeros((0, 0)), no_rows, self._values, no_rows)

    def find_known(self, item_ids: Sequence[str]) -> Bools:
        """Return [item]: whether the catalog has each of `item_ids`."""
        known: Bools = self._find_rows(item_ids) != NO_ROW
        return known

    def apply_update(self, update: CatalogUpdate) -> None:
        """Upsert and delete the items of `update`."""
        self.delete(update.deleted_ids)
        self.upsert(update.item_ids, update.items, update.labels, update.item_lists)

    def upsert(
        self,
        item_ids: Sequence[str],
        values: Floats,
        labels: Mapping[float, str],
        item_lists: Mapping[str, CategoryLists] | None = None,
    ) -> None:
        """Insert the items `item_ids`, or replace all their fields. Of a repeated id, the last entry counts.

        `values` is [catalog field, item], in the order of `fields`. It, `labels` and `item_lists` are as in `Batch`.
        """
        if values.shape != (len(self.fields), len(item_ids)):
            raise ValueError(f"expected values of shape {(len(self.fields), len(item_ids))}, got {values.shape}")
        lists_by_column = {column: (item_lists or {})[self.fields[column]] for column in self._lists}
        rows = self._allocate_rows(item_ids)
        self._values[rows, : len(self.fields)] = values.T
        for column, lists in lists_by_column.items():
            self._lists[column].write_lists(self._values[: self._row_count], rows, lists)
        codes = [values[self._category_columns].ravel(), *(lists.codes for lists in lists_by_column.values())]
        self.labels.update(_select_labels(labels, codes))
        if len(self.labels) > self._max_label_count:
            self._drop_unused_labels()

    def delete(self, item_ids: Sequence[str]) -> None:
        """Remove the items `item_ids`. An unknown id is ignored."""
        keys = np.unique(hash_ids(item_ids))
        rows = self._index.get_rows(keys)
        keys, rows = keys[rows != NO_ROW], rows[rows != NO_ROW]
        self._index.set_rows(keys, np.full(len(keys), NO_ROW))
        self._values[rows] = np.nan
        self._free_rows += rows.tolist()

    def look_up(self, item_ids: Sequence[str]) -> CatalogColumns:
        """Return the fields of `item_ids`. Those of an unknown item are missing."""
        rows = self._find_rows(item_ids)
        item_lists = {
            self.fields[column]: lists.read_lists(self._values, rows) for column, lists in self._lists.items()
        }
        return CatalogColumns(self._values.take(rows, axis=0).T[: len(self.fields)], item_lists, rows != NO_ROW)

    def fill_batch(self, batch: Batch) -> int:
        """Fill the missing catalog fields of `batch` in place, and return the number of its items that are unknown.

        A value that the search carries wins. So does an empty list.
        """
        if not self.fields:
            return 0
        rows = self._index.get_rows(get_item_keys(batch))
        missing_lists = {column: np.isnan(batch.items[self._batch_rows[column]]) for column in self._lists}
        batch.items = np.ascontiguousarray(batch.items)  # copies the items of a slice
        _fill_missing_values(batch.items, self._batch_rows, self._values, rows)
        for column, missing in missing_lists.items():
            name, filled = self.fields[column], self._lists[column].read_lists(self._values, rows)
            if np.count_nonzero(missing) < len(rows):
                both = CategoryLists.concat([batch.item_lists[name], filled])
                filled = both[np.arange(len(rows)) + len(rows) * missing]
            batch.item_lists = batch.item_lists | {name: filled}
        if batch.labels is not self._merged_labels:
            if batch.labels is not self._merged_labels.maps[0] or self.labels is not self._merged_labels.maps[1]:
                self._merged_labels = ChainMap(batch.labels, self.labels)
            batch.labels = cast(dict[float, str], self._merged_labels)
        return len(rows) - int(np.count_nonzero(rows))

    def _find_rows(self, item_ids: Sequence[str]) -> Ints:
        return self._index.get_rows(hash_ids(item_ids))

    def _allocate_rows(self, item_ids: Sequence[str]) -> Ints:
        """Return the row of each id, after assigning one to each id that is new."""
        keys = hash_ids(item_ids)
        new_keys = np.unique(keys[self._index.get_rows(keys) == NO_ROW])
        reused_rows = [self._free_rows.pop() for _ in range(min(len(new_keys), len(self._free_rows)))]
        added_rows = np.arange(self._row_count, self._row_count + len(new_keys) - len(reused_rows))
        self._row_count += len(added_rows)
        if self._row_count > len(self._values):  # in place, by realloc, so that there are never two copies
            self._values.resize((self._row_count + self._row_count // 16, self._values.shape[1]), refcheck=False)
        self._index.set_rows(new_keys, np.append(np.array(reused_rows, np.int64), added_rows))
        return self._index.get_rows(keys)

    def _drop_unused_labels(self) -> None:
        """Replace `labels`, which batches in flight may still read, by the labels that are in use."""
        codes = [np.unique(self._values[: self._row_count, column]) for column in self._category_columns]
        codes += [lists.read_lists(self._values, np.arange(self._row_count)).codes for lists in self._lists.values()]
        self.labels = _select_labels(self.labels, codes)
        self._max_label_count = 2 * len(self.labels) + max(_MIN_CAPACITY, self._row_count // 8)


class _ListColumn:
    """The codes of one `categories` field. Each row of the catalog's `values` has its list's length and start."""

    def __init__(self, length_column: int, start_column: int) -> None:
        self.codes = np.zeros(0)
        self._length_column, self._start_column = length_column, start_column
        self._code_count = 0

    def read_lists(self, values: Floats, rows: Ints) -> CategoryLists:
        return CategoryLists(*_gather_lists(values, rows, self._length_column, self._start_column, self.codes))

    def write_lists(self, values: Floats, rows: Ints, lists: CategoryLists) -> None:
        """Append `lists`, after dropping the codes of replaced and deleted lists if there is no capacity left."""
        lengths = np.where(np.isnan(values[rows, self._length_column]), np.nan, np.diff(lists.offsets))
        if self._code_count + len(lists.codes) > len(self.codes):
            values[rows, self._length_column] = np.nan
            current = self.read_lists(values, np.arange(len(values)))
            values[:, self._start_column], self._code_count = current.offsets[:-1], len(current.codes)
            self.codes = np.empty((self._code_count + len(lists.codes)) * 3 // 2 + len(values) // 8)
            self.codes[: self._code_count] = current.codes
        self.codes[self._code_count : self._code_count + len(lists.codes)] = lists.codes
        values[rows, self._length_column] = lengths
        values[rows, self._start_column] = self._code_count + lists.offsets[:-1]
        self._code_count += len(lists.codes)


@kernel
def _fill_missing_values(items: Floats, batch_rows: Ints, values: Floats, rows: Ints) -> None:
    for item in range(len(rows)):
        later_row = rows[min(item + _PREFETCH_DISTANCE, len(rows) - 1)]
        for column in range(0, values.shape[1] + 7, 8):  # each cache line of the row
            prefetch(values, later_row * values.shape[1] + min(column, values.shape[1] - 1))
        row_values = values[rows[item]]
        for column in range(len(batch_rows)):
            batch_row = np.uint64(batch_rows[column])
            own_value = items[batch_row, item]
            items[batch_row, item] = own_value if own_value == own_value else row_values[column]


@kernel
def _gather_lists(
    values: Floats, rows: Ints, length_column: int, start_column: int, codes: Floats
) -> tuple[Ints, Floats]:
    offsets, starts = np.zeros(len(rows) + 1, np.int64), np.zeros(len(rows), np.int64)
    for item in range(len(rows)):
        length = values[rows[item], length_column]
        offsets[item + 1] = offsets[item] + (int(length) if length > 0 else 0)
        starts[item] = int(values[rows[item], start_column]) if length > 0 else 0
    gathered = np.empty(offsets[-1])
    for item in range(len(rows)):
        prefetch(codes, starts[min(item + _PREFETCH_DISTANCE, len(rows) - 1)])
        for index in range(offsets[item + 1] - offsets[item]):
            gathered[offsets[item] + index] = codes[starts[item] + index]
    return offsets, gathered


def _select_labels(labels: Mapping[float, str], codes: Sequence[Floats]) -> dict[float, str]:
    """Return the entries of `labels` for the codes in any of the arrays `codes`."""
    distinct_codes = np.unique(np.concatenate([np.zeros(0), *codes])).tolist()
    return {code: labels[code] for code in distinct_codes if code in labels}
