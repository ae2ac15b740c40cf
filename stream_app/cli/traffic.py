"""`juggler traffic`."""

import click

from stream_app.cli.options import KAFKA, REDIS, with_settings
from stream_app.config.settings import Settings
lazy from stream_app.experiment.assignment import TrafficLevel
lazy from stream_app.kafka.clients import run_coroutine
lazy from stream_app.serving.commands import change_traffic, fetch_traffic


@click.command("traffic")
@click.argument("level", metavar="[off|shadow|N%]", required=False)
@click.option("--create", is_flag=True, help="Create the control topic, to set a level before the first worker starts.")
@with_settings(*KAFKA, *REDIS)
def command(level: str | None, create: bool, settings: Settings) -> None:
    """Switch re-ranking off, or ramp it up.

    `off` emits the order in which items arrived. `shadow` does too, but learns and reports. `N%` re-ranks
    that share of the users. Prints the level in force and, on standard error, how many workers confirmed a change.
    """
    if level is None:
        click.echo(run_coroutine(fetch_traffic(settings)))
        return
    traffic, confirmations = run_coroutine(change_traffic(settings, TrafficLevel.parse(level), create_topic=create))
    click.echo(traffic)
    click.echo(confirmations, err=True)
