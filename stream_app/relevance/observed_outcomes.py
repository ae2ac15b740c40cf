"""Observed outcomes and naive metrics, with no correction for position bias."""

from collections.abc import Mapping, Sequence

import numpy as np

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.ordering import sort_by_score
from stream_app.ranking.scoring import ScoredBatch
from stream_app.ranking.simulator import compute_order_metrics


def find_searches_with_outcomes(log: SearchLog) -> Ints:
    """Return the indices of the searches in which an impression has an outcome."""
    items = np.flatnonzero(log.outcomes.any(axis=0) & (log.positions > 0))
    return np.unique(np.searchsorted(log.batch.offsets, items, "right") - 1)


def select_newest_searches(batch: Batch, searches: Ints, max_items: int) -> Ints:
    """Return the longest suffix of the indices `searches` that holds at most `max_items` items."""
    return searches[np.cumsum(batch.sizes[searches][::-1])[::-1] <= max_items]


def compute_observed_relevance(definition: Definition, log: SearchLog) -> Floats:
    """Return [1 + type, item]: each item's gain, then whether it had each outcome; 0 without an impression."""
    outcomes = log.outcomes & (log.positions > 0)
    gains = outcomes * np.array(list(definition.outcomes.values()), np.float64)[:, None]
    return np.vstack([gains.max(axis=0, initial=0), outcomes])


class NaiveMetrics:
    """The metrics `names` by their textbook formulas on observed outcomes, winsorized at `value_bounds`."""

    def __init__(
        self,
        definition: Definition,
        names: Sequence[str],
        value_bounds: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self._definition = definition
        self.metrics = MetricSet(definition, names, value_bounds=value_bounds)

    def compute_item_values(self, scored: ScoredBatch, log: SearchLog) -> tuple[Floats, Floats]:
        """Return the item values [metric, item] to simulate with, and a factor [search, metric, 1] for the results.

        The factor normalizes DCG to NDCG. It is NaN for a search with no gain.
        """
        relevance = compute_observed_relevance(self._definition, log)
        values = self.metrics.compute_item_values(scored, relevance, log.outcome_values)
        specs = [metric.spec for metric in self.metrics.metrics]
        values[np.array([spec.binary_relevance for spec in specs], np.bool_)] = relevance[0] > 0
        ideal = compute_order_metrics(self.metrics, scored, values, [sort_by_score(log.batch.offsets, relevance[0])])
        normalized = np.array([spec.normalized for spec in specs], np.bool_)
        return values, np.where(normalized[:, None], 1 / np.where(ideal > 0, ideal, np.nan), 1)

    def compute_order_metrics(self, scored: ScoredBatch, log: SearchLog, orders: Sequence[Ints]) -> Floats:
        """Return [search, metric, order]: the metrics of each of `orders`, which hold item indices."""
        values, factor = self.compute_item_values(scored, log)
        return compute_order_metrics(self.metrics, scored, values, orders) * factor


def compute_search_mean(results: Floats) -> Floats:
    """Return the mean of `results` along the first axis, ignoring NaN; 0 where all are NaN."""
    mean: Floats = np.nansum(results, axis=0) / np.maximum((~np.isnan(results)).sum(axis=0), 1)
    return mean


def compute_search_std(results: Floats) -> Floats:
    """Return the standard deviation of `results` along the first axis, ignoring NaN."""
    return np.sqrt(compute_search_mean((results - compute_search_mean(results)) ** 2))
