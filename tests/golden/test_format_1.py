"""Everything that release 0.1.0 stored still opens, with the same content."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import msgpack
import pytest
import redis

from stream_app import Ranker
from stream_app.config.definition_loader import load_definition
from stream_app.ranking.model import Model
from tests.support.services import produce_messages, run_juggler, wait_until

FIXTURES = Path(__file__).parent / "format_1"
DEFINITION = FIXTURES / "definition.toml"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SEARCHES = [json.loads(line) for line in (FIXTURES / "searches.jsonl").read_text().splitlines()]
JOURNAL_WINDOW = "36500d"  # the fixtures' timestamps are fixed, and must not expire


def assert_contains(actual, expected, path="$"):
    """Assert that `actual` has every value of `expected`. Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected), path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run_command(variables, *arguments):
    result = run_juggler(variables | {"journal_window": JOURNAL_WINDOW}, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_serves_model_1(worker):
    rankings = [json.loads(worker.request("/rank", search)[1]) for search in SEARCHES]
    assert_contains(rankings, [ranking | {"model": "1"} for ranking in EXPECTED["rankings"]["simulation"]])


@pytest.fixture
def stored_redis(settings):
    """Load the Redis fixture under the test's prefix."""
    with redis.Redis.from_url(settings.redis) as client:
        for stored_key, (key_type, value) in msgpack.unpackb((FIXTURES / "redis.msgpack").read_bytes()).items():
            key = settings.prefix + stored_key.removeprefix("golden")
            if key_type == "hash":
                client.hset(key, mapping=value)
            elif key_type == "zset":
                client.zadd(key, value)
            else:
                client.set(key, value)


def test_fingerprints_are_unchanged():
    definition = load_definition(DEFINITION)
    fingerprints = {policy: definition.with_options(policy=policy).fingerprint for policy in definition.policies}
    assert fingerprints == EXPECTED["fingerprints"]


def test_default_weights_rank_as_before():
    assert_contains(Ranker.load(DEFINITION).rank(SEARCHES), EXPECTED["rankings"]["default"])


@pytest.mark.parametrize("method", ["simulation", "classifier"])
def test_model_file_keeps_its_name_and_rankings(method, tmp_path):
    model = Model.load(FIXTURES / f"{method}.model")
    model.save(tmp_path / "copy.model")
    assert model.digest == EXPECTED["models"][method]
    assert_contains(Ranker.load(tmp_path / "copy.model").rank(SEARCHES), EXPECTED["rankings"][method])


@pytest.mark.usefixtures("stored_redis")
def test_status_reads_the_registry_lift_and_retraining_state(variables):
    expected = {key: value for key, value in EXPECTED["status"].items() if key != "traffic"}
    assert_contains(json.loads(run_command(variables, "status", "--json")), expected)
    assert expected["pinned"] and expected["held"] and expected["lift"]["model"]["holdback"] > 50


@pytest.mark.usefixtures("stored_redis")
def test_export_reads_the_journal(variables, tmp_path):
    run_command(variables, "export", tmp_path / "journal.csv")
    assert_contains(read_rows(tmp_path / "journal.csv"), read_rows(FIXTURES / "journal.csv"))


@pytest.mark.usefixtures("stored_redis")
def test_worker_serves_the_pinned_model_of_the_registry(start_worker):
    assert_serves_model_1(start_worker(DEFINITION, "--role", "rank", holdback=0, journal_window=JOURNAL_WINDOW))


def test_worker_restores_the_registry_from_the_state_directory(settings, variables, start_worker):
    (stored_directory,) = (FIXTURES / "state").iterdir()
    address_hash = hashlib.sha256(settings.redis.encode()).hexdigest()[:12]
    shutil.copytree(stored_directory, settings.state_dir / f"{settings.prefix}-{address_hash}")
    assert_serves_model_1(start_worker(DEFINITION, "--role", "rank", holdback=0))
    (entry,) = json.loads(run_command(variables, "models", "list", "--json"))
    assert_contains(entry, EXPECTED["status"]["model"] | {"state": "pinned"})


def test_worker_reads_the_served_and_control_topics(settings, variables, start_worker, tmp_path):
    worker = start_worker(DEFINITION, outcome_wait="1s", journal_window=JOURNAL_WINDOW)
    topics = msgpack.unpackb((FIXTURES / "topics.msgpack").read_bytes())
    produce_messages(settings, settings.topics.served, [value for _, value in topics["served"]])
    produce_messages(settings, settings.topics.control, [value for _, value in topics["control"]], partition=0)
    wait_until(lambda: worker.get_status()["worker"]["traffic"] == EXPECTED["status"]["traffic"] == "80%")
    wait_until(lambda: worker.get_status().get("journal", {}).get("searches") == len(topics["served"]), 60)
    wait_until(
        lambda: (retraining := worker.get_status().get("retraining", {})).get("running") or retraining.get("last")
    )

    run_command(variables, "export", tmp_path / "journal.csv")
    from_outcome_topic = ("click", "booking", "position")
    expected_rows = [
        {name: value for name, value in row.items() if name not in from_outcome_topic}
        for row in read_rows(FIXTURES / "journal.csv")
    ]
    assert_contains(read_rows(tmp_path / "journal.csv"), expected_rows)
