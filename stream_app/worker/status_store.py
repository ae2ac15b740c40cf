"""Workers' reports in Redis, from which any worker or command builds the status of the whole installation.

One hash holds each worker's latest report and the totals of all workers. A report carries the increase of the worker's
counts with a sequence number, so a repeated write is counted once.
"""

import time
from collections import Counter
from itertools import chain

from msgspec.structs import replace

from stream_app.reporting.status import Totals
from stream_app.reporting.worker_status import HistoryPoint, RepairCount, WorkerStatus
from stream_app.storage.records import RecordFormat
from stream_app.storage.redis_store import RedisStore

REPORT_RETENTION_SECONDS = 600
_HISTORY_INTERVAL = 10  # every report has this many points, and every such report the whole history
_MAX_FIELDS = 5000
_REPORT_FORMAT = RecordFormat("A worker's report", WorkerStatus, 1)
_HISTORY_FORMAT = RecordFormat("A worker's traffic history", list[HistoryPoint], 1)

# ARGV: worker id, sequence number, start of the period counted, report, history or '', then (name, increase) pairs
_WRITE_SCRIPT = f"""
local key, id = KEYS[1], ARGV[1]
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])
redis.call('HDEL', key, 'report:' .. id)  -- a full Redis lets a script continue once it has written
if tonumber(ARGV[2]) > tonumber(redis.call('HGET', key, 'sequence:' .. id) or 0) then
  redis.call('HSET', key, 'sequence:' .. id, ARGV[2])
  if tonumber(ARGV[3]) < tonumber(redis.call('HGET', key, 'since') or math.huge) then
    redis.call('HSET', key, 'since', ARGV[3])
  end
  for i = 6, #ARGV, 2 do
    local name, group = 'total:' .. ARGV[i], string.match(ARGV[i], '^[^:]+')
    if redis.call('HLEN', key) >= {_MAX_FIELDS} and redis.call('HEXISTS', key, name) == 0 then
      name = 'total:' .. group .. ':other'
    end
    redis.call('HINCRBY', key, name, ARGV[i + 1])
    if group == 'dead_letters' then redis.call('HSET', key, 'last_dead_letter', now) end
  end
end
redis.call('HSET', key, 'report:' .. id, ARGV[4], 'time:' .. id, now)
if ARGV[5] == '' then return end
redis.call('HSET', key, 'history:' .. id, ARGV[5])
for _, name in ipairs(redis.call('HKEYS', key)) do
  local other = string.match(name, '^time:(.*)')
  if other and now - redis.call('HGET', key, name) > {REPORT_RETENTION_SECONDS} then
    redis.call('HDEL', key, name, 'report:' .. other, 'history:' .. other, 'sequence:' .. other)
  end
end
"""
_READ_SCRIPT = "return {redis.call('TIME'), redis.call('HGETALL', KEYS[1])}"


class WorkerStatusStore:
    """Methods block, and raise RedisUnavailableError. One instance writes the reports of one worker."""

    def __init__(self, store: RedisStore) -> None:
        self._store, self._key = store, store.build_key("status", "workers")
        self._sequence = 0
        self._stored_counts: Counter[str] = Counter()
        self._stored_at: float | None = None
        self._unconfirmed_counts: Counter[str] | None = None

    def write_report(self, worker: WorkerStatus) -> None:
        """Store `worker`, and add what it has counted since its previous report to the totals."""
        if self._unconfirmed_counts is not None:  # the failed write may have taken effect, so repeat it unchanged
            self._write(worker, self._unconfirmed_counts)
        self._sequence += 1
        self._write(worker, _flatten_counts(worker))

    def read_reports(self) -> tuple[list[WorkerStatus], Totals]:
        """Return the recent reports, oldest worker first, and the totals. Times are converted to this host's clock."""
        (seconds, microseconds), pairs = self._store.run_script(_READ_SCRIPT, self._key)
        now = time.time()
        redis_offset = now - int(seconds) - int(microseconds) / 1e6
        fields: dict[str, bytes] = dict(zip(map(bytes.decode, pairs[::2]), pairs[1::2], strict=True))
        workers = []
        for worker_id, data in _select_fields(fields, "report:").items():
            worker = _REPORT_FORMAT.decode(data)
            if encoded_history := fields.get(f"history:{worker_id}"):
                older = _HISTORY_FORMAT.decode(encoded_history)
                start = worker.history[0].time if worker.history else now
                worker.history = [*(point for point in older if point.time < start), *worker.history]
            _shift_times(worker, float(fields[f"time:{worker_id}"]) + redis_offset - worker.time)
            if now - worker.time < REPORT_RETENTION_SECONDS:
                workers.append(worker)
        totals = _build_totals({name: int(count) for name, count in _select_fields(fields, "total:").items()})
        totals.since = float(fields["since"]) if "since" in fields else None
        if "last_dead_letter" in fields:
            totals.last_dead_letter_at = float(fields["last_dead_letter"]) + redis_offset
        return sorted(workers, key=lambda worker: worker.started), totals

    def _write(self, worker: WorkerStatus, counts: Counter[str]) -> None:
        self._unconfirmed_counts = counts
        report = _REPORT_FORMAT.encode(replace(worker, history=worker.history[-_HISTORY_INTERVAL - 2 :], weights=[]))
        history = _HISTORY_FORMAT.encode(worker.history) if self._sequence % _HISTORY_INTERVAL == 1 else b""
        increases = chain.from_iterable((counts - self._stored_counts).items())
        start = self._stored_at or worker.started
        self._store.run_script(_WRITE_SCRIPT, self._key, worker.id, self._sequence, start, report, history, *increases)
        self._stored_counts, self._stored_at, self._unconfirmed_counts = counts, worker.time, None


def compute_own_totals(worker: WorkerStatus) -> Totals:
    """Return the totals of `worker` alone."""
    return replace(_build_totals(_flatten_counts(worker)), since=worker.started)


def _flatten_counts(worker: WorkerStatus) -> Counter[str]:
    counters = worker.counters | {"delivery_failures": worker.delivery_failures}
    repairs = {f"{repair.kind}:{repair.field}": repair.count for repair in worker.repairs}
    groups = {
        "searches": worker.searches,
        "dead_letters": worker.dead_letters,
        "repairs": repairs,
        "counters": counters,
    }
    return Counter(
        {f"{group}:{name}": int(count) for group, counts in groups.items() for name, count in counts.items()}
    )


def _build_totals(counts: dict[str, int]) -> Totals:
    counts = {name: count for name, count in sorted(counts.items()) if count}
    return Totals(
        searches=_select_fields(counts, "searches:"),
        dead_letters=_select_fields(counts, "dead_letters:"),
        repairs=[
            RepairCount(name.partition(":")[0], name.partition(":")[2], count)
            for name, count in _select_fields(counts, "repairs:").items()
        ],
        counters=_select_fields(counts, "counters:"),
    )


def _select_fields[T](fields: dict[str, T], prefix: str) -> dict[str, T]:
    return {name.removeprefix(prefix): value for name, value in fields.items() if name.startswith(prefix)}


def _shift_times(worker: WorkerStatus, offset: float) -> None:
    worker.time += offset
    worker.ready_at = worker.ready_at and worker.ready_at + offset
    for point in worker.history:
        point.time += offset
