"""A worker's start-up time, long lists, and its memory and journal on a backlog: `python -m benchmarks.worker`."""

import statistics
import time

import click
import numpy as np
import psutil

from benchmarks.harness import Workload, build_settings, get_cpu_seconds, get_peak_megabytes, open_bench
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore
from tests.support.services import wait_until

WORKLOAD = Workload()
_CHUNK_SEARCHES = 10_000


def measure_start_up(bench):
    durations = []
    for _ in range(3):
        worker = bench.start_worker(WORKLOAD, bench.create_installation(WORKLOAD))
        started = time.monotonic()
        worker.wait_ready()
        durations.append(time.monotonic() - started)
        worker.stop()
    print(f"ready after {statistics.median(durations):.1f} s")


def measure_long_lists(bench):
    for item_count in (30, 1000, 5000):
        workload = Workload(item_count)
        topic, search_count = bench.create_backlog(workload)
        variables = bench.create_installation(workload, topic_searches=topic)
        topics = build_settings(variables).topics
        with bench.run_contender("juggler", workload, variables) as process:
            cost = bench.measure_cpu_cost(process, topics.ranked, search_count, 3)
            peak = get_peak_megabytes(process)
        print(f"{item_count:,} items: {cost / item_count:.2f} µs per item, peak {peak:.0f} MB", flush=True)
        bench.delete_topics(topic, topics.ranked, topics.served)


def measure_journaling(bench, search_count):
    """A rank worker drains distinct searches, while a learn worker stores its sample and all their outcomes."""
    variables, marketplace = bench.create_installation(WORKLOAD), WORKLOAD.create_marketplace()
    settings, definition, outcomes = build_settings(variables), WORKLOAD.definition, []
    encode = get_codec(WORKLOAD.format).create_encoder(definition, "search")
    for _ in range(search_count // _CHUNK_SEARCHES):
        log = marketplace.generate_log(_CHUNK_SEARCHES)
        searches = map(encode, build_search_messages(definition, log.batch, to_encode=True))
        bench.fill_topic(settings.topics.searches, searches, len(log))
        outcomes += map(encode, build_outcome_messages(definition, log, shown=False))
    journal, learner = Journal(RedisStore(settings)), bench.start_worker(WORKLOAD, variables, "learn")
    wait_until(lambda: journal.get_state().watermark, 60)
    ranker = bench.start_worker(WORKLOAD, variables, publish=False).wait_ready()
    processes = [psutil.Process(pid) for pid in (ranker.process.pid, learner.process.pid, bench.redis_pid)]
    started, cpu_before, sent_count = time.time(), np.array([*map(get_cpu_seconds, processes)]), 0
    while sent_count < len(outcomes):  # outcomes follow their searches' rankings
        time.sleep(0.5)
        due_count = len(outcomes) * bench.count_records(settings.topics.ranked) // search_count
        bench.fill_topic(settings.topics.outcomes, outcomes[sent_count:due_count], due_count - sent_count)
        sent_count = due_count
    ended = time.time()
    wait_until(lambda: journal.get_state().watermark > ended, 600)
    costs = (np.array([*map(get_cpu_seconds, processes)]) - cpu_before) / search_count * 1e6
    print(
        f"a backlog of {search_count:,} in {ended - started:.0f} s: {costs[0]:.1f} µs per search, "
        f"peak {get_peak_megabytes(processes[0]):.0f} MB\n"
        f"the journal took {bench.count_records(settings.topics.served):,} searches and {len(outcomes):,} outcomes, "
        f"and finished {time.time() - ended:.1f} s later: agent {costs[1]:.1f} µs and Redis {costs[2]:.1f} µs "
        "per search ranked"
    )


@click.command()
@click.option("--searches", default=200_000, show_default=True, help="The size of the backlog.")
def main(searches):
    with open_bench() as bench:
        measure_start_up(bench)
        measure_long_lists(bench)
        measure_journaling(bench, searches)


if __name__ == "__main__":
    main()
