import numpy as np
import pytest

from stream_app.evaluation.robust import (
    compute_user_weights,
    compute_value_bounds,
    compute_winsorizing_bounds,
    find_heavy_users,
    find_outliers,
)
from stream_app.local.shop_simulator import Shop


def test_heavy_user_has_bounded_weight_and_is_named():
    user_ids = ["bot"] * 1000 + [f"u{number % 3000}" for number in range(9000)]
    weights = compute_user_weights(user_ids)
    assert weights[:1000].sum() == pytest.approx(10)
    assert (weights[1000:] == 1).all()
    assert find_heavy_users(user_ids) == [("bot", 0.1)]


def test_users_with_equally_many_searches_keep_full_weight():
    user_ids = [f"u{number % 20}" for number in range(4000)]
    assert (compute_user_weights(user_ids) == 1).all()
    assert find_heavy_users(user_ids) == []


def test_bounds_exclude_outliers_and_keep_a_heavy_tail():
    values = np.random.default_rng(0).lognormal(3, 1, 100_000)
    assert values.clip(*compute_winsorizing_bounds(values)).mean() == pytest.approx(values.mean(), rel=0.005)
    values[:3] = 999_999, 1e300, np.nan
    assert find_outliers(values)[:3].tolist() == [True, True, False]


@pytest.mark.parametrize("values", [[0.0] * 5000 + [1.0] * 3, [7.0] * 10, [np.nan]])
def test_rare_flag_constant_and_missing_field_have_no_outliers(values):
    assert not find_outliers(np.array(values)).any()


def test_value_bounds_cover_real_amounts():
    shop = Shop()
    log = shop.generate_log(500)
    assert compute_value_bounds(shop.definition, log)["margin"][1] < 200
    log.outcome_values = np.where(log.outcomes, 100 * log.batch.items[1], np.nan)
    assert compute_value_bounds(shop.definition, log)["margin"][1] > 5000
