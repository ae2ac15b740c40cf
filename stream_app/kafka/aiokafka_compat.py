"""Every use of aiokafka's private parts: patches for its defects, and accessors that it lacks.

aiokafka is pinned to the release that this was written for. `apply_patches` changes all clients of the process.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.conn import AIOKafkaConnection, CloseReason, OAuthAuthenticator
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.sender import SendProduceReqHandler
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.record import default_records, legacy_records
from aiokafka.record._crecords import default_records as compiled_default_records
from aiokafka.record._crecords import legacy_records as compiled_legacy_records
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.structs import OffsetAndMetadata

from stream_app.kafka import record_batches

#: One `getmany` stops after this many bytes of keys, values and headers, as they are after decompression.
MAX_FETCH_BYTES = 8 * 2**20
_MAX_DISCONNECTS_PER_BATCH = 3
_HEADER_OVERHEAD_BYTES = 100  # the memory of one header's tuple and name

_original_connection_send = AIOKafkaConnection.send
_original_client_send = AIOKafkaClient.send
_original_metadata_update = AIOKafkaClient._metadata_update
_original_coordinator_send = GroupCoordinator._send_req
_original_fetched_records = fetcher.Fetcher.fetched_records
_original_can_retry = SendProduceReqHandler._can_retry
_original_oauth_step = OAuthAuthenticator.step

_remaining_fetch_bytes: ContextVar[int] = ContextVar("remaining_fetch_bytes")
_throttle_deadlines: dict[str, float] = {}  # by client id, which is what quotas apply to


class InvalidRecordError(errors.BrokerResponseError):  # type: ignore[misc]
    """Such as a record with no key, for a compacted topic. aiokafka does not know this code, and would retry."""

    errno = 87
    message = "INVALID_RECORD"


@dataclass
class UnreadableRecord(ConsumerRecord):  # type: ignore[misc]
    """Stands for all records of a batch that cannot be read. Its value is empty, and `reason` gives the offsets."""

    reason: str = ""


class PartitionPosition(NamedTuple):
    position: int  # the next offset that `getmany` returns
    end_offset: int | None  # the last stable offset in the latest fetch response
    fetched_at: float  # when that response came, in epoch seconds


@cache
def apply_patches() -> None:
    """Patch aiokafka, once. Each replacement's docstring gives its reason."""
    # aiokafka logs each failed attempt, which the errors raised here report once. A worker lowers the level again.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    errors.kafka_errors[InvalidRecordError.errno] = InvalidRecordError
    AIOKafkaConnection.send = _send_unless_disconnected
    AIOKafkaClient.send = _send_after_throttle
    AIOKafkaClient._metadata_update = _update_metadata_or_bootstrap
    GroupCoordinator._send_req = _send_and_check_offset_fetch
    SendProduceReqHandler._can_retry = _can_retry_batch
    OAuthAuthenticator.step = _step_and_check_challenge
    fetcher.MemoryRecords, fetcher.PartitionRecords = _RawRecords, _PartitionRecords
    fetcher.Fetcher.fetched_records, fetcher.FetchResult.getall = _get_records_within_limit, _drain_within_limit
    # aiokafka decompresses a batch whatever its size, and a few kilobytes can hold gigabytes.
    for module in (default_records, legacy_records, compiled_default_records, compiled_legacy_records):
        for name in ("gzip", "snappy", "lz4", "zstd"):
            setattr(module, f"{name}_decode", getattr(record_batches, f"decompress_{name}"))


def _send_unless_disconnected(connection: AIOKafkaConnection, *args: Any, **options: Any) -> Any:
    """uvloop raises RuntimeError on a write to a closed socket, which would end one of the client's own tasks."""
    if connection._writer is not None and connection._writer.is_closing():
        connection.close(reason=CloseReason.CONNECTION_BROKEN)
    return _original_connection_send(connection, *args, **options)


async def _send_after_throttle(client: AIOKafkaClient, node_id: int, request: Any, **options: Any) -> Any:
    """A broker that enforces a quota reads nothing from the connection for `throttle_time_ms`.

    aiokafka ignores that field, so its next request looks like an outage, and may time out.
    """
    deadlines, connection_id = vars(client).setdefault("_throttle_deadlines", {}), (node_id, options.get("group"))
    if deadlines and (delay := deadlines.get(connection_id, 0) - time.monotonic()) > 0:
        await asyncio.sleep(delay)
    response = await _original_client_send(client, node_id, request, **options)
    if throttle_time_ms := getattr(response, "throttle_time_ms", 0):
        deadlines[connection_id] = deadline = time.monotonic() + throttle_time_ms / 1000
        _throttle_deadlines[client._client_id] = max(deadline, get_throttle_deadline(client._client_id))
    return response


async def _update_metadata_or_bootstrap(client: AIOKafkaClient, *args: Any) -> bool:
    """Fall back to the bootstrap servers when no known broker responds.

    aiokafka asks only the brokers of its last metadata. After a cluster's restart that may be just one, whose
    failure would then block the client indefinitely.
    """
    if await _original_metadata_update(client, *args):
        return True
    with suppress(errors.KafkaConnectionError):
        await client.bootstrap()
        return bool(await _original_metadata_update(client, *args))
    return False


async def _send_and_check_offset_fetch(coordinator: GroupCoordinator, request: Any) -> Any:
    """A coordinator that is loading or has moved responds with a top-level error code and no offsets.

    aiokafka reads only the offsets, so it treats the group as new and reads its topics from their start.
    """
    response = await _original_coordinator_send(coordinator, request)
    if isinstance(request, OffsetFetchRequest) and (error_code := getattr(response, "error_code", 0)):
        error_type = errors.for_code(error_code)
        if error_type in (errors.NotCoordinatorError, errors.CoordinatorNotAvailableError):
            coordinator.coordinator_dead()
        raise error_type(coordinator.group_id)
    return response


def _can_retry_batch(handler: SendProduceReqHandler, error: Exception, batch: Any) -> bool:
    """A broker closes the connection on a request over its size limit, and aiokafka would resend it indefinitely.

    The batch fails with KafkaConnectionError instead. A broker that is down gives NodeNotReadyError, which is retried.
    """
    if isinstance(error, errors.KafkaConnectionError):
        batch.disconnect_count = getattr(batch, "disconnect_count", 0) + 1
        if batch.disconnect_count >= _MAX_DISCONNECTS_PER_BATCH:
            return False
    return bool(_original_can_retry(handler, error, batch))


async def _step_and_check_challenge(authenticator: OAuthAuthenticator, payload: bytes | None) -> Any:
    """A broker rejects a token with a JSON challenge (RFC 7628), which aiokafka treats as success."""
    if payload and b'"status"' in payload:
        raise errors.SaslAuthenticationFailed(payload.decode(errors="replace"))
    return await _original_oauth_step(authenticator, payload)


class _RawRecords:
    """MemoryRecords that keeps its bytes, for `_PartitionRecords`."""

    def __init__(self, data: bytes) -> None:
        records = MemoryRecords(data)
        self.data, self.size_in_bytes = data, records.size_in_bytes
        self.has_next, self.next_batch = records.has_next, records.next_batch


class _PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    """aiokafka raises on a batch that it cannot parse, such as one with a header name that is not UTF-8.

    It does so on every fetch of that offset. Here the batch is parsed leniently, or becomes an UnreadableRecord.
    """

    next_fetch_offset: int

    def _unpack_records(self) -> Iterator[ConsumerRecord]:
        # The CPU's CRC instruction is six times as fast as aiokafka's code, which is left to report a mismatch.
        raw_batches = list(record_batches.split_batches(self._records.data))
        self._check_crcs, batches = not all(map(record_batches.has_valid_checksum, raw_batches)), iter(raw_batches)
        while True:
            try:
                yield from super()._unpack_records()  # after an error, it continues with the next batch
                return
            except Exception:
                batch = next((batch for batch in batches if batch.next_offset > self.next_fetch_offset), None)
                if batch is None or not MemoryRecords(bytes(batch.data)).next_batch().validate_crc():
                    raise  # corrupted in transit, so it has to be fetched again
            yield from self._unpack_leniently(batch)
            self.next_fetch_offset = batch.next_offset

    def _unpack_leniently(self, batch: record_batches.RawBatch) -> Iterator[ConsumerRecord]:
        cause = f"in format {batch.magic}, and malformed or too large"
        try:
            if batch.magic >= 2:
                for record in record_batches.parse_records(batch):
                    if record.offset >= self.next_fetch_offset:
                        self.next_fetch_offset = record.offset + 1
                        yield self._consumer_record(self._tp, record)
                return
        except record_batches.BatchTooLargeError as error:
            cause = str(error)
        except Exception as error:
            cause = f"malformed ({type(error).__name__})"
        first_offset, self.next_fetch_offset = max(self.next_fetch_offset, batch.base_offset), batch.next_offset
        fields = *self._tp, batch.next_offset - 1, batch.max_timestamp, 0, None, b"", None, -1, 0, ()
        unreadable = UnreadableRecord(*fields)
        unreadable.reason = f"The batch of offsets {first_offset} to {batch.next_offset - 1} is {cause}"
        yield unreadable

    def _consumer_record(self, partition: TopicPartition, record: Any) -> ConsumerRecord:
        """As aiokafka's, without the deserializers, which no client here has."""
        key, value = record.key, record.value
        return ConsumerRecord(
            partition.topic,
            partition.partition,
            record.offset,
            record.timestamp,
            record.timestamp_type,
            key,
            value,
            None,
            -1 if key is None else len(key),
            -1 if value is None else len(value),
            tuple(record.headers),
        )


async def _get_records_within_limit(instance: fetcher.Fetcher, *args: Any, **options: Any) -> Any:
    """aiokafka bounds a fetch by its compressed size and its record count, neither of which bounds its memory."""
    _remaining_fetch_bytes.set(MAX_FETCH_BYTES)
    return await _original_fetched_records(instance, *args, **options)


def _drain_within_limit(result: fetcher.FetchResult, max_records: int | None = None) -> list[ConsumerRecord]:
    """The other half of `_get_records_within_limit`: take one partition's records, and leave the rest buffered."""
    records: list[ConsumerRecord] = []
    remaining_bytes = _remaining_fetch_bytes.get()
    if remaining_bytes <= 0 or not result.check_assignment(result._topic_partition) or not result.has_more():
        return records
    for record in result._partition_records._records_iterator:
        records.append(record)
        remaining_bytes -= record.serialized_key_size + record.serialized_value_size
        for name, value in record.headers:
            remaining_bytes -= len(name) + len(value or b"") + _HEADER_OVERHEAD_BYTES
        if remaining_bytes <= 0 or len(records) == max_records:
            result._update_position()
            break
    else:
        result._update_position()
        result._partition_records = None
    _remaining_fetch_bytes.set(remaining_bytes)
    return records


def get_throttle_deadline(client_id: str) -> float:
    """Return until when, by `time.monotonic`, a quota throttles any client of this process with `client_id`."""
    return _throttle_deadlines.get(client_id, -float("inf"))


def get_network_client(client: Any) -> AIOKafkaClient:
    """Return the connection pool of a producer, a consumer or an admin client."""
    return client.client if isinstance(client, AIOKafkaProducer) else client._client


def is_rebalancing(consumer: AIOKafkaConsumer) -> bool:
    return bool(consumer._subscription.reassignment_in_progress)


def get_positions(consumer: AIOKafkaConsumer) -> dict[TopicPartition, PartitionPosition]:
    """Return the position in each assigned partition that has one. Unlike `consumer.position`, it never waits."""
    assignment = consumer._subscription.subscription.assignment
    return {
        partition: PartitionPosition(state.position, state.lso, (state.timestamp or 0) / 1000)
        for partition in (assignment.tps if assignment else ())
        if (state := assignment.state_value(partition)).has_valid_position
    }


async def fetch_committed_offsets(
    consumer: AIOKafkaConsumer, partitions: Iterable[TopicPartition]
) -> dict[TopicPartition, int]:
    """Return the offsets that the broker holds for the consumer's group, in one request and never from a cache."""
    entries = await consumer._coordinator.fetch_committed_offsets(list(partitions))
    return {partition: entry.offset for partition, entry in entries.items() if entry.offset >= 0}


async def commit_group_offsets(consumer: AIOKafkaConsumer, offsets: Mapping[TopicPartition, int]) -> None:
    """Commit `offsets`, also of partitions that are assigned to other members, which `consumer.commit` refuses."""
    entries = {partition: OffsetAndMetadata(offset, "") for partition, offset in offsets.items()}
    await consumer._coordinator.commit_offsets(consumer._subscription.subscription.assignment, entries)


def create_batch(producer: AIOKafkaProducer, max_bytes: int) -> BatchBuilder:
    """Return a batch that takes one record of any size, and further ones up to `max_bytes` before compression."""
    return BatchBuilder(max_bytes, producer._message_accumulator._compression_type)
