"""Writing a log, so that `read_log` with the same definition gives it back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.csv as arrow_csv
lazy import pyarrow.parquet as parquet

from stream_app.batch import Batch, Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.cell_parsing import ESCAPED_TEXT
from stream_app.datasets.column_mapping import (
    ARM,
    MODEL_POSITION,
    RANDOMIZED,
    get_optional_headers,
    get_unclaimed_header,
    get_value_name,
)
from stream_app.datasets.files import get_compression, get_file_format
from stream_app.messages.coercion import LIST_SEPARATOR, to_list
from stream_app.messages.message_builder import (
    build_outcome_messages,
    build_search_messages,
    to_python_lists,
    to_python_values,
)
from stream_app.messages.rankings import ARM_NAMES
from stream_app.runtime.atomic_write import write_atomically

type Extra = Mapping[str, Sequence[str | None]]
"""Further columns by header, with one value for each search."""


def write_log(definition: Definition, log: SearchLog, path: str | PathLike[str], extra: Extra | None = None) -> None:
    """Write `log` and its `extra` columns to `path`, as `write_log_chunks` does."""
    write_log_chunks(definition, [(log, extra or {})], path)


def write_log_chunks(
    definition: Definition, chunks: Iterable[tuple[SearchLog, Extra]], path: str | PathLike[str]
) -> None:
    """Write `chunks` as CSV, Parquet or JSON Lines, by the suffix of `path`. The file appears whole or not at all.

    There must be at least one chunk, and all must have the same optional columns. A table has no row for a search
    without items. In CSV, text that a spreadsheet would run starts with an apostrophe. Raises WriteError or LogError.
    """
    path = Path(path)
    file_format = get_file_format(path)
    compression = get_compression(path)
    pieces = (piece for log, extra in chunks for piece in _split_chunk(definition, log, extra))
    with (
        write_atomically(path) as temporary_path,
        pa.output_stream(str(temporary_path), compression, buffer_size=1 << 20) as sink,
    ):
        if file_format == "jsonl":
            for log, extra in pieces:
                _write_messages(definition, log, extra, sink)
            return
        tables = (_build_table(definition, log, extra, is_text=file_format == "csv") for log, extra in pieces)
        first = next(tables)
        if file_format == "parquet":
            writer = parquet.ParquetWriter(sink, first.schema, compression="zstd")
        else:
            options = arrow_csv.WriteOptions(delimiter="\t" if ".tsv" in path.suffixes else ",")
            writer = arrow_csv.CSVWriter(sink, first.schema, write_options=options)
        with writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _split_chunk(definition: Definition, log: SearchLog, extra: Extra) -> Iterator[tuple[SearchLog, Extra]]:
    """Yield pieces of bounded size, at least one, with the arm among their extra columns."""
    columns = {get_unclaimed_header(definition, header): column for header, column in extra.items()}
    if log.arms is not None:
        arm_names = dict(enumerate(ARM_NAMES))
        columns = {get_optional_headers(definition)[ARM]: list(map(arm_names.get, log.arms.tolist()))} | columns
    for start, stop in list(log.batch.iter_chunk_bounds()) or [(0, 0)]:
        yield log.slice(start, stop), {header: column[start:stop] for header, column in columns.items()}


def _write_messages(definition: Definition, log: SearchLog, extra: Extra, sink: pa.NativeFile) -> None:
    encode_lines = msgspec.json.Encoder().encode_lines
    columns: dict[str, Sequence[Any]] = dict(extra)
    if log.model_positions is not None:
        positions = [log.model_positions[start:stop].tolist() for start, stop in pairwise(log.batch.offsets)]
        columns[get_optional_headers(definition)[MODEL_POSITION]] = positions
    if log.randomized is not None and (header := definition.position_bias.randomized):
        columns[header] = log.randomized.tolist()
    searches = enumerate(build_search_messages(definition, log.batch, to_encode=True))
    sink.write(encode_lines([{key: column[i] for key, column in columns.items()} | search for i, search in searches]))
    sink.write(encode_lines(list(build_outcome_messages(definition, log))))


def _build_table(definition: Definition, log: SearchLog, extra: Extra, *, is_text: bool) -> pa.Table:
    batch = log.batch
    search_columns = {
        "search_id": _build_text_column(batch.search_ids, is_text),
        "timestamp": _build_field_column("timestamp", "date", batch.timestamps, batch, is_text),
        "user_id": _build_text_column(batch.user_ids, is_text),
        **{header: _build_text_column(column, is_text) for header, column in extra.items()},
        **{
            name: _build_field_column(name, kind, row, batch, is_text)
            for (name, kind), row in zip(definition.context.items(), batch.context, strict=True)
        },
    }
    if (randomized := definition.position_bias.randomized) and randomized not in (*search_columns, *definition.items):
        flags = np.zeros(len(log), np.bool_) if log.randomized is None else log.randomized
        search_columns[RANDOMIZED] = pa.array(flags.astype(np.int8))
    search_indices = batch.get_search_indices()
    columns = {
        **{name: column.take(search_indices) for name, column in search_columns.items()},
        "item_id": _build_text_column(batch.item_ids, is_text),
        **{
            name: _build_field_column(name, kind, row, batch, is_text)
            for (name, kind), row in zip(definition.items.items(), batch.items, strict=True)
        },
        "arrival": batch.get_positions(),
        "position": pa.array(log.positions, mask=log.positions == 0),
        **dict(zip(definition.outcomes, log.outcomes.astype(np.int8), strict=True)),
    }
    if log.model_positions is not None:
        columns[MODEL_POSITION] = pa.array(log.model_positions, mask=log.model_positions == 0)
    for name, values in () if log.outcome_values is None else zip(definition.outcomes, log.outcome_values, strict=True):
        columns[get_value_name(name)] = pa.array(values, from_pandas=True)
    headers = get_optional_headers(definition) | definition.columns
    return pa.table({headers.get(name, name): column for name, column in columns.items()})


def _build_text_column(texts: Any, is_text: bool) -> pa.Array:
    column = pa.array(texts, pa.string())
    if not is_text:
        return column
    is_integer = pc.match_substring_regex(column, r"^-\d+$")
    needs_escape = pc.and_not(pc.match_substring_regex(column, ESCAPED_TEXT), is_integer)
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", column, ""), column)


def _build_field_column(name: str, kind: str, values: Floats, batch: Batch, is_text: bool) -> pa.Array:
    if kind == "number":
        return pa.array(values, from_pandas=True)
    if kind == "categories":
        lists = to_python_lists(values, batch.item_lists[name], batch.labels)
        if not is_text:
            return pa.array(lists, pa.list_(pa.string()))
        return _build_text_column([None if labels is None else _format_list(labels) for labels in lists], is_text)
    distinct, indices = np.unique(values, return_inverse=True)
    texts = [None if value is None else str(value) for value in to_python_values(kind, distinct, batch.labels)]
    return _build_text_column(texts, is_text).take(indices)


def _format_list(labels: list[str]) -> str:
    """Return "a|b", or a JSON array where that would not be read back as `labels`."""
    text = LIST_SEPARATOR.join(labels)
    return text if to_list(text) == labels else msgspec.json.encode(labels).decode()
