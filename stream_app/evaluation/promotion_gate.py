"""The promotion gate: a model is promoted on evidence of a gain, not for a lack of evidence of harm."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stream_app.config.definition import Definition
from stream_app.evaluation.bootstrap import compute_weighted_means
from stream_app.evaluation.ips_estimator import EvaluationResult
from stream_app.ranking.gate_result import GateResult, MetricDelta
from stream_app.ranking.model import Model

# The gate runs again at every retraining, on nearly the same holdout. This is Pocock's boundary for 24 looks.
REPEATED_TEST_Z = 2.7
FLOOR_TOLERANCE = 0.01  # of the default: a model is trained to reach a binding floor, so it cannot clearly exceed it
_MIN_RELATIVE_GAIN = 0.001  # of the default, for an outcome metric
_MIN_STANDARDIZED_GAIN = 0.005  # of the standard deviation, for an outcome-free metric
_MAX_INCUMBENT_SHORTFALL = 0.1  # of the objectives' gains
_MIN_SEARCHES_WITH_OUTCOMES = 20  # with fewer, the bootstrap is unreliable
_MEASURED_EXPONENT_WIDTH = 0.15  # exploration stops when the exponent's interval is this narrow
_MIN_POSITION_BIAS_WIDENING = 1.1  # or when it widens no undecided interval by this factor


class BoundTest(NamedTuple):
    """A one-sided test that `delta` exceeds `threshold`. `lower_bound` allows for repeated testing."""

    delta: MetricDelta
    lower_bound: float
    threshold: float
    requirement: str

    @property
    def passes(self) -> bool:
        return self.lower_bound > self.threshold

    def estimate_size_factor(self) -> float:
        """Return by what factor the log must grow for the test to pass, if the mean stays."""
        error = self.delta.change - self.lower_bound
        distance = max(self.delta.change - self.threshold, error / 5)
        return max(1.5 * (error / distance) ** 2, 1.5) if distance > 0 else 1.5


def apply_promotion_gate(model: Model, result: EvaluationResult) -> GateResult:
    """Return the decision on `model`, which is column 1 of `result`. Column 2, if present, is the active model."""
    definition, deltas, search_count = model.definition, result.compute_deltas(), len(result.unit_ids)
    objectives = [delta for delta in deltas if delta.metric in definition.objectives]

    def decide(status: str, reason: str, size_factor: float = 0, *, needs_exploration: bool = False) -> GateResult:
        return GateResult(
            status=status,
            reason=reason,
            search_count=search_count,
            required_searches=int(float(f"{size_factor * (search_count + model.search_count):.2g}")) or None,
            deltas=deltas,
            position_bias=result.position_bias,
            needs_exploration=needs_exploration,
        )

    if not any(delta.low or delta.high for delta in deltas):
        return decide("rejected", "it ranks as default weights do")
    outcome_count = int(np.count_nonzero(~np.isnan(result.metric_values[:, -1, 0])))
    has_outcomes = outcome_count >= _MIN_SEARCHES_WITH_OUTCOMES
    if violations := _find_violations(model, [delta for delta in deltas if has_outcomes or delta.basis == "exact"]):
        return decide("rejected", "; ".join(violations))
    if not has_outcomes:
        reason = f"only {outcome_count} of the {search_count:,} holdout searches have an outcome"
        return decide("inconclusive", reason, 2 * _MIN_SEARCHES_WITH_OUTCOMES / max(outcome_count, 1))

    gain_tests = _build_gain_tests(definition, result, deltas)
    if all(test.delta.high <= test.threshold for test in gain_tests):
        return decide("rejected", _describe_tests(definition, gain_tests))
    undecided = [test for test in build_floor_tests(definition, result) if not test.passes]
    if not any(test.passes for test in gain_tests):
        undecided.insert(0, min(gain_tests, key=lambda test: (test.estimate_size_factor(), -test.delta.gain)))
    if undecided:
        reason = _describe_tests(definition, undecided)
        size_factor = max(test.estimate_size_factor() for test in undecided)
        if not _is_limited_by_position_bias(result, undecided):
            return decide("inconclusive", reason, size_factor)
        reason += f". Position bias: {result.position_bias.describe()}"
        is_bounded = result.position_bias.source == "bounded"  # then more searches of the same kind decide nothing
        return decide("inconclusive", reason, 0 if is_bounded else size_factor, needs_exploration=True)
    if result.metric_values.shape[2] > 2 and (shortfall := _compute_incumbent_shortfall(definition, result, deltas)):
        return decide("rejected", f"its objectives gain {shortfall:.0%} less than under the active model")

    rising = [test.delta for test in gain_tests if test.passes]
    findings = [f"{delta.metric} improves by {_format_delta(definition, delta)}" for delta in rising[:3]]
    if len(rising) > 3:
        findings.append(f"{len(rising)} of {len(objectives)} objectives clearly improve")
    findings += [
        f"{delta.metric} keeps its floor of {definition.floors[delta.metric]} at {_format_delta(definition, delta)}"
        for delta in deltas
        if delta.metric in definition.floors
    ]
    return decide("promoted", "; ".join(findings))


def _find_violations(model: Model, deltas: list[MetricDelta]) -> list[str]:
    """Describe each objective that clearly falls, and each floor that is clearly violated."""
    definition, violations = model.definition, []
    for delta in deltas:
        floor = definition.guardrail_floors.get(delta.metric)
        if floor and delta.high < floor.get_min_change(delta.default):
            violations.append(
                f"{delta.metric} has a floor of {floor}, and changes by {_format_delta(definition, delta)}"
            )
        elif delta.metric in definition.objectives and delta.high < 0:
            violations.append(f"{delta.metric} must improve, and changes by {_format_delta(definition, delta)}")
    return violations


def _build_gain_tests(definition: Definition, result: EvaluationResult, deltas: list[MetricDelta]) -> list[BoundTest]:
    """Return a test for each objective. One must pass, so the error rate is split among them (Bonferroni)."""
    z = -NormalDist().inv_cdf(NormalDist().cdf(-REPEATED_TEST_Z) / len(definition.objectives))
    tests = []
    for delta, strict in zip(deltas, result.compute_deltas(z=z), strict=True):
        if delta.metric in definition.objectives:
            is_exact = delta.basis == "exact"
            min_gain = _MIN_STANDARDIZED_GAIN * delta.deviation if is_exact else _MIN_RELATIVE_GAIN * abs(delta.default)
            tests.append(BoundTest(delta, strict.low, min_gain, "must improve"))
    return tests


def build_floor_tests(definition: Definition, result: EvaluationResult) -> list[BoundTest]:
    """Return a test for each floor on an outcome metric. An exact metric may equal its floor, and needs none."""
    tests = []
    for delta, strict in zip(result.compute_deltas(), result.compute_deltas(z=REPEATED_TEST_Z), strict=True):
        if delta.basis == "estimated" and (floor := definition.guardrail_floors.get(delta.metric)):
            threshold = floor.get_min_change(delta.default) - FLOOR_TOLERANCE * abs(delta.default)
            tests.append(BoundTest(delta, strict.low, threshold, f"has a floor of {floor}"))
    return tests


def _is_limited_by_position_bias(result: EvaluationResult, undecided: list[BoundTest]) -> bool:
    """Return whether randomized traffic would clearly narrow the interval of one of the `undecided` tests."""
    summary = result.position_bias
    is_measured = summary.source != "bounded" and summary.high - summary.low <= _MEASURED_EXPONENT_WIDTH
    if is_measured or summary.source == "score":
        return False
    sampling_lows = {delta.metric: delta.low for delta in result.compute_deltas(with_position_bias=False)}
    return any(
        delta.change - delta.low > _MIN_POSITION_BIAS_WIDENING * (delta.change - sampling_lows[delta.metric])
        for delta, *_ in undecided
    )


def _compute_incumbent_shortfall(definition: Definition, result: EvaluationResult, deltas: list[MetricDelta]) -> float:
    """Return the fraction of the active model's gains that is lost, if that is clear and its floors hold. Else 0."""
    incumbent_deltas, floors = result.compute_deltas(2), definition.guardrail_floors
    for delta in incumbent_deltas:
        if delta.metric in floors and delta.change < floors[delta.metric].get_min_change(delta.default):
            return 0
    priorities = np.array([definition.objectives.get(name, 0.0) for name in result.names])
    scales = [
        max(abs(new.change), abs(old.change), new.high - new.low) or math.inf
        for new, old in zip(deltas, incumbent_deltas, strict=True)
    ]
    differences = np.nan_to_num(result.metric_values[:, :, 1] - result.metric_values[:, :, 2])
    relative_gains = differences @ (priorities / priorities.sum() / scales)[:, None]
    if result.compute_intervals(relative_gains)[1, 0] >= -_MAX_INCUMBENT_SHORTFALL:
        return 0
    return -float(compute_weighted_means(relative_gains, result.weights)[0])


def _describe_tests(definition: Definition, tests: list[BoundTest]) -> str:
    """Return one clause for each metric of `tests`, with its requirements and its change."""
    clauses = []
    for metric, delta in {test.delta.metric: test.delta for test in tests}.items():
        requirements = " and ".join(test.requirement for test in tests if test.delta.metric == metric)
        clauses.append(f"{metric} {requirements}, and changes by {_format_delta(definition, delta)}")
    return "; ".join(clauses)


def _format_delta(definition: Definition, delta: MetricDelta) -> str:
    """Return the change and its 95% interval: in percent or, for a correlation or a default of 0, in its units."""
    is_correlation = definition.metrics[delta.metric].spec.is_correlation
    in_percent = not is_correlation and delta.default
    figures = [
        f"{delta.to_percent(amount):+.1f}%" if in_percent else f"{amount:+.3g}"
        for amount in (delta.change, delta.low, delta.high)
    ]
    return "{1}{0} ({2} to {3})".format(" τ" if is_correlation else "", *figures)
