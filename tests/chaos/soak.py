"""The soak: `python -m tests.chaos.soak`. Exits with 1 if memory grows, or a search is lost."""

import itertools
import statistics
import sys
import time

import click
import confluent_kafka
import msgspec
import psutil

from stream_app.config.settings import Settings
from stream_app.kafka import admin, clients
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.services import run_local_services
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.training.pipeline import train_model
from tests.support.services import Worker, wait_until

BACKLOG = 60_000
RETENTION = {
    "log.retention.bytes": 2**30,
    "log.segment.bytes": 2**27,
    "log.retention.check.interval.ms": 2000,
    "log.segment.delete.delay.ms": 0,
}


class SearchReplayer:
    """Sends a log's searches and outcomes in a cycle, each time with new ids."""

    def __init__(self, settings, definition, log):
        self.sent = 0
        self._topics = settings.topics
        self._producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka, "batch.size": 2**20})
        templates = []
        for index, message in enumerate(build_search_messages(definition, log.batch)):
            outcomes = build_outcome_messages(definition, log.slice(index, index + 1), shown=False)
            templates.append([_encode_without_id(event) for event in (message, *outcomes)])
        self._templates = itertools.cycle(templates)

    def send(self, count):
        for search, *outcomes in itertools.islice(self._templates, count):
            start = b'{"search_id":"%d",' % self.sent
            self._producer.produce(self._topics.searches, start + search, partition=self.sent // 16 % 4)
            for outcome in outcomes:
                self._producer.produce(self._topics.outcomes, start + outcome)
            self.sent += 1
            if self.sent % 5000 == 0:
                self._producer.flush(60)
        assert self._producer.flush(60) == 0


def _encode_without_id(message):
    return msgspec.json.encode({key: value for key, value in message.items() if key != "search_id"})[1:]


@click.command()
@click.option("--minutes", default=30)
def main(minutes):
    """Measure one worker's capacity on a backlog, and then load it with half of that."""
    market = Marketplace(0, items=30)
    with run_local_services(kafka_properties=RETENTION) as services:
        directory = services.group.directory
        train_model(market.definition, market.generate_log(3000)).save(directory / "model")
        variables = {"kafka": services.kafka.address, "redis": services.redis.url, "state_dir": str(directory)}
        variables |= {"outcome_wait": "30s", "retrain_every": "10m", "journal_bytes": "128MB"}
        settings = Settings.load({}, **variables)
        clients.run_coroutine(admin.ensure_topics(settings))
        replayer = SearchReplayer(settings, market.definition, market.generate_log(5000))
        worker = Worker(services.group, "hotels", "--model", directory / "model", **variables).wait_ready()
        process = psutil.Process(worker.process.pid)

        def count_ranked():
            return sum(worker.get_status()["worker"]["searches"].values())

        process.suspend()
        replayer.send(BACKLOG)
        cpu_seconds, started = sum(process.cpu_times()[:2]), time.monotonic()
        process.resume()
        wait_until(lambda: count_ranked() >= BACKLOG, 120)
        rate = int(BACKLOG / (time.monotonic() - started) / 2)
        per_core = BACKLOG / (sum(process.cpu_times()[:2]) - cpu_seconds)
        print(f"Half of capacity is {rate:,} searches a second ({per_core:,.0f} a CPU second).", flush=True)

        learner = max(process.children(), key=lambda child: child.memory_info().rss)
        processes = {"worker": process, "learner": learner, "redis": psutil.Process(services.redis.process.pid)}
        megabytes = {name: [] for name in processes}
        started, before = time.monotonic(), replayer.sent
        for minute in range(1, minutes + 1):
            while (elapsed := time.monotonic() - started) < 60 * minute:
                replayer.send(min(rate, before + int(elapsed * rate) - replayer.sent))
                time.sleep(0.02)
            for name, measured in processes.items():
                megabytes[name].append(round(measured.memory_info().rss / 1e6))
            latest = {name: series[-1] for name, series in megabytes.items()}
            lag = worker.get_status()["worker"]["lag"]
            print(f"{minute:3} min {replayer.sent:11,} searches  lag {lag:6,}  MB {latest}", flush=True)
        wait_until(lambda: count_ranked() >= replayer.sent, 120)
        print(f"All {replayer.sent:,} searches were ranked.\n{worker.log_path.read_text()}")
    third = max(1, minutes // 3)
    growth = {
        name: statistics.median(series[-third:]) / statistics.median(series[-2 * third : -third] or series) - 1
        for name, series in megabytes.items()
    }
    print("From the second third to the last:", {name: f"{fraction:+.1%}" for name, fraction in growth.items()})
    sys.exit(max(growth.values()) > 0.05)


if __name__ == "__main__":
    main()
