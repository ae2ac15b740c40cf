"""The commands that talk to running workers."""

import json

import pytest

from stream_app.kafka.admin import topic_exists
from stream_app.kafka.clients import run_coroutine
from tests.support.plain_searches import DEFINITION, make_search, wait_for_record
from tests.support.services import produce_messages, read_topic, run_juggler


def test_traffic_switch_needs_no_redis_and_survives_restart(settings, variables, start_worker, own_redis, tmp_path):
    own_redis.kill()
    variables["redis"] = own_redis.url

    def rank_search(worker):
        ranking = json.loads(worker.request("/rank", make_search())[1])
        return ranking["arm"], ranking["items"]

    worker = start_worker(DEFINITION, "--role", "rank")
    assert rank_search(worker) == ("default", ["high", "low"])
    assert not worker.get_status()["worker"]["redis_up"]
    result = run_juggler(variables, "traffic", "off")
    assert (result.stdout, result.stderr) == ("off\n", "1 of 1 workers confirmed.\n")
    assert rank_search(worker) == ("off", ["low", "high"])
    assert worker.stop() == 0
    produce_messages(settings, settings.topics.control, [b"\xff", {"action": "traffic", "traffic": "sideways"}])
    produce_messages(settings, settings.topics.searches, [make_search("backlog")])
    start_worker(DEFINITION, "--role", "rank", state_dir=tmp_path / "empty")
    assert json.loads(wait_for_record(settings, settings.topics.ranked, "backlog").value())["arm"] == "off"

    run_juggler(variables, "traffic", "shadow")
    produce_messages(settings, settings.topics.searches, [make_search("shadowed")])
    assert json.loads(wait_for_record(settings, settings.topics.ranked, "shadowed").value())["items"] == ["low", "high"]
    wait_for_record(settings, settings.topics.served, "shadowed")
    assert b"backlog" not in [record.key() for record in read_topic(settings, settings.topics.served)]


@pytest.mark.parametrize("arguments", [("traffic", "off"), ("traffic",), ("forget", "u-1")], ids=" ".join)
def test_command_with_unused_prefix_fails_and_creates_no_topic(settings, variables, arguments):
    result = run_juggler(variables, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert settings.prefix in result.stderr
    assert not run_coroutine(topic_exists(settings, settings.topics.control))


def test_traffic_can_be_set_before_the_first_worker_with_create(variables):
    result = run_juggler(variables, "traffic", "shadow", "--create")
    assert (result.stdout, result.stderr[:19]) == ("shadow\n", "0 workers confirmed")


def test_worker_of_unrelated_definition_refuses_to_join(shared_worker):
    result = run_juggler(shared_worker.variables, "worker", "shop", "--http", "127.0.0.1:0")
    assert result.returncode == 1
    assert "'plain'" in result.stderr
    assert "--rename" in result.stderr


def test_replayed_log_is_ranked_as_the_rank_command_prints_it(variables, start_worker, tmp_path):
    variables |= {"format": "msgpack", "topic_ranked": f"{variables['prefix']}-rankings"}
    log_path = tmp_path / "log.csv"
    rows = [f"{s},{i},{i + 1},,{(s + i) % 3},9,x,{int(i == 1)}" for s in range(40) for i in range(3)]
    log_path.write_text("\n".join(["search_id,item_id,position,check_in,score,price,area,click", *rows]))
    assert "40 searches" in run_juggler(variables, "replay", DEFINITION, log_path, "--rate", 400).stdout
    start_worker(DEFINITION, "--role", "rank")
    lines = run_juggler(variables, "tail", "--count", 40).stdout.splitlines()
    assert len(lines) == 40
    assert sorted(lines) == sorted(run_juggler(variables, "rank", DEFINITION, log_path).stdout.splitlines())
    outcomes = map(json.loads, run_juggler(variables, "tail", "outcomes", "--no-follow").stdout.splitlines())
    assert [outcome for outcome in outcomes if outcome["search_id"] == "7"] == [
        {"search_id": "7", "shown": ["0", "1", "2"]},
        {"search_id": "7", "item_id": "1", "type": "click"},
    ]
