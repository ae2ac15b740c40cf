"""Real Apache Kafka and Redis on loopback, for the demo, the tests and the benchmarks."""

import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stream_app.local import programs
from stream_app.local.processes import ProcessGroup, find_free_port
from stream_app.local.programs import ServiceError
from stream_app.progress import ProgressCallback, ignore_progress

START_TIMEOUT_SECONDS = 120


class Server:
    """A process with a port and a directory, both of which it keeps over a restart."""

    command: list[str]
    process: subprocess.Popen[bytes]

    def __init__(self, name: str, group: ProcessGroup) -> None:
        self.name = name
        self.group = group
        self.port = find_free_port()
        self.directory = group.directory / f"{name}-{self.port}"
        self.directory.mkdir()
        self.log_path = self.directory / "log"

    def launch(self) -> None:
        """Start the process, without waiting for it."""
        self.log_path.write_bytes(b"")
        self.process = self.group.spawn(self.command, self.log_path)

    def wait(self) -> None:
        """Block until the server is ready. Raises ServiceError, with the end of its log."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._create_start_error()
            time.sleep(0.05)

    def start(self) -> None:
        self.launch()
        self.wait()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _create_start_error(self) -> ServiceError:
        return ServiceError(f"{self.name} did not start:\n{self.log_path.read_text(errors='replace')[-2000:]}")


class Redis(Server):
    """`options` are more arguments for redis-server."""

    def __init__(self, group: ProcessGroup, *options: str, progress: ProgressCallback = ignore_progress) -> None:
        super().__init__("Redis", group)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.command = [programs.find_redis_server(progress), "--bind", "127.0.0.1"]
        self.command += ["--port", str(self.port), "--dir", str(self.directory), "--save", ""]
        self.command += options


class Kafka(Server):
    """One node, both broker and controller. Call `configure` before the first start."""

    def __init__(self, group: ProcessGroup, progress: ProgressCallback = ignore_progress) -> None:
        super().__init__("Kafka", group)
        self.address = f"127.0.0.1:{self.port}"
        self.controller = f"127.0.0.1:{find_free_port()}"
        self.java = [programs.find_java(progress), "-cp", programs.get_kafka_classpath(progress)]
        self.java += ["-Xms256m", "-Xmx768m", "-XX:-UsePerfData", f"-Djava.io.tmpdir={self.directory}"]
        self.java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]

    def configure(self, properties: Mapping[str, object] = {}, cluster: Sequence[Kafka] = ()) -> None:
        """Format the node's storage. `cluster` is all the nodes, where there are several."""
        nodes = list(cluster) or [self]
        defaults = {
            "process.roles": "broker,controller",
            "node.id": nodes.index(self),
            "controller.quorum.voters": ",".join(f"{number}@{node.controller}" for number, node in enumerate(nodes)),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self.controller}",
            "log.dirs": self.directory / "data",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "default.replication.factor": len(nodes),
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": len(nodes),
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": len(nodes),
            "transaction.state.log.min.isr": 1,
            "log.cleaner.dedupe.buffer.size": 2**24,
        }
        properties_path = self.directory / "server.properties"
        properties_path.write_text("".join(f"{key}={value}\n" for key, value in {**defaults, **properties}.items()))
        format_command = [*self.java, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format"]
        format_command += ["--cluster-id", "anVnZ2xlci1sb2NhbC0wMQ", "--config", str(properties_path)]
        if self.group.spawn(format_command, self.log_path).wait():
            raise self._create_start_error()
        startup_log_option = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"
        self.command = [*self.java, startup_log_option, "kafka.Kafka", str(properties_path)]

    def is_ready(self) -> bool:
        return b"Kafka Server started" in self.log_path.read_bytes()


@dataclass(frozen=True)
class Services:
    kafka: Kafka
    redis: Redis
    group: ProcessGroup

    @property
    def environment(self) -> dict[str, str]:
        """The settings that point Juggler at these services."""
        return {"JUGGLER_KAFKA": self.kafka.address, "JUGGLER_REDIS": self.redis.url}


@contextmanager
def run_local_services(
    progress: ProgressCallback = ignore_progress, kafka_properties: Mapping[str, object] = {}
) -> Iterator[Services]:
    """Run an empty Kafka and Redis. Their processes and data are removed when the block ends."""
    with ProcessGroup() as group:
        kafka, redis = Kafka(group, progress), Redis(group, progress=progress)
        progress("Starting Kafka and Redis", 0)
        redis.start()
        kafka.configure(kafka_properties)
        progress("Starting Kafka and Redis", 0.3)
        kafka.start()
        progress("Starting Kafka and Redis", 1)
        yield Services(kafka, redis, group)
