"""Whether reported gains are real: studies of the estimator and the gate, run by `benchmarks.quality --study`."""

from collections import defaultdict
from itertools import product

import numpy as np
from msgspec.structs import replace

from stream_app.batch import SearchLog
from stream_app.cli.output import print_table
from stream_app.config.definition import PositionBiasConfig
from stream_app.evaluation.ips_estimator import EvaluationResult
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.shop_simulator import Shop, build_shop_definition
from stream_app.messages.rankings import Arm
from stream_app.training.pipeline import fit_policy, train_model, train_models
from stream_app.training.training_setup import build_training_setup

EXPONENTS = (0.1, 0.35, 0.7, 1.0, 1.3)
SOURCES = ("bounded", "randomized", "score")
TRUTH_SEARCHES = 20_000


def format_delta(delta):
    return "{:+.1f}% ({:+.1f} to {:+.1f})".format(*map(delta.to_percent, (delta.change, delta.low, delta.high)))


def measure_log(seed, source, floor, **options):
    """Train two policies on one simulated log. Yield the model and its true changes for each."""
    definition = build_shop_definition(floor=floor, with_score=source == "score")
    shop = Shop(seed, definition=definition, **options)
    log = shop.generate_log(40_000, randomized_fraction=0.03) if source == "randomized" else shop.generate_log(20_000)
    searches = shop.generate_searches(TRUTH_SEARCHES)
    for model in train_models([definition.with_options(policy=policy) for policy in ("margin", "customers")], log):
        if not isinstance(model, Exception):
            yield model, shop.evaluate_model(model, searches)


def print_coverage(title, cases, verbose):
    """Print, by source, how often intervals cover the truth and by how much promoted models violate a floor."""
    results = defaultdict(list)
    for seed, (source, options) in enumerate(cases):
        for model, truth in measure_log(seed, source, ("-5%", "-5%", "0%")[seed // 3 % 3], **options):
            gate, floors = model.gate_result, model.definition.guardrail_floors
            deltas = {delta.metric: delta for delta in gate.deltas if delta.basis == "estimated"}
            covered = [d.to_percent(d.low) <= truth[name] <= d.to_percent(d.high) for name, d in deltas.items()]
            violation = max(100 * floor.amount - truth[name] for name, floor in floors.items())
            conversion, promoted = deltas["conversion"], gate.status == "promoted"
            width = conversion.to_percent(conversion.high - conversion.low)
            for key in (gate.position_bias.source, "all"):
                results[key].append((np.mean(covered), width, promoted, max(violation, 0) * promoted))
            if verbose:
                figures = (f"{name} {format_delta(delta)} true {truth[name]:+.1f}" for name, delta in deltas.items())
                print(seed, source, *options.values(), model.definition.policy, gate.status, *figures, flush=True)
    rows = []
    for source in (*SOURCES, "all"):
        if results[source]:
            covered, widths, promoted, violations = np.array(results[source]).T
            figures = f"{covered.mean():.1%}", f"{np.median(widths):.1f}", f"{widths.max():.1f}"
            rows.append((source, len(covered), *figures, int(promoted.sum()), f"{violations.max():.1f}"))
    header = "Source", "Models", "Coverage", "Median width", "Largest", "Promoted", "Worst floor violation"
    print_table(header, rows, title)


def measure_coverage(verbose):
    grid = product(EXPONENTS, (False, True), (0.3, 1.0), SOURCES)
    cases = [(source, {"exponent": e, "fold": fold, "hidden_std": std}) for e, fold, std, source in grid]
    print_coverage(f"Coverage on {len(cases)} logs with independent clicks", cases, verbose)


def measure_cascade(verbose):
    grid = product(zip(EXPONENTS, (0.3, 1.0, 0.3, 1.0, 0.3), strict=True), SOURCES)
    cases = [(source, {"exponent": e, "hidden_std": std, "cascade": True}) for (e, std), source in grid]
    print_coverage(f"Coverage on {len(cases)} logs with cascade clicks", cases, verbose)


def measure_cold_start(verbose, seeds=(0, 1)):
    """A worker's loop without Kafka: retrain every 10,000 searches, and explore while the gate asks for it."""
    rows = []
    for seed in seeds:
        shop, logs, model, explores = Shop(100 + seed), [], None, False
        searches = shop.generate_searches(TRUTH_SEARCHES)
        for search_count in range(10_000, 80_001, 10_000):
            logs.append(shop.generate_live_log(10_000, model, {Arm.HOLDBACK: 0.05, Arm.EXPLORE: 0.05 * explores}))
            trained = train_model(shop.definition, SearchLog.concat(logs), incumbent=model)
            gate = trained.gate_result
            model, explores = trained if gate.status == "promoted" else model, gate.needs_exploration
            truth = shop.evaluate_model(model, searches) if model else {"margin": 0, "conversion": 0}
            bias = f"{gate.position_bias.low:.2f} to {gate.position_bias.high:.2f}"
            changes = f"{truth['margin']:+.1f}%", f"{truth['conversion']:+.1f}%"
            rows.append((seed, f"{search_count:,}", bias, gate.status, "yes" * explores, *changes))
            if verbose:
                print(*rows[-1], gate.reason, flush=True)
    header = "Seed", "Searches", "Exponent", "Gate", "Explores", "True margin", "True conversion"
    print_table(header, rows, "Cold start in the shop")


def measure_bot(verbose):
    rows = []
    for bot_fraction in (0.0, 0.1):
        marketplace = Marketplace(41, bot_fraction=bot_fraction)
        model = train_model(marketplace.definition.with_options(policy="IV"), marketplace.generate_log(12_000))
        truth = marketplace.evaluate_model(model, Marketplace(42).generate_searches(TRUTH_SEARCHES))
        gate = model.gate_result
        rows.append((f"{bot_fraction:.0%}", gate.status, format_delta(gate.deltas[0]), f"{truth['ndcg']:+.1f}%"))
    print_table(("Bot's searches", "Gate", "Estimated NDCG", "True NDCG"), rows, "A bot that clicks the weakest items")


def measure_shift(verbose, daily_searches=10_000):
    """Preferences shift when the 14-day journal is full. The model is retrained every 12 hours after that."""
    definition = Marketplace().definition.with_options(policy="IV")
    marketplace = Marketplace(51, items=20, interval_seconds=86_400 / daily_searches, definition=definition)
    model, arms, rows = train_model(definition, marketplace.generate_log(12_000)), {Arm.HOLDBACK: 0.05}, []
    journal = marketplace.generate_live_log(14 * daily_searches, model, arms)

    def add_row(time, status=""):
        truth = marketplace.evaluate_model(model, marketplace.generate_searches(daily_searches // 4))
        rows.append((time, status, f"{model.search_count:,}", f"{truth['ndcg']:+.1f}%"))

    add_row("before")
    marketplace.shift_preferences()
    add_row("at the shift")
    for hours in (12, 24):
        recent = marketplace.generate_live_log(daily_searches // 2, model, arms)
        journal = SearchLog.concat([journal.slice(len(recent), len(journal)), recent])
        trained = train_model(definition, journal, incumbent=model)
        model = trained if trained.gate_result.status == "promoted" else model
        add_row(f"after {hours} h", trained.gate_result.status)
        if verbose:
            print(*rows[-1], trained.gate_result.reason, trained.notes, flush=True)
    print_table(("Time", "Gate", "Training set", "True NDCG"), rows, "A shift in preferences")


def print_agreement(definition, log, folds):
    """Compare the estimate on ordered searches with the change observed on randomized ones, counting clicks alone."""
    outcomes = dict.fromkeys(definition.outcomes, 1.0)
    definition = replace(definition, outcomes=outcomes, position_bias=PositionBiasConfig())
    ordered = log.take(np.flatnonzero(~log.randomized))
    ordered.randomized = None
    rows, row = [], list(definition.metrics).index(definition.ndcg_metric)
    for position_bias in (estimate_position_bias(definition, source) for source in (ordered, log)):
        results = []
        for training_set, holdout in folds:
            setup = build_training_setup(definition, training_set, holdout, position_bias)
            results.append(setup.evaluate(definition, [fit_policy(definition, setup)]))
        result = EvaluationResult.concat(results)
        randomized = np.concatenate([holdout.randomized for _, holdout in folds])
        on_ordered, on_randomized = (
            result.take(np.flatnonzero(randomized == flag)).compute_deltas() for flag in (0, 1)
        )
        deltas = on_ordered[row], on_randomized[row], on_randomized[-1]
        rows.append((position_bias.summary.describe(), *map(format_delta, deltas)))
    print_table(
        ("Position bias", "Estimate on ordered", "On randomized", "Naive on randomized"), rows, "NDCG of clicks"
    )
