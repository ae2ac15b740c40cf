"""Checks of Kafka, Redis and the schema registry before a worker's first start. They leave nothing behind."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import redis
from aiokafka.admin import AIOKafkaAdminClient

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka import admin, clients, permissions
from stream_app.kafka.permissions import TopicOperation
from stream_app.messages.codecs import get_codec
from stream_app.storage.redis_store import RedisStore

_MIN_MESSAGE_BYTES = 1_000_000
_REDIS_HEADROOM = 1.5  # of the journal's cap, for models, fragmentation and buffers

#: The Redis commands that Juggler needs, each with arguments that are valid after a key.
REDIS_COMMANDS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["GET", "EXISTS", "HGETALL", "HKEYS", "HLEN", "ZCARD"], ()),
    **dict.fromkeys(["HGET", "HMGET", "HEXISTS", "HSTRLEN", "HSCAN", "ZSCAN", "ZSCORE", "HDEL", "ZREM"], (0,)),
    **dict.fromkeys(["ZCOUNT", "ZRANGE", "ZRANGEBYSCORE", "HSET", "HSETNX", "HINCRBY", "ZADD"], (0, 0)),
    "ZREVRANGEBYLEX": ("+", "-"),
    **dict.fromkeys(["SET", "EXPIRE", "PEXPIRE"], (1,)),
    "DEL": (),
}


class CheckResult(NamedTuple):
    """An `error` stops or harms an installation. A `warning` is a risk. Either message says what to change."""

    level: Literal["ok", "warning", "error"]
    component: Literal["Kafka", "Redis", "Schema registry"]
    message: str


def list_topic_operations(settings: Settings, definition: Definition | None) -> dict[str, set[TopicOperation]]:
    """Return the topics that workers of `definition` use, each with what they do to it."""
    topics = settings.topics
    read = [topics.searches, *settings.outcome_sources, topics.served, topics.control]
    written = [topics.ranked, topics.dead_letters, topics.served, topics.control]
    if definition and definition.catalog.fields:
        read.append(topics.catalog)
    if definition and set(definition.history.fields) - set(definition.catalog.fields):
        read.append(topics.history_items)
        written.append(topics.history_items)
    operations: dict[str, set[TopicOperation]] = {topic: {"read"} for topic in read}
    for topic in written:
        operations.setdefault(topic, set()).add("write")
    return operations


async def check_kafka(settings: Settings, definition: Definition | None) -> list[CheckResult]:
    """Check the connection, and each topic's existence, permissions, partition count and configs."""
    results = []
    try:
        async with clients.open_admin_client(settings) as admin_client:
            results.append(CheckResult("ok", "Kafka", f"Connected to {settings.kafka}."))
            async for result in _check_cluster(settings, admin_client, list_topic_operations(settings, definition)):
                results.append(result)
    except JugglerError as error:
        results.append(CheckResult("error", "Kafka", str(error)))
    except clients.CLIENT_ERRORS as error:
        message = f"A request failed ({error!r}). Check that each broker's advertised address can be reached from here."
        results.append(CheckResult("error", "Kafka", message))
    return results


async def _check_cluster(
    settings: Settings, admin_client: AIOKafkaAdminClient, operations: Mapping[str, set[TopicOperation]]
) -> AsyncIterator[CheckResult]:
    partition_counts = await admin.fetch_partition_counts(admin_client)
    for topic, needed in operations.items():
        denied = [name for name in sorted(needed) if not await permissions.can_access_topic(admin_client, topic, name)]
        if denied:
            yield CheckResult("error", "Kafka", f"Access to the topic {topic} is denied. Grant {' and '.join(denied)}.")
        if topic in partition_counts:
            configs = await admin.fetch_topic_configs(admin_client, topic)
            config_results = list(_check_topic_configs(settings, topic, configs))
            if not config_results and not denied:
                yield CheckResult("ok", "Kafka", f"{topic} exists (partitions={partition_counts[topic]}).")
            for result in config_results:
                yield result
        elif await permissions.can_access_topic(admin_client, topic, "describe"):
            yield await _check_topic_creation(
                settings, admin_client, admin.build_topic_spec(settings, topic, partition_counts)
            )
    if mismatch := admin.find_partition_mismatch(settings, partition_counts):
        yield CheckResult("error", "Kafka", f"{mismatch.message} {mismatch.action}")
    for group_id in map(settings.get_group_id, ("rank", "journal")):
        if await permissions.can_join_group(admin_client, group_id):
            yield CheckResult("ok", "Kafka", f"The consumer group {group_id} may be joined.")
        else:
            yield CheckResult("error", "Kafka", f"Access to the consumer group {group_id} is denied. Grant read.")


async def _check_topic_creation(
    settings: Settings, admin_client: AIOKafkaAdminClient, spec: admin.TopicSpec
) -> CheckResult:
    if refusals := await admin.create_topics(settings, admin_client, [spec], validate_only=True):
        message = f"{spec.name} does not exist, and a worker cannot create it ({refusals[spec.name]}). Create {spec}."
        return CheckResult("error", "Kafka", message)
    return CheckResult("ok", "Kafka", f"{spec.name} does not exist yet. A worker will create it.")


def _check_topic_configs(settings: Settings, topic: str, configs: Mapping[str, str]) -> Iterator[CheckResult]:
    """`configs` is empty where the client may not read them."""
    topics, policy = settings.topics, configs.get("cleanup.policy")
    expires = policy != "compact" and configs.get("retention.ms", "-1") != "-1"
    if topic == topics.catalog and expires:
        message = f"{topic} has cleanup.policy={policy}, so items expire from the catalog. Set cleanup.policy=compact."
        yield CheckResult("error", "Kafka", message)
    if topic == topics.control and expires:
        message = f"{topic} has retention.ms={configs['retention.ms']}, so the traffic switch and `forget` can expire"
        yield CheckResult("warning", "Kafka", f"{message} while no worker runs. Set retention.ms=-1.")
    if topic in (topics.searches, topics.ranked, *settings.outcome_sources) and "compact" in (policy or ""):
        message = f"{topic} is compacted, so records with one key can replace each other before they are read."
        yield CheckResult("warning", "Kafka", f"{message} Set cleanup.policy=delete.")
    max_bytes = int(configs.get("max.message.bytes", admin.MAX_MESSAGE_BYTES))
    if topic in (topics.ranked, topics.served, topics.dead_letters) and max_bytes < _MIN_MESSAGE_BYTES:
        message = f"{topic} has max.message.bytes={max_bytes}, so it may refuse the records of large searches."
        yield CheckResult("warning", "Kafka", f"{message} Raise it to at least {_MIN_MESSAGE_BYTES}.")


def check_redis(settings: Settings) -> list[CheckResult]:
    """Check the connection, the user's permissions and the memory policy. Blocks."""
    store, results = RedisStore(settings), []
    key = store.build_key("journal", "check")  # on the journal's node
    try:
        with store.open_client() as client:
            results.append(CheckResult("ok", "Redis", f"Connected to {settings.redis_address}."))
            denied = _find_denied_commands(client, key)
        if denied:
            grants = " ".join(f"+{name.lower().replace(' ', '|')}" for name in denied)
            message = f"The user lacks commands or keys. Grant `~{settings.prefix}:* {grants}`."
            results.append(CheckResult("error", "Redis", message))
        else:
            results.append(CheckResult("ok", "Redis", "The user has all commands that Juggler needs."))
        results.append(_check_memory(store, key))
    except JugglerError as error:
        results.append(CheckResult("error", "Redis", str(error)))
    return results


def _find_denied_commands(client: Any, key: str) -> list[str]:
    calls: dict[str, tuple[object, ...]] = {"TIME": (), "SCRIPT LOAD": ("return 1",), "EVALSHA": ("0" * 40, 1, key)}
    calls |= {name: (key, *arguments) for name, arguments in REDIS_COMMANDS.items()}
    denied = []
    for name, arguments in calls.items():
        try:
            client.execute_command(name, *arguments)
        except redis.exceptions.NoPermissionError:
            denied.append(name)
        except redis.OutOfMemoryError, redis.ReadOnlyError:
            raise
        except redis.ResponseError as error:  # such as WRONGTYPE, which comes after the permission is checked
            if "unknown command" in str(error):
                denied.append(name)
    return denied


def _check_memory(store: RedisStore, key: str) -> CheckResult:
    memory, needed_bytes = store.get_memory_info(key), round(store.settings.journal_bytes * _REDIS_HEADROOM)
    if memory is None:
        message = "The user may not run INFO, so the memory policy is unknown. Grant +info, or make sure that it is"
        return CheckResult(
            "warning", "Redis", f"{message} noeviction with a maxmemory of {needed_bytes / 1e6:,.0f} MB."
        )
    if not memory.max_bytes:
        return CheckResult("ok", "Redis", "maxmemory is unlimited, so nothing is evicted.")
    limits = f"maxmemory is {memory.max_bytes / 1e6:,.0f} MB and maxmemory-policy is {memory.policy}"
    if memory.policy.startswith("allkeys"):
        message = f"{limits}, which can evict models and the journal's index. Set maxmemory-policy to noeviction."
        return CheckResult("error", "Redis", message)
    if memory.max_bytes < needed_bytes:
        advice = f"Raise maxmemory to {needed_bytes / 1e6:,.0f} MB, or lower JUGGLER_JOURNAL_BYTES."
        if memory.policy == "noeviction":
            level: Literal["error", "warning"] = (
                "error" if memory.max_bytes < store.settings.journal_bytes else "warning"
            )
            return CheckResult(level, "Redis", f"{limits}, so writes can fail before the journal is full. {advice}")
        return CheckResult("warning", "Redis", f"{limits}, so the journal will keep fewer searches. {advice}")
    if memory.policy != "noeviction":
        message = f"{limits}, which can evict journaled searches if other data fills it. Prefer noeviction."
        return CheckResult("warning", "Redis", message)
    return CheckResult("ok", "Redis", f"{limits}.")


def check_schema_registry(settings: Settings) -> list[CheckResult]:
    """Check that the format's extra is installed and that its registry, if any, accepts the login. Blocks."""
    try:
        codec = get_codec(settings)
        codec.check_registry()
    except JugglerError as error:
        return [CheckResult("error", "Schema registry", str(error))]
    if not settings.schema_registry:
        return []
    if codec.name == "msgpack":
        return [CheckResult("warning", "Schema registry", "JUGGLER_FORMAT=msgpack uses none. Set another format.")]
    return [CheckResult("ok", "Schema registry", f"Connected to {settings.schema_registry}.")]
