"""Messages in the shapes and formats of existing producers."""

import json

import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.feedback.publishing import read_journal
from tests.support.confluent_serializers import create_ranking_deserializer, create_search_serializer
from tests.support.http_servers import SchemaRegistryServer
from tests.support.manual import ROOT, extract_examples
from tests.support.plain_searches import DEFINITION, make_search
from tests.support.services import produce_messages, read_topic, wait_until


@pytest.fixture
def registry():
    with SchemaRegistryServer() as server:
        yield server


def test_responses_clicks_and_orders_need_no_adapter(start_worker, settings, tmp_path):
    (_, response), (_, outcomes), (_, definition), _ = extract_examples(ROOT / "docs" / "messages.md")[-4:]
    click, order = map(json.loads, outcomes.splitlines())
    results, clicks, orders = (f"{settings.prefix}.{name}" for name in ("results", "clicks", "orders"))
    (tmp_path / "results.toml").write_text(definition)
    worker = start_worker(
        tmp_path / "results.toml",
        topic_searches=results,
        outcome_topics=f"{clicks}=click,{orders}=order",
        outcome_wait="1s",
    )

    second = json.loads(response)
    second["request"]["id"] = "r-82"
    second["response"]["hits"]["hits"][1]["_score"] = 9.5
    produce_messages(settings, results, [response.encode(), second], key="5512")
    produce_messages(settings, clicks, [click, click | {"request_id": "r-82", "product": {"sku": "hose"}}])
    produce_messages(settings, orders, [order])

    rankings = [json.loads(message.value()) for message in read_topic(settings, settings.topics.ranked, 2)]
    assert [(ranking["search_id"], ranking["items"], ranking["scores"]) for ranking in rankings] == [
        ("r-81", ["hose", "rake"], [9.1, 8.9]),
        ("r-82", ["rake", "hose"], [9.5, 9.1]),
    ]
    wait_until(
        lambda: (journal := worker.get_status()["journal"])["searches"] == 2 and journal["outcomes"]["joined"] == 3
    )
    assert worker.get_status()["worker"]["repairs"] == []
    log = read_journal(settings, parse_definition(definition))
    assert log.batch.user_ids == ["5512", "5512"]
    assert log.outcomes.tolist() == [[False, True, True, False], [False, True, False, False]]
    assert set(log.batch.labels.values()) == {"garden", "north", "south"}


def test_transform_gives_none_or_several_searches_on_the_topic_and_over_http(start_worker, settings, tmp_path):
    (tmp_path / "nested.toml").write_text(f"{DEFINITION.read_text()}transforms = {{ searches = '.queries[]' }}\n")
    worker = start_worker(tmp_path / "nested.toml", "--role", "rank")
    records = [{"queries": []}, {"queries": [make_search("a"), make_search("b")]}, {}, {"queries": [make_search("c")]}]
    produce_messages(settings, settings.topics.searches, records, key="user")
    rankings = [json.loads(record.value()) for record in read_topic(settings, settings.topics.ranked, 3)]
    assert [ranking["search_id"] for ranking in rankings] == ["a", "b", "c"]
    assert [record.value() for record in read_topic(settings, settings.topics.dead_letters, 1)] == [b"{}"]

    statuses, bodies = zip(*(worker.request("/rank", record) for record in records), strict=True)
    assert statuses == (400, 200, 400, 200)
    assert [*json.loads(bodies[1]), json.loads(bodies[3])] == rankings
    assert [answer.get("search_id") for answer in json.loads(worker.request("/rank", records)[1])] == [
        "a",
        "b",
        None,
        "c",
    ]


def test_avro_search_over_http_gets_an_avro_ranking(start_worker, settings, registry):
    worker = start_worker(DEFINITION, "--role", "rank", format="avro", schema_registry=registry.url)
    search = make_search("s", {"id": "low", "score": 1.0}, {"id": "high", "score": 2.0})
    body = create_search_serializer(registry, "avro", settings.topics.searches, ["score"])(search)
    status, response = worker.request("/rank", body)
    assert status == 200
    ranking = create_ranking_deserializer(registry, "avro", settings.topics.ranked)(response)
    assert ranking == json.loads(worker.request("/rank", search)[1])
    assert json.loads(worker.request("/rank?explain=true", body)[1])["items"] == ranking["items"] == ["high", "low"]
