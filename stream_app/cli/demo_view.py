"""The demo on a terminal: its events as lines, and below them a live view of the current stage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from stream_app.cli.output import DIRECTION_STYLES, escape_control_characters, make_table, stdout
from stream_app.local.demo_state import DemoEvent, DemoState
from stream_app.reporting.lift_rows import LiftRow

_BAR_HALF_WIDTH = 7


@contextmanager
def open_demo_view() -> Iterator[DemoState]:
    """Yield a state whose events are printed, with its table before the summary. The live view needs a terminal."""
    start_time = time.monotonic()

    def print_event(event: DemoEvent, text: str) -> None:
        if event is DemoEvent.SUMMARY:
            live.stop()
            if state.table_rows:
                stdout.print(Text(), _build_table(state))
        first_line, *other_lines = text.split("\n")
        _print_line(f"{time.monotonic() - start_time:3.0f} s", event, first_line)
        for line in other_lines:
            _print_line("", "", line)

    state = DemoState(print_event)
    live = Live(console=stdout, get_renderable=lambda: _build_live_view(state), transient=True, refresh_per_second=5)
    with live if stdout.is_terminal else nullcontext():
        yield state


def _print_line(elapsed: str, heading: str, text: str) -> None:
    cells = Text(f"{elapsed:5}  ", "dim"), Text(f"{heading:12}", "bold cyan"), Text(escape_control_characters(text))
    if stdout.is_terminal:
        grid = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"))
        grid.add_row(*cells)
        stdout.print(grid)
    else:
        stdout.print(*cells, sep="", soft_wrap=True)


def _build_live_view(state: DemoState) -> RenderableType:
    renderables: list[RenderableType] = [Text()]
    if state.table_rows:
        renderables.append(_build_table(state))
    stage = Table.grid(padding=(0, 2))
    bar = ProgressBar(None if state.stage_fraction is None else 1, state.stage_fraction or 0, 17)
    stage.add_row(bar, Text(state.stage, "bold"))
    renderables.append(stage)
    if (status := state.status) and state.dashboard_url:
        throughput = status.throughput
        speed = f" ({throughput.rate:,.0f}/s, median {1000 * throughput.p50:.0f} ms)" if throughput.p50 else ""
        ranked_count, joined_count = sum(status.totals.searches.values()), status.journal.outcomes["joined"]
        renderables.append(Text(f"{ranked_count:,} searches ranked{speed}, {joined_count:,} outcomes joined"))
        renderables.append(Text(f"Dashboard: {state.dashboard_url}    Ctrl-C stops everything", "dim"))
    return Group(*renderables)


def _build_table(state: DemoState) -> Table:
    rows, previous_stakeholder = [], None
    for row in state.table_rows:
        style = DIRECTION_STYLES[row.direction]
        direction = _format_bar(row) if stdout.is_terminal else row.direction
        stakeholder = row.stakeholder if row.stakeholder != previous_stakeholder else ""
        rows.append((stakeholder, row.label, Text(row.difference, style), row.interval, Text(direction, style)))
        previous_stakeholder = row.stakeholder
    headers = "For", "Metric", "Change", "95% interval", " worse │ better" if stdout.is_terminal else "Result"
    table = make_table(headers, rows, state.table_title)
    has_correlations = any(row.unit == "τ" for row in state.table_rows)
    table.caption = "τ is the agreement with the order by that field, from −1 to 1.\n" if has_correlations else " "
    table.show_edge, table.caption_justify = False, "left"
    return table


def _format_bar(row: LiftRow) -> str:
    change = row.bar[1]
    bar = "■" * max(1, round(abs(change) * _BAR_HALF_WIDTH)) * bool(change)
    left, right = ("", bar) if change > 0 else (bar, "")
    return f"{left:>{_BAR_HALF_WIDTH}}│{right}"
