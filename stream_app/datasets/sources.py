"""Telling the sources of a log apart: tables of impressions, tables of outcomes, and message dumps."""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stream_app.config.definition import Definition
from stream_app.datasets.column_mapping import (
    RANDOMIZED,
    find_column,
    find_columns,
    find_impression_type_column,
    is_impression_type,
    match_headers,
    require_columns,
)
from stream_app.datasets.files import LogError, list_files
from stream_app.datasets.inference.name_patterns import TYPE_HEADERS
from stream_app.datasets.record_files import is_json_file, iter_record_batches
from stream_app.datasets.table_sources import open_table
from stream_app.datasets.tables import Table, is_data_frame

type OutcomeTables = Iterable[tuple[str, Any]] | Mapping[str, Any]
"""Pairs of an outcome type and a path or data frame."""


class LogSources(NamedTuple):
    """An outcome type is None where each row or message states its own."""

    item_tables: list[tuple[Table, int | None]]  # with the column of event types, if only some rows are impressions
    outcome_tables: list[tuple[Table, str | None]]
    record_sources: list[tuple[Any, str | None]]
    messages: Iterable[object]
    description: str


def resolve_sources(source: Any) -> tuple[list[Any], Iterable[object]]:
    """Return the files and data frames of `source`, or else its messages. It is one of them, or an iterable."""
    if isinstance(source, str | PathLike) or is_data_frame(source):
        source = [source]
    entries = iter(source)
    first = list(islice(entries, 1))
    if first and not (isinstance(first[0], str | PathLike) or is_data_frame(first[0])):
        return [], chain(first, entries)
    expanded = ([entry] if is_data_frame(entry) else list_files(Path(entry)) for entry in chain(first, entries))
    return list(chain.from_iterable(expanded)), ()


def sample_json_records(source: Any) -> list[dict[str, Any]]:
    """Return the objects among the first records of `source`."""
    records = []
    with closing(iter_record_batches(source)) as batches:
        for _, record in next(batches, ((), 0))[0]:
            with suppress(ValueError, RecursionError):
                records.append(msgspec.json.decode(record, type=dict[str, Any]))
    return records


def classify_sources(
    definition: Definition, source: Any, outcome_tables: OutcomeTables, *, needs_outcomes: bool
) -> LogSources:
    """Open the parts of the log `source` and of `outcome_tables`. Raises LogError if a table lacks a needed column."""
    entries, messages = resolve_sources(source)
    names = ["the table" if is_data_frame(entry) else str(entry) for entry in entries]
    description = ", ".join(names[:3] + ["..."] * (len(names) > 3)) or "the messages"
    sources = LogSources([], [], [], messages, description)
    tables: list[tuple[Table, dict[str, int]]] = []
    for entry in entries:
        if is_json_file(entry) and not _has_item_rows(definition, entry):
            sources.record_sources.append((entry, None))
            continue
        table = open_table(entry)
        columns = find_columns(definition, table)[0]
        if definition.transforms.keys() - {"catalog"} and not columns.keys() >= {"search_id", "item_id"}:
            sources.record_sources.append((entry, None))
        else:
            tables.append((table, columns))
    for outcome_type, given in outcome_tables.items() if isinstance(outcome_tables, Mapping) else outcome_tables:
        if outcome_type not in definition.outcomes:
            raise LogError(f"--outcomes {outcome_type}: the types of [outcomes] are {', '.join(definition.outcomes)}")
        for entry in resolve_sources(given)[0]:
            if is_json_file(entry) and ("outcomes" in definition.transforms or "item_id" in definition.paths):
                sources.record_sources.append((entry, outcome_type))
            else:
                sources.outcome_tables.append((open_table(entry), outcome_type))
    _classify_tables(definition, tables, sources, needs_outcomes=needs_outcomes)
    return sources


def _has_item_rows(definition: Definition, path: Path) -> bool:
    """Return whether the JSON file `path` is a table with one row an item or a search, and not a dump of messages."""
    if definition.transforms or definition.paths:
        return False
    records = sample_json_records(path)
    keys = list({key: None for record in records for key in record})
    items = [item for record in records if isinstance(record.get("items"), list) for item in record["items"]]
    if "items" in keys:  # a row with a list of items is a message, unless the items carry their outcomes
        keys = list({key: None for item in items if isinstance(item, dict) for key in item})
    has_outcomes = any(match_headers(_get_member_name(definition, name), keys) for name in definition.outcomes)
    if items:
        return has_outcomes and not any(record.keys() & {"item_id", "shown"} for record in records)
    if not has_outcomes and {"type", "shown"} & {*keys} - {*definition.items, *definition.context}:
        return has_impression_rows(records)
    item_headers = (definition.columns.get("item_id", "item_id").partition(".")[0], "item_ids")
    return any(match_headers(header, keys) for header in item_headers)


def has_impression_rows(records: list[dict[str, Any]]) -> bool:
    """Return whether the JSON `records` are a table of events: each has a type, and some are impressions."""
    types = [next((record[key] for key in TYPE_HEADERS if key in record), None) for record in records]
    is_flat = not any(record.keys() & {"items", "shown"} for record in records)
    return is_flat and all(types) and any(map(is_impression_type, types))


def _get_member_name(definition: Definition, outcome: str) -> str:
    """Return the key of `outcome` within an item, given a header such as `items.grade >= 2`."""
    return definition.columns.get(outcome, outcome).partition(">=")[0].rpartition(".")[2].strip()


def _classify_tables(
    definition: Definition, tables: list[tuple[Table, dict[str, int]]], sources: LogSources, *, needs_outcomes: bool
) -> None:
    """Add each of `tables` to `sources`. An outcome table has outcomes that another source's searches lack."""
    fields = [name for name in (*definition.context, *definition.items) if name not in definition.catalog.fields]
    item_tables: list[tuple[Table, dict[str, int], int | None]] = []
    for table, columns in tables:
        outcomes = columns.keys() & definition.outcomes
        has_types = "type" not in fields and find_column(table, TYPE_HEADERS) is not None
        others = [other for _, other in tables if other is not columns]
        supplements = any(not outcomes & other.keys() for other in others) if outcomes else has_types and bool(others)
        lacks_searches = not columns.keys() >= {"search_id", *fields}
        type_column = None if outcomes or lacks_searches else find_impression_type_column(table)
        if type_column is not None:
            sources.outcome_tables.append((table, None))
            item_tables.append((table, columns, type_column))
        elif (supplements and (lacks_searches or "position" not in columns)) or (
            (outcomes or has_types) and lacks_searches and sources.record_sources
        ):
            sources.outcome_tables.append((table, None))
        else:
            item_tables.append((table, columns, None))
    supplied = {outcome_type for _, outcome_type in (*sources.outcome_tables, *sources.record_sources)}
    for table, columns, type_column in item_tables:
        required = ["search_id", "item_id", *fields]
        required += [name for name in definition.columns if name not in (*definition.outcomes, *definition.items)]
        if needs_outcomes:
            required += [name for name in definition.outcomes if not supplied & {None, name}]
            is_export = "$arm" in columns
            required += [RANDOMIZED] if definition.position_bias.randomized and not is_export else []
        require_columns(definition, table, columns, required)
        sources.item_tables.append((table, type_column))
