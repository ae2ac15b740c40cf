"""`juggler demo`."""

import signal
from typing import Any

import click

from stream_app.cli.log_options import with_log_options
from stream_app.cli.output import progress_bar, stderr
lazy from stream_app.cli.demo_view import open_demo_view
lazy from stream_app.config.definition_loader import load_definition, parse_definition
lazy from stream_app.datasets.log_reader import inspect_log
lazy from stream_app.local.demo import DEFAULT_SEARCH_COUNT, run_demo
lazy from stream_app.local.demo_traffic import LogSource, SimulatedSource, TrafficSource, build_demo_definition_text


@click.command("demo")
@click.option(
    "--searches",
    "search_count",
    type=click.IntRange(1),
    help="How many to send; of a log, the newest.  [default: 24,000]",
)
@click.option(
    "--definition", "definition_source", metavar="DEF", help="The log's definition, or a variation of hotels."
)
@click.option("--log", "logs", metavar="LOG", multiple=True, help="Replay this log instead of simulating users.")
@with_log_options
def command(search_count: int | None, definition_source: str | None, logs: tuple[str, ...], **log_options: Any) -> None:
    """Watch the whole system learn, on a local Kafka and Redis.

    A worker starts on default weights, learns from outcomes, and swaps in a model if one passes the gate.
    """
    if logs and not definition_source:
        raise click.UsageError("--log needs --definition. `juggler init LOG` drafts one.")
    if not logs and any(log_options.values()):
        raise click.UsageError("--catalog and --outcomes need --log.")
    search_count = search_count or DEFAULT_SEARCH_COUNT
    definition = (
        load_definition(definition_source) if definition_source else parse_definition(build_demo_definition_text())
    )
    source: TrafficSource
    if logs:
        with progress_bar() as progress:
            log, repair_report = inspect_log(definition, logs, progress, **log_options)
        if repairs := repair_report.format_summary():
            stderr.print(repairs)
        search_count = min(search_count, len(log))
        source = LogSource(
            definition, log.slice(len(log) - search_count, len(log)), has_impressions=repair_report.has_positions
        )
    else:
        source = SimulatedSource(definition)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` starts a command with SIGINT ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with open_demo_view() as state:
            run_demo(state, definition_source, source, search_count)
    except KeyboardInterrupt:
        stderr.print("Interrupted. Kafka, Redis and the worker are stopped.")
        raise SystemExit(130) from None
