"""From journal entries to batches and search logs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, pairwise

import numpy as np

from stream_app.batch import UNKNOWN_ARM, Batch, CategoryLists, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.messages.coercion import encode_category
from stream_app.messages.outcome_decoder import Impressions, get_shown_positions
from stream_app.messages.rankings import ARM_NAMES
from stream_app.messages.user_ids import normalize_user_id
from stream_app.storage.served_record import HISTORY_VALUE, INDEX, VALUE, FieldKinds, ServedRecord, concat_orders

_ARM_CODES = {name: code for code, name in enumerate(ARM_NAMES)}
_encode_category = lru_cache(2**16)(encode_category)


@dataclass(slots=True)
class JoinedSearch:
    """A journal entry: the rankings of one search id, and the events that were joined to it."""

    records: list[ServedRecord]  # one for each page, by page offset
    outcomes: list[tuple[str, str, float]] = field(default_factory=list)  # (type, item id, amount or NaN)
    impressions: list[Impressions] = field(default_factory=list)

    @property
    def first_record(self) -> ServedRecord:
        return self.records[0]

    @property
    def is_usable(self) -> bool:
        """Whether training and lift may use it: no route skipped it, and it is known what the user saw."""
        return self.first_record.arm != "skipped" and (bool(self.impressions) or not self.first_record.stale)

    def get_positions(self) -> dict[str | None, int]:
        """Return the position of each item id that was shown: by its impressions, or else by its last ranking."""
        if self.impressions:
            return get_shown_positions(self.impressions)
        record = self.records[-1]
        item_ids = record.get_item_ids()
        ranked_ids = [item_ids[index] for index in np.frombuffer(record.order, INDEX).tolist()]
        shown_ids = dict.fromkeys([*(record.previous_item_ids or ()), *ranked_ids])
        return {item_id: position for position, item_id in enumerate(shown_ids, 1)}


def build_batch(definition: Definition, records: Sequence[ServedRecord]) -> Batch:
    """Return one or more `records` as they were ranked, with the fields of `definition`.

    A field that was not stored, or was of another kind, is missing.
    """
    item_ids = [record.get_item_ids() for record in records]
    context_fields, item_fields = tuple(definition.context.items()), tuple(definition.items.items())
    items = np.hstack(
        [_decode_fields(record.items, record.item_count, record.item_fields, item_fields) for record in records]
    )
    previous_item_ids = [record.previous_item_ids for record in records]
    return Batch(
        [record.search_id for record in records],
        [normalize_user_id(record.user_id) for record in records],
        np.array([record.timestamp for record in records]),
        np.hstack([_decode_fields(record.context, 1, record.context_fields, context_fields) for record in records]),
        np.cumsum([0, *map(len, item_ids)]),
        np.fromiter(map(sys.intern, chain.from_iterable(item_ids)), object),
        items,
        {_encode_category(label): label for label in {label for record in records for label in record.labels}},
        {
            name: _decode_lists(records, name, items[row])
            for row, (name, kind) in enumerate(item_fields)
            if kind == "categories"
        },
        _decode_history_features(definition, records),
        previous_item_ids=previous_item_ids if any(previous_item_ids) else None,
    )


def build_search_log(definition: Definition, searches: Sequence[JoinedSearch]) -> SearchLog:
    """Return one or more `searches` as a log with the fields and outcome types of `definition`.

    All pages of a search become one search, in which an item has the values of the first page that listed it.
    Outcomes on other items or of other types are left out.
    """
    records = [record for search in searches for record in search.records]
    batch = build_batch(definition, records)
    batch.previous_item_ids = None
    positions = batch.get_positions(concat_orders(batch, [record.order for record in records]))
    model_orders = [record.model_order or record.order for record in records]
    model_positions = batch.get_positions(concat_orders(batch, model_orders))
    has_model_order = [
        bool(record.model_order or record.arm == "model") and not record.page_offset for record in records
    ]
    model_positions *= np.repeat(has_model_order, batch.sizes)
    if len(records) > len(searches):
        batch, item_indices = _merge_pages(batch, [len(search.records) for search in searches])
        positions, model_positions = positions[item_indices], model_positions[item_indices]

    outcomes = np.zeros((len(definition.outcomes), len(positions)), bool)
    outcome_values = np.full(outcomes.shape, np.nan)
    outcome_rows = {name: row for row, name in enumerate(definition.outcomes)}
    all_item_ids = batch.item_ids.tolist()
    for search, (start, stop) in zip(searches, pairwise(batch.offsets.tolist()), strict=True):
        item_ids = all_item_ids[start:stop]
        for outcome_type, item_id, amount in search.outcomes:
            if outcome_type in outcome_rows and item_id in item_ids:
                cell = outcome_rows[outcome_type], start + item_ids.index(item_id)
                outcomes[cell], outcome_values[cell] = True, amount
        if search.impressions or search.records[-1].page_offset:
            shown_positions = search.get_positions()
            positions[start:stop] = [shown_positions.get(item_id, 0) for item_id in item_ids]
    arms = np.array([_ARM_CODES.get(search.first_record.arm, UNKNOWN_ARM) for search in searches], np.uint8)
    return SearchLog(batch, positions, outcomes, outcome_values, model_positions, arms)


def _merge_pages(batch: Batch, page_counts: Sequence[int]) -> tuple[Batch, Ints]:
    """Merge each run of `page_counts` searches into one. Also return the indices of the items that remain."""
    page_bounds = np.cumsum([0, *page_counts])
    item_bounds = batch.offsets[page_bounds].tolist()
    kept_indices = []
    for start, stop in pairwise(item_bounds):
        first_indices: dict[str, int] = {}
        for index, item_id in enumerate(batch.item_ids[start:stop].tolist(), start):
            first_indices.setdefault(item_id, index)
        kept_indices.append(list(first_indices.values()))
    item_indices = np.fromiter(chain.from_iterable(kept_indices), np.int64)
    first_pages = page_bounds[:-1]
    merged = Batch(
        [batch.search_ids[page] for page in first_pages],
        [batch.user_ids[page] for page in first_pages],
        batch.timestamps[first_pages],
        batch.context[:, first_pages],
        np.cumsum([0, *map(len, kept_indices)]),
        batch.item_ids[item_indices],
        np.ascontiguousarray(batch.items[:, item_indices]),
        batch.labels,
        {name: lists[item_indices] for name, lists in batch.item_lists.items()},
        None if batch.history_features is None else np.ascontiguousarray(batch.history_features[:, item_indices]),
    )
    return merged, item_indices


def _decode_fields(data: bytes, column_count: int, stored_fields: FieldKinds, expected_fields: FieldKinds) -> Floats:
    matrix = np.frombuffer(data, VALUE).reshape(len(stored_fields), column_count)
    if stored_fields == expected_fields:
        return matrix
    rows = [stored_fields.index(expected) if expected in stored_fields else -1 for expected in expected_fields]
    return np.vstack([matrix, np.full(column_count, np.nan)])[rows]


def _decode_lists(records: Sequence[ServedRecord], name: str, lengths: Floats) -> CategoryLists:
    codes = b"".join(record.item_lists.get(name, b"") for record in records if record.item_lists)
    offsets = np.append(0, np.cumsum(np.nan_to_num(lengths).astype(np.int64)))
    return CategoryLists(offsets, np.frombuffer(codes, VALUE).astype(np.float64))


def _decode_history_features(definition: Definition, records: Sequence[ServedRecord]) -> Floats | None:
    """Return [feature, item], with NaN for records of other history fields, or None if no record has features."""
    matrices = [
        np.frombuffer(record.history_features, HISTORY_VALUE).reshape(-1, record.item_count)
        if record.history_features and record.history_fields == definition.history.fields
        else None
        for record in records
    ]
    feature_count = next((len(matrix) for matrix in matrices if matrix is not None), None)
    if feature_count is None:
        return None
    pairs = zip(records, matrices, strict=True)
    filled = [
        np.full((feature_count, record.item_count), np.nan) if matrix is None else matrix for record, matrix in pairs
    ]
    return np.hstack(filled, dtype=np.float64)
