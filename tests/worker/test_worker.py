"""A rank worker on its topics, with valid, repairable and invalid searches."""

import json
import math
import random
import subprocess

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.clients import run_coroutine
from stream_app.local import programs
from stream_app.ranking.ranker import Ranker
from tests.support.plain_searches import DEFINITION, make_search, read_records_by_key, wait_for_record
from tests.support.services import produce_messages, read_topic, wait_until
from tests.support.topics import create_topic


def encode_json(value):
    return json.dumps(value).encode()


UNUSUAL_IDS = ["a/v cables", "x:y;z", "Zürich", "<b>", "=1+1"]
VALID_SEARCHES = {
    "whole numbers as ids": (make_search(17, {"id": 42, "score": 1}, {"id": "7", "score": 2}), ["7", "42"]),
    "a number in quotes": (make_search("s", {"id": "a", "score": 3}, {"id": "b", "score": "120.50"}), ["b", "a"]),
    "missing is not 0": (
        make_search(
            "s",
            *({"id": i, "score": v} for i, v in [("a", None), ("b", math.nan), ("c", math.inf), ("d", -2)]),
            {"id": "e"},
            {"id": "f", "score": -1},
        ),
        ["f", "a", "b", "c", "d", "e"],
    ),
    "words for a number or a date": (
        make_search("s", {"id": "a", "score": 1, "price": "ask us"}, context={"check_in": "soon"}),
        ["a"],
    ),
    "categories of any type": (
        make_search("s", *({"id": str(i), "score": i, "area": v} for i, v in enumerate([5, 5.0, "5", True]))),
        ["3", "2", "1", "0"],
    ),
    "a time with an offset": (make_search(timestamp="2027-01-04T11:00:00+01:00"), ["high", "low"]),
    "a time in milliseconds": (make_search(timestamp="1799056800000"), ["high", "low"]),
    "no items": ({"search_id": "s", "items": []}, []),
    "an id twice": (
        make_search("s", {"id": "a", "score": 1}, {"id": "b", "score": 2}, {"id": "a", "score": 3}),
        ["b", "a"],
    ),
    "indented, with undeclared fields": (
        json.dumps(make_search(extra={"x": [1]}), indent=2).encode(),
        ["high", "low"],
    ),
    "ids with special characters": (
        make_search("<b>", *({"id": item_id, "score": 1} for item_id in UNUSUAL_IDS)),
        UNUSUAL_IDS,
    ),
    "as many items as allowed": (make_search("s", *({"id": i} for i in range(5000))), list(map(str, range(5000)))),
}
INVALID_SEARCHES = {
    "a null value": (None, "Expected `object`"),
    "bytes that do not decode": (b"\xff\xfe private", "JSON"),
    "no search id": (encode_json({"items": []}), "search_id"),
    "an item with no id": (encode_json(make_search("s", {"id": "private"}, {"score": 1})), "$.items[1]"),
    "too many items": (encode_json(make_search("s", *({"id": i} for i in range(5001)))), "5000"),
    "too deep": (b'{"search_id": "s", "x": ' + b"[" * 400_000 + b"]" * 400_000 + b"}", "depth"),
    "from a schema registry": (b"\x00\x00\x00\x00\x07private", "schema registry"),
}


@pytest.mark.parametrize("case", VALID_SEARCHES)
def test_unusual_search_ranks_identically_on_stream_http_and_python(shared_worker, case):
    message, order = VALID_SEARCHES[case]
    settings = shared_worker.settings
    produce_messages(settings, settings.topics.searches, [message], key=case)
    ranking = json.loads(wait_for_record(settings, settings.topics.ranked, case).value())
    assert ranking["items"] == order
    status, body = shared_worker.request("/rank", message)
    assert (status, json.loads(body)) == (200, ranking)
    assert Ranker.load(DEFINITION).rank(json.loads(message) if isinstance(message, bytes) else message) == ranking


@pytest.mark.parametrize("case", INVALID_SEARCHES)
def test_invalid_search_is_one_dead_letter_and_adjacent_searches_are_ranked(shared_worker, case):
    value, cause = INVALID_SEARCHES[case]
    settings, topics = shared_worker.settings, shared_worker.settings.topics
    neighbours = [make_search("before"), value, make_search("after")]
    produce_messages(settings, topics.searches, neighbours, key=case, partition=2, headers={"trace": b"7"})
    dead_letter = wait_for_record(settings, topics.dead_letters, case)
    headers = {name: text.decode() for name, text in dead_letter.headers()}
    assert cause in headers["reason"]
    assert (dead_letter.value(), headers["topic"], headers["trace"]) == (value, topics.searches, "7")
    originals = {(m.partition(), m.offset()): m.value() for m in read_topic(settings, topics.searches)}
    assert originals[int(headers["partition"]), int(headers["offset"])] == value

    rankings = wait_until(lambda: (records := read_records_by_key(settings, topics.ranked, case))[1:] and records)
    assert [json.loads(record.value())["search_id"] for record in rankings] == ["before", "after"]
    status, body = shared_worker.request("/rank", value or b"")
    assert status == 400
    assert cause in json.loads(body)["error"]
    assert "private" not in shared_worker.log_path.read_text() + str(shared_worker.get_status())


def test_each_mutated_search_gets_one_ranking_or_dead_letter(shared_worker):
    settings, generator = shared_worker.settings, random.Random(0)
    valid = encode_json(
        make_search("s", {"id": 1, "score": 2.5, "area": "x"}, {"id": "b"}, context={"check_in": "2027-02-01"})
    )
    fragments = [b"", b"null", b"1e999", b"-", b"[]", b'"', b"\\ud800", b"\xff", b"9" * 400, b"NaN", b"{}", b","]
    values = []
    for _ in range(2000):
        start = generator.randrange(len(valid))
        values.append(valid[:start] + generator.choice(fragments) + valid[start + generator.randrange(4) :])
    produce_messages(settings, settings.topics.searches, [*values, *[valid] * 1000], key="mutated")

    def read_results(topic):
        return read_records_by_key(settings, topic, "mutated")

    wait_until(lambda: len(read_results(settings.topics.ranked) + read_results(settings.topics.dead_letters)) == 3000)
    reasons = [dict(dead_letter.headers())["reason"] for dead_letter in read_results(settings.topics.dead_letters)]
    assert 0 < len(reasons) < 2000
    assert not [reason for reason in reasons if b"Ranking failed" in reason]


def test_ranking_keeps_key_and_tracing_headers_but_not_payload_headers(shared_worker):
    settings, headers = shared_worker.settings, [("trace", b"\xff1"), ("trace", b"2"), ("empty", None)]
    headers.append(("ce_traceparent", b"00-1"))
    payload_headers = [(name, b"x") for name in ("__TypeId__", "ce_type", "__value_schema_id", "Content-Type")]
    produce_messages(
        settings, settings.topics.searches, [make_search("keyed")], key="own key", headers=payload_headers + headers
    )
    produce_messages(settings, settings.topics.searches, [make_search("keyless")])
    assert wait_for_record(settings, settings.topics.ranked, "own key").headers() == headers
    assert json.loads(wait_for_record(settings, settings.topics.ranked, "keyless").value()) == {
        "search_id": "keyless",
        "items": ["high", "low"],
        "scores": [2.0, 1.0],
        "weights": {"score": 1.0},
        "model": None,
        "arm": "default",
        "policy": "cheap",
    }


def test_generated_key_decides_the_partition_as_murmur2_does(shared_worker):
    settings, search_ids = shared_worker.settings, [f"generated-{number}" for number in range(20)]
    produce_messages(settings, settings.topics.searches, list(map(make_search, search_ids)), partition=0)
    for search_id in search_ids:  # librdkafka, with the Java client's partitioner, is the reference
        produce_messages(settings, settings.topics.outcomes, [b""], key=search_id, partitioner="murmur2")
    expected = {record.key(): record.partition() for record in read_topic(settings, settings.topics.outcomes)}
    wait_until(lambda: expected.keys() <= {record.key() for record in read_topic(settings, settings.topics.ranked)})
    actual = {record.key(): record.partition() for record in read_topic(settings, settings.topics.ranked)}
    assert len(set(expected.values())) > 1
    assert expected.items() <= actual.items()


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_search_is_ranked(shared_worker, codec):
    settings, message = shared_worker.settings, make_search(codec, padding="x" * 5000)
    produce_messages(settings, settings.topics.searches, [message], **{"compression.type": codec})
    assert json.loads(wait_for_record(settings, settings.topics.ranked, codec).value())["items"] == ["high", "low"]


def test_kafka_console_tools_round_trip(shared_worker):
    settings = shared_worker.settings

    def run_tool(name, *arguments, text=None):
        command = [programs.find_java(), "-cp", programs.get_kafka_classpath(), f"org.apache.kafka.tools.{name}"]
        command += ["--bootstrap-server", settings.kafka, *arguments]
        return subprocess.run(command, input=text, capture_output=True, check=True, timeout=60).stdout

    topic = ("--topic", settings.topics.searches)
    run_tool(
        "ConsoleProducer", *topic, "--compression-codec", "snappy", text=encode_json(make_search("console")) + b"\n"
    )
    message = wait_for_record(settings, settings.topics.ranked, "console")
    location = (
        "--partition",
        str(message.partition()),
        "--offset",
        str(message.offset()),
        "--max-messages",
        "1",
    )
    printed = run_tool("consumer.ConsoleConsumer", "--topic", settings.topics.ranked, *location)
    assert json.loads(printed)["items"] == ["high", "low"]


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs limits on a running process")
def test_largest_messages_are_processed_under_memory_limit(shared_worker):
    def pad_message(start, unit, end, size=7_990_000):
        return start + unit * ((size - len(start + end)) // len(unit)) + end

    start = b'{"search_id": "s", "items": ['
    refused = {
        "many items": pad_message(start, b'{"id":1},', b'{"id":1}]}'),
        "many items, cut off": pad_message(start, b"{},", b""),
        "deep": pad_message(start + b'{"id": 1, "price": ', b"[", b""),
        "past the limit": pad_message(start, b" ", b"]}", 8_100_000),
    }
    ranked = {
        "a list for a number": pad_message(start + b'{"id": 1, "price": [', b"[],", b"1]}]}"),
        "a long category": pad_message(start + b'{"id": 1, "area": "', b"x", b'"}]}'),
    }
    settings, process = shared_worker.settings, psutil.Process(shared_worker.process.pid)
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 500_000_000, limits[1]))
    try:
        for key, value in (refused | ranked).items():
            produce_messages(settings, settings.topics.searches, [value], key=key, **{"message.max.bytes": 10**7})
            assert shared_worker.request("/rank", value[:8_000_000])[0] == (400 if key in refused else 200)
        for key, value in refused.items():
            dead_letter = wait_for_record(settings, settings.topics.dead_letters, key)
            assert dead_letter.value() == value
            assert b"failed" not in dict(dead_letter.headers())["reason"]
        for key in ranked:
            assert json.loads(wait_for_record(settings, settings.topics.ranked, key).value())["items"] == ["1"]
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)


def test_metrics_and_status_count_searches_repairs_and_dead_letters(shared_worker):
    def read_samples():
        families = text_string_to_metric_families(shared_worker.request("/metrics")[1].decode())
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    before = read_samples()
    repairable = make_search("counted", {"id": "a", "score": 1, "price": "ask us"})
    produce_messages(shared_worker.settings, shared_worker.settings.topics.searches, [repairable, repairable, b"[]"])
    increments = {
        ("juggler_searches_total", "default"): 2,
        ("juggler_repairs_total", "price", "unreadable"): 2,
        ("juggler_dead_letters_total", "Expected `object`, got `array`"): 1,
        ("juggler_latency_seconds_count", "stream"): 3,
    }
    wait_until(
        lambda: all(
            read_samples().get(key, 0) - before.get(key, 0) == increment for key, increment in increments.items()
        )
    )
    assert before["juggler_redis_up",] == before["juggler_ready",] == 1
    wait_until(lambda: any(point["rate"] and point["p99"] for point in shared_worker.get_status()["worker"]["history"]))


def test_bad_input_alarm_is_logged_once_and_clears(shared_worker):
    wait_until(lambda: not shared_worker.get_status()["worker"]["problems"])
    settings, previous_count = shared_worker.settings, shared_worker.log_path.read_text().count("CRITICAL")
    for _ in range(3):
        produce_messages(settings, settings.topics.searches, [{"id": "renamed"}] * 50)
    [problem] = wait_until(lambda: shared_worker.get_status()["worker"]["problems"])
    assert "search_id" in problem
    wait_until(lambda: shared_worker.get_status()["worker"]["dead_letters"][problem.partition(": ")[2]] >= 150)
    produce_messages(settings, settings.topics.searches, [make_search()] * 50)
    wait_until(lambda: not shared_worker.get_status()["worker"]["problems"])
    assert shared_worker.log_path.read_text().count("CRITICAL") == previous_count + 1


def test_rejected_dead_letter_does_not_block_partition(settings, start_worker):
    topics = settings.topics
    run_coroutine(create_topic(settings, topics.dead_letters, max_message_bytes=2000, cleanup_policy="compact"))
    run_coroutine(create_topic(settings, topics.ranked, max_message_bytes=2000))
    start_worker(DEFINITION, "--role", "rank")
    long = encode_json(make_search("long", *({"id": i} for i in range(1000))))
    produce_messages(settings, topics.searches, [b"x" * 500_000, b"keyless", long, make_search("after")], partition=0)
    assert [message.key() for message in read_topic(settings, topics.ranked, 1)] == [b"after"]
    dead_letters = {dict(m.headers())["offset"]: m for m in read_topic(settings, topics.dead_letters, 3)}
    assert (dead_letters[b"0"].value(), dict(dead_letters[b"0"].headers())["truncated"]) == (b"x" * 1024, b"500000")
    assert dead_letters[b"1"].value() == b"keyless"
    assert b"refused the ranking" in dict(dead_letters[b"2"].headers())["reason"]


def test_searches_that_decompress_past_request_limit_do_not_block_partition(settings, start_worker):
    sizes = [30_000_000, 30_000_000, 30_000_000, 110_000_000]  # the last is dead-lettered without being decompressed
    topics, compression = settings.topics, {"compression.type": "zstd", "message.max.bytes": 10**9}
    run_coroutine(ensure_topics(settings))
    for partition, size in enumerate(sizes):
        produce_messages(
            settings, topics.searches, [b" " * size, make_search("after")], partition=partition, **compression
        )
    start_worker(DEFINITION, "--role", "rank")
    assert {message.key() for message in read_topic(settings, topics.ranked, len(sizes))} == {b"after"}
    dead_letters = read_topic(settings, topics.dead_letters, len(sizes))
    headers = sorted((dict(record.headers()) for record in dead_letters), key=lambda headers: headers["partition"])
    assert [int(record_headers["truncated"]) for record_headers in headers[:3]] == sizes[:3]
    assert b"decompressed" in headers[3]["reason"]
