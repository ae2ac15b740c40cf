"""One member of a consumer group: it fetches, and commits only the offsets of finished fetches."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, ConsumerRecord, TopicPartition

from stream_app.config.settings import Settings
from stream_app.kafka import admin, aiokafka_compat, clients
from stream_app.kafka.start_offsets import initialize_start_offsets
from stream_app.runtime.problem import Problem
from stream_app.runtime.tasks import run_until_first_completed

logger = logging.getLogger(__name__)

STALL_SECONDS = 30  # lag without progress for this long is a stall
OPERATION_TIMEOUT_SECONDS = 3  # for fetches in flight, a commit or a probe
_MAX_FETCH_RECORDS = 512
_MAX_SUSPECT_PROBES = 3
_THROTTLE_REPORT_SECONDS = 30  # how long after a throttle it is still a problem
_SCHEMA_POLL_MS = 50
_CONSUMER_OPTIONS = {
    "rebalance_timeout_ms": 15_000,
    "max_poll_interval_ms": 2**31 - 1,  # a handler may wait for as long as an outage lasts
    "max_poll_records": _MAX_FETCH_RECORDS,
    "max_partition_fetch_bytes": 2**21,
    "fetch_max_bytes": 2**23,
    "fetch_max_wait_ms": 50,
    "metadata_max_age_ms": 30_000,
}

type Offsets = dict[TopicPartition, int]
#: Returns how many leading values can be handled now, or None for all. See `Codec.count_ready`.
type ReadyCounter = Callable[[Iterable[bytes | None]], int | None]


@dataclass(slots=True)
class _Generation:
    """The state between two rebalances. Offsets of one generation are invalid in the next."""

    finished: Offsets = field(default_factory=dict)
    committed: Offsets = field(default_factory=dict)
    in_flight_count: int = 0
    #: For each paused partition: the value that is not ready, and when it was paused, by `time.monotonic`.
    paused: dict[TopicPartition, tuple[bytes | None, float]] = field(default_factory=dict)
    #: For each partition and offset at which an open transaction starts: when it was first seen, by `time.monotonic`.
    open_transactions: dict[tuple[TopicPartition, int], float] = field(default_factory=dict)


@dataclass(slots=True)
class Fetch:
    """Records by partition, each list in offset order. An idle consumer makes an empty one every second."""

    records: dict[TopicPartition, list[ConsumerRecord]]
    #: Once a second: the partitions now read to their end, and when that end was seen, in epoch seconds.
    watermarks: dict[TopicPartition, float]
    _next_offsets: Offsets
    _generation: _Generation


type FetchCallback = Callable[[Fetch], Awaitable[None]]


class _TopicRecreatedError(Exception):
    """The broker has dropped offsets that this member committed, as it does when it deletes their topic."""


class GroupConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Reads `topics` in the group of `role`, through outages, quotas and rebalances.

    A partition is paused at the first record that `count_ready` does not count, until it does.
    """

    def __init__(
        self, settings: Settings, role: str, topics: Sequence[str], count_ready: ReadyCounter | None = None
    ) -> None:
        self.topics = list(dict.fromkeys(topics))
        #: Records in this member's partitions that are not finished, as of the last second.
        self.lag = 0
        #: The last time, by `time.monotonic`, that a fetch was finished or that there was a reason for none to be.
        self.last_progress_time = time.monotonic()
        #: `kafka_rejoins`: how often the client was replaced after an error.
        self.counters: Counter[str] = Counter()
        self._settings, self._count_ready = settings, count_ready
        self._group_id = settings.get_group_id(role)
        self._client: AIOKafkaConsumer | None = None
        self._generation = _Generation()
        self._joined, self._fetch_finished = asyncio.Event(), asyncio.Event()
        self._connected = self._offsets_initialized = False
        self._last_record_time = -float("inf")
        self._commit_lock = asyncio.Lock()

    @property
    def ready(self) -> bool:
        """Whether this member is in its group and the brokers respond."""
        return self._joined.is_set() and self._offsets_initialized and self._connected

    @property
    def stalled(self) -> bool:
        """Whether records wait and none gets finished, although the brokers respond."""
        return time.monotonic() - self.last_progress_time > STALL_SECONDS

    @property
    def problems(self) -> list[Problem]:
        """What delays this member, and a restart would not fix."""
        problems, now = [], time.monotonic()
        if self._was_throttled_within(_THROTTLE_REPORT_SECONDS):
            message = f"A Kafka quota throttles the client id {self._settings.kafka_client_id!r}."
            problems.append(Problem("kafka_throttled", message, "Raise the quota, if the lag grows."))
        if count := sum(now - since > OPERATION_TIMEOUT_SECONDS for _, since in self._generation.paused.values()):
            message = f"{count} partitions of {self._group_id} wait for a schema from the schema registry."
            action = "Check the registry. The worker's log has the cause."
            problems.append(Problem("schema_unavailable", message, action, "critical"))
        for (partition, offset), since in self._generation.open_transactions.items():
            if now - since > STALL_SECONDS:
                message = f"An open transaction hides {partition.topic}[{partition.partition}] from offset {offset} on."
                action = "End its producer's transaction, or abort it with Kafka's `kafka-transactions.sh`."
                return [*problems, Problem("transaction_open", message, action, "critical")]
        return problems

    def list_partitions(self) -> list[TopicPartition]:
        """Return all known partitions of the topics, whichever member reads them."""
        if self._client is None:
            return []
        get_numbers = self._client.partitions_for_topic
        return [TopicPartition(topic, number) for topic in self.topics for number in get_numbers(topic) or ()]

    def owns(self, fetch: Fetch) -> bool:
        """False after a rebalance: some member will then read the records of `fetch` again."""
        return fetch._generation is self._generation

    def finish_fetch(self, fetch: Fetch) -> None:
        """Allow the offsets of `fetch` to be committed. Call it once for each fetch, in their order."""
        fetch._generation.finished.update(fetch._next_offsets)
        fetch._generation.in_flight_count -= 1
        self._fetch_finished.set()
        if fetch.records:
            self.last_progress_time = time.monotonic()

    async def run(self, on_fetch: FetchCallback) -> None:
        """Pass fetches to `on_fetch` until cancelled; then wait briefly for those in flight, commit and leave."""
        session_timeout_ms = round(self._settings.kafka_session_timeout * 1000)
        options = _CONSUMER_OPTIONS | {
            "group_id": self._group_id,
            "group_instance_id": self._settings.kafka_instance_id,
            "session_timeout_ms": session_timeout_ms,
            "heartbeat_interval_ms": min(1000, session_timeout_ms // 3),
        }
        while True:
            try:
                async with clients.open_consumer(self._settings, **options) as client:
                    await self._consume(client, on_fetch)
            except clients.KafkaUnreachableError:
                self.last_progress_time = time.monotonic()
            except _TopicRecreatedError:
                logger.warning("A topic of %s was recreated: reading it from its start.", self._group_id)
            except (clients.KafkaError, *clients.CLIENT_ERRORS) as error:
                self.counters["kafka_rejoins"] += 1
                logger.error("%s cannot read, and will rejoin: %r", self._group_id, error)
            await asyncio.sleep(1)

    async def on_partitions_revoked(self, revoked: object) -> None:
        generation = self._generation
        deadline = time.monotonic() + OPERATION_TIMEOUT_SECONDS
        while generation.in_flight_count and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        with suppress(_TopicRecreatedError):
            await self._commit_offsets(generation)
        self._generation = _Generation()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._joined.set()
        self._connected = True
        logger.info("%s: this worker reads %d partitions.", self._group_id, len(assigned))

    async def _consume(self, client: AIOKafkaConsumer, on_fetch: FetchCallback) -> None:
        self._client = client
        client.subscribe(self.topics, listener=self)
        try:
            await run_until_first_completed(self._run_fetch_loop(client, on_fetch), self._run_probe_loop(client))
        finally:
            self._joined.clear()
            await self.on_partitions_revoked(())
            self._client = None

    async def _run_fetch_loop(self, client: AIOKafkaConsumer, on_fetch: FetchCallback) -> None:
        if not self._offsets_initialized:
            await self._wait_until_joined(client)
            await initialize_start_offsets(self._settings, client, self._group_id, self.list_partitions())
            self._offsets_initialized = True
        next_tick = 0.0
        while True:
            records = await client.getmany(timeout_ms=_SCHEMA_POLL_MS if self._generation.paused else 1000)
            if aiokafka_compat.is_rebalancing(client):
                continue  # the next generation starts again from the committed offsets
            generation, now = self._generation, time.monotonic()
            for partition, batch in records.items():
                self._last_record_time = now
                generation.finished.setdefault(partition, batch[0].offset)
            if self._count_ready:
                self._pause_unready_partitions(client, records, self._count_ready)
            next_offsets = {partition: batch[-1].offset + 1 for partition, batch in records.items()}
            fetch = Fetch(records, {}, next_offsets, generation)
            if now >= next_tick:
                next_tick = now + 1
                _add_positions(client, fetch)
            elif not records:
                continue
            generation.in_flight_count += 1
            await on_fetch(fetch)
            # Only a backlog is read ahead. Otherwise a queue of small fetches would add to each search's latency.
            read_ahead_count = int(sum(map(len, records.values())) == _MAX_FETCH_RECORDS)
            while self._generation.in_flight_count > read_ahead_count:
                self._fetch_finished.clear()
                await self._fetch_finished.wait()

    async def _wait_until_joined(self, client: AIOKafkaConsumer) -> None:
        """Polls a partition that no member has, since only `getmany` raises the error of a failed join."""
        polling = asyncio.ensure_future(client.getmany(TopicPartition(self.topics[0], -1), timeout_ms=2**31))
        await run_until_first_completed(self._joined.wait(), polling)

    def _pause_unready_partitions(
        self, client: AIOKafkaConsumer, records: dict[TopicPartition, list[ConsumerRecord]], count_ready: ReadyCounter
    ) -> None:
        """Remove from `records` what is not ready and pause its partition; resume those that have become ready."""
        paused = self._generation.paused
        for partition, (value, _) in list(paused.items()):
            if count_ready([value]) is None:
                del paused[partition]
                client.resume(partition)
        for partition, batch in list(records.items()):
            if (ready_count := count_ready(record.value for record in batch)) is not None:
                paused[partition] = batch[ready_count].value, time.monotonic()
                client.seek(partition, batch[ready_count].offset)
                client.pause(partition)
                del batch[ready_count:]
                if not batch:
                    del records[partition]

    async def _run_probe_loop(self, client: AIOKafkaConsumer) -> None:
        suspect_count = 0
        while True:
            await asyncio.sleep(1)
            await self._probe_brokers(client)
            suspect_count = suspect_count + 1 if not self._connected and await self._can_new_client_connect() else 0
            if suspect_count == _MAX_SUSPECT_PROBES:
                raise clients.KafkaError("Kafka responds to a new client, but not to the one in use")
            if self._connected and not aiokafka_compat.is_rebalancing(client):
                await self._commit_offsets(self._generation)

    async def _probe_brokers(self, client: AIOKafkaConsumer) -> None:
        """Ask the brokers for the end offsets, so that a fetcher that has stopped cannot hide the lag."""
        started, throttled = time.monotonic(), self._was_throttled_within(0)
        end_offsets = {} if throttled else await _fetch_end_offsets(client, self.list_partitions())
        throttled = self._was_throttled_within(time.monotonic() - started + 1)
        if not end_offsets and (throttled or self._last_record_time > started):  # the probe queues behind fetches
            positions = aiokafka_compat.get_positions(client)
            end_offsets = {partition: state.end_offset or 0 for partition, state in positions.items()}
        connected = throttled or bool(end_offsets)
        if self._joined.is_set() and self._connected != connected:
            state = "Kafka responds again" if connected else "Kafka is unreachable or lacks the topic; waiting"
            logger.warning("%s: %s.", self._group_id, state)
        self._connected = connected
        if connected:
            generation = self._generation
            generation.open_transactions = {
                key: generation.open_transactions.get(key, started) for key in _list_open_transactions(client)
            }
            lags = {tp: max(0, end_offsets.get(tp, 0) - offset) for tp, offset in generation.finished.items()}
            self.lag = sum(lags.values())
            has_work = any(lag for partition, lag in lags.items() if partition not in generation.paused)
            unsettled = aiokafka_compat.is_rebalancing(client) or client.assignment() - lags.keys()
            if (has_work or unsettled) and not throttled:
                return
        self.last_progress_time = time.monotonic()

    def _was_throttled_within(self, seconds: float) -> bool:
        return time.monotonic() - seconds < aiokafka_compat.get_throttle_deadline(self._settings.kafka_client_id)

    async def _can_new_client_connect(self) -> bool:
        """Distinguishes an outage, which ends, from a stuck client, which would look like one indefinitely."""
        with suppress(clients.KafkaError, *clients.CLIENT_ERRORS):
            async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS), clients.open_consumer(self._settings) as client:
                return bool(await _fetch_end_offsets(client, await admin.list_partitions(client, self.topics)))
        return False

    async def _commit_offsets(self, generation: _Generation) -> None:
        """A failed commit costs only duplicates, so it is left to the next one."""
        try:
            async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS), self._commit_lock:
                client, offsets = self._client, dict(generation.finished.items() - generation.committed.items())
                if client is None or not offsets:
                    return
                stored = await aiokafka_compat.fetch_committed_offsets(client, offsets)
                if offsets.keys() & generation.committed.keys() - stored.keys():
                    raise _TopicRecreatedError
                if generation is self._generation:
                    await client.commit(offsets)
                    generation.committed.update(offsets)
        except clients.CLIENT_ERRORS as error:
            logger.info("%s could not commit (%s).", self._group_id, type(error).__name__)


async def _fetch_end_offsets(client: AIOKafkaConsumer, partitions: list[TopicPartition]) -> Offsets:
    """Return the end offsets of `partitions`, or an empty dict if the brokers do not respond in time."""
    with suppress(*clients.CLIENT_ERRORS):
        async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS):
            return dict(await client.end_offsets(partitions))
    return {}


def _list_open_transactions(client: AIOKafkaConsumer) -> list[tuple[TopicPartition, int]]:
    """Return each partition whose last stable offset is below its high watermark, with that offset.

    The records from there on count for no lag, since Kafka hides them from a consumer that reads committed ones.
    """
    offsets = ((tp, client.last_stable_offset(tp), client.highwater(tp)) for tp in client.assignment())
    return [(tp, stable) for tp, stable, high in offsets if stable is not None and 0 <= stable < high]


def _add_positions(client: AIOKafkaConsumer, fetch: Fetch) -> None:
    """Positions also advance over offsets that yield no record: transaction markers and compacted gaps."""
    for partition, (position, end_offset, fetched_at) in aiokafka_compat.get_positions(client).items():
        fetch._next_offsets[partition] = position
        if end_offset is not None and position >= end_offset:
            fetch.watermarks[partition] = fetched_at
