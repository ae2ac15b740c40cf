import numpy as np
import pytest

from stream_app.local.marketplace_simulator import CATALOG_FIELDS, Marketplace
from stream_app.local.search_simulator import BOT_USER_ID, OUTLIER_MARGIN
from stream_app.local.shop_simulator import Shop


@pytest.mark.parametrize("options", [{}, {"fold": True, "exponent": 1.0}, {"cascade": True}])
def test_observed_conversion_matches_true_conversion(options):
    shop = Shop(1, hidden_std=1.0, **options)
    searches = shop.generate_searches(10_000)
    reversed_order = np.arange(300_000).reshape(-1, 30)[:, ::-1].ravel()
    expected = shop.compute_true_metrics(searches, reversed_order)["conversion"].mean(axis=0)
    observed = [shop.simulate_outcomes(searches, order).outcomes.sum() / 10_000 for order in (None, reversed_order)]
    assert observed == pytest.approx(expected, abs=0.03)


def test_bots_outliers_and_randomized_searches_have_their_fractions():
    log = Shop(2, bot_fraction=0.1, outlier_fraction=0.01).generate_log(3000, randomized_fraction=0.2)
    assert log.batch.user_ids.count(BOT_USER_ID) == pytest.approx(300, abs=50)
    assert np.mean(log.batch.items[1] == OUTLIER_MARGIN) == pytest.approx(0.01, abs=0.002)
    is_shuffled = (log.positions != log.batch.get_positions()).reshape(-1, 30).any(axis=1)
    assert is_shuffled.tolist() == log.randomized.tolist()
    assert is_shuffled.mean() == pytest.approx(0.2, abs=0.03)


def test_catalog_has_the_values_that_searches_show():
    marketplace = Marketplace(3)
    catalog = {message["id"]: message for message in marketplace.get_catalog()}
    batch = marketplace.generate_searches(3).batch
    for name in CATALOG_FIELDS:
        values = batch.items[list(marketplace.definition.items).index(name)].tolist()
        labels = batch.labels if marketplace.definition.items[name] == "category" else {}
        expected = [labels.get(value, value) if value == value else None for value in values]
        assert [catalog[item_id].get(name) for item_id in batch.item_ids] == expected
