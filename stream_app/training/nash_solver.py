"""The Nash bargaining solution: metric weights under which each search's best candidate serves all objectives.

It maximizes Σ priority × log(mean gain) over the objectives, subject to the floors. The dual problem is convex, and
has one variable for each objective and floor. Those variables add up to the metric weights.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from stream_app.batch import Bools, Floats

_SMOOTHING = 0.01  # the softmax temperature that replaces the dual's maximum, whose mean is about 1
_LOG_MULTIPLIER_BOUNDS = (-12.0, 9.0)
_MAX_REPAIR_STEPS = 30
_MIN_GAIN = 1e-7
_FLOOR_TOLERANCE = 1e-3  # in the unit of the gains
_MIN_BINDING_MULTIPLIER = 0.01


@dataclass(frozen=True, slots=True)
class PolicyConstraints:
    """A policy's objectives and floors, on each metric's mean gain."""

    priorities: Floats  # [metric]: 0 where it is no objective
    floors: Floats  # [metric]: NaN where it has none

    def select_metrics(self, selected: Bools) -> PolicyConstraints:
        """Return the constraints on the `selected` [metric] alone."""
        return PolicyConstraints(self.priorities * selected, np.where(selected, self.floors, np.nan))

    def is_satisfied_by(self, gains: Floats) -> Bools:
        """Return, for mean `gains` [..., metric], whether every objective rises and every floor holds."""
        violated = ((self.priorities > 0) & (gains < _MIN_GAIN)) | (gains < self.floors - _FLOOR_TOLERANCE)
        return np.asarray(~violated.any(axis=-1))


@dataclass(frozen=True, slots=True)
class NashSolution:
    metric_weights: Floats  # [metric]
    gains: Floats  # [metric]: the mean gains under `metric_weights`
    binding: Bools  # [metric]: whether its floor limits the objectives


def solve_nash_bargaining(gains: Floats, constraints: PolicyConstraints) -> NashSolution:
    """Solve for `gains` [search, candidate, metric], in units of about 1. Infeasible `constraints` stay violated."""
    objectives, floored = np.flatnonzero(constraints.priorities), np.flatnonzero(~np.isnan(constraints.floors))
    objective_count, metric_count = len(objectives), gains.shape[2]
    priorities = constraints.priorities[objectives] / (constraints.priorities.sum() or 1)
    metrics, floors = np.append(objectives, floored), constraints.floors[floored]
    flat_gains = gains.reshape(-1, metric_count)

    def evaluate_dual(log_multipliers: Floats) -> tuple[float, Floats]:
        multipliers = np.exp(log_multipliers)
        utilities = (flat_gains @ np.bincount(metrics, multipliers, metric_count)).reshape(gains.shape[:2])
        best = utilities.max(axis=1, keepdims=True)
        odds = np.exp(np.maximum((utilities - best) / _SMOOTHING, -30))
        total = odds.sum(axis=1, keepdims=True)
        mean_gains = (odds / total).ravel() @ flat_gains / len(gains)
        value = (best + _SMOOTHING * np.log(total)).mean() - priorities @ log_multipliers[:objective_count]
        gradient = multipliers * (mean_gains[metrics] - np.append(np.zeros(objective_count), floors))
        gradient[:objective_count] -= priorities
        return float(value - multipliers[objective_count:] @ floors), gradient

    start = np.append(np.log(4 * priorities), np.zeros(len(floored)))
    bounds, options = [_LOG_MULTIPLIER_BOUNDS] * len(start), {"maxiter": 100, "gtol": 1e-4}
    log_multipliers = minimize(evaluate_dual, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    multipliers, min_gains = np.exp(log_multipliers), np.append(np.full(objective_count, _MIN_GAIN), floors)
    for step in range(_MAX_REPAIR_STEPS):  # without smoothing, a constraint may be slightly violated
        weights = np.bincount(metrics, multipliers, metric_count).astype(float)
        selected = (flat_gains @ weights).reshape(gains.shape[:2]).argmax(axis=1)
        mean_gains = gains[np.arange(len(gains)), selected].mean(axis=0)
        violated = mean_gains[metrics] < min_gains
        if not violated.any() or log_multipliers.max() == _LOG_MULTIPLIER_BOUNDS[1]:
            break
        multipliers[violated] = multipliers[violated] * (1 + 0.003 * 1.2**step) + 1e-4
    floor_multipliers = np.bincount(floored, multipliers[objective_count:], metric_count)
    return NashSolution(weights, mean_gains, floor_multipliers > _MIN_BINDING_MULTIPLIER)


def find_conflicting_metrics(gains: Floats, constraints: PolicyConstraints) -> Bools:
    """Return [metric]: an irreducible infeasible subset of the infeasible `constraints`, by a deletion filter."""
    conflicting: Bools = (constraints.priorities > 0) | ~np.isnan(constraints.floors)
    for metric in np.flatnonzero(conflicting)[::-1]:
        conflicting[metric] = False
        rest = constraints.select_metrics(conflicting)
        conflicting[metric] = not conflicting.any() or rest.is_satisfied_by(solve_nash_bargaining(gains, rest).gains)
    return conflicting


def select_greedy_cover(utilities: Floats, count: int, selected: list[int]) -> list[int]:
    """Extend `selected` by up to `count` candidates that most raise the maxima of `utilities` [search, candidate]."""
    selected, best = list(selected), utilities[:, selected].max(axis=1)
    for _ in range(count):
        improvements = np.maximum(utilities - best[:, None], 0).sum(axis=0)
        if improvements.max() <= 0:
            break
        selected.append(int(improvements.argmax()))
        best = np.maximum(best, utilities[:, selected[-1]])
    return selected
