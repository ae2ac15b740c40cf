"""The demo's traffic: it sends searches, waits for their rankings, and sends the outcomes on the order served."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import msgspec
import numpy as np
import tomlkit
from aiokafka import AIOKafkaConsumer

from stream_app.batch import Batch, Ints, SearchLog
from stream_app.client.replay import build_outcome_records, build_search_records, raise_rejected_record
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import load_definition, read_presets
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.admin import list_partitions
from stream_app.kafka.clients import open_consumer
from stream_app.kafka.producer import BatchProducer, RecordsByPartition, add_keyed_records
from stream_app.local.marketplace_simulator import CATALOG_FIELDS, HISTORY_FIELDS, Marketplace

type OutcomeFunction = Callable[[Ints], SearchLog]
"""Maps the order in which a batch's items were served to the batch's log."""

_RANKING_TIMEOUT_SECONDS = 60
_MIN_BATCH_SECONDS, _MAX_BATCH_SECONDS = 0.04, 0.2
_USER_COUNT = 2000


class TrafficSource(Protocol):
    definition: Definition
    responds_to_order: bool  # False for a log, whose users saw the order that it records
    has_impressions: bool  # whether to send `shown` messages

    def get_catalog(self) -> list[dict[str, Any]]:
        """Return the catalog messages. If there are any, searches are sent without the catalog's fields."""

    def take_searches(self, count: int) -> tuple[Batch, OutcomeFunction]: ...


def build_demo_definition_text() -> str:
    """Return the `hotels` preset, with a catalog and user history."""
    sections = {"catalog": {"fields": list(CATALOG_FIELDS)}, "history": {"fields": list(HISTORY_FIELDS)}}
    return f"{read_presets()['hotels']}\n{tomlkit.dumps(sections)}"


class SimulatedSource:
    """The simulated marketplace, with item quality that no field shows, and returning users who prefer a type."""

    responds_to_order, has_impressions = True, False

    def __init__(self, definition: Definition) -> None:
        preset = load_definition("hotels")
        fields, preset_fields = definition.context | definition.items, preset.context | preset.items
        if not fields.items() <= preset_fields.items() or definition.outcomes != preset.outcomes:
            raise JugglerError(
                "The simulated marketplace has only the fields and outcomes of the hotels preset. "
                f"Give a log of {definition.name} with --log."
            )
        self.definition = definition
        self._marketplace = Marketplace(
            hidden_quality_std=0.5, user_count=_USER_COUNT, user_preference=1.0, definition=definition
        )

    def get_catalog(self) -> list[dict[str, Any]]:
        fields = set(self.definition.catalog.fields)
        return self._marketplace.get_catalog() if fields and fields <= set(CATALOG_FIELDS) else []

    def take_searches(self, count: int) -> tuple[Batch, OutcomeFunction]:
        searches = self._marketplace.generate_searches(count)
        return searches.batch, partial(self._marketplace.simulate_outcomes, searches)


class LogSource:
    responds_to_order = False

    def __init__(self, definition: Definition, log: SearchLog, *, has_impressions: bool) -> None:
        self.definition, self.has_impressions = definition, has_impressions
        self._log, self._next_index = log, 0

    def get_catalog(self) -> list[dict[str, Any]]:
        return []

    def take_searches(self, count: int) -> tuple[Batch, OutcomeFunction]:
        chunk = self._log.slice(self._next_index, self._next_index + count)
        self._next_index += count
        return chunk.batch, lambda _: chunk


class _Ranking(msgspec.Struct):
    search_id: str
    items: list[str]


class TrafficGenerator:
    """Created by `open_traffic_generator`. It talks to the worker only through Kafka."""

    def __init__(
        self, settings: Settings, source: TrafficSource, producer: BatchProducer, consumer: AIOKafkaConsumer
    ) -> None:
        self.search_count = self.outcome_count = self._target_count = 0
        self._settings, self._source, self._producer, self._consumer = settings, source, producer, consumer
        self._has_catalog = False

    async def publish_catalog(self) -> int:
        """Publish the source's catalog, and return its item count."""
        if messages := self._source.get_catalog():
            records: RecordsByPartition = {}
            pairs = ((message["id"].encode(), msgspec.json.encode(message)) for message in messages)
            add_keyed_records(records, self._settings.topics.catalog, pairs)
            await self._producer.deliver(records)
            self._has_catalog = True
        return len(messages)

    async def send_searches(self, target_count: int, rate: float) -> None:
        """Send `rate` searches per second, and their outcomes, until `search_count` is `target_count`."""
        settings, source, definition = self._settings, self._source, self._source.definition
        self._target_count = target_count
        batch_seconds = _MIN_BATCH_SECONDS
        while self.search_count < self._target_count:
            start_time = time.monotonic()
            count = min(target_count - self.search_count, int(rate * batch_seconds) + 1)
            batch, simulate_outcomes = source.take_searches(count)
            if self._has_catalog:  # the worker looks these fields up
                is_catalog_field = np.array([name in definition.catalog.fields for name in definition.items])
                batch = replace(batch, items=np.where(is_catalog_field[:, None], np.nan, batch.items))
            await self._producer.deliver(build_search_records(settings, definition, batch))
            log = simulate_outcomes(await self._receive_order(batch))
            await self._producer.deliver(build_outcome_records(settings, definition, log, shown=source.has_impressions))
            self.search_count += count
            self.outcome_count += int(log.outcomes.sum())
            elapsed = time.monotonic() - start_time  # a slow round trip makes larger batches, not a lower rate
            batch_seconds = min(max(elapsed, _MIN_BATCH_SECONDS), _MAX_BATCH_SECONDS)
            await asyncio.sleep(count / rate - elapsed)

    def stop_sending(self) -> None:
        """Make `send_searches` return after its current batch."""
        self._target_count = 0

    async def _receive_order(self, batch: Batch) -> Ints:
        """Wait for the rankings of `batch`, and return them as item indices."""
        rankings: dict[str, list[str]] = {}
        deadline = time.monotonic() + _RANKING_TIMEOUT_SECONDS
        while not rankings.keys() >= set(batch.search_ids):
            if time.monotonic() > deadline:
                raise JugglerError(
                    f"A search got no ranking in {_RANKING_TIMEOUT_SECONDS} s. `juggler validate` checks a log."
                )
            for records in (await self._consumer.getmany(timeout_ms=1000)).values():
                decoded = (msgspec.json.decode(record.value, type=_Ranking) for record in records)
                rankings |= {ranking.search_id: ranking.items for ranking in decoded}
        order: list[int] = []
        for search_id, (start, stop) in zip(batch.search_ids, pairwise(batch.offsets.tolist()), strict=True):
            item_indices = dict(zip(batch.item_ids[start:stop], range(start, stop), strict=True))
            order += map(item_indices.__getitem__, rankings[search_id])
        return np.array(order, np.int64)


@asynccontextmanager
async def open_traffic_generator(settings: Settings, source: TrafficSource) -> AsyncIterator[TrafficGenerator]:
    async with (
        aclosing(BatchProducer(settings, raise_rejected_record)) as producer,
        open_consumer(settings) as consumer,
    ):
        consumer.assign(await list_partitions(consumer, [settings.topics.ranked]))
        yield TrafficGenerator(settings, source, producer, consumer)
