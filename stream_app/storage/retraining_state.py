"""The scheduler's shared state in Redis: retraining requests, the lock, and the last result.

Times are by Redis's clock, which all workers share. A request is only a timestamp, so any number of requests during
a retraining leave one more retraining due.
"""

import time
from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct, field

from stream_app.errors import JugglerError
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.storage.records import RecordFormat
from stream_app.storage.redis_store import RedisStore

LOCK_SECONDS = 10  # the holder renews the lock about twice a second
HEARTBEAT_TIMEOUT_SECONDS = 30  # without a heartbeat for this long, no worker is retraining

type FailureCause = Literal["insufficient_data", "killed", "hung", "timeout", "error"]
type RetrainingCause = FailureCause | Literal["pinned", "cooldown", "manual", "unserved", "position_bias"]

_GET_TIME = "local time = redis.call('TIME') local now = string.format('%d.%06d', time[1], time[2]) "
_SET_TIMESTAMP_SCRIPT = _GET_TIME + "redis.call('HSET', KEYS[1], ARGV[1], now) return now"
_READ_STATE_SCRIPT = _GET_TIME + "return {now, redis.call('HGETALL', KEYS[1]), redis.call('HGET', KEYS[2], 'running')}"
# KEYS: the lock. ARGV: token, progress, TTL in seconds, whether a free lock may be taken.
_ACQUIRE_LOCK_SCRIPT = """
local holder = redis.call('HGET', KEYS[1], 'token')
if holder ~= ARGV[1] and (holder or ARGV[4] == '0') then return 0 end
redis.call('HSET', KEYS[1], 'token', ARGV[1], 'running', ARGV[2])
return redis.call('EXPIRE', KEYS[1], ARGV[3])
"""
# KEYS: the state, the lock. ARGV: token, then optionally fingerprint, result, the status of each policy...
_RELEASE_LOCK_SCRIPT = """
if redis.call('HGET', KEYS[2], 'token') ~= ARGV[1] then return end
if ARGV[2] then redis.call('HSET', KEYS[1], 'run:' .. ARGV[2], ARGV[3]) end
for i = 4, #ARGV do redis.call('HINCRBY', KEYS[1], 'count:' .. ARGV[i], 1) end
redis.call('DEL', KEYS[2])
"""


class RetrainingTimeoutError(JugglerError):
    """No worker completed the requested retraining in time."""


class RetrainingProgress(Struct):
    started: float
    stage: str = "Starting"
    fraction: float = field(default=0.0, name="share")


class RetrainingResult(Struct):
    """How a retraining ended for one policy. `waiting` is a model that passed the gate and is not active."""

    status: str  # promoted, waiting, rejected, inconclusive or failed
    reason: str
    version: int | None = field(default=None, name="number")
    started: float = 0.0
    finished: float = 0.0
    cause: RetrainingCause | None = None  # `reason` for programs, where the status alone does not tell it
    policy: str | None = None
    other_policies: list[RetrainingResult] = []  # the other served policies' results of the same retraining

    def __str__(self) -> str:
        if self.cause == "unserved":
            return f"Model {self.version} passed the gate, but {self.reason}."
        subject = f"Model {self.version} is" if self.version else "The retraining"
        summary = f"{subject} {self.status}: {self.reason.rstrip('.')}."
        if not self.other_policies:
            return summary
        return "\n".join([f"{self.policy}: {summary}", *(f"{other.policy}: {other}" for other in self.other_policies)])


_PROGRESS_FORMAT = RecordFormat("The running retraining", RetrainingProgress, version=1)
_RESULT_FORMAT = RecordFormat("The last retraining", RetrainingResult, version=1)


class SchedulerState(NamedTuple):
    now: float
    requested_at: float  # the latest request
    interval: float  # the timer's, or 0
    heartbeat_at: float  # the latest of any worker that retrains
    timer_started_at: dict[str, float]  # by fingerprint
    runs: dict[str, RetrainingResult]  # the last result, by the fingerprint of the workers' default policy
    counts: Counter[str]  # of all results, by status
    running: RetrainingProgress | None

    def is_requested(self, fingerprint: str) -> bool:
        """Return whether a request came after the last retraining of `fingerprint` started."""
        return self.requested_at > (self.runs[fingerprint].started if fingerprint in self.runs else 0)

    def get_next_run_time(self, fingerprint: str) -> float | None:
        """Return when the timer of `fingerprint` is due, if there is one."""
        start = self.runs[fingerprint].finished if fingerprint in self.runs else self.timer_started_at.get(fingerprint)
        return start + self.interval if self.interval and start is not None else None


class RetrainingStore:
    """All methods block, and raise RedisUnavailableError."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._state_key, self._lock_key = store.build_key("jobs", "board"), store.build_key("jobs", "lock")

    def request_retraining(self) -> float:
        """Request a retraining, and return the time of the request."""
        return float(self._store.run_script(_SET_TIMESTAMP_SCRIPT, self._state_key, "asked"))

    def send_heartbeat(self, fingerprint: str, interval: float, *, overdue: bool = False) -> None:
        """Record that a worker is alive. Start the timer of a new `fingerprint`, as due at once if `overdue`."""
        now = float(self._store.run_script(_SET_TIMESTAMP_SCRIPT, self._state_key, "seen"))
        with self._store.open_client() as client:
            client.hsetnx(self._state_key, f"since:{fingerprint}", now - interval * overdue)
            client.hset(self._state_key, "every", interval)

    def read_scheduler_state(self) -> SchedulerState:
        now, pairs, progress = self._store.run_script(_READ_STATE_SCRIPT, [self._state_key, self._lock_key])
        fields = dict(zip(map(bytes.decode, pairs[::2]), pairs[1::2], strict=True))

        def select_fields(prefix: str) -> dict[str, bytes]:
            return {name.removeprefix(prefix): value for name, value in fields.items() if name.startswith(prefix)}

        return SchedulerState(
            float(now),
            float(fields.get("asked", 0)),
            float(fields.get("every", 0)),
            float(fields.get("seen", 0)),
            {fingerprint: float(value) for fingerprint, value in select_fields("since:").items()},
            {fingerprint: _RESULT_FORMAT.decode(value) for fingerprint, value in select_fields("run:").items()},
            Counter({status: int(value) for status, value in select_fields("count:").items()}),
            _PROGRESS_FORMAT.decode(progress) if progress else None,
        )

    def acquire_lock(self, token: str, progress: RetrainingProgress, *, take: bool = False) -> bool:
        """Renew the lock with `progress`, or `take` it if it is free. Return whether `token` holds it."""
        arguments = token, _PROGRESS_FORMAT.encode(progress), LOCK_SECONDS, int(take)
        return bool(self._store.run_script(_ACQUIRE_LOCK_SCRIPT, self._lock_key, *arguments))

    def release_lock(self, token: str, fingerprint: str, result: RetrainingResult | None) -> None:
        """Release the lock and store `result`. Without a result, a retraining that was due stays due."""
        statuses = [policy_result.status for policy_result in (result, *result.other_policies)] if result else []
        arguments = (fingerprint, _RESULT_FORMAT.encode(result), *statuses) if result else ()
        self._store.run_script(_RELEASE_LOCK_SCRIPT, [self._state_key, self._lock_key], token, *arguments)

    def wait_for_result(
        self, requested_at: float, timeout: float, progress: ProgressCallback = ignore_progress
    ) -> RetrainingResult:
        """Return the first result of a retraining that started after `requested_at`. Raises RetrainingTimeoutError."""
        while True:
            state = self.read_scheduler_state()
            if results := [result for result in state.runs.values() if result.started >= requested_at]:
                return min(results, key=lambda result: result.finished)
            if state.now - max(requested_at, state.heartbeat_at) > HEARTBEAT_TIMEOUT_SECONDS:
                raise RetrainingTimeoutError(
                    "No worker retrains here. Start `juggler worker DEF`; the request is kept."
                )
            if state.now - requested_at > timeout:
                raise RetrainingTimeoutError(f"No result after {timeout:g} s. `juggler status` shows the retraining.")
            if state.running:
                progress(state.running.stage, state.running.fraction)
            time.sleep(0.1)
