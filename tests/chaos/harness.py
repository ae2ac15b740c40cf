"""A whole installation of its own, under load, into which faults are injected."""

import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import confluent_kafka
import psutil
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from stream_app.config.definition_loader import load_definition
from stream_app.config.settings import Settings
from stream_app.kafka import admin, clients
from stream_app.local.services import Kafka, Redis
from tests.chaos.checker import check_journal, check_responses
from tests.chaos.load import LoadGenerator
from tests.support.redis_topologies import RedisCluster
from tests.support.services import Worker, is_alive, wait_until

DEFINITION = Path(__file__).with_name("chaos.toml")
JOURNAL_KEY = "{journal}"  # a key in the journal's cluster slot
RECOVERY_TIMEOUT_SECONDS = 90  # a worker that takes longer counts as hung
_BROKER_PROPERTIES = {
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    "log.cleaner.backoff.ms": 500,
    "socket.request.max.bytes": 2**20,  # as on Event Hubs; a broker cannot change it while it runs
    # Access lists, for one fault. The controllers must be let in before they have read them.
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
    "super.users": "User:node",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
    "sasl.mechanism.controller.protocol": "PLAIN",
    "sasl.enabled.mechanisms": "PLAIN",
    "listener.name.controller.plain.sasl.jaas.config": "org.apache.kafka.common.security.plain.PlainLoginModule "
    'required username="node" password="node" user_node="node";',
}


class ChaosHarness:
    def __init__(
        self, group, seed, *, brokers=1, workers=2, rate=800, role="all", ack_early=False, redis_cluster=False
    ):
        self.group, self.random = group, random.Random(seed)
        self.brokers = [Kafka(group) for _ in range(brokers)]
        for broker in self.brokers:
            broker.java.append("-XX:TieredStopAtLevel=1")  # it is restarted too often for more compiling to pay
            broker.configure(_BROKER_PROPERTIES | {"min.insync.replicas": brokers // 2 + 1}, self.brokers)
        # By default Redis puts off writing while its disk is busy, and a kill then loses what it acknowledged.
        redis_options = "--appendonly", "yes", "--appendfsync", "always"
        self.redis_cluster = RedisCluster(group, *redis_options) if redis_cluster else None
        if self.redis_cluster:  # the workers know only the node that will fail first
            self.redis = self.redis_cluster.find_primary(JOURNAL_KEY)
        else:
            self.redis = Redis(group, *redis_options)
            self.redis.start()
        self.start_servers(*self.brokers)
        self._variables = {
            "kafka": ",".join(broker.address for broker in self.brokers),
            "redis": self.redis.url,
            "state_dir": str(group.directory / "state"),
            "outcome_wait": "1s",
            "max_age": "1h",
            "retrain_every": "0",
            "journal_bytes": "8GB",
        }
        self.settings = Settings.load({}, **self._variables)
        clients.run_coroutine(admin.ensure_topics(self.settings))
        self._role, self._ack_early, self._worker_count = role, ack_early, workers
        self.workers, self.logs = [], []
        #: The first search that the journal must have.
        self.journal_since = 0
        self.errors, self.counts, self.seconds = Counter(), Counter(), defaultdict(list)
        self.load = LoadGenerator(self.settings, rate)
        self.recover()
        self.load.start()

    def create_admin_client(self):
        """Return a new client, which has no stale metadata. Keep it until its futures are done."""
        return AdminClient({"bootstrap.servers": self.settings.kafka, "log_level": 0})

    def start_servers(self, *servers):
        for server in servers:
            server.launch()
        for server in servers:
            server.wait()

    def add_worker(self):
        program = ("-m", "tests.chaos.faulty_worker")
        settings = self._variables | {"ack_early": self._ack_early}
        self.workers.append(Worker(self.group, DEFINITION, "--role", self._role, program=program, **settings))
        self.logs.append(self.workers[-1].log_path)
        return self.workers[-1]

    def remove_worker(self, stop):
        """Call `stop` with a random worker, and check that it leaves no process behind."""
        worker = self.workers.pop(self.random.randrange(len(self.workers)))
        children = psutil.Process(worker.process.pid).children(recursive=True)
        stop(worker)
        wait_until(lambda: not any(map(is_alive, children)), RECOVERY_TIMEOUT_SECONDS)

    def configure_topic(self, topic, config):
        entries = [
            ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET) for name, value in config.items()
        ]
        admin_client = self.create_admin_client()
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        admin_client.incremental_alter_configs([resource])[resource].result(60)

    def recover(self):
        """Replace the workers that faults removed, and wait until all are healthy and have caught up."""
        while len(self.workers) < self._worker_count:
            self.add_worker()
        for worker in self.workers:
            worker.wait_ready(RECOVERY_TIMEOUT_SECONDS)
        self.wait_until_committed("rank", [self.settings.topics.searches])
        for worker in self.workers:
            wait_until(lambda worker=worker: worker.request("/health")[0] == 200, 5)

    def wait_until_committed(self, role, topics):
        """Wait until the role's group has committed all that the topics hold now."""
        config = {"bootstrap.servers": self.settings.kafka, "group.id": self.settings.get_group_id(role)}
        # Otherwise an open transaction would hide the records after it, and they would seem to have been read.
        consumer = confluent_kafka.Consumer(config | {"log_level": 0, "isolation.level": "read_uncommitted"})
        end_offsets = {}

        def is_committed():
            try:
                metadata = consumer.list_topics(timeout=5).topics
                partitions = [confluent_kafka.TopicPartition(t, n) for t in topics for n in metadata[t].partitions]
                for tp in partitions:
                    if (tp.topic, tp.partition) not in end_offsets:
                        end_offsets[tp.topic, tp.partition] = consumer.get_watermark_offsets(tp, timeout=5)[1]
                committed = consumer.committed(partitions, timeout=5)
            except confluent_kafka.KafkaException:
                return False
            return all(max(tp.offset, 0) >= end_offsets[tp.topic, tp.partition] for tp in committed)

        try:
            wait_until(is_committed, RECOVERY_TIMEOUT_SECONDS)
        finally:
            consumer.close()

    def audit_journal(self):
        """Call it with the load paused."""
        topics = self.settings.topics
        self.wait_until_committed("rank", [topics.searches])
        if self._role == "all":
            self.wait_until_committed("journal", [topics.served, topics.outcomes])
            faults, checked = check_journal(self.settings, load_definition(DEFINITION), self.journal_since)
            self.errors += faults
            self.counts["searches checked in the journal"] += checked

    def inject_faults(self, faults, seconds):
        """Inject `faults` together for `seconds`, then undo them and wait for the workers to recover."""
        with ExitStack() as stack:
            for fault in faults:
                stack.enter_context(contextmanager(fault)(self))
            time.sleep(seconds)
        self.recover()

    def finish(self):
        """Stop the load, and return the count of each kind of error."""
        self.load.stop()
        with self.load.pause():
            self.audit_journal()
        faults, duplicates = check_responses(self.settings, self.load)
        self.counts.update(searches=self.load.sent, duplicates=duplicates)
        faults["content in a log"] = sum("poison-" in log.read_text() for log in self.logs)
        return self.errors + faults
