"""Accumulating searches, item rows and events from any source, and emitting them as chunks, oldest first.

Memory holds a few values for each search and each distinct id. Rows spill to a temporary file.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import UNKNOWN_ARM, Batch, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.attribution import attribute_outcomes
from stream_app.datasets.block_store import SEARCH, Block, BlockStore, concat_blocks, find_run_starts, select_rows
from stream_app.datasets.cell_parsing import NO_ID, Codes, IdEncoder
from stream_app.datasets.chunk_assembly import EVENT_TYPE, EVENT_VALUE, IMPRESSION, ITEM, POSITION, assemble_chunk
from stream_app.datasets.column_mapping import ARM, RANDOMIZED
from stream_app.datasets.files import LogError
from stream_app.datasets.repair_report import FORMAT_ADVICE, RepairReport
from stream_app.messages.limits import MAX_ITEMS

USER = "user_id"
TIMESTAMP = "timestamp"
OPTIONAL_BATCH_COLUMNS = ("history_item_ids", "previous_item_ids", "policies")

CHUNK_ROWS = 200_000

_DAY_COUNTS = (15_000, 80_000)  # recent dates, in days since 1970 or a spreadsheet's 1900


class _SearchColumn:
    """A value for each search code, which grows on demand."""

    def __init__(self, fill_value: float = math.nan, dtype: Any = np.float64) -> None:
        self._values, self._fill_value = np.zeros(0, dtype), fill_value

    def get_values(self, search_count: int) -> NDArray[Any]:
        if search_count > len(self._values):
            added_count = search_count + search_count // 8 - len(self._values)
            self._values = np.append(self._values, np.full(added_count, self._fill_value, self._values.dtype))
        return self._values[:search_count]


class LogBuilder:
    """Collects one log, and counts its repairs in `report`.

    Up to `max_memory_bytes` of rows stay in memory. If that is infinite, the log is one chunk.
    """

    def __init__(self, definition: Definition, report: RepairReport, max_memory_bytes: float) -> None:
        self.definition, self.report = definition, report
        self.search_ids, self.item_ids, self.user_ids = IdEncoder(), IdEncoder(), IdEncoder()
        self.labels: dict[float, str] = {}
        self.optional_values: dict[str, dict[int, Any]] = defaultdict(dict)  # by `Batch` attribute and search code
        self._chunk_rows = CHUNK_ROWS if math.isfinite(max_memory_bytes) else sys.maxsize
        self._rows, self._events = BlockStore(max_memory_bytes), BlockStore(max_memory_bytes / 4)
        self._unattributed: list[Block] = []
        self._minima: dict[str, _SearchColumn] = defaultdict(_SearchColumn)
        self._maxima: dict[str, _SearchColumn] = defaultdict(_SearchColumn)
        self._counts: dict[str, _SearchColumn] = defaultdict(lambda: _SearchColumn(0, np.int32))

    def get_counts(self, name: str = "rows") -> NDArray[np.int32]:
        """Return [search code], writable: the count of `rows`, `messages`, `impressions`, `zeros` or `ones`."""
        return self._counts[name].get_values(len(self.search_ids))

    def merge_search_values(self, searches: Codes, columns: dict[str, Floats]) -> None:
        """Record `columns` ([row], by name) for `searches`. If a search's rows disagree, the least value is kept."""
        starts = find_run_starts(searches)
        for name, values in columns.items():
            for extremes, combine in ((self._minima, np.fmin), (self._maxima, np.fmax)):
                column = extremes[name].get_values(len(self.search_ids))
                combine.at(column, searches[starts], combine.reduceat(values, starts))

    def set_search_values(self, searches: Codes, columns: dict[str, Floats]) -> None:
        """Replace the values of `searches` by `columns` ([search], by name)."""
        for name, values in columns.items():
            for extremes in (self._minima, self._maxima):
                extremes[name].get_values(len(self.search_ids))[searches] = values

    def add_rows(self, rows: Block) -> None:
        """Add item `rows`: `SEARCH`, `ITEM`, `POSITION`, and any of the other columns of `assemble_chunk`."""
        starts = find_run_starts(rows[SEARCH])
        np.add.at(self.get_counts(), rows[SEARCH][starts], np.diff(starts, append=len(rows[SEARCH])).astype(np.int32))
        for name, position in (("zeros", 0), ("ones", 1)):
            np.add.at(self.get_counts(name), rows[SEARCH][rows[POSITION] == position], np.int32(1))
        self._rows.append(rows)

    def add_events(self, events: Block) -> None:
        """Add `events`: `SEARCH`, `ITEM`, `EVENT_TYPE`, `EVENT_VALUE`, and for attribution `USER` and `TIMESTAMP`."""
        lacks_search = events[SEARCH] == NO_ID
        if lacks_search.any():
            self._unattributed.append(select_rows(events, np.flatnonzero(lacks_search)))
        stored = {name: events[name][~lacks_search] for name in (SEARCH, ITEM, EVENT_TYPE, EVENT_VALUE)}
        np.add.at(self.get_counts("impressions"), stored[SEARCH][stored[EVENT_TYPE] == IMPRESSION], np.int32(1))
        np.add.at(self.get_counts("events"), stored[SEARCH], np.int32(1))
        self._events.append(stored)

    def iter_chunks(self, source: str) -> Iterator[SearchLog]:
        """Yield the log, oldest first. Call it once. Raises LogError, naming `source`, if there is no search."""
        search_count, report = len(self.search_ids), self.report
        counts = {
            name: self.get_counts(name) for name in ("rows", "messages", "impressions", "events", "zeros", "ones")
        }
        search_ids, item_ids, user_ids = (ids.take_ids() for ids in (self.search_ids, self.item_ids, self.user_ids))
        values = self._resolve_search_values(search_count, user_ids, source)
        exists = counts["rows"] + counts["messages"] > 0
        unknown_id = next(iter(search_ids[:-1][~exists & (counts["events"] > 0)]), None)
        report.add("unknown", "search_id", int(counts["events"][~exists].sum()), unknown_id)
        order = _sort_searches(search_ids, values[TIMESTAMP], np.flatnonzero(exists))
        report.search_count = len(order)
        if not len(order):
            reasons = [example for (kind, _), example in report.examples.items() if kind == "rejected"]
            raise LogError(f"no search found in {source}" + "".join(f"; {reason}" for reason in reasons))
        ranks = np.full(search_count, -1)
        ranks[order] = np.arange(len(order))
        position_shift = self._detect_position_shift(counts["zeros"], counts["ones"])
        if self._unattributed:
            self._attribute_events(values, order, ranks, counts["impressions"] > 0, position_shift)
        row_totals = np.cumsum(np.maximum(counts["rows"], counts["impressions"])[order] + 1)
        cuts = np.searchsorted(row_totals, range(self._chunk_rows, row_totals[-1], self._chunk_rows))
        bounds = sorted({0, *cuts.tolist(), len(order)})
        partitions = np.searchsorted(bounds, ranks, side="right") - 1
        row_blocks, event_blocks = (
            store.iter_partitions(partitions, len(bounds) - 1) for store in (self._rows, self._events)
        )
        for (start, stop), rows, events in zip(pairwise(bounds), row_blocks, event_blocks, strict=True):
            for block in filter(None, (rows, events)):
                block[SEARCH] = ranks[block[SEARCH]] - start
            if rows:
                rows[POSITION] = self._clean_positions(rows[POSITION] + position_shift)
            codes = order[start:stop]
            searches = self._build_searches(codes, search_ids, user_ids, values)
            log = assemble_chunk(self.definition, searches, rows, events, item_ids, report)
            if len(log) < len(codes):
                codes = codes[np.isin(search_ids[codes], np.array(log.batch.search_ids, object))]
            if ARM in self._minima and not np.isnan(values[ARM]).all():
                log.arms = np.nan_to_num(values[ARM][codes], nan=UNKNOWN_ARM).astype(np.uint8)
            if RANDOMIZED in self._minima:
                log.randomized = values[RANDOMIZED][codes] > 0
            yield log

    def _resolve_search_values(self, search_count: int, user_ids: Any, source: str) -> dict[str, Any]:
        """Return each search-level column, [search code]. `USER` holds user codes."""
        values: dict[str, Any] = {}
        for name in {TIMESTAMP, USER, *self.definition.context, *self._minima}:
            values[name] = minima = self._minima[name].get_values(search_count)
            maxima = self._maxima.pop(name, _SearchColumn()).get_values(search_count)
            conflicts = np.flatnonzero(minima < maxima)
            self.report.add("conflict", name.removeprefix("$"), len(conflicts))
            if name == USER:  # codes depend on the order of the rows, and ids do not
                low, high = minima[conflicts].astype(int), maxima[conflicts].astype(int)
                minima[conflicts] = np.where(user_ids[low] < user_ids[high], low, high)
                values[name] = np.nan_to_num(minima, nan=NO_ID).astype(np.int64)
        known = values[TIMESTAMP][np.isfinite(values[TIMESTAMP])]
        if len(known) and _DAY_COUNTS[0] < known.min() and known.max() < _DAY_COUNTS[1]:
            raise LogError(f"{source}: 'timestamp' holds '{known[0]:g}', a count of days; {FORMAT_ADVICE['date']}")
        return values

    def _detect_position_shift(self, zero_counts: NDArray[np.int32], one_counts: NDArray[np.int32]) -> int:
        """Return 1 if positions count from 0, by a majority of the searches. Otherwise 0 means not shown."""
        contrary_count = np.count_nonzero((zero_counts > 1) | ((zero_counts == 0) & (one_counts > 0)))
        is_zero_based = np.count_nonzero(zero_counts == 1) > contrary_count
        self.report.add("from zero" if is_zero_based else "zero", POSITION, int(zero_counts.sum()))
        return int(is_zero_based)

    def _clean_positions(self, positions: Floats) -> Floats:
        is_invalid = np.isfinite(positions) & ((positions > MAX_ITEMS) | (positions != np.floor(positions)))
        self.report.add("unreadable", POSITION, int(is_invalid.sum()), next(iter(positions[is_invalid]), None))
        return np.where(is_invalid | (positions < 1), math.nan, positions)

    def _attribute_events(
        self, values: dict[str, Any], order: Ints, ranks: Ints, has_impressions: Any, position_shift: int
    ) -> None:
        def iter_impressions() -> Iterator[tuple[Ints, Ints]]:
            for store in (self._rows, self._events):
                for block in store:
                    if store is self._rows:
                        is_shown = (block[POSITION] + position_shift >= 1) & ~has_impressions[block[SEARCH]]
                    else:
                        is_shown = (block[EVENT_TYPE] == IMPRESSION) & (block[ITEM] >= 0) & (ranks[block[SEARCH]] >= 0)
                    searches = block[SEARCH][is_shown]
                    yield values[USER][searches] << 32 | block[ITEM][is_shown], ranks[searches]

        events = concat_blocks(self._unattributed)
        keys = events[USER].astype(np.int64) << 32 | events[ITEM]
        max_age = self.definition.attribution_days * 86_400
        indices = attribute_outcomes(keys, events[TIMESTAMP], iter_impressions(), values[TIMESTAMP][order], max_age)
        self.report.add("unattributed", "user_id", int((indices < 0).sum()))
        events[SEARCH] = order[indices].astype(np.int32)
        self._events.append({name: events[name][indices >= 0] for name in (SEARCH, ITEM, EVENT_TYPE, EVENT_VALUE)})

    def _build_searches(self, codes: Ints, search_ids: Any, user_ids: Any, values: dict[str, Any]) -> Batch:
        context = self.definition.context
        optional_columns: dict[str, Any] = {
            name: list(map(by_code.get, codes.tolist())) for name, by_code in self.optional_values.items() if by_code
        }
        return Batch(
            search_ids[codes].tolist(),
            user_ids[values[USER][codes]].tolist(),
            values[TIMESTAMP][codes],
            np.reshape([values[name][codes] for name in context], (len(context), len(codes))),
            np.zeros(len(codes) + 1, np.int64),
            np.zeros(0, object),
            np.zeros((len(self.definition.items), 0)),
            self.labels,
            **optional_columns,
        )


def _sort_searches(search_ids: NDArray[np.object_], timestamps: Floats, codes: Ints) -> Ints:
    """Return `codes` by timestamp, missing ones first, and then by id, shorter ones first as for a counter."""
    times = np.nan_to_num(timestamps, nan=-math.inf)
    codes = codes[np.argsort(times[codes], kind="stable")]
    is_tied = times[codes[1:]] == times[codes[:-1]]
    tied_indices = np.flatnonzero(np.append(is_tied, False)[: len(codes)] | np.append(False, is_tied)[: len(codes)])
    tied = codes[tied_indices]
    tied = tied[np.argsort(search_ids[tied], kind="stable")]
    codes[tied_indices] = tied[np.lexsort((np.fromiter(map(len, search_ids[tied]), int, len(tied)), times[tied]))]
    return codes
