"""The retraining scheduler: when a retraining runs, and what becomes of its models."""

import logging
import threading
import uuid

from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.feedback.publishing import publish_model
from stream_app.feedback.trainer_process import TrainerFailure, TrainFunction, run_trainer, train_from_journal
from stream_app.ranking.model import Model
from stream_app.storage.journal import Journal
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore, RedisUnavailableError
from stream_app.storage.registry_index import RegistryIndex
from stream_app.storage.retraining_state import RetrainingProgress, RetrainingResult, RetrainingStore, SchedulerState

logger = logging.getLogger(__name__)

_IDLE_HEARTBEAT_SECONDS = 5


class RetrainingScheduler:
    """Retrains all served policies of `definition` on request or by the timer, in one worker at a time."""

    def __init__(self, store: RedisStore, definition: Definition, train: TrainFunction = train_from_journal) -> None:
        #: Set it to abort a running retraining, which then stays due.
        self.stopping = threading.Event()
        self._store, self._settings, self._definition, self._train = store, store.settings, definition, train
        self._retraining_store, self._registry = RetrainingStore(store), ModelRegistry(store)
        self._token = uuid.uuid4().hex
        self._index, self._revision = RegistryIndex(), b""

    def run_if_due(self) -> bool:
        """Run a retraining to its end if one is due and the lock is free, and return whether one ran. Blocks."""
        fingerprint, state = self._definition.fingerprint, self._retraining_store.read_scheduler_state()
        if fingerprint not in state.timer_started_at:
            self._start_timer()
        elif state.now - state.heartbeat_at > _IDLE_HEARTBEAT_SECONDS:
            self._retraining_store.send_heartbeat(fingerprint, self._settings.retrain_every)
        if not self._is_due(state):
            return False
        if not self._retraining_store.acquire_lock(self._token, RetrainingProgress(state.now), take=True):
            return False
        result = None
        try:
            locked_state = self._retraining_store.read_scheduler_state()
            if locked_state.runs.get(fingerprint) == state.runs.get(fingerprint):  # else another worker just ran it
                result = self._retrain_policies(locked_state.now, timed=not locked_state.is_requested(fingerprint))
            if result:
                finished_at = self._retraining_store.read_scheduler_state().now
                for policy_result in (result, *result.other_policies):
                    policy_result.started, policy_result.finished = locked_state.now, finished_at
                logger.log(logging.WARNING if result.status == "failed" else logging.INFO, "%s", result)
        finally:
            self._retraining_store.release_lock(self._token, fingerprint, result)
        return True

    def _start_timer(self) -> None:
        """An edited definition does not wait for the timer, since the journal already has searches."""
        self._registry.register_definition(self._definition)
        index = self._registry.read_index()
        is_edited = bool(index.entries) and index.get_deployment(self._definition).active_version is None
        overdue = is_edited and Journal(self._store).get_state().searches > 0
        self._retraining_store.send_heartbeat(
            self._definition.fingerprint, self._settings.retrain_every, overdue=overdue
        )

    def _is_due(self, state: SchedulerState) -> bool:
        fingerprint = self._definition.fingerprint
        next_run_time = state._replace(interval=self._settings.retrain_every).get_next_run_time(fingerprint)
        if state.is_requested(fingerprint) or (next_run_time is not None and state.now >= next_run_time):
            return True
        return next_run_time is not None and self._has_new_policy(state.runs.get(fingerprint))

    def _has_new_policy(self, last_result: RetrainingResult | None) -> bool:
        """Return whether a policy without a model has begun to serve since `last_result`, as in a new experiment."""
        trained_policies = {other.policy for other in last_result.other_policies} if last_result else set()
        has_new_policy = any(
            definition.policy not in trained_policies and not self._index.get_deployment(definition).active_version
            for definition in self._list_definitions()[1:]
        )
        if has_new_policy and last_result is None:  # a model came from `train --publish`, or it is a cold start
            return bool(self._index.entries) and Journal(self._store).get_state().searches > 0
        return has_new_policy

    def _list_definitions(self) -> list[Definition]:
        """Return a definition for each served policy, the default first. Identical policies share their models."""
        if (revision := self._registry.get_revision() or b"") != self._revision:
            self._index, self._revision = self._registry.read_index(), revision
        by_fingerprint: dict[str, Definition] = {}
        for definition in self._index.get_served_policies(self._definition):
            by_fingerprint.setdefault(definition.fingerprint, definition)
        return list(by_fingerprint.values())

    def _retrain_policies(self, started_at: float, *, timed: bool) -> RetrainingResult | None:
        """Return None if the retraining was aborted: the worker is stopping, or has lost the lock."""
        progress, definitions = RetrainingProgress(started_at), self._list_definitions()

        def set_progress(stage: str, fraction: float) -> None:
            progress.stage, progress.fraction = stage, fraction

        def send_heartbeat() -> bool:
            try:
                self._retraining_store.send_heartbeat(self._definition.fingerprint, self._settings.retrain_every)
                return self._retraining_store.acquire_lock(self._token, progress) and not self.stopping.is_set()
            except RedisUnavailableError:
                return not self.stopping.is_set()  # the lock is checked again before a model is published

        models = run_trainer(self._train, self._settings, definitions, set_progress, send_heartbeat)
        if models is None or not self._retraining_store.acquire_lock(self._token, progress):
            return None
        first, *others = (self._publish_result(*pair, timed=timed) for pair in zip(definitions, models, strict=True))
        return replace(first, other_policies=others)

    def _publish_result(
        self, definition: Definition, model: Model | TrainerFailure, *, timed: bool
    ) -> RetrainingResult:
        if isinstance(model, TrainerFailure):
            return RetrainingResult("failed", model.reason, cause=model.cause, policy=definition.policy)
        result = publish_model(self._settings, model, timed=timed)
        needs_exploration = model.gate_result is not None and model.gate_result.needs_exploration
        self._registry.set_exploration(definition, needs_exploration and self._settings.explore > 0)
        return result
