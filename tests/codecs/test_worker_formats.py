"""A worker between Confluent's serializers and deserializers, on a real broker."""

import json

import pytest

from tests.support.confluent_serializers import create_ranking_deserializer, create_search_serializer
from tests.support.plain_searches import DEFINITION
from tests.support.services import produce_messages, read_topic, wait_until


def make_search(number, **added):
    items = [{"id": f"item-{index}", "score": (number + 3 * index) % 7 / 3, **added} for index in range(5)]
    return {"search_id": str(number), "items": items}


@pytest.mark.parametrize("format_name", ["avro", "protobuf", "json"])
def test_rankings_equal_those_of_json_through_schema_change_and_outage(settings, start_worker, registry, format_name):
    topics = settings.topics
    worker = start_worker(DEFINITION, "--role", "rank", format=format_name, schema_registry=registry.url)
    serialize_old = create_search_serializer(registry, format_name, topics.searches, ["score"])
    serialize_new = create_search_serializer(registry, format_name, topics.searches, ["score", "added"])
    values = [serialize_old(make_search(number)) for number in range(10)]
    values += [serialize_new(make_search(number, added=1.0)) for number in range(10, 15)]
    produce_messages(settings, topics.searches, values[:5], key=b"a", partition=0)
    read_topic(settings, topics.ranked, 5)

    registry.is_down = True
    produce_messages(settings, topics.searches, values[10:], key=b"b", partition=1)
    produce_messages(settings, topics.searches, values[5:10], key=b"a", partition=0)
    read_topic(settings, topics.ranked, 10)
    if format_name != "json":  # which needs no schema to be read
        wait_until(lambda: b"schema_unavailable" in worker.request("/metrics")[1])
        assert (worker.request("/health")[0], len(read_topic(settings, topics.ranked))) == (200, 10)
    registry.is_down = False

    deserialize = create_ranking_deserializer(registry, format_name, topics.ranked)
    rankings = [deserialize(message.value()) for message in read_topic(settings, topics.ranked, 15)]
    expected = [json.loads(worker.request("/rank", make_search(number))[1]) for number in range(15)]
    assert sorted(rankings, key=lambda ranking: int(ranking["search_id"])) == expected
    assert read_topic(settings, topics.dead_letters) == []
