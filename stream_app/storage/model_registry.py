"""The registry: versioned, immutable models, and which of them each policy serves.

It is one Redis hash: the index, its revision, and the bytes of each model. Every change rewrites the index if its
revision is still the one that was read.
"""

import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.evaluation.robust import Bounds
from stream_app.experiment.accumulator import get_metric_key
from stream_app.experiment.policy_experiment import Experiment
from stream_app.ranking.model import Model
from stream_app.storage.records import RecordFormat
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import (
    DeploymentEvent,
    DeploymentHistory,
    ModelEntry,
    ModelFile,
    RegistryError,
    RegistryIndex,
    RegistrySnapshot,
)

_INDEX_FORMAT = RecordFormat("The registry", RegistryIndex, version=2)
_MANUAL_REASON = "by an operator"

# ARGV: the revision that was read, the new index, a new model's version and bytes (or ''), versions to delete...
_COMMIT_SCRIPT = """
if (redis.call('HGET', KEYS[1], 'revision') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'revision', redis.sha1hex(ARGV[2]), 'catalog', ARGV[2])
if ARGV[4] ~= '' then redis.call('HSET', KEYS[1], 'model:' .. ARGV[3], ARGV[4]) end
for i = 5, #ARGV do redis.call('HDEL', KEYS[1], 'model:' .. ARGV[i]) end
return 1
"""


class ModelRegistry:
    """All methods block, are atomic, and raise RedisUnavailableError or RegistryError."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._key = store.build_key("registry", "models")

    def get_revision(self) -> bytes | None:
        """Return a value that changes whenever the index does."""
        return self._get_fields("revision")[0]

    def read_index(self) -> RegistryIndex:
        (data,) = self._get_fields("catalog")
        return _INDEX_FORMAT.decode(data) if data else RegistryIndex()

    def get_model_bytes(self, version: int) -> bytes:
        """Return the file of the model `version`."""
        if (data := self._get_fields(f"model:{version}")[0]) is None:
            raise RegistryError(f"The registry has no model {version}.")
        return data

    def register_definition(self, definition: Definition) -> None:
        """Record that a worker has started with `definition`, which commands then use by default."""

        def apply_registration(index: RegistryIndex) -> None:
            deployment = index.open_deployment(definition)
            deployment.definition, deployment.registered_at = definition, time.time()

        self._update_index(apply_registration, keep_format=definition.fingerprint in self.read_index().deployments)

    def register_model_file(self, definition: Definition, model: Model | None) -> None:
        """Record that a rank worker of `definition` serves the file of `model` or, with None, the registry's models."""

        def apply_registration(index: RegistryIndex) -> None:
            deployment = index.open_deployment(definition)
            deployment.served_file_digest = digest
            if model:
                new_file = ModelFile(
                    digest=model.digest, gate_result=model.gate_result, value_bounds=_key_bounds(model)
                )
                deployment.model_files[model.digest] = deployment.model_files.pop(model.digest, new_file)

        digest = model.digest if model else None
        if self.read_index().get_deployment(definition).served_file_digest != digest:
            self._update_index(apply_registration)

    def record_policy_request(self, definition: Definition) -> None:
        """Record that a search named the policy of `definition`, so that it is retrained."""

        def apply_request(index: RegistryIndex) -> None:
            index.open_deployment(definition).requested_at = time.time()

        self._update_index(apply_request)

    def add_model(self, model: Model, *, promote: bool, timed: bool = False) -> tuple[int, RegistryIndex]:
        """Store `model` under the next version, and return that version and the new index.

        With `promote` it becomes active, unless its deployment is pinned or, for a `timed` retraining, in a cooldown.
        """
        entry = ModelEntry(
            fingerprint=model.definition.fingerprint,
            policy=model.definition.policy,
            method=model.method,
            created=time.time(),
            digest=model.digest,
            gate_result=model.gate_result,
            value_bounds=_key_bounds(model),
        )

        def apply_addition(index: RegistryIndex) -> tuple[int, RegistryIndex]:
            deployment, version = index.open_deployment(model.definition), index.add_entry(entry)
            if promote and not deployment.pinned and not (timed and deployment.in_cooldown):
                index.promote_model(version, "it passed the gate")
            return version, index

        return self._update_index(apply_addition, model.to_bytes())

    def set_exploration(self, definition: Definition, enabled: bool) -> None:
        """Start or stop exploration for the policy of `definition`."""

        def apply_switch(index: RegistryIndex) -> None:
            deployment = index.open_deployment(definition)
            deployment.exploring_since = time.time() if enabled else None
            if enabled:
                index.record_event(deployment, "started exploring", "the gate needs a measurement of position bias")
            else:
                index.record_event(deployment, "stopped exploring", "the gate needs no more randomized searches")

        if self.read_index().get_deployment(definition).needs_exploration != enabled:
            self._update_index(apply_switch)

    def promote_model(self, version: int) -> DeploymentEvent:
        """Make the model `version` active, whatever its gate result. A pin moves to it."""
        return self._update_index(lambda index: index.promote_model(version, _MANUAL_REASON), keep_format=True)

    def roll_back_model(self, definition: Definition | None = None) -> DeploymentEvent:
        """Serve the previous model of `definition`, or default weights, and start an unlimited cooldown."""

        def apply_rollback(index: RegistryIndex) -> DeploymentEvent:
            deployment = index.get_deployment(definition)
            if (model_file := deployment.served_file) and model_file.rollback_reason is None:
                return index.roll_back_file(deployment, model_file, _MANUAL_REASON)
            if not deployment.model_versions:
                raise RegistryError("There is nothing to roll back: default weights are active.")
            deployment.guardrail_reason = None
            return index.roll_back_models(deployment, 1, math.inf, _MANUAL_REASON)

        return self._update_index(apply_rollback, keep_format=True)

    def roll_back_if_unchanged(
        self, expected: DeploymentHistory, model_count: int, cooldown_seconds: float, reason: str
    ) -> DeploymentEvent | None:
        """Roll back `model_count` models for the guardrail, unless the deployment is pinned or is not as `expected`."""

        def apply_rollback(index: RegistryIndex) -> DeploymentEvent | None:
            deployment = index.get_deployment(expected.definition)
            if deployment.pinned or deployment.changed_at != expected.changed_at:
                return None
            deployment.guardrail_reason = f"Model {deployment.active_version} was rolled back: {reason}"
            cooldown_until = max(deployment.cooldown_until, time.time() + cooldown_seconds)
            return index.roll_back_models(deployment, model_count, cooldown_until, reason)

        return self._update_index(apply_rollback, keep_format=True)

    def roll_back_file(self, definition: Definition, digest: str, reason: str) -> DeploymentEvent | None:
        """Roll back the model file with `digest` for the guardrail, unless it is rolled back or pinned."""

        def apply_rollback(index: RegistryIndex) -> DeploymentEvent | None:
            deployment = index.get_deployment(definition)
            model_file = deployment.model_files.get(digest)
            if deployment.pinned or model_file is None or model_file.rollback_reason is not None:
                return None
            model_file.violated_floor = True
            return index.roll_back_file(deployment, model_file, reason)

        return self._update_index(apply_rollback)

    def pin_model(self, version: int | None = None, definition: Definition | None = None) -> DeploymentEvent:
        """Keep the model `version` active until `unpin_model`; by default, the active model of `definition`."""

        def apply_pin(index: RegistryIndex) -> DeploymentEvent:
            deployment = index.get_deployment(definition)
            if version is not None:
                deployment = index.deployments[index.promote_model(version, _MANUAL_REASON).fingerprint]
            elif deployment.served_file:
                deployment.served_file.rollback_reason, deployment.served_file.violated_floor = None, False
            deployment.pinned = True
            return index.record_event(deployment, "pinned", _MANUAL_REASON)

        return self._update_index(apply_pin, keep_format=True)

    def unpin_model(self, definition: Definition | None = None) -> DeploymentEvent:
        """End the pin of `definition`, its cooldown, and the rollback of its model files."""

        def apply_unpin(index: RegistryIndex) -> DeploymentEvent:
            deployment = index.get_deployment(definition)
            deployment.pinned, deployment.cooldown_until, deployment.guardrail_reason = False, 0, None
            for model_file in deployment.model_files.values():
                model_file.rollback_reason, model_file.violated_floor = None, False
            return index.record_event(deployment, "unpinned", _MANUAL_REASON)

        return self._update_index(apply_unpin, keep_format=True)

    def start_experiment(self, experiment: Experiment) -> None:
        """Make `experiment` the running one. Raises RegistryError if another is running."""

        def apply_start(index: RegistryIndex) -> None:
            if running := index.active_experiment:
                raise RegistryError(f"The experiment {running.name} is running. End it with `juggler experiment stop`.")
            index.experiment = experiment

        self._update_index(apply_start)

    def stop_experiment(self) -> Experiment:
        """Stop the running experiment, and return it. Raises RegistryError if there is none."""

        def apply_stop(index: RegistryIndex) -> Experiment:
            if not (running := index.active_experiment):
                raise RegistryError("No experiment is running. `juggler experiment start` begins one.")
            running.stopped_at = time.time()
            return running

        return self._update_index(apply_stop)

    def restore_snapshot(self, snapshot: RegistrySnapshot) -> None:
        """Put back from `snapshot` what Redis has lost: the highest version, the deployment and the experiment."""

        def apply_snapshot(index: RegistryIndex) -> None:
            index.last_version = max(index.last_version, snapshot.last_version)
            if snapshot.has_newer_experiment(index):
                index.experiment = snapshot.experiment
            if not snapshot.is_ahead_of(index):
                return
            deployment = replace(snapshot.deployment, model_versions=[])
            if entry := snapshot.entry:
                version = entry.version
                if index.entries.setdefault(version, entry).digest != entry.digest:  # the version was reused
                    version = index.add_entry(entry)
                stored_versions = index.get_deployment(deployment.definition).model_versions
                deployment.model_versions = [*(other for other in stored_versions if other != version), version]
            index.record_event(deployment, "restored", "Redis had lost it")

        self._update_index(apply_snapshot, snapshot.model)

    def _update_index[T](
        self, change: Callable[[RegistryIndex], T], model_bytes: bytes = b"", *, keep_format: bool = False
    ) -> T:
        """Apply `change` to the index, and retry on a conflict. `model_bytes` belong to the entry that it adds.

        `keep_format` is for changes that every format can express. During a rolling upgrade, workers of the earlier
        release then still follow pins and rollbacks.
        """
        while True:
            revision, data = self._get_fields("revision", "catalog")
            index = _INDEX_FORMAT.decode(data) if data else RegistryIndex()
            previous_versions = set(index.entries)
            result = change(index)
            index.prune()
            added_version = max(index.entries.keys() - previous_versions, default=0)
            encoded = _INDEX_FORMAT.encode(index, _INDEX_FORMAT.get_version(data) if data and keep_format else None)
            arguments = revision or b"", encoded, added_version, model_bytes if added_version else b""
            if self._store.run_script(_COMMIT_SCRIPT, self._key, *arguments, *previous_versions - index.entries.keys()):
                return result

    def _get_fields(self, *fields: str) -> list[bytes | None]:
        with self._store.open_client() as client:
            return list(client.hmget(self._key, fields))


def _key_bounds(model: Model) -> dict[str, Bounds]:
    """Return the winsorizing bounds of `model` by metric key, so that they never apply to an edited metric."""
    return {get_metric_key(model.definition, name): bounds for name, bounds in model.value_bounds.items()}
