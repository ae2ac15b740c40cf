"""How `juggler train` scales: `python -m benchmarks.training [SEARCH_COUNT]...`, at 100 items a search."""

import resource
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.harness import Workload, describe_machine
from benchmarks.interfaces import measure_command
from stream_app.batch import Batch, SearchLog
from stream_app.config.definition_loader import build_definition
from stream_app.datasets.log_writer import write_log
from stream_app.training.pipeline import train_model

WORKLOAD = Workload(100, 30)


def build_wide_case(search_count=2000, item_count=250, field_count=200, metric_count=50):
    """Return a definition with top_k = 200 that has every metric as an objective, and a random log for it."""
    random, fields = np.random.default_rng(0), [f"f{index}" for index in range(field_count)]
    kinds = [{"kind": "kendall"}, {"kind": "average"}, {"kind": "fairness", "bins": 40}]
    metrics = {"ndcg": {"kind": "ndcg"}} | {
        f"m{n}": kinds[n % 3] | {"field": fields[n]} for n in range(1, metric_count)
    }
    definition = build_definition(
        {
            "top_k": 200,
            "items": dict.fromkeys(fields, "number"),
            "outcomes": {"click": 1},
            "adjustments": {"engine": {"field": "f0", "range": [0.5, 1.5]}},
            "metrics": metrics,
            "policies": {"all": {"improve": list(metrics)}},
        }
    )
    items = random.standard_normal((field_count, search_count * item_count))
    items[0] = -np.sort(items[0].reshape(search_count, item_count)).ravel()
    batch = Batch(
        [f"s{number}" for number in range(search_count)],
        [None] * search_count,
        np.arange(search_count),
        np.empty((0, search_count)),
        np.arange(search_count + 1) * item_count,
        np.tile(np.array([f"i{number}" for number in range(item_count)], object), search_count),
        items,
        {},
    )
    positions = batch.get_positions()
    probabilities = 0.03 * np.exp(0.5 * items[0] + 0.5 * items[1] + 0.3 * items[60]) * positions**-0.6
    return definition, SearchLog(batch, positions, (random.random(len(positions)) < probabilities)[None])


@click.command()
@click.argument("search_counts", nargs=-1, type=int)
@click.option("--wide", is_flag=True, help="Train on 2,000 searches with 250 items, 200 fields and 50 metrics.")
def main(search_counts, wide):
    print(describe_machine())
    if wide:
        definition, log = build_wide_case()
        start = time.process_time()
        status = train_model(definition, log, refit=True).gate_result.status
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"wide case: {status}, {time.process_time() - start:.0f} CPU s, {peak_megabytes:.0f} MB")
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.parquet")
        for count in search_counts or (20_000, 100_000, 200_000):
            write_log(WORKLOAD.definition, WORKLOAD.create_marketplace().generate_log(count), path)
            measure_command(f"train, {count:,}", "train", "hotels", path)


if __name__ == "__main__":
    main()
