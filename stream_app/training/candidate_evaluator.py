"""Simulating candidates on a sample of the training set, and stating a policy in the units of their gains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stream_app.batch import Bools, Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.evaluation.robust import Bounds
from stream_app.ranking.relevance_model import RelevanceModel
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import Candidates
from stream_app.ranking.weight_selector import SimulationInput, SimulationInputBuilder
from stream_app.relevance.observed_outcomes import NaiveMetrics, compute_search_mean, compute_search_std
from stream_app.training.nash_solver import PolicyConstraints

_LEVEL_MARGIN_ERRORS = 2.0  # the safety margin of a level floor, in standard errors of the metric's mean


@dataclass(frozen=True, slots=True)
class MetricScales:
    """What a sample shows of the policy's metrics. Each array is [metric]."""

    definition: Definition
    means: Floats  # under default weights, as simulated
    standard_errors: Floats  # of `means`
    naive_means: Floats  # under default weights, on the logged outcomes
    units: Floats  # the root mean square change over random candidates
    max_gains: Floats  # the mean change if each search optimized that metric alone

    @property
    def noise_levels(self) -> Floats:
        """The changes that rounding errors can explain."""
        return 1e-12 * np.abs(self.means) + 1e-100

    @property
    def unimprovable(self) -> Bools:
        """The metrics that no candidate raises in any search."""
        return self.max_gains <= self.noise_levels

    def calibrate(self, changes: Floats) -> MetricScales:
        """Return these scales with the `units` and `max_gains` of `changes` [search, candidate, metric]."""
        units = np.sqrt((changes**2).mean(axis=(0, 1)))
        units = np.where(units > self.noise_levels, units, 1e6 * self.noise_levels)
        return replace(self, units=units, max_gains=changes.max(axis=1).mean(axis=0))

    def build_constraints(self, safety_margins: Floats | float = 0.0) -> PolicyConstraints:
        """Return the policy in `units`. An unimprovable objective gets a floor of 0 instead of a priority.

        `safety_margins` [metric] raise the floors of outcome metrics by those fractions of their means.
        """
        definition, names = self.definition, self.definition.policy_metrics
        metrics = [definition.metrics[name] for name in names]
        needs_outcomes = np.array([metric.needs_outcomes for metric in metrics])
        priorities = np.array([definition.objectives.get(name, 0.0) for name in names])
        floors = np.where(self.unimprovable & (priorities > 0), 0, np.nan)
        priorities[self.unimprovable] = 0
        # Outcome objectives gain priority with the number of the others, which would otherwise outweigh them.
        priorities[needs_outcomes] *= np.cbrt((np.count_nonzero(priorities[~needs_outcomes]) or 2) / 2)
        margins = safety_margins * np.abs(self.means) * needs_outcomes
        for name, floor in definition.floors.items():
            row = names.index(name)
            # Expected DCG is on another scale than NDCG, so a floor in NDCG's units becomes a fraction of it.
            stated_mean = self.naive_means[row] if metrics[row].spec.normalized else self.means[row]
            min_change = floor.get_min_change(stated_mean) * (self.means[row] / stated_mean if stated_mean else 1)
            margin = margins[row] + floor.is_level * _LEVEL_MARGIN_ERRORS * self.standard_errors[row]
            max_margin = max(self.max_gains[row] - min_change, 0) / 2  # the other half is left to the objectives
            floors[row] = np.fmax(floors[row], min_change + min(margin, max_margin))
        return PolicyConstraints(priorities, floors / self.units)


class CandidateEvaluator:
    """Simulates candidates on `log`, with rules applied. Without `cache_inputs`, each call reads the log again."""

    def __init__(
        self,
        definition: Definition,
        log: SearchLog,
        relevance_model: RelevanceModel,
        score_std: float,
        value_bounds: dict[str, Bounds],
        fairness_iterations: int = 0,
        *,
        cache_inputs: bool = True,
    ) -> None:
        self._log, self.fairness_iterations = log, fairness_iterations
        self._builder = SimulationInputBuilder(
            definition, relevance_model, score_std, value_bounds, fairness_iterations
        )
        self._scorer = Scorer(definition, self._builder.fields)
        self._definition = definition
        self._cached_inputs = list(self._iter_inputs()) if cache_inputs else None
        steering_count = len(definition.policy_metrics) if score_std else 0
        self.default_weights = np.append(self._scorer.weights, np.zeros(steering_count))
        self._baseline: Floats | None = None

    def _iter_inputs(self) -> Iterator[SimulationInput]:
        return (self._builder.build_input(self._scorer.score(chunk.batch)) for chunk in self._log.iter_chunks())

    def simulate_changes(self, weights: Floats) -> Floats:
        """Return [search, candidate, metric]: the change under each row of `weights` against default weights.

        In the first call, row 0 must be `default_weights`.
        """
        candidates = Candidates(weights)
        inputs: Iterable[SimulationInput] = self._cached_inputs or self._iter_inputs()
        values = np.concatenate([candidates.simulate(*chunk_input) for chunk_input in inputs])
        if self._baseline is None:
            self._baseline = values[:, :, :1].copy()
        return np.ascontiguousarray(np.nan_to_num(values - self._baseline, copy=False).transpose(0, 2, 1))

    def compute_scales(self, changes: Floats) -> MetricScales:
        """Return the scales of this sample, given `changes` from `simulate_changes`."""
        assert self._baseline is not None
        definition, baseline = self._definition, self._baseline[:, :, 0]
        means = compute_search_mean(baseline)
        naive_means, names = means.copy(), definition.policy_metrics
        if rows := [row for row, name in enumerate(names) if definition.metrics[name].spec.normalized]:
            naive_metrics, scorer = NaiveMetrics(definition, [names[row] for row in rows]), Scorer(definition, ())
            chunks = ((scorer.score(chunk.batch), chunk) for chunk in self._log.iter_chunks())
            values = [naive_metrics.compute_order_metrics(scored, chunk, [scored.order]) for scored, chunk in chunks]
            naive_means[rows] = compute_search_mean(np.concatenate(values)[:, :, 0])
        standard_errors = compute_search_std(baseline) / np.sqrt(len(baseline))
        return MetricScales(definition, means, standard_errors, naive_means, means, means).calibrate(changes)
