"""`juggler forget`."""

import click

from stream_app.cli.options import KAFKA, REDIS, with_settings
from stream_app.config.settings import Settings
lazy from stream_app.kafka.clients import run_coroutine
lazy from stream_app.serving.commands import forget_user


@click.command("forget")
@click.argument("user_id")
@with_settings(*KAFKA, *REDIS)
def command(user_id: str, settings: Settings) -> None:
    """Erase a user from the journal and from every worker's history.

    The user's past searches and outcomes are never stored again, even if Kafka still has them.
    """
    search_count, confirmations = run_coroutine(forget_user(settings, user_id))
    click.echo(f"Erased {search_count:,} searches from the journal, and the user's history. {confirmations}")
