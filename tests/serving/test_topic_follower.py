import asyncio

from confluent_kafka.admin import AdminClient, NewPartitions

from stream_app.kafka.clients import run_coroutine
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving import topic_follower
from stream_app.serving.topic_follower import TopicFollower
from tests.support.services import produce_messages, wait_until
from tests.support.topics import create_topic


def test_follower_skips_only_the_failing_record_and_reads_added_partitions(settings, monkeypatch):
    monkeypatch.setitem(topic_follower._CONSUMER_OPTIONS, "metadata_max_age_ms", 200)
    topic, values = f"{settings.prefix}.followed", set()
    run_coroutine(create_topic(settings, topic))
    produce_messages(settings, topic, [b"1", b"2", b"not a number", b"3"])
    follower = TopicFollower(settings, [topic], lambda records: values.update([int(r.value) for r in records]))

    def add_partition():
        admin = AdminClient({"bootstrap.servers": settings.kafka})
        admin.create_partitions([NewPartitions(topic, 2)])[topic].result(30)
        wait_until(lambda: len(admin.list_topics(topic).topics[topic].partitions) == 2)
        produce_messages(settings, topic, [b"5"], partition=1)
        wait_until(lambda: 5 in values)

    async def check_values():
        await follower.caught_up.wait()
        assert values == {1, 2, 3}
        produce_messages(settings, topic, [b"4"])
        await follower.synchronize(30)
        assert values == {1, 2, 3, 4}
        await asyncio.to_thread(add_partition)

    run_coroutine(run_until_first_completed(follower.run(), check_values()))
