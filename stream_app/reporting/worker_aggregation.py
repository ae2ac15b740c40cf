"""Combining the reports of several workers into figures for the installation."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec.structs import replace

from stream_app.reporting.status import REPORT_TIMEOUT_SECONDS, InputStatus, Throughput
from stream_app.reporting.worker_status import HistoryPoint, ServedPolicy, WeightUsage, WorkerStatus

HISTORY_SECONDS = 300
_RATE_SECONDS = 5
_LATENCY_SECONDS = 10
_POINT_VALIDITY_SECONDS = 3.5  # a report is up to a second old, and its last point up to another


def compute_throughput(workers: Sequence[WorkerStatus], now: float) -> Throughput:
    """Sum the traffic of `workers`, stopped ones included, over the `HISTORY_SECONDS` before `now`."""
    history = _merge_histories([worker.history for worker in workers if worker.history], now)
    recent = [point for point in history if point.time > now - _RATE_SECONDS]
    timed = [point for point in history if point.time > now - _LATENCY_SECONDS and point.p50 is not None]
    rank_workers = [worker for worker in workers if worker.lag is not None and not worker.stopped]
    running = [worker for worker in rank_workers if now - worker.time < REPORT_TIMEOUT_SECONDS]
    lag_sources = [worker for worker in running or rank_workers if worker.ready_at is not None]
    return Throughput(
        rate=fmean(point.rate for point in recent) if recent else 0.0,
        p50=timed[-1].p50 if timed else None,
        p99=timed[-1].p99 if timed else None,
        lag=sum(worker.lag or 0 for worker in lag_sources) if lag_sources else None,
        lag_time=min((worker.ready_at or now for worker in lag_sources), default=None),
        is_lag_stale=not running or not all(worker.ready for worker in running),
        history=history,
    )


def summarize_input(workers: Sequence[WorkerStatus]) -> InputStatus:
    """Combine the catalog, user history and drift of the running `workers`."""
    catalogs = [worker.catalog for worker in workers if worker.catalog]
    histories = [worker.user_history for worker in workers if worker.user_history]
    drifts = [worker.drift for worker in workers if worker.drift]
    catalog = min(catalogs, key=lambda catalog: (catalog.caught_up, catalog.item_count), default=None)
    if catalog:
        lookup_count, miss_count = sum(c.lookup_count for c in catalogs), sum(c.miss_count for c in catalogs)
        catalog = replace(catalog, lookup_count=lookup_count, miss_count=miss_count)
    return InputStatus(
        catalog=catalog,
        user_history=max(histories, key=lambda history: history.user_count, default=None),
        drift=max(drifts, key=lambda drift: drift.fraction, default=None),
    )


def sum_weight_usage(served_policies: Sequence[ServedPolicy]) -> list[WeightUsage]:
    """Add up how often each candidate was used by `served_policies`, which all have the same model."""
    usages = [served.weights for served in served_policies if served.weights]
    return [
        WeightUsage(candidate[0].weights, sum(usage.searches for usage in candidate))
        for candidate in zip(*usages, strict=False)
    ]


def _merge_histories(histories: Sequence[list[HistoryPoint]], now: float) -> list[HistoryPoint]:
    """Resample at whole seconds, because the workers' one-second timers are not in phase."""
    if not histories:
        return []
    times = [[point.time for point in history] for history in histories]
    start = max(min(worker_times[0] for worker_times in times), now - HISTORY_SECONDS)
    merged = []
    for second in range(int(start) + 1, int(now) + 1):
        points = [
            history[index - 1]
            for history, worker_times in zip(histories, times, strict=True)
            if (index := bisect_right(worker_times, second))
            and second - worker_times[index - 1] < _POINT_VALIDITY_SECONDS
        ]
        point = HistoryPoint(
            time=second,
            rate=sum(point.rate for point in points),
            dead_letters=sum(point.dead_letters for point in points),
            lag=sum(point.lag for point in points),
            p50=_get_max(point.p50 for point in points),
            p99=_get_max(point.p99 for point in points),
        )
        merged.append(point)
    return merged


def _get_max(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
