"""Terminal output. Results go to standard output and progress to standard error. Users' text is never markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from stream_app.progress import ProgressCallback

DIRECTION_STYLES = {"better": "green", "worse": "red", "unclear": "yellow", "same": "dim"}

stdout = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    """Print Structs, dataclasses and plain data as indented JSON."""
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def make_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """Return a table of `rows`, whose cells are converted to plain text unless they are `Text`."""
    columns = (Column(Text(escape_control_characters(header)), overflow="fold") for header in headers)
    title_text = Text(escape_control_characters(title), "bold") if title else None
    table = Table(*columns, title=title_text, title_justify="left", box=box.SIMPLE_HEAD)
    if title:  # rich wraps a title at the table's width
        table.min_width = min(len(title), stdout.width)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(escape_control_characters(str(cell))) for cell in row))
    return table


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    stdout.print(make_table(headers, rows, title))


def print_line(text: str) -> None:
    """Print `text` unwrapped, with its control characters escaped."""
    stdout.print(escape_control_characters(text), soft_wrap=True)


@contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that shows one bar for each stage, if standard error is a terminal. They are erased on exit."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    task_ids: dict[str, TaskID] = {}
    bars = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal)

    def report_progress(stage: str, fraction: float) -> None:
        if stage not in task_ids:
            task_ids[stage] = bars.add_task(stage, total=1)
        bars.update(task_ids[stage], completed=fraction)

    with bars:
        yield report_progress


def escape_control_characters(text: str) -> str:
    """Replace the control characters of `text`, which a terminal would execute, by their escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
