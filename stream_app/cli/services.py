"""`juggler services`."""

import signal
import sys
import time
from contextlib import ExitStack, suppress

import click

from stream_app.cli.output import progress_bar
lazy from stream_app.local.programs import ServiceError
lazy from stream_app.local.services import run_local_services


@click.command("services")
def command() -> None:
    """Run a local Kafka and Redis until interrupted.

    Prints the settings that point other commands at them. Their data is temporary.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with progress_bar() as progress:
            services = stack.enter_context(run_local_services(progress))
        for name, value in services.environment.items():
            click.echo(f"{name}={value}")
        while True:
            time.sleep(0.5)
            for server in (services.kafka, services.redis):
                if (exit_code := server.process.poll()) is not None:
                    raise ServiceError(f"{server.name} exited with code {exit_code}.")
