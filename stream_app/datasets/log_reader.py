"""Reading a log from tables, message dumps and data frames, in any mix and any order."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from stream_app.batch import SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.catalog_reader import load_catalog
from stream_app.datasets.chunk_assembly import EVENT_VALUE
from stream_app.datasets.files import LogError
from stream_app.datasets.log_builder import LogBuilder
from stream_app.datasets.message_collector import MessageCollector
from stream_app.datasets.repair_report import RepairReport
from stream_app.datasets.sources import LogSources, OutcomeTables, classify_sources, sample_json_records
from stream_app.datasets.table_collector import collect_item_table, collect_outcome_table
from stream_app.enrichment.catalog import Catalog
from stream_app.messages.transform import BYPASS_KEY
from stream_app.progress import ProgressCallback, ignore_progress
lazy from stream_app.enrichment.history import UserHistory

logger = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 48 << 20
"""Of rows that are read in chunks. The rest spills to a temporary file."""


def read_log(
    definition: Definition, sources: Any, progress: ProgressCallback = ignore_progress, **options: Any
) -> SearchLog:
    """As `inspect_log`, but logs one warning if anything was repaired or skipped."""
    log, report = inspect_log(definition, sources, progress, **options)
    warn_of_repairs(report)
    return log


def get_max_training_items(definition: Definition) -> int:
    """Return the `max_items` that keeps a log of `definition` to at most about 400 MB."""
    return min(50_000_000 // (len(definition.items) + 4), 5_000_000)  # with few fields, item ids and the fit dominate


def warn_of_repairs(report: RepairReport) -> None:
    """Log one warning if `report` has a repair that could change a result."""
    if summary := report.format_summary():
        logger.warning("In the log: %s. `juggler validate` gives examples.", summary)


def inspect_log(
    definition: Definition,
    sources: Any,
    progress: ProgressCallback = ignore_progress,
    *,
    max_items: int | None = None,
    **options: Any,
) -> tuple[SearchLog, RepairReport]:
    """Return the whole log of `iter_log_chunks` with these `options`, and its repairs.

    With `max_items`, only the newest searches with at most that many items in all are returned.
    """
    report = RepairReport()
    memory_bytes = math.inf if max_items is None else MAX_MEMORY_BYTES
    chunks: deque[SearchLog] = deque()
    excess_count = -(max_items or math.inf)
    for chunk in iter_log_chunks(definition, sources, progress, report=report, memory_bytes=memory_bytes, **options):
        chunks.append(chunk)
        excess_count += len(chunk.positions)
        while len(chunks) > 1 and excess_count >= len(chunks[0].positions):
            excess_count -= len(chunks.popleft().positions)
    if excess_count > 0:
        chunks[0] = chunks[0].slice(int(np.searchsorted(chunks[0].batch.offsets, excess_count)), len(chunks[0]))
    log = chunks[0] if len(chunks) == 1 else SearchLog.concat(chunks)
    if max_items and len(log) < report.search_count - report.counts["rejected", "search"]:
        logger.warning("Using the newest %s of %s searches.", f"{len(log):,}", f"{report.search_count:,}")
    return log, report


def iter_log_chunks(
    definition: Definition,
    sources: Any,
    progress: ProgressCallback = ignore_progress,
    *,
    outcomes: bool = True,
    users: bool = True,
    catalog: Any = None,
    outcome_tables: OutcomeTables = (),
    report: RepairReport | None = None,
    memory_bytes: float = MAX_MEMORY_BYTES,
) -> Iterator[SearchLog]:
    """Yield the searches of `sources` in chunks, oldest first, with catalog fields and history features filled in.

    `sources` is a path (a file or a directory), a data frame, several of either, or messages as dicts. `catalog` is
    as for `load_catalog`. With `outcomes=False`, a table need not have outcome columns. With `users=False`, its
    user ids are read only if history or attribution needs them. Repairs are counted in `report`, which is complete
    after the last chunk; without it, they are logged then. All sources are parsed before the first chunk, with
    `memory_bytes` of rows in memory. Raises LogError.
    """
    own_report = report or RepairReport()
    classified = classify_sources(definition, sources, outcome_tables, needs_outcomes=outcomes)
    if catalog is None and "catalog" in definition.transforms and definition.catalog.fields:
        dumps = [source for source, _ in classified.record_sources]  # the catalog's events may be among the others
        catalog = [dump for dump in dumps if not any(BYPASS_KEY in row for row in sample_json_records(dump))] or None
    loaded_catalog = None if catalog is None else load_catalog(definition, catalog, own_report)
    builder = LogBuilder(definition, own_report, memory_bytes)
    has_events = classified.outcome_tables or classified.record_sources
    _collect_sources(builder, classified, progress, users=users or bool(definition.history.fields or has_events))
    history = UserHistory(definition, loaded_catalog) if definition.history.fields else None
    fields = [*definition.context, *definition.items]
    missing_counts, search_count, item_count = np.zeros(len(fields), np.int64), 0, 0
    for chunk in builder.iter_chunks(classified.description):
        _fill_catalog_fields(definition, chunk, loaded_catalog, own_report, is_required=outcomes and not item_count)
        if history is not None:
            history.replay_log(chunk)
        rows = (*chunk.batch.context, *chunk.batch.items)
        missing_counts += np.array([np.count_nonzero(np.isnan(row)) for row in rows], np.int64)
        search_count, item_count = search_count + len(chunk), item_count + len(chunk.positions)
        if len(chunk):
            yield chunk
    if not search_count:
        raise LogError(f"no search found in {classified.description}; {own_report.examples['rejected', 'search']}")
    for name, count in zip(fields, missing_counts.tolist(), strict=True):
        is_empty = count == (search_count if name in definition.context else item_count)
        own_report.add("empty" if is_empty else "missing", name, count - own_report.counts["unreadable", name])
    if report is None:
        warn_of_repairs(own_report)


def _collect_sources(builder: LogBuilder, sources: LogSources, progress: ProgressCallback, *, users: bool) -> None:
    definition = builder.definition
    readers = [collect_item_table(builder, *arguments, users=users) for arguments in sources.item_tables]
    readers += [collect_outcome_table(builder, *arguments) for arguments in sources.outcome_tables]
    collector = MessageCollector(builder) if sources.record_sources or sources.messages else None
    if collector:
        readers += [collector.collect_file(*arguments) for arguments in sources.record_sources]
        collector.collect_messages(sources.messages)
    for index, reader in enumerate(readers):
        for fraction in reader:
            progress("Reading the log", (index + fraction) / len(readers))
    pa.default_memory_pool().release_unused()
    kinds = {"timestamp": "date", "position": "position", "arrival": "position", EVENT_VALUE: "number"}
    kinds |= definition.context | dict.fromkeys(definition.outcomes, "outcome")
    kinds |= {name: kind for name, kind in definition.items.items() if name not in definition.catalog.fields}
    builder.report.require_readable(kinds, sources.description)


def _fill_catalog_fields(
    definition: Definition, chunk: SearchLog, catalog: Catalog | None, report: RepairReport, *, is_required: bool
) -> None:
    if catalog is not None:
        report.add("not in catalog", "item_id", catalog.fill_batch(chunk.batch))
    elif definition.catalog.fields and len(chunk.positions):
        rows = [list(definition.items).index(name) for name in definition.catalog.fields]
        if all(np.isnan(chunk.batch.items[row]).all() for row in rows):
            if is_required:
                raise LogError(f"the log has no value of {', '.join(definition.catalog.fields)}; add --catalog FILE")
            report.add("not in catalog", "item_id", len(chunk.positions), "no --catalog was given")
