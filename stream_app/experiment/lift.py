"""Live lift: the estimate of each metric's change against default weights, from totals by user bucket.

Randomization units are hashed into a fixed number of buckets, and standard errors come from the variance between
buckets. Intervals are therefore clustered by user, and the totals have a constant size.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition

BUCKET_COUNT = 128
MIN_BUCKETS = 20  # with fewer non-empty buckets in either arm, no interval is given
TOTALS_SHAPE = (2, 3, BUCKET_COUNT)
WEIGHT, WEIGHTED_SUM, SQUARED_WEIGHT = range(3)
POWER_QUANTILE = 0.84  # the normal quantile for a power of 80%
_SEQUENCE_TUNING_SEARCHES = 500  # a confidence sequence is tightest at about 10 times this many searches
_MAX_BUCKET_SUM = 1e30
_OUTLIER_RANK, _OUTLIER_FACTOR = 9, 20.0

type LiftTotals = Mapping[str, Floats]
"""For each metric name: [treatment or control, WEIGHT | WEIGHTED_SUM | SQUARED_WEIGHT, bucket]. Totals are additive."""


class MetricLift(Struct):
    """One metric's change against its baseline, with its 95% interval."""

    metric: str
    stakeholder: str | None
    is_objective: bool = field(name="goal")
    paired: bool  # both orders of the same searches; otherwise two randomized arms
    baseline: float
    change: float
    low: float
    high: float
    relative: float | None  # None while the baseline's own interval includes 0
    relative_low: float | None
    relative_high: float | None
    minimum_detectable_effect: float = field(name="detectable")  # at a power of 80%


class Lift(Struct):
    searches: int  # in the treatment arm
    holdback: int  # searches in the control arm
    metrics: list[MetricLift]
    updated_at: float | None = None  # the time of receipt of the newest search


class LiftEstimate(NamedTuple):
    """The means of one metric under treatment and control."""

    search_count: float  # the effective sample size of the treatment
    bucket_count: int
    paired: bool
    treatment: float
    control: float
    covariance: Floats  # [2, 2], of the two means

    def get_standard_error(self, control_factor: float = 1) -> float:
        """Return the standard error of treatment − `control_factor` × control."""
        contrast = np.array([1, -control_factor])
        return math.sqrt(max(0, contrast @ self.covariance @ contrast))

    def compute_relative_change(self, critical_value: float) -> Sequence[float | None]:
        """Return the relative change and its bounds at `critical_value` standard errors, by Fieller's theorem."""
        means = np.array([self.treatment, self.control])
        (constant, linear), (_, quadratic) = (np.outer(means, means) - critical_value**2 * self.covariance).tolist()
        if quadratic <= 0:
            return None, None, None
        root = math.sqrt(max(0, linear * linear - quadratic * constant))
        ratios = (linear - root) / quadratic, (linear + root) / quadratic
        bounds = sorted(math.copysign(1, self.control) * (ratio - 1) for ratio in ratios)
        return (self.treatment - self.control) / abs(self.control), *bounds


def assign_buckets(unit_ids: Sequence[str]) -> Ints:
    """Return [search]: the bucket of each of the randomization units `unit_ids`."""
    digests = (hashlib.blake2b(unit_id.encode(), digest_size=1, person=b"lift").digest() for unit_id in unit_ids)
    return np.frombuffer(b"".join(digests), np.uint8).astype(np.int64) % BUCKET_COUNT


def sum_by_bucket(values: Floats, buckets: Ints, weights: Floats) -> Floats:
    """Return one arm's totals [3, bucket] of `values` [search] under `weights`. Non-finite values are left out."""
    selected = (weights > 0) & np.isfinite(values)
    weights, buckets = weights[selected].astype(np.float64), buckets[selected]
    terms = weights, weights * values[selected], weights**2
    return np.array([np.bincount(buckets, term, BUCKET_COUNT) for term in terms], np.float64)


def drop_outlier_buckets(totals: Floats) -> Floats:
    """Return one metric's `totals` without the buckets whose residual dwarfs all but a few others.

    Winsorizing keeps such values out of the totals, but totals of format 1 may hold them, as may those that were
    summed before any bounds were trained.
    """
    totals = np.where((np.abs(totals[:, WEIGHTED_SUM]) < _MAX_BUCKET_SUM).all(axis=0), totals, 0.0)
    residuals = np.zeros((2, BUCKET_COUNT))
    for arm, (weights, sums, squared_weights) in enumerate(totals):
        ordinary = np.argsort(np.abs(sums))[: 1 - _OUTLIER_RANK]
        if weights[ordinary].any():
            mean = sums[ordinary].sum() / weights[ordinary].sum()
            residuals[arm] = np.abs(sums - mean * weights) * weights.sum() / squared_weights.sum()
    reference = np.partition(residuals.ravel(), -_OUTLIER_RANK)[-_OUTLIER_RANK]
    if reference > 1e-9 * np.median(np.abs(totals[:, WEIGHTED_SUM])):
        totals[..., (residuals > _OUTLIER_FACTOR * reference).any(axis=0)] = 0
    return totals


def estimate_lift(totals: Floats, *, paired: bool, min_buckets: int = MIN_BUCKETS) -> LiftEstimate | None:
    """Return the estimate from one metric's `totals`, or None if fewer than `min_buckets` buckets have data."""
    weights, sums, squared_weights = drop_outlier_buckets(totals).swapaxes(0, 1)
    bucket_count = int(np.count_nonzero(weights, axis=1).min())
    if bucket_count < min_buckets or not (paired or np.count_nonzero(sums, axis=1).max() >= min_buckets):
        return None
    total_weights = weights.sum(axis=1)
    means = sums.sum(axis=1) / total_weights
    residuals = (sums - means[:, None] * weights) / total_weights[:, None]
    covariance = residuals @ residuals.T * bucket_count / (bucket_count - 1)
    sample_sizes = total_weights**2 / squared_weights.sum(axis=1)
    if not paired:  # a small arm that lacks the rare large outcomes would underestimate its variance
        covariance = np.diag((covariance.diagonal() * sample_sizes).max() / sample_sizes)
    return LiftEstimate(float(sample_sizes[0]), bucket_count, paired, float(means[0]), float(means[1]), covariance)


def get_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t, by its series expansion: rank workers do not import scipy."""
    return 1.959964 + 2.3723 / degrees_of_freedom + 2.8225 / degrees_of_freedom**2


def get_sequential_critical_value(search_count: float, bucket_count: int, alpha: float) -> float:
    """Return the half-width, in standard errors, of a two-sided confidence sequence after `search_count` searches.

    It is Robbins's normal-mixture boundary, which is crossed at any time with probability `alpha`, widened as a t
    quantile is for a variance from `bucket_count` buckets.
    """
    information = search_count / _SEQUENCE_TUNING_SEARCHES
    normal_value = math.sqrt((1 + 1 / information) * math.log((1 + information) / alpha**2))
    return normal_value * (1 + (normal_value**2 + 1) / (4 * (bucket_count - 1)))


def build_metric_lift(definition: Definition, name: str, estimate: LiftEstimate, critical_value: float) -> MetricLift:
    """Return the lift of the metric `name`, with an interval of `critical_value` standard errors on each side."""
    change, standard_error = estimate.treatment - estimate.control, estimate.get_standard_error()
    relative, relative_low, relative_high = estimate.compute_relative_change(critical_value)
    return MetricLift(
        name,
        definition.metrics[name].stakeholder,
        name in definition.objectives,
        estimate.paired,
        estimate.control,
        change,
        change - critical_value * standard_error,
        change + critical_value * standard_error,
        relative,
        relative_low,
        relative_high,
        (critical_value + POWER_QUANTILE) * standard_error,
    )


def compute_metric_lifts(definition: Definition, totals: LiftTotals) -> list[MetricLift]:
    """Return the lift of each metric that has enough data in `totals`. The intervals hold for a single look."""
    return [
        build_metric_lift(definition, name, estimate, get_t_quantile(estimate.bucket_count - 1))
        for name, metric in definition.metrics.items()
        if name in totals and (estimate := estimate_lift(totals[name], paired=not metric.needs_outcomes))
    ]
