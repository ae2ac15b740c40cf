"""The journal: a sample of served searches with their outcomes, in Redis.

journal.lua has the layout and the sampling. Every write is atomic and idempotent, so a failed one may be retried,
and any number of workers may write at once.
"""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from itertools import batched, chain
from typing import Any, NamedTuple

from stream_app.messages.outcome_decoder import Impressions, Outcome
from stream_app.messages.user_ids import hash_user_id
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.runtime.problem import Problem
from stream_app.storage.journal_entries import decode_entry, encode_event, encode_search, get_entry_id
from stream_app.storage.journal_health import COUNTERS, OUTCOME_RESULTS, JournalState
from stream_app.storage.journal_log import JoinedSearch
from stream_app.storage.lift_store import LiftStore
from stream_app.storage.records import RecordFormat, check_format_version
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import ServedRecord

FORMAT_VERSION = 2
EARLY_OUTCOME_SECONDS = 3600  # how much longer than the attribution window an outcome waits for its search
READ_BATCH_SIZE = 1000
_WRITE_BATCH_SIZE = 250  # Redis serves nothing else during a script
_MAX_EXPIRIES = 5000  # for each advance of the watermark
_EVICTION_PROBE_SIZE = 8
_MEMORY_FRACTION, _MIN_MEMORY_FRACTION = 0.75, 0.1  # of the maxmemory of a Redis that evicts
_POOLS = ("waiting", "mature")  # in the order in which a search passes through them
_FIXED_KEYS = (
    "state",
    *(f"{pool}:{index}" for pool in _POOLS for index in ("time", "draw", "size")),
    *("users", "lift", "forgotten"),
)
_PROBLEMS_FORMAT = RecordFormat("The journal agent's problems", list[Problem], version=1)
_PROBLEMS_TTL_SECONDS = 10
_SCRIPT = (resources.files("stream_app.storage") / "journal.lua").read_text()


class FinalizationBatch(NamedTuple):
    """Entries whose attribution window has ended."""

    sequence_number: int
    entry_ids: list[str]
    searches: list[JoinedSearch]  # of the entries that have a record


class Journal:
    """All methods block, and raise RedisUnavailableError, or NewerFormatError for a journal of a later release."""

    def __init__(self, store: RedisStore) -> None:
        self.store = store
        self._settings = store.settings
        self._capacity, self._capacity_expires_at, self._may_evict = self._settings.journal_bytes, 0.0, True

    def build_key(self, name: str) -> str:
        return self.store.build_key("journal", name)

    def add_searches(self, records: Sequence[ServedRecord]) -> None:
        """Store those of `records` that are in the sample. The first record of each page of a search is kept."""
        for rows in batched(map(encode_search, records), _WRITE_BATCH_SIZE, strict=False):
            self._run_write(
                "add_searches", [entry_id for entry_id, _ in rows], *chain.from_iterable(row for _, row in rows)
            )

    def add_outcomes(self, events: Sequence[Outcome | Impressions], now: float) -> None:
        """Join each of `events` to the search of its `search_id`, at once or when that arrives."""
        for chunk in batched(events, 4 * _WRITE_BATCH_SIZE, strict=False):
            entry_ids = [get_entry_id(event.search_id or "") for event in chunk]
            self._run_write(
                "add_events", entry_ids, now + EARLY_OUTCOME_SECONDS, *chain.from_iterable(map(encode_event, chunk))
            )

    def count_outcomes(self, result: str, count: int) -> None:
        """Count outcomes that are not stored under `result`, one of OUTCOME_RESULTS."""
        if count:
            self._run_write("add_counts", [], result, count)

    def report_problems(self, problems: list[Problem]) -> None:
        """Show a journal agent's `problems` in `get_state` for the next few seconds."""
        with self.store.open_client() as client:
            client.set(self.build_key("problems"), _PROBLEMS_FORMAT.encode(problems), ex=_PROBLEMS_TTL_SECONDS)

    def advance_watermark(self, now: float, watermarks: Mapping[str, float]) -> None:
        """Record the journal agent's progress, and remove entries that have expired or that Redis has evicted.

        `watermarks` has every partition that feeds the journal, with a time at which the caller had stored all of
        it, or 0. Searches are finalized by the partition that is furthest behind.
        """
        limits = self._settings.outcome_wait, self._settings.journal_bytes
        self._run_write("advance_watermark", [], now, *limits, *chain.from_iterable(watermarks.items()))
        with self.store.open_client() as client:
            min_time = now - self._settings.journal_window
            expired_ids = client.zrangebyscore(self.build_key("mature:time"), "-inf", min_time, 0, _MAX_EXPIRIES)
        self._remove_entries(list(map(bytes.decode, expired_ids)), "mature", "expired")
        if self._may_evict:
            self._detect_evictions()

    def get_watermark(self) -> float:
        """Return the time before which everything that reached Kafka is stored, or 0."""
        with self.store.open_client() as client:
            return float(client.hget(self.build_key("state"), "read_until") or 0)

    def fetch_finalization_batch(self) -> FinalizationBatch:
        """Return the next entries to finalize. Read the lift totals after this call, and before `finalize_batch`."""
        with self.store.open_client() as client:
            sequence_number, watermark = client.hmget(self.build_key("state"), "turn", "read_until")
            max_time = float(watermark or 0) - self._settings.outcome_wait
            members = client.zrangebyscore(self.build_key("waiting:time"), "-inf", max_time, 0, READ_BATCH_SIZE)
        entry_ids = list(map(bytes.decode, members))
        return FinalizationBatch(int(sequence_number or 0), entry_ids, list(self.fetch_searches(entry_ids).values()))

    def finalize_batch(self, batch: FinalizationBatch, lift_fields: Mapping[str, bytes], lift_bytes: int) -> bool:
        """Open `batch` to training and write `lift_fields`, atomically. Return False if another worker was first."""
        arguments = batch.sequence_number, lift_bytes, *chain.from_iterable(lift_fields.items())
        has_run, pool, excess_ids = self._run_operation("finalize", batch.entry_ids, *arguments)
        self._trim_pool(pool, excess_ids)
        return has_run

    def is_finalized(self, timestamp: float) -> bool:
        """Return whether all that reached Kafka before `timestamp` is stored, and finalized if its window has ended."""
        if self.get_watermark() < timestamp:
            return False
        with self.store.open_client() as client:
            due_count = client.zcount(self.build_key("waiting:time"), "-inf", timestamp - self._settings.outcome_wait)
            return not due_count and not client.zcount(self.build_key("unattributed"), "-inf", timestamp)

    def get_sample_rate(self) -> float | None:
        """Return the fraction of new searches that fit, or None if no journal agent has run."""
        with self.store.open_client() as client:
            sample_rate = client.hget(self.build_key("state"), "share")
        return None if sample_rate is None else float(sample_rate)

    def get_state(self) -> JournalState:
        with self.store.open_client() as client:
            state = {name.decode(): float(value) for name, value in client.hgetall(self.build_key("state")).items()}
            check_format_version(int(state.get("format", FORMAT_VERSION)), FORMAT_VERSION, "The journal")
            # An entry without a record has the score (time of its first outcome + EARLY_OUTCOME_SECONDS).
            watermark = state.get("read_until", 0)
            grace_seconds = min(state.get("attribution_window", 0), self._settings.max_age) + 2
            orphan_scores = watermark + EARLY_OUTCOME_SECONDS / 2, watermark + EARLY_OUTCOME_SECONDS - grace_seconds
            pipeline = client.pipeline(transaction=False)
            pipeline.zcard(self.build_key("mature:time")).zcard(self.build_key("waiting:time"))
            pipeline.zrange(self.build_key("mature:time"), 0, 0, withscores=True)
            pipeline.zcount(self.build_key("waiting:time"), max(orphan_scores[0], time.time() + 60), orphan_scores[1])
            pipeline.get(self.build_key("problems"))
            finalized_count, waiting_count, oldest, orphan_count, problems = pipeline.execute()
        return JournalState(
            searches=finalized_count,
            waiting=waiting_count,
            bytes=int(state.get("mature", 0) + state.get("waiting", 0)),
            cap=int(state.get("cap", self._settings.journal_bytes)),
            sample_rate=state.get("share", 1),
            oldest=oldest[0][1] if oldest else None,
            watermark=watermark or None,
            outcomes={result: int(state.get(result, 0)) for result in OUTCOME_RESULTS},
            counters={name: int(state.get(field, 0)) for name, field in COUNTERS.items()},
            recent={name[7:]: int(count) for name, count in state.items() if name.startswith("recent:")},
            orphans=orphan_count,
            configured_cap=int(state.get("configured_cap", 0)),
            evicted_at=state.get("evicted_at"),
            agent_problems=_PROBLEMS_FORMAT.decode(problems) if problems else [],
        )

    def find_search(self, search_id: str) -> JoinedSearch | None:
        """Return the entry of `search_id`, finalized or not, or None if the journal does not have it."""
        return next(iter(self.fetch_searches([get_entry_id(search_id)]).values()), None)

    def fetch_searches(self, entry_ids: Sequence[str]) -> dict[str, JoinedSearch]:
        """Return those of `entry_ids` that have a record, in the same order."""
        entries = zip(entry_ids, self.run_on_entries(entry_ids, "hgetall"), strict=True)
        return {entry_id: decode_entry(fields) for entry_id, fields in entries if b"r" in fields}

    def run_on_entries(self, entry_ids: Sequence[str], command: str, *arguments: str) -> list[Any]:
        """Return the reply of the Redis `command` for each of `entry_ids`."""
        with self.store.open_client() as client:
            pipeline = client.pipeline(transaction=False)
            for entry_id in entry_ids:
                getattr(pipeline, command)(self.build_key(f"search:{entry_id}"), *arguments)
            return list(pipeline.execute())

    def list_entry_ids(self, pool: str) -> list[str]:
        """Return the ids of all entries in `pool`, `waiting` or `mature`, in no order."""
        with self.store.open_client() as client:
            members = client.zscan_iter(self.build_key(f"{pool}:time"), count=10 * READ_BATCH_SIZE)
            return list(dict.fromkeys(entry_id.decode() for entry_id, _ in members))

    def iter_finalized_searches(self, progress: ProgressCallback = ignore_progress) -> Iterator[list[JoinedSearch]]:
        """Yield all finalized searches in chunks, in no order."""
        entry_ids = self.list_entry_ids("mature")
        for start in range(0, len(entry_ids), READ_BATCH_SIZE):
            yield list(self.fetch_searches(entry_ids[start : start + READ_BATCH_SIZE]).values())
            progress("Reading the journal", min(1, (start + READ_BATCH_SIZE) / len(entry_ids)))

    def forget_user(self, user_id: str, timestamp: float) -> int:
        """Erase the searches of `user_id`, and return their count.

        A hashed tombstone makes the journal refuse the user's searches that were received up to `timestamp`, should
        they still be in Kafka or be read again.
        """
        user_hash, erased_count = hash_user_id(user_id), 0
        with self.store.open_client() as client:
            previous_timestamp = float(client.hget(self.build_key("forgotten"), user_hash) or 0)
            client.hset(self.build_key("forgotten"), user_hash, max(timestamp, previous_timestamp))
            for member, _ in client.zscan_iter(
                self.build_key("unattributed"), match=f"{user_hash}*", count=READ_BATCH_SIZE
            ):
                client.zrem(self.build_key("unattributed"), member)
        for pool in _POOLS:  # the user index has neither entries of format 1 nor users who logged in on a later page
            for chunk in batched(self.list_entry_ids(pool), READ_BATCH_SIZE, strict=False):
                entry_ids = [
                    entry_id
                    for entry_id, search in self.fetch_searches(chunk).items()
                    if any(record.user_id == user_id for record in search.records)
                ]
                self._remove_entries(entry_ids, "any", "forgotten")
                erased_count += len(entry_ids)
        while not self._erase_heavy_user(user_id):
            pass
        return erased_count

    def get_forgotten_users(self) -> dict[str, float]:
        """Return the time of each erasure, by `hash_user_id` of the user."""
        with self.store.open_client() as client:
            return {
                key.decode(): float(value)
                for key, value in client.hscan_iter(self.build_key("forgotten"), count=READ_BATCH_SIZE)
            }

    def _erase_heavy_user(self, user_id: str) -> bool:
        """Remove `user_id` from the names of heavy users. Return False if another worker changed them meanwhile."""
        with self.store.open_client() as client:
            batch = FinalizationBatch(int(client.hget(self.build_key("state"), "turn") or 0), [], [])
        lift_store = LiftStore(self.store)
        for user in lift_store.get_summary().heavy_users:
            user.user_id = None if user.user_id == user_id else user.user_id
        if not any(user.user_id is None for user in lift_store.get_summary().heavy_users):
            return True
        return self.finalize_batch(batch, *lift_store.encode_changes(None))

    def _detect_evictions(self) -> None:
        """Probe a few random entries. If one is gone, unindex all evicted entries and lower the capacity."""
        with self.store.open_client() as client:  # probes favor low sampling hashes, the only ones at a low rate
            probe_ids = [
                entry_id.decode()
                for pool in _POOLS
                for entry_id in client.zrangebyscore(
                    self.build_key(f"{pool}:draw"), random.random() ** 4, "+inf", 0, _EVICTION_PROBE_SIZE
                )
            ]
        if not self._remove_evicted_entries(probe_ids):
            return
        for pool in _POOLS:
            for chunk in batched(self.list_entry_ids(pool), READ_BATCH_SIZE, strict=False):
                self._remove_evicted_entries(chunk)
        self._run_write("limit_capacity", [])

    def _remove_evicted_entries(self, entry_ids: Sequence[str]) -> bool:
        """Unindex those of `entry_ids` that are missing before their expiry, and return whether there was one."""
        replies = zip(entry_ids, self.run_on_entries(entry_ids, "exists"), strict=True)
        if not (missing_ids := [entry_id for entry_id, exists in replies if not exists]):
            return False
        evicted_count = self.get_state().counters["searches_evicted"]
        for chunk in batched(missing_ids, _WRITE_BATCH_SIZE, strict=False):
            self._run_operation("remove", chunk, "any", "evicted")
        return self.get_state().counters["searches_evicted"] > evicted_count

    def _remove_entries(self, entry_ids: Sequence[str], pool: str, cause: str) -> None:
        for chunk in batched(entry_ids, _WRITE_BATCH_SIZE, strict=False):
            self._run_operation("remove", chunk, pool, cause)

    def _run_write(self, operation: str, entry_ids: Sequence[str], *arguments: object) -> None:
        """Run `operation`, and trim the journal before it and after it as the script asks."""
        has_run = False
        while not has_run:
            has_run, pool, excess_ids = self._run_operation(operation, entry_ids, *arguments)
            self._trim_pool(pool, excess_ids)

    def _trim_pool(self, pool: str, excess_ids: Sequence[str]) -> None:
        while excess_ids:
            _, pool, excess_ids = self._run_operation("remove", excess_ids, pool, "trimmed")

    def _run_operation(
        self, operation: str, entry_ids: Sequence[str], *arguments: object
    ) -> tuple[bool, str, list[str]]:
        """Return whether `operation` ran, a pool that exceeds its capacity, and the entries to remove from it."""
        keys = [*map(self.build_key, _FIXED_KEYS), *(self.build_key(f"search:{entry_id}") for entry_id in entry_ids)]
        limits = self._get_capacity(), round(self._settings.journal_window * 1000)
        version, has_run, *removals = self.store.run_script(
            _SCRIPT, keys, operation, FORMAT_VERSION, *limits, *arguments
        )
        check_format_version(version, FORMAT_VERSION, "The journal")
        pool, *excess_ids = map(bytes.decode, removals or [b""])
        return bool(has_run), pool, excess_ids

    def _get_capacity(self) -> int:
        """Return JUGGLER_JOURNAL_BYTES, or less if Redis would evict keys before the journal reached it."""
        if time.monotonic() < self._capacity_expires_at:
            return self._capacity
        memory = self.store.get_memory_info(self.build_key("state"))
        self._capacity, self._capacity_expires_at = self._settings.journal_bytes, time.monotonic() + 1
        self._may_evict = memory is None or (memory.max_bytes > 0 and memory.policy != "noeviction")
        if memory and self._may_evict:
            with self.store.open_client() as client:
                own_bytes = sum(int(size or 0) for size in client.hmget(self.build_key("state"), *_POOLS, "totals"))
            available_bytes = _MEMORY_FRACTION * memory.max_bytes - max(memory.used_bytes - own_bytes, 0)
            self._capacity = min(self._capacity, int(max(available_bytes, _MIN_MEMORY_FRACTION * memory.max_bytes)))
        return self._capacity
