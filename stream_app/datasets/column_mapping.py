"""Finding the columns of a table that hold a definition's names."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import islice

from stream_app.config.definition import LOG_COLUMNS, Definition
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns
from stream_app.datasets.tables import Table
from stream_app.messages.search_decoder import get_search_paths

ARM = "$arm"
MODEL_POSITION = "$model_position"
RANDOMIZED = "$randomized"

_THRESHOLD = re.compile(r"(.+?) *>= *(\d+(?:\.\d+)?)")
_ITEM_LIST_HEADERS = ("item_ids", "items")


def normalize_header(header: str) -> str:
    """Return the form in which headers are compared: `Search Id` and `searchId` are `search_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return "_".join(re.findall(r"[^\W_]+", words.casefold()))


def match_headers(name: str, headers: Sequence[str]) -> list[int]:
    """Return the indices of the `headers` that equal `name`, else spell it otherwise, else end in `.name`."""
    if exact := [index for index, header in enumerate(headers) if header == name]:
        return exact
    target = normalize_header(name)
    for parts in (headers, [header.rpartition(".")[2] for header in headers]):
        if matches := [index for index, part in enumerate(parts) if normalize_header(part) == target != ""]:
            return matches
    return []


def get_value_name(outcome: str) -> str:
    """Return the internal name of the column with the real amounts of `outcome`."""
    return f"${outcome}_value"


def get_optional_headers(definition: Definition) -> dict[str, str]:
    """Return the header of each column that only Juggler's own logs need to have, by its internal name.

    A header that the definition uses for something else has the prefix `juggler_`.
    """
    names = (ARM, MODEL_POSITION, *map(get_value_name, definition.outcomes))
    headers = {name: get_unclaimed_header(definition, name[1:]) for name in names}
    randomized = definition.position_bias.randomized
    return headers | ({RANDOMIZED: definition.columns.get(randomized, randomized)} if randomized else {})


def get_unclaimed_header(definition: Definition, header: str) -> str:
    """Return `header`, with the prefix `juggler_` if the definition has a field or a column of that name."""
    claimed = (*definition.context, *definition.items, *definition.outcomes, *definition.columns.values())
    return f"juggler_{header}" if normalize_header(header) in map(normalize_header, claimed) else header


def find_columns(definition: Definition, table: Table) -> tuple[dict[str, int], dict[str, float]]:
    """Return the index in `table` of each name that it has, and the threshold of each outcome that has one.

    `columns.good = "grade >= 3"` reads the outcome `good` from the column `grade`, with the threshold 3.
    """
    search_paths, item_paths = get_search_paths(definition)
    nested_headers = {name: ".".join(path) for name, path in search_paths.items()}
    nested_headers |= {name: ".".join(search_paths["items"] + path) for name, path in item_paths.items()}
    renamed = set(map(normalize_header, definition.columns.values()))
    candidates = {
        name: [definition.columns.get(name, name), *filter(None, [nested_headers.get(name)])]
        for name in (*LOG_COLUMNS, *definition.context, *definition.items, *definition.outcomes)
        if name in definition.columns or name not in LOG_COLUMNS or name not in renamed
    }
    if "item_id" in candidates:
        candidates["item_id"] += [nested_headers["id"], nested_headers["items"], *_ITEM_LIST_HEADERS]
    candidates |= {name: [header] for name, header in get_optional_headers(definition).items()}
    columns, thresholds = {}, {}
    for name, headers in candidates.items():
        threshold = _THRESHOLD.fullmatch(headers[0]) if name in definition.outcomes else None
        if threshold and headers[0] not in table.headers:
            headers, thresholds[name] = [threshold[1]], float(threshold[2])
        if (index := find_column(table, headers)) is not None:
            columns[name] = index
    return columns, thresholds


def find_column(table: Table, headers: Iterable[str]) -> int | None:
    """Return the index in `table` of the first of `headers` that it has. Raises LogError if it has that one twice."""
    for header in headers:
        matches = match_headers(header, table.headers)
        if len(matches) > 1:
            actual = ", ".join(repr(table.headers[index]) for index in matches)
            raise LogError(f"{table.name} has {len(matches)} columns named {header!r} ({actual}); rename all but one")
        if matches:
            return matches[0]
    return None


def is_impression_type(cell: object) -> bool:
    """Return whether `cell`, in a column of event types, denotes an impression."""
    return name_patterns.matches_words(name_patterns.IMPRESSION_TYPE, normalize_header(str(cell)))


def find_impression_type_column(table: Table) -> int | None:
    """Return the index of the event types of `table`, if it has one row an event and impressions are among them."""
    for header in name_patterns.TYPE_HEADERS:
        for index in {*match_headers(header, table.headers)} - table.list_columns:
            for raw, _ in islice(table.iter_batches([index]), 1):
                if any(map(is_impression_type, raw[index].unique()[:100].to_pylist())):
                    return index
    return None


def guess_column(table: Table, role: str, excluded: Iterable[int] = ()) -> int | None:
    """Return the index of the only header of `table` that is a usual name for `role`, other than the `excluded`."""
    names = [normalize_header(header.rpartition(".")[2]) for header in table.headers]
    for pattern in name_patterns.ROLE_HEADERS[role]:
        matches = {index for index, name in enumerate(names) if re.fullmatch(pattern, name)} - set(excluded)
        if len(matches) == 1:
            return matches.pop()
    return None


def find_catalog_id_column(table: Table, log_header: str | None) -> int | None:
    """Return the index of the item ids in the catalog `table`. `log_header` is their header in the log."""
    index = find_column(table, [log_header or "item_id", "item_id"])
    if index is None and "id" in table.headers:
        return table.headers.index("id")
    return guess_column(table, "catalog_id") if index is None else index


def require_columns(definition: Definition, table: Table, columns: dict[str, int], names: Iterable[str]) -> None:
    """Raise a LogError with the nearest headers of `table`, unless `columns` has all of `names`."""
    if not (absent := [name for name in dict.fromkeys(names) if name not in columns]):
        return
    unused = [header for index, header in enumerate(table.headers) if index not in columns.values()] or table.headers
    headers = {RANDOMIZED: str(definition.position_bias.randomized)} | definition.columns
    listed = ", ".join(_format_with_nearest(headers.get(name, name), unused) for name in absent[:5])
    remainder = f", nor {len(absent) - 5} more" if len(absent) > 5 else ""
    advice = f'If it has another name, map it in the definition, under [columns]: {absent[0]} = "its name"'
    if absent[0] in definition.outcomes:
        advice += f". If it is in a table of its own, add --outcomes {absent[0]}=FILE"
    elif absent[0] == RANDOMIZED:
        advice = "Check position_bias.randomized"
    raise LogError(f"{table.name} has no column {listed}{remainder}. {advice}")


def _format_with_nearest(name: str, headers: list[str]) -> str:
    nearest = get_close_matches(name, headers) or get_close_matches(name, headers, cutoff=0)
    return f"{name!r} (nearest: {', '.join(repr(header[:60]) for header in nearest)})"
