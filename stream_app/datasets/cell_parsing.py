"""Conversion of a table's raw columns to ids and values.

`messages.coercion` defines what a cell means, and is called once for each distinct cell; only plain numerals and ISO
times bypass it. This module adds what only a whole column can tell: its decimal mark, its date order, and
what `NA` means.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stream_app.batch import CategoryLists, Floats, Ints
from stream_app.datasets.files import LogError
from stream_app.datasets.repair_report import FORMAT_ADVICE, NUMERIC_DATE, RepairReport
from stream_app.datasets.tables import decode_text
from stream_app.messages.coercion import (
    hash_category,
    is_lossy_id,
    is_missing,
    normalize_category,
    parse_formatted_number,
    to_date,
    to_id,
    to_list,
    to_number,
    to_timestamp,
)
from stream_app.messages.column_builder import get_list_offsets

type Codes = NDArray[np.int32]

NO_ID = -1
_NEW_ID = -2

_FORMULA = r"[=+\-@\t\r]"
_RESERVED = r"(NA|NULL|<NA>|\\\\?N|-?\d+\.0|\d\.\d+[eE]\+\d\d)$"
ESCAPED_TEXT = rf"^'*({_FORMULA}|{_RESERVED})"
"""CSV text that is written after an apostrophe: a spreadsheet would run it, or a reader would take it for another."""

_ESCAPED_CELL = re.compile(rf"'+({_FORMULA}|{_RESERVED})")
_NUMERAL = r"^[+-]?[0-9]+({mark}[0-9]+)?([eE][+-]?[0-9]+)?$"
_AMBIGUOUS_NUMBER = re.compile(r"(?=.*\d[.,'’\s]\d)[\d\s.,'’()+−-]+")
_FLAG_WORDS = {  # with the booleans of Excel in other languages
    **dict.fromkeys(("yes", "y", "t", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("no", "n", "f", "falsch", "faux", "falso", "onwaar"), 0.0),
}
_SAMPLE_ROWS = 2000


def to_flag(cell: object, decimal_mark: str | None = None) -> float:
    """Return the outcome or flag `cell` as a number, which is above 0 for true, or NaN."""
    return _FLAG_WORDS.get(str(cell).strip().lower(), to_number(cell, decimal_mark))


def is_string(raw: pa.Array) -> bool:
    """Return whether the cells of `raw` are text."""
    return bool(pa.types.is_string(raw.type) or pa.types.is_large_string(raw.type))


def find_distinct(raw: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the distinct cells of `raw`, and [row]: each row's index among them."""
    if pa.types.is_dictionary(raw.type):  # it lacks null, and may have the cells of other batches
        cells = decode_text(raw.dictionary)
        indices = raw.indices.cast(pa.int64()).fill_null(len(cells)).to_numpy()
        is_used = np.zeros(len(cells) + 1, np.bool_)
        is_used[indices] = True
        cells = pa.concat_arrays([cells, pa.nulls(1, cells.type)]).filter(is_used)
        return cells, indices if is_used[:-1].all() else (is_used.cumsum() - 1)[indices]
    raw = raw.cast(pa.string()) if pa.types.is_timestamp(raw.type) else decode_text(raw)
    head, run_lengths = raw[:64], None
    if len(head) == 64 and pc.equal(head[1:], head[:-1]).fill_null(True).true_count > 48:
        runs = pc.run_end_encode(raw)  # a search's value, repeated on its rows, is hashed once
        raw, run_lengths = runs.values, np.diff(runs.run_ends.to_numpy(), prepend=0)
    encoded = raw.dictionary_encode(null_encoding="encode")
    indices = encoded.indices.to_numpy().astype(np.int64)
    return encoded.dictionary, indices if run_lengths is None else np.repeat(indices, run_lengths)


def detect_decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """Return "." or ",", whichever more cells of `columns` can only be read with, or None if none tells."""
    balance = 0
    for raw in filter(is_string, columns):
        sample = raw[:_SAMPLE_ROWS]
        for cell in sample.filter(pc.match_substring_regex(sample, "[.,]")).unique()[:30].to_pylist():
            balance += math.isnan(parse_formatted_number(cell.strip(), ","))
            balance -= math.isnan(parse_formatted_number(cell.strip(), "."))
    return None if not balance else "." if balance > 0 else ","


def _unescape_text(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and _ESCAPED_CELL.match(cell) else cell


def parse_ids(raw: pa.Array, location: str, *, is_text: bool) -> tuple[list[str | None], Ints]:
    """Return the distinct ids of `raw` (None for no id), and [row]: each row's index among them.

    `is_text` is true for CSV. Raises LogError, naming `location`, for lists, and ids that have lost digits.
    """
    if pa.types.is_nested(raw.type):
        raise LogError(f"{location} holds lists, where each row needs one id. A .sql file can reshape the table")
    distinct, indices = find_distinct(raw)
    if pa.types.is_integer(distinct.type):
        return distinct.cast(pa.string()).to_pylist(), indices
    ids: list[Any] = distinct.to_pylist()
    lossy_ids = []
    if not is_string(distinct):
        lossy_ids = list(filter(is_lossy_id, ids))
        ids = [None if is_missing(cell) else to_id(cell) for cell in ids]
    elif not is_text:
        ids = [cell or None for cell in ids]
    else:
        is_special = pc.match_substring_regex(distinct, rf"^('|$|{_RESERVED})").fill_null(False)
        special = pc.indices_nonzero(is_special).to_pylist()
        are_floats = len(special) + distinct.null_count == len(ids)  # one null makes pandas write 101 as 101.0
        for index in special:
            cell = ids[index]
            if re.fullmatch(r"\d\.\d+[eE]\+[1-9]\d", cell):
                lossy_ids.append(cell)
            elif cell in ("", "NULL", "<NA>", "\\N", "\\\\N"):
                ids[index] = None
            elif cell.startswith("'"):
                ids[index] = _unescape_text(cell)
            elif are_floats:
                ids[index] = cell.removesuffix(".0")
                lossy_ids += [cell] if is_lossy_id(to_number(cell)) else []
    if lossy_ids:
        raise LogError(
            f"{location} holds the id {lossy_ids[0]}, which has lost digits as a floating-point number, so that "
            "different ids may be equal. Export the ids as text or integers"
        )
    return ids, indices


def split_lists(raw: pa.Array, *, is_text: bool = False) -> pa.Array:
    """Return `raw` as a column of lists. A scalar cell is split by `to_list`."""
    if pa.types.is_list(raw.type) or pa.types.is_large_list(raw.type):
        return raw
    distinct, indices = find_distinct(raw)
    cells = distinct.to_pylist()
    lists = [None if is_text and cell == "NA" else to_list(_unescape_text(cell) if is_text else cell) for cell in cells]
    texts = [elements and [None if value is None else to_id(value) for value in elements] for elements in lists]
    return pa.array(texts, pa.list_(pa.string())).take(indices)


def _to_epoch_seconds(microseconds: pa.Array) -> Floats:
    return np.asarray(microseconds.cast(pa.int64()), np.float64) / 1e6


def _parse_iso_timestamps(raw: pa.Array) -> Floats | None:
    """Return `raw` in epoch seconds if all its cells are ISO 8601, which is the usual case, or else None."""
    for zone in (None, "UTC") if is_string(raw) else ():
        with suppress(pa.ArrowInvalid):
            raw[:2].cast(pa.timestamp("us", zone))  # a cast that fails is slow
            return _to_epoch_seconds(raw.cast(pa.timestamp("us", zone)))
    return None


class CellParser:
    """Parses the columns of one table, and counts in `report` the cells that it cannot read.

    `numeric_columns` are the first rows of its columns of numbers. `labels` receives the text of each category.
    """

    def __init__(
        self, is_text: bool, numeric_columns: list[pa.Array], report: RepairReport, labels: dict[float, str]
    ) -> None:
        self._is_text, self._report, self._labels = is_text, report, labels
        self._decimal_mark = detect_decimal_mark(numeric_columns)
        self._na_is_null = any(pc.equal(raw, "NA").true_count for raw in filter(is_string, numeric_columns))
        self._decimal_marks: dict[str, str | None] = {}  # by field, as are the next two
        self._day_first: dict[str, bool] = {}
        self._na_is_category: dict[str, bool] = {}
        self._category_codes: dict[object, float] = {}

    def parse_column(self, raw: pa.Array, name: str, kind: str, location: str) -> Floats:
        """Return the field `name` as floats. Raises LogError, naming `location`, for an ambiguous number or date.

        `kind` is a field's kind, `timestamp`, `position` or `outcome`.
        """
        if pa.types.is_nested(raw.type):
            raise LogError(f"{location} holds lists; {FORMAT_ADVICE['category']}")
        if pa.types.is_timestamp(raw.type) and kind in ("date", "timestamp"):
            values = _to_epoch_seconds(raw)
        elif kind in ("number", "position", "outcome"):
            values = self._parse_numbers(raw, name, kind, location)
        else:
            values = self._parse_distinct(raw, name, kind, location)
        self._report.readable_counts[name] += len(values) - int(np.count_nonzero(np.isnan(values)))
        return np.asarray(values, np.float64)

    def parse_lists(self, raw: pa.Array, name: str, location: str) -> tuple[Floats, CategoryLists]:
        """Return the `categories` field `name`: each list's length or NaN, and the lists."""
        lists = split_lists(raw, is_text=self._is_text)
        self._na_is_category[name] = True
        codes = self.parse_column(lists.flatten(), name, "category", location)
        is_present = ~np.isnan(codes)
        rows = pc.list_parent_indices(lists).to_numpy()[is_present]
        lengths = np.where(np.asarray(lists.is_null()), math.nan, np.bincount(rows, minlength=len(lists)))
        return lengths, CategoryLists(get_list_offsets(lengths), codes[is_present])

    def _parse_numbers(self, raw: pa.Array, name: str, kind: str, location: str) -> Floats:
        if name not in self._decimal_marks:
            self._decimal_marks[name] = detect_decimal_mark([raw]) or self._decimal_mark
        has_commas = self._decimal_marks[name] == "," and is_string(raw)
        try:
            numbers = None if has_commas else raw.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            numbers, raw = None, raw.cast(pa.string())
        if numbers is not None:
            values: Floats = numbers.to_numpy(zero_copy_only=False)
        else:
            is_plain = pc.match_substring_regex(raw, _NUMERAL.format(mark="," if has_commas else r"\.")).fill_null(True)
            numbers = pc.replace_substring(pc.if_else(is_plain, raw, None), ",", ".").cast(pa.float64())
            values = numbers.to_numpy(zero_copy_only=False, writable=True)
            is_other = ~np.asarray(is_plain)
            values[is_other] = self._parse_distinct(raw.filter(is_other), name, kind, location)
        is_infinite = np.isinf(values)
        return np.where(is_infinite, math.nan, values) if is_infinite.any() else values

    def _parse_distinct(self, raw: pa.Array, name: str, kind: str, location: str) -> Floats:
        distinct, indices = find_distinct(raw)
        if kind in ("date", "timestamp") and (seconds := _parse_iso_timestamps(distinct)) is not None:
            return seconds[indices]
        cells = distinct.to_pylist()
        if kind == "category":
            return self._encode_categories(cells, name, indices)[indices]
        if kind in ("date", "timestamp"):
            values = self._parse_dates(cells, name, kind)
        else:
            parse = to_flag if kind == "outcome" else to_number
            values = np.array([parse(cell, self._decimal_marks[name]) for cell in cells], np.float64)
        unreadable = [index for index in np.flatnonzero(np.isnan(values)).tolist() if not is_missing(cells[index])]
        counts: Ints = np.bincount(indices) if unreadable else np.zeros(0, np.int64)
        for index in unreadable:
            cell = str(cells[index]).strip()
            is_date = kind in ("date", "timestamp")
            if NUMERIC_DATE.match(cell) if is_date else _AMBIGUOUS_NUMBER.fullmatch(cell[:60]):
                raise LogError(f"{location} holds {cell[:60]!r}; {FORMAT_ADVICE['date' if is_date else kind]}")
            if cell.lower().lstrip("+-") not in ("inf", "infinity"):
                self._report.add("unreadable", name, counts[index], cell)
        return values[indices]

    def _parse_dates(self, cells: list[Any], name: str, kind: str) -> Floats:
        parse = to_date if kind == "date" else to_timestamp
        day_first = self._day_first.get(name)
        values = np.array([parse(cell, day_first) for cell in cells], np.float64)
        if name not in self._day_first and not all(isinstance(cell, str) and cell[4:5] == "-" for cell in cells[:9]):
            for match in filter(None, (NUMERIC_DATE.match(str(cell)) for cell in cells)):
                if max(int(match[1]), int(match[2])) > 12:
                    self._day_first[name] = int(match[1]) > 12
                    return self._parse_dates(cells, name, kind)
        return values

    def _encode_categories(self, cells: list[Any], name: str, indices: Ints) -> Floats:
        codes = np.array([self._encode_category(cell) for cell in cells], np.float64)
        if self._is_text and (na_indices := [i for i, cell in enumerate(cells) if cell in ("NA", " NA", "NA ")]):
            # Text has no null. NA is a value among codes such as DE or EMEA, unless it also stands in for numbers.
            others = [cell for cell in cells if not is_missing(cell)]
            are_codes = bool(others) and sum(bool(re.fullmatch("[A-Z]{2,5}", c)) for c in others) > len(others) / 2
            if not self._na_is_category.setdefault(name, are_codes and not self._na_is_null):
                codes[na_indices] = math.nan
                if are_codes or not self._na_is_null:
                    self._report.add("ambiguous", name, int(np.isin(indices, na_indices).sum()), "NA")
        return codes

    def _encode_category(self, cell: Any) -> float:
        code = self._category_codes.get(cell)
        if code is None:
            value = _unescape_text(cell) if self._is_text else cell
            if self._decimal_mark == "," and re.match(_NUMERAL.format(mark=","), str(value)):
                value = str(value).replace(",", ".")
            text = normalize_category(value)
            code = self._category_codes[cell] = math.nan if text is None else hash_category(text)
            if text is not None:
                self._labels[code] = text
        return code


class IdEncoder:
    """Assigns consecutive codes to ids, in the order in which they first occur."""

    def __init__(self) -> None:
        self._codes: dict[str | None, int] = {None: NO_ID}

    def __len__(self) -> int:
        return len(self._codes) - 1

    def encode_ids(self, ids: list[Any]) -> Codes:
        """Return the code of each of `ids`; `NO_ID` for None."""
        codes = self._codes
        encoded = np.fromiter(map(codes.get, ids, repeat(_NEW_ID)), np.int32, len(ids))
        new_indices = np.flatnonzero(encoded == _NEW_ID)
        encoded[new_indices] = [codes.setdefault(ids[index], len(codes) - 1) for index in new_indices.tolist()]
        return encoded

    def take_ids(self) -> NDArray[np.object_]:
        """Return the ids by code, followed by None for `NO_ID`, and empty the encoder."""
        ids, self._codes = np.roll(np.fromiter(self._codes, object, len(self._codes)), -1), {None: NO_ID}
        return ids
