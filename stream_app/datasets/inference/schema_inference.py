"""Inferring the schema of a log from samples of its sources: roles, outcomes and candidate fields."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stream_app.datasets.column_mapping import (
    find_catalog_id_column,
    find_column,
    find_impression_type_column,
    guess_column,
    match_headers,
    normalize_header,
)
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns as names
from stream_app.datasets.inference import sampling
from stream_app.datasets.inference.column_roles import (
    can_be_outcome,
    find_named_column,
    infer_item_id,
    infer_outcomes,
    infer_search_id,
    is_grade,
    is_position,
)
from stream_app.datasets.inference.event_templates import MatchedTemplate, load_templates, match_template
from stream_app.datasets.inference.sampling import Column, MessageSample, TableSampler
from stream_app.datasets.record_files import is_json_file, iter_record_batches
from stream_app.datasets.sources import has_impression_rows, resolve_sources, sample_json_records
from stream_app.datasets.table_sources import open_table
from stream_app.datasets.tables import Table

TARGET_LEAKAGE = "target leakage: it is known only after the outcome"

_MAX_OUTCOME_TYPES = 20


@dataclass
class InferredSchema:
    """`roles` has the columns that Juggler knows by name. `paths` is None for a table."""

    roles: dict[str, Column] = field(default_factory=dict)
    outcome_headers: list[str] = field(default_factory=list)  # of columns in a table
    outcome_types: list[str] = field(default_factory=list)  # of messages and outcome tables
    grades: dict[str, list[int]] = field(default_factory=dict)  # by header: the positive grades that occur
    context: dict[Column, str] = field(default_factory=dict)  # kinds, as in the next
    items: dict[Column, str] = field(default_factory=dict)
    catalog: list[Column] = field(default_factory=list)  # those of `items` that are looked up
    excluded: dict[Column, str] = field(default_factory=dict)  # reasons
    randomized: Column | None = None
    paths: dict[str, str] | None = None
    template: MatchedTemplate | None = None
    has_item_lists: bool = False

    @property
    def has_order(self) -> bool:
        """Whether the log tells the order of a search's items."""
        return self.paths is not None or self.has_item_lists or bool(self.roles.keys() & {"position", "arrival"})


def infer_schema(
    log: Any,
    role_headers: dict[str, str],
    outcome_headers: Sequence[str] = (),
    catalog: Path | None = None,
    outcome_types: Sequence[str] = (),
) -> InferredSchema:
    """Infer the schema of the files `log`. Raises LogError if ids or outcomes cannot be found.

    `role_headers` (by role) and `outcome_headers` are the user's choices. `outcome_types` have tables of their own.
    """
    sources = resolve_sources(log)[0]
    record_sources = list(filter(_may_hold_events, sources))
    template = match_template(_sample_records(record_sources)) if record_sources else None
    dumps = record_sources if template else [s for s in sources if is_json_file(s) and not _is_json_table(s)]
    tables = [open_table(source) for source in sources if source not in dumps]
    if template or not tables or any(map(_has_searches, dumps[:3])):
        schema = _infer_message_schema(dumps, role_headers, template)
    else:
        tables.sort(key=lambda table: (guess_column(table, "position") is None, -len(table.headers)))
        schema = _infer_table_schema(_select_parts(tables), role_headers, outcome_headers)
        types = [record.get("type") for dump in dumps for record in sample_json_records(dump)]
        schema.outcome_types += [name for name in types if isinstance(name, str)]
        tables = [table for table in tables if set(table.headers) != set(tables[0].headers)]
    for table in {tuple(table.headers): table for table in tables}.values():
        _add_outcome_table(schema, table)
    known_names = set(map(normalize_header, schema.outcome_headers))
    all_types = dict.fromkeys([*sorted(filter(_is_outcome_type, schema.outcome_types)), *outcome_types])
    schema.outcome_types = [name for name in all_types if name not in known_names]
    if not (schema.outcome_headers or schema.outcome_types):
        raise LogError(
            f"{sources[0]} seems to have no outcome, such as a click: a message with a search's id, an item's id and a "
            "type, or a column of 0 and 1. Name it with --outcome, or give its table with --outcomes TYPE=FILE"
        )
    if catalog:
        tables = list(map(open_table, resolve_sources(catalog)[0]))
        columns = TableSampler(_select_parts(tables)).sample_rows()
        id_index = find_catalog_id_column(tables[0], schema.roles["item_id"].header)
        _add_catalog_fields(schema, [column for index, column in enumerate(columns) if index != id_index])
    return schema


def _select_parts(tables: Sequence[Table]) -> list[Table]:
    return [table for table in tables if table.headers == tables[0].headers]


def _may_hold_events(source: Path) -> bool:
    """Return whether `source` is JSON, or a table with nested columns or one that a template names."""
    if is_json_file(source):
        return True
    table = open_table(source)
    prefixes = tuple(template.column_prefix for template in load_templates() if template.column_prefix)
    return any(("." in header and not table.is_text) or header.lower().startswith(prefixes) for header in table.headers)


def _sample_records(sources: Sequence[Path]) -> list[bytes]:
    records = []
    for source in sources[:20]:
        with closing(iter_record_batches(source)) as batches:
            batch_count = 40 if is_json_file(source) else 4
            records += [record for batch, _ in islice(batches, batch_count) for _, record in batch]
    return [record.decode(errors="replace").encode() for record in records[:: 1 + len(records) // 4000]]


def _has_searches(path: Path) -> bool:
    def has_list(value: object) -> bool:
        return (
            any(map(has_list, value.values())) if isinstance(value, dict) else isinstance(value, list) and bool(value)
        )

    return any(
        has_list(record) and "type" not in record and "shown" not in record for record in sample_json_records(path)
    )


def _is_json_table(path: Path) -> bool:
    """Return whether the records of `path` are rows: they or their items have outcomes or positions, and no types."""
    records = sample_json_records(path)
    lists = [[v for value in record.values() if isinstance(value, list) for v in value] for record in records]
    items = [item for elements in lists for item in elements if isinstance(item, dict)]
    if items and not all("items" in record or elements for record, elements in zip(records, lists, strict=True)):
        return False
    keys = list({key: None for row in items or records for key in row})
    all_keys = list({key: None for record in records for key in record})
    if any(match_headers(header, all_keys) for header in (*names.TYPE_HEADERS, "shown")):
        return has_impression_rows(records)
    return any(map(_is_outcome_header, keys)) or ("position" in keys and "items" not in all_keys)


def _is_outcome_header(header: str) -> bool:
    return names.matches_words(names.OUTCOME, normalize_header(header))


def _is_outcome_type(name: str) -> bool:
    return not names.matches_words(f"{names.NEGATIVE_OUTCOME}|removed?|impression|hover", normalize_header(name))


def _infer_table_schema(
    parts: Sequence[Table], role_headers: dict[str, str], outcome_headers: Sequence[str]
) -> InferredSchema:
    has_flags = outcome_headers or any(map(_is_outcome_header, parts[0].headers))
    sampler = TableSampler(parts, None if has_flags else find_impression_type_column(parts[0]))
    item_rows = sampler.sample_item_lists(role_headers.get("item_id"))
    columns = item_rows or sampler.sample_rows()
    search = find_named_column(columns, role_headers.get("search_id")) or infer_search_id(columns)
    if not item_rows and (len(parts) > 1 or len(search.codes) >= sampling.SAMPLE_ROWS // 100):  # rows may be missing
        columns = sampler.sample_whole_searches(search)
    search = columns[sampler.headers.index(search.header)]
    schema = InferredSchema({"search_id": search}, has_item_lists=bool(item_rows))
    schema.outcome_types = list(sampler.other_types)[:_MAX_OUTCOME_TYPES]
    remaining = [column for column in columns if column is not search and column.name and column.present.any()]
    search_columns = [c for c in remaining if c.name not in ("item_id", "position") and c.is_constant_within(search)]
    item_columns = [column for column in remaining if column not in search_columns]
    positions = [column for column in item_columns if is_position(column, search) and not column.is_named(names.ID)]
    position = find_named_column(columns, role_headers.get("position")) or max(
        (column for column in positions if column.name not in ("arrival", "model_position")),
        key=lambda column: (column.name == "position", column.is_named(names.POSITION), column.is_named(names.RANK)),
        default=None,
    )
    schema.roles |= {"position": position} if position else {}
    schema.roles |= {column.name: column for column in positions if column.name == "arrival"}
    candidates = [column for column in item_columns if column not in schema.roles.values()]
    item = find_named_column(columns, role_headers.get("item_id")) or infer_item_id(candidates, search, position)
    schema.roles["item_id"] = item
    if search in (item, position):
        raise LogError(f"{search.header!r} cannot be both the search's id and the item's id or position")
    outcomes = [column for header in outcome_headers if (column := find_named_column(columns, header))]
    outcomes = outcomes or infer_outcomes([column for column in candidates if column is not item], item, position)
    schema.outcome_headers = [column.header for column in outcomes]
    for column in filter(is_grade, outcomes):
        schema.grades[column.header] = np.unique(column.numbers[column.numbers > 0]).astype(int).tolist()
    value_names = {f"{column.name}_value" for column in outcomes} | {"model_position"}
    search_columns, item_columns = (
        [column for column in group if column not in outcomes and column.name not in value_names]
        for group in (search_columns, item_columns)
    )
    _add_fields(schema, search_columns, item_columns)
    return schema


def _add_outcome_table(schema: InferredSchema, table: Table) -> None:
    """Add the outcomes of `table`, a part of the log whose headers differ from those of its impressions."""
    columns = TableSampler([table]).sample_rows()
    flags = [column.header for column in columns if column.is_flag and column.is_named(names.OUTCOME)]
    if flags:
        schema.outcome_headers += [header for header in flags if header not in schema.outcome_headers]
    elif (index := find_column(table, names.TYPE_HEADERS)) is not None:
        schema.outcome_types += list(map(str, columns[index].examples[:_MAX_OUTCOME_TYPES]))
    elif schema.roles["search_id"].header not in table.headers or len(table.headers) <= 5:
        raise LogError(
            f"{table.name} has other columns than the table of impressions. If it holds outcomes, give it as "
            f"--outcomes TYPE={table.name}; if it holds item fields, as --catalog {table.name}"
        )


def _infer_message_schema(
    sources: Sequence[Path], role_headers: dict[str, str], template: MatchedTemplate | None
) -> InferredSchema:
    sample = MessageSample(sources, template.transforms if template else {})
    role_headers = {"search_id": "search_id", "item_id": "id"} if template else role_headers
    search = find_named_column(sample.search_columns, role_headers.get("search_id")) or infer_search_id(
        sample.search_columns
    )
    item = find_named_column(sample.item_columns, role_headers.get("item_id")) or infer_item_id(
        sample.item_columns, search
    )
    schema = InferredSchema(
        {"search_id": search, "item_id": item}, paths={"items": sample.items_path}, template=template
    )
    assert schema.paths
    events = sample.event_columns
    if template:
        type_column = next((column for column in events if column.header == "type"), None)
    else:
        links = {"outcome_search_id": _find_link(events, search), "item_id": _find_link(events, item)}
        type_column = max(
            (column for column in events if column not in links.values() and len(column.cells) <= _MAX_OUTCOME_TYPES),
            key=lambda c: (c.is_named("type|event|action|kind|name"), len(c.examples) > 1, c.is_named("type")),
            default=None,
        )
        links["outcome_type"] = type_column
        schema.paths |= {name: column.header for name, column in links.items() if column}
    schema.outcome_types = list(type_column.examples[:_MAX_OUTCOME_TYPES]) if type_column else []
    message_keys = ("_juggler", "history", "previous_items", "policy", "model_position")
    search_columns = [column for column in sample.search_columns if column.header not in message_keys]
    _add_fields(schema, search_columns, sample.item_columns)
    _add_catalog_fields(schema, [column for column in sample.catalog_columns if column.header != "id"])
    return schema


def _find_link(event_columns: list[Column], ids: Column) -> Column | None:
    """Return the column of the events that shares most values with `ids`, if any shares one."""
    known_ids = set(ids.cells)
    overlaps = {column: len(known_ids.intersection(column.examples)) for column in event_columns}
    best = max(overlaps, key=lambda column: (overlaps[column], column.name == ids.name), default=None)
    return best if best and overlaps[best] else None


def _add_fields(schema: InferredSchema, search_columns: list[Column], item_columns: list[Column]) -> None:
    search, item = schema.roles["search_id"], schema.roles["item_id"]
    timestamps = [column for column in search_columns if column.is_date and _is_search_time(column)]
    users = [column for column in search_columns if column.is_named(names.USER) and column is not search]
    for role, candidates in (("timestamp", timestamps), ("user_id", users)):
        if candidates := [column for column in candidates if column not in schema.roles.values()]:
            schema.roles[role] = max(candidates, key=lambda column: column.name == role)
    is_export = "arrival" in schema.roles or schema.paths is not None
    for column in (column for column in search_columns if column not in schema.roles.values()):
        if column.is_flag and column.is_named(names.RANDOMIZED) and schema.randomized is None:
            schema.randomized = column
        elif column.is_flag and column.is_named(names.OUTCOME) and not column.is_named(names.ITEM_ATTRIBUTE):
            schema.excluded[column] = TARGET_LEAKAGE
        elif column.is_named("session_?id|session$"):
            schema.excluded[column] = "a session id does not recur"
        elif column.header in ("arm", "model", "policy") and is_export:
            schema.excluded[column] = "it says what ranked the search"
        elif column.is_list:
            schema.excluded[column] = "the context cannot have lists"
        else:
            _add_field(schema, schema.context, column, len(search.cells))
    for column in (column for column in item_columns if column not in schema.roles.values()):
        if can_be_outcome(column, item):
            schema.excluded[column] = "it may be an outcome; declare it only if it is known before the ranking"
        elif column.is_named(names.ROW_NUMBER):
            schema.excluded[column] = "it is a row number"
        elif is_position(column, search):
            schema.excluded[column] = "it is a position in a list"
        else:
            _add_field(schema, schema.items, column, len(item.cells))


def _add_catalog_fields(schema: InferredSchema, columns: list[Column]) -> None:
    names_in_log = {column.name for column in schema.items}
    for column in columns:
        if column.name and column.present.any() and column.name not in names_in_log:
            _add_field(schema, schema.items, column, len(column.codes))
            schema.catalog += [column] if column in schema.items else []


def _is_search_time(column: Column) -> bool:
    is_named = column.is_named(rf"timestamp|ts|{names.SEARCH}|searched|created|event|logged|served|shown")
    return is_named or column.name in ("time", "date", "datetime", "date_time", "when", "at", "day")


def _add_field(schema: InferredSchema, fields: dict[Column, str], column: Column, entity_count: int) -> None:
    """Add `column` to `fields`, unless it is constant or differs for nearly each of the `entity_count` entities."""
    is_code = column.is_flag or (column.is_integer and column.is_named(f"{names.ID}|{names.KIND}|{names.SUPPLIER}"))
    if len(column.cells) == 1 or not column.examples:
        schema.excluded[column] = "it has one value only"
    elif column.is_list:
        fields[column] = "categories"
    elif column.is_date and fields is schema.context:
        fields[column] = "date"
    elif column.is_date and not column.is_number:
        schema.excluded[column] = "an item field cannot be a date; send an age in days instead"
    elif column.is_number and (not is_code or column.is_named("rating|score|count|age|reviews|km|distance|size|days")):
        fields[column] = "number"
    elif len(column.cells) > max(50, 0.7 * entity_count):
        schema.excluded[column] = f"nearly every value is different, such as {str(column.examples[0])[:30]!r}"
    else:
        fields[column] = "category"
