"""The history fields of the items in users' histories."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice

import msgspec
import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, Bools, CategoryLists, Floats
from stream_app.config.definition import Definition
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history_features import Column

MAX_INLINE_ITEMS = 250_000
MAX_ITEM_ID_LENGTH = 512


class StoredItems(Struct):
    """Inline items in a snapshot, by field name."""

    item_ids: list[str]
    values: dict[str, list[float]]
    lists: dict[str, tuple[list[int], list[float]]]  # offsets and codes


class HistoryItems:
    """Looks history fields up in `catalog` and, where it has no value, among the inline items.

    An inline item has the values of the first search that carried it. The newest `MAX_INLINE_ITEMS` are kept.
    """

    def __init__(self, definition: Definition, catalog: Catalog | None) -> None:
        self._fields, self._catalog = definition.history.fields, catalog
        self._inline = Catalog(msgspec.structs.replace(definition, catalog=definition.history))
        self._batch_rows = [list(definition.items).index(name) for name in self._fields]
        self._list_fields = {name for name in self._fields if definition.items[name] == "categories"}
        self.item_ids: deque[str] = deque()  # of the inline items, oldest first
        self.pending_ids: deque[str] = deque(maxlen=MAX_INLINE_ITEMS)  # added from searches, and not yet shared

    def look_up(self, item_ids: Sequence[str]) -> dict[str, Column]:
        """Return the column of each history field for `item_ids`."""
        values: dict[str, Floats] = {}
        lists: dict[str, CategoryLists] = {}
        if self._catalog is not None and self._catalog.fields:
            matrix, lists, _ = self._catalog.look_up(item_ids)
            values = dict(zip(self._catalog.fields, matrix, strict=True))
        if self.item_ids or not values.keys() >= {*self._fields}:
            matrix, inline_lists, _ = self._inline.look_up(item_ids)
            for name, inline_values in zip(self._fields, matrix, strict=True):
                missing = np.isnan(values.setdefault(name, inline_values))
                values[name] = np.where(missing, inline_values, values[name])
                if name in inline_lists and name in lists:
                    both = CategoryLists.concat([lists[name], inline_lists[name]])
                    lists[name] = both[np.arange(len(missing)) + len(missing) * missing]
            lists = inline_lists | lists
        return {name: lists.get(name, values[name]) for name in self._fields}

    def add_batch(self, batch: Batch) -> None:
        """Store the new items of `batch`, unless the catalog has them with all history fields."""
        item_ids, is_needed = batch.item_ids.tolist(), np.ones(len(batch.item_ids), np.bool_)
        if self._catalog is not None and {*self._catalog.fields} >= {*self._fields}:
            is_needed = ~self._catalog.find_known(item_ids)
        if is_needed.any():
            self.pending_ids += self._add_items(item_ids, batch.items[self._batch_rows], batch.item_lists, is_needed)

    def export_items(self, item_ids: list[str]) -> StoredItems:
        """Return the inline items `item_ids`."""
        values, item_lists, _ = self._inline.look_up(item_ids)
        lists = {name: (column.offsets.tolist(), column.codes.tolist()) for name, column in item_lists.items()}
        return StoredItems(item_ids, dict(zip(self._fields, values.tolist(), strict=True)), lists)

    def import_items(self, items: StoredItems) -> None:
        """Store the new ones of `items`, unless they were exported under other history fields."""
        if items.values.keys() == {*self._fields} and items.lists.keys() == self._list_fields:
            item_lists = {
                name: CategoryLists(np.array(offsets, np.int64), np.array(codes, np.float64))
                for name, (offsets, codes) in items.lists.items()
            }
            values = np.array([items.values[name] for name in self._fields], np.float64)
            self._add_items(items.item_ids, values, item_lists, np.ones(len(items.item_ids), np.bool_))

    def _add_items(
        self, item_ids: list[str], values: Floats, item_lists: Mapping[str, CategoryLists], is_needed: Bools
    ) -> list[str]:
        """Store the first occurrence of each needed item that is new and has a value, and return their ids."""
        first_indices: dict[str, int] = {}
        is_new = is_needed & ~np.isnan(values).all(axis=0) & ~self._inline.find_known(item_ids)
        for index in np.flatnonzero(is_new).tolist():
            if len(item_ids[index]) <= MAX_ITEM_ID_LENGTH:
                first_indices.setdefault(item_ids[index], index)
        new_ids = list(islice(first_indices, MAX_INLINE_ITEMS))
        if new_ids:
            indices = np.array([first_indices[item_id] for item_id in new_ids])
            if (evicted_count := len(self.item_ids) + len(new_ids) - MAX_INLINE_ITEMS) > 0:
                self._inline.delete([self.item_ids.popleft() for _ in range(evicted_count)])
            new_lists = {name: item_lists[name][indices] for name in self._list_fields}
            self._inline.upsert(new_ids, values[:, indices], {}, new_lists)
            self.item_ids += new_ids
        return new_ids
