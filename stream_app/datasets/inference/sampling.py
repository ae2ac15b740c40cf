"""A sample of a log for which there is no definition yet, as columns with one row an item."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.batch import Bools, Floats
from stream_app.datasets.cell_parsing import detect_decimal_mark, find_distinct, to_flag
from stream_app.datasets.column_mapping import is_impression_type, match_headers, normalize_header
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns
from stream_app.datasets.list_columns import expand_lists, has_id_lists
from stream_app.datasets.record_files import iter_record_batches
from stream_app.datasets.tables import LIST_BATCH_ROWS, RawColumns, Table
from stream_app.messages.coercion import LIST_SEPARATOR, is_missing, to_id, to_number, to_timestamp
from stream_app.messages.transform import get_transform

SAMPLE_ROWS = 100_000

_MAX_EXAMPLES = 2000
_MAX_SAMPLED_TABLES = 20
_LIST_TEXT = re.compile(r'\S[|\x02]\S|^\[.*\]$|^\{(?!\s*"[^"]*"\s*:).*\}$', re.DOTALL)

type Row = dict[str, Any]


class Column:
    """One column of a sample. `codes` is each row's index among the distinct `cells`.

    `label` is the part of `header` that describes the column, if that is not all of it.
    """

    def __init__(self, header: str, raw: pa.Array, label: str | None = None) -> None:
        self.header, self.name = header, normalize_header(label or header)
        self._has_list_type = pa.types.is_nested(raw.type)
        if self._has_list_type:
            is_flat = not pa.types.is_nested(raw.type.value_type)
            raw = (
                pc.binary_join(raw.cast(pa.list_(pa.string())), LIST_SEPARATOR)
                if is_flat
                else pa.nulls(len(raw), "str")
            )
        distinct, self.codes = find_distinct(raw)
        self._decimal_mark = detect_decimal_mark([distinct])
        self.cells: list[Any] = distinct.to_pylist()

    def is_named(self, pattern: str) -> bool:
        """Return whether one word of the column's name, or several consecutive words, match `pattern`."""
        return name_patterns.matches_words(pattern, self.name)

    @cached_property
    def present(self) -> Bools:
        return np.array([not is_missing(cell) for cell in self.cells], np.bool_)[self.codes]

    @cached_property
    def examples(self) -> list[Any]:
        """The first distinct cells that are not missing."""
        return [cell for cell in self.cells[:_MAX_EXAMPLES] if not is_missing(cell)]

    @cached_property
    def numbers(self) -> Floats:
        return np.array([to_flag(cell, self._decimal_mark) for cell in self.cells])[self.codes]

    @cached_property
    def is_list(self) -> bool:
        list_count = sum(bool(_LIST_TEXT.search(str(cell))) for cell in self.examples)
        return self._has_list_type or list_count > 0.3 * len(self.examples)

    @cached_property
    def is_number(self) -> bool:
        is_finite = np.isfinite(self.numbers)
        word_count, number_count = (len(np.unique(self.codes[rows])) for rows in (self.present & ~is_finite, is_finite))
        has_placeholder = word_count <= 2 and number_count > 10  # such as None
        return not self.is_list and bool(has_placeholder or is_finite.sum() > 0.9 * self.present.sum())

    @cached_property
    def is_integer(self) -> bool:
        return self.is_number and not np.any(self.numbers % 1 > 0)

    @cached_property
    def is_flag(self) -> bool:
        return self.is_integer and bool(np.nanmin(self.numbers) >= 0 and np.nanmax(self.numbers) == 1)

    @cached_property
    def is_date(self) -> bool:
        if self.is_number:
            return self.is_named(r"\w*time|timestamp|ts|date|at|epoch") and to_number(self.examples[0]) > 1e7
        cells = [cell for cell in self.examples[:100] if not np.isfinite(to_number(cell))]
        timestamps = [
            np.fmax(to_timestamp(cell, day_first=True), to_timestamp(cell, day_first=False)) for cell in cells
        ]
        return bool(np.isfinite(timestamps).sum() > 0.9 * len(self.examples[:100]))

    def count_pairs(self, other: Column) -> int:
        """Return the number of distinct pairs of this column's present values and those of `other`."""
        return len(np.unique((self.codes * len(other.cells) + other.codes)[self.present]))

    def is_unique_within(self, groups: Column) -> bool:
        """Return whether nearly no value repeats among the rows with one value of `groups`."""
        return bool(self.count_pairs(groups) > 0.95 * self.present.sum())

    def is_constant_within(self, groups: Column) -> bool:
        """Return whether nearly all rows with one value of `groups` have one value, or else all have none."""
        has_value = np.bincount(groups.codes[self.present], minlength=len(groups.cells)) > 0
        is_repeated = self.present.sum() >= 0.9 * has_value[groups.codes].sum()
        return bool(is_repeated and self.count_pairs(groups) <= 1.03 * has_value.sum())


class TableSampler:
    """Samples `tables`, which are the parts of one table and have equal headers.

    With `type_column`, a row is an event. Only impressions are sampled, and `other_types` receives the other types.
    """

    def __init__(self, tables: Sequence[Table], type_column: int | None = None) -> None:
        self._tables, self._type_column = tables, type_column
        self.headers = tables[0].headers
        self.other_types: dict[str, None] = {}

    def sample_rows(self) -> list[Column]:
        """Return the first rows of some of the parts. Raises LogError if there are none."""
        return self._build_columns(self._read_first_rows(SAMPLE_ROWS))

    def sample_item_lists(self, item_header: str | None) -> list[Column] | None:
        """Return one row for each element of the lists of item ids, or None if the table has no such lists."""
        table, raw = self._tables[0], self._read_first_rows(LIST_BATCH_ROWS)
        if (id_column := _find_id_lists(table, raw, item_header)) is None:
            return None
        expanded: RawColumns = {}
        for index, cells in raw.items():
            if index != id_column and (index in table.list_columns or Column("", cells[:200]).is_list):
                with suppress(LogError):  # a list that is not parallel to the ids stays a list
                    expanded |= expand_lists(table, {id_column: raw[id_column], index: cells}, id_column, [index])[0]
        repeated = {index: cells for index, cells in raw.items() if index == id_column or index not in expanded}
        expanded |= expand_lists(table, repeated, id_column, ())[0]
        return self._build_columns(expanded, self.headers[id_column].partition(".")[0] + ".")

    def sample_whole_searches(self, search: Column) -> list[Column]:
        """Return all rows of some of the searches in `search`, a column of `sample_rows`, wherever they are."""
        key = self.headers.index(search.header)
        search_ids = pa.array([str(cell) for cell in search.cells[:: 1 + len(search.cells) // _MAX_EXAMPLES]])
        batches, row_count = [], 0
        for raw in (raw for table in self._tables for raw in self._iter_rows(table, SAMPLE_ROWS)):
            is_sampled = pc.is_in(raw[key].cast(pa.string()), search_ids)
            batches.append({index: cells.filter(is_sampled) for index, cells in raw.items()})
            if (row_count := row_count + is_sampled.true_count) > 3 * SAMPLE_ROWS:
                break
        return self._build_columns(_concat_rows(batches))

    def _read_first_rows(self, row_count: int) -> RawColumns:
        tables = self._tables[:: 1 + len(self._tables) // _MAX_SAMPLED_TABLES]
        batches = [raw for table in tables for raw in islice(self._iter_rows(table, row_count // len(tables)), 1)]
        if not batches:
            raise LogError(f"{tables[0].name} has a header and no rows")
        return _concat_rows(batches)

    def _iter_rows(self, table: Table, batch_rows: int) -> Iterator[RawColumns]:
        for raw, _ in table.iter_batches(range(len(self.headers)), batch_rows=batch_rows):
            if self._type_column is not None:
                types, indices = find_distinct(raw[self._type_column])
                is_impression = np.array(list(map(is_impression_type, types.to_pylist())))
                self.other_types |= dict.fromkeys(map(str, types.filter(~is_impression).drop_null().to_pylist()))
                raw = {index: cells.filter(is_impression[indices]) for index, cells in raw.items()}
            yield raw

    def _build_columns(self, raw: RawColumns, prefix: str = "") -> list[Column]:
        prefixes = {header.partition(".")[0] + "." for header in self.headers}  # Hive writes `table.column`
        prefix = prefixes.pop() if len(prefixes) == 1 else prefix
        return [Column(header, raw[index], header.removeprefix(prefix)) for index, header in enumerate(self.headers)]


def _concat_rows(batches: list[RawColumns]) -> RawColumns:
    """Concatenate `batches`. A scalar column whose type differs among them becomes text."""
    merged = {}
    for index in batches[0]:
        parts = [raw[index] for raw in batches]
        main_type = max(parts, key=lambda part: (pa.types.is_nested(part.type), len(part) - part.null_count)).type
        if pa.types.is_nested(main_type):
            parts = [part if part.type == main_type else pa.nulls(len(part), main_type) for part in parts]
        elif any(part.type != main_type for part in parts):
            parts = [part.cast(pa.string()) for part in parts]
        merged[index] = pa.concat_arrays(parts)
    return merged


def _find_id_lists(table: Table, raw: RawColumns, item_header: str | None) -> int | None:
    def rank_header(index: int) -> tuple[bool, bool]:
        column = Column(table.headers[index].rpartition(".")[2], raw[index][:1])
        return column.is_named(f"{name_patterns.ITEM}|id"), not column.is_named(name_patterns.OUTCOME)

    indices = match_headers(item_header, table.headers) if item_header else list(raw)
    named = [index for index in indices if item_header or rank_header(index)[0]]
    has_scalar_ids = any(normalize_header(table.headers[i]) == "item_id" for i in named if i not in table.list_columns)
    lists = [index for index in named if has_id_lists(table, raw, index, None)]
    lists = [index for index in lists if not has_scalar_ids or normalize_header(table.headers[index]) == "item_id"]
    return max(lists, key=rank_header, default=None)


class MessageSample:
    """The first searches and other messages of `sources`, after `transforms`, with dotted paths as headers."""

    def __init__(self, sources: Sequence[Any], transforms: dict[str, str]) -> None:
        self.items_path = "items" if transforms else ""
        self._searches: list[Row] = []  # [item]
        self._items: list[Row] = []
        self._empty_searches: dict[str, Row] = {}
        events: list[Row] = []
        catalog: list[Row] = []
        for source in sources:
            max_event_count = len(events) + SAMPLE_ROWS
            for name, message in _iter_messages(source, transforms):
                if name == "catalog":
                    catalog += [message] * (len(catalog) < SAMPLE_ROWS)
                elif (name == "outcomes" or not self._add_search(message)) and len(events) < max_event_count:
                    events.append(message)
                if len(self._items) >= SAMPLE_ROWS and len(events) >= max_event_count:
                    break
        for event in events:  # a search without items gets those of its impressions
            if isinstance(event.get("shown"), list) and (
                search := self._empty_searches.get(str(event.get("search_id")))
            ):
                self._searches += [search] * len(event["shown"])
                self._items += [{"id": item_id} for item_id in event["shown"]]
        if not self._items and events and transforms:
            raise LogError(
                f"{sources[0]} has outcome events, but no search or list view that they could belong to. Pass the file "
                "of those too, such as the queries of UBI"
            )
        if not self._items:
            raise LogError(f"{sources[0]} has no search: no record is a JSON object with a list of items in it")
        searches = [{key: value for key, value in row.items() if key != self.items_path} for row in self._searches]
        self.search_columns, self.item_columns = _convert_rows(searches), _convert_rows(self._items)
        self.catalog_columns = _convert_rows(catalog)
        first_elements = [{key: _get_first(value) for key, value in event.items()} for event in events]
        self.event_columns = _convert_rows(first_elements)

    def _add_search(self, message: Row) -> bool:
        """Add the items of `message`, and return whether it is a search."""
        paths = [path for path, value in message.items() if _is_item_list(path, value, message)]
        self.items_path = self.items_path or max(paths, key=lambda path: len(message[path]), default="")
        items = message.get(self.items_path)
        if len(self._items) < SAMPLE_ROWS and items == [] and len(self._empty_searches) < SAMPLE_ROWS:
            self._empty_searches[str(message.get("search_id"))] = message
        elif len(self._items) < SAMPLE_ROWS and isinstance(items, list):
            self._searches += [message] * len(items)
            self._items += [dict(_flatten_object(item)) if isinstance(item, dict) else {"id": item} for item in items]
        return isinstance(items, list)


def _iter_messages(source: Any, transforms: dict[str, str]) -> Iterator[tuple[str, Row]]:
    """Yield the name of the transform, or "", and the flattened message."""
    for batch, _ in iter_record_batches(source):
        records = [record for _, record in batch]
        texts: dict[str, list[Any]] = {} if transforms else {"": records}
        for name, expression in transforms.items():
            results = get_transform(name, expression).apply([r.decode(errors="replace").encode() for r in records])
            texts[name] = [output for outputs in results if isinstance(outputs, list) for output in outputs]
        for name, messages in texts.items():
            for text in messages:
                with suppress(ValueError, RecursionError):
                    if isinstance(message := json.loads(text), dict):
                        yield name, dict(_flatten_object(message))


def _flatten_object(message: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in message.items():
        if not key or "." in key:  # no dotted path can name it
            continue
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_item_list(path: str, value: object, message: Row) -> bool:
    if not isinstance(value, list) or not value:
        return False
    is_named = re.search(r"(^|_)(items|hits|results|ids)$", normalize_header(path))
    has_type = any(match_headers(header, list(message)) for header in name_patterns.TYPE_HEADERS) if is_named else False
    return all(isinstance(item, dict) for item in value) or bool(is_named and not has_type)


def _get_first(value: object) -> object:
    return value[0] if isinstance(value, list) and value else value


def _convert_rows(rows: list[Row]) -> list[Column]:
    columns = []
    for path in dict.fromkeys(path for row in rows for path in row):
        cells = [row.get(path) for row in rows]
        if any(isinstance(cell, list) for cell in cells):
            lists = [
                list(filter(None, map(_to_text, cell))) or None if isinstance(cell, list) else None for cell in cells
            ]
            raw = pa.array(lists, pa.list_(pa.string()))
        else:
            raw = pa.array(list(map(_to_text, cells)), pa.string())
        if raw.null_count < len(raw):
            columns.append(Column(path, raw))
    return columns


def _to_text(value: object) -> str | None:
    return to_id(value).encode(errors="replace").decode() if isinstance(value, str | int | float) else None
