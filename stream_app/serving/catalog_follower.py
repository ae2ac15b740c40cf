"""A rank worker's copy of the catalog topic."""

import logging
import time

from aiokafka import ConsumerRecord

from stream_app.batch import Batch
from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.enrichment.catalog import Catalog
from stream_app.kafka.aiokafka_compat import UnreadableRecord
from stream_app.messages.catalog_decoder import CatalogDecoder
from stream_app.messages.codecs import get_codec
from stream_app.reporting.worker_status import CatalogStatus
from stream_app.runtime.problem import Problem
from stream_app.serving.stats import RecentFraction, WorkerStats
from stream_app.serving.topic_follower import TopicFollower

logger = logging.getLogger(__name__)

PROBLEM_FRACTION = 0.05  # of recent lookups that miss, or of recent records that are invalid


class CatalogFollower(TopicFollower):
    """Keeps `catalog` current while `run` runs. An invalid record is counted, and leaves its item unchanged."""

    def __init__(self, settings: Settings, definition: Definition, stats: WorkerStats) -> None:
        codec = get_codec(settings)
        super().__init__(settings, [settings.topics.catalog], self._update_catalog, codec=codec)
        self.catalog = Catalog(definition)
        self._decoder = CatalogDecoder(definition, codec)
        self._stats = stats
        self._updated_at: float | None = None
        self._lookup_count = self._miss_count = 0
        self._misses, self._invalid_records = RecentFraction(window_count=20_000), RecentFraction(window_count=1000)
        self._last_error = ""
        stats.counters["invalid_catalog_records"] = 0

    @property
    def status(self) -> CatalogStatus:
        return CatalogStatus(
            item_count=len(self.catalog),
            caught_up=self.caught_up.is_set(),
            byte_count=self.catalog.byte_count,
            updated_at=self._updated_at,
            lookup_count=self._lookup_count,
            miss_count=self._miss_count,
        )

    @property
    def problems(self) -> list[Problem]:
        topic, problems = self._settings.topics.catalog, []
        if self._misses.exceeds(PROBLEM_FRACTION):
            message = f"{self._misses.fraction:.0%} of recently ranked items are not in the catalog."
            action = f"Publish them to {topic} with the ids that searches use; `juggler replay --catalog` does so."
            problems.append(Problem("catalog_misses", message, action))
        if self._invalid_records.exceeds(PROBLEM_FRACTION):
            message = f"{self._invalid_records.fraction:.0%} of recent catalog records are invalid: {self._last_error}"
            problems.append(Problem("catalog_invalid", message, f"Check the producer of {topic}."))
        return problems

    def fill_batch(self, batch: Batch) -> None:
        """Fill the missing catalog fields of `batch` in place, and count its unknown items."""
        miss_count = self.catalog.fill_batch(batch)
        self._lookup_count += len(batch.item_ids)
        self._miss_count += miss_count
        self._misses.add_observations(len(batch.item_ids), miss_count)

    def _update_catalog(self, records: list[ConsumerRecord]) -> None:
        update, rejected, repairs = self._decoder.decode(
            [record.value for record in records], [record.key for record in records]
        )
        self.catalog.apply_update(update)
        self._updated_at = time.time()
        self._stats.repairs.update(repairs)
        self._invalid_records.add_observations(len(records), len(rejected))
        if rejected:
            index, reason = rejected[0]
            record = records[index]
            self._last_error = record.reason if isinstance(record, UnreadableRecord) else reason
            self._stats.counters["invalid_catalog_records"] += len(rejected)
            logger.error("Skipped %s[%d]@%d: %s", record.topic, record.partition, record.offset, self._last_error)
