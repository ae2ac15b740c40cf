"""Publishing a log and a catalog as the messages that they stand for."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from stream_app.batch import Batch, SearchLog
from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history import UserHistory
from stream_app.errors import JugglerError
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.producer import BatchProducer, ProducerRecord, RecordsByPartition, add_keyed_records, hash_key
from stream_app.kafka.record_headers import SYNCHRONIZE_HEADER
from stream_app.messages.catalog_decoder import CatalogUpdate
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_catalog_messages, build_outcome_messages, build_search_messages
from stream_app.messages.outcome_decoder import get_outcome_paths

_MAX_DELIVERY_SEARCHES = 500
_TIMESTAMP_RESOLUTION_SECONDS = 0.002  # separates the Kafka timestamps of two deliveries


class ReplayCounts(NamedTuple):
    search_count: int
    outcome_count: int


async def replay_catalog(settings: Settings, definition: Definition, updates: Iterable[CatalogUpdate]) -> int:
    """Publish the items of `updates`, each keyed by its id, and return their number."""
    topic, item_count = settings.topics.catalog, 0
    await ensure_topics(settings, [topic])
    encode = get_codec(settings).create_encoder(definition, "catalog", topic)
    async with aclosing(BatchProducer(settings, raise_rejected_record)) as producer:
        for update in updates:
            records: RecordsByPartition = {}
            values = map(encode, build_catalog_messages(definition, update))
            add_keyed_records(records, topic, zip(map(str.encode, update.item_ids), values, strict=True))
            for key in map(str.encode, update.deleted_ids):
                records.setdefault((topic, hash_key(key)), []).append((key, None, (), None))
            await producer.deliver(records)
            item_count += len(update.item_ids)
    return item_count


async def replay_log(
    settings: Settings,
    definition: Definition,
    log: SearchLog | Iterable[SearchLog],
    *,
    shown: bool = True,
    rate: float | None = None,
) -> ReplayCounts:
    """Publish `log`, or its chunks oldest first, at `rate` searches a second. `shown` adds each search's impressions.

    With `[history]`, each search gets the history that it has in the log: see `_deliver_with_history`.
    """
    delivery_size = min(_MAX_DELIVERY_SEARCHES, int(rate / 100) + 1) if rate else _MAX_DELIVERY_SEARCHES
    history = UserHistory(definition, Catalog(definition)) if definition.history.fields else None
    await ensure_topics(settings)
    if history is not None:
        await ensure_topics(settings, [settings.topics.history_items])
    search_count = outcome_count = 0
    async with aclosing(BatchProducer(settings, raise_rejected_record)) as producer:
        started = time.monotonic()
        for chunk in [log] if isinstance(log, SearchLog) else log:
            for delivery in _split_into_deliveries(chunk, delivery_size, history is not None):
                searches = build_search_records(settings, definition, delivery.batch, synchronize=True)
                outcomes = build_outcome_records(settings, definition, delivery, shown=shown)
                if rate:
                    await asyncio.sleep(started + search_count / rate - time.monotonic())
                if history is None:
                    await producer.deliver(searches | outcomes)
                else:
                    history.fill_batch(delivery.batch)  # collects the items whose fields workers cannot look up
                    while items := history.take_new_items():
                        await producer.deliver({(settings.topics.history_items, 0): [(None, items, (), None)]})
                    await _deliver_with_history(producer, delivery.batch, searches, outcomes)
                search_count, outcome_count = search_count + len(delivery), outcome_count + int(delivery.outcomes.sum())
    return ReplayCounts(search_count, outcome_count)


async def _deliver_with_history(
    producer: BatchProducer, batch: Batch, searches: RecordsByPartition, outcomes: RecordsByPartition
) -> None:
    """Deliver so that the outcomes of a search count for its user's later searches, and not for itself.

    Outcomes carry their search's timestamp, so they go first. Without timestamps, the order of arrival decides.
    """
    has_timestamps = not np.isnan(batch.timestamps).any()
    for records in (outcomes, searches) if has_timestamps else (searches, outcomes):
        await producer.deliver(records)
        await asyncio.sleep(0 if has_timestamps else _TIMESTAMP_RESOLUTION_SECONDS)


def _split_into_deliveries(log: SearchLog, max_size: int, has_history: bool) -> Iterator[SearchLog]:
    """Yield consecutive parts of `log`. Where arrival decides the history, a part has no user twice."""
    needs_distinct_users = has_history and np.isnan(log.batch.timestamps).any()
    start, user_ids = 0, set[str | None]()
    for index, user_id in enumerate(log.batch.user_ids):
        if index - start == max_size or (needs_distinct_users and user_id and user_id in user_ids):
            yield log.slice(start, index)
            start, user_ids = index, set()
        user_ids.add(user_id)
    if start < len(log):
        yield log.slice(start, len(log))


def build_search_records(
    settings: Settings, definition: Definition, batch: Batch, *, synchronize: bool = False
) -> RecordsByPartition:
    """Return the searches of `batch`, each keyed by its id. Catalog fields are left out if no item has a value.

    With `synchronize`, a worker ranks them only after it has read the catalog and the outcomes that precede them.
    """
    topic, catalog_rows = settings.topics.searches, [name in definition.catalog.fields for name in definition.items]
    omit_catalog_fields = bool(np.isnan(batch.items[np.array(catalog_rows, bool)]).all())
    messages = build_search_messages(definition, batch, to_encode=True, omit_catalog_fields=omit_catalog_fields)
    values = map(get_codec(settings).create_encoder(definition, "search", topic), messages)
    is_enriched = definition.catalog.fields or definition.history.fields
    headers = [(SYNCHRONIZE_HEADER, b"")] if synchronize and is_enriched else []
    records: RecordsByPartition = {}
    for key, value in zip(map(str.encode, batch.search_ids), values, strict=True):
        records.setdefault((topic, hash_key(key)), []).append((key, value, headers, None))
    return records


def build_outcome_records(
    settings: Settings, definition: Definition, log: SearchLog, *, shown: bool
) -> RecordsByPartition:
    """Return the outcomes of `log` and, if `shown`, its impressions, each keyed by its search's id."""
    topic, id_path = settings.topics.outcomes, get_outcome_paths(definition)["search_id"]
    encode = get_codec(settings).create_encoder(definition, "outcome", topic)
    messages: Iterable[Any] = build_outcome_messages(definition, log, shown=shown)
    records: RecordsByPartition = {}
    add_keyed_records(records, topic, ((reduce(getitem, id_path, item).encode(), encode(item)) for item in messages))
    return records


def raise_rejected_record(topic: str, record: ProducerRecord, cause: str) -> RecordsByPartition:
    """The rejection handler of a `BatchProducer` that must stop at a record which its topic will never accept."""
    key, value, *_ = record
    raise JugglerError(
        f"{topic} refused {len(value or b''):,} bytes with the key {(key or b'').decode()!r} ({cause}). "
        "Raise the topic's max.message.bytes."
    )
