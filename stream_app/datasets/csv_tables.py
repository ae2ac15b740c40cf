"""Delimited text files. Every cell stays text, so that `007` is not `7`."""

import csv
import io
import math
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from stream_app.datasets.files import LogError, open_file
from stream_app.datasets.tables import LIST_BATCH_ROWS, RawColumns, Table, quote_path, quote_text
from stream_app.messages.coercion import is_missing, to_number
from stream_app.messages.limits import MAX_MESSAGE_BYTES

_SAMPLE_LINES = 100
_DELIMITERS = ",\t;|\x01"


class CsvTable(Table):
    """A delimited text file. Lines above the header, such as a title, are skipped.

    The parser is strict, so that rows never fuse or shift. If it fails, reading resumes on a copy with uniform line
    ends and empty blank rows; then with backslash as the escape of a quote, as Spark writes it; and then with no
    quoting and backslash as the escape of a delimiter, as Postgres, MySQL and Snowflake write it.
    """

    is_text = True

    def __init__(self, path: Path) -> None:
        with open_file(path) as file:
            lines = list(islice(file.open_text(), _SAMPLE_LINES))
        self._path = path
        self._delimiter, self._header, self._skipped_lines = _find_header(lines)
        self._has_direct_source = not file.compression and self._skipped_lines == 1
        rows = "".join(lines[self._skipped_lines :])
        cell_bound = f"[\\n{self._delimiter}]"
        self._has_quoted_cells = bool(re.search(f'{cell_bound}"[^"]*"{cell_bound}', "\n" + "".join(lines)))
        self._has_stray_quotes = not self._has_quoted_cells and bool(re.search(f'{cell_bound}"', rows))
        if _is_data_row(self._header, next(csv.reader(io.StringIO(rows), delimiter=self._delimiter), [])):
            raise LogError(f"{path} has no header row; export it with one, or name its columns in a .sql file")
        self._has_rows = len(lines) > self._skipped_lines
        self._key_column = next((index for index, header in enumerate(self._header) if header.strip()), 0)
        super().__init__(str(path), "", path)
        self._estimated_row_count = path.stat().st_size * len(lines) / sum(map(len, lines))

    def _add_source_columns(self) -> None:
        self._is_padded = len(self._header) > 1 and all(header.startswith(" ") for header in self._header[1:])
        self.headers = [header.strip() for header in self._header]
        self._expressions = [
            f"trim(c{index})" if self._is_padded else f"c{index}" for index in range(len(self.headers))
        ]

    def _iter_stored_columns(
        self, columns: Sequence[int], encodable: Collection[int], batch_rows: int
    ) -> Iterator[RawColumns]:
        """Each parser resumes after the rows that the earlier ones gave."""
        queries = (self._query_columns(source, columns, batch_rows) for source in self._iter_sources())
        errors, yielded_count = [], 0
        for batches in chain([self._iter_regular_lines(columns, 64 * batch_rows)], queries) if self._has_rows else ():
            row_count = 0
            try:
                for batch in batches:
                    start, row_count = max(yielded_count - row_count, 0), row_count + len(batch)
                    if row_count > yielded_count:
                        yield dict(zip(columns, batch[start:].columns, strict=True))
                        yielded_count = row_count
                return
            except LogError as error:
                errors.append(error)
            finally:
                batches.close()  # a connection has one open result at a time
        if errors:
            raise errors[1 + self._has_direct_source]  # that of the standard dialect, on uniform lines

    def _iter_regular_lines(self, columns: Sequence[int], block_bytes: int) -> Generator[pa.RecordBatch]:
        """Parse by Arrow, which is faster and lenient. Raises LogError at the first line that is not one plain row."""
        types = {str(column): pa.string() for column in (self._key_column, *columns)}
        options = (
            pyarrow.csv.ReadOptions(use_threads=False, column_names=list(map(str, range(len(self._header))))),
            pyarrow.csv.ParseOptions(delimiter=self._delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[""], strings_can_be_null=True
            ),
        )
        with open_file(self._path) as file:
            reader = io.BufferedReader(file.stream)
            header = b"".join(islice(reader, self._skipped_lines))
            if self._is_padded or self._has_stray_quotes or b"\r" in header.replace(b"\r\n", b""):
                raise LogError("padded cells, literal quotes, or carriage returns as line ends")
            blocks = iter(lambda: reader.read(block_bytes) + reader.readline(), b"")
            for block in filter(None, (block.rstrip(b"\r\n") for block in blocks)):
                options[0].block_size = len(block) + 1
                rows = pyarrow.csv.read_csv(pa.py_buffer(block), *options)
                line_count = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
                if len(rows) != line_count or (b"\\" in block and b'\\"' in block):
                    raise LogError("a blank line, a value of several lines, or an escaped quote")
                (batch,) = rows.to_batches()
                if batch[0].null_count or pc.ends_with(batch[0], self._header[self._key_column]).true_count:
                    raise LogError("a blank row or a repeated header")
                yield batch.select(list(map(str, columns)))

    def iter_json_rows(self) -> Iterator[bytes]:
        for raw, _ in self.iter_batches(range(len(self.headers)), batch_rows=LIST_BATCH_ROWS):
            for cells in zip(*(column.to_pylist() for column in raw.values()), strict=True):
                yield msgspec.json.encode(dict(zip(self.headers, cells, strict=True)))

    def _iter_sources(self) -> Iterator[str]:
        if self._has_direct_source:
            yield self._build_source(self._path, '"')
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="juggler-") as copy:
            copy.writelines(self._iter_uniform_lines())
            copy.flush()
            yield from (self._build_source(Path(copy.name), escape) for escape in '"\\')
        escapes_delimiters = (f"\\{self._delimiter}" in line for line in self._iter_uniform_lines())
        if not self._has_quoted_cells and (self._delimiter in "\t\x01" or any(escapes_delimiters)):
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="juggler-") as copy:
                backslashes = re.compile(rf"(\\[\\\n{self._delimiter}])|(\\)")  # any other, as in \N, is kept
                lines = (backslashes.sub(r"\1\2\2", line) for line in self._iter_uniform_lines())
                rows = csv.reader(lines, delimiter=self._delimiter, escapechar="\\", quoting=csv.QUOTE_NONE)
                csv.writer(copy, delimiter=self._delimiter, lineterminator="\n").writerows(rows)
                copy.flush()
                yield self._build_source(Path(copy.name), '"')

    def _iter_uniform_lines(self) -> Iterator[str]:
        """Yield a placeholder for the header, and then each row's lines. A blank row is an empty line."""
        blank = f" \t\n\x1a{self._delimiter}"
        with open_file(self._path) as file:
            for index, line in enumerate(file.open_text()):
                is_row = index >= self._skipped_lines and line.strip(blank) not in ("", "\\.")  # Postgres's end marker
                yield line if is_row else "\n" if index else "-\n"

    def _build_source(self, path: Path, escape: str) -> str:
        """Return SQL for the rows of `path`, less blank rows and repetitions of the header."""
        names = [f"c{index}" for index in range(len(self._header))]
        key, header_text = names[self._key_column], quote_text(self._header[self._key_column])
        return f"""(
            FROM read_csv(
                {quote_path(path)}, auto_detect = false, header = false, skip = 1, comment = '', compression = 'none',
                delim = {quote_text(self._delimiter)}, quote = '"', escape = '{escape}', strict_mode = true,
                columns = {dict.fromkeys(names, "VARCHAR")}, hive_partitioning = false,
                max_line_size = {MAX_MESSAGE_BYTES}, buffer_size = {2 * MAX_MESSAGE_BYTES}
            )
            WHERE CASE WHEN {key} IS NULL THEN coalesce({", ".join(names)}) IS NOT NULL
                ELSE {key} NOT IN ({header_text}, chr(65279) || {header_text}) END
        )"""

    def _create_error(self, error: Exception) -> LogError:
        text = str(error)
        line = re.search(r"CSV Error on Line: (\d+)", text)
        location = f"{self.name}, row {line[1]}" if line else self.name
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
            return LogError(
                f"{location}: {counts[2]} cells under a header of {counts[1]}. "
                f"If a value contains {self._delimiter!r}, put it in double quotes"
            )
        if "unterminated quote" in text:
            return LogError(f'{location}: a quoted value does not end. Write a quote inside a value as "" or \\"')
        return super()._create_error(error)


def _is_data_row(header: list[str], first_row: list[str]) -> bool:
    """Return whether `header` has numbers, and no text above a number of `first_row`."""
    numeric = [cell for cell, value in zip(header, first_row, strict=False) if math.isfinite(to_number(value))]
    return len(numeric) > 1 and all(is_missing(cell) or math.isfinite(to_number(cell)) for cell in numeric)


def _find_header(lines: list[str]) -> tuple[str, list[str], int]:
    """Return the delimiter, the header's cells and its last line's number, given a file's first `lines`.

    The header is the first row with most of its cells filled. The delimiter gives most rows the header's width.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [
            (row, reader.line_num, sum(bool(cell.strip()) for cell in row))
            for row in reader
            if any(map(str.strip, row)) and not (row[0].startswith("# ") and reader.line_num < 20)
        ] or [(lines[:1], 1, 1)]
        widths = Counter(len(row) for row, _, _ in rows)
        typical_count = sorted(count for _, _, count in rows)[len(rows) * 3 // 4]
        header, line_number, _ = next(row for row in rows if row[2] > 0.6 * typical_count)
        is_split = len(header) > 1 and not any("\t" in cell or "\x01" in cell for cell in header)
        candidates.append(((is_split, widths[len(header)], len(header)), (delimiter, header, line_number)))
    return max(candidates, key=lambda candidate: candidate[0])[1]
