"""Each search's value of every metric in live traffic, and the weights with which the arms are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stream_app.batch import Bools, Floats, Ints, SearchLog
from stream_app.config.definition import Definition, Metric
from stream_app.evaluation.robust import Bounds, find_outliers, winsorize_values
from stream_app.experiment.accumulator import ALLOCATION_KEY, LiftAccumulator, encode_totals, get_metric_key
from stream_app.experiment.lift import sum_by_bucket
from stream_app.messages.rankings import Arm

_REPORTED_OUTLIER_FACTOR = 10  # a value is reported if it lies this many times the bounds' width outside them


class Outlier(Struct):
    """A value far outside a metric's winsorizing bounds."""

    metric: str
    search_id: str
    item_id: str
    value: float
    bound: float  # what was counted instead
    seen_at: float


@dataclass(slots=True)
class Observations:
    """Searches of one definition. The last axis of every attribute is the search."""

    values: Floats  # [metric, search]: under the served order or, in shadow mode, the model's
    default_values: Floats  # [metric, search]: under default weights; NaN for outcome metrics
    buckets: Ints
    user_weights: Floats
    received_at: Floats
    arms: NDArray[np.uint8]
    assigned_holdback: Bools
    is_shadow: Bools
    arrived_in_default_order: Bools  # so the arm `off` served what the holdback would have
    traffic_fractions: Floats
    holdback_fractions: Floats
    explore_fractions: Floats
    has_allocation: Bools  # the three fractions were recorded, not assumed

    def select(self, mask: Bools) -> Observations:
        """Return the searches where `mask` is true."""
        return Observations(*(getattr(self, field.name)[..., mask] for field in fields(self)))

    @staticmethod
    def concat(chunks: Sequence[Observations]) -> Observations:
        columns: list[Any] = [
            np.concatenate([getattr(chunk, field.name) for chunk in chunks], axis=-1) for field in fields(Observations)
        ]
        return Observations(*columns)


def _get_amounts(definition: Definition, metric: Metric, log: SearchLog) -> Floats:
    """Return [item]: the raw values that the winsorized `metric` sums, and NaN for items that add nothing."""
    amounts: Floats = log.batch.items[list(definition.items).index(metric.field or "")]
    if metric.outcome is None:
        return amounts
    row = list(definition.outcomes).index(metric.outcome)
    if log.outcome_values is not None:
        amounts = np.where(np.isnan(log.outcome_values[row]), amounts, log.outcome_values[row])
    return np.where(log.outcomes[row], amounts, np.nan)


def compute_observed_metric(
    definition: Definition, metric: Metric, log: SearchLog, bounds: Bounds | None = None
) -> Floats:
    """Return [search]: the live value of the outcome `metric`: its count, its amounts within `bounds`, or the gain."""
    if metric.field:
        item_values = np.nan_to_num(winsorize_values(_get_amounts(definition, metric, log), bounds))
    elif metric.outcome:
        item_values = log.outcomes[list(definition.outcomes).index(metric.outcome)].astype(np.float64)
    else:
        item_values = (log.outcomes.T * list(definition.outcomes.values())).max(axis=1, initial=0)
    return np.bincount(log.batch.get_search_indices(), item_values, len(log)).astype(np.float64)


def find_extreme_values(
    definition: Definition, log: SearchLog, value_bounds: Mapping[str, Bounds], now: float
) -> list[Outlier]:
    """Return, for each metric of `value_bounds` that has one, the largest value in `log` far outside its bounds."""
    outliers = []
    for name, (low, high) in value_bounds.items():
        amounts, margin = (
            _get_amounts(definition, definition.metrics[name], log),
            _REPORTED_OUTLIER_FACTOR * (high - low),
        )
        if len(indices := np.flatnonzero(find_outliers(amounts, (low - margin, high + margin)))):
            index = indices[np.abs(amounts[indices]).argmax()]
            search_id, value = log.batch.search_ids[log.batch.get_search_indices()[index]], float(amounts[index])
            outliers.append(Outlier(name, search_id, log.batch.item_ids[index], value, min(max(value, low), high), now))
    return outliers


def sum_model_lift(definition: Definition, observations: Observations) -> LiftAccumulator:
    """Return the totals of the model's arm against the control, for `observations` made while a model was active.

    The control is the holdback, plus the arm `off` wherever the arrival order equals the default order. The arms'
    ratio therefore varies with the ramp and between searches. Overlap weights correct for that: each search is
    weighted by the probability of the other arm, so both arms represent the same mix of searches and times.
    """
    arms, traffic, holdback = observations.arms, observations.traffic_fractions, observations.holdback_fractions
    off_is_control = observations.arrived_in_default_order & observations.has_allocation & (traffic > 0)
    is_treated = (arms == Arm.MODEL) | (arms == Arm.FALLBACK)
    is_control = (arms == Arm.HOLDBACK) | ((arms == Arm.OFF) & off_is_control)
    treatment_probability = traffic * (1 - holdback) * (1 - observations.explore_fractions)
    control_probability = traffic * holdback + (1 - traffic) * off_is_control
    control_fraction = control_probability / np.maximum(treatment_probability + control_probability, 1e-12)
    is_paired = is_treated | observations.is_shadow
    accumulator = _sum_metrics(
        definition, observations, is_treated * control_fraction, is_control * (1 - control_fraction), is_paired
    )
    accumulator.search_count, accumulator.control_count = int(is_paired.sum()), int(is_control.sum())

    weights = observations.user_weights * (observations.has_allocation & (arms != Arm.OFF))
    observed_and_expected = observations.assigned_holdback.astype(np.float64), holdback
    allocation_totals = np.array([sum_by_bucket(row, observations.buckets, weights) for row in observed_and_expected])
    accumulator.totals[ALLOCATION_KEY] = encode_totals(allocation_totals)
    return accumulator


def sum_exploration_cost(definition: Definition, observations: Observations) -> LiftAccumulator:
    """Return the totals of the arm `explore` against the searches that it was drawn from, for outcome metrics."""
    is_explored = observations.arms == Arm.EXPLORE
    is_eligible = (
        (observations.explore_fractions > 0) & ~observations.assigned_holdback & (observations.arms != Arm.OFF)
    )
    is_control = is_eligible & ~is_explored
    accumulator = _sum_metrics(definition, observations, is_explored, is_control, np.zeros_like(is_control))
    accumulator.search_count, accumulator.control_count = int(is_explored.sum()), int(is_control.sum())
    return accumulator


def sum_variant(definition: Definition, observations: Observations) -> LiftAccumulator:
    """Return the totals of one variant of an experiment, from the `observations` that were assigned to it.

    Searches that default weights served for lack of a model count too (intention to treat).
    """
    is_counted = (observations.arms != Arm.OFF) & (observations.arms != Arm.EXPLORE)
    accumulator = _sum_metrics(definition, observations, is_counted, np.zeros_like(is_counted), is_counted)
    accumulator.search_count = int(is_counted.sum())
    accumulator.default_count = int(np.count_nonzero(observations.arms == Arm.DEFAULT))
    return accumulator


def _sum_metrics(
    definition: Definition,
    observations: Observations,
    treatment_weights: Floats | Bools,
    control_weights: Floats | Bools,
    is_paired: Bools,
) -> LiftAccumulator:
    """Sum outcome metrics under the two arms' weights, and exact metrics under both orders where `is_paired`."""
    totals, buckets, user_weights = {}, observations.buckets, observations.user_weights
    for (name, metric), values, default_values in zip(
        definition.metrics.items(), observations.values, observations.default_values, strict=True
    ):
        if metric.needs_outcomes:
            sides = [
                sum_by_bucket(values, buckets, user_weights * arm_weights)
                for arm_weights in (treatment_weights, control_weights)
            ]
        else:
            weights = user_weights * (is_paired & np.isfinite(values) & np.isfinite(default_values))
            sides = [sum_by_bucket(row, buckets, weights) for row in (values, default_values)]
        totals[get_metric_key(definition, name)] = encode_totals(np.array(sides))
    received_at = observations.received_at.tolist()
    return LiftAccumulator(
        totals=totals, started_at=min(received_at, default=None), updated_at=max(received_at, default=None)
    )
