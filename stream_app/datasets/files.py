"""Listing the files of a log, detecting their formats, and opening their bytes."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import pyarrow as pa

from stream_app.errors import JugglerError
from stream_app.messages.transform_input import ENRICHED_EVENT_START

type FileFormat = Literal["csv", "parquet", "jsonl", "sql"]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSION_SIGNATURES = {b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
}
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04": "an Excel workbook or a ZIP archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"Obj\x01": "an Avro container",
    rb"ORC[\x00-\x1f]": "an ORC file",
    rb"ARROW1": "an Arrow IPC (Feather) file",
    rb"SQLite format": "a SQLite database",
    rb".{8}DUCK": "a DuckDB database",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\xfd7zXZ": "compressed with xz",
    rb"%PDF": "a PDF document",
    rb"(?i)\s*<(\?xml|!doctype|html)": "an XML or HTML document",
    rb'\{"[^"]*":\{"0":[^{}]*?,"1":|\{"columns":\[[^]]*\],"(index|data)":': "pandas' JSON by column, not by record",
    rb"[-\d.]+\s+qid:": "in the LETOR (SVMlight) format",
}


class LogError(JugglerError):
    """A log cannot be read or written. The message names the file and the cause."""


def list_files(path: Path) -> list[Path]:
    """Return `path`, or the data files below it if it is a directory. Markers such as `_SUCCESS` are left out."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if not any(part[0] in "._" and "=" not in part for part in file.relative_to(path).parts)
        and file.is_file()
        and not re.fullmatch(r"(?i)readme.*|.*(\.crc|\.md|\.toml|manifest)", file.name)
        and not _is_empty(file)
    ]
    if not files:
        raise LogError(f"the directory {path} has no data file")
    if (path / "_delta_log").is_dir() or any(path.glob("metadata/*.metadata.json")):
        raise LogError(f"{path} is a Delta or Iceberg table, whose files include deleted rows; export it as Parquet")
    return files


def _is_empty(path: Path) -> bool:
    with open_file(path) as file:
        return not path.stat().st_size or not file.stream.read(1)


def get_compression(path: Path) -> str | None:
    """Return the name of the compression that the suffix of `path` denotes, or None."""
    return _COMPRESSIONS.get(path.suffix.lower())


def _get_format_suffix(path: Path) -> str:
    return (path.with_suffix("") if get_compression(path) else path).suffix.lower()


def get_file_format(path: Path) -> FileFormat:
    """Return the format in which `path` is to be written, by its suffix. Raises LogError."""
    if (suffix := _get_format_suffix(path)) not in _FORMATS_BY_SUFFIX:
        raise LogError(
            f"{path}: a log's name must end in one of {', '.join(_FORMATS_BY_SUFFIX)}, "
            f"followed by one of {', '.join(_COMPRESSIONS)} if it is compressed"
        )
    return _FORMATS_BY_SUFFIX[suffix]


def detect_file_format(path: Path) -> FileFormat:
    """Return the format of the file `path`, by its first bytes and else by its suffix. Raises LogError."""
    with open_file(path) as file:
        head = file.stream.read(4096).removeprefix(codecs.BOM_UTF8)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, head):
            raise LogError(f"{path} is {description}; export it as CSV, Parquet or JSON Lines")
    suffix = _get_format_suffix(path)
    if head.startswith(b"PAR1"):
        return "parquet"
    if suffix not in (".parquet", ".pq") and (b"\0" in head[:16] or not head.strip()):
        raise LogError(f"{path} is not UTF-8 text; save it as UTF-8" if head.strip() else f"{path} is empty")
    if re.match(rb'([^\t\n]*\t|\s*\[?\s*)\{\s*"', head) or ENRICHED_EVENT_START.match(head):
        return "jsonl"
    return "sql" if suffix == ".sql" else _FORMATS_BY_SUFFIX.get(suffix, "csv")


class InputFile:
    """An open file. `stream` gives its decompressed bytes."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise LogError(f"{path} is not a regular file; save the log to one")
        self._size = path.stat().st_size
        self._file = pa.OSFile(str(path))
        head = self._file.read_at(4, 0)
        signatures = _COMPRESSION_SIGNATURES.items()
        self.compression = next((name for start, name in signatures if head.startswith(start)), get_compression(path))
        self._file.seek(0)
        self.stream = pa.input_stream(self._file, compression=self.compression)

    def iter_numbered_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line that is not blank, without its line end, with its number."""
        lines = (line.removeprefix(codecs.BOM_UTF8).strip(b" \r\n") for line in io.BufferedReader(self.stream, 1 << 18))
        return ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())

    def open_text(self) -> io.TextIOWrapper:
        """Return the content as text, with every line end translated to a line feed."""
        return io.TextIOWrapper(self.stream, encoding="utf-8-sig")

    def get_fraction_read(self) -> float:
        """Return the fraction of the file's bytes that have been read."""
        return 1.0 if self._file.closed else float(self._file.tell() / max(self._size, 1))


@contextmanager
def open_file(path: Path) -> Iterator[InputFile]:
    """Open `path`. An I/O or encoding error in the block becomes a LogError."""
    try:
        file = InputFile(path)
        with file.stream:
            yield file
    except UnicodeDecodeError as error:
        raise LogError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise LogError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
