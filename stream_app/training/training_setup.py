"""What all policies share in one training: the holdout split, position bias, value bounds and the relevance model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.errors import InsufficientDataError
from stream_app.evaluation.bootstrap import Z_95, assign_clusters, compute_bootstrap_intervals, compute_weighted_means
from stream_app.evaluation.ips_estimator import EvaluationResult, OrderFunction, evaluate_models
from stream_app.evaluation.position_bias import PositionBiasEstimate, estimate_position_bias
from stream_app.evaluation.robust import Bounds, compute_user_weights, compute_value_bounds
from stream_app.messages.user_ids import get_randomization_units
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.model import Model
from stream_app.ranking.relevance_model import RelevanceModel, RelevancePredictor
from stream_app.relevance.fitting import fit_relevance_model
from stream_app.relevance.linear_model import iter_scored_chunks
from stream_app.relevance.observed_outcomes import find_searches_with_outcomes

MIN_SEARCHES = 100
MIN_SEARCHES_WITH_OUTCOMES = 30
_HOLDOUT_FRACTION = 0.3
_MAX_HOLDOUT_SEARCHES = 50_000
_MAX_HOLDOUT_SECONDS = 86_400
_MIN_TIME_BOUNDED_HOLDOUT = 10_000  # searches; the time bound does not shrink the holdout below this
_OLDEST_SEARCH_WEIGHT = 0.5  # against the newest; weights decay exponentially in between
_WINDOW_DIVISORS = (4, 16, 64)  # after a shift, training uses the newest 1/4, 1/16 or 1/64 of the log
_MIN_WINDOW_OUTCOMES = 400  # searches with an outcome in a window's training set
_MIN_WINDOW_Z = 3.0


@dataclass(frozen=True, slots=True)
class TrainingSetup:
    """`relevance_model` and `value_bounds` are fitted on `training_set`. `position_bias` is from the whole log."""

    training_set: SearchLog
    holdout: SearchLog
    relevance_model: RelevanceModel
    position_bias: PositionBiasEstimate
    value_bounds: dict[str, Bounds]

    def get_value_bounds(self, definition: Definition) -> dict[str, Bounds]:
        """Return `value_bounds`, extended to the metrics that `definition` adds."""
        if all(name in self.value_bounds for name, metric in definition.metrics.items() if metric.spec.winsorized):
            return self.value_bounds
        return compute_value_bounds(definition, self.training_set)

    def evaluate(self, definition: Definition, models: Sequence[Model | OrderFunction]) -> EvaluationResult:
        """Estimate the metrics of `definition` under each of `models` on the holdout."""
        value_bounds = self.get_value_bounds(definition)
        return evaluate_models(definition, self.relevance_model, self.holdout, models, self.position_bias, value_bounds)


def check_log_size(log: SearchLog) -> None:
    """Raise InsufficientDataError if `log` is too small to train on."""
    outcome_count = len(find_searches_with_outcomes(log))
    if len(log) < MIN_SEARCHES or outcome_count < MIN_SEARCHES_WITH_OUTCOMES:
        raise InsufficientDataError(
            f"too little data: found {len(log):,} searches, {outcome_count:,} of them with an outcome; "
            f"training needs at least {MIN_SEARCHES}, {MIN_SEARCHES_WITH_OUTCOMES} of them with an outcome"
        )


def split_holdout(log: SearchLog) -> tuple[SearchLog, SearchLog]:
    """Return the training set and the holdout, which is the newest searches. Raises InsufficientDataError."""
    check_log_size(log)
    split_index, with_outcomes = _find_holdout_start(log), find_searches_with_outcomes(log)
    if (training_count := np.count_nonzero(with_outcomes < split_index)) < MIN_SEARCHES_WITH_OUTCOMES // 2:
        raise InsufficientDataError(
            f"too little data: only {training_count} of the {len(with_outcomes):,} searches with an outcome are in "
            f"the training set, which needs {MIN_SEARCHES_WITH_OUTCOMES // 2}; "
            f"the newest {len(log) - split_index:,} searches are the holdout"
        )
    return log.slice(0, split_index), log.slice(split_index, len(log))


def _find_holdout_start(log: SearchLog) -> int:
    size = min(int(_HOLDOUT_FRACTION * len(log)), _MAX_HOLDOUT_SEARCHES)
    timestamps = log.batch.timestamps[len(log) - size :]
    if size > _MIN_TIME_BOUNDED_HOLDOUT and not np.isnan(timestamps).all():
        newest = np.nanquantile(timestamps, 0.999)  # a few timestamps in the future must not move it
        older_count = int(np.count_nonzero(timestamps < newest - _MAX_HOLDOUT_SECONDS))
        size = max(size - older_count, _MIN_TIME_BOUNDED_HOLDOUT)
    return len(log) - size


def compute_training_weights(log: SearchLog) -> Floats:
    """Return [search]: the bounded user weight times the recency weight."""
    recency_weights = _OLDEST_SEARCH_WEIGHT ** np.linspace(1, 0, len(log))
    return compute_user_weights(get_randomization_units(log.batch)) * recency_weights


def build_training_setup(
    definition: Definition,
    training_set: SearchLog,
    holdout: SearchLog,
    position_bias: PositionBiasEstimate,
    progress: ProgressCallback = ignore_progress,
) -> TrainingSetup:
    """Fit the relevance model and the value bounds on `training_set`."""
    weights = compute_training_weights(training_set)
    model = fit_relevance_model(
        definition, training_set, progress, position_bias=position_bias.curve, search_weights=weights
    )
    return TrainingSetup(training_set, holdout, model, position_bias, compute_value_bounds(definition, training_set))


def prepare_training(
    definition: Definition, log: SearchLog, progress: ProgressCallback = ignore_progress
) -> TrainingSetup:
    """Split `log` and fit what policies share. Raises InsufficientDataError.

    If preferences have shifted, a relevance model of a recent window predicts the newest outcomes clearly better than
    one of the whole log. That window then replaces the log, with a holdout of its own.
    """
    training_set, holdout = split_holdout(log)
    progress("Estimating position bias", 0)
    position_bias = estimate_position_bias(definition, log)
    progress("Estimating position bias", 1)
    setup = build_training_setup(definition, training_set, holdout, position_bias, progress)
    for divisor in _WINDOW_DIVISORS:
        window = log.slice(len(log) - len(log) // divisor, len(log))
        split_index = _find_holdout_start(window)
        training_set, holdout = window.slice(0, split_index), window.slice(split_index, len(window))
        if len(find_searches_with_outcomes(training_set)) < _MIN_WINDOW_OUTCOMES:
            break
        window_setup = build_training_setup(definition, training_set, holdout, position_bias)
        if _predicts_better(definition, window_setup.relevance_model, setup.relevance_model, holdout):
            setup = window_setup
    return setup


def _predicts_better(definition: Definition, model: RelevanceModel, baseline: RelevanceModel, log: SearchLog) -> bool:
    """Return whether the log likelihood of the outcomes in `log` is significantly higher under `model`."""
    log = log.take(find_searches_with_outcomes(log))
    if len(log) < MIN_SEARCHES_WITH_OUTCOMES:
        return False
    gains = _compute_log_likelihoods(definition, model, log) - _compute_log_likelihoods(definition, baseline, log)
    unit_ids = get_randomization_units(log.batch)
    weights = compute_user_weights(unit_ids)
    mean = compute_weighted_means(gains, weights)
    low = compute_bootstrap_intervals(gains[:, None], weights, assign_clusters(unit_ids))[0, 0]
    return bool(mean > (mean - low) * _MIN_WINDOW_Z / Z_95)


def _compute_log_likelihoods(definition: Definition, model: RelevanceModel, log: SearchLog) -> Floats:
    """Return [search]: the log probability of which impressions had an outcome, given how many did."""
    predictor, parts = RelevancePredictor(definition, model), []
    for scored, chunk in iter_scored_chunks(definition, log, model.fields):
        searches = chunk.batch.get_search_indices()
        expected = (predictor.predict_relevance(scored)[0] + 1e-12) * model.position_bias.get_examination(
            chunk.positions
        )
        chosen = np.flatnonzero(chunk.outcomes.any(axis=0) & (chunk.positions > 0))
        probabilities = expected[chosen] / np.bincount(searches, expected)[searches[chosen]]
        parts.append(np.bincount(searches[chosen], np.log(probabilities), len(chunk)))
    return np.concatenate(parts)
