"""The CPU cost of `POST /rank` against that of the Kafka path: `python -m benchmarks.http_rank`."""

import asyncio
import itertools
import re
import time
from urllib.parse import urlsplit

import click
import numpy as np
import psutil
import uvloop

from benchmarks.harness import Workload, get_cpu_seconds, open_bench
from benchmarks.stream import run_turn

WORKLOAD = Workload()
_WARM_UP_SECONDS = 1.5  # also exhausts the journal sampler's burst, which the Kafka path has passed too


async def call_repeatedly(url, bodies, caller_count, seconds):
    """Let each caller post `bodies` in a closed loop on its own connection. Return every request's latency."""
    requests = itertools.cycle(
        [
            b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            for body in bodies
        ]
    )
    latencies, deadline = [], time.perf_counter() + seconds

    async def run_caller():
        reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
        while (started := time.perf_counter()) < deadline:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200") and b'"arm"' in body, head + body
            latencies.append(time.perf_counter() - started)
        writer.close()

    await asyncio.gather(*(run_caller() for _ in range(caller_count)))
    return latencies


@click.command()
@click.option("--seconds", default=3.0, show_default=True, help="The length of each measurement.")
def main(seconds):
    with open_bench() as bench:
        kafka_cost, _ = run_turn(bench, "juggler", WORKLOAD, bench.create_backlog(WORKLOAD), seconds)
        print(f"{'Kafka':<28}{kafka_cost:7.1f} µs per search", flush=True)
        worker = bench.start_worker(WORKLOAD, bench.create_installation(WORKLOAD)).wait_ready()
        process, searches = psutil.Process(worker.process.pid), WORKLOAD.get_encoded_searches()
        uvloop.run(call_repeatedly(worker.url, searches, 32, _WARM_UP_SECONDS))
        for caller_count, list_length in ((1, 1), (8, 1), (32, 1), (1, 100)):
            lists = (b"[%s]" % b",".join(chunk) for chunk in itertools.batched(searches, list_length, strict=True))
            bodies = searches if list_length == 1 else list(lists)
            cpu_before = get_cpu_seconds(process)
            latencies = uvloop.run(call_repeatedly(worker.url, bodies, caller_count, seconds))
            cost = (get_cpu_seconds(process) - cpu_before) / (len(latencies) * list_length) * 1e6
            p50, p99 = np.percentile(latencies, [50, 99]) * 1000
            print(
                f"{f'{caller_count} callers, {list_length} per request':<28}{cost:7.1f} µs per search, "
                f"{cost / kafka_cost:.2f} × Kafka, p50 {p50:.2f} ms, p99 {p99:.2f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
