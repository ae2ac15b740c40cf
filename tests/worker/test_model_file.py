"""A worker with `--model FILE` and both roles."""

import json

from stream_app.client.replay import replay_log
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.redis_store import RedisStore
from tests.support.journals import HOTELS, make_fixed_model
from tests.support.services import produce_messages, read_topic, run_juggler, wait_until

AUTHORIZATION = {"Authorization": "Bearer secret"}


def test_file_model_has_private_lift_journals_pages_once_and_rolls_back(settings, variables, start_worker, tmp_path):
    model = make_fixed_model(0.9)
    model.save(tmp_path / "file.model")
    worker = start_worker("hotels", "--model", tmp_path / "file.model", outcome_wait="1s", token="secret")

    def rank_search(search):
        return json.loads(worker.request("/rank", search, AUTHORIZATION)[1])

    search = {"search_id": "paged", "items": [{"id": f"item-{number}", "utility": number} for number in range(6)]}
    first_page = rank_search(search | {"items": search["items"][:3]})
    assert first_page["model"] == model.digest
    produce_messages(settings, settings.topics.searches, [search | {"previous_items": first_page["items"]}])
    second_page = json.loads(read_topic(settings, settings.topics.ranked, 1)[0].value())
    assert second_page["items"] == [f"item-{number}" for number in (2, 1, 0, 5, 4, 3)]
    run_coroutine(replay_log(settings, HOTELS, Marketplace(items=5).generate_log(300), shown=False))

    journal = Journal(RedisStore(settings))
    wait_until(lambda: journal.get_state().searches == 301, 60)
    log = read_sample(journal, HOTELS).log
    paged = log.take([log.batch.search_ids.index("paged")])
    assert paged.batch.item_ids[paged.positions.argsort()].tolist() == second_page["items"]

    wait_until(lambda: b"\njuggler_lift_ratio{" in worker.request("/metrics", headers=AUTHORIZATION)[1])
    status, public_metrics = worker.request("/metrics")
    assert (status, b"juggler_searches_total" in public_metrics, b"lift_ratio" in public_metrics) == (200, True, False)

    assert run_juggler(variables, "models", "rollback").returncode == 0
    wait_until(lambda: rank_search(search)["arm"] == "default")
