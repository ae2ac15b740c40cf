"""The conditional logit: a user chooses an item with probability softmax(β · features + log examination)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_app.batch import Bools, Floats, Ints, expand_ranges
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.relevance_model import STEP_POSITIONS, PositionBias, add_multiple, apply_softmax

FIXED_STD = 1e-4  # the prior standard deviation that holds a parameter at its mean
_MAX_HESSIAN_ITEMS = 150_000
_MAX_NEWTON_STEPS = 25
_MIN_NEWTON_DECREMENT = 0.02  # twice the predicted gain in log likelihood, below which the fit has converged
_STD_FACTORS = 0.7 ** np.arange(10)


@dataclass(frozen=True, slots=True)
class Prior:
    """An independent normal prior over the coefficient shifts, the position bias exponent, and its steps.

    Each mask in `groups` selects parameters whose `stds` are scaled down by empirical Bayes.
    """

    means: Floats
    stds: Floats
    groups: list[Bools]

    def select_precision(self, hessian: Floats, score: Floats) -> Floats:
        """Return the precisions that maximize the evidence for the log likelihood score·x − x·hessian·x / 2."""

        def compute_evidence(precision: Floats) -> float:
            posterior = hessian + np.diag(precision)
            explained = score @ np.linalg.solve(posterior, score)
            return float(explained - np.linalg.slogdet(posterior)[1] + np.log(precision).sum())

        precision: Floats = self.stds**-2.0
        for group in self.groups:
            options = [precision / np.where(group, factor**2, 1) for factor in _STD_FACTORS]
            precision = max(options, key=compute_evidence)
        return precision


class Likelihood(NamedTuple):
    """The negative log likelihood and its derivatives by each search's coefficients."""

    losses: Floats  # [search]
    gradient: Floats  # [search, feature]
    hessian: Floats  # [search, feature]: the diagonal
    expected_counts: Floats  # [item]


class LogitEstimate(NamedTuple):
    """A maximum a posteriori estimate. `covariance` is over `shift`, the exponent and the steps, in that order."""

    shift: Floats  # [feature]: added to every search's coefficients
    position_bias: PositionBias
    covariance: Floats


@dataclass(slots=True)
class Choices:
    """The impressions of searches that have an outcome."""

    offsets: Ints  # [search + 1]
    features: Floats  # [feature, item]
    positions: Ints  # [item], from 1
    counts: Floats  # [item]: the weighted number of times that it was chosen
    base_logits: Floats | None = None  # [item]: a fixed term of the utility

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def compute_likelihood(self, coefficients: Floats, position_bias: PositionBias) -> Likelihood:
        """Return the likelihood under `coefficients` [search, feature] and `position_bias`."""
        examination = position_bias.get_examination(np.arange(1, self.positions.max() + 1))
        logits = np.log(examination)[self.positions - 1]
        if self.base_logits is not None:
            logits += self.base_logits
        return Likelihood(*_compute_likelihood(self.offsets, self.features, self.counts, coefficients, logits))

    def fit(self, coefficients: Floats, position_bias: PositionBias, prior: Prior) -> LogitEstimate:
        """Fit a shift of `coefficients` [search, feature] and the position bias by Newton's method."""
        feature_count, positions = len(self.features), np.arange(1, self.positions.max() + 1)
        position_design = np.array([-np.log(positions), *(positions >= step for step in STEP_POSITIONS)])

        def split_parameters(point: Floats) -> tuple[Floats, PositionBias]:
            return point[:feature_count], PositionBias(float(point[feature_count]), point[feature_count + 1 :].tolist())

        def evaluate_point(point: Floats) -> tuple[float, Floats, Floats]:
            shift, trial_bias = split_parameters(point)
            losses, gradient, _, expected = self.compute_likelihood(coefficients + shift, trial_bias)
            bias_gradient = position_design @ np.bincount(self.positions, expected - self.counts)[1:]
            return losses.sum(), np.append(gradient.sum(axis=0), bias_gradient), expected

        point = np.array([*np.zeros(feature_count), position_bias.exponent, *position_bias.steps])
        loss, gradient, expected = evaluate_point(point)
        for _ in range(_MAX_NEWTON_STEPS):
            hessian, deviation = self._estimate_hessian(expected, position_design), point - prior.means
            precision = prior.select_precision(hessian, hessian @ deviation - gradient)
            gradient, posterior_hessian = gradient + precision * deviation, hessian + np.diag(precision)
            step = np.linalg.solve(posterior_hessian, gradient)
            while step @ gradient > _MIN_NEWTON_DECREMENT:
                trial = evaluate_point(point - step)
                if trial[0] + precision @ ((deviation - step) ** 2 - deviation**2) / 2 < loss:
                    break
                step /= 2
            else:
                break
            point, (loss, gradient, expected) = point - step, trial
        return LogitEstimate(*split_parameters(point), np.linalg.inv(posterior_hessian))

    def _estimate_hessian(self, expected_counts: Floats, position_design: Floats) -> Floats:
        """Return the full Hessian, scaled up from evenly spaced searches that hold about `_MAX_HESSIAN_ITEMS` items."""
        searches = np.arange(0, len(self), -(-int(self.offsets[-1]) // _MAX_HESSIAN_ITEMS))
        items, sizes = expand_ranges(self.offsets, searches), np.diff(self.offsets)[searches]
        starts, expected = np.cumsum(sizes) - sizes, expected_counts[items]
        design = np.vstack([self.features[:, items], position_design[:, self.positions[items] - 1]])
        weighted = design * expected
        sums, totals = np.add.reduceat(weighted, starts, axis=1), np.add.reduceat(expected, starts)
        hessian: Floats = weighted @ design.T - (sums / np.maximum(totals, 1e-12)) @ sums.T
        return hessian * float(expected_counts.sum() / max(expected.sum(), 1e-300))


def compute_logit_losses(offsets: Ints, counts: Floats, logits: Floats) -> tuple[Floats, Floats]:
    """Return each search's loss and each item's expected count, for `logits` [item] that include examination."""
    no_features, no_coefficients = np.empty((0, len(counts))), np.empty((len(offsets) - 1, 0))
    losses, _, _, expected_counts = _compute_likelihood(offsets, no_features, counts, no_coefficients, logits.copy())
    return losses, expected_counts


@kernel
def _compute_likelihood(
    offsets: Ints, features: Floats, counts: Floats, coefficients: Floats, logits: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the fields of `Likelihood`. `logits` [item] is overwritten with the expected counts."""
    losses = np.zeros(len(coefficients))
    gradient, hessian = np.zeros(coefficients.shape), np.zeros(coefficients.shape)
    _accumulate_likelihood(offsets, features, counts, coefficients, losses, gradient, hessian, logits)
    return losses, gradient, hessian, logits


@kernel_helper
def _accumulate_likelihood(
    offsets: Ints,
    features: Floats,
    counts: Floats,
    coefficients: Floats,
    losses: Floats,
    gradient: Floats,
    hessian: Floats,
    expected: Floats,
) -> None:
    for search in range(len(coefficients)):
        start, stop = offsets[search], offsets[search + 1]
        probabilities, total_count = expected[start:stop], 0.0
        for feature in range(len(features)):
            add_multiple(probabilities, coefficients[search, feature], features[feature, start:stop])
        apply_softmax(probabilities)
        for item in range(start, stop):
            if counts[item]:
                total_count += counts[item]
                losses[search] -= counts[item] * np.log(expected[item] + 1e-300)
                for feature in range(len(features)):
                    gradient[search, feature] -= counts[item] * features[feature, item]
        for feature in range(len(features)):
            values, mean, mean_square = features[feature, start:stop], 0.0, 0.0
            for item in range(len(probabilities)):
                mean += probabilities[item] * values[item]
                mean_square += probabilities[item] * values[item] ** 2
            gradient[search, feature] += total_count * mean
            hessian[search, feature] = total_count * max(mean_square - mean**2, 0.0)
        for item in range(len(probabilities)):
            probabilities[item] *= total_count
