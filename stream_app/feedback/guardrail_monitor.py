"""The guardrail monitor: it tests floors on live totals, and rolls back a model that violates one."""

import logging
from collections.abc import Callable, Collection
from functools import partial

from stream_app.config.definition import Definition
from stream_app.experiment.accumulator import select_totals
from stream_app.experiment.guardrails import (
    CHECKPOINT_SEARCHES,
    FloorViolation,
    add_checkpoint,
    find_violated_floor,
    find_window_violation,
)
from stream_app.ranking.gate_result import GateResult
from stream_app.storage.lift_store import (
    GuardrailState,
    LiftStore,
    get_model_scope,
    get_scope_field,
    get_since_rollback_scope,
)
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.registry_index import DeploymentEvent, RegistryIndex

logger = logging.getLogger(__name__)

COOLDOWN_SECONDS = 86400  # after a rollback, the next timed retraining would only produce the same model


class GuardrailMonitor:
    """Tests the totals of one finalization in `lift_store`, against the deployments of `index`."""

    def __init__(self, registry: ModelRegistry, index: RegistryIndex, lift_store: LiftStore) -> None:
        self._registry, self._index, self._lift_store = registry, index, lift_store
        self._rollbacks: list[Callable[[], DeploymentEvent | None]] = []

    def check_models(self, definition: Definition, model_names: Collection[str]) -> None:
        """Test the floors of `definition`, whose totals have just grown by searches of `model_names`.

        A model may serve too briefly to be caught alone, so all models since the last rollback are also tested
        together. That scope and a model file's can grow for months, so they have rolling windows too.
        """
        deployment = self._index.get_deployment(definition)
        for digest in deployment.model_files.keys() & set(model_names):
            gate_result = deployment.model_files[digest].gate_result
            violation = self._check_scope(definition, get_model_scope(digest), gate_result, has_windows=True)
            if (
                violation
                and violation.needs_rollback
                and not (deployment.pinned or deployment.is_file_rolled_back(digest))
            ):
                self._rollbacks.append(partial(self._registry.roll_back_file, definition, digest, violation.reason))
        entry = self._index.get_active_entry(deployment)
        if entry is None or set(model_names).isdisjoint(map(str, deployment.model_versions)):
            return
        for scope, model_count, has_windows in (
            (get_model_scope(entry.version), 1, False),
            (get_since_rollback_scope(deployment), len(deployment.model_versions), True),
        ):
            violation = self._check_scope(definition, scope, entry.gate_result, has_windows=has_windows)
            if violation and violation.needs_rollback and not deployment.pinned:
                arguments = deployment, model_count, COOLDOWN_SECONDS, violation.reason
                self._rollbacks.append(partial(self._registry.roll_back_if_unchanged, *arguments))
                return

    def apply_rollbacks(self) -> None:
        """Apply the rollbacks that `check_models` queued. Call it once the totals are stored. Blocks."""
        for roll_back in self._rollbacks:
            if event := roll_back():
                logger.warning("Rolled back %s.", event.reason)

    def _check_scope(
        self, definition: Definition, scope: str, gate_result: GateResult | None, *, has_windows: bool
    ) -> FloorViolation | None:
        summary, accumulator = self._lift_store.get_summary(), self._lift_store.get_scope(definition, scope)
        if not accumulator.totals:
            return None
        state = summary.guardrails.setdefault(get_scope_field(definition, scope), GuardrailState())
        was_violated = state.violation or state.window_violation
        totals = select_totals(definition, accumulator.totals, summary.excluded_buckets)
        state.violation = find_violated_floor(definition, totals, gate_result)
        search_count = accumulator.search_count + accumulator.control_count
        if has_windows and search_count >= max(state.next_checkpoint, CHECKPOINT_SEARCHES):
            checkpoints = self._lift_store.get_checkpoints(definition, scope)
            state.window_violation = find_window_violation(
                definition, accumulator, checkpoints, gate_result, summary.excluded_buckets
            )
            checkpoints[:] = add_checkpoint(definition, checkpoints, accumulator)
            state.next_checkpoint = search_count + CHECKPOINT_SEARCHES
        violations = filter(None, (state.violation, state.window_violation))
        violation = max(violations, key=lambda candidate: candidate.needs_rollback, default=None)
        if violation and not was_violated:
            subject = scope if scope.startswith(get_model_scope("")) else "all models since the last rollback"
            logger.warning("Policy %s, %s: %s.", definition.policy, subject, violation.reason)
        return violation
