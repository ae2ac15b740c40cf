"""The JSON records of a file: JSON Lines, a JSON array, indented objects, Snowplow's TSV, or the rows of a table."""

from collections.abc import Generator
from itertools import batched, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from stream_app.datasets.files import detect_file_format, open_file
from stream_app.datasets.table_sources import open_table
from stream_app.datasets.tables import JsonTable, is_data_frame
from stream_app.messages.transform_input import convert_enriched_event

type NumberedRecords = tuple[tuple[int, Any], ...]

RECORD_BATCH_SIZE = 512


def is_json_file(source: Any) -> bool:
    """Return whether `source`, a path or a data frame, is a JSON file."""
    return not is_data_frame(source) and detect_file_format(source) == "jsonl"


def iter_record_batches(source: Any) -> Generator[tuple[NumberedRecords, float]]:
    """Yield batches of (line or row number, JSON bytes) from `source`, each with the fraction read. Raises LogError."""
    if not is_json_file(source):
        records = open_table(source).iter_json_rows()
    elif _is_line_delimited(source):
        with open_file(source) as file:
            lines = ((number, _extract_json(line)) for number, line in file.iter_numbered_lines())
            for batch in batched(lines, RECORD_BATCH_SIZE, strict=False):
                yield batch, file.get_fraction_read()
        return
    else:
        batches = JsonTable(source, as_objects=True).iter_batches([0])
        records = (record for columns, _ in batches for record in columns[0].drop_null().cast(pa.binary()).to_pylist())
    for batch in batched(enumerate(records, 1), RECORD_BATCH_SIZE, strict=False):
        yield batch, 0.5


def _is_line_delimited(path: Path) -> bool:
    with open_file(path) as file:
        lines = [line.strip() for _, line in islice(file.iter_numbered_lines(), 3)]
    starts_with_array = len(lines) == 1 or not lines[0].endswith(b"]")
    is_indented = lines[0].startswith(b"{") and len(lines) > 1 and lines[1].startswith(b'"')
    return not (is_indented or (lines[0].startswith(b"[") and starts_with_array) or b"}\r{" in lines[0])


def _extract_json(line: bytes) -> bytes:
    """Return the JSON of a Snowplow event, or else `line` less the tab-separated prefixes of a console consumer."""
    if line[0] == ord("{") and line[-1] == ord("}") and b"}\t{" not in line:
        return line
    return convert_enriched_event(line) or line[line.rfind(b"\t{") + 1 :].strip()
