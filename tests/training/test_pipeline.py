"""Training through the gate, on logs that break naive evaluation."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app import Ranker, train
from stream_app.batch import SearchLog
from stream_app.config.definition import Policy, PositionBiasConfig, Route
from stream_app.errors import InsufficientDataError, TrainingError
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.shop_simulator import Shop, build_shop_definition
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.messages.rankings import Arm
from stream_app.training.pipeline import train_model, train_models
from stream_app.training.training_setup import compute_training_weights, split_holdout
from tests.support.factories import make_hotels_definition


def declare_exponent(definition):
    return replace(definition, position_bias=PositionBiasConfig(exponent=0.35))


def test_cold_start_explores_and_then_promotes_a_model_that_keeps_its_floor():
    shop = Shop(1)
    log = shop.generate_live_log(6000, None, {})
    gate_result = train_model(shop.definition, log).gate_result
    assert (gate_result.status, gate_result.position_bias.source) == ("inconclusive", "bounded")
    assert gate_result.needs_exploration

    log = SearchLog.concat([log, shop.generate_live_log(14_000, None, {Arm.EXPLORE: 0.2})])
    model = train_model(shop.definition, log)
    truth = shop.evaluate_model(model, shop.generate_searches(4000))
    assert (model.gate_result.status, model.gate_result.needs_exploration) == ("promoted", False)
    assert truth["margin"] > 8
    assert truth["conversion"] > -6


@pytest.mark.parametrize(("exponent", "policy"), [(0.35, "customers"), (0.25, "margin")])
def test_order_alone_does_not_promote_on_an_assumed_bias(exponent, policy):
    shop = Shop(2, exponent=exponent, hidden_std=1.0, definition=build_shop_definition(policy, floor="0%"))
    model = train_model(shop.definition, shop.generate_log(6000))
    truth, conversion = shop.evaluate_model(model, shop.generate_searches(4000)), model.gate_result.deltas[1]
    assert conversion.to_percent(conversion.low) < truth["conversion"] < conversion.to_percent(conversion.high)
    assert model.gate_result.status != "promoted" or truth["conversion"] > -1


def test_bot_moves_neither_the_model_nor_the_estimate():
    definition = declare_exponent(build_shop_definition("relevance"))
    shop = Shop(3, bot_fraction=0.1, definition=definition)
    model = train_model(definition, shop.generate_log(8000))
    assert shop.evaluate_model(model, shop.generate_searches(4000))["ndcg"] > -1
    assert model.gate_result.deltas[0].to_percent(model.gate_result.deltas[0].low) < 1


def test_outliers_in_training_set_and_holdout_do_not_reject_a_sound_model():
    shop = Shop(4, definition=declare_exponent(build_shop_definition()))
    log = shop.generate_log(10_000)
    log.batch.items[1, np.flatnonzero(log.outcomes[0])[[5, 50, -50, -5]]] = 999_999, 1e300, 999_999, 1e300
    model = train_model(shop.definition, log)
    truth, margin = shop.evaluate_model(model, shop.generate_searches(4000)), model.gate_result.deltas[2]
    assert model.gate_result.status == "promoted"
    assert margin.to_percent() == pytest.approx(truth["margin"], abs=6)
    assert model.value_bounds["margin"][1] < 200


def test_holdout_is_bounded_in_time_and_recent_searches_weigh_more():
    log = Shop(item_count=2, interval_seconds=14 * 86_400 / 168_000).generate_log(168_000)
    training_set, holdout = split_holdout(log)
    assert np.ptp(holdout.batch.timestamps) == pytest.approx(86_400, rel=0.01)
    weights = compute_training_weights(training_set)
    assert weights[-1000:].mean() > 1.9 * weights[:1000].mean()


def test_after_a_shift_in_preferences_training_uses_the_recent_window():
    marketplace = Marketplace(5, items=12, definition=make_hotels_definition("IV"))
    old_log = marketplace.generate_log(15_000)
    marketplace.shift_preferences()
    model = train_model(marketplace.definition, SearchLog.concat([old_log, marketplace.generate_log(5000)]))
    assert model.search_count == 3500
    assert marketplace.evaluate_model(model, marketplace.generate_searches(2000))["ndcg"] > 4


def test_policies_share_one_relevance_model_and_fail_alone():
    definition = declare_exponent(build_shop_definition())
    infeasible = Policy(improve=["price"], floors={"conversion": "90%"})
    definition = replace(definition, policies=definition.policies | {"infeasible": infeasible})
    definitions = [definition.with_options(policy=policy) for policy in ("margin", "infeasible", "customers")]
    first, error, second = train_models(definitions, Shop(6).generate_log(800))
    assert isinstance(error, TrainingError)
    assert (first.definition.policy, second.definition.policy) == ("margin", "customers")
    assert first.relevance_model == second.relevance_model


def test_metric_whose_top_k_misses_many_outcomes_gets_a_note():
    shop = Shop(7, exponent=0.1)
    log = shop.generate_log(500)
    assert train_model(shop.definition, log).notes == []
    notes = train_model(replace(shop.definition, top_k=10), log).notes
    assert [(note.split()[0], note.split()[-1]) for note in notes] == [("margin", "30."), ("conversion", "30.")]


def test_searches_of_a_skip_route_are_left_out():
    definition = replace(make_hotels_definition("III"), routes=[Route(when={"destination_type": "city"}, skip=True)])
    log = Marketplace(8, items=10).generate_log(400)
    kept_count = sum(log.batch.labels[code] != "city" for code in log.batch.context[2])
    model = train_model(definition, log)
    assert model.search_count + model.gate_result.search_count == kept_count < 400


def test_small_log_is_refused_with_its_counts():
    marketplace = Marketplace()
    with pytest.raises(InsufficientDataError, match=r"found 3 searches, \d of them with an outcome; .* at least 100"):
        train_model(marketplace.definition, marketplace.generate_log(3))
    log = marketplace.generate_log(500)
    log.outcomes[:] = False
    with pytest.raises(InsufficientDataError, match="found 500 searches, 0 of them"):
        train_model(marketplace.definition, log)


def test_same_log_and_seed_give_the_same_model_in_any_message_order(tmp_path):
    definition, log = make_hotels_definition(), Marketplace(7).generate_log(400)
    messages = [*build_search_messages(definition, log.batch), *build_outcome_messages(definition, log)]
    model = train("hotels", messages, policy="III", out=tmp_path / "m")
    assert Ranker.load(tmp_path / "m").name == model.digest == train("hotels", messages[::-1], policy="III").digest
    assert (model.search_count, model.gate_result.search_count) == (400, 120)
