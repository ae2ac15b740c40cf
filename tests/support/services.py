"""Fixtures for real Kafka, Redis and workers, and simple clients for them."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from types import SimpleNamespace

import confluent_kafka
import psutil
import pytest

from stream_app.config.settings import Settings, get_variable_name
from stream_app.local.processes import ProcessGroup, find_free_port
from stream_app.local.services import Redis, run_local_services


def wait_until(check, seconds=60):
    """Poll `check` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def build_environment(**settings):
    """This process's environment, with these settings and no others."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("JUGGLER_")}
    return inherited | {get_variable_name(name): str(value) for name, value in settings.items()}


def run_juggler(variables, *arguments):
    """Run a command to its end, with these settings."""
    command = [sys.executable, "-m", "stream_app", *map(str, arguments)]
    return subprocess.run(command, env=build_environment(**variables), capture_output=True, text=True, timeout=180)


class Worker:
    """A `juggler worker` process. Keyword arguments are settings, as text."""

    def __init__(self, group, definition, *flags, program=("-m", "stream_app"), **settings):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = group.directory / f"worker-{port}.log"
        command = [sys.executable, *program, "worker", str(definition), *map(str, flags)]
        env = build_environment(**{"http": f"127.0.0.1:{port}", **settings})
        self.process = group.spawn(command, self.log_path, env)

    def request(self, path, body=None, headers=None):
        """GET, or POST a body of bytes or JSON. Returns (status, bytes); status 0 if refused."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {})
        try:
            with urllib.request.urlopen(request, timeout=20) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()
        except OSError:
            return 0, b""

    def get_status(self):
        return json.loads(self.request("/status")[1])

    def wait_ready(self, seconds=120):
        def is_ready():
            assert self.process.poll() is None, self.log_path.read_text()
            return self.request("/ready")[0] == 200

        wait_until(is_ready, seconds)
        return self

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.process.terminate()
        return self.process.wait(15)


def produce_messages(settings, topic, values, *, key=None, headers=None, partition=-1, **config):
    """Produce with librdkafka. Dicts go as JSON, bytes and None as they are."""
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, **config})
    failures = []
    for value in values:
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        producer.produce(topic, value, key, partition, lambda error, _: failures.append(error), headers=headers)
    assert producer.flush(30) == 0
    assert not any(failures)


def read_topic(settings, topic, count=None, seconds=30, **config):
    """A topic's messages from its start: `count` of them, or else those that it holds now."""
    return list(iter_messages(settings, topic, count, seconds, **config))


def iter_messages(settings, topic, count=None, seconds=600, **config):
    consumer = confluent_kafka.Consumer(
        {
            "bootstrap.servers": settings.kafka,
            "group.id": "unused",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 20,
            **config,
        }
    )
    try:
        unread_partitions = set(consumer.list_topics(topic, timeout=seconds).topics[topic].partitions)
        start = confluent_kafka.OFFSET_BEGINNING
        consumer.assign([confluent_kafka.TopicPartition(topic, n, start) for n in unread_partitions])
        message_count, deadline = 0, time.monotonic() + seconds
        while unread_partitions if count is None else message_count < count:
            assert time.monotonic() < deadline, f"{topic} has {message_count} of {count} messages"
            if (message := consumer.poll(0.1)) is None:
                continue
            if message.error():
                unread_partitions.discard(message.partition())
            else:
                message_count += 1
                yield message
    finally:
        consumer.close()


@pytest.fixture(scope="session")
def services():
    """One Kafka and one Redis that all tests share, so no test may stop or reconfigure them.

    TEST_KAFKA and TEST_REDIS name running ones, such as those of `juggler services`, to save their start-up.
    """
    if "TEST_KAFKA" in os.environ:
        kafka, redis = SimpleNamespace(address=os.environ["TEST_KAFKA"]), SimpleNamespace(url=os.environ["TEST_REDIS"])
        yield SimpleNamespace(kafka=kafka, redis=redis)
        return
    with run_local_services() as running:
        yield running


@pytest.fixture
def settings(services, tmp_path):
    """Settings with a fresh prefix. No topic exists yet."""
    return Settings(
        kafka=services.kafka.address,
        redis=services.redis.url,
        prefix=f"t{uuid.uuid4().hex[:8]}",
        state_dir=tmp_path / "state",
    )


@pytest.fixture
def group():
    """Processes that end with the test."""
    with ProcessGroup() as processes:
        yield processes


@pytest.fixture
def own_redis(group):
    """A Redis that the test may `kill`, `start` and reconfigure."""
    redis = Redis(group)
    redis.start()
    return redis


@pytest.fixture
def variables(settings):
    """What points a command at `settings`: pass `environment(**variables)` as its env."""
    return {name: getattr(settings, name) for name in ("kafka", "redis", "prefix", "state_dir")}


@pytest.fixture
def start_worker(group, variables):
    """Starts workers on `settings` and waits until they are ready. Their logs show on failure."""
    workers = []

    def start(definition, *flags, wait=True, **overrides):
        workers.append(Worker(group, definition, *flags, **{**variables, **overrides}))
        return workers[-1].wait_ready() if wait else workers[-1]

    yield start
    for worker in workers:
        print(worker.log_path.read_text())
