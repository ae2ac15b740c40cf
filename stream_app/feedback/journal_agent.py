"""The journal agent: it stores served records, outcomes and retraining requests from Kafka in Redis."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from aiokafka import ConsumerRecord, TopicPartition

from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.kafka.consumer import Fetch
from stream_app.kafka.control_messages import decode_control_message
from stream_app.kafka.faust_app import BatchApp
from stream_app.messages.codecs import get_codec
from stream_app.messages.outcome_decoder import Impressions, Outcome, OutcomeDecoder
from stream_app.storage.attribution import OutcomeAttributor
from stream_app.storage.journal import Journal
from stream_app.storage.records import CorruptDataError
from stream_app.storage.redis_store import RedisStore, RedisUnavailableError
from stream_app.storage.retraining_state import RetrainingStore
from stream_app.storage.served_record import ServedRecord, decode_served_record

logger = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 60


class JournalAgent:
    """A fetch is acknowledged only once Redis has all of it. While Redis is unavailable or full, Kafka keeps the rest.

    So does a served record of a later release: it waits in Kafka for an upgraded worker.
    """

    def __init__(self, store: RedisStore, definition: Definition) -> None:
        self._topics, self._outcome_types = store.settings.topics, store.settings.outcome_sources
        self._journal, self._retraining_store = Journal(store), RetrainingStore(store)
        self._attributor = OutcomeAttributor(self._journal, definition.attribution_days)
        codec = get_codec(store.settings)
        self._decoder = OutcomeDecoder(definition, codec)
        self._journal_topics = [self._topics.served, *self._outcome_types]
        self._warned_at = self._redis_failed_at = -math.inf
        topics = [*self._journal_topics, self._topics.control]
        self._app = BatchApp(store.settings, "journal", topics, self._handle_fetch, count_ready=codec.count_ready)

    @property
    def last_progress_time(self) -> float:
        """As for a `GroupConsumer`. Waiting for a Redis that is unavailable or full is no stall."""
        return max(self._app.consumer.last_progress_time, self._redis_failed_at)

    async def run(self) -> None:
        """Consume until cancelled."""
        await self._app.run()

    async def _handle_fetch(self, fetch: Fetch) -> None:
        partitions = self._app.consumer.list_partitions() if fetch.watermarks or not fetch.records else []
        try:
            await asyncio.to_thread(self.store_records, fetch.records, fetch.watermarks, partitions)
            if partitions and (problems := self._app.consumer.problems):
                await asyncio.to_thread(self._journal.report_problems, problems)
        except RedisUnavailableError:
            self._redis_failed_at = time.monotonic()
            raise

    def store_records(
        self,
        records: Mapping[TopicPartition, Sequence[ConsumerRecord]],
        watermarks: Mapping[TopicPartition, float],
        partitions: Sequence[TopicPartition],
    ) -> None:
        """Store `records`, then the `watermarks` of those of all `partitions` that were read to their end. Blocks."""
        searches: list[ServedRecord] = []
        events: list[Outcome | Impressions] = []
        user_outcomes: list[tuple[Outcome, float]] = []
        invalid_count, is_retraining_requested, now = 0, False, time.time()
        for (topic, _), batch in records.items():
            if topic == self._topics.served:
                searches += self._decode_served_records(batch)
            elif topic == self._topics.control:
                is_retraining_requested |= "retrain" in list(self._decode_actions(batch))
            else:
                for index, event in self._decoder.read_records(
                    [record.value for record in batch], self._outcome_types[topic]
                ):
                    if isinstance(event, InvalidMessageError):
                        invalid_count += 1
                        self._log_skipped_record(batch[index], event)
                    elif isinstance(event, Outcome) and event.search_id is None:
                        timestamp = batch[index].timestamp / 1000
                        user_outcomes.append((event, timestamp if 0 < timestamp < now else now))
                    else:
                        events.append(event)
        self._journal.add_searches(searches)
        self._journal.add_outcomes(events, now)
        self._attributor.add_outcomes(user_outcomes, now)
        self._journal.count_outcomes("invalid", invalid_count)
        if is_retraining_requested:
            self._retraining_store.request_retraining()
        if {topic for topic, _ in partitions} >= set(self._journal_topics):
            own_partitions = [partition for partition in partitions if partition.topic in self._journal_topics]
            self._journal.advance_watermark(
                now,
                {
                    f"{partition.topic}/{partition.partition}": watermarks.get(partition, 0)
                    for partition in own_partitions
                },
            )

    def _decode_served_records(self, records: Sequence[ConsumerRecord]) -> Iterator[ServedRecord]:
        for record in records:
            try:
                yield decode_served_record(record.value)
            except CorruptDataError as error:
                self._log_skipped_record(record, error)

    def _decode_actions(self, records: Sequence[ConsumerRecord]) -> Iterator[str]:
        for record in records:
            try:
                yield decode_control_message(record.value).action
            except InvalidMessageError as error:
                self._log_skipped_record(record, error)

    def _log_skipped_record(self, record: ConsumerRecord, error: Exception) -> None:
        if time.monotonic() - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = time.monotonic()
            location = record.topic, record.partition, record.offset
            logger.warning("Skipped a message of %s, partition %d, offset %d: %s", *location, error)
