"""Simulated live traffic for the statistics of lift and guardrails, without Redis."""

import numpy as np
from msgspec.structs import replace

from stream_app.config.definition import Metric, Policy
from stream_app.experiment.accumulator import LiftAccumulator, encode_totals, get_metric_key
from stream_app.experiment.guardrails import find_violated_floor
from stream_app.experiment.heavy_users import UserSearchCounter, merge_heavy_users
from stream_app.experiment.lift import TOTALS_SHAPE, assign_buckets, sum_by_bucket
from stream_app.experiment.policy_experiment import HOLDBACK_VARIANT, analyze_experiment, build_experiment
from tests.support.journals import HOTELS

MONEY = replace(
    HOTELS,
    metrics={
        "ndcg": Metric(kind="ndcg"),
        "bookings": Metric(kind="rate", outcome="booking"),
        "money": Metric(kind="value", field="margin", outcome="booking"),
    },
    policies={"VI": Policy(improve=["money"], floors={"bookings": "-5%"}), "twin": Policy(improve=["bookings"])},
)
EXPERIMENT = build_experiment(MONEY, "test", {"VI": 0.5, "twin": 0.5}, None, 0.0)
_METRIC_KEYS = {name: get_metric_key(MONEY, name) for name in MONEY.metrics}


def sum_arms(values, buckets, is_control, weights=1.0):
    """Return one metric's totals for the treatment and the control."""
    return np.array([sum_by_bucket(values, buckets, weights * arm) for arm in (~is_control, is_control)])


def count_searches_until_rollback(seed, bot_fraction=0.0, bot_in_holdback=False, bot_bookings=3, rate=0.05, step=500):
    """Return after how many searches the guardrail catches a model that loses 20% of bookings, against a floor of 5%.

    The holdback is 5% of 50,000 users. One more user makes `bot_fraction` of the searches, with `bot_bookings` each.
    """
    generator, bot_generator = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    user_ids = np.array([*(f"u{user}" for user in range(50_000)), "bot"], object)
    user_buckets, in_holdback = assign_buckets(user_ids), np.append(generator.random(50_000) < 0.05, bot_in_holdback)
    counter, heavy_users, totals = UserSearchCounter(), [], np.zeros(TOTALS_SHAPE)
    for search_count in range(step, 3_000_000, step):
        users = generator.integers(0, 50_000, step)
        bookings = generator.random(step) < rate * np.where(in_holdback[users], 1, 0.8)
        is_bot = bot_generator.random(step) < bot_fraction
        users, bookings = np.where(is_bot, -1, users), np.where(is_bot, bot_bookings, bookings)
        weights, latest_heavy_users = counter.count_searches(user_ids[users].tolist(), 1e9)
        heavy_users = merge_heavy_users(heavy_users, latest_heavy_users, 0)
        totals += sum_arms(bookings.astype(float), user_buckets[users], in_holdback[users], weights)
        totals[..., [user.bucket for user in heavy_users]] = 0
        if find_violated_floor(MONEY, {"bookings": totals}, None):
            return search_count
    return None


def iter_experiment_results(seed, gain=0.0, look_count=20, step=1000, shares=(0.475, 0.475, 0.05)):
    """Yield the result after each `step` searches of 5,000 users who differ widely. `twin` books `gain` more."""
    generator, variants = np.random.default_rng(seed), ["VI", "twin", HOLDBACK_VARIANT]
    buckets, user_variants = generator.integers(0, 128, 5000), generator.choice(3, 5000, p=shares)
    rates = generator.beta(1, 9, 5000) * np.where(user_variants == 1, 1 + gain, 1)
    accumulators = {variant: LiftAccumulator() for variant in variants}
    for look in range(1, look_count + 1):
        users = generator.integers(0, 5000, step)
        bookings = 1.0 * (generator.random(step) < rates[users])
        values = {
            "ndcg": 5 * bookings + generator.poisson(0.5, step),
            "bookings": bookings,
            "money": bookings * generator.lognormal(3, 0.7, step),
        }
        for index, variant in enumerate(variants):
            weights = 1.0 * (user_variants[users] == index)
            sums = {name: sum_by_bucket(each, buckets[users], weights) for name, each in values.items()}
            totals = {_METRIC_KEYS[name]: encode_totals(np.array([each, 0 * each])) for name, each in sums.items()}
            accumulators[variant].add(
                LiftAccumulator(totals=totals, search_count=int(weights.sum()), updated_at=60.0 * look)
            )
        yield analyze_experiment(MONEY, EXPERIMENT, accumulators)
