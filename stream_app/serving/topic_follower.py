"""Reading every partition of some topics without a consumer group, to keep in-memory state in each worker."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from stream_app.config.settings import Settings
from stream_app.kafka import admin, clients
from stream_app.messages.codecs import Codec
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.runtime.retry import Backoff

logger = logging.getLogger(__name__)

MAX_POLL_RECORDS = 1000  # bounds how long applying one poll blocks the event loop
_CONNECTION_TIMEOUT_SECONDS = 4
_CONSUMER_OPTIONS = {"fetch_max_wait_ms": 100, "fetch_max_bytes": 2**22, "metadata_max_age_ms": 10_000}


class TopicFollower:
    """Calls `apply_records` with consecutive records of one partition, for all partitions of `topics`.

    Applying a record twice must be harmless.
    A partition is read from `next_offsets`, else from `start_time` (epoch seconds), else from its first record.
    With a `codec`, a record whose schema is not available yet is read again later.
    """

    def __init__(
        self,
        settings: Settings,
        topics: Sequence[str],
        apply_records: Callable[[list[ConsumerRecord]], None],
        *,
        codec: Codec | None = None,
        start_time: float | None = None,
    ) -> None:
        #: For each partition, the offset after the last record that was applied.
        self.next_offsets: dict[TopicPartition, int] = {}
        #: Set once every record that existed when `run` connected has been applied.
        self.caught_up = asyncio.Event()
        self._settings, self._topics, self._apply_records = settings, topics, apply_records
        self._codec, self._start_time = codec, start_time
        self._last_response_time = 0.0
        self._polled = asyncio.Event()
        self._clients = AsyncExitStack()
        self._offset_client: AIOKafkaConsumer | None = None

    @property
    def connected(self) -> bool:
        """Whether a broker has answered a fetch in the last few seconds."""
        return time.time() - self._last_response_time < _CONNECTION_TIMEOUT_SECONDS

    async def read_to_end(self) -> None:
        """Apply the records that exist now, and return. An absent topic has none. Not for use while `run` runs."""
        async with clients.open_consumer(self._settings, **_CONSUMER_OPTIONS) as client:
            await self._poll_until(client, await self._assign_partitions(client))

    async def run(self) -> None:
        """Apply records until cancelled, through outages and new partitions."""
        backoff = Backoff(0.5, 5)
        while True:
            try:
                async with self._clients:
                    self._offset_client = None
                    await self._follow(backoff)
            except (clients.KafkaError, *clients.CLIENT_ERRORS) as error:
                logger.error("Cannot read %s, and will retry: %s", ", ".join(self._topics), error)
                await backoff.sleep()

    async def synchronize(self, timeout: float) -> None:
        """Wait up to `timeout` seconds until `run` has applied every record that Kafka acknowledged before the call."""
        with suppress(clients.KafkaError, *clients.CLIENT_ERRORS):
            async with asyncio.timeout(timeout):
                if self._offset_client is None:  # a request on the follower's connection would queue behind its fetch
                    self._offset_client = await self._clients.enter_async_context(clients.open_consumer(self._settings))
                end_offsets = await self._offset_client.end_offsets(list(self.next_offsets))
                while not self._has_reached(end_offsets):
                    self._polled.clear()
                    await self._polled.wait()

    async def _follow(self, backoff: Backoff) -> None:
        """Return when the topics have gained a partition."""
        async with clients.open_consumer(self._settings, **_CONSUMER_OPTIONS) as client:
            end_offsets = await self._assign_partitions(client)
            if absent_topics := set(self._topics) - {partition.topic for partition in end_offsets}:
                raise clients.KafkaError(f"the topic {min(absent_topics)} does not exist, or access to it is denied")
            await self._poll_until(client, end_offsets)
            self._mark_caught_up()
            backoff.reset()
            while sum(len(client.partitions_for_topic(topic) or ()) for topic in self._topics) <= len(end_offsets):
                await self._poll(client)

    async def _assign_partitions(self, client: AIOKafkaConsumer) -> dict[TopicPartition, int]:
        """Assign all partitions to `client`, seek to their next offsets, and return their end offsets."""
        partitions = await admin.list_partitions(client, self._topics)
        if not partitions:
            return {}
        client.assign(partitions)
        end_offsets: dict[TopicPartition, int] = await client.end_offsets(partitions)
        start_offsets = await client.beginning_offsets(partitions)
        if self._start_time is not None:
            matches = await client.offsets_for_times(dict.fromkeys(partitions, int(self._start_time * 1000)))
            start_offsets = {key: match.offset if match else end_offsets[key] for key, match in matches.items()}
        stored_offsets, self.next_offsets = self.next_offsets, {}
        for partition in partitions:
            offset = max(stored_offsets.get(partition, 0), start_offsets[partition])
            is_recreated = offset > end_offsets[partition]
            self.next_offsets[partition] = start_offsets[partition] if is_recreated else offset
            client.seek(partition, self.next_offsets[partition])
        return end_offsets

    def _mark_caught_up(self) -> None:
        self.caught_up.set()

    def _has_reached(self, offsets: dict[TopicPartition, int]) -> bool:
        return all(self.next_offsets.get(partition, offset) >= offset for partition, offset in offsets.items())

    async def _poll_until(self, client: AIOKafkaConsumer, end_offsets: dict[TopicPartition, int]) -> None:
        while not self._has_reached(end_offsets):
            await self._poll(client)

    def _apply_or_skip(self, records: list[ConsumerRecord]) -> None:
        """Bisect `records` on an unexpected error, so that one record is skipped and the worker keeps running."""
        try:
            self._apply_records(records)
        except Exception as error:
            if half := len(records) // 2:
                self._apply_or_skip(records[:half])
                self._apply_or_skip(records[half:])
            else:
                location = records[0].topic, records[0].partition, records[0].offset
                logger.error("Skipped %s[%d]@%d: %s", *location, format_redacted_error(error))

    async def _poll(self, client: AIOKafkaConsumer) -> None:
        delay = 0.0
        for partition, records in (await client.getmany(timeout_ms=250, max_records=MAX_POLL_RECORDS)).items():
            ready_count = self._codec.count_ready(record.value for record in records) if self._codec else None
            if ready_count is not None and ready_count < len(records):
                client.seek(partition, records[ready_count].offset)
                records, delay = records[:ready_count], 0.05
            if records:
                self._apply_or_skip(records)
                self.next_offsets[partition] = records[-1].offset + 1
        for partition in self.next_offsets:  # a position also passes transaction markers and compacted gaps
            self.next_offsets[partition] = await client.position(partition)
            self._last_response_time = max(self._last_response_time, (client.last_poll_timestamp(partition) or 0) / 1e3)
        self._polled.set()
        await asyncio.sleep(delay)  # `getmany` does not yield to the event loop while it has buffered records
