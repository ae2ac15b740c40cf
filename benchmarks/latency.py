"""Latency under open-loop load: `python -m benchmarks.latency`.

A latency counts from when a search was due to be sent, so a stall shows in every search that it delays.
"""

import http.client
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import click
import confluent_kafka
import numpy as np

from benchmarks.harness import Workload, build_settings, get_cpu_seconds, open_bench
from benchmarks.stream import run_turn
from stream_app.feedback.publishing import publish_model
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingStore
from tests.support.journals import extract_outcomes, make_served_records
from tests.support.services import wait_until

WORKLOAD = Workload()
LOW_RATE = 200
WARM_UP_SECONDS = 2


def measure_stream_latencies(client_config, settings, values, rate, seconds):
    """Return the seconds from produce to consume, for each search after the warm-up."""
    producer = confluent_kafka.Producer(client_config | {"linger.ms": 0 if rate <= 1000 else 2})  # spares the broker
    consumer = confluent_kafka.Consumer(client_config | {"group.id": "latency", "fetch.wait.max.ms": 50})
    partitions = [confluent_kafka.TopicPartition(settings.topics.ranked, n) for n in range(settings.partitions)]
    for partition in partitions:
        partition.offset = consumer.get_watermark_offsets(partition)[1]
    consumer.assign(partitions)
    producer.list_topics(settings.topics.searches)
    topic, count = settings.topics.searches, int(rate * (WARM_UP_SECONDS + seconds))
    latencies, sent_count, started = [], 0, time.monotonic()
    while len(latencies) < count:
        now = time.monotonic()
        assert now < started + seconds + 60, f"{len(latencies)} of {count} rankings arrived"
        while sent_count < count and (due := started + sent_count / rate) <= now:
            producer.produce(topic, values[sent_count % len(values)], repr(due))
            sent_count += 1
        producer.poll(0)
        if first := consumer.poll(max(0.001, due - now)):  # librdkafka waits in whole milliseconds
            rankings, now = [first, *consumer.consume(1000, 0)], time.monotonic()
            latencies += [now - float(ranking.key()) for ranking in rankings]
    consumer.close()
    producer.flush()
    return latencies[int(rate * WARM_UP_SECONDS) :]


def measure_http_latencies(url, values, rate, seconds):
    """Return the latency of each `POST /rank` after the warm-up, over one connection."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    latencies, started = [], time.monotonic()
    for index in range(rate * (WARM_UP_SECONDS + seconds)):
        due = started + index / rate
        time.sleep(max(0, due - time.monotonic()))
        connection.request("POST", "/rank", values[index % len(values)])
        response = connection.getresponse()
        assert response.read() and response.status == 200
        latencies.append(time.monotonic() - due)
    return latencies[rate * WARM_UP_SECONDS :]


def print_percentiles(name, rate, latencies, remark=""):
    p50, p99, maximum = np.percentile(latencies, [50, 99, 100]) * 1000
    print(f"{name:<24}{rate:>7,}/s  p50 {p50:6.2f}  p99 {p99:6.2f}  max {maximum:6.1f} ms  {remark}", flush=True)


def measure_capacity(bench):
    """Return the searches per CPU second of a worker on a backlog."""
    backlog = bench.create_backlog(WORKLOAD)
    cost, _ = run_turn(bench, "juggler", WORKLOAD, backlog, 2)
    bench.delete_topics(backlog[0])
    return 1e6 / cost


def compare_with_baseline(bench, rates, seconds):
    values = WORKLOAD.get_encoded_searches()
    for name in ("io_baseline", "juggler"):
        variables = bench.create_installation(WORKLOAD)
        settings = build_settings(variables)
        with bench.run_contender(name, WORKLOAD, variables) as process:
            bench.fill_topic(settings.topics.searches, values, 1)
            wait_until(lambda topic=settings.topics.ranked: bench.count_records(topic), 60)
            # Warms the broker's JIT compiler, and exhausts the journal sampler's burst.
            measure_stream_latencies(bench.client_config, settings, values, 2000, 6 if name == "io_baseline" else 2)
            for rate in rates:
                cpu_before = get_cpu_seconds(process)
                latencies = measure_stream_latencies(bench.client_config, settings, values, rate, seconds)
                utilization = (get_cpu_seconds(process) - cpu_before) / (seconds + WARM_UP_SECONDS)
                print_percentiles(name, rate, latencies, f"{utilization:.0%} of a core")
        bench.delete_topics(settings.topics.searches, settings.topics.ranked, settings.topics.served)


def measure_while_learning(bench, seconds):
    """One worker with both roles: over HTTP, at rest, with a swap each second, and retraining continuously."""
    variables = bench.create_installation(WORKLOAD)
    settings, values = build_settings(variables), WORKLOAD.get_encoded_searches()
    store, log = RedisStore(settings), WORKLOAD.create_marketplace(3).generate_log(20_000)
    models = [WORKLOAD.get_model(1), WORKLOAD.get_model(2)]
    Journal(store).add_searches(make_served_records(log.batch, received=time.time() - 3600)[0])
    Journal(store).add_outcomes(extract_outcomes(log), time.time())
    worker = bench.start_worker(WORKLOAD, variables, "all").wait_ready()
    wait_until(lambda: Journal(store).get_state().searches == len(log), 60)

    def swap_model():
        models.reverse()
        publish_model(settings, models[0])
        time.sleep(1)

    def retrain_model():
        retraining = RetrainingStore(store)
        assert retraining.wait_for_result(retraining.request_retraining(), 600)

    print_percentiles("POST /rank", LOW_RATE, measure_http_latencies(worker.url, values, LOW_RATE, seconds))
    disturbances = {"both roles": lambda: time.sleep(1), "swapping": swap_model, "retraining": retrain_model}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for name, disturb in disturbances.items():
            future = executor.submit(measure_stream_latencies, bench.client_config, settings, values, LOW_RATE, seconds)
            while not future.done():
                disturb()
            print_percentiles(name, LOW_RATE, future.result())
    worker.stop()


@click.command()
@click.option("--seconds", default=10, show_default=True, help="The length of each measurement.")
@click.option("--rate", type=int, help="The high rate, in searches per second. By default, half of the capacity.")
@click.option("--learning/--no-learning", default=True, help="Also measure a worker with both roles.")
def main(seconds, rate, learning):
    with open_bench() as bench:
        compare_with_baseline(bench, (LOW_RATE, rate or int(measure_capacity(bench) / 2)), seconds)
        if learning:
            measure_while_learning(bench, seconds)


if __name__ == "__main__":
    main()
