"""Reading the installation's status from Redis and Kafka, for `juggler status` and `GET /status`."""

import asyncio
import time
from collections.abc import Sequence

from aiokafka import AIOKafkaConsumer, TopicPartition
from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.kafka.admin import fetch_group_lag, list_partitions
from stream_app.kafka.clients import open_consumer
from stream_app.reporting.lift_summaries import summarize_experiment, summarize_exploration
from stream_app.reporting.status import (
    REPORT_TIMEOUT_SECONDS,
    DefinitionSummary,
    InstallationStatus,
    KafkaStatus,
    Lag,
    RetrainingStatus,
    Scoped,
    Status,
    Totals,
)
from stream_app.reporting.status_summary import summarize_status
from stream_app.reporting.worker_aggregation import compute_throughput, summarize_input
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.runtime.problem import Problem
from stream_app.serving.traffic_switch import read_traffic
from stream_app.storage.journal import Journal
from stream_app.storage.lift_reports import read_experiment, read_exploration
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingStore
from stream_app.worker.policy_status import get_model_state, read_policy_status
from stream_app.worker.status_store import WorkerStatusStore, compute_own_totals

_RATE_SECONDS = 2


def read_installation_status(
    settings: Settings,
    definition: Definition | None = None,
    *,
    worker: WorkerStatus | None = None,
    kafka: KafkaStatus | Problem | None = None,
) -> InstallationStatus:
    """Read the status from Redis. Blocks, and raises RedisUnavailableError.

    `definition` defaults to that of the worker that started last. `worker` is the caller's own, newer report. `kafka`
    is the result of `read_kafka_status`, or why there is none.
    """
    store = RedisStore(settings)
    index, scheduler = ModelRegistry(store).read_index(), RetrainingStore(store).read_scheduler_state()
    reports, totals = WorkerStatusStore(store).read_reports()
    reports = [report for report in reports if not worker or report.id != worker.id] + ([worker] if worker else [])
    now = time.time()
    running = [report for report in reports if not report.stopped and now - report.time < REPORT_TIMEOUT_SECONDS]
    definition = definition or (index.get_deployment().definition if index.deployments else None)
    last_result = scheduler.runs.get(definition.fingerprint) if definition else None
    last_results = {result.policy: result for result in last_result.other_policies} if last_result else {}
    if definition and last_result:
        last_results[definition.policy] = last_result
    policies = {
        served.policy: read_policy_status(store, index, served, last_results.get(served.policy), running)
        for served in (index.get_served_policies(definition) if definition else [])
    }
    default = next(iter(policies.values()), None)
    models = [index.entries[version] for version in sorted(index.entries, reverse=True)]
    fingerprints = (
        {definition.with_options(policy=name).fingerprint for name in definition.policies} if definition else ()
    )
    experiment = read_experiment(store, definition, index) if definition and index.active_experiment else None
    status = InstallationStatus(
        time=now,
        totals=totals,
        definition=DefinitionSummary(definition.name, definition.policy, definition.fingerprint)
        if definition
        else None,
        routes=definition.routes if definition else [],
        policies=policies,
        models=models,
        model_states={
            entry.version: get_model_state(index, entry) for entry in models if entry.fingerprint in fingerprints
        },
        journal=Journal(store).get_state(),
        retraining=RetrainingStatus(
            running=scheduler.running,
            last=default.last_retraining if default else None,
            next_run_time=scheduler.get_next_run_time(default.fingerprint) if default else None,
            counts=dict(scheduler.counts),
        ),
        exploration=summarize_exploration(definition, read_exploration(store, definition, index))
        if definition
        else None,
        experiment=summarize_experiment(definition, experiment) if definition and experiment else None,
        model=default.model if default else None,
        pinned=default.pinned if default else False,
        in_cooldown=default.in_cooldown if default else False,
        history=default.history if default else [],
        lift=default.lift if default else Scoped(None, None),
        lift_rows=default.lift_rows if default else Scoped([], []),
    )
    return _complete_status(status, settings, reports, worker, kafka)


def build_status_without_redis(
    settings: Settings, error: str, *, worker: WorkerStatus | None = None, kafka: KafkaStatus | Problem | None = None
) -> Status:
    """Return the status that `worker` and `kafka` alone give. `error` says why Redis could not be read."""
    status = Status(time=time.time(), error=error, totals=compute_own_totals(worker) if worker else Totals())
    return _complete_status(status, settings, [worker] if worker else [], worker, kafka)


async def read_kafka_status(settings: Settings) -> KafkaStatus:
    """Read the traffic switch, each role's lag by committed offsets, and each topic's rate. Takes `_RATE_SECONDS`."""
    topics = settings.topics
    topic_groups = {name: [getattr(topics, name)] for name in ("searches", "ranked", "dead_letters")}
    topic_groups["outcomes"] = list(settings.outcome_sources)
    async with open_consumer(settings) as consumer:
        partitions = await list_partitions(consumer, [name for names in topic_groups.values() for name in names])
        await _fetch_end_offsets(consumer, partitions)  # the first request also connects to the leaders, and is slow
        start_time, start_offsets = await _fetch_end_offsets(consumer, partitions)
        await asyncio.sleep(_RATE_SECONDS)
        end_time, end_offsets = await _fetch_end_offsets(consumer, partitions)
    rates = {
        group: sum(
            end_offsets[partition] - start_offsets[partition] for partition in partitions if partition.topic in names
        )
        / (end_time - start_time)
        for group, names in topic_groups.items()
    }
    lag = Lag(
        await fetch_group_lag(settings, "rank", [topics.searches]),
        await fetch_group_lag(settings, "journal", [topics.served, *settings.outcome_sources]),
    )
    return KafkaStatus(str(await read_traffic(settings)), lag, rates)


async def _fetch_end_offsets(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> tuple[float, dict[TopicPartition, int]]:
    """Return the monotonic time at the middle of the request, and the offsets."""
    start_time = time.monotonic()
    offsets = await consumer.end_offsets(partitions) if partitions else {}
    return (start_time + time.monotonic()) / 2, offsets


def _complete_status[S: Status](
    status: S,
    settings: Settings,
    reports: Sequence[WorkerStatus],
    worker: WorkerStatus | None,
    kafka: KafkaStatus | Problem | None,
) -> S:
    """Fill in the fields of `status` that come from the workers' `reports` and from `kafka`, then its summary."""
    status.throughput = throughput = compute_throughput(reports, status.time)
    status.workers = [_remove_details(report) for report in reports if not report.stopped]
    status.silent_workers = [
        report.id for report in status.workers if status.time - report.time >= REPORT_TIMEOUT_SECONDS
    ]
    status.input = summarize_input(status.running_workers)
    if worker:
        status.worker, status.traffic = worker, worker.traffic
    if isinstance(kafka, KafkaStatus):
        status.traffic, status.lag, status.rates = kafka.traffic, kafka.lag, kafka.rates
        if throughput.lag is not None and not throughput.is_lag_stale:  # committed offsets trail the rankings
            status.lag = Lag(throughput.lag, kafka.lag.journal)
    status.summary = summarize_status(status, settings.topics, [kafka] if isinstance(kafka, Problem) else [])
    return status


def _remove_details(worker: WorkerStatus) -> WorkerStatus:
    policies = {name: replace(served, weights=[]) for name, served in worker.policies.items()}
    return replace(worker, history=[], weights=[], policies=policies)
