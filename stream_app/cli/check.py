"""`juggler check`: whether Kafka, Redis and the schema registry are ready for a worker."""

import sys
from collections import Counter

import click

from stream_app.cli.options import KAFKA, REDIS, with_settings
from stream_app.config.settings import Settings
lazy from stream_app.cli.output import escape_control_characters, print_json
lazy from stream_app.client.preflight import check_kafka, check_redis, check_schema_registry
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.kafka.clients import run_coroutine

_COLORS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command("check")
@click.argument("source", metavar="[DEF]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@with_settings(*KAFKA, *REDIS, "journal_bytes")
def command(source: str | None, as_json: bool, settings: Settings) -> None:
    """Test the connections, topics, permissions and Redis's memory policy.

    Says what to fix, and exits with 1 on an error. With DEF, it also checks the topics of its catalog and history.
    """
    definition = load_definition(source) if source else None
    results = [
        *run_coroutine(check_kafka(settings, definition)),
        *check_redis(settings),
        *check_schema_registry(settings),
    ]
    counts = Counter(result.level for result in results)
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        for level, component, message in results:
            click.echo(
                f"{click.style(f'{level:8}', fg=_COLORS[level])}{component}: {escape_control_characters(message)}"
            )
        conclusion = "Fix the errors before you start a worker." if counts["error"] else "A worker can start."
        click.echo(f"\nErrors: {counts['error']}. Warnings: {counts['warning']}. {conclusion}")
    sys.exit(1 if counts["error"] else 0)
