"""Assembling the item rows and event rows of some searches, in any order, into a log."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Batch, CategoryLists, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.block_store import SEARCH, Block, concat_blocks, select_rows
from stream_app.datasets.column_mapping import MODEL_POSITION, get_value_name
from stream_app.datasets.repair_report import RepairReport
from stream_app.messages.limits import MAX_ITEMS

ITEM = "$item"
POSITION = "position"
ARRIVAL = "arrival"
EVENT_TYPE = "$type"  # an index into the definition's outcomes, or IMPRESSION
EVENT_VALUE = "$value"  # an outcome's amount, or an impression's position

IMPRESSION = -1
SHOWN_AS_ARRIVED = math.inf  # the position in a source that has none; no cell is parsed as infinite

_POSITION_STRIDE = 1 << 14


def get_list_name(field: str) -> str:
    """Return the name in a block of the `CategoryLists` of `field`, whose own column has the lists' lengths."""
    return f"${field}_lists"


def assemble_chunk(
    definition: Definition,
    searches: Batch,
    rows: Block,
    events: Block,
    item_ids: NDArray[np.object_],
    report: RepairReport,
) -> SearchLog:
    """Return the log of `searches`, a batch without items.

    In `rows` and `events`, `SEARCH` is an index into `searches`, `ITEM` is one into `item_ids`, and positions count
    from 1. A search without rows gets the items of its impressions.
    """
    rows = _add_impression_rows(rows, events, len(searches))
    order = _sort_rows(rows, item_ids)
    outcomes = np.zeros((len(definition.outcomes), len(order)), np.bool_)
    values = np.full(outcomes.shape, math.nan) if _has_values(definition, rows, events) else None
    for index, name in enumerate(definition.outcomes):
        if name in rows:
            outcomes[index] = rows[name][order]
        if values is not None and get_value_name(name) in rows:
            values[index] = np.where(outcomes[index], rows[get_value_name(name)][order], math.nan)
    keys = rows[SEARCH][order].astype(np.int64) << 32 | rows[ITEM][order]
    if (kept := _merge_duplicates(keys, outcomes, values, report)) is not None:
        order, keys, outcomes = order[kept], keys[kept], outcomes[:, kept]
        values = None if values is None else values[:, kept]
    items = np.empty((len(definition.items), len(order)))
    for row, name in zip(items, definition.items, strict=True):
        if name in rows:
            rows.pop(name).take(order, out=row, mode="clip")  # any other mode buffers the output
        else:
            row[:] = math.nan
    no_lists = CategoryLists(np.zeros(len(rows[SEARCH]) + 1, np.int64), np.zeros(0))
    batch = replace(
        searches,
        offsets=np.searchsorted(keys >> 32, np.arange(len(searches) + 1)),
        item_ids=item_ids[keys & 0xFFFFFFFF],
        items=items,
        item_lists={
            name: rows.get(get_list_name(name), no_lists)[order]
            for name, kind in definition.items.items()
            if kind == "categories"
        },
    )
    positions = rows[POSITION][order]
    if (as_arrived := np.isinf(positions)).any():
        positions = np.where(as_arrived, batch.get_positions(), positions)
    log = SearchLog(batch, np.fmax(positions, 0).astype(np.int32), outcomes, values)
    if MODEL_POSITION in rows:
        log.model_positions = np.fmin(np.fmax(rows[MODEL_POSITION][order], 0), MAX_ITEMS).astype(np.int32)
    if events:
        _join_events(log, keys, events, item_ids, report)
    if (is_too_long := batch.sizes > MAX_ITEMS).any():
        reason = f"search {batch.search_ids[is_too_long.argmax()]!r} has more than the limit of {MAX_ITEMS:,} items"
        report.add("rejected", "search", int(is_too_long.sum()), reason)
        log = log.take(np.flatnonzero(~is_too_long))
    return log


def _has_values(definition: Definition, rows: Block, events: Block) -> bool:
    if events and np.isfinite(events[EVENT_VALUE][events[EVENT_TYPE] != IMPRESSION]).any():
        return True
    return any(get_value_name(name) in rows for name in definition.outcomes)


def _add_impression_rows(rows: Block, events: Block, search_count: int) -> Block:
    rows = rows or {SEARCH: np.zeros(0, np.int32), ITEM: np.zeros(0, np.int32), POSITION: np.zeros(0)}
    if not events:
        return rows
    lacks_rows = np.bincount(rows[SEARCH], minlength=search_count) == 0
    indices = np.flatnonzero((events[EVENT_TYPE] == IMPRESSION) & (events[ITEM] >= 0) & lacks_rows[events[SEARCH]])
    if not len(indices):
        return rows
    shown = select_rows(events, indices[np.argsort(events[EVENT_VALUE][indices], kind="stable")])
    first = np.unique(shown[SEARCH].astype(np.int64) << 32 | shown[ITEM], return_index=True)[1]
    return concat_blocks(
        [rows, {SEARCH: shown[SEARCH][first], ITEM: shown[ITEM][first], POSITION: shown[EVENT_VALUE][first]}]
    )


def _sort_rows(rows: Block, item_ids: NDArray[np.object_]) -> Ints:
    """Return the row indices by search, then by arrival, position and item id, with missing values last."""
    keys = rows[SEARCH].astype(np.int64)
    if ARRIVAL in rows:
        arrivals = np.nan_to_num(rows[ARRIVAL], nan=MAX_ITEMS + 1 + np.fmax.reduce(rows[ARRIVAL], initial=0))
        if arrivals.min(initial=0) < 0 or arrivals.max(initial=0) > 1e6 or (arrivals != np.floor(arrivals)).any():
            arrivals = np.unique(arrivals, return_inverse=True)[1]
        keys = keys * (int(arrivals.max(initial=0)) + 1) + arrivals.astype(np.int64)
    keys = keys * _POSITION_STRIDE + np.fmin(rows[POSITION], _POSITION_STRIDE - 1).astype(np.int64)
    order: Ints = np.argsort(keys, kind="stable")
    keys = keys[order]
    if (keys[1:] != keys[:-1]).all():
        return order
    items, item_indices = np.unique(rows[ITEM][order], return_inverse=True)
    item_ranks = np.argsort(np.argsort(item_ids[items]))
    key_ranks = np.cumsum(np.append(0, keys[1:] != keys[:-1]))
    return order.take(np.argsort(key_ranks * len(items) + item_ranks[item_indices], kind="stable"))


def _merge_duplicates(
    keys: Ints, outcomes: NDArray[np.bool_], values: Floats | None, report: RepairReport
) -> Ints | None:
    """Give the first row of each key the outcomes of its other rows. Return the rows to keep, or None for all."""
    sorted_keys = np.sort(keys)
    if (sorted_keys[1:] != sorted_keys[:-1]).all():
        return None
    _, first_rows, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    report.add("duplicate", "item_id", len(keys) - len(first_rows))
    for index, row in enumerate(outcomes):
        row[first_rows[key_indices[row]]] = True
        if values is not None:
            np.fmax.at(values[index], first_rows[key_indices], values[index].copy())
    return np.sort(first_rows)


def _join_events(
    log: SearchLog, keys: Ints, events: Block, item_ids: NDArray[np.object_], report: RepairReport
) -> None:
    """Write `events` into `log`, whose items have the (search, item) `keys`. Impressions replace positions."""
    order = np.argsort(keys)
    sorted_keys = np.append(keys[order], np.iinfo(np.int64).max)
    event_keys = events[SEARCH].astype(np.int64) << 32 | events[ITEM]
    indices = np.searchsorted(sorted_keys, event_keys)
    is_known, is_impression = sorted_keys[indices] == event_keys, events[EVENT_TYPE] == IMPRESSION
    if is_impression.any():
        best_positions = np.full(len(keys), math.nan)
        shown = is_known & is_impression
        np.fmin.at(best_positions, order[indices[shown]], events[EVENT_VALUE][shown])
        has_impressions = np.bincount(events[SEARCH][is_impression], minlength=len(log))[keys >> 32] > 0
        log.positions[has_impressions] = np.fmax(best_positions[has_impressions], 0)
    joined = is_known & ~is_impression
    cells = events[EVENT_TYPE][joined], order[indices[joined]]
    log.outcomes[cells] = True
    if log.outcome_values is not None:
        np.fmax.at(log.outcome_values, cells, events[EVENT_VALUE][joined])
    unknown_items = events[ITEM][~is_known & ~is_impression]
    report.add("unknown", "item_id", len(unknown_items), next(iter(item_ids[unknown_items[:1]]), None))
