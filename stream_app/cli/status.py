"""`juggler status`."""

import click
import msgspec

from stream_app.cli.options import KAFKA, REDIS, with_settings
from stream_app.cli.output import print_json, progress_bar
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.runtime.problem import Problem
lazy from stream_app.cli.status_output import print_segment_lift, print_status
lazy from stream_app.config.definition import Definition
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.experiment.lift import Lift
lazy from stream_app.kafka.clients import run_coroutine
lazy from stream_app.reporting.status import KafkaStatus, Status
lazy from stream_app.storage.lift_reports import read_segment_lift
lazy from stream_app.storage.model_registry import ModelRegistry
lazy from stream_app.storage.redis_store import RedisStore
lazy from stream_app.worker.status import build_status_without_redis, read_installation_status, read_kafka_status


@click.command("status")
@click.option("--definition", "source", metavar="DEF", help="By default, that of the worker that started last.")
@click.option("--by", "field", metavar="FIELD", help="Also show live lift for each value of this context field.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings(*KAFKA, *REDIS)
def command(source: str | None, field: str | None, as_json: bool, settings: Settings) -> None:
    """Show the installation's health, who is served what, the next step, and live lift.

    If Kafka or Redis is unavailable, it shows what the other knows, and exits 1.
    """
    definition = load_definition(source) if source else None
    errors = []
    kafka: KafkaStatus | Problem
    status: Status
    try:
        kafka = run_coroutine(read_kafka_status(settings))
    except JugglerError as error:
        errors.append(str(error))
        kafka = Problem("kafka_unreachable", str(error), "Check the brokers with `juggler check`.", "critical")
    try:
        status = read_installation_status(settings, definition, kafka=kafka)
    except JugglerError as error:
        errors.append(str(error))
        status = build_status_without_redis(settings, str(error), kafka=kafka)
    segment_lifts = _read_segment_lifts(settings, definition, field) if field and not status.error else []
    if as_json:
        segments = {served.policy: lifts for served, lifts in segment_lifts}
        print_json(msgspec.to_builtins(status) | ({"by": field, "segments": segments} if field else {}))
    else:
        print_status(status)
        if segment_lifts:
            click.echo(f"\nLive lift by {field} covers all models so far, on the journal's sample.")
        for served, lifts in segment_lifts:
            print_segment_lift(served, field or "", lifts)
    if errors:
        raise JugglerError("\n".join(errors))


def _read_segment_lifts(
    settings: Settings, definition: Definition | None, field: str
) -> list[tuple[Definition, dict[str, Lift]]]:
    """Return each served policy's definition, with its lift by the value of `field`, from the journal's sample."""
    store = RedisStore(settings)
    index = ModelRegistry(store).read_index()
    served_definitions = index.get_served_policies(definition or index.get_deployment().definition)
    with progress_bar() as progress:
        return [(served, read_segment_lift(store, served, field, progress)) for served in served_definitions]
