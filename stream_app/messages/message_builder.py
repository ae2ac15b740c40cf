"""Conversion of batches, logs and catalog updates back to messages.

Messages are laid out as `[paths]` says. Where the definition has a transform, they are marked to bypass it.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from stream_app.batch import Batch, CategoryLists, Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.messages.catalog_decoder import CatalogUpdate, get_catalog_kinds, get_catalog_paths
from stream_app.messages.outcome_decoder import get_outcome_paths
from stream_app.messages.search_decoder import get_optional_search_paths, get_search_paths
from stream_app.messages.struct_layout import KeyPath
from stream_app.messages.transform import BYPASS_KEY

type Message = dict[str, Any]

_EPOCH = datetime.fromtimestamp(0, UTC)


def to_python_values(kind: str, column: Floats, labels: dict[float, str]) -> list[Any]:
    """Return the `column` of a field of `kind` as numbers, category labels or ISO 8601 times; None where missing."""
    if kind == "category":
        return list(map(labels.get, column.tolist()))
    values = column.astype(object)
    values[np.isnan(column)] = None
    if kind == "date":
        return [None if value is None else _format_timestamp(value) for value in values]
    return list(values.tolist())


def to_python_lists(lengths: Floats, lists: CategoryLists, labels: dict[float, str]) -> list[list[str] | None]:
    """Return a `categories` field as lists of labels; None where `lengths`, its row in `Batch.items`, is NaN."""
    elements = to_python_values("category", lists.codes, labels)
    bounds = zip(lengths.tolist(), pairwise(lists.offsets.tolist()), strict=True)
    return [None if math.isnan(length) else elements[start:stop] for length, (start, stop) in bounds]


def build_search_messages(
    definition: Definition, batch: Batch, *, to_encode: bool = False, omit_catalog_fields: bool = False
) -> Iterator[Message]:
    """Yield one message for each search of `batch`. Decoding them gives the batch again.

    With `to_encode`, items are structs, which encode as dicts do and are faster to create. With
    `omit_catalog_fields`, items lack those fields, and are bare ids if no other field remains.
    """
    search_paths, item_paths = get_search_paths(definition)
    search_paths |= get_optional_search_paths(definition)
    omitted_fields = definition.catalog.fields if omit_catalog_fields else ()
    for start, stop in batch.iter_chunk_bounds():
        chunk = batch.slice(start, stop)
        items = chunk.item_ids.tolist()
        columns = _convert_columns(definition.items, chunk.items, chunk.labels, chunk.item_lists, omitted_fields)
        if columns or not omitted_fields:
            items = _build_objects(item_paths, {"id": items, **columns}, as_structs=to_encode)
        optional_columns = {
            "$history": chunk.history_item_ids,
            "$previous_items": chunk.previous_item_ids,
            "$policy": chunk.policies,
        }
        searches = {
            "search_id": chunk.search_ids,
            "timestamp": to_python_values("date", chunk.timestamps, {}),
            "user_id": chunk.user_ids,
            **_convert_columns(definition.context, chunk.context, chunk.labels, {}),
            **{name: column for name, column in optional_columns.items() if column and name in search_paths},
            "items": [items[first:last] for first, last in pairwise(chunk.offsets.tolist())],
        }
        yield from _mark_bypass(definition, "searches", _build_objects(search_paths, searches))


def build_outcome_messages(definition: Definition, log: SearchLog, *, shown: bool = True) -> Iterator[Message]:
    """Yield, for each search of `log`, its impressions (if `shown`) and then its outcomes, at the search's time."""
    paths = get_outcome_paths(definition)
    types = list(definition.outcomes)
    batch = log.batch
    timestamps = to_python_values("date", batch.timestamps, {})
    for search, (start, stop) in enumerate(pairwise(batch.offsets.tolist())):
        item_ids, positions = batch.item_ids[start:stop], log.positions[start:stop]
        events: list[Message] = []
        if shown and stop > start:
            page = np.full(positions.max() + 1, None)
            page[positions] = item_ids
            events.append({"shown": page[1:].tolist()})
        for type_index, item in zip(*log.outcomes[:, start:stop].nonzero(), strict=True):
            value = math.nan if log.outcome_values is None else float(log.outcome_values[type_index, start + item])
            events.append(
                {
                    "item_id": item_ids[item],
                    "type": types[type_index],
                    "user_id": batch.user_ids[search],
                    "timestamp": timestamps[search],
                    "value": None if math.isnan(value) else value,
                }
            )
        for event in events:
            columns = {name: [value] for name, value in event.items() if value is not None and name in paths}
            messages = _build_objects(paths, {"search_id": [batch.search_ids[search]], **columns})
            yield from _mark_bypass(definition, "outcomes", messages)


def build_catalog_messages(definition: Definition, update: CatalogUpdate) -> list[Message]:
    """Return one message for each of `update.item_ids`. A deletion is a null value, which has no message."""
    columns = _convert_columns(get_catalog_kinds(definition), update.items, update.labels, update.item_lists)
    messages = _build_objects(get_catalog_paths(definition), {"id": update.item_ids, **columns})
    return _mark_bypass(definition, "catalog", messages)


def _mark_bypass(definition: Definition, transform_name: str, messages: list[Message]) -> list[Message]:
    if transform_name in definition.transforms:
        for message in messages:
            message[BYPASS_KEY] = True
    return messages


def _format_timestamp(seconds: float) -> str | float:
    try:
        return (_EPOCH + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")
    except OverflowError:
        return seconds


def _convert_columns(
    kinds: Mapping[str, str],
    matrix: Floats,
    labels: dict[float, str],
    lists: Mapping[str, CategoryLists],
    omitted_fields: tuple[str, ...] = (),
) -> dict[str, list[Any]]:
    return {
        name: to_python_lists(row, lists[name], labels) if kind == "categories" else to_python_values(kind, row, labels)
        for (name, kind), row in zip(kinds.items(), matrix, strict=True)
        if name not in omitted_fields
    }


def _build_objects(
    paths: Mapping[str, KeyPath], columns: Mapping[str, list[Any]], *, as_structs: bool = False
) -> list[Any]:
    """Return one nested dict or struct for each row of `columns`, with each value at its name's path."""
    columns_by_key: dict[str, list[Any]] = {}
    for name, column in columns.items():
        key, *rest = paths[name]
        if not rest:
            columns_by_key[key] = column
        elif key not in columns_by_key:
            child_paths = {other: paths[other][1:] for other in columns if paths[other][0] == key}
            child_columns = {other: columns[other] for other in child_paths}
            columns_by_key[key] = _build_objects(child_paths, child_columns, as_structs=as_structs)
    if as_structs:
        return list(map(_get_struct_type(*columns_by_key), *columns_by_key.values(), strict=True))
    return [dict(zip(columns_by_key, row, strict=True)) for row in zip(*columns_by_key.values(), strict=True)]


@cache
def _get_struct_type(*keys: str) -> type:
    fields = {f"f{index}": key for index, key in enumerate(keys)}
    return msgspec.defstruct("Part", list(fields), rename=fields, gc=False)
