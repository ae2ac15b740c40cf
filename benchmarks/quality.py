"""Ranking quality, and the validity of its estimates.

python -m benchmarks.quality [--study NAME]...     by the simulators' ground truth
python -m benchmarks.quality DEF LOG               on any log: against LambdaMART, and each policy's gains
"""

import click
import numpy as np
from msgspec.structs import replace

from benchmarks import validity
from benchmarks.relevance import compare_rankers, split_log
from stream_app.cli.output import print_table
from stream_app.config.definition import METHODS, CapRule, DemotionRule, Rules
from stream_app.config.definition_loader import load_definition, parse_definition, read_presets
from stream_app.datasets.log_reader import read_log
from stream_app.errors import TrainingError
from stream_app.evaluation.ips_estimator import EvaluationResult, compute_joint_gain
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.rankings import Arm
from stream_app.ranking.ranker import Ranker
from stream_app.training.pipeline import fit_policy, train_model, train_models
from stream_app.training.training_setup import build_training_setup

SEARCH_COUNT = 12_000
HOTELS = parse_definition(
    read_presets()["hotels"].replace(
        "[policies]\n",
        """bookings = { kind = "rate", outcome = "booking" }
        earnings = { kind = "value", field = "margin", outcome = "booking" }
        [policies]
        money = { improve = ["earnings"], floors = { bookings = "0%" } }
        """,
    )
)


def measure_model(marketplace, searches, model):
    """Return each metric's true change in % of its default, and each objective's in % of its standard deviation."""
    order = Ranker(model.definition, model).rank_batch(searches.batch).order
    truth = marketplace.compute_true_metrics(searches, order)
    changes = {name: 100 * (values[:, 1] - values[:, 0]).mean() for name, values in truth.items()}
    percents = {name: changes[name] / truth[name][:, 0].mean() for name in truth}
    return percents, [changes[name] / truth[name][:, 0].std() for name in model.definition.objectives]


def compute_geometric_mean(gains):
    return np.prod(np.maximum(gains, 0)) ** (1 / len(gains))


def measure_policies(verbose):
    marketplace = Marketplace(11, definition=HOTELS)
    log, searches = marketplace.generate_log(SEARCH_COUNT), marketplace.generate_searches(SEARCH_COUNT)
    definitions = [
        HOTELS.with_options(policy=policy, method=method) for policy in HOTELS.policies for method in METHODS
    ]
    rows = []
    for model in train_models(definitions, log):
        percents, gains = measure_model(marketplace, searches, model)
        rising = f"{sum(gain > 0 for gain in gains)} of {len(gains)}"
        figures = f"{compute_geometric_mean(gains):.1f}", f"{min(gains):.1f}"
        changes = [f"{percents[name]:+.1f}%" for name in ("ndcg", "bookings", "earnings")]
        rows.append((model.definition.policy, model.method, model.gate_result.status, rising, *figures, *changes))
        if verbose:
            print(*rows[-1], np.round(gains, 1), model.gate_result.reason, flush=True)
    header = "Policy", "Method", "Gate", "Objectives up", "Mean gain", "Least gain", "NDCG", "Bookings", "Margin"
    print_table(header, rows, "True changes on the simulated marketplace")


def measure_feedback_loop(verbose, round_count=6):
    """Each round trains, through the gate, on the searches that the previous round's model served."""
    marketplace, model, rows = Marketplace(31, definition=HOTELS), None, []
    searches = Marketplace(32, definition=HOTELS).generate_searches(SEARCH_COUNT)
    for number in range(1, round_count + 1):
        log = marketplace.generate_live_log(SEARCH_COUNT, model, {Arm.HOLDBACK: 0.05})
        trained = train_model(HOTELS, log, incumbent=model)
        gate = trained.gate_result
        model = trained if gate.status == "promoted" else model
        percents, gains = measure_model(marketplace, searches, model)
        figures = f"{compute_geometric_mean(gains):.1f}", f"{percents['ndcg']:+.1f}%"
        rows.append((number, gate.status, gate.position_bias.source, *figures, validity.format_delta(gate.deltas[0])))
        if verbose:
            print(*rows[-1], gate.position_bias.describe(), gate.reason, flush=True)
    header = "Round", "Gate", "Position bias", "Mean gain", "NDCG", "Estimated NDCG"
    print_table(header, rows, "Policy VI, trained on its own rankings")


def measure_rules(verbose):
    rules = Rules(
        demote=(DemotionRule(field="penalty", equals=-0.5),), caps=(CapRule(field="market", max=3, top_k=10),)
    )
    definition = replace(HOTELS, rules=replace(rules, max_move=5))
    marketplace = Marketplace(13, definition=definition)
    model = train_model(definition, marketplace.generate_live_log(SEARCH_COUNT, None, {}))
    searches, rows = marketplace.generate_searches(SEARCH_COUNT), []
    truth = marketplace.compute_true_metrics(searches, Ranker(definition, model).rank_batch(searches.batch).order)
    for delta in model.gate_result.deltas:
        if delta.metric in definition.objectives:
            default, ranked = truth[delta.metric].mean(axis=0)
            change = (ranked - default) * (delta.default / default if delta.basis == "estimated" else 1)
            rows.append(
                (delta.metric, f"{delta.change:+.4f} ({delta.low:+.4f} to {delta.high:+.4f})", f"{change:+.4f}")
            )
    print_table(("Objective", "Estimate", "Truth"), rows, f"Policy VI under three rules: {model.gate_result.status}")


def print_policies_on_log(definition, log, folds):
    position_bias = estimate_position_bias(definition, log)
    setups, rows = [build_training_setup(definition, *fold, position_bias) for fold in folds], []
    for method in METHODS:
        for policy in definition.policies:
            varied = definition.with_options(policy=policy, method=method)
            try:
                results = [setup.evaluate(varied, [fit_policy(varied, setup)]) for setup in setups]
            except TrainingError as error:
                print(f"{method}: {error}")
                continue
            deltas = EvaluationResult.concat(results).compute_deltas()
            joint_gain = compute_joint_gain(varied, deltas)
            ndcg_deltas = deltas[list(definition.metrics).index(definition.ndcg_metric)], deltas[-1]
            gain_text = "" if joint_gain is None else f"{joint_gain:.1f}"
            rows.append((method, policy, gain_text, *map(validity.format_delta, ndcg_deltas)))
    title = f"Position bias: {position_bias.summary.describe()}"
    print_table(("Method", "Policy", "Joint gain", "Estimated NDCG", "Naive NDCG"), rows, title)


STUDIES = {
    "policies": measure_policies,
    "loop": measure_feedback_loop,
    "rules": measure_rules,
    "bot": validity.measure_bot,
    "shift": validity.measure_shift,
    "cold-start": validity.measure_cold_start,
    "cascade": validity.measure_cascade,
    "coverage": validity.measure_coverage,
}


@click.command(help=__doc__)
@click.argument("definition_source", metavar="[DEF]", required=False)
@click.argument("log_path", metavar="[LOG]", required=False)
@click.option("--catalog", help="A table of item fields.")
@click.option("--folds", "fold_count", type=click.IntRange(min=1), default=5, help="1 holds out the newest 20%.")
@click.option("--study", "studies", type=click.Choice(STUDIES), multiple=True, help="By default, all.")
@click.option("--verbose", is_flag=True, help="Print each case as it ends.")
def main(definition_source, log_path, catalog, fold_count, studies, verbose):
    if not definition_source:
        for name in studies or STUDIES:
            STUDIES[name](verbose)
        return
    if not log_path:
        raise click.UsageError("DEF needs a LOG")
    definition = load_definition(definition_source)
    log = read_log(definition, log_path, catalog=catalog)
    compare_rankers(definition, log, fold_count)
    folds = split_log(log, fold_count)
    print_policies_on_log(definition, log, folds)
    if log.randomized is not None and 0 < log.randomized.mean() < 1:
        validity.print_agreement(definition, log, folds)


if __name__ == "__main__":
    main()
