"""Delivery to Kafka that returns only when every record is acknowledged."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.metrics import ProducerMetricsCollector
from aiokafka.partitioner import murmur2

from stream_app.config.settings import Settings
from stream_app.kafka import admin, aiokafka_compat, clients
from stream_app.runtime.problem import Problem
from stream_app.runtime.retry import Backoff

logger = logging.getLogger(__name__)

#: The most that is sent in one round, and so in one request. It is lowered for a broker that has a smaller limit.
MAX_REQUEST_BYTES = 32_000_000
_MIN_REQUEST_BYTES = 16_000
_MAX_BATCH_BYTES = 512 * 1024
_REQUEST_GROWTH_SECONDS = 600  # a lowered limit doubles this often, in case the cause was not the size
_RECORD_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError, aiokafka_compat.InvalidRecordError)

type Headers = Sequence[tuple[str, bytes | None]]
#: Key, value, headers, and whatever `on_rejected` needs to know of the record's origin.
type ProducerRecord = tuple[bytes | None, bytes | None, Headers, Any]
#: A topic and any non-negative number, which is taken modulo the topic's partition count.
type Destination = tuple[str, int]
type RecordsByPartition = dict[Destination, list[ProducerRecord]]
type RejectionHandler = Callable[[str, ProducerRecord, str], RecordsByPartition]


class _RetryCounter(ProducerMetricsCollector):  # type: ignore[misc]
    """Counts the batches that aiokafka resends by itself."""

    retry_count = 0

    def on_batch_dispatched(self, *, attempt: int, **_: object) -> None:
        self.retry_count += attempt > 1


class BatchProducer:
    """Sends in batches, and retries indefinitely. Only one `deliver` may run at a time.

    Only a record that its topic can never accept is dropped. `on_rejected` then gets the topic, the record and the
    cause, and returns the records to send instead.
    """

    def __init__(self, settings: Settings, on_rejected: RejectionHandler) -> None:
        self._settings, self._on_rejected = settings, on_rejected
        self._exit_stack = AsyncExitStack()
        self._producer: AIOKafkaProducer | None = None
        self._retries = _RetryCounter()
        self._max_request_bytes, self._limit_changed_at = MAX_REQUEST_BYTES, 0.0
        self._checks_partition_counts = False

    @property
    def failures(self) -> int:
        """How often a batch or a round had to be sent again."""
        return self._retries.retry_count

    @property
    def problems(self) -> list[Problem]:
        """A mismatch of partition counts, if this producer was opened for the ranked topic."""
        if self._producer is None or not self._checks_partition_counts:
            return []
        topics, cluster = self._settings.topics, aiokafka_compat.get_network_client(self._producer).cluster
        counts = {topic: len(cluster.partitions_for_topic(topic) or ()) for topic in (topics.searches, topics.ranked)}
        mismatch = admin.find_partition_mismatch(self._settings, counts)
        return [mismatch] if mismatch else []

    async def open(self, topics: Sequence[str] = ()) -> AIOKafkaProducer:
        """Connect, and fetch the metadata of `topics`, so that the first delivery need not."""
        if self._producer is None:
            opening = clients.open_producer(self._settings, metrics_collector=self._retries, metadata_max_age_ms=30_000)
            self._producer = await self._exit_stack.enter_async_context(opening)
        producer = self._producer
        self._checks_partition_counts |= self._settings.topics.ranked in topics
        if self._checks_partition_counts:
            await aiokafka_compat.get_network_client(producer).add_topic(self._settings.topics.searches)
        for topic in topics:
            await producer.partitions_for(topic)
        for problem in self.problems if topics else ():
            logger.warning("%s %s", problem.message, problem.action)
        return producer

    async def aclose(self) -> None:
        self._producer = None
        await self._exit_stack.aclose()

    async def deliver(self, pending: RecordsByPartition) -> None:
        """Send and remove all of `pending`. A record may arrive twice, but never before one ahead of it in its list."""
        record_limits: dict[Destination, int] = {}
        backoff = Backoff(0.05)
        while pending:
            try:
                await self._send_round(pending, record_limits)
            except (clients.KafkaError, *clients.CLIENT_ERRORS) as error:
                self._retries.retry_count += 1
                if not backoff.attempt_count:
                    logger.error("Kafka did not acknowledge a delivery; retrying until it does: %r", error)
                await self.aclose()
                await backoff.sleep()

    async def _send_round(self, pending: RecordsByPartition, record_limits: dict[Destination, int]) -> None:
        """Send at most one batch to each partition, and remove from `pending` what was acknowledged or rejected.

        `record_limits` has the most records in a batch, for each partition that has rejected a larger one.
        """
        producer = self._producer or await self.open()
        await _resolve_partitions(producer, pending)
        request_bytes, batches = await self._send_batches(producer, pending, record_limits)
        failure, needs_new_producer = None, False
        for destination, record_count, acknowledgement in batches:
            cause = None
            try:
                if acknowledgement is None:
                    raise errors.MessageSizeTooLargeError
                await acknowledgement
            except _RECORD_ERRORS as error:
                cause = error.message
            except errors.KafkaConnectionError as error:  # the broker closes the connection on this request each time
                if request_bytes <= _MIN_REQUEST_BYTES:
                    failure = error
                    continue
                needs_new_producer = True
                if len(batches) > 1 or record_count > 1:
                    self._lower_request_limit(request_bytes // 2)
                    continue
                cause = errors.MessageSizeTooLargeError.message
            except clients.CLIENT_ERRORS as error:
                failure = error
                continue
            if cause:
                needs_new_producer = True  # a rejected batch leaves a gap in the producer's sequence numbers
                if record_count > 1:
                    record_limits[destination] = record_count // 2
                    continue
                record_limits.pop(destination, None)
                for other, records in self._on_rejected(destination[0], pending[destination][0], cause).items():
                    pending.setdefault(other, []).extend(records)
            del pending[destination][:record_count]
            if not pending[destination]:
                del pending[destination]
        if failure:
            raise failure
        if needs_new_producer:
            await self.aclose()

    async def _send_batches(
        self, producer: AIOKafkaProducer, pending: RecordsByPartition, record_limits: dict[Destination, int]
    ) -> tuple[int, list[tuple[Destination, int, Any]]]:
        """Return the bytes sent, and each batch's destination, record count and future (None if it is too large)."""
        limit = self._max_request_bytes
        if limit < MAX_REQUEST_BYTES and time.monotonic() > self._limit_changed_at + _REQUEST_GROWTH_SECONDS:
            self._max_request_bytes, self._limit_changed_at = min(2 * limit, MAX_REQUEST_BYTES), time.monotonic()
        batches: list[tuple[Destination, int, Any]] = []
        request_bytes = 0
        for destination, records in pending.items():
            if request_bytes >= limit:
                break
            batch = aiokafka_compat.create_batch(producer, min(_MAX_BATCH_BYTES, limit - request_bytes))
            append = batch.append
            for key, value, headers, _ in records[: record_limits.get(destination)]:
                if append(key=key, value=value, timestamp=None, headers=list(headers)) is None:
                    break
            record_count, size = batch.record_count(), batch.size()
            if size > MAX_REQUEST_BYTES:
                batches.append((destination, record_count, None))
            elif not request_bytes or request_bytes + size <= limit:  # a record over the limit is tried on its own
                request_bytes += size
                future = await producer.send_batch(batch, destination[0], partition=destination[1])
                batches.append((destination, record_count, future))
        return request_bytes, batches

    def _lower_request_limit(self, limit: int) -> None:
        if (limit := max(limit, _MIN_REQUEST_BYTES)) < self._max_request_bytes:
            logger.warning("Kafka closed the connection on a large request: sending at most %d bytes at once.", limit)
            self._max_request_bytes, self._limit_changed_at = limit, time.monotonic()


def hash_key(key: bytes) -> int:
    """Return the number for a Destination that puts `key` in the partition that Java's default partitioner would."""
    return int(murmur2(key)) & 0x7FFFFFFF


def add_keyed_records(pending: RecordsByPartition, topic: str, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Add the keys and values of `records` to `pending`, each for the partition of its key."""
    for key, value in records:
        pending.setdefault((topic, hash_key(key)), []).append((key, value, (), None))


async def _resolve_partitions(producer: AIOKafkaProducer, pending: RecordsByPartition) -> None:
    """Replace the number of each destination with a partition number."""
    counts = {topic: len(await producer.partitions_for(topic)) for topic in {topic for topic, _ in pending}}
    for topic, number in list(pending):
        if not counts[topic]:
            raise errors.UnknownTopicOrPartitionError(topic)
        if number >= counts[topic]:
            pending.setdefault((topic, number % counts[topic]), []).extend(pending.pop((topic, number)))
