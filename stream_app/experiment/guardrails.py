"""Sequential tests on live totals: violated floors, overall and in rolling windows, and sample ratio mismatch."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats
from stream_app.config.definition import Definition, Floor
from stream_app.experiment.accumulator import LiftAccumulator, get_metric_key, select_totals
from stream_app.experiment.heavy_users import MAX_HEAVY_USERS
from stream_app.experiment.lift import LiftEstimate, LiftTotals, estimate_lift, get_sequential_critical_value
from stream_app.ranking.gate_result import GateResult, MetricDelta

MIN_GUARDRAIL_BUCKETS = 50
FALSE_POSITIVE_RATE = 0.01  # of ever reporting a violation of a floor that holds
CHECKPOINT_SEARCHES = 5000
_TOLERANCE = 0.01  # of the metric under default weights or, for an exact metric, of its standard deviation
_LEVEL_TOLERANCE = 0.05  # of the metric's standard deviation
_WINDOW_SCALES = 12  # the longest window has about 2^12 × CHECKPOINT_SEARCHES searches
_MISMATCH_Z_SCORE = 5.0


class FloorViolation(Struct, frozen=True):
    reason: str
    needs_rollback: bool = True  # False for a level that default weights miss by at least as much


class Checkpoint(Struct):
    """A copy of an accumulator's guardrail totals. What was added since is a rolling window."""

    sequence_number: int
    search_count: int  # in both arms
    totals: dict[str, bytes]


def find_violated_floor(
    definition: Definition, totals: LiftTotals, gate_result: GateResult | None, alpha: float = FALSE_POSITIVE_RATE
) -> FloorViolation | None:
    """Return a clear violation of a floor of `definition`, if `totals` show one. It may be called as they grow.

    Training makes a model just reach a binding floor, so each floor has a tolerance, in units that `gate_result`
    supplies. `alpha` is the probability of a false positive over all calls.
    """
    deltas = {delta.metric: delta for delta in gate_result.deltas} if gate_result else {}
    violations = []
    for name, floor in definition.guardrail_floors.items():
        paired, delta = not definition.metrics[name].needs_outcomes, deltas.get(name)
        live_floor = _convert_floor(definition, name, floor, delta)
        estimate = (
            estimate_lift(totals[name], paired=paired, min_buckets=MIN_GUARDRAIL_BUCKETS) if name in totals else None
        )
        deviation = delta.deviation if delta and paired else 0.0
        if estimate and live_floor and _is_below_floor(estimate, live_floor, deviation, alpha):
            needs_rollback = not floor.is_level or _is_below_floor(estimate, Floor(0, True), deviation, alpha)
            violations.append(
                FloorViolation(f"{name} is clearly under its floor of {floor} in live traffic", needs_rollback)
            )
    return max(violations, key=lambda violation: violation.needs_rollback, default=None)


def _convert_floor(definition: Definition, name: str, floor: Floor, delta: MetricDelta | None) -> Floor | None:
    """Return `floor` in live units. Live, a normalized metric is the gain a search, so only ratios carry over."""
    if floor.relative or not definition.metrics[name].spec.normalized:
        return floor
    if delta and delta.default:
        return Floor(floor.get_min_change(delta.default) / delta.default, True)
    return None if floor.is_level else Floor(floor.amount, True)


def _is_below_floor(estimate: LiftEstimate, floor: Floor, deviation: float, alpha: float) -> bool:
    if floor.is_level:
        control_factor, tolerance = 0.0, max(_LEVEL_TOLERANCE * deviation, _TOLERANCE * abs(floor.amount))
    else:
        control_factor = 1 + floor.amount * math.copysign(1, estimate.control) if floor.relative else 1
        tolerance = _TOLERANCE * max(deviation, abs(estimate.control))
    margin = estimate.treatment - estimate.control - floor.get_min_change(estimate.control) + max(tolerance, 1e-12)
    critical_value = get_sequential_critical_value(estimate.search_count, estimate.bucket_count, 2 * alpha)
    return margin + critical_value * estimate.get_standard_error(control_factor) < 0


def add_checkpoint(
    definition: Definition, checkpoints: Sequence[Checkpoint], accumulator: LiftAccumulator
) -> list[Checkpoint]:
    """Return `checkpoints` with one of `accumulator` added, thinned so that the windows' sizes about double."""
    keys = {get_metric_key(definition, name) for name in definition.guardrail_floors}
    newest = Checkpoint(
        checkpoints[-1].sequence_number + 1 if checkpoints else 1,
        accumulator.search_count + accumulator.control_count,
        {key: data for key, data in accumulator.totals.items() if key in keys},
    )

    def is_kept(sequence_number: int) -> bool:
        spacing = min(sequence_number & -sequence_number, 2 ** (_WINDOW_SCALES - 1))
        return newest.sequence_number - sequence_number < 2 * spacing

    return [checkpoint for checkpoint in (*checkpoints, newest) if is_kept(checkpoint.sequence_number)]


def find_window_violation(
    definition: Definition,
    accumulator: LiftAccumulator,
    checkpoints: Sequence[Checkpoint],
    gate_result: GateResult | None,
    excluded_buckets: Sequence[int] = (),
) -> FloorViolation | None:
    """Return a violation in what `accumulator` has gained since one of `checkpoints`.

    Each window gets a share of the false-positive rate in proportion to its size, since short windows are many.
    """
    totals = select_totals(definition, accumulator.totals, excluded_buckets)
    search_count = accumulator.search_count + accumulator.control_count
    violations = []
    for checkpoint in checkpoints:
        window_size = search_count - checkpoint.search_count
        earlier_totals = select_totals(definition, checkpoint.totals, excluded_buckets)
        window_totals = {name: totals[name] - earlier for name, earlier in earlier_totals.items() if name in totals}
        alpha = FALSE_POSITIVE_RATE * window_size / search_count / _WINDOW_SCALES
        if window_size and (violation := find_violated_floor(definition, window_totals, gate_result, alpha)):
            violations.append(
                FloorViolation(f"{violation.reason}, over the last {window_size:,} searches", violation.needs_rollback)
            )
    return max(violations, key=lambda violation: violation.needs_rollback, default=None)


def has_sample_ratio_mismatch(observed: Floats, expected: Floats, total: Floats) -> bool:
    """Return whether an arm's `observed` searches [bucket] clearly differ from the `expected` ones, out of `total`.

    Users, not searches, are assigned, so the variance is p(1 − p) times the sum of the users' squared search counts.
    Users are hashed into buckets, so the variance of the buckets' sizes estimates that sum.
    """
    if np.count_nonzero(total) < MIN_GUARDRAIL_BUCKETS or not 0 < expected.sum() < total.sum():
        return False
    sizes = total[total > 0] if np.count_nonzero(total == 0) <= MAX_HEAVY_USERS else total  # without excluded buckets
    probability = expected.sum() / total.sum()
    variance = probability * (1 - probability) * max(sizes.var() * len(sizes), total.sum())
    return bool(abs(observed.sum() - expected.sum()) > _MISMATCH_Z_SCORE * math.sqrt(variance))
