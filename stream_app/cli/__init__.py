"""The command line: argument handling and printing, nothing else."""

import errno
import os
from importlib import import_module
from typing import Any

import click

from stream_app.errors import JugglerError

# In the order of `--help`. Each is the click command `command` in the module of that name.
COMMANDS = (
    *("demo", "services", "init", "validate", "schema", "train", "evaluate", "rank"),
    *("check", "worker", "replay", "tail", "status", "traffic", "retrain", "models"),
    *("experiment", "explain", "export", "forget"),
)


class _CommandGroup(click.Group):
    """Imports a command's module on demand, and prints the errors that users can cause without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except JugglerError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:  # numpy's and Arrow's messages give the size of the allocation
            detail = f" ({error})" if str(error) else ""
            raise click.ClickException(f"out of memory{detail}: use a smaller log, or more memory") from None
        except UnicodeEncodeError as error:  # Python keeps an argument's invalid bytes as surrogates
            raise click.ClickException(f"{error.object!a:.100} cannot be encoded as {error.encoding}") from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # click exits silently when a reader such as `head` closes the pipe
                raise
            raise click.ClickException(str(error)) from None


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="juggler")
def main() -> None:
    """Juggler re-ranks a marketplace's search results for shoppers, suppliers and the platform at once.

    DEF is a definition's path or a preset's name. To see the whole system, run `juggler demo`.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no command gains from more, and idle threads spin
