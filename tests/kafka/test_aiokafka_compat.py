"""The defects of aiokafka that Juggler patches, each on a real broker."""

import asyncio
import os
import tracemalloc

import pytest
from aiokafka import codec, errors
from aiokafka.protocol.metadata import MetadataRequest

from stream_app.kafka import aiokafka_compat, clients, record_batches
from tests.support.consumers import is_all_committed, list_records, run_app, wait_until_async
from tests.support.services import produce_messages
from tests.support.topics import create_topic, produce_with_invalid_header_name

COMPRESSIONS = ["gzip", "snappy", "lz4", "zstd"]


def consume_fetches(settings):
    """Return the records of each fetch that has any, once all are committed."""
    fetches = []

    async def handle(fetch):
        fetches.append(list_records(fetch))

    async def run_scenario():
        async with run_app(settings, handle):
            await wait_until_async(lambda: is_all_committed(settings))

    clients.run_coroutine(run_scenario())
    return [records for records in fetches if records]


def test_request_on_just_closed_connection_raises_connection_error(settings):
    async def run_scenario():
        async with clients.open_consumer(settings) as client:
            connection = await client._client._get_conn(client._client.get_random_node())
            connection._writer.transport.abort()
            await asyncio.sleep(0)  # the loop has closed the socket, and the client's reader has not noticed
            with pytest.raises(errors.KafkaConnectionError):
                await connection.send(MetadataRequest([]))

    clients.run_coroutine(run_scenario())


def test_header_name_that_is_not_utf8_loses_no_record(settings, topic):
    produce_messages(settings, topic, [b"0"], partition=0)
    for start in (1, 4):
        records = [(b"key", b"%d" % number) for number in range(start, start + 3)]
        clients.run_coroutine(produce_with_invalid_header_name(settings, topic, records))
    produce_messages(settings, topic, [b"7"], partition=0)
    records = [record for records in consume_fetches(settings) for record in records]
    assert [(record.offset, record.value) for record in records] == [(n, b"%d" % n) for n in range(8)]
    assert records[2].headers == (("trace", b"t"), ("bad\ufffd\ufffdname", b"v"))
    assert (records[2].key, records[2].timestamp) == (b"key", records[1].timestamp)


def test_fetch_is_bounded_by_decompressed_bytes(settings, topic):
    config = {"compression.type": "zstd", "message.max.bytes": 10**7, "batch.num.messages": 1}
    for partition in range(4):
        produce_messages(settings, topic, [bytes(3_000_000)] * 5, partition=partition, **config)
    sizes = [sum(len(record.value) for record in records) for records in consume_fetches(settings)]
    assert sum(sizes) == 60_000_000
    assert max(sizes) < aiokafka_compat.MAX_FETCH_BYTES + 3_000_000


def test_batch_over_limit_becomes_one_unreadable_record_in_each_compression(settings):
    topic, large_value = settings.topics.searches, bytes(record_batches.MAX_BATCH_BYTES // 2)
    clients.run_coroutine(create_topic(settings, topic, max_message_bytes=2**23))
    for compression in COMPRESSIONS:
        config = {"compression.type": compression, "message.max.bytes": 10**8, "batch.size": 10**8, "linger.ms": 20_000}
        produce_messages(settings, topic, [large_value] * 2, partition=0, **config, **{"batch.num.messages": 2})
        produce_messages(settings, topic, [compression.encode() * 100], **{"compression.type": compression})
    records = [record for records in consume_fetches(settings) for record in records]
    assert [record.value for record in records[1::2]] == [name.encode() * 100 for name in COMPRESSIONS]
    for index, record in enumerate(records[::2]):
        assert isinstance(record, aiokafka_compat.UnreadableRecord)
        assert f"{3 * index} to {3 * index + 1}" in record.reason
        assert f"{record_batches.MAX_BATCH_BYTES:,}" in record.reason


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_decompression_accepts_limit_and_stops_there(compression, monkeypatch):
    limit = 2**20
    monkeypatch.setattr(record_batches, "MAX_BATCH_BYTES", limit)
    compress, decompress = getattr(codec, f"{compression}_encode"), getattr(record_batches, f"decompress_{compression}")
    for data in (b"short", os.urandom(limit // 2) + bytes(limit // 2)):
        assert bytes(decompress(memoryview(compress(data)))) == data
    for size in (limit + 1, 20 * limit):
        compressed = bytes(compress(bytes(size)))
        tracemalloc.start()
        try:
            with pytest.raises(record_batches.BatchTooLargeError):
                decompress(compressed)
            assert tracemalloc.get_traced_memory()[1] < 4 * limit
        finally:
            tracemalloc.stop()
