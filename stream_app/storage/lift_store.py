"""The stored state of live lift: one Redis hash, with a record for each scope.

The journal writes it, atomically with the finalization of the searches that were added.
"""

import time
from typing import Any

import numpy as np
from msgspec import Struct

from stream_app.config.definition import Definition
from stream_app.experiment.accumulator import LiftAccumulator, encode_totals, get_metric_key
from stream_app.experiment.guardrails import Checkpoint, FloorViolation
from stream_app.experiment.heavy_users import HeavyUser, UserSearchCounter
from stream_app.experiment.lift import BUCKET_COUNT, Lift, drop_outlier_buckets
from stream_app.experiment.observations import Outlier
from stream_app.experiment.policy_experiment import Experiment
from stream_app.storage.records import RecordFormat
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import DeploymentHistory

OVERALL_SCOPE = "overall"
PERIOD_SCOPE = "period"  # the open period of the series
EXPLORATION_FIELD = "exploration"
_SUMMARY_FIELD, _USER_COUNTER_FIELD = "summary", "users"
_MAX_SCOPES_OF_A_KIND = {"model": 5, "streak": 2, "checkpoints": 3}  # for each fingerprint


class LiftPoint(Struct):
    """The lift of the searches that were received from `start` to `end`."""

    start: float
    end: float
    lift: Lift


class GuardrailState(Struct):
    """The guardrail's latest result for one scope."""

    violation: FloorViolation | None = None
    window_violation: FloorViolation | None = None
    next_checkpoint: int = 0  # the search count at which the rolling windows are tested again


class LiftSummary(Struct):
    """The small state that is shared by all scopes."""

    fields: dict[str, tuple[float, int]] = {}  # the time of the last write, and the size in bytes
    guardrails: dict[str, GuardrailState] = {}  # by field
    heavy_users: list[HeavyUser] = []
    outliers: dict[str, Outlier] = {}  # the latest of each metric

    @property
    def excluded_buckets(self) -> list[int]:
        return [user.bucket for user in self.heavy_users]


_SUMMARY_FORMAT = RecordFormat("The live lift's summary", LiftSummary, version=1)
_ACCUMULATOR_FORMAT = RecordFormat("The live lift", LiftAccumulator, version=2)
_FORMAT_1_ACCUMULATORS = RecordFormat("The live lift", dict[str, dict[str, bytes]], version=1)
_CHECKPOINTS_FORMAT = RecordFormat("The guardrail's checkpoints", list[Checkpoint], version=1)
_SERIES_FORMAT = RecordFormat("The live lift's series", list[LiftPoint], version=1)
_USER_COUNTER_FORMAT = RecordFormat("The user counter", UserSearchCounter, version=1)


def get_model_scope(model_name: int | str | None) -> str:
    return f"model {model_name}"


def get_since_rollback_scope(deployment: DeploymentHistory) -> str:
    """Return the scope of all the models that `deployment` has served since its last rollback."""
    return f"streak {deployment.rollback_count}"


def get_scope_field(definition: Definition, scope: str) -> str:
    return f"{definition.fingerprint}/{scope}"


def get_variant_field(experiment: Experiment, variant: str) -> str:
    return f"experiment {experiment.started_at!r}/{variant}"


class LiftStore:
    """A view of the lift hash that reads each record once, and collects changes for `Journal.finalize_batch`.

    Methods that return a record block, and raise RedisUnavailableError. With `for_update=True`, the caller may
    change the record in place.
    """

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._records: dict[str, Any] = {}
        self._changed_formats: dict[str, RecordFormat[Any]] = {}

    def get_summary(self) -> LiftSummary:
        return self._get_record(_SUMMARY_FIELD, _SUMMARY_FORMAT, False) or self._set_default(
            _SUMMARY_FIELD, LiftSummary()
        )

    def get_user_counter(self) -> UserSearchCounter:
        """Return the counter, for an update."""
        counter = self._get_record(_USER_COUNTER_FIELD, _USER_COUNTER_FORMAT, True)
        return counter or self._set_default(_USER_COUNTER_FIELD, UserSearchCounter())

    def get_accumulator(self, field: str, *, for_update: bool = False) -> LiftAccumulator:
        """Return the accumulator at `field`, or an empty one."""
        return self._get_record(field, _ACCUMULATOR_FORMAT, for_update) or self._set_default(field, LiftAccumulator())

    def get_scope(self, definition: Definition, scope: str, *, for_update: bool = False) -> LiftAccumulator:
        """Return the accumulator of `scope` for the policy of `definition`. A new one starts from format 1's totals."""
        field = get_scope_field(definition, scope)
        accumulator = self._get_record(field, _ACCUMULATOR_FORMAT, for_update)
        return accumulator or self._set_default(field, self._read_format_1(definition, scope))

    def reset_scope(self, definition: Definition, scope: str) -> None:
        field = get_scope_field(definition, scope)
        self._records[field], self._changed_formats[field] = LiftAccumulator(), _ACCUMULATOR_FORMAT

    def get_checkpoints(self, definition: Definition, scope: str) -> list[Checkpoint]:
        """Return the checkpoints of `scope`, for an update."""
        field = get_scope_field(definition, f"checkpoints {scope}")
        return self._get_record(field, _CHECKPOINTS_FORMAT, True) or self._set_default(field, [])

    def get_series(self, definition: Definition, *, for_update: bool = False) -> list[LiftPoint]:
        field = get_scope_field(definition, "series")
        return self._get_record(field, _SERIES_FORMAT, for_update) or self._set_default(field, [])

    def encode_changes(self, experiment: Experiment | None) -> tuple[dict[str, bytes], int]:
        """Return the fields to write, with b"" for those to delete, and the size in bytes of all fields afterwards.

        The variants of `experiment` are kept. Other fields expire with the journal's window.
        """
        now, summary = time.time(), self.get_summary()
        changes = {
            field: record_format.encode(self._records[field]) for field, record_format in self._changed_formats.items()
        }
        summary.fields |= {field: (now, len(data)) for field, data in changes.items()}
        experiment_prefix = get_variant_field(experiment, "") if experiment else None
        kind_counts: dict[str, int] = {}
        for field, (written_at, _) in sorted(summary.fields.items(), key=lambda pair: -pair[1][0]):
            kind = field.partition(" ")[0]
            kind_counts[kind] = kind_counts.get(kind, 0) + 1
            if kind == "experiment":
                is_obsolete = experiment_prefix is not None and not field.startswith(experiment_prefix)
            else:
                is_obsolete = written_at < now - self._store.settings.journal_window
                is_obsolete |= kind_counts[kind] > _MAX_SCOPES_OF_A_KIND.get(kind.partition("/")[2], 1)
            if is_obsolete and field not in changes:
                changes[field] = b""
                del summary.fields[field]
                summary.guardrails.pop(field, None)
        changes[_SUMMARY_FIELD] = _SUMMARY_FORMAT.encode(summary)
        stored_bytes = sum(size for _, size in summary.fields.values()) + len(changes[_SUMMARY_FIELD])
        return changes, round(1.25 * stored_bytes)  # with the allocator's worst rounding

    def _get_record[T](self, field: str, record_format: RecordFormat[T], for_update: bool) -> T | None:
        if for_update:
            self._changed_formats[field] = record_format
        if field not in self._records:
            with self._store.open_client() as client:
                data = client.hget(self._store.build_key("journal", "lift"), field)
            self._records[field] = record_format.decode(data) if data else None
        record: T | None = self._records[field]
        return record

    def _set_default[T](self, field: str, record: T) -> T:
        self._records[field] = record
        return record

    def _read_format_1(self, definition: Definition, scope: str) -> LiftAccumulator:
        """Format 1 has one key for each fingerprint, with unweighted [arm, count or sum, bucket] by metric name."""
        with self._store.open_client() as client:
            data = client.get(self._store.build_key("journal", f"lift:{definition.fingerprint}"))
        accumulator = LiftAccumulator()
        for name, encoded in (_FORMAT_1_ACCUMULATORS.decode(data) if data else {}).get(scope, {}).items():
            if name not in definition.metrics:
                continue
            counts, sums = np.frombuffer(encoded, "<f8").reshape(2, 2, BUCKET_COUNT).swapaxes(0, 1)
            arm_sizes, weights = counts.sum(axis=1), np.ones((2, 1))
            accumulator.search_count = max(accumulator.search_count, int(arm_sizes[0]))
            if definition.metrics[name].needs_outcomes:
                accumulator.control_count = max(accumulator.control_count, int(arm_sizes[1]))
                weights = arm_sizes[::-1, None] / max(arm_sizes.sum(), 1)  # overlap weights, as later searches get
            with np.errstate(invalid="ignore"):
                totals = np.stack([counts * weights, sums * weights, counts * weights**2], axis=1)
            accumulator.totals[get_metric_key(definition, name)] = encode_totals(drop_outlier_buckets(totals))
        return accumulator
