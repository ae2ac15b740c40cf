"""Every kind of table as batches of raw Arrow columns, read by DuckDB without any extension download.

A nested column is flattened to dotted names. Columns that need no conversion are decoded by Arrow, which is faster.
"""

import glob
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from functools import cache
from operator import or_
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
lazy import duckdb
lazy import pyarrow.parquet as parquet

from stream_app.datasets.files import LogError, open_file

type RawColumns = dict[int, pa.Array]
"""Some rows of a table's columns, by column index."""

BATCH_ROWS = 1 << 17
LIST_BATCH_ROWS = 5000  # where a row is a whole search

_PASSED_TYPES = r"u?(tiny|small|big)int|u?integer|double|varchar"
_PASSED_ARROW_TYPES = r"u?int\d+|double|(large_)?string(_view)?|dictionary<values=(large_)?string,.*"
_CASTS = {
    "boolean": "{}::TINYINT",
    "float": "{}::VARCHAR::DOUBLE",  # 14.1 stays 14.1, as in a message
    "decimal": r"regexp_replace({}::VARCHAR, '\.0+$', '')",  # the id 7.000 is 7
    "blob": "try(decode({}))",
    "json": "({} ->> '$')",
    **dict.fromkeys(
        ("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns", "timestamp with time zone"), "{}::TIMESTAMP"
    ),
}


def connect_database(**config: Any) -> duckdb.DuckDBPyConnection:
    """Return a new in-memory database in UTC, with the further settings `config`. It never downloads an extension."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    spill_directory = Path(tempfile.gettempdir(), f"juggler-duckdb-{os.urandom(8).hex()}")  # created on demand
    database = duckdb.connect(config={**offline, "temp_directory": str(spill_directory), **config})
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL enable_external_file_cache = false")
    return database


@cache
def get_shared_database(process_id: int) -> duckdb.DuckDBPyConnection:
    """Return the database of the process `process_id`. It has no threads of its own, so the process may fork."""
    return connect_database(threads=1)


def quote_text(text: str) -> str:
    """Return `text` as a SQL literal."""
    return "'" + text.replace("'", "''") + "'"


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_path(path: Path) -> str:
    """Return `path` as a SQL literal that DuckDB takes for one local file, not for a pattern or a URL."""
    return quote_text(glob.escape(str(path.absolute())))


class Table:
    """The rows of the SQL `source`. `name` is for error messages, and `path` supplies Hive partition columns."""

    is_text = False

    def __init__(self, name: str, source: str, path: Path | None = None, database: Any = None) -> None:
        self.name, self._source = name, source
        self._database = database or get_shared_database(os.getpid()).cursor()
        self.headers: list[str] = []
        self.list_columns: set[int] = set()
        self._expressions: list[str] = []
        self._estimated_row_count = path.stat().st_size / 20 if path else float(BATCH_ROWS)
        try:
            self._add_source_columns()
        except duckdb.Error as error:
            raise self._create_error(error) from error
        self._partition_values: dict[int, pa.Scalar] = {}
        for key, _, value in (unquote(part).partition("=") for part in (path.parent.parts if path else ())):
            if value and key not in self.headers:
                is_null = value == "__HIVE_DEFAULT_PARTITION__"
                self._partition_values[len(self.headers)] = pa.scalar(None if is_null else value, pa.string())
                self.headers.append(key)

    def _add_source_columns(self) -> None:
        relation = self._database.sql(f"FROM {self._source}")
        for header, column_type in zip(relation.columns, relation.types, strict=True):
            for name, expression, is_list in _flatten_column(header, _quote_name(header), column_type):
                if is_list:
                    self.list_columns.add(len(self.headers))
                self.headers.append(name)
                self._expressions.append(expression)

    def iter_batches(
        self, columns: Iterable[int], encodable: Collection[int] = (), batch_rows: int | None = None
    ) -> Iterator[tuple[RawColumns, float]]:
        """Yield batches of the `columns`, each with an estimate of the fraction read. Raises LogError.

        Text in the columns `encodable` may be dictionary-encoded.
        """
        columns, row_count = list(dict.fromkeys(columns)), 0
        stored = [column for column in columns if column not in self._partition_values] or [0]
        for raw in self._iter_stored_columns(stored, encodable, batch_rows or BATCH_ROWS):
            size = len(raw[stored[0]])
            row_count += size
            raw = {c: raw[c] if c in raw else pa.repeat(self._partition_values[c], size) for c in columns}
            yield raw, min(row_count / self._estimated_row_count, 1)

    def _iter_stored_columns(
        self, columns: Sequence[int], encodable: Collection[int], batch_rows: int
    ) -> Iterator[RawColumns]:
        for batch in _resize_batches(self._query_columns(self._source, columns, batch_rows), batch_rows, batch_rows):
            yield dict(zip(columns, batch.columns, strict=True))

    def iter_json_rows(self) -> Iterator[bytes]:
        """Yield each row as a JSON object, with its nesting intact. Raises LogError."""
        for batch in self._run_query(f"SELECT to_json(source_row)::VARCHAR FROM {self._source} AS source_row", 2048):
            yield from batch.column(0).cast(pa.large_binary()).to_pylist()

    def _query_columns(self, source: str, columns: Sequence[int], batch_rows: int) -> Generator[pa.RecordBatch]:
        selection = ", ".join(f"{self._expressions[column]} AS column_{column}" for column in columns)
        return self._run_query(f"SELECT {selection} FROM {source}", batch_rows)

    def _run_query(self, query: str, batch_rows: int) -> Generator[pa.RecordBatch]:
        try:
            yield from filter(len, self._database.sql(query).to_arrow_reader(batch_rows))
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise self._create_error(error) from error

    def _create_error(self, error: Exception) -> LogError:
        reason = re.sub(r' in file "[^"]*",?', "", str(error).partition("\n\n")[0])  # it may be a temporary copy
        return LogError(f"cannot read {self.name}: {reason[:500]}")


class ParquetTable(Table):
    """A Parquet file. Arrow keeps the dictionary encoding of its text, so no repeated value is hashed again."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), f"read_parquet({quote_path(path)}, hive_partitioning = false)", path)
        self._path = path

    def _iter_stored_columns(
        self, columns: Sequence[int], encodable: Collection[int], batch_rows: int
    ) -> Iterator[RawColumns]:
        with open_file(self._path) as file:
            metadata = parquet.read_metadata(file.stream)
            self._estimated_row_count, schema = metadata.num_rows, metadata.schema.to_arrow_schema()
            names = {
                column: name
                for column in columns
                if self._expressions[column] == _quote_name(name := self.headers[column])
                and "." not in name
                and schema.names.count(name) == 1
                and re.fullmatch(_PASSED_ARROW_TYPES, str(schema.field(name).type))
            }
            dictionaries = [name for column, name in names.items() if column in encodable]
            reader = parquet.ParquetFile(file.stream, metadata=metadata, read_dictionary=dictionaries, pre_buffer=False)
            batches = reader.iter_batches(batch_rows, columns=list(names.values()), use_threads=False)
            others = [column for column in columns if column not in names]
            converted = super()._iter_stored_columns(others, (), batch_rows)
            plain = (
                {c: batch[name] if c in encodable else decode_text(batch[name]) for c, name in names.items()}
                for batch in _resize_batches(batches, batch_rows if others else 1 + batch_rows // 4, batch_rows)
            )
            yield from map(or_, plain, converted, strict=True) if names and others else plain if names else converted


class JsonTable(Table):
    """A JSON file with one row an object, or with `as_objects`, one column that has each object's text."""

    def __init__(self, path: Path, *, as_objects: bool = False) -> None:
        self._copy = tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="juggler-")  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with open_file(path) as file:  # the copy is decompressed, and has no byte-order mark
            shutil.copyfileobj(file.open_text(), self._copy)
            self._copy.flush()
        self._arguments = f"{quote_path(Path(self._copy.name))}, hive_partitioning = false, format = 'auto'"
        super().__init__(str(path), f"read_json_objects({self._arguments})" if as_objects else "", path)

    def _add_source_columns(self) -> None:
        if not self._source:
            options = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
            relation = self._database.sql(f"FROM read_json({self._arguments}, {options})")
            pairs = zip(relation.columns, relation.types, strict=True)
            types = ", ".join(f"{quote_text(name)}: {quote_text(_format_json_type(type_))}" for name, type_ in pairs)
            self._source = f"read_json({self._arguments}, columns = {{{types}}})"
        super()._add_source_columns()


def _format_json_type(column_type: Any) -> str:
    """Return SQL for `column_type` with every JSON string as text. DuckDB would respell a UUID, and guess a date."""
    if column_type.id == "struct":
        return f"STRUCT({', '.join(f'{_quote_name(k)} {_format_json_type(v)}' for k, v in column_type.children)})"
    if column_type.id == "list":
        return _format_json_type(column_type.children[0][1]) + "[]"
    return "VARCHAR" if re.match("uuid|date|time", column_type.id) else str(column_type)


def decode_text(raw: pa.Array) -> pa.Array:
    """Return `raw` as a string array if it is text in another layout, such as a dictionary."""
    raw = raw.dictionary_decode() if pa.types.is_dictionary(raw.type) else raw
    return raw.cast(pa.string()) if raw.type in (pa.large_string(), pa.string_view()) else raw


def _resize_batches(batches: Iterable[pa.RecordBatch], min_rows: int, max_rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `batches` in batches of `min_rows` to `max_rows`, and then the remainder."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        pending.append(batch)
        while sum(map(len, pending)) >= min_rows:
            merged = pa.concat_batches(pending) if pending[1:] else pending[0]
            yield merged[:max_rows]
            pending = [merged[max_rows:]] if len(merged) > max_rows else []
    if any(map(len, pending)):
        yield pa.concat_batches(pending)


def _flatten_column(name: str, expression: str, column_type: Any, depth: int = 0) -> Iterator[tuple[str, str, bool]]:
    """Yield the name and SQL of each scalar or list of scalars within a column, and whether it is a list."""
    if column_type.id == "struct":
        for key, child_type in column_type.children:
            child = f"struct_extract({expression}, {quote_text(key)})"
            yield from _flatten_column(f"{name}.{key}", child, child_type, depth)
    elif column_type.id in ("list", "array"):
        variable = f"element_{depth}"
        for leaf_name, leaf, _ in _flatten_column(name, variable, column_type.children[0][1], depth + 1):
            yield leaf_name, f"list_transform({expression}, lambda {variable}: {leaf})", True
    else:
        type_name = str(column_type).lower().partition("(")[0]
        template = "{}" if re.fullmatch(_PASSED_TYPES, type_name) else _CASTS.get(type_name, "{}::VARCHAR")
        yield name, template.format(expression), False


def is_data_frame(source: object) -> bool:
    """Return whether `source` is an in-memory table: pandas, Polars (also lazy), or any other Arrow stream."""
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "collect_schema")
