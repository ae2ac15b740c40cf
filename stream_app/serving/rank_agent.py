"""The rank agent: each record of the searches topic becomes rankings or a dead letter."""

import logging
import time
from contextlib import aclosing

import numpy as np
from aiokafka import ConsumerRecord

from stream_app.batch import Floats
from stream_app.config.settings import Settings
from stream_app.kafka.aiokafka_compat import UnreadableRecord
from stream_app.kafka.clients import KafkaError
from stream_app.kafka.consumer import Fetch
from stream_app.kafka.faust_app import BatchApp, Delivery
from stream_app.kafka.producer import BatchProducer, ProducerRecord, RecordsByPartition, hash_key
from stream_app.kafka.record_headers import SYNCHRONIZE_HEADER, remove_payload_headers
from stream_app.messages.codecs import SchemaUnavailableError, get_codec
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.serving.ranking_pipeline import RankingPipeline
from stream_app.serving.served_record_buffer import add_served_records
from stream_app.serving.stats import WorkerStats

logger = logging.getLogger(__name__)

_DEAD_LETTER_HEADERS = ("reason", "topic", "partition", "offset", "truncated")
_TRUNCATED_BYTES = 1024  # what a dead letter keeps of a value that is too large for its topic
_CHUNK_BYTES = 2**21  # of records that are ranked at once, so that their columns stay in the CPU cache


class RankAgent:
    """The ranking of a search with a key goes to the search's partition number, which keeps the partition's order.

    A search without a key gets its id as the key, and that key decides the partition.
    """

    def __init__(self, settings: Settings, pipeline: RankingPipeline, stats: WorkerStats) -> None:
        self._topics, self._pipeline, self._stats = settings.topics, pipeline, stats
        codec = get_codec(settings)
        self._decoder = pipeline.get_decoder(codec)
        self._encode = codec.create_encoder(pipeline.definition, "ranking", self._topics.ranked)
        self.producer = BatchProducer(settings, self._replace_rejected_record)
        self.app = BatchApp(settings, "rank", [self._topics.searches], self._handle, count_ready=codec.count_ready)

    async def run(self) -> None:
        """Join the consumer group once the catalog and the user history are loaded, and rank until cancelled."""
        for follower in self._pipeline.followers:
            await follower.caught_up.wait()
        async with aclosing(self.producer):
            await self.producer.open([self._topics.ranked, self._topics.served, self._topics.dead_letters])
            await self.app.run()

    async def _handle(self, fetch: Fetch) -> Delivery | None:
        records = [record for partition_records in fetch.records.values() for record in partition_records]
        if not records:
            return None
        if self._pipeline.followers and any(name == SYNCHRONIZE_HEADER for r in records for name, _ in r.headers):
            await self._pipeline.synchronize()
        received = np.array([record.timestamp for record in records]) / 1000
        received[received <= 0] = time.time()  # from a producer that sets no timestamp
        output: RecordsByPartition = {}
        byte_count = sum([record.serialized_value_size for record in records])
        chunk_size = -(-len(records) // (1 + max(byte_count, 0) // _CHUNK_BYTES))
        chunks = (slice(start, start + chunk_size) for start in range(0, len(records), chunk_size))
        dead_letter_count = sum(self._rank_records(records[chunk], received[chunk], output) for chunk in chunks)
        self._stats.update_input_alarm(len(records) - dead_letter_count, dead_letter_count)

        async def deliver_output() -> None:
            await self.producer.deliver(output)
            self._stats.latency["stream"].add_latencies(time.time() - received)

        return deliver_output

    def _rank_records(self, records: list[ConsumerRecord], received: Floats, output: RecordsByPartition) -> int:
        """Add the rankings, served records and dead letters of `records` to `output`. Return the dead letter count."""
        try:
            decoded = self._decoder.decode([record.value for record in records])
            rankings, served_records = self._pipeline.rank_searches(decoded, received[decoded.accepted_indices])
            values = list(map(self._encode, rankings))
        except SchemaUnavailableError:
            raise  # the fetch is retried
        except Exception as error:  # a bug: bisect the batch, so that it costs one search
            if half := len(records) // 2:
                first_count = self._rank_records(records[:half], received[:half], output)
                return first_count + self._rank_records(records[half:], received[half:], output)
            logger.error("Ranking failed at %s: %s", _format_location(records[0]), format_redacted_error(error))
            self._add_dead_letter(records[0], f"Ranking failed with {type(error).__name__}", output)
            return 1

        topic = self._topics.ranked
        for index, search_id, value in zip(decoded.accepted_indices, decoded.batch.search_ids, values, strict=True):
            record = records[index]
            key, partition, headers = record.key, record.partition, record.headers
            if key is None:
                key = search_id.encode()
                partition = hash_key(key)
            ranking = key, value, remove_payload_headers(headers) if headers else headers, record
            output.setdefault((topic, partition), []).append(ranking)
        for index, reason in decoded.rejected:
            record = records[index]
            self._add_dead_letter(record, record.reason if isinstance(record, UnreadableRecord) else reason, output)
        add_served_records(output, self._topics.served, served_records)
        return len(decoded.rejected)

    def _add_dead_letter(self, record: ConsumerRecord, reason: str, output: RecordsByPartition) -> None:
        self._stats.count_dead_letter(reason, _format_location(record))
        header_values = reason, record.topic, record.partition, record.offset
        headers = [
            (name, str(value).encode()) for name, value in zip(_DEAD_LETTER_HEADERS, header_values, strict=False)
        ]
        headers += [header for header in record.headers if header[0] not in _DEAD_LETTER_HEADERS]
        dead_letter = record.key, record.value, headers, record
        output.setdefault((self._topics.dead_letters, record.partition), []).append(dead_letter)

    def _replace_rejected_record(self, topic: str, rejected: ProducerRecord, cause: str) -> RecordsByPartition:
        """Return what to send in place of the record `rejected`, which `topic` will never accept because of `cause`."""
        key, value, headers, search = rejected
        output: RecordsByPartition = {}
        if topic == self._topics.served:
            self._stats.counters["feed_dropped"] += 1
        elif topic == self._topics.ranked:
            self._add_dead_letter(search, f"{topic} refused the ranking ({cause})", output)
        elif key is None and cause == "INVALID_RECORD":  # a compacted topic requires a key
            output[topic, search.partition] = [(_format_location(search).encode(), value, headers, search)]
        elif value or dict(headers).get("truncated") is None:
            kept_bytes = min(_TRUNCATED_BYTES, len(value or b"") // 4)
            headers = [*headers[:4], ("truncated", str(len(search.value or b"")).encode())]
            output[topic, search.partition] = [(key and key[:256], value and value[:kept_bytes], headers, search)]
        else:
            raise KafkaError(f"{topic} refuses even an empty dead letter ({cause})")
        return output


def _format_location(record: ConsumerRecord) -> str:
    return f"{record.topic}[{record.partition}]@{record.offset}"
