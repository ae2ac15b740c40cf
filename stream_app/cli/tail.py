"""`juggler tail`."""

import sys
from contextlib import aclosing, suppress

import click

from stream_app.cli.options import KAFKA, with_settings
from stream_app.config.settings import Settings
lazy from stream_app.client.tail import tail_topic
lazy from stream_app.kafka.clients import run_coroutine


@click.command("tail")
@click.argument("topic", default="ranked")
@click.option("--count", "-n", type=click.IntRange(1), help="End after this many messages.")
@click.option("--new", is_flag=True, help="Skip what the topic already holds.")
@click.option("--follow/--no-follow", default=True, help="Wait for more, or end with what the topic holds.")
@with_settings(*KAFKA)
def command(topic: str, count: int | None, new: bool, follow: bool, settings: Settings) -> None:
    """Print a topic, one message a line, as JSON.

    TOPIC is ranked (the default), searches, outcomes, catalog, served, control, dead-letters, or a full name.
    """
    name = settings.topics._asdict().get(topic.replace("-", "_"), topic)

    async def print_lines() -> None:
        remaining_count = count or sys.maxsize
        async with aclosing(tail_topic(settings, name, new=new, follow=follow)) as batches:
            async for lines in batches:
                click.echo(b"\n".join(lines[:remaining_count]))
                remaining_count -= len(lines)
                if remaining_count <= 0:
                    return

    with suppress(KeyboardInterrupt):
        run_coroutine(print_lines())
