"""Rules, level floors and drift on the simulated marketplace, by its hidden truth: `python -m benchmarks.rules`."""

import tomllib

import numpy as np
from msgspec.structs import replace

from stream_app.config.definition_loader import build_definition, read_presets
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.coercion import encode_category
from stream_app.messages.rankings import Arm
from stream_app.ranking.pipeline import BATCH_SIZE
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.simulator import compute_exact_metrics
from stream_app.training.pipeline import train_model

SEARCH_COUNT = 20_000
LEVEL = 0.10
RULES = {
    "demote": [{"field": "penalty", "equals": -0.5}],
    "caps": [{"field": "market", "max": 3, "top_k": 10}],
    "max_move": 5,
}


def load_hotels():
    return tomllib.loads(read_presets()["hotels"])


def measure_rules(seed):
    """Print each objective of policy VI under all three rules: the true change, and the gate's interval.

    They are compared in the metric's units, since a percentage would add the sampling error of its denominator.
    """
    definition = build_definition(load_hotels() | {"rules": RULES})
    marketplace = Marketplace(seed, definition=definition)
    model = train_model(definition, marketplace.generate_log(SEARCH_COUNT))
    searches = marketplace.generate_searches(2 * SEARCH_COUNT)
    true_metrics = marketplace.compute_true_metrics(
        searches, Ranker(definition, model).rank_batch(searches.batch).order
    )
    print(f"Policy VI with {', '.join(RULES)}, seed {seed}: {model.gate_result.status}")
    for delta in model.gate_result.deltas:
        if delta.metric in true_metrics:
            default, served = np.nanmean(true_metrics[delta.metric], axis=0)
            scale = 1 if not definition.metrics[delta.metric].spec.normalized else delta.default / default
            change = (served - default) * scale  # true NDCG is on expected gains, so its level differs
            print(
                f"  {delta.metric}: true {change:+.4f} ({(served - default) / abs(default):+.1%}),",
                f"gate {delta.low:+.4f} to {delta.high:+.4f}",
                "" if delta.low <= change <= delta.high else "NOT COVERED",
            )
    return marketplace, model


def mark_new_sellers(batch, fraction):
    """Append an item field to `batch`: 1 for `fraction` of the new hotels, and 0 for all others."""
    is_new = batch.items[list(load_hotels()["items"]).index("recency")] == encode_category("new")
    batch.items = np.vstack([batch.items, is_new & (np.random.default_rng(0).random(len(is_new)) < fraction)])


def measure_level_floor():
    """Print new sellers' exposure before and after their share of items halves."""
    table = load_hotels() | {"top_k": 10, "policy": "growth"}
    table["items"]["is_new"] = "number"
    table["metrics"]["new_sellers"] = {"kind": "average", "field": "is_new"}
    table["policies"]["growth"] = {"improve": ["margin"], "floors": {"new_sellers": f">= {LEVEL}", "ndcg": "-10%"}}
    definition = build_definition(table)
    marketplace = Marketplace(2)
    log = marketplace.generate_log(SEARCH_COUNT)
    mark_new_sellers(log.batch, 1.0)
    model, row = train_model(definition, log), list(definition.metrics).index("new_sellers")
    print(f"New sellers' exposure, with a floor of {LEVEL:.0%}: {model.gate_result.status}; {model.gate_result.reason}")
    rankers = Ranker(definition), Ranker(definition, model), Ranker(definition, model, track_levels=True)
    for fraction in (1.0, 0.5):
        batch = marketplace.generate_searches(SEARCH_COUNT).batch
        mark_new_sellers(batch, fraction)
        exposures = [
            compute_exact_metrics(definition, chunk, [ranker.rank_batch(chunk).order for ranker in rankers])[:, row]
            for chunk in (batch.slice(start, start + BATCH_SIZE) for start in range(0, len(batch), BATCH_SIZE))
        ]
        default, trained, served = np.concatenate(exposures).mean(axis=0)
        print(
            f"  {batch.items[-1].mean():.1%} of items: default {default:.1%}, fixed {trained:.1%}, served {served:.1%}"
        )


def measure_drift(marketplace, model):
    """Print the fallback rate, and the true change of NDCG against default weights, when the score fields drift."""
    print("Drift of utility and compensation:")
    rows = [list(model.definition.items).index(name) for name in ("utility", "compensation")]
    rankers = (
        Ranker(model.definition),
        Ranker(model.definition, replace(model, input_profile=[])),
        Ranker(model.definition, model),
    )
    searches = marketplace.generate_searches(SEARCH_COUNT)
    for name, factor in (("none", 1.0), ("divided by 100", 0.01), ("missing", np.nan)):
        batch = searches.batch.take(np.arange(SEARCH_COUNT))
        batch.items[rows] *= factor
        ranked = [ranker.rank_batch(batch) for ranker in rankers]
        default, unchecked, checked = (
            np.nanmean(marketplace.compute_true_metrics(searches, result.order)["ndcg"][:, 1]) for result in ranked
        )
        print(
            f"  {name}: {(ranked[2].arms == Arm.FALLBACK).mean():.2%} fall back; NDCG {checked / default - 1:+.1%},",
            f"and {unchecked / default - 1:+.1%} without the check",
        )


if __name__ == "__main__":
    measure_rules(2)
    trained = measure_rules(1)
    measure_level_floor()
    measure_drift(*trained)
