"""Loading a large catalog, and the delay of an update: `python -m benchmarks.catalog`."""

import itertools
import json
import time

import click
import confluent_kafka
import msgspec
import numpy as np
import psutil

from benchmarks.harness import Workload, build_settings, get_cpu_seconds, get_peak_megabytes, open_bench
from stream_app.config.definition_loader import read_presets
from tests.support.services import Worker, wait_until

_UPDATE_COUNT = 20


def generate_catalog(item_count):
    """Yield encoded catalog messages with all 13 item fields of the hotels preset, each with a distinct id."""
    batch_items = [item for value in Workload().get_encoded_searches()[:300] for item in json.loads(value)["items"]]
    for number, item in zip(range(item_count), itertools.cycle(batch_items)):
        yield msgspec.json.encode(item | {"id": f"item-{number:08}"})


def measure_update_delay(worker, producer, topic, utility):
    """Return the seconds from producing a new `utility` for one item until a ranking's score shows it."""
    search, started = {"search_id": "probe", "items": ["item-00000000"]}, time.monotonic()
    producer.produce(topic, json.dumps({"id": "item-00000000", "utility": utility}), "0")
    producer.flush()
    while json.loads(worker.request("/rank?journal=false", search)[1])["scores"] != [utility]:
        assert time.monotonic() < started + 30, "the update did not reach a ranking"
    return time.monotonic() - started


@click.command()
@click.option("--items", "item_count", default=1_000_000, show_default=True)
def main(item_count):
    with open_bench() as bench:
        variables = bench.create_installation(Workload())
        topic, path = build_settings(variables).topics.catalog, bench.group.directory / "catalog.toml"
        path.write_text(f"{read_presets()['hotels']}\n[catalog]\nfields = {list(Workload().definition.items)}\n")
        bench.fill_topic(topic, generate_catalog(item_count), item_count)
        started = time.monotonic()
        worker = Worker(bench.group, path, "--role", "rank", **variables).wait_ready(600)
        seconds, process = time.monotonic() - started, psutil.Process(worker.process.pid)
        print(
            f"{item_count:,} items: ready {seconds:.1f} s after the start, {get_cpu_seconds(process):.1f} CPU s, "
            f"peak {get_peak_megabytes(process):.0f} MB for the whole worker"
        )
        wait_until(lambda: worker.get_status()["worker"]["catalog"]["item_count"] == item_count)
        producer = confluent_kafka.Producer(bench.client_config | {"linger.ms": 0})
        delays = [measure_update_delay(worker, producer, topic, 100.0 + index) for index in range(_UPDATE_COUNT)]
        print(f"an update is in rankings after {np.median(delays) * 1000:.0f} ms, at most {max(delays) * 1000:.0f} ms")
        bench.delete_topics(topic)


if __name__ == "__main__":
    main()
