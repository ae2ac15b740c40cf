"""What the benchmarks share: workloads, services, the contenders' processes and CPU measurement."""

import functools
import itertools
import platform
import re
import sys
import time
import tomllib
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import confluent_kafka.admin
import msgspec
import numpy as np
import psutil
import tomlkit

from benchmarks.peers.quix_environment import prepare_quix_environment
from stream_app.config.definition_loader import parse_definition, read_presets
from stream_app.config.settings import Settings
from stream_app.enrichment.history import fill_history_features
from stream_app.feedback.publishing import publish_model
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.services import run_local_services
from stream_app.messages.catalog_decoder import CatalogUpdate
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_catalog_messages, build_search_messages
from stream_app.messages.transform import BYPASS_KEY
from stream_app.serving.journal_sampler import BURST_SEARCHES
from stream_app.training.pipeline import train_model
from tests.support.services import Worker, build_environment, is_alive, wait_until

TRAINING_SEARCHES = 20_000
DISTINCT_ITEMS = 300_000  # a longer stream repeats its searches
BACKLOG_ITEMS = 3_600_000
WARM_UP_SEARCHES = BURST_SEARCHES + 1000  # a new worker journals every search at first

_HOTELS = tomllib.loads(read_presets()["hotels"])
_OBJECTIVES = _HOTELS["policies"]["VI"]["improve"]
#: What each feature adds to the definition. The routed policies have VI's metrics, so they cost as much to serve.
FEATURES = {
    "catalog": {"catalog": {"fields": [name for name in _HOTELS["items"] if name != "utility"]}},
    "history": {"history": {"fields": ["property_type", "market"]}},
    "rules": {
        "rules": {
            "demote": [{"field": "penalty", "equals": -0.5}],
            "caps": [{"field": "market", "max": 3, "top_k": 10}],
            "max_move": 5,
        }
    },
    "three policies": {
        "policies": _HOTELS["policies"]
        | {name: {"improve": dict.fromkeys(_OBJECTIVES, 1) | {name: 2}} for name in ("price", "margin")},
        "routes": [
            {"when": {"country": ["c-0", "c-3", "c-6"]}, "policy": "price"},
            {"when": {"country": ["c-1", "c-4", "c-7"]}, "policy": "margin"},
        ],
    },
    "transform": {"transforms": {"searches": "{search_id, timestamp, user_id, context, items}"}},
}


@dataclass(frozen=True)
class Workload:
    """The hotels preset under its policy VI, with some of `FEATURES`, on the simulated marketplace."""

    item_count: int = 30
    top_k: int = 10
    format: str = "json"
    features: tuple[str, ...] = ()

    def __str__(self):
        return ", ".join([f"{self.item_count} items", f"top {self.top_k}", self.format, *self.features])

    @functools.cached_property
    def toml(self):
        sections = [FEATURES[name] for name in self.features]
        return tomlkit.dumps(functools.reduce(dict.__or__, sections, _HOTELS | {"top_k": self.top_k}))

    @functools.cached_property
    def definition(self):
        return parse_definition(self.toml)

    def create_marketplace(self, seed=0):
        """Return a marketplace with hidden item quality and returning users, so that the model uses all its parts."""
        options = {"hidden_quality_std": 0.5, "user_count": 2000, "user_preference": 1.0}
        return Marketplace(seed, items=self.item_count, definition=self.definition, **options)

    def get_model(self, seed=1, policy=None):
        """Return the trained model. All features but history share one, so that only their own cost differs."""
        features = ("history",) if "history" in self.features else ()
        model = _train_model(Workload(min(self.item_count, 100), self.top_k, features=features), seed)
        return msgspec.structs.replace(model, definition=self.definition.with_options(policy=policy))

    def get_encoded_searches(self):
        """Return encoded searches that the model was not trained on. They lack the catalog's fields."""
        return _encode_searches(self)

    def get_encoded_catalog(self):
        """Return a catalog message for each item of the searches."""
        batch, definition = _generate_batch(self), self.definition
        _, item_indices = np.unique(batch.item_ids, return_index=True)
        rows = [list(definition.items).index(name) for name in definition.catalog.fields]
        values = batch.items[rows][:, item_indices]
        update = CatalogUpdate(batch.item_ids[item_indices].tolist(), values, {}, batch.labels, [])
        encode = get_codec(self.format).create_encoder(definition, "catalog")
        return list(map(encode, build_catalog_messages(definition, update)))

    def save_files(self, directory):
        """Write the definition and the model to `directory`, and return their paths."""
        model = self.get_model()
        definition_path, model_path = directory / f"{model.digest}.toml", directory / f"{model.digest}.model"
        definition_path.write_text(self.toml)
        model.save(model_path)
        return definition_path, model_path


@functools.cache
def _train_model(workload, seed):
    log = workload.create_marketplace(seed).generate_log(TRAINING_SEARCHES)
    if workload.definition.history.fields:
        fill_history_features(workload.definition, log, None)
    model = train_model(workload.definition, log)
    assert model.gate_result.status == "promoted", model.gate_result.reason
    return model


def _generate_batch(workload):
    return workload.create_marketplace().generate_searches(DISTINCT_ITEMS // workload.item_count).batch


@functools.lru_cache(2)
def _encode_searches(workload):
    definition = workload.definition
    messages = build_search_messages(definition, _generate_batch(workload), to_encode=True, omit_catalog_fields=True)
    encode = get_codec(workload.format).create_encoder(definition, "search")
    return [encode({key: value for key, value in message.items() if key != BYPASS_KEY}) for message in messages]


class Bench:
    """A fresh Kafka and Redis, on which contenders rank a workload."""

    def __init__(self, services):
        self.group = services.group
        self.redis_pid = services.redis.process.pid
        self.client_config = {"bootstrap.servers": services.kafka.address, "socket.nagle.disable": True}
        self._variables = {
            "kafka": services.kafka.address,
            "redis": services.redis.url,
            "state_dir": self.group.directory,
        }
        self._admin = confluent_kafka.admin.AdminClient(self.client_config | {"log_level": 2})

    def create_installation(self, workload, **overrides):
        """Return the settings variables of an installation with a new prefix, its topics and its catalog."""
        variables = self._variables | {"prefix": f"b{uuid.uuid4().hex[:8]}", "format": workload.format} | overrides
        settings = build_settings(variables)
        run_coroutine(ensure_topics(settings, settings.topics))
        if workload.definition.catalog.fields:
            catalog = workload.get_encoded_catalog()
            self.fill_topic(settings.topics.catalog, catalog, len(catalog))
        return variables

    def start_worker(self, workload, variables, role="rank", *, publish=True):
        """Start a `juggler worker`. With `publish`, the workload's model is first published for each served policy."""
        definition_path, _ = workload.save_files(self.group.directory)
        for policy in (None, *(route.policy for route in workload.definition.routes)) if publish else ():
            publish_model(build_settings(variables), workload.get_model(policy=policy))
        return Worker(self.group, definition_path, "--role", role, **variables)

    @contextmanager
    def run_contender(self, name, workload, variables):
        """Yield the process of `juggler`, or of the module `name` in `benchmarks/peers`, and kill it afterwards."""
        if name == "juggler":
            worker = self.start_worker(workload, variables)
            process, log_path = worker.process, worker.log_path
        else:
            interpreter = prepare_quix_environment() if name.startswith("quix") else [sys.executable]
            command = [*interpreter, "-m", f"benchmarks.peers.{name}", workload.save_files(self.group.directory)[1]]
            log_path = self.group.directory / f"{name}.log"
            process = self.group.spawn(
                command, log_path, build_environment(**variables) | {"OPENBLAS_NUM_THREADS": "1"}
            )
        try:
            yield psutil.Process(process.pid)
        except AssertionError as error:
            error.add_note(log_path.read_text())
            raise
        finally:
            process.kill()
            process.wait()

    def create_backlog(self, workload):
        """Fill a new topic with the workload's searches, and return its name and their count."""
        topic, count = f"backlog-{uuid.uuid4().hex[:8]}", BACKLOG_ITEMS // workload.item_count
        run_coroutine(ensure_topics(build_settings(self._variables | {"topic_searches": topic}), [topic]))
        self.fill_topic(topic, workload.get_encoded_searches(), count)
        return topic, count

    def measure_cpu_cost(self, process, topic, backlog_count, seconds, warm_up_count=WARM_UP_SEARCHES):
        """Return CPU µs per record that `process` adds to `topic`, over `seconds` or until the backlog runs low."""

        def is_warmed_up():
            assert is_alive(process), "the contender has exited"
            return self.count_records(topic) >= min(warm_up_count, backlog_count // 4)

        wait_until(is_warmed_up, 240)  # its kernels may need compiling
        first_count, cpu_before = self.count_records(topic), get_cpu_seconds(process)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.count_records(topic) < 0.9 * backlog_count:
            time.sleep(0.1)
        count = self.count_records(topic) - first_count
        assert count, f"no record was added to {topic} in {seconds} s"
        return (get_cpu_seconds(process) - cpu_before) / count * 1e6

    def fill_topic(self, topic, values, count):
        """Produce `count` records by cycling through `values`, each keyed by its index."""
        options = {"queue.buffering.max.kbytes": 100_000, "message.max.bytes": 2**22}
        producer = confluent_kafka.Producer(self.client_config | options)
        for index, value in itertools.islice(itertools.cycle(enumerate(values)), count):
            while True:
                try:
                    producer.produce(topic, value, str(index))
                    break
                except BufferError:
                    producer.poll(0.01)
        assert producer.flush(120) == 0

    def count_records(self, topic):
        """Return the sum of the topic's end offsets."""
        latest = confluent_kafka.admin.OffsetSpec.latest()
        request = {confluent_kafka.TopicPartition(topic, number): latest for number in range(Settings().partitions)}
        while True:
            try:
                return sum(future.result().offset for future in self._admin.list_offsets(request).values())
            except confluent_kafka.KafkaException as error:  # a new topic has no leader at first
                if error.args[0].name() not in ("NOT_LEADER_FOR_PARTITION", "UNKNOWN_LEADER_EPOCH"):
                    raise

    def delete_topics(self, *topics):
        for future in self._admin.delete_topics(list(topics)).values():
            future.result()


@contextmanager
def open_bench():
    print(describe_machine(), flush=True)
    with run_local_services(kafka_properties={"log.segment.delete.delay.ms": 0}) as services:
        yield Bench(services)


def build_settings(variables):
    return Settings.load({}, **{name: str(value) for name, value in variables.items()})


def get_cpu_seconds(process):
    """Return the CPU seconds so far, in user and kernel mode, over all threads and child processes."""
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def get_peak_megabytes(process):
    """Return the process's peak resident memory as Linux reports it, or 0 once it has exited."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def describe_machine():
    load = psutil.getloadavg()[0]
    return f"{psutil.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, load {load:.1f}"
