"""Where a consumer group starts in a topic for which it has no usable offsets."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import CommitFailedError

from stream_app.config.settings import Settings
from stream_app.kafka import aiokafka_compat, clients

logger = logging.getLogger(__name__)

_REBALANCE_POLL_SECONDS = 0.1
_WARNING_TIMEOUT_SECONDS = 5


async def initialize_start_offsets(
    settings: Settings, consumer: AIOKafkaConsumer, group_id: str, partitions: list[TopicPartition]
) -> None:
    """Apply `settings.start` to each topic without committed offsets, and warn of records read again or missed.

    `consumer` has joined `group_id` and returned no record yet. `partitions` are all those of its topics.
    """
    if not partitions:
        return
    with suppress(*clients.CLIENT_ERRORS):  # one offline partition must not keep the others from being read
        async with asyncio.timeout(_WARNING_TIMEOUT_SECONDS):
            await _warn_of_missing_offsets(settings, consumer, group_id, partitions)
    if settings.start == "latest":
        await _skip_backlog(consumer, partitions)


async def _warn_of_missing_offsets(
    settings: Settings, consumer: AIOKafkaConsumer, group_id: str, partitions: list[TopicPartition]
) -> None:
    start_offsets = await consumer.beginning_offsets(partitions)
    end_offsets = await consumer.end_offsets(partitions)
    committed = await aiokafka_compat.fetch_committed_offsets(consumer, partitions)
    known_topics = {partition.topic for partition in committed}
    own_topics = settings.topics.served, settings.topics.control  # workers write them before any group reads them
    backlog_sizes, deleted_counts = Counter[str](), Counter[str]()
    for partition in partitions:
        if partition.topic not in known_topics and partition.topic not in own_topics:
            backlog_sizes[partition.topic] += end_offsets[partition] - start_offsets[partition]
        elif partition in committed:
            deleted_counts[partition.topic] += max(0, start_offsets[partition] - committed[partition])
    for topic, count in (+deleted_counts).items():
        logger.warning("Retention deleted %d records of %s before %s read them.", count, topic, group_id)
    action = "skipping its %d records" if settings.start == "latest" else "reading its %d records from the start"
    for topic, count in (+backlog_sizes).items():
        message = f"%s has no offsets for %s, because it is new or they have expired: {action} (JUGGLER_START=%s)."
        logger.warning(message, group_id, topic, count, settings.start)


async def _skip_backlog(consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
    """Commit the end offset of every partition of each new topic, so that the other members find the topic known.

    A partition that is added to a known topic has no backlog to skip, and is read from its start.
    """
    while True:
        with suppress(CommitFailedError):
            committed = await aiokafka_compat.fetch_committed_offsets(consumer, partitions)
            known_topics = {partition.topic for partition in committed}
            new_partitions = [partition for partition in partitions if partition.topic not in known_topics]
            skipped = await consumer.end_offsets(new_partitions)
            await aiokafka_compat.commit_group_offsets(consumer, skipped)
            break
        await asyncio.sleep(_REBALANCE_POLL_SECONDS)
    # The fetcher may have looked for offsets before any member had committed them.
    for partition, offset in (committed | skipped).items():
        if partition in consumer.assignment():
            consumer.seek(partition, offset)
