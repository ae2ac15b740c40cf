"""The registry's contents, apart from the model files: entries, deployments, their events and the experiment."""

import math
import time

from msgspec import Struct, field
from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.errors import JugglerError
from stream_app.evaluation.robust import Bounds
from stream_app.experiment.policy_experiment import Experiment
from stream_app.ranking.gate_result import GateResult

MAX_MODELS = 20  # besides each deployment's active model and the one before it
MAX_DEPLOYMENTS = 10  # besides those of the current definition's policies
MAX_MODEL_FILES = 5  # of each deployment
MAX_EVENTS = 100
REQUESTED_POLICY_SECONDS = 7 * 86400  # a policy counts as served for this long after a search named it


class RegistryError(JugglerError):
    """The registry has no such model, or the requested change does not apply to its state."""


class ModelEntry(Struct, kw_only=True):
    """What is known of a model without loading it."""

    version: int = field(default=0, name="number")
    fingerprint: str
    policy: str
    method: str
    created: float
    digest: str
    gate_result: GateResult | None = field(name="verdict")
    value_bounds: dict[str, Bounds] = {}  # by metric key


class ModelFile(Struct, kw_only=True):
    """A model that a worker was started with, by `--model FILE`."""

    digest: str
    gate_result: GateResult | None = None
    value_bounds: dict[str, Bounds] = {}  # by metric key
    rollback_reason: str | None = None  # while it is set, workers serve default weights instead of the file
    violated_floor: bool = False  # the guardrail rolled it back, not an operator


class DeploymentEvent(Struct):
    time: float
    action: str
    version: int | None = field(name="number")  # the active model afterwards
    reason: str
    fingerprint: str


class DeploymentHistory(Struct):
    """Model versions promoted for one policy of a definition, oldest first. The last one is active."""

    definition: Definition
    model_versions: list[int] = field(default_factory=list, name="numbers")
    pinned: bool = False
    cooldown_until: float = field(default=0, name="held_until")  # the timer promotes nothing before this time
    rollback_count: int = field(default=0, name="rollbacks")
    changed_at: float = field(default=0, name="changed")
    registered_at: float = field(default=0, name="enrolled")  # when a worker last started with this definition
    guardrail_reason: str | None = None  # why the guardrail began the cooldown
    exploring_since: float | None = None
    requested_at: float = 0  # when a search last named this policy itself
    model_files: dict[str, ModelFile] = {}  # by digest
    served_file_digest: str | None = None  # the file of the rank worker that started last

    @property
    def active_version(self) -> int | None:
        return self.model_versions[-1] if self.model_versions else None

    @property
    def in_cooldown(self) -> bool:
        return time.time() < self.cooldown_until

    @property
    def needs_exploration(self) -> bool:
        return self.exploring_since is not None

    @property
    def served_file(self) -> ModelFile | None:
        return self.model_files.get(self.served_file_digest or "")

    def is_file_rolled_back(self, digest: str) -> bool:
        """Return whether workers must serve default weights instead of the model file with `digest`."""
        return digest in self.model_files and self.model_files[digest].rollback_reason is not None


class RegistryIndex(Struct):
    last_version: int = field(default=0, name="last_number")
    entries: dict[int, ModelEntry] = {}
    deployments: dict[str, DeploymentHistory] = field(default_factory=dict, name="lines")  # by fingerprint
    history: list[DeploymentEvent] = []
    experiment: Experiment | None = None  # the latest, running or stopped

    @property
    def active_experiment(self) -> Experiment | None:
        return self.experiment if self.experiment and self.experiment.stopped_at is None else None

    def get_entry(self, version: int) -> ModelEntry:
        """Return the entry of the model `version`. Raises RegistryError."""
        if version not in self.entries:
            versions = ", ".join(map(str, sorted(self.entries))) or "none"
            raise RegistryError(f"The registry has no model {version}. It has: {versions}.")
        return self.entries[version]

    def get_deployment(self, definition: Definition | None = None) -> DeploymentHistory:
        """Return the deployment of `definition`; by default, that of the worker that started last."""
        if definition:
            return self.deployments.get(definition.fingerprint) or DeploymentHistory(definition)
        if not self.deployments:
            raise RegistryError(
                "No worker has run and no model was published here. Check JUGGLER_REDIS and JUGGLER_PREFIX."
            )
        return max(self.deployments.values(), key=lambda deployment: (deployment.registered_at, deployment.changed_at))

    def get_active_entry(self, deployment: DeploymentHistory) -> ModelEntry | None:
        """Return the entry of the active model of `deployment`, or None for default weights."""
        return self.entries.get(deployment.active_version or 0)

    def get_served_policies(self, definition: Definition) -> list[Definition]:
        """Return `definition` with each policy that serves traffic, its own policy first.

        Those are the policies of its routes and of the running experiment, and those that searches named lately.
        """
        experiment = self.active_experiment
        names = {route.policy for route in definition.routes} | set(experiment.shares if experiment else ())
        requested_after = time.time() - REQUESTED_POLICY_SECONDS
        return [definition] + [
            other
            for other in _list_policy_definitions(definition)[1:]
            if other.policy in names or self.get_deployment(other).requested_at > requested_after
        ]

    def is_served(self, definition: Definition) -> bool:
        """Return whether a worker has started with a definition that serves the policy of `definition`."""
        return any(
            served.fingerprint == definition.fingerprint
            for deployment in self.deployments.values()
            if deployment.registered_at
            for served in self.get_served_policies(deployment.definition)
        )

    def find_definition(self, fingerprint: str) -> Definition | None:
        """Return the most recently registered definition that has a policy with `fingerprint`, with that policy."""
        for deployment in sorted(self.deployments.values(), key=lambda deployment: -deployment.registered_at):
            for definition in _list_policy_definitions(deployment.definition):
                if definition.fingerprint == fingerprint:
                    return definition
        return None

    def open_deployment(self, definition: Definition) -> DeploymentHistory:
        """Return the deployment of `definition`, adding it to the index if it is new."""
        return self.deployments.setdefault(definition.fingerprint, DeploymentHistory(definition))

    def record_event(self, deployment: DeploymentHistory, action: str, reason: str) -> DeploymentEvent:
        """Store the changed `deployment`, and append an event with `action` and `reason` to the history."""
        fingerprint = deployment.definition.fingerprint
        deployment.changed_at = max(time.time(), math.nextafter(deployment.changed_at, math.inf))
        self.deployments[fingerprint] = deployment
        event = DeploymentEvent(deployment.changed_at, action, deployment.active_version, reason, fingerprint)
        self.history.append(event)
        return event

    def add_entry(self, entry: ModelEntry) -> int:
        """Add `entry` under the next version, and return that version."""
        self.last_version += 1
        self.entries[self.last_version] = replace(entry, version=self.last_version)
        return self.last_version

    def promote_model(self, version: int, reason: str) -> DeploymentEvent:
        """Make the model `version` active, and end its deployment's cooldown."""
        deployment = self.deployments[self.get_entry(version).fingerprint]
        deployment.model_versions = [*(other for other in deployment.model_versions if other != version), version]
        deployment.cooldown_until, deployment.guardrail_reason = 0, None
        return self.record_event(deployment, "promoted", reason)

    def roll_back_models(
        self, deployment: DeploymentHistory, model_count: int, cooldown_until: float, reason: str
    ) -> DeploymentEvent:
        """Remove the last `model_count` models from `deployment`, and start a cooldown."""
        reason = f"from model {deployment.active_version}, {reason}"
        del deployment.model_versions[-model_count:]
        deployment.cooldown_until = cooldown_until
        deployment.rollback_count += 1
        return self.record_event(deployment, "rolled back", reason)

    def roll_back_file(self, deployment: DeploymentHistory, model_file: ModelFile, reason: str) -> DeploymentEvent:
        """Make the workers that were started with `model_file` serve default weights."""
        model_file.rollback_reason = reason
        event = self.record_event(deployment, "rolled back", f"from model file {model_file.digest}, {reason}")
        event.version = None
        return event

    def prune(self) -> None:
        """Drop the oldest deployments, models and events that exceed their limits."""
        if not self.deployments:
            return
        created_at = {entry.fingerprint: entry.created for entry in self.entries.values()}
        used_at = {
            fingerprint: max(
                deployment.changed_at, deployment.registered_at, deployment.requested_at, created_at.get(fingerprint, 0)
            )
            for fingerprint, deployment in self.deployments.items()
        }
        current = {definition.fingerprint for definition in _list_policy_definitions(self.get_deployment().definition)}
        for fingerprint in sorted(used_at.keys() - current, key=used_at.__getitem__)[:-MAX_DEPLOYMENTS]:
            del self.deployments[fingerprint]
        kept_versions = set(sorted(self.entries)[-MAX_MODELS:])
        kept_versions.update(*(deployment.model_versions[-2:] for deployment in self.deployments.values()))
        self.entries = {
            version: entry
            for version, entry in self.entries.items()
            if version in kept_versions and entry.fingerprint in self.deployments
        }
        for deployment in self.deployments.values():
            deployment.model_versions = [version for version in deployment.model_versions if version in self.entries]
            deployment.model_files = dict(list(deployment.model_files.items())[-MAX_MODEL_FILES:])
        del self.history[:-MAX_EVENTS]


def _list_policy_definitions(definition: Definition) -> list[Definition]:
    """Return `definition` with each of its policies, its own first."""
    other_names = [name for name in definition.policies if name != definition.policy]
    return [definition, *(definition.with_options(policy=name) for name in other_names)]


class RegistrySnapshot(Struct):
    """A worker's copy of one deployment: enough to serve without the registry, and to restore it."""

    last_version: int = field(name="last_number")
    deployment: DeploymentHistory = field(name="line")
    entry: ModelEntry | None = None
    model: bytes = b""
    experiment: Experiment | None = None

    def is_ahead_of(self, index: RegistryIndex) -> bool:
        """Return whether `index` lacks a change that this snapshot has, which means that Redis has lost data."""
        stored = index.get_deployment(self.deployment.definition)
        return (
            stored.changed_at < self.deployment.changed_at
            or (not stored.registered_at and bool(self.deployment.registered_at))
            or index.last_version < self.last_version
            or self.has_newer_experiment(index)
        )

    def has_newer_experiment(self, index: RegistryIndex) -> bool:
        """Return whether this snapshot's experiment started after that of `index`."""
        stored_start = index.experiment.started_at if index.experiment else 0
        return self.experiment is not None and self.experiment.started_at > stored_start
