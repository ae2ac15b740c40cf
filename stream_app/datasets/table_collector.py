"""Reading tables of impressions and tables of outcomes into a `LogBuilder`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition
from stream_app.datasets.block_store import SEARCH, Block, select_rows
from stream_app.datasets.cell_parsing import NO_ID, CellParser, Codes, IdEncoder, find_distinct, parse_ids
from stream_app.datasets.chunk_assembly import (
    ARRIVAL,
    EVENT_TYPE,
    EVENT_VALUE,
    ITEM,
    POSITION,
    SHOWN_AS_ARRIVED,
    get_list_name,
)
from stream_app.datasets.column_mapping import (
    ARM,
    MODEL_POSITION,
    RANDOMIZED,
    find_column,
    find_columns,
    find_impression_type_column,
    get_value_name,
    guess_column,
    is_impression_type,
    normalize_header,
    require_columns,
)
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns
from stream_app.datasets.list_columns import expand_lists, has_id_lists
from stream_app.datasets.log_builder import TIMESTAMP, USER, LogBuilder
from stream_app.datasets.repair_report import RepairReport
from stream_app.datasets.tables import LIST_BATCH_ROWS, Table
from stream_app.messages.coercion import is_missing
from stream_app.messages.rankings import ARM_NAMES
from stream_app.messages.user_ids import normalize_user_id

_NUMERIC_KINDS = ("number", "position")
_ARM_CODES = {name: float(code) for code, name in enumerate(ARM_NAMES)}


class ParsedRows:
    """One batch of a table, with one row an item. Its columns are parsed on request, by name."""

    def __init__(self, table: Table, columns: dict[str, int], raw: dict[int, pa.Array], parser: CellParser) -> None:
        self._table, self._columns, self._parser = table, columns, parser
        self.raw = {name: raw[index] for name, index in columns.items()}
        self.row_count = len(self.raw["item_id"])
        self.list_indices: Floats | None = None  # [row]: the item's index in its list, if the table has lists

    def format_location(self, name: str) -> str:
        """Return the table's name and the header of the column `name`."""
        return f"{self._table.name}: {self._table.headers[self._columns[name]]!r}"

    def parse_ids(self, name: str) -> tuple[list[str | None], Ints]:
        """Return the distinct ids in the column `name`, and [row]: each row's index among them."""
        if name not in self.raw:
            return [None], np.zeros(self.row_count, np.int64)
        ids, indices = parse_ids(self.raw[name], self.format_location(name), is_text=self._table.is_text)
        return list(map(normalize_user_id, ids)) if name == USER else ids, indices

    def encode_ids(self, name: str, encoder: IdEncoder) -> Codes:
        """Return [row]: the code in `encoder` of each id in the column `name`."""
        ids, indices = self.parse_ids(name)
        return encoder.encode_ids(ids)[indices]

    def parse_fields(self, kinds: dict[str, str]) -> Block:
        """Return the columns of those of `kinds` (by name) that the table has."""
        block: Block = {}
        for name, kind in kinds.items():
            if name in self.raw and kind == "categories":
                parsed = self._parser.parse_lists(self.raw[name], name, self.format_location(name))
                block[name], block[get_list_name(name)] = parsed
            elif name in self.raw:
                block[name] = self._parser.parse_column(self.raw[name], name, kind, self.format_location(name))
        return block

    def map_cells(self, name: str, convert: Callable[[str], float]) -> Floats:
        """Return [row]: `convert` of the text of each cell in the column `name`."""
        distinct, indices = find_distinct(self.raw[name])
        return np.array([convert(str(cell).strip()) for cell in distinct.to_pylist()], np.float64)[indices]

    def drop_rows(self, is_dropped: Any, name: str, report: RepairReport) -> None:
        """Remove the rows where `is_dropped`, and count those with any content as lacking the id `name`."""
        dropped = zip(*(raw.filter(is_dropped).to_pylist() for raw in self.raw.values()), strict=True)
        report.add("no id", name, sum(not all(map(is_missing, row)) for row in dropped))
        self.keep_rows(~is_dropped)

    def keep_rows(self, is_kept: Any) -> None:
        """Remove all rows but those where `is_kept`."""
        self.raw = {name: raw.filter(is_kept) for name, raw in self.raw.items()}
        self.row_count = len(self.raw["item_id"])
        self.list_indices = None if self.list_indices is None else self.list_indices[is_kept]


def iter_parsed_rows(
    table: Table,
    columns: dict[str, int],
    item_kinds: dict[str, str],
    search_kinds: dict[str, str],
    report: RepairReport,
    labels: dict[float, str],
    *,
    can_expand: bool = True,
) -> Iterator[tuple[ParsedRows, float]]:
    """Yield the `columns` of `table` in batches, each with the fraction read.

    With `can_expand`, a row with a list of item ids becomes one row for each.
    """
    kinds = {name: kind for name, kind in (item_kinds | search_kinds).items() if name in columns}
    item_columns = [columns[name] for name in item_kinds if name in columns]
    list_fields = [columns[name] for name, kind in kinds.items() if kind == "categories"]
    parser, has_lists = None, False
    numeric = {columns[name] for name, kind in kinds.items() if kind in (*_NUMERIC_KINDS, "outcome")}
    batch_rows = LIST_BATCH_ROWS if columns["item_id"] in table.list_columns else None
    for raw, fraction in table.iter_batches(columns.values(), {*columns.values()} - numeric, batch_rows):
        if parser is None and can_expand:
            has_lists = has_id_lists(table, raw, columns["item_id"], columns.get("search_id"))
        list_indices = None
        if has_lists:
            raw, list_indices = expand_lists(table, raw, columns["item_id"], item_columns, list_fields)
        if parser is None:
            numeric_columns = [raw[columns[name]] for name, kind in kinds.items() if kind in _NUMERIC_KINDS]
            parser = CellParser(table.is_text, numeric_columns, report, labels)
        rows = ParsedRows(table, columns, raw, parser)
        rows.list_indices = None if list_indices is None else list_indices.astype(np.float64)
        yield rows, fraction


def collect_item_table(builder: LogBuilder, table: Table, type_column: int | None, *, users: bool) -> Iterator[float]:
    """Add the searches of `table` to `builder`, and yield the fraction read. Raises LogError.

    With a `type_column`, only the rows whose type is an impression are read. User ids are read if `users`.
    """
    definition, report = builder.definition, builder.report
    columns, thresholds = find_columns(definition, table)
    columns = {name: index for name, index in columns.items() if users or name != USER}
    columns |= {} if type_column is None else {EVENT_TYPE: type_column}
    search_kinds = {TIMESTAMP: "timestamp", RANDOMIZED: "outcome", **definition.context}
    item_kinds = {
        **dict.fromkeys((POSITION, ARRIVAL, MODEL_POSITION), "position"),
        **definition.items,
        **dict.fromkeys(definition.outcomes, "outcome"),
        **dict.fromkeys(map(get_value_name, definition.outcomes), "number"),
    }
    for rows, fraction in iter_parsed_rows(table, columns, item_kinds, search_kinds, report, builder.labels):
        if type_column is not None:
            rows.keep_rows(rows.map_cells(EVENT_TYPE, is_impression_type) > 0)
        searches, items = rows.encode_ids("search_id", builder.search_ids), rows.encode_ids("item_id", builder.item_ids)
        for name in ("search_id", "item_id"):
            if (lacks_id := (searches if name == "search_id" else items) == NO_ID).any():
                rows.drop_rows(lacks_id, name, report)
                searches, items = searches[~lacks_id], items[~lacks_id]
        if rows.row_count:
            search_values = rows.parse_fields(search_kinds)
            if USER in columns:
                user_codes = rows.encode_ids(USER, builder.user_ids)
                search_values[USER] = np.where(user_codes == NO_ID, math.nan, user_codes)
            if ARM in columns:
                search_values[ARM] = rows.map_cells(ARM, lambda text: _ARM_CODES.get(text, math.nan))
            builder.merge_search_values(searches, search_values)
            block: Block = {SEARCH: searches, ITEM: items} | rows.parse_fields(item_kinds)
            for name in definition.outcomes.keys() & block.keys():
                block[name] = _to_outcome_flags(block[name], name, thresholds, rows.format_location(name), report)
            report.has_positions |= POSITION in block or rows.list_indices is not None
            if POSITION not in block:
                block[POSITION] = np.full(rows.row_count, SHOWN_AS_ARRIVED)
                if rows.list_indices is not None:
                    block.setdefault(ARRIVAL, rows.list_indices)
            builder.add_rows(block)
        yield fraction


def _to_outcome_flags(
    values: Floats, name: str, thresholds: dict[str, float], location: str, report: RepairReport
) -> Any:
    if name in thresholds:
        return values >= thresholds[name]
    if (is_graded := values > 1).any():
        header = location.rpartition(": ")[2].strip("'")
        if name_patterns.matches_words(name_patterns.GRADE, normalize_header(header)):
            raise LogError(
                f"{location} holds graded labels, up to {np.nanmax(values):g}, and an outcome is 1 or 0. To keep the "
                f"grades, declare an outcome for each with the grade as its gain, and under [columns] write "
                f'{name}_2 = "{header} >= 2". `juggler init` does so'
            )
        report.add("flattened", name, int(is_graded.sum()), f"{np.nanmax(values):g}")
    return values > 0


def find_outcome_columns(definition: Definition, table: Table, report: RepairReport) -> dict[str, int]:
    """Return the columns of the outcome `table`. A role may have any of its usual headers. Raises LogError."""
    columns: dict[str, int] = {}
    roles = ("search_id", "item_id", USER, TIMESTAMP, "value")
    for role in roles:
        if (index := find_column(table, [definition.columns.get(role, role), role])) is not None:
            columns[role] = index
    for role in roles:
        is_needed = role not in (USER, TIMESTAMP) or "search_id" not in columns
        if role not in columns and is_needed and (index := guess_column(table, role, columns.values())) is not None:
            columns[role] = index
            report.add("matched", role, example=f"{table.name}: {table.headers[index]}")
    require_columns(definition, table, columns, ["item_id", USER if USER in columns else "search_id"])
    return {EVENT_VALUE if role == "value" else role: index for role, index in columns.items()}


def collect_outcome_table(builder: LogBuilder, table: Table, outcome_type: str | None) -> Iterator[float]:
    """Add the outcomes of `table` to `builder`, and yield the fraction read. Raises LogError.

    Each row has `outcome_type`, unless the table has a 0/1 column of that name. Without `outcome_type`, the table has
    such columns, or a column `type`.
    """
    definition, report = builder.definition, builder.report
    type_codes = {name.casefold(): float(code) for code, name in enumerate(definition.outcomes)}
    columns = find_outcome_columns(definition, table, report)
    declared_columns, thresholds = find_columns(definition, table)
    flag_names = [name for name in definition.outcomes if name in declared_columns and outcome_type in (None, name)]
    columns |= {name: declared_columns[name] for name in flag_names}
    if not (outcome_type or flag_names):
        columns[EVENT_TYPE] = find_impression_type_column(table) or find_column(table, name_patterns.TYPE_HEADERS) or 0
    item_kinds = {EVENT_VALUE: "number", **dict.fromkeys(flag_names, "outcome")}
    for rows, fraction in iter_parsed_rows(table, columns, item_kinds, {TIMESTAMP: "timestamp"}, report, {}):
        events = dict.fromkeys((EVENT_VALUE, TIMESTAMP), np.full(rows.row_count, math.nan))
        events |= rows.parse_fields(item_kinds | {TIMESTAMP: "timestamp"})
        if rows.list_indices is not None and columns.get(EVENT_VALUE) not in table.list_columns:
            orders = np.cumsum(rows.list_indices == 0)  # as in a message, the items share a total equally
            events[EVENT_VALUE] = events[EVENT_VALUE] / np.bincount(orders)[orders]
        events[SEARCH] = rows.encode_ids("search_id", builder.search_ids)
        events[ITEM] = rows.encode_ids("item_id", builder.item_ids)
        events[USER] = rows.encode_ids(USER, builder.user_ids)
        has_ids = (events[ITEM] != NO_ID) & ((events[SEARCH] != NO_ID) | (events[USER] != NO_ID))
        report.add("no id", outcome_type or "outcome", int((~has_ids).sum()))
        if flag_names:
            flags = {
                name: _to_outcome_flags(events.pop(name), name, thresholds, rows.format_location(name), report)
                for name in flag_names
            }
            type_columns = [np.where(flags[name], type_codes[name.casefold()], math.nan) for name in flag_names]
        elif outcome_type:
            type_columns = [np.full(rows.row_count, type_codes[outcome_type.casefold()])]
        else:
            type_columns = [rows.map_cells(EVENT_TYPE, lambda text: type_codes.get(text.casefold(), math.nan))]
            is_undeclared = np.isnan(type_columns[0]) & (rows.map_cells(EVENT_TYPE, is_impression_type) == 0)
            report.add("undeclared", "type", int(is_undeclared.sum()))
        for types in type_columns:
            indices = np.flatnonzero(has_ids & ~np.isnan(types))
            builder.add_events(select_rows(events, indices) | {EVENT_TYPE: types[indices].astype(np.int16)})
        yield fraction
