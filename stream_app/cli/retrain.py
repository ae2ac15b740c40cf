"""`juggler retrain`."""

import sys

import click

from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import print_line, progress_bar
from stream_app.config.settings import Settings, parse_duration
from stream_app.errors import JugglerError
lazy from stream_app.storage.redis_store import RedisStore
lazy from stream_app.storage.retraining_state import HEARTBEAT_TIMEOUT_SECONDS, RetrainingStore

_NOT_PROMOTED_EXIT_CODE = 3


def _parse_timeout(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"expected {error}") from None


@click.command("retrain")
@click.option("--wait", is_flag=True, help="Print the result. Exit 0 if promoted, 3 if not, 1 on failure.")
@click.option("--timeout", type=_parse_timeout, metavar="T", default="1h", show_default=True, help="How long to wait.")
@with_settings(*REDIS)
def command(wait: bool, timeout: float, settings: Settings) -> None:
    """Ask the workers to retrain every served policy from the journal.

    The exit code is that of the default policy.
    """
    retraining_store = RetrainingStore(RedisStore(settings))
    requested_at = retraining_store.request_retraining()
    if not wait:
        click.echo("Requested a retraining. `juggler status` shows its progress.")
        if requested_at - retraining_store.read_scheduler_state().heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS:
            click.echo(f"No worker retrains under the prefix {settings.prefix!r}: the request waits for one.", err=True)
        return
    with progress_bar() as progress:
        result = retraining_store.wait_for_result(requested_at, timeout, progress)
    if result.status == "failed":
        raise JugglerError(str(result))
    print_line(str(result))
    sys.exit(0 if result.status == "promoted" else _NOT_PROMOTED_EXIT_CODE)
