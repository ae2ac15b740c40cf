"""Creating and inspecting topics and consumer groups."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stream_app.config.settings import Settings
from stream_app.kafka import aiokafka_compat, clients
from stream_app.runtime.problem import Problem

MAX_MESSAGE_BYTES = 2**23  # holds the largest search, and its dead letter
_METADATA_POLL_SECONDS = 0.05


class TopicSpec(NamedTuple):
    """A topic as Juggler creates it."""

    name: str
    partition_count: int
    configs: dict[str, str]

    def __str__(self) -> str:
        configs = ", ".join(f"{name}={value}" for name, value in self.configs.items())
        return f"{self.name} (partitions={self.partition_count}, {configs})"


def list_default_topics(settings: Settings) -> list[str]:
    """Return the topics that every installation needs. The others are for `[catalog]` and `[history]`."""
    names = dict.fromkeys([*settings.topics, *settings.outcome_sources])
    return [name for name in names if name not in (settings.topics.catalog, settings.topics.history_items)]


def build_topic_spec(settings: Settings, name: str, partition_counts: Mapping[str, int]) -> TopicSpec:
    """Return how to create the topic `name`, given the `partition_counts` of the topics that exist."""
    topics, partition_count = settings.topics, settings.partitions
    configs = {"message.timestamp.type": "LogAppendTime", "max.message.bytes": str(MAX_MESSAGE_BYTES)}
    if name == topics.control:  # it holds the traffic switch, which must not expire
        partition_count, configs["retention.ms"] = 1, "-1"
    elif name == topics.catalog:
        configs["cleanup.policy"] = "compact"
    elif name == topics.history_items:
        partition_count = 1
        configs |= {"retention.ms": str(90 * 86_400_000), "retention.bytes": "256000000"}
    elif name in (topics.searches, topics.ranked):  # a ranking goes to the partition number of its search
        partition_count = partition_counts.get(topics.searches) or partition_counts.get(topics.ranked, partition_count)
    return TopicSpec(name, partition_count, configs)


async def fetch_partition_counts(admin_client: AIOKafkaAdminClient) -> dict[str, int]:
    """Return the partition count of every topic that the client may describe."""
    return {topic["topic"]: len(topic["partitions"]) for topic in await admin_client.describe_topics()}


async def fetch_topic_configs(admin_client: AIOKafkaAdminClient, topic: str) -> dict[str, str]:
    """Return the configs of `topic`, or an empty dict if the client may not read them."""
    [response] = await admin_client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    [(*_, entries)] = response.resources
    return {name: value for name, value, *_ in entries if value is not None}


async def create_topics(
    settings: Settings, admin_client: AIOKafkaAdminClient, specs: Iterable[TopicSpec], *, validate_only: bool = False
) -> dict[str, str]:
    """Create topics, or only validate that. Returns the broker's reason for each topic that it refuses."""
    new_topics = [NewTopic(spec.name, spec.partition_count, 1, topic_configs=spec.configs) for spec in specs]
    for new_topic in new_topics:  # -1 is the cluster's default, which the constructor refuses
        new_topic.replication_factor = settings.replication_factor or -1
    response = await admin_client.create_topics(new_topics, validate_only=validate_only)
    return {
        name: ": ".join([errors.for_code(error_code).__name__, *filter(None, details)]).rstrip(".")
        for name, error_code, *details in response.topic_errors
        if error_code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno)
    }


async def ensure_topics(settings: Settings, names: Iterable[str] | None = None) -> None:
    """Create those of `names` that are missing; by default, of `list_default_topics`. Raises KafkaError."""
    async with clients.open_admin_client(settings) as admin_client:
        partition_counts = await fetch_partition_counts(admin_client)
        missing = sorted(set(names or list_default_topics(settings)) - partition_counts.keys())
        if not missing:
            return
        specs = [build_topic_spec(settings, name, partition_counts) for name in missing]
        if refusals := await create_topics(settings, admin_client, specs):
            raise clients.KafkaError(
                f"Kafka refused to create topics ({'; '.join(sorted(set(refusals.values())))}). Create these, or "
                f"grant access to them: {'; '.join(str(spec) for spec in specs if spec.name in refusals)}."
            )
        # Brokers learn of a new topic after the controller.
        for _ in range(round(clients.CONNECT_TIMEOUT_SECONDS / _METADATA_POLL_SECONDS)):
            if set(missing) <= set(await admin_client.list_topics()):
                break
            await asyncio.sleep(_METADATA_POLL_SECONDS)


async def topic_exists(settings: Settings, name: str) -> bool:
    async with clients.open_admin_client(settings) as admin_client:
        return name in await admin_client.list_topics()


def find_partition_mismatch(settings: Settings, partition_counts: Mapping[str, int]) -> Problem | None:
    """Return a problem if the searches and ranked topics both exist, with different `partition_counts`."""
    searches, ranked = settings.topics.searches, settings.topics.ranked
    search_count, ranked_count = partition_counts.get(searches), partition_counts.get(ranked)
    if not search_count or not ranked_count or search_count == ranked_count:
        return None
    return Problem(
        "partition_mismatch",
        f"{searches} has {search_count} partitions and {ranked} has {ranked_count}, so a ranking may not be in "
        "its key's partition, and a join by key can miss it.",
        f"Raise the partition count of {ranked if ranked_count < search_count else searches} to "
        f"{max(search_count, ranked_count)}.",
    )


async def list_partitions(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> list[TopicPartition]:
    """Return the partitions of those of `topics` that exist, from fresh metadata."""
    cluster = await aiokafka_compat.get_network_client(consumer).fetch_all_metadata()
    return [
        TopicPartition(topic, number)
        for topic in topics
        for number in sorted(cluster.partitions_for_topic(topic) or ())
    ]


async def fetch_group_lag(settings: Settings, role: str, topics: Iterable[str]) -> int:
    """Return how many records of `topics` the consumer group of `role` has yet to commit."""
    async with clients.open_consumer(settings, group_id=settings.get_group_id(role)) as consumer:
        partitions = await list_partitions(consumer, topics)
        if not partitions:
            return 0
        start_offsets = await consumer.beginning_offsets(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        committed = await aiokafka_compat.fetch_committed_offsets(consumer, partitions)
        return sum(
            max(0, end_offsets[partition] - max(start_offsets[partition], committed.get(partition, 0)))
            for partition in partitions
        )


async def count_group_members(settings: Settings, role: str) -> int:
    """Return how many workers are in the consumer group of `role`. Raises KafkaError if access to it is denied."""
    group_id = settings.get_group_id(role)
    async with clients.open_admin_client(settings) as admin_client:
        try:
            [response] = await admin_client.describe_consumer_groups([group_id])
        except errors.CoordinatorNotAvailableError:  # the cluster has never had a group
            return 0
        except errors.GroupAuthorizationFailedError:
            raise clients.KafkaError(f"Access to the consumer group {group_id} is denied.") from None
    group: dict[str, Any] = response.to_object()["groups"][0]
    return len(group["members"])
