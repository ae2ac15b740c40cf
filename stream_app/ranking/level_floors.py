"""Holding level floors, such as `">= 0.10"`, while the mix of searches shifts between retrainings."""

import numpy as np

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.ranking.simulator import select_best_candidates

_WINDOW_SEARCHES = 1000
_UPDATE_INTERVAL_SEARCHES = 250
_LOG2_INCREASE_RANGE = -10.0, 14.0  # of a metric weight, in units of the typical ratio of utility to metric
_BISECTION_STEPS = 10


def get_controlled_levels(definition: Definition) -> dict[int, float]:
    """Return the levels of the floors on metrics that need no outcomes, by index into `policy_metrics`."""
    return {
        definition.policy_metrics.index(name): floor.amount
        for name, floor in definition.floors.items()
        if floor.is_level and not definition.metrics[name].needs_outcomes
    }


class LevelFloorController:
    """Solves the dual problem again on a sliding window of simulated searches.

    Each floored metric gets the smallest weight, no lower than its trained one, at which the selected candidates
    meet its level over the window. `levels` is `get_controlled_levels`; `trained_weights` is [metric].
    """

    def __init__(self, levels: dict[int, float], trained_weights: Floats, candidate_count: int) -> None:
        self.metric_weights = trained_weights.copy()
        self._levels, self._trained_weights = levels, trained_weights
        self._window = np.empty((_WINDOW_SEARCHES, len(trained_weights), candidate_count))
        self._search_count = 0

    def add_searches(self, metric_values: Floats) -> None:
        """Add `metric_values` [search, metric, candidate] to the window, and update `metric_weights` when due."""
        previous_count, recent = self._search_count, metric_values[-_WINDOW_SEARCHES:]
        self._search_count += len(metric_values)
        self._window[np.arange(self._search_count - len(recent), self._search_count) % _WINDOW_SEARCHES] = recent
        if self._search_count // _UPDATE_INTERVAL_SEARCHES > previous_count // _UPDATE_INTERVAL_SEARCHES:
            for metric, level in self._levels.items():
                self.metric_weights[metric] = self._trained_weights[metric]
                self.metric_weights[metric] += self._solve_increase(self._window[: self._search_count], metric, level)

    def _solve_increase(self, window: Floats, metric: int, level: float) -> float:
        values, searches = window[:, metric], np.arange(len(window))

        def is_level_met(metric_values: Floats, weights: Floats) -> bool:
            return bool(np.nansum(values[searches, select_best_candidates(metric_values, weights)] - level) >= 0)

        if is_level_met(window, self.metric_weights):
            return 0.0
        deltas = np.nan_to_num(window - window[:, :, :1], copy=False)
        reduced = np.stack([self.metric_weights @ deltas, deltas[:, metric]], axis=1)  # utility, and the metric
        utility_scale, metric_scale = np.abs(reduced).mean(axis=(0, 2)).tolist()
        if metric_scale == 0:
            return 0.0
        unit, (low, high) = (utility_scale or 1.0) / metric_scale, _LOG2_INCREASE_RANGE
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if is_level_met(reduced, np.array([1.0, unit * 2**middle])) else (middle, high)
        return float(unit * 2**high)
