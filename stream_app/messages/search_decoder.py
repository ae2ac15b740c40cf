"""Decoding of search messages into a batch. A search is rejected only if it cannot be ranked."""

from collections.abc import Collection, Iterable
from itertools import compress
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import NODEFAULT, Meta

from stream_app.batch import Batch
from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs import Codec
from stream_app.messages.column_builder import CategoryCache, ColumnBuilder, RepairCounts, coerce_ids, coerce_timestamps
from stream_app.messages.limits import MAX_ITEMS
from stream_app.messages.message_reader import RecordReader
from stream_app.messages.struct_layout import (
    Id,
    KeyPath,
    Leaf,
    StructLayout,
    add_unclaimed_paths,
    get_path,
)
from stream_app.messages.user_ids import normalize_user_id
lazy from stream_app.messages import item_keys

_COMPACT_RETRY_BATCHES = 256


class DecodedSearches(NamedTuple):
    """Under a transform, a record's index may be in `accepted_indices` several times, or in neither list."""

    batch: Batch
    accepted_indices: list[int]  # [search]: the index of its record in the input
    rejected: list[tuple[int, str]]  # a record's index in the input, and the reason
    repairs: RepairCounts


def get_search_paths(definition: Definition) -> tuple[dict[str, KeyPath], dict[str, KeyPath]]:
    """Return the path of each name in a search message, and of each name in one of its items."""
    paths = definition.paths
    search_paths = {name: get_path(paths, name) for name in ("search_id", "timestamp", "user_id")}
    search_paths |= {name: get_path(paths, name, "context", name) for name in definition.context}
    search_paths["items"] = get_path(paths, "items")
    return search_paths, {name: get_path(paths, name) for name in ("id", *definition.items)}


def get_optional_search_paths(definition: Definition) -> dict[str, KeyPath]:
    """Return the paths of `$history`, `$previous_items` and `$policy`, less those that `[paths]` gives to a field."""
    keys = ("previous_items", "policy", *(["history"] if definition.history.fields else []))
    optional_paths: dict[str, KeyPath] = {f"${key}": (key,) for key in keys}
    paths = add_unclaimed_paths(get_search_paths(definition)[0], optional_paths)
    return {name: path for name, path in optional_paths.items() if name in paths}


class _BatchReader:
    """Reads searches whose items have the fields `item_fields`. With `strict`, it stops at an item with another key."""

    def __init__(
        self,
        definition: Definition,
        format: str | Codec,
        categories: CategoryCache,
        item_fields: Collection[str],
        *,
        strict: bool = False,
    ) -> None:
        self._categories, self._strict = categories, strict
        search_paths, item_paths = get_search_paths(definition)
        item_leaves = {name: Leaf(item_paths[name]) for name in item_fields}
        item_layout = StructLayout({"id": Leaf(item_paths["id"], Id, NODEFAULT)} | item_leaves, strict=strict)
        self._item_type, self._get_id = item_layout.type, item_layout.create_getter("id")
        item_type = item_layout.type | Id
        items_type: Any = Annotated[list[item_type], Meta(max_length=MAX_ITEMS)] | None  # type: ignore[valid-type]
        leaves = {name: Leaf(path) for name, path in (search_paths | get_optional_search_paths(definition)).items()}
        leaves["search_id"] = Leaf(search_paths["search_id"], Id, NODEFAULT)
        leaves["items"] = Leaf(search_paths["items"], items_type)
        layout = StructLayout(leaves)
        self._getters = {name: layout.create_getter(name) for name in leaves if name not in definition.context}
        self._records = RecordReader(definition, "searches", layout.type, format)
        self._context = ColumnBuilder(layout, definition.context, categories)
        self._items = ColumnBuilder(item_layout, definition.items, categories, definition.catalog.fields)

    def read_batch(self, records: Iterable[Any], *, encoded: bool) -> DecodedSearches:
        self._categories.reset_if_full()
        self._items.start_batch()  # an exception may have ended the last one
        repairs, getters = RepairCounts(), self._getters
        searches, accepted_indices, rejected, offsets = [], [], [], [0]
        item_ids: list[str] = []
        for index, search in self._records.read_records(records, encoded=encoded):
            if isinstance(search, InvalidMessageError):
                rejected.append((index, str(search)))
                if self._strict:
                    break
                continue
            items = getters["items"](search)
            if items:
                item_ids += self._add_items(items, repairs)
                items.clear()  # frees the structs while they are in the CPU cache
            elif items is None:
                repairs["missing", "items"] += 1
            searches.append(search)
            accepted_indices.append(index)
            offsets.append(len(item_ids))
        item_offsets, keys = np.array(offsets), item_keys.hash_ids(item_ids)
        if len(duplicates := item_keys.find_repeated_keys(item_offsets, keys)):
            repairs["duplicate", "id"] += len(duplicates)
            is_kept = np.ones(len(keys), np.bool_)
            is_kept[duplicates] = False
            self._items.select_rows(is_kept)
            item_ids, keys = list(compress(item_ids, is_kept)), keys[is_kept]
            item_offsets -= duplicates.searchsorted(item_offsets)
        self._context.add_structs(searches)
        context, _ = self._context.build_columns(repairs)
        item_matrix, item_lists = self._items.build_columns(repairs)
        columns = {name: list(map(get_value, searches)) for name, get_value in getters.items()}
        batch = Batch(
            coerce_ids(columns["search_id"], "search_id", repairs),
            list(map(normalize_user_id, columns["user_id"])),
            np.array(coerce_timestamps(columns["timestamp"], "timestamp", repairs)),
            context,
            item_offsets,
            np.fromiter(item_ids, object, len(item_ids)),
            item_matrix,
            self._categories.labels,
            item_lists,
            history_item_ids=_coerce_optional_column(columns, "history", repairs),
            previous_item_ids=_coerce_optional_column(columns, "previous_items", repairs),
            policies=_coerce_optional_column(columns, "policy", repairs),
            item_keys=keys,
        )
        return DecodedSearches(batch, accepted_indices, rejected, repairs)

    def _add_items(self, items: list[Any], repairs: RepairCounts) -> list[str]:
        """Add `items` to the columns, and return their ids. Each item is a struct or a bare id."""
        get_id, item_type = self._get_id, self._item_type
        is_bare = type(items[0]) is not item_type and item_type not in map(type, items)
        try:
            raw_ids = items.copy() if is_bare else list(map(get_id, items))
        except AttributeError:
            raw_ids = [get_id(item) if type(item) is item_type else item for item in items]
        ids = coerce_ids(raw_ids, "id", repairs)
        if is_bare:
            self._items.add_empty_rows(len(ids))
        else:
            self._items.add_structs(items)
        return ids


class SearchDecoder:
    """Reads the declared fields of searches, through `[transforms]` and `[paths]`. Not thread-safe."""

    def __init__(self, definition: Definition, format: str | Codec = "json") -> None:
        categories = CategoryCache()
        self._reader = _BatchReader(definition, format, categories, definition.items)
        # Where items carry no catalog field, smaller structs decode them faster.
        self._compact_reader = None
        self._compact_backoff = 0
        if definition.catalog.fields and "searches" not in definition.transforms:
            sent_fields = [name for name in definition.items if name not in definition.catalog.fields]
            self._compact_reader = _BatchReader(definition, format, categories, sent_fields, strict=True)

    def decode(self, values: Iterable[bytes | None]) -> DecodedSearches:
        """Decode the encoded records `values`. An invalid one is listed in `rejected`, and affects no other."""
        if self._compact_backoff:
            self._compact_backoff -= 1
        elif self._compact_reader:
            values = list(values)
            decoded = self._compact_reader.read_batch(values, encoded=True)
            if not decoded.rejected:
                return decoded
            self._compact_backoff = _COMPACT_RETRY_BATCHES
        return self._reader.read_batch(values, encoded=True)

    def convert(self, messages: Iterable[object]) -> DecodedSearches:
        """As `decode`, for `messages` that are dicts."""
        return self._reader.read_batch(messages, encoded=False)


def _coerce_optional_column(columns: dict[str, list[Any]], key: str, repairs: RepairCounts) -> list[Any] | None:
    """Return the values of the optional `key`, or None if no search has one. A value of a wrong type is counted."""
    values = columns.get(f"${key}")
    if values is None or values.count(None) == len(values):
        return None
    coerced: list[Any] = []
    for value in values:
        if key == "policy" and isinstance(value, str):
            coerced.append(value or None)
        elif key != "policy" and isinstance(value, list | tuple) and set(map(type, value)) <= {str, int, float}:
            coerced.append(coerce_ids(list(value[:MAX_ITEMS]), key, repairs))
            if len(value) > MAX_ITEMS:
                repairs["lossy", key] += 1
        else:
            coerced.append(None)
            repairs.add_unreadable(key, value)
    return coerced
