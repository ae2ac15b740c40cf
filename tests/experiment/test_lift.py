import numpy as np
import pytest
from scipy import stats

from stream_app.experiment.lift import (
    assign_buckets,
    compute_metric_lifts,
    estimate_lift,
    get_t_quantile,
)
from stream_app.experiment.observations import compute_observed_metric
from stream_app.local.marketplace_simulator import Marketplace
from tests.support.live_traffic import MONEY, sum_arms


def test_t_quantile_agrees_with_scipy():
    for degrees_of_freedom in (19, 50, 127):
        assert get_t_quantile(degrees_of_freedom) == pytest.approx(stats.t.ppf(0.975, degrees_of_freedom), abs=1e-3)


def test_observed_values_are_unweighted_sums():
    log = Marketplace(items=(0, 9)).generate_log(200)
    click, booking = log.outcomes
    item_values = {"ndcg": np.maximum(click, 5 * booking), "bookings": booking, "money": booking * log.batch.items[4]}
    for name, values in item_values.items():
        expected = [search_values.sum() for search_values in np.split(values, log.batch.offsets[1:-1])]
        np.testing.assert_allclose(compute_observed_metric(MONEY, MONEY.metrics[name], log), expected)


def test_real_amounts_replace_the_field_and_are_winsorized():
    log = Marketplace(items=1).generate_log(3)
    log.outcomes[:], log.batch.items[4] = True, 20
    log.outcome_values = np.array([[1, 1, 1], [np.nan, 35, 1e300]])
    assert compute_observed_metric(MONEY, MONEY.metrics["money"], log, (0, 90)).tolist() == [20, 35, 90]


@pytest.mark.parametrize("holdback", [0.05, 0.5])
def test_intervals_cover_zero_in_200_splits_of_one_arm(holdback):
    """Each user makes ten similar searches, so intervals that ignored the users would be too narrow."""
    generator, log = np.random.default_rng(0), Marketplace(items=10).generate_log(1500)
    users = np.repeat(np.arange(1500), 10)
    log = log.take(np.where(generator.random(len(users)) < 0.7, users, generator.integers(0, 1500, len(users))))
    buckets = assign_buckets([f"u-{user}" for user in users])
    values = {name: compute_observed_metric(MONEY, metric, log) for name, metric in MONEY.metrics.items()}
    is_covered = []
    for _ in range(200):
        is_control = (generator.random(1500) < holdback)[users]
        lifts = compute_metric_lifts(
            MONEY, {name: sum_arms(metric_values, buckets, is_control) for name, metric_values in values.items()}
        )
        is_covered.append([lift.low <= 0 <= lift.high for lift in lifts])
        for lift in filter(lambda lift: lift.relative, lifts):
            assert (lift.relative_low <= 0 <= lift.relative_high) == (lift.low <= 0 <= lift.high)
    assert np.shape(is_covered) == (200, 3)
    assert all(0.9 <= coverage <= 0.995 for coverage in np.mean(is_covered, axis=0)), np.mean(is_covered, axis=0)


def test_true_lift_is_estimated_and_few_searches_give_no_interval():
    generator = np.random.default_rng(1)
    is_control, buckets = generator.random(100_000) < 0.2, generator.integers(0, 128, 100_000)
    values = generator.poisson(np.where(is_control, 1, 1.1)).astype(float)
    (lift,) = compute_metric_lifts(MONEY, {"ndcg": sum_arms(values, buckets, is_control)})
    assert 0.05 < lift.relative_low < 0.1 < lift.relative_high < 0.15
    assert lift.minimum_detectable_effect == pytest.approx(2.8 * np.sqrt(1.08 / 80_000 + 1.08 / 20_000), rel=0.2)
    assert compute_metric_lifts(MONEY, {"ndcg": sum_arms(values[:40], buckets[:40], is_control[:40])}) == []


@pytest.mark.parametrize("outlier", [999_999, 1e15, 1e300, np.inf, np.nan])
@pytest.mark.parametrize("arm", [0, 1])
def test_outlier_that_is_already_in_the_totals_barely_changes_the_estimate(outlier, arm):
    generator = np.random.default_rng(2)
    values = generator.lognormal(3, 0.7, 500_000) * (generator.random(500_000) < 0.05)
    totals = sum_arms(values, generator.integers(0, 128, len(values)), generator.random(len(values)) < 0.05)
    expected = estimate_lift(totals, paired=False)
    assert expected.bucket_count == 128
    totals[arm, 1, 7] += outlier
    actual = estimate_lift(totals, paired=False)
    assert (actual.treatment, actual.control) == pytest.approx((expected.treatment, expected.control), rel=0.01)
    assert actual.get_standard_error() == pytest.approx(expected.get_standard_error(), rel=0.05)
