"""Decoding of catalog messages into columns."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stream_app.batch import CategoryLists, Floats
from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs import Codec
from stream_app.messages.coercion import is_lossy_id, to_id
from stream_app.messages.column_builder import CategoryCache, ColumnBuilder, RepairCounts
from stream_app.messages.message_reader import RecordReader
from stream_app.messages.struct_layout import Id, KeyPath, Leaf, StructLayout, add_unclaimed_paths


class CatalogUpdate(NamedTuple):
    """Items to upsert and to delete. `item_ids` are distinct, and none is in `deleted_ids`."""

    item_ids: list[str]
    items: Floats  # [field in the order of `catalog.fields`, item], as in `Batch.items`
    item_lists: dict[str, CategoryLists]
    labels: dict[float, str]
    deleted_ids: list[str]


class DecodedCatalog(NamedTuple):
    update: CatalogUpdate
    rejected: list[tuple[int, str]]  # a record's index in the input, and the reason
    repairs: RepairCounts


def get_catalog_paths(definition: Definition) -> dict[str, KeyPath]:
    """Return the path of each name in a catalog message. They are flat: `[paths]` describes searches only."""
    return {name: (name,) for name in ("id", *definition.catalog.fields)}


def get_catalog_kinds(definition: Definition) -> dict[str, str]:
    """Return the kind of each catalog field, in the order of `catalog.fields`."""
    return {name: definition.items[name] for name in definition.catalog.fields}


class CatalogDecoder:
    """Reads catalog messages, through `transforms.catalog`. The last record of an id wins. Not thread-safe.

    The id is the message's `id` or `item_id`, else the record's key. A null value or `"deleted": true` deletes it.
    """

    def __init__(self, definition: Definition, format: str | Codec = "json") -> None:
        paths = add_unclaimed_paths(get_catalog_paths(definition), {"$item_id": ("item_id",), "$deleted": ("deleted",)})
        leaves = {name: Leaf(path) for name, path in paths.items()}
        leaves |= {name: Leaf(paths[name], Id | None) for name in ("id", "$item_id")}
        self._layout = StructLayout(leaves)
        self._get_id, self._get_item_id = map(self._layout.create_getter, ("id", "$item_id"))
        self._get_deleted = self._layout.create_getter("$deleted") if "$deleted" in paths else None
        self._reader = RecordReader(definition, "catalog", self._layout.type, format)
        self._categories = CategoryCache()
        self._builder = ColumnBuilder(self._layout, get_catalog_kinds(definition), self._categories)

    def decode(self, values: Sequence[bytes | None], keys: Sequence[bytes | None] | None = None) -> DecodedCatalog:
        """Decode the encoded records `values`, whose Kafka keys are `keys`."""
        return self._build_update(values, keys or [None] * len(values), encoded=True)

    def convert(self, messages: Iterable[object]) -> DecodedCatalog:
        """As `decode`, for `messages` that are dicts."""
        records = list(messages)
        return self._build_update(records, [None] * len(records), encoded=False)

    def _build_update(self, records: Sequence[Any], keys: Sequence[bytes | None], *, encoded: bool) -> DecodedCatalog:
        repairs, rejected = RepairCounts(), []
        structs_by_id: dict[str, Any] = {}  # None for a deleted item
        for index, struct in self._reader.read_records(records, encoded=encoded):
            key = keys[index]
            if records[index] is None and key:
                structs_by_id[key.decode(errors="replace")] = None
                continue
            if isinstance(struct, InvalidMessageError):
                rejected.append((index, str(struct)))
                continue
            item_id = self._get_id(struct)
            if item_id is None and (item_id := self._get_item_id(struct)) is None:
                if not key:
                    rejected.append((index, "Object missing required field `id`"))
                    continue
                item_id = key.decode(errors="replace")
            if is_lossy_id(item_id):
                repairs["lossy", "id"] += 1
            structs_by_id[to_id(item_id)] = None if self._get_deleted and self._get_deleted(struct) is True else struct
        upserts = {item_id: struct for item_id, struct in structs_by_id.items() if struct is not None}
        deleted_ids = [item_id for item_id, struct in structs_by_id.items() if struct is None]
        self._categories.reset_if_full()
        self._builder.add_structs(list(upserts.values()))
        matrix, lists = self._builder.build_columns(repairs)
        update = CatalogUpdate(list(upserts), matrix, lists, self._categories.labels, deleted_ids)
        return DecodedCatalog(update, rejected, repairs)
