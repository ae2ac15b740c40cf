"""A worker's status as Prometheus metrics. docs/monitoring.md lists them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_app.reporting.status import InstallationStatus, Status
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.serving.stats import LATENCY_BUCKETS, WorkerStats

_RETRAINING_STATUSES = ("promoted", "waiting", "rejected", "inconclusive", "failed")
_COUNTER_HELP = {
    "delivery_failures": "Deliveries to Kafka that were retried.",
    "model_failures": "Searches on which the model failed, and which got default weights.",
    "drifted_searches": "Searches whose input had drifted, and which got default weights.",
    "unmet_caps": "Searches whose items could not meet a cap.",
    "invalid_catalog_records": "Catalog records that could not be decoded.",
    "kafka_rejoins": "Kafka clients replaced after an error.",
    "feed_dropped": "Searches that could not be sent to the journal.",
}


def render_prometheus_metrics(status: Status, stats: WorkerStats, *, include_lift: bool) -> bytes:
    """Return the body of `GET /metrics`. Live lift is a business figure, so it is left out unless `include_lift`."""

    class StatusCollector(Collector):
        def collect(self) -> Iterator[Metric]:
            if status.worker:
                yield from _collect_worker_metrics(status.worker)
            yield _build_latency_histogram(stats)
            problems = {(problem.code, problem.severity): 1 for problem in status.summary.problems}
            yield _build_metric("problem", "1 for each problem in `juggler status`.", problems, "code", "severity")
            if isinstance(status, InstallationStatus):
                yield from _collect_installation_metrics(status)
                if include_lift:
                    yield _build_lift_metric(status)

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(StatusCollector())
    return generate_latest(registry)


def _collect_worker_metrics(worker: WorkerStatus) -> Iterator[Metric]:
    repairs = {(repair.kind, repair.field): repair.count for repair in worker.repairs}
    models = {(served.model or "none", name): 1 for name, served in worker.policies.items()}
    models = models or {(worker.model or "none", worker.policy): 1}
    has_bad_input = any(problem.code == "bad_input" for problem in worker.diagnostics)
    yield _build_metric("searches_total", "Rankings made.", worker.searches, "arm")
    yield _build_metric("dead_letters_total", "Searches that got no ranking.", worker.dead_letters, "reason")
    yield _build_metric("repairs_total", "Values that were missing or coerced.", repairs, "kind", "field")
    yield _build_metric("lag_searches", "Searches that wait in this worker's partitions.", worker.lag)
    yield _build_metric("ready", "1 while /ready succeeds.", worker.ready)
    yield _build_metric("healthy", "1 while /health succeeds.", worker.healthy)
    yield _build_metric("redis_up", "1 if Redis answered the last read.", worker.redis_up)
    yield _build_metric("bad_input_alarm", "1 while most searches are dead letters.", has_bad_input)
    yield _build_metric("traffic_ratio", "The fraction of users who are re-ranked.", worker.traffic_fraction)
    yield _build_metric("explore_ratio", "The fraction of re-ranked traffic that explores.", worker.explore_fraction)
    yield _build_metric("model_info", "The model that this worker serves for each policy.", models, "model", "policy")
    drift = worker.drift.fraction if worker.drift else 0
    yield _build_metric("drift_ratio", "The fraction of recent searches whose input has drifted.", drift)
    catalog, history = worker.catalog, worker.user_history
    yield _build_metric("catalog_items", "Items in this worker's catalog.", catalog and catalog.item_count)
    yield _build_metric("catalog_lookups_total", "Items looked up in the catalog.", catalog and catalog.lookup_count)
    yield _build_metric("catalog_misses_total", "Items that were not in the catalog.", catalog and catalog.miss_count)
    yield _build_metric("history_users", "Users whose history this worker holds.", history and history.user_count)
    counters = dict.fromkeys(_COUNTER_HELP, 0) | worker.counters | {"delivery_failures": worker.delivery_failures}
    yield from _collect_counters(counters)


def _collect_counters(counters: Mapping[str, int]) -> Iterator[Metric]:
    for name, count in counters.items():
        help_text = _COUNTER_HELP.get(name, name.replace("_", " ").capitalize() + ".")
        yield _build_metric(re.sub(r"\W", "_", name) + "_total", help_text, count)


def _build_latency_histogram(stats: WorkerStats) -> Metric:
    help_text = "From arrival in Kafka, or over HTTP, to a delivered ranking."
    metric = HistogramMetricFamily("juggler_latency_seconds", help_text, labels=["source"])
    upper_bounds = [*map(str, LATENCY_BUCKETS.tolist()), "+Inf"]
    for source, histogram in stats.latency.items():
        buckets = list(zip(upper_bounds, histogram.counts.cumsum().tolist(), strict=True))
        metric.add_metric([source], buckets, histogram.seconds)
    return metric


def _collect_installation_metrics(status: InstallationStatus) -> Iterator[Metric]:
    """Every worker reads the same values from Redis, so queries take their `max`, not their `sum`."""
    journal = status.journal
    # Prometheus misses the first increase of a series that does not start at 0.
    retrainings = dict.fromkeys(_RETRAINING_STATUSES, 0) | status.retraining.counts
    search_counts = {"mature": journal.searches, "waiting": journal.waiting}
    ages = {name: status.time - policy.model.created for name, policy in status.policies.items() if policy.model}
    delay = None if journal.watermark is None else status.time - journal.watermark
    yield _build_metric("model_age_seconds", "Time since the active model was trained.", ages, "policy")
    yield _build_metric("journal_bytes", "The journal's size in Redis.", journal.bytes)
    yield _build_metric("journal_searches", "Searches in the journal.", search_counts, "state")
    yield _build_metric("journal_delay_seconds", "How far the journal is behind Kafka.", delay)
    yield _build_metric("outcomes_total", "Outcomes read.", journal.outcomes, "result")
    yield _build_metric("journal_events_total", "Searches stored, and faults in them.", journal.counters, "event")
    yield _build_metric("retrainings_total", "Retrainings finished.", retrainings, "status")


def _build_lift_metric(status: InstallationStatus) -> Metric:
    values = {
        (lift.metric, bound, name): value
        for name, policy in status.policies.items()
        for lift in (policy.lift.model.metrics if policy.lift.model else ())
        for bound, value in (("estimate", lift.relative), ("low", lift.relative_low), ("high", lift.relative_high))
    }
    help_text = "Live lift over default weights, with its 95% interval."
    return _build_metric("lift_ratio", help_text, values, "metric", "bound", "policy")


def _build_metric(name: str, help_text: str, values: Any, *labels: str) -> Metric:
    """With `labels`, `values` maps label values to numbers; without, it is one number. None gives no sample."""
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = family(f"juggler_{name}", help_text, labels=labels)
    for label_values, value in values.items() if labels else [((), values)]:
        if value is not None:
            metric.add_metric([label_values] if isinstance(label_values, str) else label_values, value)
    return metric
