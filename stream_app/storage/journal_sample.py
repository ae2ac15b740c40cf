"""Reading the journal as a search log, in the order of time."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.errors import InsufficientDataError
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.storage.journal import READ_BATCH_SIZE, Journal
from stream_app.storage.journal_entries import decode_record
from stream_app.storage.journal_log import build_search_log

_MAX_CLOCK_LEAD_SECONDS = 60  # a search stamped further ahead of its receipt is ordered by its receipt
_MAX_TIMESTAMP_LEAD_SECONDS = 365 * 86400  # and this far ahead, its timestamp counts as missing


class EmptyJournalError(InsufficientDataError):
    """The journal has no usable finalized search."""


class JournalSample(NamedTuple):
    """A log from the journal, with how each of its searches was served."""

    log: SearchLog
    received_at: Floats
    models: list[str | None]
    policies: list[str | None]

    @staticmethod
    def concat(samples: Sequence[JournalSample]) -> JournalSample:
        return JournalSample(
            SearchLog.concat([sample.log for sample in samples]),
            np.concatenate([sample.received_at for sample in samples]),
            list(chain.from_iterable(sample.models for sample in samples)),
            list(chain.from_iterable(sample.policies for sample in samples)),
        )


def read_sample(
    journal: Journal, definition: Definition, progress: ProgressCallback = ignore_progress
) -> JournalSample:
    """Return all usable finalized searches of `journal`, oldest first. Raises EmptyJournalError if there is none."""
    chunks = []
    for chunk in iter_sample_chunks(journal, definition, progress):
        if chunk.log.outcome_values is not None and np.isnan(chunk.log.outcome_values).all():
            chunk.log.outcome_values = None
        chunks.append(chunk)
    return JournalSample.concat(chunks)


def iter_sample_chunks(
    journal: Journal, definition: Definition, progress: ProgressCallback = ignore_progress
) -> Iterator[JournalSample]:
    """Yield what `read_sample` returns in chunks, holding only the ids of the other searches in memory."""
    state, is_empty = journal.get_state(), True
    entry_ids = _list_entry_ids_by_time(journal)
    for start in range(0, len(entry_ids), READ_BATCH_SIZE):
        searches = journal.fetch_searches(entry_ids[start : start + READ_BATCH_SIZE]).values()
        if usable_searches := [search for search in searches if search.is_usable]:
            log, records = (
                build_search_log(definition, usable_searches),
                [search.first_record for search in usable_searches],
            )
            received_at, is_empty = np.array([record.received_at for record in records]), False
            log.batch.timestamps[log.batch.timestamps > received_at + _MAX_TIMESTAMP_LEAD_SECONDS] = np.nan
            yield JournalSample(
                log, received_at, [record.model for record in records], [record.policy for record in records]
            )
        progress("Reading the journal", min(1, (start + READ_BATCH_SIZE) / len(entry_ids)))
    if is_empty:
        raise EmptyJournalError(
            f"The journal has 0 searches ready: {state.waiting:,} wait for their outcomes (JUGGLER_OUTCOME_WAIT), "
            f"and {state.searches:,} were skipped or ranked too late (JUGGLER_MAX_AGE)."
        )


def _list_entry_ids_by_time(journal: Journal) -> list[str]:
    """Return the finalized entries, oldest first.

    Searches are ordered by their own timestamps, so that a replayed log keeps its order across partitions. One whose
    timestamp is missing, or later than its receipt, follows the searches that were received before it.
    """
    rows = []
    for chunk in batched(journal.list_entry_ids("mature"), READ_BATCH_SIZE, strict=False):
        for entry_id, data in zip(chunk, journal.run_on_entries(chunk, "hget", "r"), strict=True):
            if data:
                record = decode_record(data)
                is_plausible = record.timestamp <= record.received_at + _MAX_CLOCK_LEAD_SECONDS
                timestamp = float("inf") if np.isnan(record.timestamp) else record.timestamp
                rows.append((record.received_at, timestamp, record.search_id, is_plausible, entry_id))
    rows.sort()
    sort_keys, latest_timestamp = [], -float("inf")
    for received_at, timestamp, search_id, is_plausible, entry_id in rows:
        if is_plausible:
            latest_timestamp = max(latest_timestamp, timestamp)
            sort_keys.append((timestamp, 0.0, 0.0, search_id, entry_id))
        else:
            sort_keys.append((latest_timestamp, received_at, timestamp, search_id, entry_id))
    return [sort_key[-1] for sort_key in sorted(sort_keys)]
