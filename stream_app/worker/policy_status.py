"""Reading one served policy's status: its model, gate results, lift and guardrail."""

from collections.abc import Sequence

import msgspec

from stream_app.config.definition import Definition
from stream_app.reporting.lift_rows import build_lift_rows
from stream_app.reporting.lift_summaries import build_lift_series
from stream_app.reporting.status import ModelState, PolicyStatus, RetrainingSummary, Scoped
from stream_app.reporting.status_summary import describe_model
from stream_app.reporting.worker_aggregation import sum_weight_usage
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.storage.lift_reports import read_policy_lift
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import ModelEntry, RegistryIndex
from stream_app.storage.retraining_state import RetrainingResult


def read_policy_status(
    store: RedisStore,
    index: RegistryIndex,
    definition: Definition,
    last_retraining: RetrainingResult | None,
    workers: Sequence[WorkerStatus],
) -> PolicyStatus:
    """Return the status of the policy of `definition`. The running `workers` say what is served, else `index` does."""
    fingerprint, deployment = definition.fingerprint, index.get_deployment(definition)
    loaded = [
        (worker, served)
        for worker in workers
        if worker.role != "learn"
        and (served := worker.policies.get(definition.policy))
        and served.fingerprint == fingerprint
    ]
    model_name, model_file = str(deployment.active_version) if deployment.active_version else None, None
    if loaded:  # the newest worker is the one that a rolling restart ends with
        newest_worker, served = max(loaded, key=lambda pair: pair[0].started)
        model_name, model_file = served.model, newest_worker.model_file if served.model else None
    lift = read_policy_lift(store, definition, model_name, index)
    entries = [entry for entry in index.entries.values() if entry.fingerprint == fingerprint]
    evaluated = deployment.served_file if model_file else max(entries, key=lambda entry: entry.version, default=None)
    position_bias = evaluated.gate_result.position_bias if evaluated and evaluated.gate_result else None
    return PolicyStatus(
        fingerprint=fingerprint,
        serving=describe_model(model_name, model_file),
        model_name=model_name,
        model_file=model_file,
        model=index.get_active_entry(deployment),
        pinned=deployment.pinned,
        in_cooldown=deployment.in_cooldown,
        history=[event for event in reversed(index.history) if event.fingerprint == fingerprint],
        last_retraining=_summarize_retraining(last_retraining) if last_retraining else None,
        lift=Scoped(lift.model, lift.overall),
        lift_rows=Scoped(build_lift_rows(definition, lift.model), build_lift_rows(definition, lift.overall)),
        lift_series=build_lift_series(definition, lift.series),
        position_bias=position_bias.describe() if position_bias else None,
        weights=sum_weight_usage([served for _, served in loaded if served.model == model_name]),
        problems=lift.problems,
    )


def get_model_state(index: RegistryIndex, entry: ModelEntry) -> ModelState:
    """Return what has become of the model `entry`. The gate's `promoted` means only that it passed."""
    deployment = index.deployments[entry.fingerprint]
    if entry.version in deployment.model_versions:
        return "active" if entry.version == deployment.active_version else "replaced"
    if any(event.version == entry.version for event in index.history):
        return "rolled back"
    if entry.gate_result is None:
        return "not evaluated"
    if entry.gate_result.status != "promoted":
        return "rejected" if entry.gate_result.status == "rejected" else "inconclusive"
    return "passed, waiting" if entry.version > (deployment.active_version or 0) else "passed"


def _summarize_retraining(result: RetrainingResult) -> RetrainingSummary:
    fields = msgspec.to_builtins(result) | {"seconds": result.finished - result.started}
    return msgspec.convert(fields, RetrainingSummary)
