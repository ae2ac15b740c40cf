import asyncio
import dataclasses
import json
import time

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from stream_app.experiment.assignment import TrafficLevel
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.clients import run_coroutine
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving import traffic_switch
from stream_app.serving.commands import change_traffic
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.traffic_backup import TrafficBackup
from stream_app.serving.traffic_switch import TrafficSwitch, read_traffic, set_traffic
from tests.support.services import produce_messages, read_topic, wait_until
from tests.support.topics import create_topic

OFF = TrafficLevel(0)


@pytest.fixture(autouse=True)
def control_topic(settings):
    run_coroutine(ensure_topics(settings, [settings.topics.control]))


def run_switch_until(settings, condition):
    """Start a switch as a worker does, run it until `condition` holds, and return its level."""

    async def run_switch():
        control = ControlFollower(settings)
        switch = TrafficSwitch(settings, control)
        await control.read_to_end()
        await switch.restore_backup()
        await run_until_first_completed(control.run(), switch.run(), asyncio.to_thread(wait_until, condition))
        return switch.traffic

    return run_coroutine(run_switch())


def expire_records(settings, before_offset=-1):
    admin = AdminClient({"bootstrap.servers": settings.kafka})
    [future] = admin.delete_records([TopicPartition(settings.topics.control, 0, before_offset)]).values()
    future.result(30)


def test_renewed_level_outlasts_retention_but_not_a_later_level(settings, monkeypatch):
    monkeypatch.setattr(traffic_switch, "RENEWAL_SECONDS", 0.1)
    run_coroutine(set_traffic(settings, OFF))
    run_switch_until(settings, lambda: len(read_topic(settings, settings.topics.control)) > 1)
    expire_records(settings, 1)
    renewal = json.loads(read_topic(settings, settings.topics.control)[-1].value())
    assert renewal["traffic"] == "off"
    run_coroutine(set_traffic(settings, TrafficLevel(0.5)))
    produce_messages(settings, settings.topics.control, [renewal])
    assert run_coroutine(read_traffic(settings)) == TrafficLevel(0.5)


@pytest.mark.parametrize("surviving_copy", ["redis", "file"])
def test_level_is_restored_from_backup_after_its_record_expired(settings, own_redis, tmp_path, surviving_copy):
    settings = dataclasses.replace(settings, redis=own_redis.url)
    other_machine = dataclasses.replace(settings, state_dir=tmp_path / "other")
    run_coroutine(set_traffic(settings, OFF))
    run_switch_until(settings, TrafficBackup(other_machine).load_setting)
    expire_records(settings)
    if surviving_copy == "file":
        own_redis.kill()
    else:
        settings = other_machine
    assert run_coroutine(read_traffic(settings)) == OFF
    assert run_switch_until(settings, lambda: read_topic(settings, settings.topics.control)) == OFF


def test_later_message_wins_over_the_backup_although_its_timestamp_is_earlier(settings):
    settings = dataclasses.replace(settings, topic_control=f"{settings.prefix}.user-created")
    run_coroutine(create_topic(settings, settings.topics.control))
    producer, now_ms = Producer({"bootstrap.servers": settings.kafka}), int(time.time() * 1000)
    for level, timestamp in (("50%", now_ms), ("off", now_ms - 300_000)):
        value = json.dumps({"action": "traffic", "traffic": level})
        producer.produce(settings.topics.control, value, timestamp=timestamp)
        assert producer.flush(30) == 0
        assert str(run_switch_until(settings, TrafficBackup(settings).load_setting)) == level


def test_level_set_while_no_worker_runs_survives_expiry_and_an_older_file(settings):
    run_coroutine(set_traffic(settings, TrafficLevel(0.5)))
    run_switch_until(settings, TrafficBackup(settings).load_setting)
    assert run_coroutine(change_traffic(settings, OFF)) == (OFF, (0, 0))
    expire_records(settings)
    assert run_switch_until(settings, lambda: True) == OFF
