"""What training takes from an installation, and gives back to it: the journal's log, and models."""

from stream_app.batch import SearchLog
from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import ModelError
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.model import Model
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import RegistryIndex
from stream_app.storage.retraining_state import RetrainingCause, RetrainingResult
from stream_app.storage.snapshots import load_snapshots

_WAITING_REASONS: dict[RetrainingCause, str] = {
    "pinned": "a pin holds",
    "cooldown": "a rollback holds",
    "manual": "promotion is manual",
}


def read_journal(settings: Settings, definition: Definition, progress: ProgressCallback = ignore_progress) -> SearchLog:
    """Return the journal's finalized searches, oldest first. Raises InsufficientDataError if there is none."""
    return read_sample(Journal(RedisStore(settings)), definition, progress).log


def load_active_model(settings: Settings, definition: Definition) -> Model | None:
    """Return the active model of `definition`; None for default weights, and for a model that workers would refuse."""
    registry = ModelRegistry(RedisStore(settings))
    version = registry.read_index().get_deployment(definition).active_version
    try:
        return Model.from_bytes(registry.get_model_bytes(version)) if version else None
    except ModelError:
        return None


def publish_model(settings: Settings, model: Model, *, timed: bool = False) -> RetrainingResult:
    """Add `model` to the registry, and promote it if it passed the gate and nothing blocks that.

    A pin and manual promotion block it, and so does a rollback's cooldown if the retraining was `timed`.
    """
    registry, gate_result = ModelRegistry(RedisStore(settings)), model.gate_result
    for snapshot in load_snapshots(settings).values():  # a version must not be reused after Redis has lost its data
        if snapshot.last_version > registry.read_index().last_version:
            registry.restore_snapshot(snapshot)
    has_passed = gate_result is not None and gate_result.status == "promoted"
    version, index = registry.add_model(model, promote=has_passed and settings.promote == "auto", timed=timed)
    result = RetrainingResult("inconclusive", "it has no gate result", version, policy=model.definition.policy)
    if gate_result:
        result.status, result.reason = gate_result.status, gate_result.reason
        result.cause = "position_bias" if gate_result.needs_exploration else None
    if has_passed:
        _explain_inactivity(result, index, model.definition, settings)
    return result


def _explain_inactivity(
    result: RetrainingResult, index: RegistryIndex, definition: Definition, settings: Settings
) -> None:
    """Amend the `result` of a model that passed the gate, if no worker will serve it now."""
    deployment = index.get_deployment(definition)
    if deployment.active_version != result.version:
        result.status = "waiting"
        result.cause = "pinned" if deployment.pinned else "cooldown" if settings.promote == "auto" else "manual"
        action = f"`juggler models promote {result.version}` serves it"
        result.reason = f"it passed the gate, but {_WAITING_REASONS[result.cause]}: {action}"
    elif deployment.served_file:
        result.cause = "unserved"
        result.reason = (
            "nothing serves it: workers were started with `--model FILE`. They serve it once started without"
        )
    elif not index.is_served(definition):
        result.cause = "unserved"
        result.reason = (
            f"nothing serves it yet: no worker serves the policy {definition.policy} of this definition. "
            "The first that does will load it"
        )
