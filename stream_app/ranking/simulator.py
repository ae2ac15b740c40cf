"""The simulator: rank each search under each candidate and the rules, and compute each metric of the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stream_app.batch import Batch, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.jit.simd import VECTOR_WIDTH, fill, is_any_set, load, store, where
from stream_app.ranking.constraints import FREE, POSITION_ITEM, RANK_ITEM, Constraints, is_free_item
from stream_app.ranking.metrics import (
    AGGREGATION,
    TOP_K,
    ItemIndices,
    MetricSet,
    MetricWorkspace,
    ValueBounds,
    aggregate_metric,
    allocate_metric_workspace,
)
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.ranking.selection import (
    SelectionWorkspace,
    allocate_selection_workspace,
    count_reachable_ranks,
    select_within_windows,
)


class Candidates:
    """The weight vectors `weights` [candidate, term]."""

    def __init__(self, weights: Floats) -> None:
        self.weights = np.array(weights, np.float64, order="C")
        padded = np.pad(self.weights, ((0, -len(weights) % VECTOR_WIDTH), (0, 0)), "edge")
        self._blocks = np.ascontiguousarray(padded.reshape(-1, VECTOR_WIDTH, padded.shape[1]).transpose(0, 2, 1))

    def simulate(
        self, metrics: MetricSet, offsets: Ints, terms: Floats, constraints: Constraints, values: Floats
    ) -> Floats:
        """Return [search, metric, candidate], for `terms` [term, item] and `values` [metric, item].

        A mean over a top k that has no value is NaN.
        """
        if self._blocks.shape[1] != len(terms):
            raise ValueError(f"expected {len(terms)} weights per candidate, got {self._blocks.shape[1]}")
        results = _simulate(offsets, terms, self._blocks, *constraints, values, metrics.table, metrics.discounts)
        return np.ascontiguousarray(results[:, :, : len(self.weights)])


def compute_order_metrics(metrics: MetricSet, scored: ScoredBatch, values: Floats, orders: Sequence[Ints]) -> Floats:
    """Return [search, metric, order]: the metrics of the rankings `orders`, for `values` [metric, item]."""
    stacked = np.array(orders, np.int64)
    results = _evaluate_orders(scored.batch.offsets, stacked, values, metrics.table, metrics.discounts)
    return np.ascontiguousarray(results[:, :, : len(orders)])


def compute_exact_metrics(
    definition: Definition, batch: Batch, orders: Sequence[Ints], value_bounds: ValueBounds | None = None
) -> Floats:
    """Return [search, metric, order] for all metrics of `definition`. Those that need outcomes are NaN."""
    metrics = MetricSet(definition, list(definition.metrics), value_bounds=value_bounds)
    scored = Scorer(definition, metrics.fields).score(batch)
    results = compute_order_metrics(metrics, scored, metrics.compute_item_values(scored), orders)
    results[:, [metric.needs_outcomes for metric in metrics.metrics]] = np.nan
    return results


@kernel
def _evaluate_orders(offsets: Ints, orders: Ints, values: Floats, table: Ints, discounts: Floats) -> Floats:
    block_count, max_depth = (len(orders) + VECTOR_WIDTH - 1) // VECTOR_WIDTH, discounts.shape[1]
    results = np.empty((len(offsets) - 1, len(table), block_count * VECTOR_WIDTH))
    top_items = np.empty((block_count, max_depth, VECTOR_WIDTH), np.uint32)
    workspace = allocate_metric_workspace(offsets)
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        for ranking in range(block_count * VECTOR_WIDTH):
            for position in range(min(max_depth, stop - start)):
                item = orders[min(ranking, len(orders) - 1), start + position]
                top_items[ranking // VECTOR_WIDTH, position, ranking % VECTOR_WIDTH] = item - start
        _aggregate_metrics(start, stop, top_items, values, table, discounts, workspace, results[search])
    return results


@kernel
def _simulate(
    offsets: Ints,
    terms: Floats,
    blocks: Floats,
    fixed: Ints,
    windows: Ints | None,
    slot_counts: Ints,
    mirrored_terms: Floats,
    values: Floats,
    table: Ints,
    discounts: Floats,
) -> Floats:
    results = np.empty((len(offsets) - 1, len(table), len(blocks) * VECTOR_WIDTH))
    top_items = np.empty((len(blocks), discounts.shape[1], VECTOR_WIDTH), np.uint32)
    selection = allocate_selection_workspace(offsets, slot_counts.shape[1] - 1)
    workspace = allocate_metric_workspace(offsets)
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        depth = slot_count = min(discounts.shape[1], stop - start)
        for position in range(depth if len(fixed) else 0):
            slot_count -= fixed[POSITION_ITEM, start + position] != FREE
        for block in range(len(blocks)):
            if windows is not None:
                for rank in range(count_reachable_ranks(windows, slot_counts[search], start, slot_count)):
                    item = start + windows[RANK_ITEM, start + rank]
                    store(selection.scores, rank, _compute_scores(terms, mirrored_terms, blocks, block, item))
                select_within_windows(windows, slot_counts[search], start, slot_count, selection)
            elif slot_count:
                _select_highest(start, stop, terms, mirrored_terms, fixed, blocks, block, slot_count, selection)
            _write_top_items(start, depth, fixed, windows, selection.selected, top_items[block])
        _aggregate_metrics(start, stop, top_items, values, table, discounts, workspace, results[search])
    return results


@kernel_helper
def _compute_scores(terms: Floats, mirrored_terms: Floats, blocks: Floats, block: int, item: int) -> Any:
    """Return the item's score under the block's candidates, bit for bit as `compute_weighted_scores` does."""
    score, first_row = fill(0.0), block * len(terms)
    for term in range(len(mirrored_terms)):
        weights = load(blocks, first_row + term)
        product, mirrored_product = weights * terms[term, item], weights * mirrored_terms[term, item]
        score += where(product > mirrored_product, mirrored_product, product)
    for term in range(len(mirrored_terms), len(terms)):
        score += load(blocks, first_row + term) * terms[term, item]
    return score


@kernel_helper
def _select_highest(
    start: int,
    stop: int,
    terms: Floats,
    mirrored_terms: Floats,
    fixed: Ints,
    blocks: Floats,
    block: int,
    slot_count: int,
    workspace: SelectionWorkspace,
) -> None:
    """Write to `workspace.selected` each candidate's `slot_count` best free items, by insertion sort."""
    scores, items, filled_count = workspace.scores, workspace.selected, 0
    for item in range(start, stop):
        if not is_free_item(fixed, item):
            continue
        score, index = _compute_scores(terms, mirrored_terms, blocks, block, item), fill(float(item - start))
        if filled_count < slot_count:
            store(scores, filled_count, fill(-np.inf))
            store(items, filled_count, index)
            filled_count += 1
        # Shift the items with lower scores down by one slot, from the bottom, until no candidate has any left.
        slot = filled_count - 1
        outranks = score > load(scores, slot)
        while slot > 0 and is_any_set(outranks):
            score_above, item_above = load(scores, slot - 1), load(items, slot - 1)
            outranks_above = score > score_above
            store(scores, slot, where(outranks_above, score_above, where(outranks, score, load(scores, slot))))
            store(items, slot, where(outranks_above, item_above, where(outranks, index, load(items, slot))))
            slot, outranks = slot - 1, outranks_above
        store(scores, slot, where(outranks, score, load(scores, slot)))
        store(items, slot, where(outranks, index, load(items, slot)))


@kernel_helper
def _write_top_items(
    start: int, depth: int, fixed: Ints, windows: Ints | None, selected: Floats, out: ItemIndices
) -> None:
    """Merge the fixed items with `selected`, which has default ranks if there are `windows`, and else item indices."""
    slot = 0
    for position in range(depth):
        if len(fixed) and fixed[POSITION_ITEM, start + position] != FREE:
            out[position] = fixed[POSITION_ITEM, start + position]
            continue
        if windows is not None:
            for candidate in range(VECTOR_WIDTH):
                out[position, candidate] = windows[RANK_ITEM, np.uint64(start + int(selected[slot, candidate]))]
        else:
            for candidate in range(VECTOR_WIDTH):
                out[position, candidate] = np.int32(selected[slot, candidate])
        slot += 1


@kernel_helper
def _aggregate_metrics(
    start: int,
    stop: int,
    top_items: ItemIndices,
    values: Floats,
    table: Ints,
    discounts: Floats,
    workspace: MetricWorkspace,
    out: Floats,
) -> None:
    for metric in range(len(table)):
        aggregation, k = table[metric, AGGREGATION], min(table[metric, TOP_K], stop - start)
        aggregate_metric(
            aggregation, values[metric][start:stop], top_items, k, discounts[metric], workspace, out[metric]
        )


@kernel
def select_best_candidates(metric_values: Floats, metric_weights: Floats) -> Ints:
    """Return [search]: the index of the candidate with the largest weighted metric delta. The first wins a tie.

    `metric_values` is [search, metric, candidate], and candidate 0 is the baseline. A delta of NaN counts as 0.
    """
    search_count, metric_count, candidate_count = metric_values.shape
    best_candidates = np.zeros(search_count, np.int64)
    for search in range(search_count):
        best_utility = 0.0
        for candidate in range(1, candidate_count):
            utility = 0.0
            for metric in range(metric_count):
                delta = metric_values[search, metric, candidate] - metric_values[search, metric, 0]
                utility += metric_weights[metric] * delta if delta == delta else 0.0
            if utility > best_utility + 1e-12:
                best_utility, best_candidates[search] = utility, candidate
    return best_candidates
