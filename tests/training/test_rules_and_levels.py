"""Training optimizes, and the gate evaluates, the rankings that are served under rules and level floors."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app import Ranker
from stream_app.config.definition import CapRule, DemotionRule, Metric, Policy, Route, Rules
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.coercion import encode_category
from stream_app.training.pipeline import train_model
from tests.support.factories import make_hotels_definition


def test_every_objective_rises_under_all_three_rules_as_training_expects():
    demote, caps = DemotionRule(field="penalty", equals=-0.5), CapRule(field="market", max=3, top_k=5)
    definition = replace(make_hotels_definition(), top_k=10, rules=Rules(demote=(demote,), caps=(caps,), max_move=5))
    marketplace = Marketplace(1, items=20, definition=definition)
    model = train_model(definition, marketplace.generate_live_log(4000, None, {}))
    searches = marketplace.generate_searches(4000)
    truth = marketplace.compute_true_metrics(searches, Ranker(definition, model).rank_batch(searches.batch).order)
    assert model.gate_result.status == "promoted"
    for delta in model.gate_result.deltas[: len(definition.objectives)]:
        true_change = np.diff(truth[delta.metric]).mean()
        assert true_change > 0
        if delta.basis == "exact":
            assert true_change == pytest.approx(delta.change, abs=delta.high - delta.low)
            assert true_change == pytest.approx(model.diagnostics.expected_deltas[delta.metric], rel=0.25)


def make_new_items_definition(**keys):
    hotels = make_hotels_definition()
    return replace(
        hotels,
        top_k=10,
        items=hotels.items | {"is_new": "number"},
        metrics=hotels.metrics | {"new": Metric(kind="average", field="is_new")},
        **keys,
    )


@pytest.mark.parametrize("level", [0.08, 0.12])
def test_level_floor_holds_after_the_fraction_of_new_items_halves(level):
    definition = make_new_items_definition(
        policies={"VI": Policy(improve=["ndcg", "margin"], floors={"new": f">= {level}"})},
    )
    marketplace = Marketplace(2, items=25, definition=definition)
    model = train_model(definition, marketplace.generate_log(2000))
    delta = next(delta for delta in model.gate_result.deltas if delta.metric == "new")
    assert delta.default + delta.change > level - 0.01
    assert model.gate_result.status != "rejected"
    ranker, searches = Ranker(definition, model, track_levels=True), marketplace.generate_searches(6000)
    batch, half = searches.batch, searches.batch.offsets[3000]
    batch.items[-1, half:] *= np.random.default_rng(0).random(len(batch.item_ids) - half) < 0.5
    orders = [ranker.rank_batch(batch.slice(start, start + 100)).order + 25 * start for start in range(0, 6000, 100)]
    levels = marketplace.compute_true_metrics(searches, np.concatenate(orders))["new"][:, 1]
    assert levels[:3000].mean() > level - 0.005
    assert levels[4000:].mean() == pytest.approx(level, abs=0.01)


def test_routed_policy_keeps_its_floor_on_its_own_searches():
    definition = make_new_items_definition(
        policies={"VI": Policy(improve=["margin"], floors={"new": ">= 0.08", "ndcg": "-90%"})},
        routes=[Route(when={"destination_type": "beach"}, policy="VI")],
    )
    log = Marketplace(2, items=25, definition=definition).generate_log(3000)
    batch = log.batch
    is_routed = batch.context[list(definition.context).index("destination_type")] == encode_category("beach")
    batch.items[-1] *= ~is_routed.repeat(batch.sizes) | (np.random.default_rng(0).random(len(batch.item_ids)) < 0.5)
    assert train_model(definition, log).gate_result.search_count == 900  # as the default policy, it serves them all
    model = train_model(definition, log, default_policy="other", refit=True)
    routed = batch.take(np.flatnonzero(is_routed))
    top_items = Ranker(definition, model).rank_batch(routed).order.reshape(-1, 25)[:, :10]
    assert np.average(routed.items[-1, top_items].mean(axis=0), weights=1 / np.log2(np.arange(2, 12))) > 0.07
    assert model.gate_result.search_count == is_routed[-900:].sum()
