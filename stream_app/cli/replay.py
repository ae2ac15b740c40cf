"""`juggler replay`."""

import math
from itertools import chain
from typing import Any

import click
from msgspec.structs import replace

from stream_app.cli.log_options import with_log_options
from stream_app.cli.options import KAFKA, with_settings
from stream_app.cli.output import progress_bar, stderr
from stream_app.config.settings import Settings
lazy from stream_app.client.replay import replay_catalog, replay_log
lazy from stream_app.config.definition import FieldSelection
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.datasets.catalog_reader import iter_catalog_updates
lazy from stream_app.datasets.log_reader import iter_log_chunks
lazy from stream_app.datasets.repair_report import RepairReport
lazy from stream_app.kafka.clients import run_coroutine


@click.command("replay")
@click.argument("source", metavar="DEF")
@click.argument("logs", metavar="[LOG]...", nargs=-1)
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Searches a second.  [default: no limit]")
@with_log_options
@with_settings(*KAFKA)
def command(
    source: str, logs: tuple[str, ...], rate: float | None, catalog: str | None, outcome_tables: Any, settings: Settings
) -> None:
    """Publish a catalog, and a log's searches and outcomes, to Kafka."""
    if not logs and not catalog:
        raise click.UsageError("Give a LOG, --catalog FILE, or both.")
    if rate is not None and not math.isfinite(rate):
        raise click.BadParameter(f"expected a finite number, got {rate}", param_hint="--rate")
    definition, topics = load_definition(source), settings.topics
    if catalog:
        item_count = run_coroutine(replay_catalog(settings, definition, iter_catalog_updates(definition, catalog)))
        click.echo(f"Sent {item_count:,} items to {topics.catalog}.")
    if not logs:
        return
    report = RepairReport()
    with progress_bar() as progress:
        chunks = iter_log_chunks(  # workers fill in the catalog's fields and the history, so the reader does neither
            replace(definition, history=FieldSelection()),
            logs,
            progress,
            outcomes=False,
            outcome_tables=outcome_tables,
            report=report,
        )
        first_chunk = next(chunks)  # `report.has_positions` is set once the header has been read
        replay = replay_log(settings, definition, chain([first_chunk], chunks), shown=report.has_positions, rate=rate)
        search_count, outcome_count = run_coroutine(replay)
    for repair in [("not in catalog", "item_id"), *(("empty", name) for name in definition.catalog.fields)]:
        del report.counts[repair]  # workers look the items up, and count those that they lack
    if repairs := report.format_summary():
        stderr.print(repairs)
    click.echo(
        f"Sent {search_count:,} searches to {topics.searches} and {outcome_count:,} outcomes to {topics.outcomes}."
    )
