"""The options of every command that reads a log."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def _parse_outcome_tables(context: click.Context, option: click.Parameter, values: Any) -> list[tuple[str, Path]]:
    pairs = [value.partition("=") for value in values]
    for outcome_type, _, path in pairs:
        if not (outcome_type and path):
            raise click.BadParameter(f"expected TYPE=FILE, as in purchase=orders.csv, got {outcome_type!r}")
    return [(outcome_type, Path(path).expanduser()) for outcome_type, _, path in pairs]


def with_log_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--catalog` and `--outcomes`, which `command` receives as `catalog` and `outcome_tables` for `read_log`."""
    command = click.option(
        "--outcomes",
        "outcome_tables",
        metavar="TYPE=FILE",
        multiple=True,
        callback=_parse_outcome_tables,
        help="A table of outcomes of one type, with item_id and either search_id or user_id and timestamp. Repeatable.",
    )(command)
    return click.option(
        "--catalog",
        metavar="FILE",
        type=click.Path(path_type=Path),
        help="A table with item_id and the fields of [catalog].",
    )(command)
