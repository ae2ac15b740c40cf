"""Relevance against LightGBM's stock LambdaMART, and the cost of the relevance model.

python -m benchmarks.relevance DEF LOG [--catalog FILE]    train on the older 80% of LOG, and measure on the rest
python -m benchmarks.relevance DEF LOG --folds 5           cross-validate by search id
python -m benchmarks.relevance --history-users 1000000     the memory and speed of user history
"""

import time
import timeit
import zlib

import click
import numpy as np
import psutil
from msgspec.structs import replace

from stream_app.cli.output import print_table
from stream_app.config.definition import FieldSelection, Policy
from stream_app.config.definition_loader import load_definition
from stream_app.datasets.log_reader import read_log
from stream_app.enrichment.history import UserHistory
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.relevance_model import RelevancePredictor
from stream_app.ranking.scoring import Scorer
from stream_app.relevance.lambdamart import fit_lambdamart
from stream_app.relevance.observed_outcomes import NaiveMetrics
from stream_app.training.pipeline import train_model

TRAINING_FRACTION = 0.8
RANKER_NAMES = "default weights", "LambdaMART", "LambdaMART with positions", "Juggler"
BATCH_SEARCHES = 256
HISTORY_ROUNDS = 6  # a million users reach the byte limit in the fourth


def split_log(log, fold_count):
    """Return (training set, test set) for each fold; with one fold, split by time."""
    if fold_count == 1:
        split_index = int(TRAINING_FRACTION * len(log))
        return [(log.slice(0, split_index), log.slice(split_index, len(log)))]
    numbers = [int(key) if key.isdecimal() else zlib.crc32(key.encode()) for key in log.batch.search_ids]
    folds = np.array([number % fold_count for number in numbers])
    return [(log.take(np.flatnonzero(folds != n)), log.take(np.flatnonzero(folds == n))) for n in range(fold_count)]


def evaluate_rankers(definition, training_set, test_set):
    """Return Juggler's model, and the observed NDCG [search, ranker] on `test_set`."""
    model = train_model(definition, training_set, refit=True)
    baselines = [fit_lambdamart(definition, training_set, debias=debias) for debias in (False, True)]
    ranker, metrics, results = Ranker(definition, model), NaiveMetrics(definition, [definition.ndcg_metric]), []
    for chunk in test_set.iter_chunks():
        scored = Scorer(definition, ()).score(chunk.batch)
        orders = [
            scored.order,
            *(baseline(chunk.batch) for baseline in baselines),
            ranker.rank_batch(chunk.batch).order,
        ]
        results.append(metrics.compute_order_metrics(scored, chunk, orders)[:, 0])
    return model, np.concatenate(results)


def print_comparison(ndcg, title):
    ndcg = ndcg[~np.isnan(ndcg[:, 0])]
    rows = []
    for name, column in zip(RANKER_NAMES, ndcg.T, strict=True):
        leads = ndcg[:, -1] - column
        lead = f"{leads.mean():+.4f} ± {leads.std() / np.sqrt(len(leads)):.4f}" if name != RANKER_NAMES[-1] else ""
        rows.append((name, f"{column.mean():.4f}", lead))
    print_table(("Ranker", "NDCG", "Juggler's lead ± standard error"), rows, f"{title}: {len(ndcg):,} with an outcome")


def print_serving_cost(definition, model, batch):
    """Print the CPU time that the item-level trees and the effects add to 30 items in a batch."""
    scored = Scorer(definition).score(batch.slice(0, BATCH_SEARCHES))
    seconds = []
    for variant in (model, replace(model, item_trees=None, effects=[])):
        predictor = RelevancePredictor(definition, variant, 1)
        timer = timeit.Timer(lambda predictor=predictor: predictor.predict_relevance(scored), timer=time.process_time)
        seconds.append(min(timer.repeat(30, 1)) * 30 / len(scored.order))
    tree_count = model.item_trees.ensemble.tree_count if model.item_trees else 0
    effect_count = sum(len(effects.values) for effects in model.effects)
    print(f"{tree_count} trees and {effect_count:,} effects add {1e6 * (seconds[0] - seconds[1]):.1f} µs to 30 items.")


def compare_rankers(definition, log, fold_count=1):
    """Print the observed NDCG of each ranker on held-out searches of `log`, with NDCG as Juggler's only objective."""
    policies = {"relevance": Policy(improve=[definition.ndcg_metric])}
    definition = replace(definition, policy="relevance", policies=policies, method="simulation", routes=[])
    folds = split_log(log, fold_count)
    models, results = zip(*(evaluate_rankers(definition, *fold) for fold in folds), strict=True)
    ndcg = np.concatenate(results)
    print_comparison(ndcg, "Held-out searches")
    if log.randomized is not None and 0 < log.randomized.mean() < 1:
        print_comparison(ndcg[np.concatenate([test_set.randomized for _, test_set in folds])], "Randomized searches")
    print_serving_cost(definition, models[0].relevance_model, folds[0][1].batch)


def print_history_cost(user_count):
    """Fill a history past its limits, with item ids of 36 characters, and print the growth of the process."""
    definition = replace(load_definition("shop"), history=FieldSelection(fields=("price",)))
    history, outcome_type, process = UserHistory(definition), next(iter(definition.outcomes)), psutil.Process()
    initial_memory, rows = process.memory_info().rss, []
    for event_count in range(1, HISTORY_ROUNDS + 1):
        start = time.process_time()
        for user in range(user_count):
            history.add_outcome(f"user {user}", f"{user + event_count:036}", outcome_type, 1.7e9 + event_count)
        microseconds = 1e6 * (time.process_time() - start) / user_count
        megabytes = (process.memory_info().rss - initial_memory) / 1e6
        rows.append((event_count, f"{len(history):,}", f"{megabytes:.0f}", f"{microseconds:.1f}"))
    print_table(("Outcomes a user", "Users kept", "MB", "µs an outcome"), rows, "User history")


@click.command(help=__doc__)
@click.argument("definition_source", metavar="[DEF]", required=False)
@click.argument("log_path", metavar="[LOG]", required=False)
@click.option("--catalog", help="A table of item fields.")
@click.option("--folds", "fold_count", type=click.IntRange(min=1), default=1)
@click.option("--history-users", type=click.IntRange(min=1))
def main(definition_source, log_path, catalog, fold_count, history_users):
    if history_users:
        print_history_cost(history_users)
    elif log_path:
        definition = load_definition(definition_source)
        compare_rankers(definition, read_log(definition, log_path, catalog=catalog), fold_count)
    else:
        raise click.UsageError("give DEF and LOG, or --history-users")


if __name__ == "__main__":
    main()
