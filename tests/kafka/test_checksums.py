import pytest
from aiokafka import TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.producer.message_accumulator import BatchBuilder

from stream_app.kafka import aiokafka_compat
from stream_app.kafka.record_batches import has_valid_checksum, split_batches


def encode_batch(offset, value):
    builder = BatchBuilder(2**20, 0)
    builder.append(timestamp=1, key=None, value=value)
    return offset.to_bytes(8) + bytes(builder._build())[8:]


def test_corrupt_batch_is_refused_after_the_valid_one_before_it():
    aiokafka_compat.apply_patches()
    data = encode_batch(0, b"first") + encode_batch(1, b"second").replace(b"second", b"sekond")
    assert list(map(has_valid_checksum, split_batches(data))) == [True, False]
    records = fetcher.PartitionRecords(TopicPartition("t", 0), fetcher.MemoryRecords(data), [], 0, None, None, True, 0)
    assert next(records).value == b"first"
    with pytest.raises(CorruptRecordException):
        next(records)
