"""Background delivery of served records for searches that came over HTTP, whose callers do not wait for Kafka."""

import asyncio
import zlib
from contextlib import aclosing, suppress

from stream_app.config.settings import Settings
from stream_app.kafka.producer import BatchProducer, RecordsByPartition
from stream_app.serving.stats import WorkerStats

MAX_BUFFER_BYTES = 32_000_000
_LINGER_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 2


def add_served_records(output: RecordsByPartition, topic: str, records: list[tuple[bytes, bytes]]) -> None:
    """Add `records` to `output`, partitioned by key. The topic is private, so a hash cheaper than murmur2 will do."""
    for key, value in records:
        output.setdefault((topic, zlib.crc32(key)), []).append((key, value, (), None))


class ServedRecordBuffer:
    """Holds records in memory while Kafka is unavailable. Past `MAX_BUFFER_BYTES` it drops and counts them."""

    def __init__(self, settings: Settings, stats: WorkerStats) -> None:
        self._topic = settings.topics.served
        self._stats = stats
        self._producer = BatchProducer(settings, self._drop_record)
        self._records: list[tuple[bytes, bytes]] = []
        self._byte_count = 0

    def add_records(self, records: list[tuple[bytes, bytes]]) -> None:
        """Queue `records`, each a key and a value. Never blocks."""
        if self._byte_count > MAX_BUFFER_BYTES:
            self._stats.counters["feed_dropped"] += len(records)
        else:
            self._records += records
            self._byte_count += sum(len(value) for _, value in records)

    async def run(self) -> None:
        """Deliver until cancelled, and then once more, within `_SHUTDOWN_TIMEOUT_SECONDS`."""
        undelivered: RecordsByPartition = {}
        async with aclosing(self._producer):
            try:
                while True:
                    await asyncio.sleep(_LINGER_SECONDS)
                    await self._flush(undelivered)
            finally:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._flush(undelivered), _SHUTDOWN_TIMEOUT_SECONDS)

    async def _flush(self, undelivered: RecordsByPartition) -> None:
        add_served_records(undelivered, self._topic, self._records)
        self._records, self._byte_count = [], 0
        await self._producer.deliver(undelivered)

    def _drop_record(self, *_: object) -> RecordsByPartition:
        self._stats.counters["feed_dropped"] += 1
        return {}
