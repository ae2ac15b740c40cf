"""`juggler worker`."""

import click

from stream_app.cli.options import with_settings
from stream_app.config.settings import Settings
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.worker.main import run_worker
lazy from stream_app.worker.worker import Worker


@click.command("worker")
@click.argument("source", metavar="DEF")
@click.option("--model", "model_file", metavar="FILE", help="Serve this model file until it is rolled back.")
@click.option(
    "--role",
    type=click.Choice(["all", "rank", "learn"]),
    default="all",
    help="`rank` leaves out the journal and retraining, and `learn` does only those.",
)
@click.option("--rename", is_flag=True, help="Take over the prefix from a definition of another name.")
@with_settings()
def command(source: str, model_file: str | None, role: str, rename: bool, settings: Settings) -> None:
    """Re-rank the searches topic, and learn from outcomes.

    Workers with one prefix share the partitions.
    """
    run_worker(Worker(settings, load_definition(source), role, model_file, rename=rename))
