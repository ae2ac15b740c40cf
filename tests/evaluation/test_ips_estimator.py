import numpy as np
import pytest

from stream_app.evaluation.ips_estimator import EvaluationResult, evaluate_models
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.shop_simulator import Shop
from stream_app.messages.rankings import Arm
from stream_app.training.training_setup import build_training_setup, split_holdout
from tests.support.factories import get_simulated_dataset, get_trained_model


def order_by_price(batch):
    return np.lexsort((-batch.items[0], batch.get_search_indices()))


def evaluate_price_order(shop, log):
    setup = build_training_setup(shop.definition, *split_holdout(log), estimate_position_bias(shop.definition, log))
    return setup.evaluate(shop.definition, [order_by_price])


@pytest.mark.parametrize("served_by_model", [False, True])
def test_ndcg_interval_covers_the_truth_and_naive_ndcg_does_not(served_by_model):
    marketplace, _, relevance_model, searches = get_simulated_dataset()
    model = get_trained_model("VI")
    logging_marketplace = Marketplace(6, definition=model.definition)
    log = logging_marketplace.generate_live_log(8000, model if served_by_model else None, {Arm.HOLDBACK: 0.2})
    position_bias = estimate_position_bias(model.definition, log)
    result = evaluate_models(model.definition, relevance_model, log, [model], position_bias, model.value_bounds)
    estimate, *_, naive = result.compute_deltas()
    truth = marketplace.evaluate_model(model, searches)["ndcg"]
    assert truth - 10 < estimate.to_percent(estimate.low) < truth < estimate.to_percent(estimate.high) < truth + 10
    assert abs(naive.to_percent() - truth) > 8


@pytest.mark.parametrize(("exponent", "randomized_fraction"), [(0.1, 0), (1.0, 0), (0.1, 0.15)])
def test_interval_includes_position_bias_uncertainty(exponent, randomized_fraction):
    shop = Shop(1, exponent=exponent)
    result = evaluate_price_order(shop, shop.generate_log(8000, randomized_fraction=randomized_fraction))
    searches = shop.generate_searches(4000)
    truth = shop.compute_true_changes(searches, order_by_price(searches.batch))["conversion"]
    delta, sampling_only = (result.compute_deltas(with_position_bias=flag)[1] for flag in (True, False))
    assert delta.to_percent(delta.low) < truth < delta.to_percent(delta.high)
    assert delta.high - delta.low > 1.1 * (sampling_only.high - sampling_only.low)


def test_take_concat_and_select_columns_keep_the_deltas():
    shop = Shop(2)
    result = evaluate_price_order(shop, shop.generate_log(1000))
    halves = [result.take(range(100)), result.take(range(100, 300))]
    assert EvaluationResult.concat(halves).compute_deltas() == result.compute_deltas()
    assert result.select_columns([1, 0]).compute_deltas() == result.compute_deltas(0, baseline_column=1)
