"""The faults. Each is a generator: it injects the fault, yields, and then undoes it."""

import json
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import redis
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from stream_app.kafka import clients, record_batches
from tests.chaos.faulty_worker import POISON
from tests.chaos.harness import JOURNAL_KEY
from tests.chaos.load import PARTITION_COUNT, make_search
from tests.support.quotas import set_client_quota
from tests.support.services import wait_until
from tests.support.topics import produce_with_invalid_header_name

MAX_WORKER_MEGABYTES = 600


def kill_worker(harness):
    time.sleep(harness.random.random())
    harness.remove_worker(lambda worker: worker.process.kill())
    yield


def kill_worker_and_measure_failover(harness):
    """No new worker starts meanwhile. The time includes the wait for the surviving worker's first commit."""
    harness.remove_worker(lambda worker: worker.process.kill())
    killed = time.monotonic()
    time.sleep(0.3)
    harness.wait_until_committed("rank", [harness.settings.topics.searches])
    harness.seconds["failover after kill -9"].append(time.monotonic() - killed)
    harness.errors["slow failover"] += time.monotonic() - killed > 15
    yield


def terminate_worker(harness):
    def stop(worker):
        started = time.monotonic()
        assert worker.stop() == 0, worker.log_path.read_text()
        harness.seconds["exit after SIGTERM"].append(time.monotonic() - started)

    harness.remove_worker(stop)
    yield


def freeze_worker(harness):
    """For longer than its session, so that it wakes up with partitions that are no longer its own."""
    process = harness.random.choice(harness.workers).process
    process.send_signal(signal.SIGSTOP)
    time.sleep(9)
    yield
    process.send_signal(signal.SIGCONT)


def add_worker(harness):
    harness.add_worker().wait_ready()
    yield
    next(terminate_worker(harness))


def kill_brokers(harness):
    for broker in harness.brokers:
        broker.kill()
    yield
    harness.start_servers(*harness.brokers)


def pause_broker(harness):
    process = harness.random.choice(harness.brokers).process
    process.send_signal(signal.SIGSTOP)
    time.sleep(harness.random.choice([0, 0, 8, 22]))  # also past a session, and past a request's timeout
    yield
    process.send_signal(signal.SIGCONT)


def stop_brokers_for_three_minutes(harness):
    for broker in harness.brokers:
        broker.kill()
    time.sleep(6)
    for _ in range(180):
        for worker in harness.workers:
            assert (worker.request("/health")[0], worker.request("/ready")[0]) == (200, 503)
        time.sleep(1)
    yield
    harness.start_servers(*harness.brokers)


def kill_leader(harness):
    """Ranking has to go on while it is dead."""
    topic = harness.random.choice([harness.settings.topics.searches, harness.settings.topics.ranked])
    partition = (
        harness.create_admin_client()
        .list_topics(timeout=30)
        .topics[topic]
        .partitions[harness.random.randrange(PARTITION_COUNT)]
    )
    leader = harness.brokers[partition.leader]
    leader.kill()
    time.sleep(0.3)
    harness.wait_until_committed("rank", [harness.settings.topics.searches])
    yield
    leader.start()

    def are_replicas_in_sync():
        topics = harness.create_admin_client().list_topics(timeout=30).topics.values()
        return all(len(p.isrs) == len(p.replicas) for t in topics for p in t.partitions.values())

    wait_until(are_replicas_in_sync, 120)


def refuse_rankings(harness):
    """An access list forbids them, which no client retries by itself."""
    admin_client, topic = (
        harness.create_admin_client(),
        (ResourceType.TOPIC, harness.settings.topics.ranked, ResourcePatternType.LITERAL),
    )
    rules = [(AclOperation.DESCRIBE, AclPermissionType.ALLOW), (AclOperation.WRITE, AclPermissionType.DENY)]
    for done in admin_client.create_acls([AclBinding(*topic, "User:*", "*", *rule) for rule in rules]).values():
        done.result(60)
    yield
    admin_client, all_rules_filter = (
        harness.create_admin_client(),
        AclBindingFilter(*topic, None, None, AclOperation.ANY, AclPermissionType.ANY),
    )
    admin_client.delete_acls([all_rules_filter])[all_rules_filter].result(60)


def refuse_rankings_until_health_fails(harness):
    with contextmanager(refuse_rankings)(harness):
        wait_until(lambda: all(worker.request("/health")[0] == 503 for worker in harness.workers), 60)
        yield


def refuse_large_rankings(harness):
    harness.configure_topic(harness.settings.topics.ranked, {"max.message.bytes": 3000})
    yield
    harness.configure_topic(harness.settings.topics.ranked, {"max.message.bytes": 2**23})


def raise_in_ranker(harness):
    producer = harness.load.create_producer()
    _send_extra_searches(harness, producer, POISON, "dead letter")
    assert producer.flush(60) == 0
    yield


def send_transactions(harness):
    producer = harness.load.create_producer(**{"transactional.id": "chaos"})
    producer.init_transactions(60)
    for expected, end in (("nothing", producer.abort_transaction), ("ranking", producer.commit_transaction)):
        producer.begin_transaction()
        _send_extra_searches(harness, producer, "transactional", expected)
        producer.flush(60)
        end(60)
    # A broker that is killed before it has written the markers can leave the transaction open after its restart.
    harness.wait_until_committed("rank", [harness.settings.topics.searches])
    yield


def recreate_topic(harness):
    """Often as a compacted topic. It is read to its end first, since deleting searches loses them."""
    topic, admin_client = harness.settings.topics.searches, harness.create_admin_client()
    compacted = {"cleanup.policy": "compact", "segment.ms": "2000", "min.cleanable.dirty.ratio": "0.01"}
    config = harness.random.choice([{}, compacted])
    with harness.load.pause():
        harness.wait_until_committed("rank", [topic])
        admin_client.delete_topics([topic])[topic].result(60)
        admin_client.create_topics([NewTopic(topic, PARTITION_COUNT, config=config)])[topic].result(60)
        wait_until(
            lambda: (
                len(harness.create_admin_client().list_topics(topic, timeout=30).topics[topic].partitions)
                == PARTITION_COUNT
            )
        )
    yield


def throttle_workers(harness):
    """A quota with a backlog. The workers must stay ready, and must not rejoin."""
    settings = harness.settings
    rejoin_count = _count_log_lines(harness, "will rejoin")
    clients.run_coroutine(set_client_quota(settings, settings.kafka_client_id, "consumer_byte_rate", 300_000))
    _send_backlog(harness, "throttled", 100, lambda key: {"search_id": key, "items": ["a"], "padding": "x" * 50_000})
    wait_until(lambda: any(b"kafka_throttled" in worker.request("/metrics")[1] for worker in harness.workers))
    for _ in range(20):
        harness.errors["not ready under a quota"] += any(
            worker.request("/ready")[0] != 200 for worker in harness.workers
        )
        time.sleep(1)
    harness.errors["rejoined under a quota"] += _count_log_lines(harness, "will rejoin") - rejoin_count
    yield
    clients.run_coroutine(set_client_quota(settings, settings.kafka_client_id, "consumer_byte_rate", None))


def exceed_request_limit(harness):
    """A backlog whose rankings make requests of several times the brokers' limit."""
    item_ids = [f"{number:0200}" for number in range(100)]
    _send_backlog(harness, "large", 400, lambda key: {"search_id": key, "items": item_ids})
    wait_until(lambda: _count_log_lines(harness, "large request"))
    yield


def send_invalid_header_names(harness):
    """To the searches and the outcomes topic."""
    topics, keys = harness.settings.topics, [_expect_response(harness, "header", "ranking") for _ in range(10)]
    searches = [(key.encode(), make_search(0, key)) for key in keys]
    clients.run_coroutine(produce_with_invalid_header_name(harness.settings, topics.searches, searches))
    outcomes = [(key.encode(), json.dumps({"search_id": key, "shown": ["item-0"]}).encode()) for key in keys]
    clients.run_coroutine(produce_with_invalid_header_name(harness.settings, topics.outcomes, outcomes))
    yield


def send_compressed_batches(harness):
    """400 searches of 4 MB, each its own zstd batch of under 1 KB, and one batch past the limit."""
    config = {"compression.type": "zstd", "batch.num.messages": 1, "message.max.bytes": 10**8}
    padding = "x" * 4_000_000
    _send_backlog(
        harness, "compressed", 400, lambda key: {"search_id": key, "items": ["a"], "padding": padding}, **config
    )
    producer = harness.load.create_producer(**config)
    producer.produce(harness.settings.topics.searches, bytes(2 * record_batches.MAX_BATCH_BYTES), "oversized")
    assert producer.flush(60) == 0
    harness.load.oversized_batch_count += 1
    harness.wait_until_committed("rank", [harness.settings.topics.searches])
    for worker in harness.workers:
        status = Path(f"/proc/{worker.process.pid}/status").read_text()
        megabytes = round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6)
        harness.counts["peak worker MB"] = max(megabytes, harness.counts["peak worker MB"])
        harness.errors["worker over its memory limit"] += megabytes > MAX_WORKER_MEGABYTES
    yield


def fail_over_redis(harness):
    """Kill the cluster's primary for the journal. The journal has to catch up while that node is down."""
    topics, primary = harness.settings.topics, harness.redis_cluster.find_primary(JOURNAL_KEY)
    primary.kill()
    killed_at = time.monotonic()
    time.sleep(0.3)
    harness.wait_until_committed("journal", [topics.served, topics.outcomes])
    harness.seconds["journal commit after a Redis failover"].append(time.monotonic() - killed_at)
    yield
    primary.start()
    harness.redis_cluster.wait_until_healthy()


def kill_redis(harness):
    harness.redis.kill()
    yield
    harness.redis.start()


def fill_redis(harness):
    _run_redis_command(harness, "CONFIG", "SET", "maxmemory", 1)
    yield
    _run_redis_command(harness, "CONFIG", "SET", "maxmemory", 0)


def wipe_redis(harness):
    with harness.load.pause():
        harness.audit_journal()
    time.sleep(1)
    _run_redis_command(harness, "FLUSHALL")
    harness.journal_since = harness.load.sent + 1
    yield


def _run_redis_command(harness, *command):
    def try_command():
        try:
            with redis.Redis.from_url(harness.redis.url, socket_timeout=60) as client:
                return client.execute_command(*command)
        except redis.BusyLoadingError:
            return False

    wait_until(try_command, 120)


def _expect_response(harness, name, expected):
    """Return a new search id, whose response the checker will compare with `expected`."""
    key = f"{name}-{len(harness.load.extra)}"
    harness.load.extra[key] = expected
    return key


def _send_extra_searches(harness, producer, name, expected):
    for _ in range(10):
        key = _expect_response(harness, name, expected)
        producer.produce(harness.settings.topics.searches, make_search(0, key), key)


def _send_backlog(harness, name, count, build_search, **config):
    """Send `count` searches while the workers are suspended, so that they fetch many at once."""
    producer = harness.load.create_producer(**config)
    for worker in harness.workers:
        worker.process.send_signal(signal.SIGSTOP)
    for index in range(count):
        key = _expect_response(harness, name, "ranking")
        value = msgspec.json.encode(build_search(key))
        producer.produce(harness.settings.topics.searches, value, key, index % PARTITION_COUNT)
        if index % 50 == 49:
            producer.flush(60)
    assert producer.flush(60) == 0
    for worker in harness.workers:
        worker.process.send_signal(signal.SIGCONT)


def _count_log_lines(harness, text):
    return sum(path.read_text().count(text) for path in harness.logs)


#: A round takes at most one fault of each family, in this order: the earlier ones need the brokers.
FAMILIES = (
    (wipe_redis, *[kill_redis, fill_redis] * 3),
    (
        refuse_rankings,
        refuse_large_rankings,
        raise_in_ranker,
        send_transactions,
        recreate_topic,
        add_worker,
        throttle_workers,
        exceed_request_limit,
        send_invalid_header_names,
    ),
    (kill_brokers, pause_broker),
    (kill_worker, kill_worker, terminate_worker, terminate_worker, freeze_worker),
)


def sample_round(harness):
    """One to three faults to inject together."""
    if harness.random.random() < 0.1:
        return [harness.random.choice([*[kill_worker_and_measure_failover] * 3, send_compressed_batches])]
    selected = sorted(harness.random.sample(range(len(FAMILIES)), harness.random.choice([1, 2, 2, 3])))
    faults = [harness.random.choice(FAMILIES[family]) for family in selected]
    if harness.redis_cluster:
        faults = [fail_over_redis if fault in FAMILIES[0] else fault for fault in faults]
    if len(harness.brokers) > 1 and not {refuse_rankings, refuse_large_rankings, throttle_workers} & set(faults):
        faults = [kill_leader if fault is pause_broker else fault for fault in faults]
    return faults
