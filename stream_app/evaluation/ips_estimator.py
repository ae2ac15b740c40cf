"""Offline evaluation of rankings by clipped inverse propensity scoring (IPS) under the position-based model.

An outcome at a position with examination probability e counts 1 / max(e, MIN_PROPENSITY). The relevance model imputes
the fraction of relevance that clipping removes, which makes this the doubly robust estimator with clipped propensities.
It is unbiased if an outcome's probability is relevance × e, e is correct, and for each item either e ≥ MIN_PROPENSITY
or the predicted relevance is correct. A wrong e is not corrected, so its uncertainty is part of every interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import MAX_TOP_K, Definition
from stream_app.evaluation.bootstrap import Z_95, assign_clusters, compute_bootstrap_intervals, compute_weighted_means
from stream_app.evaluation.position_bias import PositionBiasEstimate
from stream_app.evaluation.robust import Bounds, compute_user_weights
from stream_app.messages.user_ids import get_randomization_units
from stream_app.ranking.gate_result import MetricDelta, PositionBiasSummary
from stream_app.ranking.level_floors import get_controlled_levels
from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.relevance_model import PositionBias, RelevanceModel, RelevancePredictor
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import compute_order_metrics
from stream_app.relevance.fitting import calibrate_outcome_rates
from stream_app.relevance.observed_outcomes import NaiveMetrics, compute_observed_relevance

type OrderFunction = Callable[[Batch], Ints]

NAIVE_NDCG = "plain ndcg"
MIN_PROPENSITY = 0.05
_LEVEL_BATCH_SEARCHES = 125


@dataclass(frozen=True)
class EvaluationResult:
    """Each metric of each search: in column 0 under default weights, then under each model.

    The metrics are the definition's, then naive NDCG. A search that a metric leaves out is NaN.
    """

    definition: Definition
    metric_values: Floats  # [search, metric, column]
    scenario_values: NDArray[np.float32]  # [search, outcome metric, column, scenario of the position bias]
    unit_ids: list[str]  # [search]: the randomization unit
    weights: Floats  # [search]: bounded by unit
    position_bias: PositionBiasSummary

    @property
    def names(self) -> list[str]:
        return [*self.definition.metrics, NAIVE_NDCG]

    @cached_property
    def _clusters(self) -> Ints:
        return assign_clusters(self.unit_ids)

    @staticmethod
    def concat(folds: Sequence[EvaluationResult]) -> EvaluationResult:
        """Concatenate the searches of `folds`, which share one position bias estimate."""
        unit_ids = [unit_id for fold in folds for unit_id in fold.unit_ids]
        return replace(
            folds[0],
            metric_values=np.concatenate([fold.metric_values for fold in folds]),
            scenario_values=np.concatenate([fold.scenario_values for fold in folds]),
            unit_ids=unit_ids,
            weights=compute_user_weights(unit_ids),
        )

    def take(self, search_indices: ArrayLike) -> EvaluationResult:
        """Return the result on the searches at `search_indices`."""
        indices = np.asarray(search_indices, np.int64)
        return replace(
            self,
            metric_values=self.metric_values[indices],
            scenario_values=self.scenario_values[indices],
            unit_ids=[self.unit_ids[index] for index in indices.tolist()],
            weights=self.weights[indices],
        )

    def select_columns(self, columns: Sequence[int]) -> EvaluationResult:
        """Return the result with only these `columns`, in this order."""
        return replace(
            self,
            metric_values=self.metric_values[:, :, list(columns)],
            scenario_values=self.scenario_values[:, :, list(columns)],
        )

    def compute_deltas(
        self, column: int = 1, baseline_column: int = 0, *, z: float = Z_95, with_position_bias: bool = True
    ) -> list[MetricDelta]:
        """Return each metric's change from `baseline_column` to `column`, with a paired bootstrap interval.

        The sampling error spans `z` standard errors. `with_position_bias` adds the 95% uncertainty of position bias
        in quadrature or, under the source `bounded`, takes the union of the intervals over the bounds.
        """
        baseline = self.metric_values[:, :, baseline_column]
        differences = self.metric_values[:, :, column] - baseline
        defaults, changes = (compute_weighted_means(values, self.weights) for values in (baseline, differences))
        deviations = np.sqrt(compute_weighted_means((baseline - defaults) ** 2, self.weights))
        rows = [row for row, metric in enumerate(self.definition.metrics.values()) if metric.needs_outcomes]

        # An estimated baseline has an error too. Linearizing the ratio keeps the interval right in percent.
        ratios = (changes[rows] / np.where(defaults[rows], defaults[rows], np.inf)).clip(-1, 1)
        differences[:, rows] -= ratios * (baseline[:, rows] - defaults[rows])
        errors = (self.compute_intervals(differences) - changes) * (z / Z_95)
        if with_position_bias and self.scenario_values.shape[3]:
            scenario_baseline = self.scenario_values[:, :, baseline_column].astype(float)
            scenario_differences = self.scenario_values[:, :, column] - scenario_baseline
            scenario_differences -= ratios[:, None] * (scenario_baseline - defaults[rows, None])
            errors[:, rows] = self._add_scenario_errors(errors[:, rows], changes[rows], scenario_differences, z)

        bases = ["estimated" if metric.needs_outcomes else "exact" for metric in self.definition.metrics.values()]
        figures = np.vstack([defaults, deviations, changes, changes + errors]).T.tolist()
        return [
            MetricDelta(metric=name, basis=basis, default=mean, deviation=deviation, change=change, low=low, high=high)
            for name, basis, (mean, deviation, change, low, high) in zip(
                self.names, [*bases, "plain"], figures, strict=True
            )
        ]

    def _add_scenario_errors(self, errors: Floats, changes: Floats, differences: Floats, z: float) -> Floats:
        """Widen `errors` [2, metric] around `changes` by the `differences` [search, metric, scenario]."""
        means = compute_weighted_means(differences, self.weights)
        if self.position_bias.source != "bounded":
            pairs = (means - changes[:, None]).reshape(len(changes), -1, 2)
            bias_errors = np.linalg.norm([pairs.min(axis=2, initial=0), pairs.max(axis=2, initial=0)], axis=2)
            return np.hypot(errors, bias_errors) * [[-1], [1]]
        intervals = self.compute_intervals(differences.reshape(len(differences), -1)).reshape(2, *means.shape)
        low, high = means + (intervals - means) * (z / Z_95) - changes[:, None]
        return np.array([np.minimum(errors[0], low.min(axis=1)), np.maximum(errors[1], high.max(axis=1))])

    def compute_intervals(self, values: Floats) -> Floats:
        """Return [2, column]: 95% bootstrap intervals for the weighted means of `values` [search, column]."""
        return compute_bootstrap_intervals(values, self.weights, self._clusters)


def evaluate_models(
    definition: Definition,
    relevance_model: RelevanceModel,
    log: SearchLog,
    models: Sequence[Model | OrderFunction],
    position_bias: PositionBiasEstimate,
    value_bounds: dict[str, Bounds],
) -> EvaluationResult:
    """Rank `log` by each of `models` and estimate the metrics. No model may have been fitted on `log`."""
    unit_ids = get_randomization_units(log.batch)
    weights = compute_user_weights(unit_ids)
    relevance_model = calibrate_outcome_rates(definition, relevance_model, log, weights)

    names = list(definition.metrics)
    outcome_names = [name for name in names if definition.metrics[name].needs_outcomes]
    normalized_names = [name for name in names if definition.metrics[name].spec.normalized]
    curves = [position_bias.curve, *position_bias.scenarios]
    metric_sets = [
        MetricSet(
            definition,
            outcome_names if index else names,
            curve.get_examination(np.arange(1, MAX_TOP_K + 1)),
            value_bounds,
        )
        for index, curve in enumerate(curves)
    ]
    naive_metrics = NaiveMetrics(definition, normalized_names)
    scorer = Scorer(definition, metric_sets[0].fields + relevance_model.fields)
    predictor = RelevancePredictor(definition, relevance_model)
    order_functions = [_get_order_function(model) for model in models]
    estimates = [np.empty((len(log), len(metrics.names), 1 + len(models))) for metrics in metric_sets]
    naive_values = np.empty((len(log), len(normalized_names), 1 + len(models)))
    for start, stop in log.batch.iter_chunk_bounds():
        chunk = log.slice(start, stop)
        scored = scorer.score(chunk.batch)
        orders = [scored.order, *(compute_order(scored.batch) for compute_order in order_functions)]
        relevance = _estimate_relevance(definition, chunk, predictor.predict_relevance(scored), relevance_model)
        positions = _get_effective_positions(chunk)
        outcomes = relevance * _get_examination(relevance_model.position_bias, positions)
        for curve, metrics, values in zip(curves, metric_sets, estimates, strict=True):
            scenario_relevance = outcomes / _get_examination(curve, positions)
            item_values = metrics.compute_item_values(scored, scenario_relevance, chunk.outcome_values)
            values[start:stop] = compute_order_metrics(metrics, scored, item_values, orders)
        naive_values[start:stop] = naive_metrics.compute_order_metrics(scored, chunk, orders)

    # The sum of DCG over searches gives the ratio between rankings. One factor puts it on the scale of naive NDCG.
    naive_levels = compute_weighted_means(naive_values[:, :, :1], weights)
    for metrics, values in zip(metric_sets, estimates, strict=True):
        rows = [metrics.names.index(name) for name in normalized_names]
        levels = compute_weighted_means(values[:, rows, :1], weights)
        values[:, rows] *= naive_levels / np.where(levels > 0, levels, np.inf)
    scenario_values = np.empty((len(log), len(outcome_names), 1 + len(models), len(curves) - 1), np.float32)
    for index, values in enumerate(estimates[1:]):
        scenario_values[..., index] = values
    metric_values = np.hstack([estimates[0], naive_values[:, [normalized_names.index(definition.ndcg_metric)]]])
    return EvaluationResult(definition, metric_values, scenario_values, unit_ids, weights, position_bias.summary)


def _get_order_function(model: Model | OrderFunction) -> OrderFunction:
    if not isinstance(model, Model):
        return model
    ranker = Ranker(model.definition, model, track_levels=True)
    if not get_controlled_levels(model.definition):
        return lambda batch: ranker.rank_batch(batch).order

    def compute_order(batch: Batch) -> Ints:
        """Rank in small batches, between which the ranker adapts to its level floors, as a worker does."""
        starts = range(0, len(batch), _LEVEL_BATCH_SEARCHES)
        parts = ((batch.offsets[start], batch.slice(start, start + _LEVEL_BATCH_SEARCHES)) for start in starts)
        return np.concatenate([offset + ranker.rank_batch(part).order for offset, part in parts])

    return compute_order


def _estimate_relevance(definition: Definition, log: SearchLog, predicted: Floats, model: RelevanceModel) -> Floats:
    """Return [1 + type, item]: the `predicted` relevance, plus the residual outcomes over the clipped propensity."""
    examination = model.position_bias.get_examination(log.positions)
    residuals = compute_observed_relevance(definition, log) - predicted * examination
    return predicted + residuals / np.maximum(examination, MIN_PROPENSITY)


def _get_effective_positions(log: SearchLog) -> Ints:
    """Return [item]: the position shown. An item without an impression is extrapolated from the deepest ones."""
    deepest = np.zeros(len(log), np.int64)
    searches = log.batch.get_search_indices()
    np.maximum.at(deepest, searches, log.positions)
    return np.where(log.positions > 0, log.positions, deepest[searches] + 1)


def _get_examination(curve: PositionBias, positions: Ints) -> Floats:
    return curve.get_examination(np.arange(1, positions.max(initial=1) + 1))[positions - 1]


def compute_joint_gain(definition: Definition, deltas: Sequence[MetricDelta]) -> float | None:
    """Return the geometric mean of the gains of the outcome-free objectives: 0 if one falls, None if there is none."""
    gains = [delta.gain for delta in deltas if delta.metric in definition.objectives and delta.basis == "exact"]
    return float(np.prod(np.maximum(gains, 0)) ** (1 / len(gains))) if gains else None
