import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.batch import SearchLog
from stream_app.config.definition import PositionBiasConfig
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.local.shop_simulator import Shop, build_shop_definition
from stream_app.messages.rankings import Arm

SCORED = build_shop_definition(with_score=True)
SCORE_ROW = list(SCORED.items).index("score")


def assert_measured(shop, log, source, max_width):
    summary = estimate_position_bias(shop.definition, log).summary
    assert summary.source == source
    assert summary.low <= shop.options.exponent <= summary.high < summary.low + max_width


@pytest.mark.parametrize("exponent", [0.1, 1.3])
def test_order_alone_gives_bounds_from_zero(exponent):
    shop = Shop(1, exponent=exponent, hidden_std=1.0)
    summary = estimate_position_bias(shop.definition, shop.generate_log(3000)).summary
    assert (summary.source, summary.low) == ("bounded", 0)
    assert exponent + 0.3 < summary.high < exponent + 1.2


def test_declared_exponent_is_exact():
    definition = replace(SCORED, position_bias=PositionBiasConfig(exponent=0.45))
    estimate = estimate_position_bias(definition, Shop(definition=SCORED).generate_log(200))
    assert (estimate.summary.source, estimate.summary.low, estimate.summary.high) == ("declared", 0.45, 0.45)
    assert estimate.curve.get_examination(np.array([10])) == pytest.approx(10**-0.45)


@pytest.mark.parametrize("exponent", [0.2, 1.0])
def test_shuffled_searches_identify_the_exponent(exponent):
    shop = Shop(2, exponent=exponent, hidden_std=1.0)
    assert_measured(shop, shop.generate_log(6000, randomized_fraction=0.3), "randomized", 0.25)


def test_explore_arm_identifies_the_exponent():
    shop = Shop(3, exponent=0.5, hidden_std=1.0)
    logs = [shop.generate_live_log(8000, None, {Arm.EXPLORE: fraction}) for fraction in (0, 0.3)]
    assert_measured(shop, SearchLog.concat(logs), "randomized", 0.2)


def test_model_and_holdback_arms_identify_the_exponent_through_a_ramp():
    shop, logs, random = Shop(4, exponent=0.5, hidden_std=1.0), [], np.random.default_rng(0)
    for model_fraction in (0.1, 0.9):
        searches = shop.generate_searches(4000)
        batch, in_model_arm = searches.batch, random.random(4000) < model_fraction
        model_order = np.lexsort((-batch.items[1], batch.get_search_indices()))
        log = shop.simulate_outcomes(searches, np.where(in_model_arm.repeat(30), model_order, np.arange(120_000)))
        log.arms = np.where(in_model_arm, Arm.MODEL, Arm.HOLDBACK).astype(np.uint8)
        log.model_positions = batch.get_positions(model_order)
        logs.append(log)
    assert_measured(shop, SearchLog.concat(logs), "randomized", 0.2)


@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_score_that_reproduces_the_order_identifies_the_exponent(transform):
    shop = Shop(5, exponent=0.35, hidden_std=1.0, definition=SCORED)
    log = shop.generate_log(8000)
    log.batch.items[SCORE_ROW] = transform(log.batch.items[SCORE_ROW])
    assert_measured(shop, log, "score", 0.3)


@pytest.mark.parametrize(
    "corrupt_score",
    [
        lambda score, positions: score + 0.1 * np.random.default_rng(0).standard_normal(len(score)),
        lambda score, positions: 1 / positions,
        lambda score, positions: score.round(),
    ],
    ids=["approximate", "derived from position", "mostly tied"],
)
def test_score_that_does_not_decide_the_order_gives_bounds(corrupt_score):
    log = Shop(6, hidden_std=1.0, definition=SCORED).generate_log(3000)
    log.batch.items[SCORE_ROW] = corrupt_score(log.batch.items[SCORE_ROW], log.positions)
    assert estimate_position_bias(SCORED, log).summary.source == "bounded"


def test_curve_has_the_fold():
    shop, positions = Shop(7, fold=True), np.array([3, 10, 11, 25])
    curve = estimate_position_bias(shop.definition, shop.generate_log(10_000, randomized_fraction=0.3)).curve
    assert curve.get_examination(positions) == pytest.approx(shop.get_examination(positions), rel=0.25)


def test_bot_does_not_move_the_estimate():
    shop = Shop(8, bot_fraction=0.1)
    assert_measured(shop, shop.generate_log(6000, randomized_fraction=0.3), "randomized", 0.2)
