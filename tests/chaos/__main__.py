"""The long fault run: `python -m tests.chaos`. Exits with 1 if anything was lost or wrong."""

import shutil
import sys
import tempfile
import time
from collections import Counter

import click

from stream_app.local.processes import ProcessGroup
from tests.chaos import faults
from tests.chaos.harness import ChaosHarness


def run_faults(seed, brokers, fault_count, search_count, first_rounds, *, redis_cluster):
    injected, started = Counter(), time.monotonic()
    with ProcessGroup() as group:
        harness = ChaosHarness(group, seed, brokers=brokers, redis_cluster=redis_cluster)
        try:
            while first_rounds or injected.total() < fault_count or harness.load.sent < search_count:
                selected = first_rounds.pop(0) if first_rounds else faults.sample_round(harness)
                names = [fault.__name__ for fault in selected]
                injected.update(names)
                progress = f"{time.monotonic() - started:5.0f} s {harness.load.sent:9,} searches"
                print(f"{progress} {injected.total():4} faults  {' + '.join(names)}", flush=True)
                harness.inject_faults(selected, harness.random.uniform(1, 4))
            errors = harness.finish()
        finally:
            log_directory = tempfile.mkdtemp(prefix="chaos-logs-")
            for log in [*harness.logs, *(broker.log_path for broker in harness.brokers)]:
                shutil.copy(log, f"{log_directory}/{log.parent.name}-{log.name}")
            print(f"The logs are in {log_directory}")
    print(f"{brokers} broker(s), seed {seed}: {injected.total()} faults {dict(injected)}\n{dict(harness.counts)}")
    for name, seconds in harness.seconds.items():
        print(f"{name}: at most {max(seconds):.1f} s in {len(seconds)} times")
    print(f"Errors: {dict(errors) or 'none'}\n", flush=True)
    return errors


@click.command()
@click.option("--seed", default=1)
@click.option("--faults", "fault_count", default=200)
@click.option("--searches", default=1_000_000)
@click.option("--quick", is_flag=True, help="Run for a few minutes: one broker, a Redis Cluster and ten fixed rounds.")
def main(seed, fault_count, searches, quick):
    """Inject a quarter of the faults with three brokers and a Redis Cluster, and the rest with one of each."""
    rounds = [
        [faults.fail_over_redis],
        [faults.throttle_workers],
        [faults.exceed_request_limit],
        [faults.send_invalid_header_names],
        [faults.send_compressed_batches],
    ]
    if quick:
        rounds += [
            [faults.kill_worker_and_measure_failover],
            [faults.fail_over_redis, faults.exceed_request_limit, faults.terminate_worker],
            [faults.send_invalid_header_names, faults.kill_brokers],
            [faults.refuse_rankings, faults.freeze_worker],
            [faults.recreate_topic, faults.send_transactions, faults.raise_in_ranker],
        ]
        sys.exit(bool(run_faults(seed, 1, 0, 0, rounds, redis_cluster=True)))
    rounds.append([faults.kill_leader])
    errors = run_faults(seed, 3, fault_count * 0.25, searches * 0.25, rounds, redis_cluster=True)
    rounds = [[faults.refuse_rankings_until_health_fails], [faults.stop_brokers_for_three_minutes]]
    errors += run_faults(seed + 1, 1, fault_count * 0.75, searches * 0.75, rounds, redis_cluster=False)
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
