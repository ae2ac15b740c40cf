"""The whole loop, through real workers and the command line."""

import csv
import dataclasses
import json
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stream_app.client.replay import replay_log
from stream_app.config.definition_loader import load_definition, read_presets
from stream_app.datasets.log_reader import read_log
from stream_app.feedback.publishing import load_active_model, publish_model
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.services import Redis
from stream_app.messages.message_builder import build_search_messages
from stream_app.ranking.ranker import Ranker
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingStore
from tests.support.closed_loop import ClosedLoop, wait_until_finalized
from tests.support.journals import HOTELS, assert_same_log, extract_outcomes, make_fixed_model
from tests.support.services import is_alive, produce_messages, read_topic, run_juggler, wait_until


@pytest.fixture
def run_command(variables):
    def run(*arguments, exit_code=0):
        result = run_juggler(variables, *arguments)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result.stdout or result.stderr

    return run


def retrain_and_wait(settings):
    retraining_store = RetrainingStore(RedisStore(settings))
    return retraining_store.wait_for_result(retraining_store.request_retraining(), 300)


def test_worker_without_a_model_comes_to_serve_a_truly_better_one(settings, start_worker, run_command, tmp_path):
    assert "No worker has run" in run_command("models", "rollback", exit_code=1)
    worker = start_worker("hotels", outcome_wait="1s", holdback="0.5")
    marketplace, journal = Marketplace(), Journal(RedisStore(settings))
    log = marketplace.generate_log(4000)
    run_coroutine(replay_log(settings, HOTELS, log))
    wait_until_finalized(journal, len(log))
    run_command("export", tmp_path / "journal.parquet")
    assert_same_log(read_log(HOTELS, tmp_path / "journal.parquet"), log)

    produce_messages(settings, settings.topics.control, [b"junk", {"action": "retrain"}])
    pid = wait_until(lambda: re.search(r"Retraining in process (\d+)", worker.log_path.read_text()))[1]
    psutil.Process(int(pid)).kill()
    assert wait_until(lambda: worker.get_status().get("retraining", {}).get("last"))["reason"].count("killed")
    result = retrain_and_wait(settings)
    assert (result.version, result.status) == (1, "promoted"), result

    wait_until(lambda: worker.get_status()["worker"]["model"] == "1")
    searches, ranker = marketplace.generate_searches(2000), Ranker(HOTELS, load_active_model(settings, HOTELS))
    true_metrics = marketplace.compute_true_metrics(searches, ranker.rank_batch(searches.batch).order)
    assert all(values[:, 1].mean() > values[:, 0].mean() for values in true_metrics.values())
    run_coroutine(replay_log(settings, HOTELS, marketplace.simulate_outcomes(searches)))
    wait_until_finalized(journal, 6000)
    lift = json.loads(run_command("status", "--json"))["lift"]["model"]
    assert lift["searches"] + lift["holdback"] == 2000
    assert json.loads(run_command("models", "list", "--json"))[0]["state"] == "in service"
    assert "95% interval" in run_command("models", "show", "--out", tmp_path / "exported.model")
    assert Ranker.load(tmp_path / "exported.model").model.digest == ranker.model.digest

    assert "Default weights are active" in run_command("models", "rollback")
    assert "Model 1 is active" in run_command("models", "pin", 1)
    children = psutil.Process(worker.process.pid).children(recursive=True)
    assert worker.stop() == 0
    wait_until(lambda: not any(map(is_alive, children)))


def test_model_that_harms_the_policy_is_rejected_with_its_reason(settings, start_worker, run_command, tmp_path):
    # The paper's method trades price for margin.
    (tmp_path / "paper.toml").write_text('method = "classifier"\n' + read_presets()["hotels"])
    worker = start_worker(tmp_path / "paper.toml", outcome_wait="1s")
    run_coroutine(replay_log(settings, HOTELS, Marketplace().generate_log(1500)))
    wait_until_finalized(Journal(RedisStore(settings)), 1500)
    assert re.search("Model 1 is rejected.*price", run_command("retrain", "--wait", exit_code=3))
    assert worker.get_status()["worker"]["model"] is None


def test_experiment_splits_users_finds_the_better_policy_and_rolls_back_one(
    settings, start_worker, run_command, tmp_path
):
    # Policy I serves a model that inverts the ranking. It is pinned, so that the guardrail does not end the test.
    registry, journal = ModelRegistry(RedisStore(settings)), Journal(RedisStore(settings))
    publish_model(settings, make_fixed_model(1.0))
    publish_model(settings, make_fixed_model(1.0, definition=HOTELS.with_options(policy="I"), utility=-1.0))
    registry.pin_model(2)
    worker = start_worker("hotels", outcome_wait="10s", holdback="0.2")
    assert "80%" in run_command("experiment", "start", "spring", "VI=50%", "I=30%", exit_code=1)
    assert "ndcg decides" in run_command("experiment", "start", "spring", "VI=60%", "I=40%")

    def list_served_models():
        messages = ({"search_id": "probe", "user_id": f"probe-{n}", "items": [{"id": "a"}]} for n in range(20))
        rankings = (json.loads(worker.request("/rank?journal=false", message)[1]) for message in messages)
        return {(ranking["policy"], ranking["model"]) for ranking in rankings}

    wait_until(lambda: list_served_models() == {("VI", "1"), ("I", "2")})
    variants_by_user = defaultdict(set)
    with ClosedLoop.open(settings, Marketplace(items=12, user_count=3000)) as loop:
        for _ in range(8):
            searches, rankings, _ = loop.serve_searches(500)
            for user_id, ranking in zip(searches.batch.user_ids, rankings, strict=True):
                variants_by_user[user_id or ranking["search_id"]].add(
                    "holdback" if ranking["arm"] == "holdback" else ranking["policy"]
                )
    assert {len(variants) for variants in variants_by_user.values()} == {1}
    user_counts = Counter(variants.pop() for variants in variants_by_user.values())
    shares = {variant: count / user_counts.total() for variant, count in user_counts.items()}
    assert shares == pytest.approx({"VI": 0.48, "I": 0.32, "holdback": 0.2}, abs=0.04)

    wait_until_finalized(journal, 4000)
    result = json.loads(run_command("experiment", "show", "--json"))
    assert (result["winner"], sum(result["searches"].values()), result["problems"]) == ("VI", 4000, [])
    lifts = {
        (comparison["policy"], comparison["baseline"]): comparison["lift"]["metrics"][0]
        for comparison in result["comparisons"]
    }
    assert lifts["VI", "holdback"]["low"] < 0 < lifts["VI", "holdback"]["high"]
    assert lifts["I", "holdback"]["high"] < 0
    assert "destination_type = beach" in run_command("experiment", "show", "--by", "destination_type")
    run_command("export", tmp_path / "journal.csv")
    with (tmp_path / "journal.csv").open() as file:
        assert {(row["policy"], row["model"]) for row in csv.DictReader(file)} == {("VI", "1"), ("I", "2")}

    assert "for the policy I" in run_command("models", "rollback", "--policy", "I")
    wait_until(lambda: list_served_models() == {("VI", "1"), ("I", None)})
    assert "Winner: VI" in run_command("experiment", "stop")
    wait_until(lambda: list_served_models() == {("VI", "1")})


def test_guardrail_replaces_a_harmful_model_file_with_default_weights(settings, start_worker, tmp_path):
    make_fixed_model(1.0, utility=-1.0).save(tmp_path / "inverted.model")
    worker = start_worker("hotels", "--model", tmp_path / "inverted.model", outcome_wait="10s", holdback="0.5")
    with ClosedLoop.open(settings, Marketplace(items=12)) as loop:
        for _ in range(5):
            loop.serve_searches(500)
        wait_until(lambda: worker.get_status()["worker"]["model"] is None, 120)
        assert {ranking["arm"] for ranking in loop.serve_searches(50)[1]} == {"default"}
    assert "Rolled back from model file" in worker.log_path.read_text()
    wait_until(lambda: "floor_broken" in json.dumps(worker.get_status()))


def test_order_without_a_search_id_is_credited_on_the_topics(settings, start_worker, run_command, tmp_path):
    start_worker("hotels", outcome_wait="2s")
    searches = [
        {"search_id": f"s{n}", "user_id": "ann", "items": [{"id": item_id} for item_id in item_ids]}
        for n, item_ids in enumerate(["ab", "ac", "cd"])
    ]
    for count, search in enumerate(searches, 1):
        produce_messages(settings, settings.topics.searches, [search])
        read_topic(settings, settings.topics.ranked, count)
    journal = Journal(RedisStore(settings))
    wait_until_finalized(journal, 3)
    produce_messages(
        settings, settings.topics.outcomes, [{"user_id": "ann", "item_id": "a", "type": "booking", "value": 41.5}]
    )
    wait_until(lambda: journal.get_state().outcomes["joined"], 60)
    run_command("export", tmp_path / "journal.csv")
    log = read_log(load_definition("hotels"), tmp_path / "journal.csv")
    assert log.batch.search_ids == ["s0", "s1", "s2"]
    assert (log.outcomes[1].nonzero()[0].tolist(), log.outcome_values[1, 2]) == ([2], 41.5)
    assert log.batch.timestamps == pytest.approx(time.time(), abs=300)  # the time of receipt


def test_each_ranking_across_swaps_is_that_of_the_model_it_names(settings, start_worker):
    workers = [start_worker("hotels", "--role", "rank", holdback="0", wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_ready()
    log, rankers = Marketplace(items=12).generate_log(4000), {None: Ranker(HOTELS)}
    with ThreadPoolExecutor() as pool:
        replay = pool.submit(run_coroutine, replay_log(settings, HOTELS, log, rate=700))
        for weight in (0.3, 0.7, 1.5):
            time.sleep(1)
            model_name = str(publish_model(settings, make_fixed_model(weight)).version)
            rankers[model_name] = Ranker(HOTELS, make_fixed_model(weight), model_name)
        replay.result()
    searches, rankings = {search["search_id"]: search for search in build_search_messages(HOTELS, log.batch)}, {}

    def are_all_ranked():
        messages = (json.loads(message.value()) for message in read_topic(settings, settings.topics.ranked))
        rankings.update((ranking["search_id"], ranking) for ranking in messages)
        return rankings.keys() == searches.keys()

    wait_until(are_all_ranked, 90)
    assert all(
        ranking == rankers[ranking["model"]].rank(searches[search_id]) for search_id, ranking in rankings.items()
    )
    assert len({ranking["model"] for ranking in rankings.values()}) > 1
    wait_until(lambda: {worker.get_status()["worker"]["model"] for worker in workers} == {"3"})


def test_outcomes_of_several_topics_survive_a_killed_and_a_full_redis(settings, start_worker, group):
    redis = Redis(group, "--appendonly", "yes")
    redis.start()
    store = RedisStore(dataclasses.replace(settings, redis=redis.url))
    topics = {"click": f"{settings.prefix}.clicks", "booking": f"{settings.prefix}.orders"}
    outcome_topics = ",".join(f"{topic}={outcome_type}" for outcome_type, topic in topics.items())
    start_worker("hotels", redis=redis.url, outcome_wait="1s", outcome_topics=outcome_topics)
    log, journal = Marketplace(items=8).generate_log(300), Journal(store)

    def produce_log(chunk):
        for outcome_type, topic in topics.items():
            outcomes = [outcome for outcome in extract_outcomes(chunk) if outcome.type == outcome_type] * 2
            produce_messages(
                settings, topic, [{"search_id": outcome.search_id, "item_id": outcome.item_id} for outcome in outcomes]
            )
        produce_messages(settings, settings.topics.searches, build_search_messages(HOTELS, chunk.batch))

    produce_log(log.slice(0, 100))
    wait_until(lambda: journal.get_state().waiting or journal.get_state().searches, 90)
    redis.kill()
    produce_log(log.slice(100, 200))
    read_topic(settings, settings.topics.ranked, 200)
    redis.command += ["--maxmemory", "1"]
    redis.start()
    produce_log(log.slice(200, 300))
    produce_messages(settings, settings.topics.outcomes, [None, b"{", {"search_id": 1, "item_id": 2, "type": "wink"}])
    read_topic(settings, settings.topics.ranked, 300)
    time.sleep(1)
    with store.open_client() as client:
        client.config_set("maxmemory", 0)
    wait_until_finalized(journal, 300)
    assert_same_log(read_sample(journal, HOTELS).log, log)
    assert (journal.get_state().outcomes["joined"], journal.get_state().outcomes["invalid"]) == (log.outcomes.sum(), 3)
