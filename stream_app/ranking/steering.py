"""Steering terms: one score term for each metric of the policy, which raises the metric when its weight rises."""

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.config.metric_specs import Aggregation
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.metrics import AGGREGATION, ROOT_INCREMENTS, TOP_K, MetricSet, get_max_group_count
from stream_app.ranking.ordering import allocate_scratch, get_max_item_count, sort_search
from stream_app.ranking.scoring import ScoredBatch, fill_with_worst, standardize_values

STEERING_PREFIX = "steer."
_VALUE_TERM_WEIGHT = 2.0  # against a fairness term, in the rankings of the iterations


def compute_terms(
    metrics: MetricSet, scored: ScoredBatch, values: Floats, scale: float, fairness_iterations: int
) -> Floats:
    """Return [term, item]: the adjustments, then each metric's steering term.

    `values` is `metrics.compute_item_values`. A steering term's standard deviation in a search is about `scale`.
    """
    offsets, table = scored.batch.offsets, metrics.table
    return _compute_terms(offsets, scored.adjustments, scored.order, values, table, scale, fairness_iterations)


@kernel
def _compute_terms(
    offsets: Ints, adjustments: Floats, order: Ints, values: Floats, table: Ints, scale: float, iteration_count: int
) -> Floats:
    terms = np.zeros((len(adjustments) + len(table), offsets[-1]))
    steering_terms, has_group_terms = terms[len(adjustments) :], False
    for row in range(len(adjustments)):
        for item in range(offsets[-1]):
            terms[row, item] = adjustments[row, item]
    for metric in range(len(table)):
        if table[metric, AGGREGATION] == Aggregation.GROUP_SQUARE_ROOTS:
            has_group_terms = True
        else:
            _write_value_term(offsets, table[metric, AGGREGATION], values[metric], scale, steering_terms[metric])
    if has_group_terms:
        size, counts = get_max_item_count(offsets), np.zeros(get_max_group_count(offsets), np.int64)
        workspace = counts, np.empty((2, size)), np.empty(size, np.int64), allocate_scratch(offsets)
        _write_group_terms(offsets, order, values, table, scale, iteration_count, workspace, steering_terms)
    return terms


@kernel_helper
def _write_group_terms(
    offsets: Ints,
    order: Ints,
    values: Floats,
    table: Ints,
    scale: float,
    iteration_count: int,
    workspace: tuple[Ints, Floats, Ints, Floats],
    terms: Floats,
) -> None:
    """A term is what the metric would lose if the item left the top k, or gain if it entered.

    That depends on the ranking, which the terms change. So it is averaged over the default ranking and
    `iteration_count` more, each by the steering terms so far (fictitious play).
    """
    counts, scores, rankings, scratch = workspace
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        default_ranking, ranking, sums, keys = order[start:stop], rankings[: stop - start], scores[0], scores[1]
        for position in range(len(ranking)):
            ranking[position] = default_ranking[position] - start
        for iteration in range(1 + iteration_count):
            for item in range(len(ranking)):
                sums[item] = 0.0
            for metric in range(len(table)):
                term, top_k, weight = terms[metric, start:stop], table[metric, TOP_K], 1.0
                if table[metric, AGGREGATION] != Aggregation.GROUP_SQUARE_ROOTS:
                    weight = _VALUE_TERM_WEIGHT
                elif len(ranking) > top_k:
                    groups = values[metric, start:stop]
                    _update_group_term(ranking, top_k, groups, counts, 4.0 * scale, 1 / (1 + iteration), term)
                for item in range(len(term)):
                    sums[item] += weight * term[item]
            if iteration < iteration_count:
                for position in range(len(ranking)):  # ties keep the default order
                    keys[position] = sums[default_ranking[position] - start]
                sort_search(keys[: len(ranking)], 0, scratch, ranking)
                for position in range(len(ranking)):
                    ranking[position] = default_ranking[ranking[position]] - start


@kernel_helper
def _update_group_term(
    ranking: Ints, top_k: int, groups: Floats, counts: Ints, factor: float, step: float, term: Floats
) -> None:
    """Move `term` by the fraction `step` toward `factor` times each item's marginal gain under `ranking`."""
    for position in range(top_k):
        counts[np.uint32(groups[np.uint64(ranking[position])])] += 1
    for position in range(len(ranking)):
        item = np.uint64(ranking[position])
        gain = factor * ROOT_INCREMENTS[np.uint64(counts[np.uint32(groups[item])] - (position < top_k))]
        term[item] += step * (gain - term[item])
    for position in range(top_k):
        counts[np.uint32(groups[np.uint64(ranking[position])])] = 0


@kernel_helper
def _write_value_term(offsets: Ints, aggregation: int, values: Floats, scale: float, out: Floats) -> None:
    """The term is the item's value, made dimensionless: sorting by value maximizes the metric."""
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        term, search_values, factor = out[start:stop], values[start:stop], scale
        for item in range(len(term)):
            term[item] = search_values[item]
        if aggregation == Aggregation.KENDALL_TAU:
            factor = scale * np.sqrt(3.0) / len(term)
        elif aggregation == Aggregation.DISCOUNTED_SUM:
            _square_relative_values(term)
        else:
            standardize_values(term)
        fill_with_worst(term, 1.0)
        for item in range(len(term)):
            term[item] *= factor


@kernel_helper
def _square_relative_values(values: Floats) -> None:
    """Squaring holds the best items at the top, where the discount is steepest, and leaves the rest to other terms."""
    total = 0.0
    for value in values:
        total += abs(value)
    for item in range(len(values)):
        relative_value = values[item] * len(values) / total if total > 1e-200 else 0.0
        values[item] = relative_value * abs(relative_value) / 2
