"""The metrics: the value that each reads from an item, and how it aggregates the values of a top k.

Outcome metrics read `relevance` [1 + outcome type, item]: row 0 is the gain, and the others are the outcome types.
It may be observed, predicted or IPS-weighted.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Floats, Ints
from stream_app.config.definition import MAX_BINS, MAX_TOP_K, Definition, Metric
from stream_app.config.metric_specs import Aggregation, Discount
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.jit.simd import VECTOR_WIDTH, count_set_bits, fill, gather, load, store, where
from stream_app.ranking.ordering import get_max_item_count
from stream_app.ranking.scoring import MAX_MAGNITUDE, ScoredBatch

type ValueBounds = Mapping[str, tuple[float, float]]  # by metric name: the winsorizing bounds of its values
type ItemIndices = NDArray[np.uint32]

AGGREGATION, TOP_K, _FIELD, _SIGN, _RELEVANCE_ROW, _BIN_COUNT = range(6)  # the columns of `MetricSet.table`
ROOT_INCREMENTS = np.diff(np.sqrt(np.arange(MAX_TOP_K + 2.0)))  # [n]: √(n + 1) − √n
# On this grid their sums are exact, so that reordering a top k never changes a metric by a rounding error.
_EXACT_ROOT_INCREMENTS = np.round(ROOT_INCREMENTS * 2.0**44) / 2.0**44
NO_RELEVANCE = np.empty((0, 0))
_WORD_BITS = 64


class MetricSet:
    """The metrics `names` of `definition`, in the form that kernels read.

    With `examination` [position], outcome metrics are linear in relevance, and give a ranking's expected result.
    Without it they are the naive formulas on observed outcomes. `value_bounds` winsorizes a metric's raw values.
    """

    def __init__(
        self,
        definition: Definition,
        names: Sequence[str],
        examination: Floats | None = None,
        value_bounds: ValueBounds | None = None,
    ) -> None:
        self.names = list(names)
        self.metrics = metrics = [definition.metrics[name] for name in names]
        rows = [_build_table_row(definition, metric, examination is None) for metric in metrics]
        self.table = np.array(rows, np.int64).reshape(len(names), 6)
        depth = int(self.table[:, TOP_K].max(initial=1))
        self.discounts = np.array([_compute_discounts(metric, depth, examination) for metric in metrics])
        self.discounts = self.discounts.reshape(len(names), depth)
        rank_based = (Aggregation.KENDALL_TAU, Aggregation.GROUP_SQUARE_ROOTS)
        #: The item fields whose centered ranks the metrics read.
        self.fields = [metric.field for metric in metrics if metric.field and metric.spec.aggregation in rank_based]
        bounds = [(value_bounds or {}).get(name, (-np.inf, np.inf)) for name in names]
        self._bounds = np.array(bounds, np.float64).reshape(len(names), 2).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        self._bin_edges = {
            row: np.array(metric.bins) for row, metric in enumerate(metrics) if isinstance(metric.bins, list)
        }

    def compute_item_values(
        self, scored: ScoredBatch, relevance: Floats = NO_RELEVANCE, outcome_values: Floats | None = None
    ) -> Floats:
        """Return [metric, item]: the values that each metric aggregates. Without `relevance`, outcome metrics are NaN.

        Where `outcome_values` [outcome type, item] is not NaN, it replaces the field of a metric that sums amounts.
        """
        batch = scored.batch
        amounts = NO_RELEVANCE if outcome_values is None else np.ascontiguousarray(outcome_values, np.float64)
        values = _compute_item_values(
            batch.offsets, batch.items, scored.centered_ranks, relevance, amounts, self.table, self._bounds
        )
        for row, edges in self._bin_edges.items():
            field_values = batch.items[self.table[row, _FIELD]]
            values[row] = np.where(np.isnan(field_values), 0, 1 + np.searchsorted(edges, field_values, "right"))
        return values


def _build_table_row(definition: Definition, metric: Metric, is_naive: bool) -> tuple[int, ...]:
    spec = metric.spec
    return (
        spec.naive_aggregation if is_naive and spec.naive_aggregation is not None else spec.aggregation,
        metric.top_k or definition.top_k,
        list(definition.items).index(metric.field) if metric.field else -1,
        int(metric.sign),
        1 + list(definition.outcomes).index(metric.outcome) if metric.outcome else 0 if spec.needs_outcomes else -1,
        metric.bins if isinstance(metric.bins, int) else 0,
    )


def _compute_discounts(metric: Metric, depth: int, examination: Floats | None) -> Floats:
    positions = np.arange(1.0, depth + 1)
    discounts: dict[Discount, Floats] = {
        Discount.LOGARITHMIC: 1 / np.log2(1 + positions),
        Discount.RECIPROCAL: 1 / positions,
        Discount.EXAMINATION: np.ones(depth) if examination is None else examination[:depth],
    }
    return discounts[metric.spec.discount]


@kernel
def _compute_item_values(
    offsets: Ints,
    items: Floats,
    centered_ranks: Floats,
    relevance: Floats,
    amounts: Floats,
    table: Ints,
    bounds: Floats,
) -> Floats:
    values = np.empty((len(table), offsets[-1]))
    for metric in range(len(table)):
        aggregation, field, row = table[metric, AGGREGATION], table[metric, _FIELD], table[metric, _RELEVANCE_ROW]
        sign, low, high, out = table[metric, _SIGN], bounds[metric, 0], bounds[metric, 1], values[metric]
        if aggregation == Aggregation.GROUP_SQUARE_ROOTS:
            _number_groups(offsets, centered_ranks[field], table[metric, _BIN_COUNT], out)
        elif aggregation == Aggregation.KENDALL_TAU:
            for item in range(len(out)):
                out[item] = sign * centered_ranks[field, item]
        elif row < 0:
            for item in range(len(out)):
                out[item] = sign * _clip_value(items[field, item], low, high)
        elif len(relevance) == 0:
            out[:] = np.nan
        elif field < 0:
            for item in range(len(out)):
                out[item] = relevance[row, item]
        else:
            for item in range(len(out)):
                amount = amounts[row - 1, item] if len(amounts) and row > 0 else np.nan
                amount = _clip_value(amount if amount == amount else items[field, item], low, high)
                out[item] = relevance[row, item] * amount if amount == amount else 0.0
    return values


@kernel_helper
def _clip_value(value: float, low: float, high: float) -> float:
    return high if value > high else low if value < low else value


@kernel_helper
def _number_groups(offsets: Ints, centered_ranks: Floats, bin_count: int, out: Floats) -> None:
    """Number the groups of each search: by value, or by `bin_count` quantiles. Missing values are group 0."""
    for search in range(len(offsets) - 1):
        ranks, groups = centered_ranks[offsets[search] : offsets[search + 1]], out[offsets[search] :]
        present_count = 0
        for item in range(len(ranks)):
            present_count += ranks[item] == ranks[item]
        for item in range(len(ranks)):
            group = ranks[item] + present_count
            if bin_count:
                group = 1 + np.floor(group * bin_count / (2 * present_count))
            groups[item] = group if group == group else 0.0


@kernel_helper
def get_max_group_count(offsets: Ints) -> int:
    """Return an upper bound on the group numbers of these searches."""
    return max(2 * get_max_item_count(offsets), MAX_BINS) + 2


class MetricWorkspace(NamedTuple):
    top_values: Floats  # [position, ranking]
    groups: ItemIndices  # [item]
    group_counts: ItemIndices  # [group, ranking]
    item_masks: Ints  # [3, item]: bit sets of the item itself, of those with lower values, and with higher values
    cumulative_masks: Ints  # [key]


@kernel
def allocate_metric_workspace(offsets: Ints) -> MetricWorkspace:
    """Return a workspace that is large enough for any of these searches."""
    size = get_max_item_count(offsets)
    return MetricWorkspace(
        np.empty((MAX_TOP_K, VECTOR_WIDTH)),
        np.empty(size, np.uint32),
        np.empty((get_max_group_count(offsets), VECTOR_WIDTH), np.uint32),
        np.empty((3, size), np.int64),
        np.empty(2 * size + 1, np.int64),
    )


@kernel_helper
def aggregate_metric(
    aggregation: int,
    values: Floats,
    top_items: ItemIndices,
    k: int,
    discounts: Floats,
    workspace: MetricWorkspace,
    out: Floats,
) -> None:
    """Write to `out` [block * VECTOR_WIDTH] one metric of many rankings of one search.

    `values` is [item], and `top_items` [block, position, VECTOR_WIDTH] has each ranking's first `k` item indices.
    """
    if aggregation == Aggregation.GROUP_SQUARE_ROOTS:
        _sum_group_square_roots(values, top_items, k, workspace, out)
    elif aggregation == Aggregation.KENDALL_TAU:
        _compute_kendall_tau(values, top_items, k, workspace, out)
    else:
        for block in range(len(top_items)):
            store(out, block, _aggregate_block(aggregation, values, top_items[block], k, discounts))


@kernel_helper
def _aggregate_block(aggregation: int, values: Floats, top_items: ItemIndices, k: int, discounts: Floats) -> Any:
    total = fill(0.0)
    if aggregation == Aggregation.DISCOUNTED_SUM:
        for position in range(k):
            total += gather(values, top_items, position) * discounts[position]
    elif aggregation == Aggregation.WEIGHTED_MEAN:
        total_weight = fill(0.0)
        for position in range(k):
            value = gather(values, top_items, position)
            total += where(value == value, value * discounts[position], 0.0)
            total_weight += where(value == value, discounts[position], 0.0)
        total = total / total_weight
    elif aggregation == Aggregation.AVERAGE_PRECISION:
        relevant_count = fill(0.0)
        for position in range(k):
            value = gather(values, top_items, position)
            relevant_count += where(value > 0.0, 1.0, 0.0)
            total += value * relevant_count * discounts[position]
    elif aggregation == Aggregation.FIRST_RELEVANT:
        for position in range(k - 1, -1, -1):
            total = where(gather(values, top_items, position) > 0.0, discounts[position], total)
    else:
        raise NotImplementedError("a member of Aggregation has no branch in ranking/metrics.py")
    return total


@kernel_helper
def _sum_group_square_roots(
    values: Floats, top_items: ItemIndices, k: int, workspace: MetricWorkspace, out: Floats
) -> None:
    """A group of n items adds √n, so its j-th item adds √j − √(j − 1)."""
    groups, counts, increments = workspace.groups, workspace.group_counts, workspace.top_values
    for item in range(len(values)):
        groups[item] = values[item]
    if k == len(values):  # every ranking has the same top k
        whole_list_total = 0.0
        for item in range(k):
            counts[groups[item], 0] = 0
        for item in range(k):
            whole_list_total += _EXACT_ROOT_INCREMENTS[counts[groups[item], 0]]
            counts[groups[item], 0] += 1
        out[:] = whole_list_total
        return
    for block in range(len(top_items)):
        for item in range(len(values)):
            for ranking in range(VECTOR_WIDTH):
                counts[groups[item], ranking] = 0
        for position in range(k):
            for ranking in range(VECTOR_WIDTH):
                group = groups[top_items[block, position, ranking]]
                increments[position, ranking] = _EXACT_ROOT_INCREMENTS[counts[group, ranking]]
                counts[group, ranking] += 1
        total = fill(0.0)
        for position in range(k):
            total += load(increments, position)
        store(out, block, total)


@kernel_helper
def _compute_kendall_tau(
    values: Floats, top_items: ItemIndices, k: int, workspace: MetricWorkspace, out: Floats
) -> None:
    """A centered rank counts an item's pairs with all others; the pairs with the items above it are subtracted."""
    size, top_values = len(values), workspace.top_values
    word_count = (size + _WORD_BITS - 1) // _WORD_BITS
    uses_bit_sets = k > 12 * word_count  # they take k * word_count steps, and comparing pairs takes k² / 2
    for block in range(len(top_items)):
        total = fill(0.0)
        for position in range(k):
            value = gather(values, top_items[block], position)
            total += where(value == value, value, 0.0)
            store(top_values, position, value)
            for above in range(0 if uses_bit_sets else position):
                other = load(top_values, above)
                total += where(other > value, 1.0, 0.0) - where(value > other, 1.0, 0.0)
        store(out, block, total)
    for word in range(word_count if uses_bit_sets else 0):
        _build_item_masks(values, word * _WORD_BITS, workspace)
        own_masks, lower_masks, higher_masks = workspace.item_masks[0], workspace.item_masks[1], workspace.item_masks[2]
        for block in range(len(top_items)):
            for ranking in range(VECTOR_WIDTH):
                above, count = 0, 0
                for position in range(k):
                    item = top_items[block, position, ranking]
                    count += count_set_bits(above & higher_masks[item]) - count_set_bits(above & lower_masks[item])
                    above |= own_masks[item]
                out[block * VECTOR_WIDTH + ranking] += count
    for block in range(len(top_items)):
        store(out, block, load(out, block) / max(k * (k - 1) / 2 + k * (size - k), 1.0))


@kernel_helper
def _build_item_masks(centered_ranks: Floats, first_item: int, workspace: MetricWorkspace) -> None:
    """Fill `workspace.item_masks`, with one bit for each of the _WORD_BITS items from `first_item`."""
    size, masks, keys, cumulative = (
        len(centered_ranks),
        workspace.item_masks,
        workspace.groups,
        workspace.cumulative_masks,
    )
    cumulative[: 2 * size] = 0
    for item in range(size):
        keys[item] = centered_ranks[item] + size if centered_ranks[item] == centered_ranks[item] else 0.0
        masks[0, item] = 1 << (item - first_item) if keys[item] and 0 <= item - first_item < _WORD_BITS else 0
        cumulative[keys[item]] |= masks[0, item]
    all_items = 0
    for key in range(2 * size):
        all_items |= cumulative[key]
        cumulative[key] = all_items
    for item in range(size):
        masks[1, item] = cumulative[keys[item] - 1] if keys[item] else 0
        masks[2, item] = all_items & ~cumulative[keys[item]] if keys[item] else 0
