"""Conversion of decoded structs to float columns, with a count of each repair."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import reduce
from itertools import batched, chain, compress
from operator import iadd
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from stream_app.batch import Bools, CategoryLists, Floats, Ints
from stream_app.messages.coercion import (
    hash_category,
    is_lossy_id,
    is_missing,
    normalize_category,
    to_date,
    to_id,
    to_list,
    to_number,
    to_timestamp,
)
from stream_app.messages.struct_layout import StructLayout
lazy from stream_app.messages import column_kernel

_MAX_CACHE_CHARACTERS = 4_000_000
_CACHE_ENTRY_OVERHEAD = 50
_EPOCH = datetime.fromtimestamp(0, UTC)
_MISS_SLICE = 5 * 10_000


class RepairCounts(Counter[tuple[str, str]]):
    """Counts by (kind, field): `missing`, `unreadable`, `text` (a quoted number), `duplicate` and `lossy` (an id)."""

    def __init__(self, *counts: Any) -> None:
        if counts:
            super().__init__(*counts)
        self.examples: dict[str, object] = {}  # by field: the first unreadable value

    def add_unreadable(self, name: str, value: object) -> None:
        """Count `value` of the field `name` as unreadable, unless it denotes a missing value."""
        if not is_missing(value):
            self["unreadable", name] += 1
            self.examples.setdefault(name, value)


class CategoryCache:
    """Caches the code of each raw category value, and the label of each code."""

    def __init__(self) -> None:
        self.codes: dict[Any, float] = {}
        self.labels: dict[float, str] = {}
        self._character_count = 0

    def reset_if_full(self) -> None:
        """Bound the memory. Call it between batches: earlier batches keep their `labels`."""
        if self._character_count > _MAX_CACHE_CHARACTERS:
            self.codes, self.labels, self._character_count = {}, {}, 0

    def get_code(self, value: Any) -> float:
        """Return the code of `value`, or NaN if it is missing or not a scalar."""
        try:
            return self.codes[value]
        except KeyError, TypeError:
            text = normalize_category(value)
        if text is None:
            return math.nan
        self.codes[value] = code = hash_category(text)
        self.labels[code] = text
        self._character_count += _CACHE_ENTRY_OVERHEAD + len(str(value))
        return code


def _to_plain_value(value: Any) -> Any:
    """Return a MessagePack value for an object that a Python caller has put in a message, such as a numpy scalar."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _stringify_large_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_large_integers(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_stringify_large_integers(entry) for entry in value]
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_to_plain_value).encode
_decode_msgpack = msgspec.msgpack.Decoder().decode
_split_rows = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class ColumnBuilder:
    """Builds the columns `fields` (kinds by name) from structs of `layout`, one batch after another.

    A field that `layout` lacks is missing. Missing values of `optional_fields` are not counted.
    """

    def __init__(
        self,
        layout: StructLayout,
        fields: Mapping[str, str],
        categories: CategoryCache,
        optional_fields: Collection[str] = (),
    ) -> None:
        self._names, self._kinds, self._categories = list(fields), list(fields.values()), categories
        self._layout = layout
        self._counted_rows = [row for row, name in enumerate(fields) if name not in optional_fields]
        self._program = np.array(list(self._compile_program(layout)), np.int64)
        self._list_rows = [row for row, kind in enumerate(self._kinds) if kind == "categories"]
        self._list_getters = {
            row: layout.create_getter(self._names[row]) for row in self._list_rows if self._names[row] in layout
        }
        self._cached_labels = categories.labels
        self._cache_keys = np.zeros(column_kernel.CACHE_SLOTS, np.uint64)
        self._cache_values = np.zeros(column_kernel.CACHE_SLOTS)
        self.start_batch()

    def _compile_program(self, layout: StructLayout, key_bytes: int = 0) -> Iterator[tuple[int, int, int, bool]]:
        steps: list[tuple[int, int, int, bool]] = []
        for key, slot in zip(layout.keys, layout.slots, strict=True):
            size = (
                len(_encode_msgpack(key)) if layout is not self._layout else 0
            )  # the outermost struct is encoded as a tuple
            if isinstance(slot, StructLayout):
                steps += self._compile_program(slot, size)
                continue
            rows = [self._names.index(name) for name in slot if name in self._names]
            rows = [row for row in rows if self._kinds[row] != "categories"]
            for row in rows:
                operation = column_kernel.NUMBER if self._kinds[row] == "number" else column_kernel.LOOKUP
                steps.append((operation, size, row, row != rows[-1]))
            steps += [] if rows else [(column_kernel.SKIP, size, 0, False)]
        yield column_kernel.ENTER, key_bytes, len(steps), False
        yield from steps

    def start_batch(self) -> None:
        """Discard the structs added so far."""
        self._encoded: list[bytes] = []
        self._row_count = 0
        self._list_values: dict[int, list[Any]] = {row: [] for row in self._list_getters}

    def add_structs(self, structs: list[Any]) -> None:
        """Append one row for each of `structs`, which are of `layout`. A bare id among them has missing values."""
        struct_type = self._layout.type
        try:
            rows: list[Any] = list(map(astuple, structs))
        except TypeError:
            rows = [astuple(value) if type(value) is struct_type else None for value in structs]
        try:
            self._encoded.append(_encode_msgpack(rows))
        except OverflowError:
            plain = msgspec.to_builtins(rows, builtin_types=(bytes,), enc_hook=_to_plain_value)
            self._encoded.append(_encode_msgpack(_stringify_large_integers(plain)))
        self._row_count += len(structs)
        for row, get_list in self._list_getters.items():
            self._list_values[row] += [get_list(value) if type(value) is struct_type else None for value in structs]

    def add_empty_rows(self, row_count: int) -> None:
        """Append `row_count` rows of missing values."""
        self._encoded.append(_encode_msgpack([None] * row_count))
        self._row_count += row_count
        for values in self._list_values.values():
            values += [None] * row_count

    def select_rows(self, is_kept: Bools) -> None:
        """Discard the rows added so far for which `is_kept` [row] is false."""
        rows = list(compress(chain.from_iterable(map(_split_rows, self._encoded)), is_kept))
        self._encoded, self._row_count = [_encode_msgpack(rows)], len(rows)
        self._list_values = {row: list(compress(values, is_kept)) for row, values in self._list_values.items()}

    def build_columns(self, repairs: RepairCounts) -> tuple[Floats, dict[str, CategoryLists]]:
        """Return the batch as `Batch.items` and `Batch.item_lists`, count its `repairs`, and start the next batch."""
        matrix = np.empty((len(self._names), self._row_count))
        matrix.fill(math.nan)
        data, list_values = b"".join(self._encoded), self._list_values
        self.start_batch()
        if self._cached_labels is not self._categories.labels:  # a cached code must have its label
            self._cached_labels = self._categories.labels
            self._cache_keys.fill(0)
        misses = column_kernel.fill_matrix(data, self._program, matrix, self._cache_keys, self._cache_values)
        for start in range(0, len(misses), _MISS_SLICE):
            self._coerce_misses(misses[start : start + _MISS_SLICE].tolist(), data, matrix, repairs)
        lists = {
            self._names[row]: self._build_lists(row, list_values.get(row), matrix, repairs) for row in self._list_rows
        }
        if self._counted_rows and np.count_nonzero(is_nan := np.isnan(matrix)):
            nan_counts = np.add.reduce(is_nan, axis=1).tolist()
            for row in self._counted_rows:
                name = self._names[row]
                if nan_counts[row] and (count := nan_counts[row] - repairs.get(("unreadable", name), 0)) > 0:
                    repairs["missing", name] += count
        return matrix, lists

    def _coerce_misses(self, misses: list[int], data: bytes, matrix: Floats, repairs: RepairCounts) -> None:
        for row, column, start, stop, slot in batched(misses, 5, strict=True):
            try:
                value = _decode_msgpack(data[start:stop])
            except ValueError, TypeError:  # a map whose keys are containers
                value = {}
            name, kind = self._names[row], self._kinds[row]
            number = (
                to_number(value)
                if kind == "number"
                else to_date(value)
                if kind == "date"
                else self._categories.get_code(value)
            )
            matrix[row, column] = number
            is_readable = number == number or is_missing(value)
            if not is_readable:
                repairs.add_unreadable(name, value)
            elif kind == "number" and number == number:
                repairs["text", name] += 1
            if slot >= 0:  # an unreadable value is not cached, so that it is counted each time
                self._cache_values[slot] = number if is_readable else column_kernel.PENDING

    def _build_lists(self, row: int, values: list[Any] | None, matrix: Floats, repairs: RepairCounts) -> CategoryLists:
        """Return the `categories` field in `row`, and write its lengths to `matrix`. Missing elements are dropped."""
        if not values:
            return CategoryLists(np.zeros(matrix.shape[1] + 1, np.int64), np.zeros(0))
        name = self._names[row]
        lists = [value if type(value) is list else to_list(value) for value in values]
        matrix[row] = [math.nan if elements is None else len(elements) for elements in lists]
        for index in np.flatnonzero(np.isnan(matrix[row])).tolist():
            repairs.add_unreadable(name, values[index])
        elements: list[Any] = reduce(iadd, filter(None, lists), [])
        try:
            codes = np.fromiter(map(self._categories.codes.__getitem__, elements), np.float64, len(elements))
        except KeyError, TypeError:
            codes = np.fromiter(map(self._categories.get_code, elements), np.float64, len(elements))
            if len(dropped := np.flatnonzero(np.isnan(codes))):
                for index in dropped.tolist():
                    repairs.add_unreadable(name, elements[index])
                np.subtract.at(matrix[row], np.searchsorted(get_list_offsets(matrix[row]), dropped, "right") - 1, 1)
                codes = np.delete(codes, dropped)
        return CategoryLists(get_list_offsets(matrix[row]), codes)


def get_list_offsets(lengths: Floats) -> Ints:
    """Return [row + 1]: the offsets of lists with these `lengths`, in which NaN counts as 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(np.fmax(lengths, 0).astype(np.int64), out=offsets[1:])
    return offsets


def coerce_ids(values: list[Any], name: str, repairs: RepairCounts) -> list[str]:
    """Return `values` as ids, and count in `repairs` under `name` the floats that have lost digits."""
    try:
        "".join(values)  # the fastest check that all are text
    except TypeError:
        if float not in set(map(type, values)):
            return list(map(str, values))
        if lossy_count := sum(map(is_lossy_id, values)):
            repairs["lossy", name] += lossy_count
        return list(map(to_id, values))
    return values


def coerce_timestamps(values: Sequence[Any], name: str, repairs: RepairCounts) -> list[float]:
    """Return `values` in epoch seconds or NaN, and count the unreadable ones in `repairs` under `name`."""
    try:
        return [(datetime.fromisoformat(value) - _EPOCH).total_seconds() for value in values]
    except TypeError, ValueError:  # not all are ISO 8601 with an offset
        timestamps = [math.nan if value is None else to_timestamp(value) for value in values]
    for value, timestamp in zip(values, timestamps, strict=True):
        if timestamp != timestamp and value is not None:
            repairs.add_unreadable(name, value)
    return timestamps
