"""A tracker's raw events go round the whole loop, from a drafted definition, on real Kafka and Redis."""

import json

import numpy as np
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.inference.drafting import infer_definition
from stream_app.datasets.log_reader import read_log
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingStore
from tests.support import tracker_events as trackers
from tests.support.closed_loop import wait_until_finalized
from tests.support.services import produce_messages, read_topic, wait_until

SEARCH_COUNT = 500


@pytest.mark.parametrize("convert_search", [trackers.to_segment_records, trackers.to_ubi_records])
def test_one_topic_of_events_is_ranked_journaled_and_trained_on(settings, start_worker, tmp_path, convert_search):
    records = list(trackers.generate_records(convert_search, search_count=SEARCH_COUNT, size=8, item_count=20))
    dump_path, definition_path = trackers.write_records(tmp_path / "dump.jsonl", records), tmp_path / "draft.toml"
    definition_path.write_text(infer_definition([dump_path], {}))
    definition, topic = parse_definition(definition_path.read_text()), settings.topics.searches
    expected = read_log(definition, dump_path)

    worker = start_worker(definition_path, topic_outcomes=topic, outcome_wait="3s", holdback="0")
    invalid = {"event": "Product List Viewed", "query_id": "bad", "properties": 1, "query_response_hit_ids": 1}
    produce_messages(settings, topic, [invalid, *records], partition=0)
    rankings = [json.loads(record.value()) for record in read_topic(settings, settings.topics.ranked, SEARCH_COUNT)]
    expected_items = zip(expected.batch.search_ids, expected.batch.item_ids.reshape(-1, 8).tolist(), strict=True)
    assert {ranking["search_id"]: ranking["items"] for ranking in rankings} == dict(expected_items)
    (dead_letter,) = read_topic(settings, settings.topics.dead_letters, 1)
    assert b"transforms.searches" in dict(dead_letter.headers())["reason"]

    store = RedisStore(settings)
    wait_until_finalized(Journal(store), SEARCH_COUNT)

    def read_complete_journal():
        log = read_sample(Journal(store), definition).log
        return log.outcomes.sum() == expected.outcomes.sum() and log.take(np.argsort(log.batch.timestamps))

    journaled = wait_until(read_complete_journal)
    assert journaled.batch.search_ids == expected.batch.search_ids
    np.testing.assert_array_equal(journaled.outcomes, expected.outcomes)
    if expected.outcome_values is not None:
        np.testing.assert_allclose(journaled.outcome_values, expected.outcome_values, rtol=1e-6)

    retraining = RetrainingStore(store)
    result = retraining.wait_for_result(retraining.request_retraining(), 240)
    assert result.version == 1, result
    ModelRegistry(store).pin_model(1)
    search = next(record for record in records if "products" in record.get("properties", {}) or "user_query" in record)
    wait_until(lambda: json.loads(worker.request("/rank?journal=false", search)[1])["arm"] == "model")
