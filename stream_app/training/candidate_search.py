"""The `simulation` method: an evolutionary search for a few candidates, and the metric weights that select one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.config.metric_specs import Aggregation
from stream_app.errors import TrainingError
from stream_app.evaluation.robust import Bounds, compute_value_bounds
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.model import Model
from stream_app.ranking.relevance_model import RelevanceModel
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.training_diagnostics import TrainingDiagnostics
from stream_app.relevance.linear_model import compute_within_search_std
from stream_app.relevance.observed_outcomes import find_searches_with_outcomes
from stream_app.training.candidate_evaluator import CandidateEvaluator, MetricScales
from stream_app.training.nash_solver import (
    NashSolution,
    find_conflicting_metrics,
    select_greedy_cover,
    solve_nash_bargaining,
)

CANDIDATE_COUNT = 16
_SEARCH_SAMPLE_LIMITS = 1500, 500_000  # searches and items on which candidates are compared
_SOLVER_SAMPLE_LIMITS = 20_000, 1_000_000  # searches and items on which the metric weights are solved
_MAX_SIMULATION_COST = 100_000_000  # operations for one candidate on the search sample
_MIN_SAMPLE_SEARCHES = 150
_GENERATION_COUNT = 8
_CHILDREN_PER_GENERATION = 96
_SURVIVORS_PER_GENERATION = 6
_MAX_STEERING = {False: 8.0, True: 24.0}  # by whether the metric needs outcomes
_OPTIMISM = 0.8  # divided by √(searches with an outcome): the fraction by which an outcome metric is overpredicted
_LEVEL_STEERING_FRACTIONS = (0.15, 0.4, 1.0)  # of the unused steering range, in the candidates kept for a level floor
_FAIRNESS_ITERATIONS = 3
_MIN_ITERATION_GAIN = 1.005  # the factor by which they must raise the Nash product, since they cost time in serving
_SEARCH_STAGE = "Searching for candidates"


class CandidateSearch:
    """Finds the candidates for the definition's policy. Raises TrainingError if no weights raise any objective."""

    _scales: MetricScales
    _fairness_iterations: int

    def __init__(
        self,
        definition: Definition,
        log: SearchLog,
        relevance_model: RelevanceModel,
        value_bounds: dict[str, Bounds],
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._definition, self._relevance_model, self._value_bounds = definition, relevance_model, value_bounds
        self._search_count = len(log)
        self._optimism_margin = _OPTIMISM / np.sqrt(len(find_searches_with_outcomes(log)))
        random = np.random.default_rng(seed)
        sample = _sample_for_search(definition, log, random)
        scored = Scorer(definition, ()).score(sample.batch)
        self._score_std = (compute_within_search_std(scored, scored.scores) or 1.0) if definition.steering else 0.0
        self._low, self._high = _get_weight_ranges(definition, with_steering=bool(self._score_std))
        self._weights = self._evolve_candidates(sample, random, progress)

        sample = _sample_searches(log, random, *_SOLVER_SAMPLE_LIMITS)
        evaluator = CandidateEvaluator(
            definition,
            sample,
            relevance_model,
            self._score_std,
            value_bounds,
            self._fairness_iterations,
            cache_inputs=False,
        )
        changes = evaluator.simulate_changes(self._weights)
        units, max_gains = self._scales.units, self._scales.max_gains
        self._scales = replace(evaluator.compute_scales(changes), units=units, max_gains=max_gains)
        self._gains = changes / units
        progress(_SEARCH_STAGE, 1)

    def _evolve_candidates(self, sample: SearchLog, random: np.random.Generator, progress: ProgressCallback) -> Floats:
        """Return [candidate, term], of which the first is the default. Sets `_scales` and `_fairness_iterations`."""
        definition = self._definition
        build_evaluator = partial(
            CandidateEvaluator, definition, sample, self._relevance_model, self._score_std, self._value_bounds
        )
        evaluator = build_evaluator()
        weights = np.vstack([evaluator.default_weights, self._sample_weights(random, 2 * _CHILDREN_PER_GENERATION - 1)])
        gains = evaluator.simulate_changes(weights)
        aggregations = [definition.metrics[name].spec.aggregation for name in definition.policy_metrics]
        if self._score_std and Aggregation.GROUP_SQUARE_ROOTS in aggregations:
            iterated_evaluator, scales = build_evaluator(_FAIRNESS_ITERATIONS), evaluator.compute_scales(gains)
            iterated_gains = iterated_evaluator.simulate_changes(weights)
            products = [self._compute_nash_product(changes, scales) for changes in (gains, iterated_gains)]
            if products[1] > _MIN_ITERATION_GAIN * products[0]:
                evaluator, gains = iterated_evaluator, iterated_gains
        self._scales, self._fairness_iterations = evaluator.compute_scales(gains), evaluator.fairness_iterations
        gains /= self._scales.units
        constraints = self._scales.build_constraints(self._optimism_margin)
        if not constraints.priorities.any():
            raise TrainingError(
                f"the log shows no room for gain: no weights raise any objective of policy {definition.policy} "
                f"({', '.join(definition.objectives)}). Add searches, or item fields that predict outcomes. Also check "
                "that fields vary within searches, that lists are longer than top_k for a fairness metric, and that "
                "an adjustment has a range or steering is above 0"
            )

        kept = select_greedy_cover(gains @ constraints.priorities, _SURVIVORS_PER_GENERATION, [0])
        kept = list(dict.fromkeys([*kept, *gains.mean(axis=0).argmax(axis=0).tolist()]))  # and each metric's best
        weights, gains = weights[kept], gains[:, kept]
        for generation in range(_GENERATION_COUNT):
            progress(_SEARCH_STAGE, generation / _GENERATION_COUNT)
            metric_weights, parents = solve_nash_bargaining(gains, constraints).metric_weights, range(len(weights))
            children = self._cross_over_and_mutate(random, weights, gains @ metric_weights)
            weights = np.vstack([weights, children])
            gains = np.hstack([gains, evaluator.simulate_changes(children) / self._scales.units])
            kept = select_greedy_cover(gains @ metric_weights, _SURVIVORS_PER_GENERATION, list(parents))
            weights, gains = weights[kept], gains[:, kept]

        utilities = gains @ solve_nash_bargaining(gains, constraints).metric_weights
        level_candidates = self._build_level_candidates(weights[utilities.mean(axis=0).argmax()])
        # A safety margin may raise an outcome floor later, so the candidate that is best for it must stay.
        floored = [definition.policy_metrics.index(name) for name in definition.floors]
        kept = list(dict.fromkeys([0, *gains.mean(axis=0).argmax(axis=0)[floored].tolist()]))[: CANDIDATE_COUNT // 4]
        kept = select_greedy_cover(utilities, CANDIDATE_COUNT - len(kept) - len(level_candidates), kept)
        return np.vstack([weights[kept], *level_candidates])

    def _compute_nash_product(self, changes: Floats, scales: MetricScales) -> float:
        """Return the weighted geometric mean of the objectives' gains that `changes` allow; 0 if it is infeasible."""
        constraints = scales.build_constraints(self._optimism_margin)
        if not constraints.priorities.any():
            return 0
        gains = solve_nash_bargaining(changes / scales.units, constraints).gains
        exponents = constraints.priorities / constraints.priorities.sum()
        return float(np.prod(gains**exponents)) if constraints.is_satisfied_by(gains) else 0

    def _build_level_candidates(self, best_weights: Floats) -> list[Floats]:
        """Return variants of `best_weights` with more steering for each level floor, for when the item mix shifts."""
        definition, candidates = self._definition, []
        names = [name for name, floor in definition.floors.items() if floor.is_level and self._score_std]
        for fraction in reversed(_LEVEL_STEERING_FRACTIONS):
            for name in names:
                term = len(definition.adjustments) + definition.policy_metrics.index(name)
                weights = best_weights.copy()
                weights[term] += fraction * (self._high[term] - weights[term])
                if fraction == 1:  # the other steering terms would dilute it
                    weights[len(definition.adjustments) :] *= 0.25
                    weights[term] = self._high[term]
                candidates.append(self._round_weights(weights[None])[0])
        return candidates[: CANDIDATE_COUNT // 2 - 2]

    def build_model(self, gate_margins: Mapping[str, float] | None = None) -> Model:
        """Solve for the metric weights. Raises TrainingError if the objectives and floors cannot be met together.

        `gate_margins` raise the floors of outcome metrics, by name, by those fractions of their means.
        """
        definition, scales, names = self._definition, self._scales, self._definition.policy_metrics
        gate_margins = dict(gate_margins or {})
        solution = self._solve(self._optimism_margin + np.array([gate_margins.get(name, 0) for name in names]))
        unimprovable = [
            name
            for name, flag in zip(names, scales.unimprovable, strict=True)
            if flag and name in definition.objectives
        ]
        return Model(
            definition=definition,
            candidates=self._weights.tolist(),
            relevance_model=self._relevance_model,
            metric_weights=(solution.metric_weights / scales.units).tolist(),
            score_std=self._score_std,
            fairness_iterations=self._fairness_iterations,
            search_count=self._search_count,
            value_bounds=self._value_bounds,
            diagnostics=TrainingDiagnostics(
                expected_deltas=dict(zip(names, (solution.gains * scales.units).tolist(), strict=True)),
                binding_floors=np.array(names)[solution.binding].tolist(),
                unimprovable_objectives=unimprovable,
                gate_margins=gate_margins,
            ),
            notes=[f"No weights raise {name}, so it is only kept from falling." for name in unimprovable],
        )

    def compute_floor_slack(self, model: Model) -> dict[str, float]:
        """Return, for each floor, the gate margin that the expected change under `model` just meets."""
        scales, floors = self._scales, self._scales.build_constraints(self._optimism_margin).floors
        return {
            name: float(max(expected - floors[row] * scales.units[row], 0) / (abs(scales.means[row]) or 1))
            for row, (name, expected) in enumerate(model.diagnostics.expected_deltas.items())
            if name in self._definition.floors
        }

    def _solve(self, safety_margins: Floats) -> NashSolution:
        """Return the solution with the largest feasible fraction of `safety_margins`."""
        for fraction in (1.0, 0.6, 0.3, 0.0):
            constraints = self._scales.build_constraints(fraction * safety_margins)
            if constraints.is_satisfied_by((solution := solve_nash_bargaining(self._gains, constraints)).gains):
                return solution
        floors, requirements = self._definition.floors, []
        is_conflicting = find_conflicting_metrics(self._gains, constraints)
        if is_conflicting.sum() == 1 and constraints.priorities[is_conflicting].all():
            is_conflicting |= ~np.isnan(constraints.floors)  # it can rise alone, but the floors removed such candidates
        for name in np.array(self._definition.policy_metrics)[is_conflicting]:
            floor = floors.get(name)
            direction = "upward" if floor is None else f"to {floor}" if floor.is_level else f"by at least {floor}"
            requirements.append(f"{name} {direction}")
        raise TrainingError(
            f"policy {self._definition.policy} is infeasible: no weights move {' and at once '.join(requirements)}. "
            "The log shows no room for gain under it: remove or relax one of these, or widen the ranges"
        )

    def _sample_weights(self, random: np.random.Generator, count: int) -> Floats:
        """Return `count` random points in the ranges, each with its steering terms scaled by one random factor."""
        fractions = random.random((count, len(self._low)))
        fractions[:, len(self._definition.adjustments) :] *= random.random((count, 1))
        return self._round_weights(self._low + fractions * (self._high - self._low))

    def _cross_over_and_mutate(self, random: np.random.Generator, weights: Floats, utilities: Floats) -> Floats:
        """Return children of `weights`, drawn by how many searches each wins in `utilities` [search, candidate]."""
        count, low, high = _CHILDREN_PER_GENERATION, self._low, self._high
        win_counts = np.bincount(utilities.argmax(axis=1), minlength=len(weights)) + 0.5
        parents = weights[random.choice(len(weights), (2, count), p=win_counts / win_counts.sum())]
        blend = random.random((count, 1))
        children = blend * parents[0] + (1 - blend) * parents[1]
        noise = random.standard_normal(children.shape) * random.uniform(0.1, 0.7, (count, 1))
        is_adjustment = np.arange(len(low)) < len(self._definition.adjustments)
        return self._round_weights(children + noise * np.where(is_adjustment, (high - low) / 2, children + 0.03 * high))

    def _round_weights(self, weights: Floats) -> Floats:
        """Round to a thousandth of each range's magnitude, which keeps ranking messages short."""
        digits = 3 - np.floor(np.log10(np.maximum(self._high - self._low, 1e-12))).astype(int)
        columns = [column.round(digit_count) for column, digit_count in zip(weights.T, digits, strict=True)]
        return np.array(columns).T.clip(self._low, self._high)


def fit_fixed_weights(definition: Definition, log: SearchLog, relevance_model: RelevanceModel, seed: int = 0) -> Model:
    """Return the one set of adjustment weights that serves the policy best over all searches; else the defaults."""
    random = np.random.default_rng(seed)
    sample = _sample_for_search(definition, log, random)
    evaluator = CandidateEvaluator(definition, sample, relevance_model, 0.0, compute_value_bounds(definition, sample))
    low, high = _get_weight_ranges(definition, with_steering=False)
    random_weights = random.uniform(low, high, (255, len(low))).round(3).clip(low, high)
    weights = np.vstack([evaluator.default_weights, random_weights])
    changes = evaluator.simulate_changes(weights)
    scales = evaluator.compute_scales(changes)
    mean_gains, constraints = changes.mean(axis=0) / scales.units, scales.build_constraints()
    nash_products = np.log(np.maximum(mean_gains, 1e-9)) @ constraints.priorities
    best = weights[np.where(constraints.is_satisfied_by(mean_gains), nash_products, -np.inf).argmax()].tolist()
    return Model(definition=definition, candidates=[best], classifier=BoostedTrees([0.0]), search_count=len(log))


def _sample_for_search(definition: Definition, log: SearchLog, random: np.random.Generator) -> SearchLog:
    """Return the sample on which candidates are compared. It is smaller where one simulation costs more."""
    max_searches, max_items = _SEARCH_SAMPLE_LIMITS
    size, metric_count = float(log.batch.sizes.mean()), len(definition.policy_metrics)
    depth = min(size, max(definition.metrics[name].top_k or definition.top_k for name in definition.policy_metrics))
    cost = size * (depth + metric_count) + metric_count * depth**2 / 2 + 1
    affordable_searches = max(int(_MAX_SIMULATION_COST / cost), _MIN_SAMPLE_SEARCHES)
    return _sample_searches(log, random, min(max_searches, affordable_searches), max_items)


def _sample_searches(log: SearchLog, random: np.random.Generator, max_searches: int, max_items: int) -> SearchLog:
    indices = random.permutation(len(log))[:max_searches]
    return log.take(np.sort(indices[np.cumsum(log.batch.sizes[indices]) <= max_items]))


def _get_weight_ranges(definition: Definition, *, with_steering: bool) -> tuple[Floats, Floats]:
    """Return the lower and upper bounds [term] of a candidate's weights."""
    ranges = [adjustment.range or (adjustment.weight,) * 2 for adjustment in definition.adjustments.values()]
    for name in definition.policy_metrics if with_steering else ():
        ranges.append((0.0, definition.steering * _MAX_STEERING[definition.metrics[name].needs_outcomes]))
    low, high = np.array(ranges).T
    return low, high
