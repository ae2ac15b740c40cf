"""Position bias as an estimate with its uncertainty, from the best source that a log offers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.batch import Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.evaluation.bootstrap import Z_95, assign_clusters
from stream_app.evaluation.choice_sets import (
    ChoiceSets,
    build_arm_choices,
    build_impression_choices,
    build_score_choices,
)
from stream_app.evaluation.robust import compute_user_weights
from stream_app.messages.rankings import Arm
from stream_app.messages.user_ids import get_randomization_units
from stream_app.ranking.gate_result import PositionBiasSummary
from stream_app.ranking.relevance_model import STEP_POSITIONS, PositionBias
from stream_app.relevance.conditional_logit import Prior

# A parameter vector is the exponent, then the steps of a `PositionBias`.
_EXPONENT_PRIOR_MEAN, _EXPONENT_PRIOR_STD = 0.6, 1.0
_FEATURE_PRIOR_STD = 3.0
_DECAY_STEP_STD, _STEP_STD = 0.5, 0.15  # upper limits; empirical Bayes scales them down
_MIN_STEP_STD = 0.01
_MIN_FOLD, _MIN_FOLD_Z = 0.25, 3.0  # a step of the log's decay this large, in log units and standard errors, is a fold
_FOLD_RELATIVE_STD = 0.2
_SCORE_MODEL_STD = 0.02  # of the exponent, for the error of the splines
_PRECISE_STD = 0.04  # randomized traffic that measures the exponent this well is used alone
_USABLE_STD = 0.1  # an estimate this precise is used even where the bounds are narrower
_MIN_EXPONENT = 0.01  # at 0, no order would change any rate, and there would be nothing to train
_BOUNDED_DECAY_FRACTION = 2 / 3  # of the log's decay, taken as the point estimate; Expedia's log measures 0.64
_COMPONENT_COUNT = 3


@dataclass(frozen=True, slots=True)
class PositionBiasEstimate:
    """A point estimate `curve`, and the `scenarios` under which every estimate is computed again.

    Under the source `bounded` they are the bounds and their midpoint. Otherwise they are pairs: the ends of the 95%
    interval along each of the first principal components of the covariance.
    """

    curve: PositionBias
    scenarios: list[PositionBias]
    summary: PositionBiasSummary


class _CurveFit(NamedTuple):
    parameters: Floats
    covariance: Floats


def estimate_position_bias(definition: Definition, log: SearchLog) -> PositionBiasEstimate:
    """Estimate the examination probability by position from all of `log`.

    The source is a declared exponent; else randomized traffic (flagged searches, and the arms of Juggler's own
    traffic); else a declared score that reproduces the logged order; else the bounds that hold if that order is no
    worse than random: between no bias and the log's own decay of outcomes.
    """
    if (exponent := definition.position_bias.exponent) is not None:
        summary = PositionBiasSummary(source="declared", exponent=exponent, low=exponent, high=exponent)
        return PositionBiasEstimate(PositionBias.from_exponent(exponent), [], summary)
    unit_ids = get_randomization_units(log.batch)
    weights, clusters = compute_user_weights(unit_ids), assign_clusters(unit_ids)
    impressions = build_impression_choices(definition, log, weights)
    fitter = _CurveFitter(impressions, clusters)
    bounded = fitter.build_bounds()
    max_std = max((bounded.summary.high - bounded.summary.low) / (2 * Z_95), _USABLE_STD)

    random_sets = [build_arm_choices(definition, log, weights)]
    if log.randomized is not None:
        is_shuffled = log.randomized if log.arms is None else log.randomized & (log.arms != Arm.EXPLORE)
        random_sets.append(build_impression_choices(definition, log, weights, is_shuffled))
    parts = [part for part in random_sets if part]
    fit = fitter.fit_examination(ChoiceSets.concat(parts)) if parts else None
    random_std = fitter.get_exponent_std(fit) if fit else np.inf
    if random_std > _PRECISE_STD and (score_sets := build_score_choices(definition, log, weights)):
        fit = fitter.fit_examination(ChoiceSets.concat([*parts, score_sets]))
        fit.covariance[0, 0] += _SCORE_MODEL_STD**2
    if fit is None or fitter.get_exponent_std(fit) > max_std:
        return bounded
    return fitter.build_estimate(fit, "randomized" if random_std <= max_std else "score")


class _CurveFitter:
    """Fits examination curves with the help of the log's decay of outcomes, which shows where a page has a fold."""

    def __init__(self, impressions: ChoiceSets | None, clusters: Ints) -> None:
        self._clusters = clusters
        step_count = len(STEP_POSITIONS)
        self._decay = _CurveFit(np.append(_EXPONENT_PRIOR_MEAN, np.zeros(step_count)), np.eye(1 + step_count))
        outcome_counts = np.ones(1)
        if impressions:
            self._decay = self._fit_curve(impressions, np.zeros(step_count), np.full(step_count, _DECAY_STEP_STD))
            outcome_counts = np.bincount(impressions.choices.positions, impressions.choices.counts)[1:]
        steps, step_stds = self._decay.parameters[1:], np.sqrt(self._decay.covariance.diagonal()[1:])
        # Sorted relevance falls smoothly, but fast at both ends of a list and across a step of several positions.
        is_before_end = len(outcome_counts) - 2 > STEP_POSITIONS
        is_interior = (np.diff(STEP_POSITIONS, prepend=0) == 1) & is_before_end
        min_steps = np.maximum(np.where(is_interior, _MIN_FOLD, 2 * _MIN_FOLD), _MIN_FOLD_Z * step_stds)
        self._is_large_step = (np.abs(steps) > min_steps) & is_before_end
        self._folds = np.where(self._is_large_step & is_interior, steps, 0)

        design = _build_design(np.arange(1, len(outcome_counts) + 1))
        fractions = outcome_counts / outcome_counts.sum()
        self._centered_design = (design - (design @ fractions)[:, None]) * np.sqrt(fractions)  # [parameter, position]
        products = self._centered_design @ self._centered_design[0]
        # The exponent of the best-fitting power law is linear in the parameters.
        self._exponent_weights = products / products[0] if products[0] > 1e-12 else np.eye(1 + step_count)[0]

    def fit_examination(self, sets: ChoiceSets) -> _CurveFit:
        """Fit the examination curve to `sets`, in which position is independent of unobserved relevance."""
        large_step_stds = np.abs(np.where(self._folds, _FOLD_RELATIVE_STD * self._folds, self._decay.parameters[1:]))
        step_stds = np.where(self._is_large_step, large_step_stds, _STEP_STD)
        fit = self._fit_curve(sets, self._folds, step_stds, ~self._is_large_step)
        fit.covariance[1:, 1:] += _MIN_STEP_STD**2 * np.eye(len(step_stds))
        return fit

    def get_exponent_std(self, fit: _CurveFit) -> float:
        return float(np.sqrt(self._exponent_weights @ fit.covariance @ self._exponent_weights))

    def build_estimate(self, fit: _CurveFit, source: str) -> PositionBiasEstimate:
        exponent, half_width = float(self._exponent_weights @ fit.parameters), Z_95 * self.get_exponent_std(fit)
        point = fit.parameters.copy()
        point[0] += max(_MIN_EXPONENT - exponent, 0)
        variances, vectors = np.linalg.eigh(fit.covariance)
        factor = vectors * np.sqrt(np.maximum(variances, 0))
        rotation = np.linalg.svd(factor.T @ self._centered_design, full_matrices=False)[0]
        components = (factor @ rotation).T[:_COMPONENT_COUNT]
        scenarios = [_build_curve(point + z * component) for component in components for z in (-Z_95, Z_95)]
        low, middle, high = (max(exponent + offset, 0.0) for offset in (-half_width, 0, half_width))
        summary = PositionBiasSummary(source=source, exponent=middle, low=low, high=high)
        return PositionBiasEstimate(_build_curve(point), scenarios, summary)

    def build_bounds(self) -> PositionBiasEstimate:
        """Return the bounds. A fold may or may not be due to examination. Losses peak near the midpoint."""
        decay, folds = self._decay.parameters.copy(), np.append(0, self._folds)
        decay[0] += max(2 * _MIN_EXPONENT - self._exponent_weights @ decay, 0)
        upper = decay.copy()
        upper[0] += Z_95 * self.get_exponent_std(self._decay)
        point = folds + _BOUNDED_DECAY_FRACTION * (decay - folds)
        scenarios = [0 * upper, (decay + folds) / 2, upper, *([folds, upper - folds] if folds.any() else [])]
        exponent, high = (float(self._exponent_weights @ parameters) for parameters in (point, upper))
        summary = PositionBiasSummary(source="bounded", exponent=exponent, low=0.0, high=high)
        return PositionBiasEstimate(_build_curve(point), [*map(_build_curve, scenarios)], summary)

    def _fit_curve(
        self, sets: ChoiceSets, step_means: Floats, step_stds: Floats, is_adaptive: np.typing.ArrayLike = True
    ) -> _CurveFit:
        """Fit the conditional logit. The covariance is inflated by the design effect of clustering by user."""
        choices, feature_count = sets.choices, len(sets.choices.features)
        start = np.append(_EXPONENT_PRIOR_MEAN, step_means)
        prior = Prior(
            np.append(np.zeros(feature_count), start),
            np.array([*[_FEATURE_PRIOR_STD] * feature_count, _EXPONENT_PRIOR_STD, *step_stds]),
            [np.append(np.zeros(feature_count + 1, np.bool_), np.broadcast_to(is_adaptive, len(step_stds)))],
        )
        coefficients = np.zeros((len(choices), feature_count))
        shift, curve, covariance = choices.fit(coefficients, _build_curve(start), prior)
        residuals = choices.counts - choices.compute_likelihood(coefficients + shift, curve).expected_counts
        row = covariance[feature_count]
        by_position = row[feature_count:] @ _build_design(np.arange(1, choices.positions.max() + 1))
        sensitivities = row[:feature_count] @ choices.features + by_position[choices.positions - 1]
        influences = np.add.reduceat(residuals * sensitivities, choices.offsets[:-1])
        clustered = np.bincount(self._clusters[sets.search_indices], influences)
        design_effect = max(float(clustered @ clustered) / max(float(influences @ influences), 1e-300), 1.0)
        return _CurveFit(
            np.array([curve.exponent, *curve.steps]), design_effect * covariance[feature_count:, feature_count:]
        )


def _build_design(positions: Ints) -> Floats:
    """Return [parameter, position], whose product with a parameter vector is the log examination."""
    return np.array([-np.log(positions), *(positions >= step for step in STEP_POSITIONS)])


def _build_curve(parameters: Floats) -> PositionBias:
    return PositionBias(float(parameters[0]), parameters[1:].tolist())
