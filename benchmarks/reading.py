"""CPU time of reading logs, and of transforms. Run it as `python -m benchmarks.reading [SEARCH_COUNT]`."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import psutil

from stream_app.datasets.log_reader import read_log
from stream_app.datasets.log_writer import write_log
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.message_builder import build_search_messages
from stream_app.messages.search_decoder import SearchDecoder

ITEM_COUNT = 30
TRANSFORMS = {
    "no transform": {},
    "identity transform": {"searches": "."},
    "transform of each item": {"searches": ".items |= map(del(.id) + {id: .id})"},
}


def measure_cpu_seconds(run: Callable[[], object]) -> float:
    """Return the least CPU time of 3 calls of `run`, in this process and its children."""

    def get_cpu_time() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    durations = []
    for _ in range(3):
        start = get_cpu_time()
        run()
        durations.append(get_cpu_time() - start)
    return min(durations)


def main(search_count: int) -> None:
    marketplace = Marketplace()
    definition, log = marketplace.definition, marketplace.generate_log(search_count)
    with tempfile.TemporaryDirectory() as directory:
        for name in ("log.parquet", "log.csv", "log.jsonl"):
            write_log(definition, log, Path(directory, name))
            seconds = measure_cpu_seconds(partial(read_log, definition, Path(directory, name)))
            print(f"{name}: {seconds / len(log.positions) * 1e6:.2f} µs an item")
    messages = build_search_messages(definition, log.batch.slice(0, 500))
    records = [msgspec.json.encode(message | {"items": message["items"][:ITEM_COUNT]}) for message in messages]
    for label, transforms in TRANSFORMS.items():
        decoder = SearchDecoder(msgspec.structs.replace(definition, transforms=transforms))
        seconds = measure_cpu_seconds(partial(decoder.decode, records))
        print(f"{label}: {seconds / len(records) * 1e6:.0f} µs a search of {len(records[0]):,} bytes")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
