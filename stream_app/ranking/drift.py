"""Drift detection: which searches have an important field that is missing, or far outside its training values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.jit.kernel import kernel, kernel_helper

MIN_VALUES_FOR_RANGE = 5  # fewer values can be nearly equal by chance
_IS_CONTEXT, _ROW, _MAX_MISSING_FRACTION, _MIN_MISSING_COUNT, _LOW, _HIGH, _MIN_RANGE, _MAY_BE_CONSTANT = range(8)


class FieldProfile(Struct, frozen=True, kw_only=True):
    """The limits of one field within a search, from the training set. A search past any of them has drifted."""

    name: str
    max_missing_fraction: float  # of the search's values
    min_missing_count: int  # fewer missing values than this are never drift
    low: float | None = None  # at most half of the search's values may be outside [low, high]
    high: float | None = None
    min_range: float = 0.0  # of the search's largest value minus its smallest, which detects a change of unit
    may_be_constant: bool = False  # whether a range of exactly 0 is allowed


class DriftResult(NamedTuple):
    drifted: Bools  # [search]
    counts: dict[str, int]  # by field: the searches in which it has drifted


class DriftDetector:
    """Checks batches of `definition` against `profiles`. Raises ValueError for a profile of an undeclared field."""

    def __init__(self, definition: Definition, profiles: Sequence[FieldProfile]) -> None:
        self._names = [profile.name for profile in profiles]
        self._table = np.array([_build_table_row(definition, profile) for profile in profiles]).reshape(-1, 8)

    def detect_drift(self, batch: Batch, is_checked: Bools) -> DriftResult | None:
        """Return the drift in the searches `is_checked` [search], or None. A search of under 2 items has none."""
        items = np.ascontiguousarray(batch.items)
        drifted, counts, has_drift = _detect_drift(batch.offsets, is_checked, batch.context, items, self._table)
        if not has_drift:
            return None
        pairs = zip(self._names, counts.tolist(), strict=True)
        return DriftResult(drifted, {name: count for name, count in pairs if count})


def _build_table_row(definition: Definition, profile: FieldProfile) -> tuple[float, ...]:
    is_context = profile.name in definition.context
    return (
        is_context,
        list(definition.context if is_context else definition.items).index(profile.name),
        profile.max_missing_fraction,
        profile.min_missing_count,
        -np.inf if profile.low is None else profile.low,
        np.inf if profile.high is None else profile.high,
        profile.min_range,
        profile.may_be_constant,
    )


@kernel
def _detect_drift(
    offsets: Ints, is_checked: Bools, context: Floats, items: Floats, table: Floats
) -> tuple[Bools, Ints, bool]:
    drifted, counts = np.zeros(len(offsets) - 1, np.bool_), np.zeros(len(table), np.int64)
    for field in range(len(table)):
        is_context, row = table[field, _IS_CONTEXT] > 0, int(table[field, _ROW])
        counts[field] = _mark_drifted(
            offsets, is_checked, context[row] if is_context else items[row], is_context, table[field], drifted
        )
    return drifted, counts, bool(counts.sum() > 0)


@kernel_helper
def _mark_drifted(
    offsets: Ints, is_checked: Bools, column: Floats, is_context: bool, limits: Floats, drifted: Bools
) -> int:
    count = 0
    for search in range(len(drifted)):
        start, stop = offsets[search], offsets[search + 1]
        values = column[search : search + 1] if is_context else column[start:stop]
        if is_checked[search] and stop - start > 1 and _is_drifted(values, limits):
            drifted[search] = True
            count += 1
    return count


@kernel_helper
def _is_drifted(values: Floats, limits: Floats) -> bool:
    present_count, outside_count, low, high = 0, 0, limits[_LOW], limits[_HIGH]
    for index in range(len(values)):
        present_count += values[index] == values[index]
        outside_count += (values[index] < low) | (values[index] > high)
    missing_count = len(values) - present_count
    if missing_count >= limits[_MIN_MISSING_COUNT] and missing_count > limits[_MAX_MISSING_FRACTION] * len(values):
        return True
    if 2 * outside_count > present_count:
        return True
    if present_count < MIN_VALUES_FOR_RANGE or limits[_MIN_RANGE] == 0:
        return False
    lowest, highest = np.inf, -np.inf
    for value in values:
        lowest, highest = value if value < lowest else lowest, value if value > highest else highest
        if highest - lowest >= limits[_MIN_RANGE]:
            return False
    return highest > lowest or not limits[_MAY_BE_CONSTANT]
