"""Robust statistics for training, the gate and live lift: bounded user weights and winsorizing. Needs only numpy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stream_app.batch import Bools, Floats, SearchLog
from stream_app.config.definition import Definition

type Bounds = tuple[float, float]

MAX_VALUE = 1e15  # no bound exceeds it, so no sum of winsorized values or of their squares overflows
MIN_USER_SEARCH_LIMIT = 10  # a user with up to this many searches always has full weight
_USER_QUANTILE, _USER_FACTOR = 0.9, 3.0
_TAIL_QUANTILE, _TAIL_FACTOR = 0.99, 3.0
_MAX_SAMPLE_SIZE = 1_000_000


def compute_user_search_limit(search_counts: Sequence[float] | Floats) -> float:
    """Return the largest total weight of one user, given `search_counts` [user]: 3 times their 90th percentile."""
    typical_count = np.quantile(search_counts, _USER_QUANTILE, method="lower") if len(search_counts) else 0
    return max(MIN_USER_SEARCH_LIMIT, _USER_FACTOR * float(typical_count))


def bound_user_weights(search_counts: Floats, search_limit: float) -> Floats:
    """Return the weight of one search of a user with each of `search_counts`: 1, or the user's share of the limit."""
    return search_limit / np.maximum(search_counts, search_limit)


def compute_user_weights(unit_ids: Sequence[str]) -> Floats:
    """Return [search]: weights in (0, 1] that bound the total weight of each of `unit_ids` [search]."""
    counts = Counter(unit_ids)
    search_limit = compute_user_search_limit(list(counts.values()))
    return bound_user_weights(np.array([counts[unit_id] for unit_id in unit_ids], np.float64), search_limit)


def find_heavy_users(user_ids: Sequence[str | None], min_fraction: float = 0.01) -> list[tuple[str, float]]:
    """Return (user id, fraction of searches), largest first, for down-weighted users with at least `min_fraction`."""
    counts = Counter(user_id for user_id in user_ids if user_id)
    anonymous_count = len(user_ids) - counts.total()
    search_limit = compute_user_search_limit([*counts.values(), *[1] * anonymous_count])
    return [
        (user_id, count / len(user_ids))
        for user_id, count in counts.most_common(round(1 / min_fraction))
        if count > search_limit and count >= min_fraction * len(user_ids)
    ]


def compute_winsorizing_bounds(values: Floats) -> Bounds:
    """Return the bounds for `values`: on each side of the median, 3 times the 99th percentile of the distances.

    Values equal to the median are left out of the percentiles, so a flag that is rarely set keeps its range. A side
    without values takes the other side's distance.
    """
    values = values[:: 1 + len(values) // _MAX_SAMPLE_SIZE]
    values = values[np.isfinite(values)].clip(-MAX_VALUE, MAX_VALUE)
    if not len(values):
        return -MAX_VALUE, MAX_VALUE
    median = float(np.median(values))
    below, above = (
        _TAIL_FACTOR * float(np.quantile(distances, _TAIL_QUANTILE, method="lower")) if len(distances) else 0.0
        for distances in (median - values[values < median], values[values > median] - median)
    )
    fallback = below or above or _TAIL_FACTOR * max(abs(median), 1.0)
    return max(median - (below or fallback), -MAX_VALUE), min(median + (above or fallback), MAX_VALUE)


def find_outliers(values: Floats, bounds: Bounds | None = None) -> Bools:
    """Return where `values` lie outside `bounds`, by default their own winsorizing bounds. NaN is no outlier."""
    low, high = bounds or compute_winsorizing_bounds(values)
    return (values < low) | (values > high)


def winsorize_values(values: Floats, bounds: Bounds | None) -> Floats:
    """Return `values` clipped to `bounds`, or to ±MAX_VALUE for a model without any. NaN stays NaN."""
    return values.clip(*(bounds or (-MAX_VALUE, MAX_VALUE)))


def compute_value_bounds(definition: Definition, log: SearchLog) -> dict[str, Bounds]:
    """Return the bounds of each winsorized metric, by name. They cover its field and its outcome's real amounts."""
    value_bounds = {}
    for name, metric in definition.metrics.items():
        if not (metric.spec.winsorized and metric.field):
            continue
        samples = [log.batch.items[list(definition.items).index(metric.field)]]
        if metric.outcome and log.outcome_values is not None:
            samples.append(log.outcome_values[list(definition.outcomes).index(metric.outcome)])
        present_samples = [sample[~np.isnan(sample)] for sample in samples]
        bounds = [compute_winsorizing_bounds(sample) for sample in present_samples if len(sample)]
        if bounds:
            value_bounds[name] = min(low for low, _ in bounds), max(high for _, high in bounds)
    return value_bounds
