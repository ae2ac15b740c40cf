"""`juggler check`, apart from access lists, which are in test_restricted_broker.py."""

import dataclasses
import json

import pytest
from click.testing import CliRunner

from stream_app.cli.check import command
from stream_app.client.preflight import check_kafka, check_redis
from stream_app.config.definition_loader import parse_definition, read_presets
from stream_app.config.settings import get_variable_name
from stream_app.kafka import admin, clients
from stream_app.local.processes import find_free_port
from tests.support.http_servers import SchemaRegistryServer
from tests.support.redis_topologies import connect
from tests.support.topics import create_topic


def run_check(variables, *arguments):
    return CliRunner().invoke(
        command, arguments, env={get_variable_name(name): str(value) for name, value in variables.items()}
    )


def test_working_services_pass_and_nothing_is_created(settings, variables, own_redis):
    with SchemaRegistryServer() as registry:
        result = run_check(
            variables | {"redis": own_redis.url, "format": "avro", "schema_registry": registry.url}, "hotels"
        )
    assert result.exit_code == 0, result.output
    assert registry.url in result.output
    assert not clients.run_coroutine(admin.topic_exists(settings, settings.topics.searches))
    assert connect(own_redis).dbsize() == 0


def test_every_unreachable_service_is_reported_in_one_run(variables):
    address = f"127.0.0.1:{find_free_port()}"
    addresses = {"kafka": address, "redis": f"redis://{address}", "schema_registry": f"http://{address}"}
    result = run_check(variables | addresses, "--json")
    assert result.exit_code == 1
    assert [(item["level"], item["component"]) for item in json.loads(result.stdout)] == [
        ("error", component) for component in ("Kafka", "Redis", "Schema registry")
    ]


def test_partition_counts_and_topic_configs_are_checked(settings):
    topics, definition = settings.topics, parse_definition(read_presets()["hotels"] + '[catalog]\nfields = ["price"]')

    async def run_scenario():
        await create_topic(settings, topics.searches, 6)
        await create_topic(settings, topics.ranked, 4, max_message_bytes=10_000)
        await create_topic(settings, topics.control, retention_ms=1000)
        await create_topic(settings, topics.outcomes, cleanup_policy="compact")
        await create_topic(settings, topics.catalog)
        return [result for result in await check_kafka(settings, definition) if result.level != "ok"]

    expected = [
        ("warning", "cleanup.policy=delete"),
        ("warning", "retention.ms=-1"),
        ("error", "cleanup.policy=compact"),
        ("warning", "max.message.bytes=10000"),
        ("error", f"{topics.ranked} to 6"),
    ]
    for result, (level, fix) in zip(clients.run_coroutine(run_scenario()), expected, strict=True):
        assert result.level == level
        assert fix in result.message


@pytest.mark.parametrize(
    ("policy", "max_memory", "level"),
    [
        ("noeviction", "1gb", "ok"),
        ("noeviction", "600mb", "warning"),
        ("noeviction", "100mb", "error"),
        ("volatile-lru", "100mb", "warning"),
        ("allkeys-lru", "1gb", "error"),
        ("allkeys-lru", "0", "ok"),
    ],
)
def test_redis_memory_policy_is_checked(settings, own_redis, policy, max_memory, level):
    connect(own_redis).config_set("maxmemory-policy", policy, "maxmemory", max_memory)
    assert [result.level for result in check_redis(dataclasses.replace(settings, redis=own_redis.url))] == [
        "ok",
        "ok",
        level,
    ]


def test_missing_redis_permissions_are_listed_as_acl_rules(settings, own_redis):
    connect(own_redis).execute_command(
        "ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-@dangerous", "-@scripting", "-zadd"
    )
    _, commands, memory = check_redis(dataclasses.replace(settings, redis=own_redis.url.replace("//", "//app:secret@")))
    assert commands.level == "error"
    assert f"`~{settings.prefix}:* +script|load +evalsha +zadd`" in commands.message
    assert memory.level == "warning"
