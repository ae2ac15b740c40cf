"""What a model does to the result page: an example, how far items move, and who gains exposure.

These are counts over orders, so they depend on no estimate.
"""

import re
from itertools import zip_longest

import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, Bools, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.inference.name_patterns import SUPPLIER

type FieldValues = dict[str, float | str | None]

ITEM_GROUPING = "item_id"
_PAGE_SIZE = 10
_MOVE_EDGES = (0, 1, 3, 6, 11, 21)
_MAX_EXAMPLE_FIELDS = 3
_MAX_EXAMPLE_CONTEXT_FIELDS = 4
_MAX_GROUPINGS = 4
_MAX_GROUPS_PER_SIDE = 5
_MIN_APPEARANCE_CHANGE = 10


class ExampleItem(Struct):
    item_id: str
    default_position: int
    model_position: int
    fields: FieldValues
    outcomes: list[str]


class ExampleSearch(Struct):
    """A search whose first page changes by the median amount. `items` are on that page in either order."""

    search_id: str
    context: FieldValues
    item_count: int
    items: list[ExampleItem]


class MoveBucket(Struct):
    """The fraction of the model's first-page items that moved by `min` to `max` positions, in either direction."""

    min: int
    max: int | None
    fraction: float


class GroupExposure(Struct):
    """A group's first-page appearances per 1,000 searches."""

    value: str
    default: float
    model: float


class ExposureShift(Struct):
    """The values of one item field, or the items themselves, that gain and lose the most exposure."""

    field: str
    group_count: int
    gaining_count: int
    losing_count: int
    gainers: list[GroupExposure]
    losers: list[GroupExposure]


class ImpactAnalysis(Struct, kw_only=True):
    page_size: int  # the first page is the top `page_size`
    first_item_changed: float  # the fraction of searches
    page_overlap: float  # the fraction of first-page items that default weights also put there
    moves: list[MoveBucket]
    exposure: list[ExposureShift]
    example: ExampleSearch | None


def analyze_impact(definition: Definition, log: SearchLog, default_order: Ints, model_order: Ints) -> ImpactAnalysis:
    """Compare `model_order` with `default_order`. Each holds the item indices of `log`, search by search."""
    batch = log.batch
    page_size = min(_PAGE_SIZE, definition.top_k, max(int(np.median(batch.sizes)) // 2, 1))
    default_positions, model_positions = batch.get_positions(default_order), batch.get_positions(model_order)
    on_default_page, on_model_page = default_positions <= page_size, model_positions <= page_size
    distances = np.abs(model_positions - default_positions)[on_model_page]
    counts = np.bincount(np.digitize(distances, _MOVE_EDGES) - 1, minlength=len(_MOVE_EDGES))
    moves = [
        MoveBucket(low, high and high - 1, count / len(distances))
        for low, high, count in zip_longest(_MOVE_EDGES, _MOVE_EDGES[1:], counts.tolist())
        if low < batch.sizes.max()
    ]
    page_distances = np.bincount(batch.get_search_indices()[on_model_page], distances, len(batch))
    example_index = _select_example(log, page_distances, page_size)
    return ImpactAnalysis(
        page_size=page_size,
        first_item_changed=float(np.mean(default_positions[model_positions == 1] != 1)),
        page_overlap=float(np.mean(on_default_page[on_model_page])),
        moves=moves,
        exposure=[
            shift
            for name in _select_groupings(definition)
            if (shift := _compute_exposure_shift(definition, batch, name, np.array([on_default_page, on_model_page])))
        ],
        example=None
        if example_index is None
        else _build_example(definition, log, example_index, np.array([default_positions, model_positions]), page_size),
    )


def _select_example(log: SearchLog, page_distances: Floats, page_size: int) -> int | None:
    """Return the index of the changed search with the median distance, preferring full pages with an outcome."""
    batch = log.batch
    has_outcome = np.bincount(batch.get_search_indices(), log.outcomes.any(axis=0), len(batch)) > 0
    is_changed = page_distances > 0
    for is_eligible in (is_changed & has_outcome & (batch.sizes >= page_size), is_changed):
        if len(indices := np.flatnonzero(is_eligible)):
            return int(indices[np.argsort(page_distances[indices], kind="stable")[len(indices) // 2]])
    return None


def _build_example(
    definition: Definition, log: SearchLog, search_index: int, positions: Ints, page_size: int
) -> ExampleSearch:
    """`positions` is [default or model, item]."""
    batch = log.batch
    metrics = [definition.metrics[name] for name in (*definition.policy_metrics, *definition.metrics)]
    metric_fields = [metric.field for metric in sorted(metrics, key=lambda metric: metric.spec.groups_items)]
    names = [name for name in dict.fromkeys([*metric_fields, *definition.items]) if name in definition.items]
    names = [name for name in names if definition.items[name] in ("number", "category")][:_MAX_EXAMPLE_FIELDS]
    rows = {name: list(definition.items).index(name) for name in names if name}
    items = [
        ExampleItem(
            batch.item_ids[index],
            int(positions[0, index]),
            int(positions[1, index]),
            {name: _decode_value(batch, definition.items[name], batch.items[row, index]) for name, row in rows.items()},
            [name for name, happened in zip(definition.outcomes, log.outcomes[:, index], strict=True) if happened],
        )
        for index in range(batch.offsets[search_index], batch.offsets[search_index + 1])
        if positions[:, index].min() <= page_size
    ]
    context = {
        name: _decode_value(batch, kind, value)
        for (name, kind), value in zip(definition.context.items(), batch.context[:, search_index], strict=True)
        if not np.isnan(value)
    }
    return ExampleSearch(
        batch.search_ids[search_index],
        dict(list(context.items())[:_MAX_EXAMPLE_CONTEXT_FIELDS]),
        int(batch.sizes[search_index]),
        sorted(items, key=lambda item: item.model_position),
    )


def _decode_value(batch: Batch, kind: str, value: float) -> float | str | None:
    if np.isnan(value):
        return None
    if kind == "date":
        return str(np.datetime64(int(value), "s").astype("datetime64[D]"))
    return batch.labels.get(value) if kind == "category" else float(value)


def _select_groupings(definition: Definition) -> list[str]:
    """Return the seller's field, or the item id where each item is its own seller, then the fields of fairness."""
    categories = [name for name, kind in definition.items.items() if kind == "category"]
    sellers = [name for name in categories if re.search(rf"(^|_)({SUPPLIER})s?(_?id|_name)?$", name, re.IGNORECASE)]
    constrained = [cap.field for cap in definition.rules.caps]
    constrained += [metric.field for metric in definition.metrics.values() if metric.spec.groups_items and metric.field]
    names = [*(sellers or [ITEM_GROUPING]), *(name for name in constrained if name in categories)]
    return list(dict.fromkeys(names))[:_MAX_GROUPINGS]


def _compute_exposure_shift(definition: Definition, batch: Batch, name: str, on_page: Bools) -> ExposureShift | None:
    """`on_page` is [default or model, item]. Returns None if every group's change is too small to mean anything."""
    is_field = name in definition.items
    values = batch.items[list(definition.items).index(name)] if is_field else batch.item_ids
    is_counted = on_page.any(axis=0) & (~np.isnan(values) if is_field else True)
    groups, group_indices = np.unique(values[is_counted], return_inverse=True)
    default, model = (1000 / len(batch) * np.bincount(group_indices, row[is_counted], len(groups)) for row in on_page)
    changes = model - default
    if np.abs(changes).max(initial=0) * len(batch) / 1000 < _MIN_APPEARANCE_CHANGE:
        return None

    def list_largest(amounts: Floats) -> list[GroupExposure]:
        indices = [index for index in np.argsort(-amounts, kind="stable")[:_MAX_GROUPS_PER_SIDE] if amounts[index] > 0]
        labels = [batch.labels.get(groups[index], "") if is_field else groups[index] for index in indices]
        return list(map(GroupExposure, labels, default[indices].tolist(), model[indices].tolist(), strict=True))

    gaining_count, losing_count = int(np.sum(changes > 0)), int(np.sum(changes < 0))
    return ExposureShift(name, len(groups), gaining_count, losing_count, list_largest(changes), list_largest(-changes))
