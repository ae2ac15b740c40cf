"""Inferring which columns are ids, positions and outcomes, from their names and from how their values behave."""

from collections.abc import Callable

import numpy as np

from stream_app.datasets.column_mapping import match_headers
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns as names
from stream_app.datasets.inference.sampling import Column
from stream_app.messages.limits import MAX_ITEMS

MAX_GRADE = 10

_RESERVED_NAMES = {"search_id", "item_id", "position", "timestamp", "user_id"}


def find_named_column(columns: list[Column], header: str | None) -> Column | None:
    """Return the column that the user calls `header`, or None without a `header`. Raises LogError."""
    if header is None:
        return None
    for index in match_headers(header, [column.header for column in columns]):
        return columns[index]
    raise LogError(f"no column is named {header!r}; there are: {_format_headers(columns)}")


def _format_headers(columns: list[Column]) -> str:
    return ", ".join(repr(column.header[:60]) for column in columns[:60]) + ", ..." * (len(columns) > 60)


def _can_be_id(column: Column, role: str) -> bool:
    if column.name in _RESERVED_NAMES:
        return column.name == role
    return (
        bool(column.present.sum() > 0.6 * len(column.present))
        and not column.is_list
        and (column.is_integer or not column.is_number)
    )


def infer_search_id(columns: list[Column]) -> Column:
    """Return the column whose groups of rows have each position once, and most else constant. Raises LogError."""
    positions = [column for column in columns if _can_be_position(column)]
    named_positions = [column for column in positions if column.is_named(names.POSITION)]

    def is_plausible(column: Column) -> bool:
        if column.name == "search_id" or (column.is_named(names.SEARCH) and column.is_named(names.ID)):
            return column.name == "search_id" or len(column.cells) < 0.8 * len(column.codes)
        if column.is_flag or column in named_positions or not 1.25 < len(column.codes) / len(column.cells) <= MAX_ITEMS:
            return False
        return not named_positions or any(is_position(position, column) for position in named_positions)

    criteria: list[Callable[[Column], int]] = [
        lambda column: column.name == "search_id",
        lambda column: any(is_position(position, column) for position in positions),
        lambda column: not column.is_date and not column.is_named(f"{names.ITEM}|{names.USER}"),
        lambda column: column.is_named(names.SEARCH) + column.is_named(names.ID),
        lambda column: sum(other.is_constant_within(column) for other in columns),
        lambda column: len(column.cells),
    ]
    candidates = [column for column in columns if _can_be_id(column, "search_id") and is_plausible(column)]
    if not candidates:
        raise LogError(f"no column groups rows into searches. Name one with --search-id: {_format_headers(columns)}")
    for criterion in criteria:
        scores = list(map(criterion, candidates)) if len(candidates) > 1 else [0]
        candidates = [column for column, score in zip(candidates, scores, strict=True) if score == max(scores)]
    return candidates[0]


def infer_item_id(columns: list[Column], search: Column, position: Column | None = None) -> Column:
    """Return the column that identifies the items within a `search`, or else `position`. Raises LogError."""

    def rank_column(column: Column) -> tuple[int, ...]:
        name_score = column.is_named(names.ITEM) + column.is_named(names.ID) - column.is_named(names.SUPPLIER)
        return column.name in ("item_id", "id"), name_score, not column.is_number, -len(str(column.examples[0]))

    candidates = [
        column
        for column in columns
        if _can_be_id(column, "item_id")
        and not column.is_date
        and (column.name == "item_id" or column.is_unique_within(search))
        and not (column.is_number and column.is_named(f"{names.SCORE}|{names.LOW_IS_BEST}|{names.OUTCOME}"))
    ]
    if item := max(candidates, key=rank_column, default=position):
        return item
    raise LogError(
        f"no column identifies the items of a search, if {search.header!r} is the search's id. "
        "Name them with --search-id and --item-id"
    )


def _can_be_position(column: Column) -> bool:
    if not column.is_integer or not 1 <= np.nanmax(column.numbers) <= 100_000:
        return False
    counts = np.bincount(column.numbers[column.numbers > 0].astype(np.int64))
    if column.is_flag:
        return column.name == "position"
    return column.is_named(names.POSITION) or bool(counts[1] > 0.5 * counts.max())


def is_position(column: Column, search: Column) -> bool:
    """Return whether `column` numbers the items of each `search` from the top. One not shown may have 0 or nothing."""
    if not _can_be_position(column):
        return False
    is_shown = column.numbers > 0
    if len(np.unique((column.codes * len(search.cells) + search.codes)[is_shown])) < 0.95 * is_shown.sum():
        return False
    if column.is_named(names.POSITION):
        return True
    if column.is_named(names.GRADE):
        return False
    return len(np.unique(search.codes[column.numbers == 1])) > 0.5 * len(np.unique(search.codes[is_shown]))


def is_grade(column: Column) -> bool:
    """Return whether `column` holds graded relevance labels, such as 0 to 4."""
    if not (column.is_integer and column.is_named(names.GRADE)):
        return False
    return bool(np.nanmin(column.numbers) >= 0 and 1 < np.nanmax(column.numbers) <= MAX_GRADE)


def can_be_outcome(column: Column, item: Column) -> bool:
    """Return whether `column` is a grade, or a flag or count that is not an attribute of its `item`."""
    if is_grade(column):
        return True
    is_count = column.is_integer and np.nanmin(column.numbers) >= 0 and column.is_named(names.OUTCOME)
    if not (column.is_flag or (is_count and 0 < (column.numbers > 0).mean() < 0.5)):
        return False
    if column.is_named(names.ITEM_ATTRIBUTE):
        return False
    flagged_counts = np.bincount(item.codes, column.numbers > 0)
    pair_count = (flagged_counts * (np.bincount(item.codes) - 1)).sum()
    return bool(pair_count < 30 or (flagged_counts * (flagged_counts - 1)).sum() <= 0.8 * pair_count)


def infer_outcomes(columns: list[Column], item: Column, position: Column | None) -> list[Column]:
    """Return the flags that are named like outcomes, or else are rare and more frequent at top positions."""

    def decays_with_position(column: Column) -> bool:
        is_set = column.numbers > 0
        if position is None or is_set.mean() > 0.35:
            return False
        standard_error = np.nanstd(position.numbers) / np.sqrt(is_set.sum())
        return bool(np.nan_to_num(position.numbers[is_set]).mean() < np.nanmean(position.numbers) - 3 * standard_error)

    flags = [c for c in columns if can_be_outcome(c, item) and not c.is_named(names.NEGATIVE_OUTCOME)]
    outcomes = [c for c in flags if c.is_named(names.OUTCOME)] or list(filter(decays_with_position, flags))
    has_outcome = np.any([column.numbers > 0 for column in outcomes], axis=0)
    return [c for c in flags if c in outcomes or (outcomes and has_outcome[c.numbers > 0].mean() > 0.95)]
