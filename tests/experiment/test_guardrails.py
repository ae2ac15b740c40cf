import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition import Metric, Policy
from stream_app.experiment.accumulator import LiftAccumulator, encode_totals, get_metric_key, select_totals
from stream_app.experiment.guardrails import (
    CHECKPOINT_SEARCHES,
    add_checkpoint,
    find_violated_floor,
    find_window_violation,
    has_sample_ratio_mismatch,
)
from stream_app.experiment.heavy_users import UserSearchCounter
from stream_app.experiment.lift import sum_by_bucket
from tests.support.live_traffic import MONEY, count_searches_until_rollback


def sample_totals(generator, search_count, change, rate=0.1):
    """Return the totals of bookings in `search_count` searches, with a holdback of 5%."""
    counts = generator.poisson(search_count * np.array([[0.95], [0.05]]) / 128, (2, 128))
    return np.stack([counts, generator.binomial(counts, rate * np.array([[1 + change], [1]])), counts], axis=1).astype(
        float
    )


def count_alarms(change, run_count):
    """Return in how many runs the floor of -5% is ever reported as violated, with a look every 5,000 searches."""
    generator, alarm_count = np.random.default_rng(2), 0
    for _ in range(run_count):
        looks = np.cumsum([sample_totals(generator, 5000, change) for _ in range(20)], axis=0)
        alarm_count += any(find_violated_floor(MONEY, {"bookings": totals}, None) for totals in looks)
    return alarm_count


def test_guardrail_tolerates_repeated_looks_and_catches_harm():
    assert count_alarms(-0.06, 200) <= 4  # the floor and its tolerance
    assert count_alarms(-0.35, 20) == 20


def test_rolling_window_catches_new_harm_that_a_good_month_hides():
    generator, accumulator, checkpoints = np.random.default_rng(3), LiftAccumulator(), []

    def add_searches(change):
        totals = {
            get_metric_key(MONEY, "bookings"): encode_totals(sample_totals(generator, CHECKPOINT_SEARCHES, change))
        }
        accumulator.add(LiftAccumulator(totals=totals, search_count=CHECKPOINT_SEARCHES))
        violation = find_window_violation(MONEY, accumulator, checkpoints, None)
        checkpoints[:] = add_checkpoint(MONEY, checkpoints, accumulator)
        return violation

    assert not any(add_searches(change) for change in [0.05] * 200 + [-0.06] * 100)
    assert len(checkpoints) <= 10
    violation = next(filter(None, (add_searches(-0.4) for _ in range(30))))
    assert "over the last" in violation.reason
    assert not find_violated_floor(MONEY, select_totals(MONEY, accumulator.totals), None)


@pytest.mark.parametrize("bot_in_holdback", [False, True])
def test_bot_with_a_tenth_of_the_searches_delays_a_rollback_by_under_2_times(bot_in_holdback):
    without_bot, with_bot = (
        sum(count_searches_until_rollback(seed, fraction, bot_in_holdback, rate=0.4, step=2000) for seed in range(3))
        for fraction in (0, 0.1)
    )
    assert with_bot < 2 * without_bot


def test_user_counter_bounds_a_bot_in_small_steps_and_leaves_other_users_their_weight():
    generator, counter, bot_weight, weights, names = np.random.default_rng(4), UserSearchCounter(), 0, [], set()
    for _ in range(400):
        unit_ids = np.where(generator.random(50) < 0.02, "bot", generator.integers(0, 5000, 50).astype(str))
        step_weights, heavy_users = counter.count_searches(unit_ids.tolist(), 1e9)
        bot_weight += step_weights[unit_ids == "bot"].sum()
        weights += step_weights[unit_ids != "bot"].tolist()
        names |= {user.user_id for user in heavy_users}
    assert (names, min(weights)) == ({"bot"}, 1)
    assert bot_weight < 60
    assert len(counter.counts) <= 1024


def test_a_few_equally_active_users_are_not_heavy():
    weights, heavy_users = UserSearchCounter().count_searches([f"u{n % 40}" for n in range(20_000)], 1e9)
    assert (weights.min(), heavy_users) == (1, [])


@pytest.mark.parametrize(
    ("served", "default", "expected"), [(0.098, 0.05, None), (0.07, 0.05, False), (0.07, 0.12, True), (0.11, 0.2, None)]
)
def test_missed_level_is_rolled_back_only_if_default_weights_do_better(served, default, expected):
    metrics = MONEY.metrics | {"new": Metric(kind="average", field="branded")}
    definition = replace(MONEY, metrics=metrics, policies={"VI": Policy(improve=["money"], floors={"new": ">= 0.10"})})
    generator = np.random.default_rng(5)
    buckets, weights = generator.integers(0, 128, 5000), np.ones(5000)
    totals = np.array(
        [sum_by_bucket(generator.normal(mean, 0.1, 5000), buckets, weights) for mean in (served, default)]
    )
    violation = find_violated_floor(definition, {"new": totals}, None)
    assert (violation and violation.needs_rollback) == expected


@pytest.mark.parametrize("user_count", [100, 400, 20_000])
def test_sample_ratio_check_allows_for_users_with_many_searches(user_count):
    generator = np.random.default_rng(6)

    def is_mismatch(holdback):
        buckets, search_counts = generator.integers(0, 128, user_count), generator.geometric(0.1, user_count)
        total = np.bincount(buckets, search_counts, 128)
        observed = np.bincount(buckets, search_counts * (generator.random(user_count) < holdback), 128)
        return has_sample_ratio_mismatch(observed, 0.05 * total, total)

    assert sum(is_mismatch(0.05) for _ in range(500)) <= 1
    assert [is_mismatch(holdback) for holdback in (0, 0.03)] == [user_count > 10_000] * 2
