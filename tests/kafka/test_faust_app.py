"""The transport's contract, on a real broker."""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import confluent_kafka
import pytest

from stream_app.kafka import admin, clients
from stream_app.kafka import consumer as consumer_module
from stream_app.kafka.faust_app import BatchApp
from tests.support.consumers import (
    create_collector,
    fetch_lag,
    is_all_committed,
    list_records,
    run_app,
    wait_until_async,
)
from tests.support.services import produce_messages
from tests.support.topics import create_topic


def make_values(start, stop):
    return [b"%d" % number for number in range(start, stop)]


def test_offsets_are_committed_only_after_delivery_and_stall_is_reported(settings, topic, monkeypatch):
    monkeypatch.setattr(consumer_module, "STALL_SECONDS", 1.5)
    produce_messages(settings, topic, make_values(0, 100))

    async def run_scenario():
        delivered = asyncio.Event()

        async def handle(fetch):
            return delivered.wait

        async with run_app(settings, handle) as consumer:
            await wait_until_async(lambda: consumer.stalled and consumer.lag == 100)
            assert await fetch_lag(settings) == 100
            delivered.set()
            await wait_until_async(lambda: is_all_committed(settings))
            assert not consumer.stalled

    clients.run_coroutine(run_scenario())


def test_failed_handler_is_retried_with_same_fetch(settings, topic):
    produce_messages(settings, topic, make_values(0, 1500), partition=0)
    received, calls = [], []

    async def handle(fetch):
        calls.append(fetch)
        if len(calls) % 2:
            raise RuntimeError
        received.extend(record.value for record in list_records(fetch))

    async def run_scenario():
        async with run_app(settings, handle):
            await wait_until_async(lambda: len(received) >= 1500)

    clients.run_coroutine(run_scenario())
    assert received == make_values(0, 1500)


def test_failed_delivery_stops_app_and_commits_nothing(settings, topic):
    produce_messages(settings, topic, make_values(0, 10))

    async def fail_delivery():
        raise ZeroDivisionError

    async def handle(fetch):
        return fail_delivery

    with pytest.raises(ZeroDivisionError):
        clients.run_coroutine(BatchApp(settings, "rank", [topic], handle).run())
    assert clients.run_coroutine(fetch_lag(settings)) == 10


def test_rebalance_moves_partitions_without_duplicates(settings, topic):
    first, second = [], []

    def produce_to_each_partition(start):
        for partition in range(4):
            low = start + 10 * partition
            produce_messages(settings, topic, make_values(low, low + 10), partition=partition)

    async def run_scenario():
        async with run_app(settings, create_collector(first)):
            produce_to_each_partition(0)
            async with run_app(settings, create_collector(second)):
                produce_to_each_partition(40)
                await wait_until_async(lambda: len(first + second) >= 80)
            produce_to_each_partition(80)
            await wait_until_async(lambda: len(first + second) >= 120)

    clients.run_coroutine(run_scenario())
    assert second
    assert sorted(first + second, key=int) == make_values(0, 120)


def test_open_transaction_is_a_problem_until_it_ends(settings, topic, monkeypatch):
    monkeypatch.setattr(consumer_module, "STALL_SECONDS", 1)
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, "transactional.id": topic})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(topic, b"1", partition=0)
    producer.flush(30)

    async def handle(fetch):
        pass

    async def run_scenario():
        async with run_app(settings, handle) as consumer:
            await wait_until_async(lambda: [problem.code for problem in consumer.problems] == ["transaction_open"])
            assert f"{topic}[0] from offset 0 on" in consumer.problems[0].message
            producer.commit_transaction()
            await wait_until_async(lambda: not consumer.problems)

    clients.run_coroutine(run_scenario())


def test_aborted_transactions_are_skipped_and_their_gaps_committed(settings, topic):
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, "transactional.id": topic})
    producer.init_transactions(30)
    for number in range(6):
        producer.begin_transaction()
        producer.produce(topic, b"%d" % number, partition=0)
        producer.flush()
        (producer.abort_transaction if number % 2 else producer.commit_transaction)()
    received = []

    async def run_scenario():
        async with run_app(settings, create_collector(received)):
            await wait_until_async(lambda: is_all_committed(settings))

    clients.run_coroutine(run_scenario())
    assert received == [b"0", b"2", b"4"]


def test_latest_skips_the_backlog_only_for_a_new_group(settings, topic):
    settings, received = dataclasses.replace(settings, start="latest"), []
    produce_messages(settings, topic, [b"old"])

    async def run_scenario():
        async with run_app(settings, create_collector(received)):
            pass
        produce_messages(settings, topic, [b"while stopped"], partition=3)
        async with run_app(settings, create_collector(received)):
            await wait_until_async(lambda: received)

    clients.run_coroutine(run_scenario())
    assert received == [b"while stopped"]


def test_recreated_and_refilled_topic_is_read_from_start(settings, topic):
    produce_messages(settings, topic, [b"old"] * 10, partition=0)
    received = []

    async def recreate_topic():
        async with clients.open_admin_client(settings) as admin_client:
            await admin_client.delete_topics([topic])
        await create_topic(settings, topic, 4)
        produce_messages(settings, topic, make_values(0, 50), partition=0)

    async def run_scenario():
        async with run_app(settings, create_collector(received)):
            await wait_until_async(lambda: is_all_committed(settings))
            with ThreadPoolExecutor() as pool:  # blocks the member's loop, so it never sees the topic gone
                pool.submit(lambda: (time.sleep(0.2), clients.run_coroutine(recreate_topic()))).result()
            await wait_until_async(lambda: set(received) >= set(make_values(0, 50)))

    clients.run_coroutine(run_scenario())


def test_stuck_client_is_replaced(settings, topic):
    received = []

    async def run_scenario():
        async with run_app(settings, create_collector(received)) as consumer:
            stuck_client = consumer._client
            stuck_client._client._sync_task.cancel()  # all that waits for metadata now waits for ever
            stuck_client._client.force_metadata_update()
            await wait_until_async(lambda: not consumer.ready)
            await wait_until_async(lambda: consumer.ready)
            assert consumer._client is not stuck_client
            await asyncio.to_thread(produce_messages, settings, topic, make_values(0, 3))
            await wait_until_async(lambda: len(received) == 3)

    clients.run_coroutine(run_scenario())


def test_latest_applies_to_topic_added_while_group_is_active(settings, topic):
    settings, added_topic, received = dataclasses.replace(settings, start="latest"), settings.topics.outcomes, []
    clients.run_coroutine(admin.ensure_topics(settings, [added_topic]))
    for partition in range(4):
        produce_messages(settings, added_topic, [b"old"], partition=partition)

    async def run_scenario():
        handle = create_collector(received)
        async with run_app(settings, handle), run_app(settings, handle, [topic, added_topic]):
            for partition in range(4):
                await asyncio.to_thread(produce_messages, settings, added_topic, [b"new"], partition=partition)
            await wait_until_async(lambda: received.count(b"new") == 4)

    clients.run_coroutine(run_scenario())
    assert b"old" not in received


def test_backlog_without_committed_offsets_is_warned_of_once(settings, topic, caplog):
    produce_messages(settings, topic, make_values(0, 37))

    async def run_scenario():
        for _ in range(2):
            async with run_app(settings, create_collector([])):
                await wait_until_async(lambda: is_all_committed(settings))

    clients.run_coroutine(run_scenario())
    [warning] = [message for message in caplog.messages if "expired" in message]
    assert topic in warning
    assert "37 records" in warning


def test_unready_record_pauses_only_its_partition_and_is_no_stall(settings, topic, monkeypatch):
    monkeypatch.setattr(consumer_module, "STALL_SECONDS", 2.5)
    produce_messages(settings, topic, [b"before", b"unready", b"after"], partition=0)
    received, unready_values = [], {b"unready"}

    def count_ready(values):
        return next((index for index, value in enumerate(values) if value in unready_values), None)

    async def run_scenario():
        async with run_app(settings, create_collector(received), count_ready=count_ready) as consumer:
            await wait_until_async(lambda: "schema_unavailable" in [problem.code for problem in consumer.problems])
            await wait_until_async(lambda: not consumer.stalled)
            await asyncio.to_thread(produce_messages, settings, topic, [b"other"], partition=1)
            await wait_until_async(lambda: b"other" in received)
            assert await fetch_lag(settings) >= 2
            unready_values.clear()
            await wait_until_async(lambda: is_all_committed(settings))
            assert consumer.problems == []

    clients.run_coroutine(run_scenario())
    assert received == [b"before", b"other", b"unready", b"after"]


def test_static_member_restarts_without_waiting_for_its_session(settings, topic):
    options = {"kafka_instance_id": "worker-0", "kafka_rack": "zone-a", "kafka_session_timeout": 300}
    settings, received = dataclasses.replace(settings, **options), []

    async def run_scenario():
        for value in make_values(0, 2):
            produce_messages(settings, topic, [value])
            async with run_app(settings, create_collector(received)):
                await wait_until_async(lambda: is_all_committed(settings))
            assert await admin.count_group_members(settings, "rank") == 1

    clients.run_coroutine(run_scenario())
    assert received == make_values(0, 2)
