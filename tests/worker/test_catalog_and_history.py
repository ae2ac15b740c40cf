"""Workers with a catalog and user history. Features are compared as the served records have them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from stream_app.config.definition_loader import load_definition
from stream_app.datasets.log_reader import read_log
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.clients import run_coroutine
from stream_app.storage.journal import Journal
from stream_app.storage.journal_log import build_batch
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import decode_served_record
from tests.support.plain_searches import wait_for_record
from tests.support.services import produce_messages, read_topic, run_juggler, wait_until

DEFINITION_PATH = Path(__file__).parents[1] / "support" / "plain_catalog.toml"
DEFINITION = load_definition(DEFINITION_PATH)


def read_served_batch(records):
    return build_batch(DEFINITION, [decode_served_record(record.value()) for record in records])


def publish_item(settings, item_id, value):
    produce_messages(settings, settings.topics.catalog, [value], key=item_id)


def write_csv(path, rows):
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_worker_ranks_bare_ids_by_the_current_catalog(settings, start_worker):
    run_coroutine(ensure_topics(settings, [settings.topics.catalog, settings.topics.searches]))
    items = [{"id": f"item-{number}", "score": number, "boost": 0} for number in range(20_000)]
    produce_messages(settings, settings.topics.catalog, [*items, b"not JSON"], key="bulk")
    search = {"search_id": "backlog", "items": ["item-5", "item-19999", "item-7"]}
    produce_messages(settings, settings.topics.searches, [search])
    worker = start_worker(DEFINITION_PATH, "--role", "rank")
    ranking = json.loads(wait_for_record(settings, settings.topics.ranked, "backlog").value())
    assert ranking["items"] == ["item-19999", "item-7", "item-5"]

    def rank_items(*items):
        return json.loads(worker.request("/rank", {"search_id": "http", "items": items})[1])["items"]

    assert rank_items({"id": "item-7"}, {"id": "item-5", "score": 8}) == ["item-5", "item-7"]
    publish_item(settings, "item-5", {"id": "item-5", "score": 9, "boost": 0})
    wait_until(lambda: rank_items("item-7", "item-5") == ["item-5", "item-7"])
    publish_item(settings, "item-19999", None)
    wait_until(lambda: worker.get_status()["worker"]["catalog"]["item_count"] == 19_999)
    unknown_ids = [f"unknown-{number}" for number in range(20)]
    assert sorted(rank_items(*unknown_ids, "item-19999", "item-1")) == sorted([*unknown_ids, "item-19999", "item-1"])
    status = worker.get_status()["worker"]
    assert (status["catalog"]["miss_count"], status["counters"]["invalid_catalog_records"]) == (21, 1)
    assert [problem["code"] for problem in status["diagnostics"]] == ["catalog_misses"]
    assert read_served_batch([wait_for_record(settings, settings.topics.served, "backlog")]).items[0, 0] == 5


@pytest.mark.parametrize("has_timestamps", [True, False], ids=["timestamps", "no timestamps"])
def test_replayed_log_gives_the_features_of_its_file(settings, variables, start_worker, tmp_path, has_timestamps):
    generator, search_count = np.random.default_rng(0), 1200 if has_timestamps else 150
    catalog_rows = [
        {"item_id": f"i{item}", "score": item % 7, "boost": item / 100, "tags": f"t{item % 3}|u{item % 5}"}
        for item in range(200)
    ]
    log_rows = [
        {"search_id": f"s{search:04}", "user_id": user, "item_id": f"i{item}", "position": position}
        | {"seller": f"seller-{item % 11}", "click": int(generator.random() < 0.3)}
        | ({"timestamp": 1_600_000_000 + search // 3 * 0.5} if has_timestamps else {})
        for search, user in enumerate(generator.choice([*(f"u{n}" for n in range(30)), "guest"], search_count))
        for position, item in enumerate(generator.choice(200, 4, replace=False), 1)
    ]
    catalog_path, log_path = write_csv(tmp_path / "items.csv", catalog_rows), write_csv(tmp_path / "log.csv", log_rows)
    for worker in [start_worker(DEFINITION_PATH, "--role", "rank", wait=False) for _ in range(1 + has_timestamps)]:
        worker.wait_ready()
    result = run_juggler(variables, "replay", DEFINITION_PATH, log_path, "--catalog", catalog_path)
    assert ("200 items" in result.stdout, result.stderr) == (True, "")

    def read_records():
        records = {record.key().decode(): record for record in read_topic(settings, settings.topics.served)}
        return len(records) == search_count and records

    records, expected = wait_until(read_records), read_log(DEFINITION, log_path, catalog=catalog_path).batch
    served = read_served_batch([records[search_id] for search_id in expected.search_ids])
    assert (expected.history_features != 0).mean(axis=1).min() > 0.01
    np.testing.assert_array_equal(served.items, expected.items)
    np.testing.assert_array_equal(served.history_features, expected.history_features)
    assert b"tags" not in read_topic(settings, settings.topics.searches, 1)[0].value()
    assert not read_topic(settings, settings.topics.ranked, 1)[0].headers()


def test_history_survives_restart_and_forget_erases_it_for_good(settings, variables, start_worker, tmp_path):
    search_numbers = iter(range(10**6))

    def get_history_length(worker, user_id):
        search = {
            "search_id": f"s{next(search_numbers)}",
            "user_id": user_id,
            "timestamp": "2020-01-01",
            "items": ["a"],
        }
        assert worker.request("/rank", search)[0] == 200
        record = wait_for_record(settings, settings.topics.served, search["search_id"])
        return read_served_batch([record]).history_features[0, 0]

    def send_click(user_id, item_id):
        click = {"search_id": "earlier", "user_id": user_id, "item_id": item_id, "type": "click"}
        produce_messages(settings, settings.topics.outcomes, [click])

    worker = start_worker(DEFINITION_PATH, outcome_wait="1s")
    for user_id, item_id in (("alice", "a"), ("alice", "b"), ("bob", "a")):
        send_click(user_id, item_id)
    wait_until(lambda: (get_history_length(worker, "alice"), get_history_length(worker, "bob")) == (2, 1))
    journal = Journal(RedisStore(settings))
    stored_count = next(search_numbers)
    wait_until(lambda: journal.get_state().searches == stored_count, 60)
    assert worker.stop() == 0

    result = run_juggler(variables, "forget", "alice")  # while the only snapshot still has her
    assert result.returncode == 0, result.stderr
    assert set(read_sample(journal, DEFINITION).log.batch.user_ids) == {"bob"}
    assert b"alice" not in b"".join(record.value() for record in read_topic(settings, settings.topics.control))
    # One worker starts from the snapshot, and one from the outcomes, which Kafka still has.
    state_directories = settings.state_dir, tmp_path / "empty"
    workers = [
        start_worker(DEFINITION_PATH, "--role", "rank", wait=False, state_dir=path) for path in state_directories
    ]
    for worker in workers:
        assert (get_history_length(worker.wait_ready(), "alice"), get_history_length(worker, "bob")) == (0, 1)

    assert "2 of 2 workers confirmed" in run_juggler(variables, "forget", "bob").stdout
    assert [get_history_length(worker, "bob") for worker in workers] == [0, 0]
    send_click("bob", "c")
    wait_until(lambda: [get_history_length(worker, "bob") for worker in workers] == [1, 1])
