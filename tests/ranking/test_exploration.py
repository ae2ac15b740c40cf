import numpy as np
import pytest

from stream_app.local.shop_simulator import Shop
from stream_app.ranking.exploration import compute_exploration_scores


def compute_exploration_order(batch):
    scores = compute_exploration_scores(batch, np.arange(len(batch.item_ids)))
    return np.lexsort((-scores, batch.get_search_indices()))


def test_order_depends_only_on_search_id_and_default_position():
    batch = Shop().generate_searches(50).batch
    positions = batch.get_positions(compute_exploration_order(batch)).reshape(50, 30)
    single = batch.slice(7, 8)
    assert single.get_positions(compute_exploration_order(single)).tolist() == positions[7].tolist()
    assert len({tuple(row) for row in positions.tolist()}) == 50


@pytest.mark.parametrize(("exponent", "hidden_std"), [(0.35, 0.3), (0.7, 1.0), (1.3, 1.0)])
def test_five_percent_of_traffic_costs_under_one_percent_of_conversions(exponent, hidden_std):
    shop = Shop(exponent=exponent, hidden_std=hidden_std)
    searches = shop.generate_searches(4000)
    change = shop.compute_true_changes(searches, compute_exploration_order(searches.batch))["conversion"]
    assert -1 < 0.05 * change < 0
