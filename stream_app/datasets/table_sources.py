"""Opening a file or a data frame as a `Table`."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import duckdb

from stream_app.datasets.csv_tables import CsvTable
from stream_app.datasets.files import LogError, detect_file_format, open_file
from stream_app.datasets.tables import (
    JsonTable,
    ParquetTable,
    Table,
    connect_database,
    get_shared_database,
    is_data_frame,
)


def open_table(source: Any) -> Table:
    """Open `source`, a file's path or a data frame. Raises LogError."""
    if is_data_frame(source):
        database = get_shared_database(os.getpid()).cursor()
        try:
            table = _to_arrow_table(source)
            fields = [field.with_type(pa.float32()) if field.type == pa.float16() else field for field in table.schema]
            database.register("data_frame", table.cast(pa.schema(fields)))  # DuckDB has no 16-bit float
        except (pa.ArrowException, duckdb.Error, ValueError, TypeError) as error:
            raise LogError(f"cannot read the table: {error}") from error
        return Table("the table", "data_frame", database=database)
    path = Path(source)
    match detect_file_format(path):
        case "csv":
            return CsvTable(path)
        case "parquet":
            return ParquetTable(path)
        case "jsonl":
            return JsonTable(path)
        case "sql":
            return _open_query(path)


def _to_arrow_table(data_frame: Any) -> pa.Table:
    """Convert `data_frame`. pandas' object columns may mix types, which Arrow's cannot, so those become text."""
    try:
        return pa.table(data_frame if hasattr(data_frame, "__arrow_c_stream__") else data_frame.collect())
    except pa.ArrowInvalid, pa.ArrowTypeError:
        if not hasattr(data_frame, "select_dtypes"):
            raise
        mixed = [name for name, dtype in data_frame.dtypes.items() if dtype == "O"]
        return pa.table(data_frame.astype(dict.fromkeys(mixed, "string")))


def _open_query(path: Path) -> Table:
    """Run all statements of the file `path` but the last, which is the query. Paths are relative to the file."""
    with open_file(path) as file:
        text = file.open_text().read()
    database = connect_database()
    try:
        database.execute("SET file_search_path = ?", [str(path.parent.absolute())])
        *statements, query = database.extract_statements(text)
        for statement in statements:
            database.execute(statement)
        database.execute(f"CREATE TEMPORARY VIEW juggler_query AS {query.query}")
    except (duckdb.Error, ValueError, TypeError) as error:
        raise LogError(f"cannot run {path}: {error}") from error
    return Table(str(path), "juggler_query", database=database)
