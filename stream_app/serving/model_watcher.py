"""The ranker of each policy, kept current with the registry in a background thread."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from stream_app.batch import Batch
from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError, ModelError
from stream_app.experiment.policy_experiment import Experiment
from stream_app.messages.rankings import Arm
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.warm_up import build_sample_batch
from stream_app.runtime.problem import Problem
from stream_app.serving.journal_sampler import JournalSampler
from stream_app.storage.journal import Journal
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import RegistryIndex, RegistrySnapshot
from stream_app.storage.snapshots import load_snapshots, save_snapshot

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class PolicyState:
    """What a worker serves for one policy. `snapshot` is None while the registry has no deployment of it."""

    ranker: Ranker
    snapshot: RegistrySnapshot | None = None
    needs_exploration: bool = False
    problem: Problem | None = None


class ModelWatcher:
    """Follows the registry for every declared policy, since a search may name any. Ranking never waits for it.

    `policies` and `experiment` change only between two awaits, and every ranker is warmed up. `file_model` replaces
    the registry's models for the default policy, until it is rolled back. `role` is the worker's.
    """

    def __init__(
        self, settings: Settings, definition: Definition, file_model: Model | None = None, role: str = "rank"
    ) -> None:
        self._settings, self._definition, self._role = settings, definition, role
        self._file_model = file_model
        self._file_ranker = Ranker(definition, file_model, track_levels=True) if file_model else None
        self.policies = {
            name: PolicyState(Ranker(definition.with_options(policy=name))) for name in definition.policies
        }
        if self._file_ranker:
            self.policies[definition.policy] = PolicyState(self._file_ranker)
        self.experiment: Experiment | None = None
        self.sampler = JournalSampler()
        store = RedisStore(settings)
        self._registry, self._journal = ModelRegistry(store), Journal(store)
        self._trial_batch = build_sample_batch(definition)
        self._executor = ThreadPoolExecutor(1, "model-watcher")
        self._registry_problem: Problem | None = None
        self._revision: bytes | None = None
        self._is_registered = False

    @property
    def ranker(self) -> Ranker:
        """The default policy's ranker."""
        return self.policies[self._definition.policy].ranker

    @property
    def problems(self) -> list[Problem]:
        problems = self._registry_problem, *(state.problem for state in self.policies.values())
        return [problem for problem in problems if problem]

    async def start(self) -> None:
        """Load the active models or, if Redis is unavailable, those that this machine last served."""
        self.ranker.warm_up()
        snapshots = load_snapshots(self._settings)
        for policy, state in self.policies.items():
            if snapshot := snapshots.get(state.ranker.definition.fingerprint):
                try:
                    self.policies[policy] = self._load_policy(state, snapshot)
                except ModelError as error:
                    logger.warning("Ignoring the model in the state directory: %s", error)
                if policy == self._definition.policy:
                    self.experiment = snapshot.experiment
        await self.poll_registry()

    async def run(self) -> None:
        """Swap models until cancelled."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.poll_registry()

    async def poll_registry(self) -> None:
        """Apply the registry's changes, and log them."""
        previous_problems = self.problems
        try:
            changes = await asyncio.get_running_loop().run_in_executor(self._executor, self._read_changes)
        except JugglerError as error:
            self._registry_problem = Problem("registry_unavailable", str(error), "The loaded models keep serving.")
        else:
            if self._registry_problem:
                logger.info("Following the registry again.")
            self._registry_problem = None
            if changes:
                for policy, state in changes[0].items():
                    if state.ranker is not self.policies[policy].ranker:
                        model = f"model {state.ranker.name}" if state.ranker.name else "default weights"
                        logger.info("Now serving %s for the policy %s.", model, policy)
                self.policies, self.experiment = changes
        for problem in self.problems:
            if problem not in previous_problems:
                logger.warning("%s %s", problem.message, problem.action)

    def _read_changes(self) -> tuple[dict[str, PolicyState], Experiment | None] | None:
        """Return the new `policies` and `experiment`, or None if the registry is unchanged. Blocks."""
        sample_rate = self._journal.get_sample_rate()
        # A journal that this worker is about to start has capacity for every search.
        self.sampler.sample_rate = 1.0 if sample_rate is None and self._role != "rank" else sample_rate
        revision = self._registry.get_revision()
        if revision and revision == self._revision and self._is_registered:
            return None
        index = self._registry.read_index()
        snapshots = [state.snapshot for state in self.policies.values() if state.snapshot]
        if lost_snapshots := [snapshot for snapshot in snapshots if snapshot.is_ahead_of(index)]:
            logger.warning("Redis has lost data: restoring the registry from this worker's snapshots.")
            for snapshot in lost_snapshots:
                self._registry.restore_snapshot(snapshot)
        if not self._is_registered:
            self._register_worker()
        index = self._registry.read_index()
        policies = {policy: self._update_policy(state, index) for policy, state in self.policies.items()}
        self._revision = revision
        return policies, index.active_experiment

    def _register_worker(self) -> None:
        with suppress(JugglerError):  # a full Redis can still be read, and the next poll retries
            self._registry.register_definition(self._definition)
            if self._role != "learn":
                self._registry.register_model_file(self._definition, self._file_model)
            self._is_registered = True

    def _update_policy(self, state: PolicyState, index: RegistryIndex) -> PolicyState:
        """Return `state` as `index` has it, and save its snapshot. A refused model leaves the ranker unchanged."""
        definition = state.ranker.definition
        if definition.fingerprint not in index.deployments:
            return PolicyState(Ranker(definition)) if state.snapshot else state
        deployment = index.get_deployment(definition)
        entry, previous = index.get_active_entry(deployment), state.snapshot or RegistrySnapshot(0, deployment)
        snapshot = RegistrySnapshot(index.last_version, deployment, entry, b"", index.active_experiment)
        try:
            if entry:
                is_loaded = _get_model_identity(previous) == _get_model_identity(snapshot)
                snapshot.model = previous.model if is_loaded else self._registry.get_model_bytes(entry.version)
            state = self._load_policy(state, snapshot)
        except ModelError as error:
            snapshot.entry, snapshot.model = previous.entry, previous.model
            message = f"Model {deployment.active_version} is refused: {error}."
            problem = Problem("model_refused", message, "The previous ranker keeps serving. Run `juggler retrain`.")
            state = replace(state, snapshot=snapshot, problem=problem)
        if snapshot != previous:
            save_snapshot(self._settings, snapshot)
        return state

    def _load_policy(self, state: PolicyState, snapshot: RegistrySnapshot) -> PolicyState:
        """Return the state that serves `snapshot`, reusing `state.ranker` if it can. Raises ModelError."""
        ranker, definition = state.ranker, state.ranker.definition
        default_ranker = Ranker(definition) if ranker.model else ranker
        if self._file_ranker and definition.policy == self._definition.policy:
            if not snapshot.deployment.is_file_rolled_back(self._file_ranker.name or ""):
                return PolicyState(self._file_ranker, snapshot)
            message = f"The model file {self._file_ranker.name} was rolled back, so default weights serve."
            action = "`juggler models list` gives the reason. `juggler models unpin` serves the file again."
            return PolicyState(default_ranker, snapshot, problem=Problem("model_file_rolled_back", message, action))
        if not snapshot.entry:
            ranker = default_ranker
        elif not state.snapshot or _get_model_identity(state.snapshot) != _get_model_identity(snapshot):
            ranker = _build_ranker(
                definition, Model.from_bytes(snapshot.model), str(snapshot.entry.version), self._trial_batch
            )
        return PolicyState(ranker, snapshot, snapshot.deployment.needs_exploration)


def _build_ranker(definition: Definition, model: Model, name: str, trial_batch: Batch) -> Ranker:
    """Return a ranker for `model`. Raises ModelError if it fails on `trial_batch`."""
    trial_ranker = Ranker(definition, msgspec.structs.replace(model, input_profile=None), name)  # the trial would drift
    if (trial_ranker.rank_batch(trial_batch).arms != Arm.MODEL).any():
        raise ModelError("it fails on a trial search")
    return Ranker(definition, model, name, track_levels=True)


def _get_model_identity(snapshot: RegistrySnapshot) -> tuple[int, str] | None:
    return (snapshot.entry.version, snapshot.entry.digest) if snapshot.entry else None
