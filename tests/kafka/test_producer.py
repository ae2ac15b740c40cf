"""BatchProducer and topic creation, on a real broker."""

import dataclasses
from contextlib import aclosing

import pytest

from stream_app.kafka import admin, clients
from stream_app.kafka.control_messages import ControlMessage, decode_control_message, send_control_message
from stream_app.kafka.producer import BatchProducer, add_keyed_records
from tests.support.consumers import create_collector, run_app
from tests.support.services import produce_messages, read_topic
from tests.support.topics import create_topic


def deliver_records(settings, pending, on_rejected=None):
    async def deliver():
        async with aclosing(BatchProducer(settings, on_rejected)) as producer:
            await producer.deliver(pending)

    clients.run_coroutine(deliver())


def test_only_records_that_topic_can_never_accept_are_dropped(settings):
    topic, sizes = settings.topics.ranked, [300, 300, 5000, 300, 300, 300, 300, 2_000_000, 300]
    records = [(b"%d" % index, b"x" * size, (), index) for index, size in enumerate(sizes)]
    rejections = []

    def on_rejected(topic, record, cause):
        rejections.append((record[3], cause))
        return {}

    clients.run_coroutine(create_topic(settings, topic, max_message_bytes=1000))
    deliver_records(settings, {(topic, 5): records}, on_rejected)
    assert rejections == [(2, "MESSAGE_SIZE_TOO_LARGE"), (7, "MESSAGE_SIZE_TOO_LARGE")]
    assert [int(message.key()) for message in read_topic(settings, topic)] == [0, 1, 3, 4, 5, 6, 8]


@pytest.mark.parametrize("compression", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_batch_fits_topic_that_its_records_would_not(settings, compression):
    settings, topic = dataclasses.replace(settings, kafka_compression=compression), settings.topics.ranked
    clients.run_coroutine(create_topic(settings, topic, max_message_bytes=2000))
    deliver_records(settings, {(topic, 0): [(b"key", b"x" * 10_000, (), None)]})
    assert [message.value() for message in read_topic(settings, topic)] == [b"x" * 10_000]


def test_keyed_records_go_to_partition_of_java_partitioner(settings):
    topic, pending, keys = settings.topics.searches, {}, [b"search-%d" % number for number in range(12)]
    clients.run_coroutine(create_topic(settings, topic, 6))
    add_keyed_records(pending, topic, [(key, b"juggler") for key in keys])
    deliver_records(settings, pending)
    for key in keys:
        produce_messages(settings, topic, [b"librdkafka"], key=key, partitioner="murmur2")
    assert len({(message.key(), message.partition()) for message in read_topic(settings, topic)}) == len(keys)


@pytest.mark.parametrize(("ranked_count", "expected_codes"), [(None, []), (4, ["partition_mismatch"])])
def test_ranked_topic_gets_partition_count_of_searches_or_mismatch_is_reported(settings, ranked_count, expected_codes):
    topics = settings.topics

    async def run_scenario():
        await create_topic(settings, topics.searches, 6)
        if ranked_count:
            await create_topic(settings, topics.ranked, ranked_count)
        await admin.ensure_topics(settings)
        async with aclosing(BatchProducer(settings, None)) as producer:
            assert len(await (await producer.open([topics.ranked])).partitions_for(topics.ranked)) == (
                ranked_count or 6
            )
            assert [problem.code for problem in producer.problems] == expected_codes
        assert not await admin.topic_exists(settings, topics.catalog)

    clients.run_coroutine(run_scenario())


def test_refused_topic_creation_gives_broker_reason_and_needed_configs(settings):
    settings = dataclasses.replace(settings, replication_factor=3)
    with pytest.raises(clients.KafkaError) as raised:
        clients.run_coroutine(admin.ensure_topics(settings, [settings.topics.control, settings.topics.catalog]))
    for expected in ("replication factor of 3", "retention.ms=-1", "cleanup.policy=compact", "partitions=1"):
        assert expected in str(raised.value)


def test_control_message_needs_existing_topic_and_survives_round_trip(settings):
    message = ControlMessage("forget", user_hash="abc", timestamp=1.5)
    with pytest.raises(clients.KafkaError, match="JUGGLER_PREFIX"):
        clients.run_coroutine(send_control_message(settings, message))
    assert clients.run_coroutine(send_control_message(settings, message, create_topic=True)) == 0
    [record] = read_topic(settings, settings.topics.control)
    assert (record.key(), decode_control_message(record.value())) == (b"forget:abc", message)


def test_retrain_message_may_have_other_keys():
    assert decode_control_message(b'{"action": "retrain", "timestamp": "2027-01-02"}') == ControlMessage("retrain")


def test_group_members_are_counted(settings, topic):
    async def run_scenario():
        assert await admin.count_group_members(settings, "rank") == 0
        async with run_app(settings, create_collector([])):
            assert await admin.count_group_members(settings, "rank") == 1

    clients.run_coroutine(run_scenario())
