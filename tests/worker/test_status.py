"""The installation's status from a real Redis, as the terminal and Prometheus show it."""

import time

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from stream_app.cli.status_output import print_status
from stream_app.config.definition import Policy, Route
from stream_app.experiment.policy_experiment import build_experiment
from stream_app.feedback.publishing import publish_model
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.rankings import Arm
from stream_app.ranking.ranker import Ranker
from stream_app.reporting.status import InstallationStatus
from stream_app.reporting.worker_status import DriftStatus, ServedPolicy
from stream_app.runtime.problem import Problem
from stream_app.serving.stats import WorkerStats
from stream_app.storage.journal import Journal
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import TrafficAllocation
from stream_app.worker.prometheus import render_prometheus_metrics
from stream_app.worker.status import read_installation_status
from stream_app.worker.status_store import WorkerStatusStore
from tests.support.journals import HOTELS, extract_outcomes, finalize_journal, make_fixed_model, make_served_records
from tests.support.statuses import make_worker_status


def make_worker(definition, models=None, **fields):
    """Return the report of a worker of `definition` that serves `models`, by policy."""
    models = {definition.policy: None} | (models or {})
    policies = {
        name: ServedPolicy(fingerprint=definition.with_options(policy=name).fingerprint, model=model)
        for name, model in models.items()
    }
    return make_worker_status(policy=definition.policy, model=models[definition.policy], policies=policies, **fields)


def journal_traffic(store, ranker, arms, allocation, *, seed=0, bot_fraction=0.0, **options):
    marketplace, journal = Marketplace(seed, items=12, bot_fraction=bot_fraction), Journal(store)
    searches = marketplace.generate_searches(len(arms))
    records, order = make_served_records(searches.batch, ranker, arms=arms, allocation=allocation, **options)
    journal.add_searches(records)
    journal.add_outcomes(extract_outcomes(marketplace.simulate_outcomes(searches, order)), time.time())
    finalize_journal(store, journal, definition=ranker.definition)


def scrape_samples(status, **options):
    text = render_prometheus_metrics(status, WorkerStats(), **options).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_broken_floor_skewed_split_and_bot_are_problems_everywhere(settings, capsys):
    store = RedisStore(settings)
    policy = Policy(improve=["margin"], floors={"price": -0.01})
    definition = replace(HOTELS, top_k=8, policy="greedy", policies={"greedy": policy})
    model = make_fixed_model(20.0, definition=definition)
    publish_model(settings, model)
    ModelRegistry(store).pin_model(definition=definition)
    arms = np.resize([Arm.MODEL, Arm.HOLDBACK], 3000)
    journal_traffic(store, Ranker(definition, model, "1"), arms, TrafficAllocation(1.0, 0.1, 0.0), bot_fraction=0.2)
    worker = make_worker(definition, {"greedy": "1"})
    status = read_installation_status(settings, definition, worker=worker)

    codes = {"floor_broken", "sample_ratio_mismatch", "heavy_user"}
    assert {problem.code for problem in status.summary.problems} >= codes
    assert (status.summary.health, status.summary.problems[0].code) == ("critical", "floor_broken")
    assert "juggler models unpin" in status.summary.next_step
    print_status(status)
    output = capsys.readouterr().out
    assert all(problem.message in output for problem in status.summary.problems)
    samples = scrape_samples(status, include_lift=True)
    assert {sample.labels["code"] for sample in samples if sample.name == "juggler_problem"} >= codes
    lifts = {sample.labels["metric"]: sample.value for sample in samples if sample.labels.get("bound") == "estimate"}
    assert lifts["ndcg"] == status.lift.model.metrics[0].relative
    assert "juggler_lift_ratio" not in {sample.name for sample in scrape_samples(status, include_lift=False)}
    assert msgspec.json.decode(msgspec.json.encode(status), type=InstallationStatus).summary == status.summary


def test_exploration_shows_its_traffic_and_its_cost(settings, capsys):
    store = RedisStore(settings)
    ModelRegistry(store).register_definition(HOTELS)
    ModelRegistry(store).set_exploration(HOTELS, True)
    journal_traffic(
        store,
        Ranker(HOTELS),
        np.resize([Arm.EXPLORE, Arm.MODEL, Arm.MODEL, Arm.MODEL], 2000),
        TrafficAllocation(1.0, 0.0, 0.25),
    )
    status = read_installation_status(settings, worker=make_worker(HOTELS, explore_fraction=0.05, holdback=0))

    assert {traffic_slice.arm: traffic_slice.fraction for traffic_slice in status.summary.slices} == pytest.approx(
        {"default": 0.95, "explore": 0.05}
    )
    assert (status.exploration.active, status.exploration.searches) == (True, 500)
    (row,) = status.exploration.cost_rows
    assert f"so {row.amounts[0] / 4:+.2f}% of".replace("-", "−") in status.exploration.cost
    assert "exploration" in status.summary.next_step
    print_status(status)
    assert status.exploration.cost in capsys.readouterr().out


def test_each_routed_policy_has_its_own_status(settings):
    definition = replace(HOTELS, routes=[Route(when={"country": ["DE", "AT"]}, policy="III")])
    ModelRegistry(RedisStore(settings)).register_definition(definition)
    publish_model(settings, make_fixed_model(0.5, definition=definition.with_options(policy="III")))
    status = read_installation_status(settings, worker=make_worker(definition, {"III": "1"}))

    assert {name: policy.serving for name, policy in status.policies.items()} == {
        "VI": "default weights",
        "III": "model 1",
    }
    assert (status.model, status.model_states) == (None, {1: "active"})
    (route,) = status.summary.routes
    assert (route.condition, route.description) == ("country is DE or AT", "policy III, by model 1")

    ModelRegistry(RedisStore(settings)).record_policy_request(definition.with_options(policy="II"))
    worker = make_worker(definition, {"III": "1"}, traffic="5%", traffic_fraction=0.05)
    requested, route = read_installation_status(settings, worker=worker).summary.routes
    assert requested.condition == "the search's own policy is II"
    assert route.description == "policy III, by model 1, for the 5% of users who are re-ranked"


def test_experiment_whose_policy_was_removed_is_a_problem(settings):
    registry = ModelRegistry(RedisStore(settings))
    registry.start_experiment(build_experiment(HOTELS, "spring", {"III": 0.5, "IV": 0.5}, None, time.time()))
    edited = replace(HOTELS, policies={name: HOTELS.policies[name] for name in ("VI", "III")})
    registry.register_definition(edited)
    summary = read_installation_status(settings, worker=make_worker(edited, {"III": None})).summary

    assert [problem.code for problem in summary.problems] == ["experiment_policy_missing"]
    assert summary.slices[1].description == "policy VI, by default weights"


@pytest.mark.parametrize(
    ("traffic", "gate_status", "expected"),
    [
        ("shadow", "inconclusive", "`juggler traffic 25%`"),
        ("100%", "inconclusive", "JUGGLER_EXPLORE"),
        ("shadow", "promoted", "Start the ramp with `juggler traffic 5%`"),
    ],
)
def test_next_step_is_not_to_wait_for_what_cannot_happen(settings, traffic, gate_status, expected):
    store, model, has_passed = RedisStore(settings), make_fixed_model(0.5), gate_status == "promoted"
    ModelRegistry(store).register_definition(HOTELS)
    gate_result = replace(model.gate_result, status=gate_status, needs_exploration=not has_passed)
    publish_model(settings, replace(model, gate_result=gate_result))
    journal_traffic(store, Ranker(HOTELS), [Arm.OFF] * 100, TrafficAllocation(0.0, 0.05))
    fraction = float(traffic != "shadow")
    worker = make_worker(HOTELS, {"VI": "1" if has_passed else None}, traffic=traffic, traffic_fraction=fraction)
    assert expected in read_installation_status(settings, worker=worker).summary.next_step


def test_experiment_rows_equal_its_lift(settings):
    registry, store = ModelRegistry(RedisStore(settings)), RedisStore(settings)
    registry.register_definition(HOTELS)
    registry.start_experiment(build_experiment(HOTELS, "spring", {"III": 0.5, "IV": 0.5}, "margin", time.time()))
    for seed, (policy, compensation) in enumerate([("III", 3.0), ("IV", 0.0)]):
        model = make_fixed_model(compensation, definition=HOTELS.with_options(policy=policy))
        ranker = Ranker(model.definition, model, str(publish_model(settings, model).version))
        journal_traffic(store, ranker, [Arm.MODEL] * 1000, TrafficAllocation(1.0, 0.0), seed=seed, experiment="spring")
    status = read_installation_status(settings, worker=make_worker(HOTELS, {"III": "1", "IV": "2"}))

    comparison = status.experiment.comparisons[-1]
    (row,) = (row for row in comparison.lift_rows if row.metric == "margin")
    (lift,) = (lift for lift in comparison.lift.metrics if lift.metric == "margin")
    assert (comparison.policy, comparison.baseline, row.direction) == ("IV", "III", "worse")
    assert row.amounts == pytest.approx((lift.change, lift.low, lift.high))
    assert status.experiment.winner == "III"
    assert "juggler experiment stop" in status.summary.next_step


def test_other_workers_problems_are_listed_once(settings):
    store = RedisStore(settings)
    for worker_id, fraction in (("a", 0.4), ("b", 0.6)):
        problem = Problem("drift", f"{fraction:.0%} have drifted.", "Fix the producer.", "critical")
        drift = DriftStatus(fraction=fraction, fields={"price": fraction})
        WorkerStatusStore(store).write_report(make_worker(HOTELS, id=worker_id, diagnostics=[problem], drift=drift))
    WorkerStatusStore(store).write_report(make_worker(HOTELS, id="killed"))
    with store.open_client() as client:
        client.hset(store.build_key("status", "workers"), "time:killed", time.time() - 30)
    status = read_installation_status(settings, HOTELS)

    assert [problem.code for problem in status.summary.problems] == ["drift", "worker_silent"]
    assert (status.silent_workers, status.input.drift.fraction) == (["killed"], 0.6)
    assert status.summary.next_step == "Fix the producer."
