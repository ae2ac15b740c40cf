"""Routing, arms and served records, with a real registry and without Kafka."""

import asyncio
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition import Route
from stream_app.experiment.assignment import TrafficLevel
from stream_app.experiment.policy_experiment import Experiment
from stream_app.feedback.publishing import publish_model
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_search_messages
from stream_app.ranking.input_profile import build_input_profile
from stream_app.ranking.ranker import Ranker
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.model_watcher import ModelWatcher
from stream_app.serving.ranking_pipeline import RankingPipeline
from stream_app.serving.stats import WorkerStats
from stream_app.serving.traffic_switch import TrafficSwitch
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import INDEX, decode_served_record
from tests.support.journals import HOTELS, make_fixed_model

ROUTES = [Route(when={"country": "c-0"}, skip=True), Route(when={"country": ["c-1", "c-2"]}, policy="III")]
BATCH = Marketplace(items=8, user_count=1500).generate_searches(4000).batch
SEARCHES = list(build_search_messages(HOTELS, BATCH))


class PipelineHarness:
    def __init__(self, settings, definition=HOTELS, file_model=None):
        self.registry, self.stats = ModelRegistry(RedisStore(settings)), WorkerStats()
        self.switch = TrafficSwitch(settings, ControlFollower(settings))
        self._watcher = ModelWatcher(settings, definition, file_model, "all")
        self._pipeline = RankingPipeline(settings, definition, self._watcher, self.switch, self.stats)

    def rank_searches(self, searches=SEARCHES, traffic="100%"):
        """Return the rankings, and the served records by search id, under the registry's current state."""
        asyncio.run(self._watcher.poll_registry())
        self.switch.traffic = TrafficLevel.parse(traffic)
        decoded = self._pipeline.get_decoder(get_codec()).convert(searches)
        rankings, records = self._pipeline.rank_searches(decoded, np.full(len(searches), 1e9))
        assert [ranking.search_id for ranking in rankings] == [search["search_id"] for search in searches]
        return rankings, {key.decode(): decode_served_record(value) for key, value in records}

    def measure_arm_fractions(self, traffic="100%"):
        counts = Counter(ranking.arm for ranking in self.rank_searches(traffic=traffic)[0])
        return Counter({arm: count / len(SEARCHES) for arm, count in counts.items()})


def get_ordered_ids(record, order):
    return [record.get_item_ids()[index] for index in np.frombuffer(order, INDEX)]


def test_exploration_runs_only_while_needed_and_never_under_off_or_shadow(settings):
    harness = PipelineHarness(settings)
    assert harness.measure_arm_fractions() == {"default": 1}
    harness.registry.set_exploration(HOTELS, True)
    assert harness.measure_arm_fractions()["explore"] == pytest.approx(0.05, abs=0.012)
    assert harness.measure_arm_fractions("50%")["explore"] == pytest.approx(0.025, abs=0.01)
    assert harness.measure_arm_fractions("off") == harness.measure_arm_fractions("shadow") == {"off": 1}
    rankings, records = harness.rank_searches()
    explored = [ranking for ranking in rankings if ranking.arm == "explore"]
    assert all(get_ordered_ids(record := records[r.search_id], record.order) == r.items for r in explored)
    assert {records[ranking.search_id].arm for ranking in explored} == {"explore"}
    harness.registry.set_exploration(HOTELS, False)
    assert harness.measure_arm_fractions() == {"default": 1}


def test_worker_with_a_model_file_does_not_explore(settings):
    harness = PipelineHarness(settings, file_model=make_fixed_model(3.0))
    harness.registry.set_exploration(HOTELS, True)
    assert harness.measure_arm_fractions().keys() == {"model", "holdback"}


@pytest.mark.parametrize("traffic", ["5%", "shadow", "100%"])
def test_control_searches_are_journaled_with_the_models_order(settings, traffic):
    model = make_fixed_model(3.0)
    publish_model(settings, model)
    rankings, records = PipelineHarness(settings).rank_searches(traffic=traffic)
    control_count = 0
    for ranking, expected in zip(rankings, Ranker(HOTELS, model).rank(SEARCHES), strict=True):
        record = records[ranking.search_id]
        assert (record.arm, record.allocation.traffic) == (ranking.arm, TrafficLevel.parse(traffic).fraction)
        assert get_ordered_ids(record, record.model_order or record.order) == expected["items"]
        control_count += ranking.items != expected["items"]
    assert control_count > 50


def test_nothing_is_journaled_under_off(settings):
    assert PipelineHarness(settings).rank_searches(traffic="off")[1] == {}


def test_own_policy_wins_over_routes_and_routes_over_the_experiment(settings):
    definition = replace(HOTELS, routes=ROUTES)
    weights = {"VI": 0.4, "III": 0.6, "IV": 0.8, "I": 1.2}
    for policy, weight in weights.items():
        publish_model(settings, make_fixed_model(weight, definition=definition.with_options(policy=policy)))
    own_policies = ["I", "undeclared", *[None] * 18]
    searches = [search | {"policy": own_policies[index % 20]} for index, search in enumerate(SEARCHES)]
    harness = PipelineHarness(settings, definition)
    harness.registry.start_experiment(Experiment(name="spring", shares={"VI": 0.25, "IV": 0.75}, started_at=1.0))
    rankings, records = harness.rank_searches(searches)

    variants_by_user = {}
    for search, ranking in zip(searches, rankings, strict=True):
        country, record = search["context"]["country"], records[search["search_id"]]
        if search["policy"] == "I" or country in ("c-1", "c-2"):
            assert (ranking.policy, record.experiment) == ("I" if search["policy"] == "I" else "III", None)
        elif country == "c-0":
            assert (ranking.arm, record.arm, record.experiment) == ("skipped", "skipped", None)
            assert ranking.items == [item["id"] for item in search["items"]]
            continue
        else:
            assert record.experiment == "spring"
            assert variants_by_user.setdefault(search["user_id"], ranking.policy) == ranking.policy
        assert (record.policy, record.model) == (ranking.policy, ranking.model)
        assert ranking.weights["compensation"] == (weights[ranking.policy] if ranking.arm == "model" else 1)
    assert Counter(variants_by_user.values())["IV"] / len(variants_by_user) == pytest.approx(0.75, abs=0.04)
    assert harness.stats.repairs["unreadable", "policy"] == len(searches) // 20

    harness.registry.stop_experiment()
    assert {ranking.policy for ranking in harness.rank_searches()[0]} == {"VI", "III", None}


def test_experiment_policy_that_the_definition_lacks_gets_the_default_policy(settings):
    harness = PipelineHarness(settings)
    harness.registry.start_experiment(Experiment(name="spring", shares={"III": 0.5, "removed": 0.5}, started_at=1.0))
    records = harness.rank_searches()[1].values()
    assert {(record.policy, record.experiment) for record in records} == {("III", "spring"), ("VI", None)}


def test_later_page_is_journaled_with_its_previous_items(settings):
    previous_ids = [item["id"] for item in SEARCHES[0]["items"][-2:]]
    [ranking], records = PipelineHarness(settings).rank_searches([SEARCHES[0] | {"previous_items": previous_ids}])
    assert ranking.items[:2] == records[ranking.search_id].previous_item_ids == previous_ids


def test_drift_is_counted_and_is_a_problem_until_the_input_recovers(settings):
    model = make_fixed_model(0.5)
    publish_model(settings, replace(model, input_profile=build_input_profile(model, BATCH)))
    harness = PipelineHarness(settings)
    harness.rank_searches()
    assert harness.stats.problems == []
    drifted = [search | {"items": [item | {"utility": None} for item in search["items"]]} for search in SEARCHES[:200]]
    assert {ranking.arm for ranking in harness.rank_searches(drifted)[0]} == {"fallback", "holdback"}
    [problem] = harness.stats.problems
    assert (problem.code, "utility" in problem.message) == ("drift", True)
    assert harness.stats.counters["drifted_searches"] >= 200
    assert harness.stats.counters["model_failures"] == 0
    harness.rank_searches()
    assert harness.stats.problems == []
