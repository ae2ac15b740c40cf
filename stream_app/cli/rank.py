"""`juggler rank`."""

import sys
from contextlib import nullcontext
from typing import Any

import click
import msgspec

from stream_app.cli.log_options import with_log_options
from stream_app.cli.output import progress_bar
from stream_app.progress import ignore_progress
lazy from stream_app.datasets.log_reader import iter_log_chunks, warn_of_repairs
lazy from stream_app.datasets.repair_report import RepairReport
lazy from stream_app.ranking.pipeline import BATCH_SIZE
lazy from stream_app.ranking.ranker import Ranker


@click.command("rank")
@click.argument("source", metavar="MODEL")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@with_log_options
@click.option(
    "--model", "models", metavar="FILE", multiple=True, help="The model of a policy that a route names. Repeatable."
)
@click.option("--explain", is_flag=True, help="Add each item's score terms, and why it has its position.")
def command(source: str, logs: tuple[str, ...], models: tuple[str, ...], explain: bool, **log_options: Any) -> None:
    """Print one ranking per line, oldest search first, as a worker would emit it.

    MODEL is a model file, or a DEF for its default weights.
    """
    ranker, encoder, report, ranked_count = Ranker.load(source, *models), msgspec.json.Encoder(), RepairReport(), 0
    with nullcontext(ignore_progress) if sys.stdout.isatty() else progress_bar() as progress:
        options: dict[str, Any] = log_options | {"outcomes": False, "users": False, "report": report}
        for chunk in iter_log_chunks(ranker.definition, logs, progress, **options):
            for start in range(0, len(chunk), BATCH_SIZE):
                rankings = ranker.pipeline.rank_filled(chunk.batch.slice(start, start + BATCH_SIZE), explain)
                sys.stdout.buffer.write(encoder.encode_lines(rankings))
            ranked_count += len(chunk)
            progress("Ranking", ranked_count / report.search_count)
    sys.stdout.flush()
    warn_of_repairs(report)
