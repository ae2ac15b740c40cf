"""Measures the learning loop on real Kafka and Redis: `python -m benchmarks.loop --help`."""

import dataclasses
import json
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import click
import numpy as np
import psutil

from stream_app.client.replay import replay_log
from stream_app.config.definition_loader import load_definition
from stream_app.config.settings import Settings
from stream_app.datasets.log_reader import read_log
from stream_app.feedback.publishing import load_active_model, publish_model
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.processes import ProcessGroup
from stream_app.local.services import Redis, run_local_services
from stream_app.local.shop_simulator import Shop, build_shop_toml
from stream_app.messages.message_builder import build_search_messages
from stream_app.ranking.ranker import Ranker
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.lift_reports import read_exploration
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingStore
from stream_app.storage.served_record import SERVED_RECORD_FORMAT
from stream_app.training.pipeline import train_model
from tests.support.closed_loop import ClosedLoop, wait_until_finalized
from tests.support.journals import HOTELS, extract_outcomes, finalize_journal, make_fixed_model, make_served_records
from tests.support.live_traffic import count_searches_until_rollback, iter_experiment_results
from tests.support.services import Worker, produce_messages, read_topic, wait_until

_CHUNK_SEARCHES = 500


@contextmanager
def open_installation():
    """Yield the settings of an empty installation with its own Redis, and a function that starts a worker on it."""
    with ExitStack() as stack:
        group, kafka = stack.enter_context(ProcessGroup()), click.get_current_context().find_root().params["kafka"]
        if kafka:
            redis = Redis(group)
            redis.start()
        else:
            services = stack.enter_context(run_local_services())
            kafka, redis = services.kafka.address, services.redis
        variables = {
            "kafka": kafka,
            "redis": redis.url,
            "prefix": f"b{uuid.uuid4().hex[:8]}",
            "state_dir": group.directory,
        }
        workers = stack.enter_context(ProcessGroup())  # they stop before the services do

        def start_worker(*flags, definition="hotels", **overrides):
            return Worker(workers, definition, *flags, **variables, **overrides).wait_ready()

        yield Settings(**variables), start_worker


def get_cpu_seconds(process):
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def retrain_and_wait(store):
    retraining_store = RetrainingStore(store)
    return retraining_store.wait_for_result(retraining_store.request_retraining(), 1200)


@click.group()
@click.option("--kafka", help="A running broker to use, instead of starting one.")
def main(kafka):
    """Each command prints what it measured."""


@main.command("cold-start")
@click.option("--seed", default=0)
@click.option("--searches", "max_searches", default=80_000)
@click.option("--every", "retrain_interval", default=10_000, help="Searches between retrainings.")
def measure_cold_start(seed, max_searches, retrain_interval):
    """A worker with default settings in a shop whose log has only an order: exploration, promotion and true gains."""
    shop = Shop(seed)
    definition, test_searches = shop.definition, Shop(seed + 1000).generate_searches(20_000)
    with open_installation() as (settings, start_worker):
        (settings.state_dir / "shop.toml").write_text(build_shop_toml())
        start_worker(definition=settings.state_dir / "shop.toml", outcome_wait="10s", retrain_every=0)
        store = RedisStore(settings)
        with ClosedLoop.open(settings, shop) as loop:
            for search_count in range(retrain_interval, max_searches + 1, retrain_interval):
                arms, changes = Counter(), []
                for _ in range(retrain_interval // _CHUNK_SEARCHES):
                    searches, rankings, order = loop.serve_searches(_CHUNK_SEARCHES)
                    arms.update(ranking["arm"] for ranking in rankings)
                    changes.append(shop.compute_true_changes(searches, order)["conversion"])
                wait_until_finalized(Journal(store), search_count, 600)
                print(f"{search_count:,} searches; arms {dict(arms)}; true conversion {np.mean(changes):+.2f}%")
                print(f"  {retrain_and_wait(store)}")
                if model := load_active_model(settings, definition):
                    order = Ranker(definition, model).rank_batch(test_searches.batch).order
                    true_changes = shop.compute_true_changes(test_searches, order)
                    print(
                        "  active model: true margin {margin:+.1f}%, conversion {conversion:+.1f}%".format(
                            **true_changes
                        )
                    )
                print(f"  exploring: {read_exploration(store, definition).active}", flush=True)
                time.sleep(1)  # the worker polls the registry


@main.command("bot")
@click.option("--runs", "run_count", default=10)
def measure_bot_delay(run_count):
    """Searches until a model that loses 20% of bookings is rolled back, with and without a bot. Needs no services."""
    for description, options in {
        "no bot": {},
        "a bot with 10% of searches in the model's arm": {"bot_fraction": 0.1},
        "the same in the holdback": {"bot_fraction": 0.1, "bot_in_holdback": True},
        "a bot with 2% that never books, in the holdback": {
            "bot_fraction": 0.02,
            "bot_in_holdback": True,
            "bot_bookings": 0,
        },
    }.items():
        counts = [count_searches_until_rollback(seed, step=2000, **options) for seed in range(run_count)]
        print(f"{description}: mean {np.mean(counts):,.0f}, at most {max(counts):,}")


@main.command("aa")
@click.option("--runs", "run_count", default=200)
@click.option("--looks", "look_count", default=50)
def measure_false_winners(run_count, look_count):
    """Experiments between two equal policies, read after every 1,000 searches. Needs no services."""
    runs = [list(iter_experiment_results(seed, look_count=look_count)) for seed in range(run_count)]
    winner_count = sum(any(result.winner for result in run) for run in runs)
    any_metric_count = sum(any(result.winners_by_metric for result in run) for run in runs)
    print(f"{winner_count} of {run_count} runs ever declared a winner, and {any_metric_count} a leader on any metric")


@main.command("swaps")
@click.option("--swaps", "swap_count", default=100)
def measure_swaps(swap_count):
    """Model swaps on two workers under load: their delay, and a check of every ranking."""
    models = [make_fixed_model(weight) for weight in (0.5, 1.5)]
    log = Marketplace(items=30).generate_log(200 * swap_count)
    with open_installation() as (settings, start_worker), ThreadPoolExecutor() as pool:
        workers, delays = [start_worker("--role", "rank", holdback=0) for _ in range(2)], []
        replay = pool.submit(run_coroutine, replay_log(settings, HOTELS, log, rate=400))
        for version in range(1, swap_count + 1):
            started_at = time.monotonic()
            publish_model(settings, models[version % 2])
            wait_until(
                lambda name=str(version): {worker.get_status()["worker"]["model"] for worker in workers} == {name}
            )
            delays.append(time.monotonic() - started_at)
        replay.result()
        rankings = [json.loads(message.value()) for message in read_topic(settings, settings.topics.ranked, len(log))]
    searches = {search["search_id"]: search for search in build_search_messages(HOTELS, log.batch)}
    assert {ranking["search_id"] for ranking in rankings} == searches.keys()
    rankers = {str(version): Ranker(HOTELS, models[version % 2], str(version)) for version in range(1, swap_count + 1)}
    rankers[None] = Ranker(HOTELS)
    wrong_count = sum(ranking != rankers[ranking["model"]].rank(searches[ranking["search_id"]]) for ranking in rankings)
    print(f"both workers swapped after {np.median(delays):.2f} s (median), {max(delays):.2f} s (worst)")
    print(
        f"{len(rankings):,} rankings by {len({ranking['model'] for ranking in rankings})} models, {wrong_count} wrong"
    )


@main.command("journal")
@click.option("--searches", "search_count", default=40_000)
def measure_journal_cost(search_count):
    """CPU time a search to store it with its outcomes, and to add it to live lift."""
    log, model = Marketplace(items=30).generate_log(search_count), make_fixed_model(1.0)
    outcomes = [
        {"search_id": each.search_id, "item_id": each.item_id, "type": each.type} for each in extract_outcomes(log)
    ]
    with open_installation() as (settings, start_worker):
        ranker, journal = (
            Ranker(HOTELS, model, str(publish_model(settings, model).version)),
            Journal(RedisStore(settings)),
        )
        worker = psutil.Process(start_worker("--role", "learn", outcome_wait="1s").process.pid)
        with journal.store.open_client() as client:
            redis = psutil.Process(client.info()["process_id"])
        warm_up_batch = Marketplace(1, items=30).generate_searches(10).batch
        produce_messages(
            settings,
            settings.topics.served,
            map(SERVED_RECORD_FORMAT.encode, make_served_records(warm_up_batch, ranker)[0]),
        )
        wait_until_finalized(journal, 10)
        records = make_served_records(log.batch, ranker)[0]
        start_times = np.array([get_cpu_seconds(worker), get_cpu_seconds(redis)])
        produce_messages(settings, settings.topics.served, map(SERVED_RECORD_FORMAT.encode, records))
        produce_messages(settings, settings.topics.outcomes, outcomes)
        wait_until_finalized(journal, search_count + 10, 600)
        worker_time, redis_time = ([get_cpu_seconds(worker), get_cpu_seconds(redis)] - start_times) / search_count * 1e6
    print(
        f"{len(outcomes) / search_count:.1f} outcomes a search: worker {worker_time:.0f} µs, Redis {redis_time:.0f} µs"
    )


@main.command("size")
def measure_journal_size():
    """Bytes a search in Redis, indexes and outcomes included."""
    with open_installation() as (settings, _):
        for item_count in (10, 30, 100):
            journal = Journal(RedisStore(dataclasses.replace(settings, prefix=f"n{item_count}")))
            log = Marketplace(items=item_count).generate_log(10_000)
            records = make_served_records(log.batch)[0]
            with journal.store.open_client() as client:
                used_before = client.info("memory")["used_memory"]
                journal.add_searches(records)
                journal.add_outcomes(extract_outcomes(log), time.time())
                finalize_journal(journal.store, journal)
                client.close()  # frees its buffers in Redis
                used_bytes = (client.info("memory")["used_memory"] - used_before) / len(log)
            started_at = time.process_time()
            read_sample(journal, HOTELS)
            print(
                f"{item_count} items: {used_bytes:,.0f} B in Redis, "
                f"{journal.get_state().bytes / len(log):,.0f} B counted, "
                f"{len(SERVED_RECORD_FORMAT.encode(records[0])):,} B in Kafka; "
                f"read in {(time.process_time() - started_at) / len(log) * 1e6:.0f} µs"
            )


@main.command("replay")
@click.argument("source", metavar="DEF")
@click.argument("path", metavar="LOG")
def compare_replay(source, path):
    """A log replayed through the topics and trained from the journal, beside the same log trained from its file."""
    definition = load_definition(source)
    log = read_log(definition, path)
    with open_installation() as (settings, start_worker):
        start_worker(definition=source, outcome_wait="1s", promote="manual")
        run_coroutine(replay_log(settings, definition, log))
        store = RedisStore(settings)
        wait_until_finalized(Journal(store), len(log))
        result = retrain_and_wait(store)
        print(result)
        entry = ModelRegistry(store).read_index().get_entry(result.version)
    model = train_model(definition, log)
    print(f"digests: {entry.digest} from the journal, {model.digest} from the file")
    for journal_delta, file_delta in zip(entry.gate_result.deltas, model.gate_result.deltas, strict=True):
        print(f"{journal_delta.metric:<14} gain {journal_delta.gain:+6.1f} (journal), {file_delta.gain:+6.1f} (file)")


if __name__ == "__main__":
    main()
