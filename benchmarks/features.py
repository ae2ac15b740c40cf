"""What each optional feature adds to a rank worker's CPU time: `python -m benchmarks.features`."""

import statistics

import click

from benchmarks.harness import Workload, build_settings, open_bench
from stream_app.messages.codecs import get_codec
from stream_app.messages.message_builder import build_outcome_messages

WORKLOADS = [
    Workload(),
    Workload(features=("rules",)),
    Workload(features=("three policies",)),
    Workload(format="msgpack"),
    Workload(features=("transform",)),
    Workload(features=("catalog",)),
    Workload(features=("catalog", "history")),
]
_HISTORY_SEARCHES = 20_000


def publish_earlier_outcomes(bench, workload, settings):
    """Give each user about 14 outcomes that precede all of the workload's searches."""
    log = workload.create_marketplace(seed=2).generate_log(_HISTORY_SEARCHES)
    log.batch.timestamps -= log.batch.timestamps[-1] - log.batch.timestamps[0] + 1
    encode = get_codec(workload.format).create_encoder(workload.definition, "outcome")
    values = list(map(encode, build_outcome_messages(workload.definition, log, shown=False)))
    bench.fill_topic(settings.topics.outcomes, values, len(values))


def measure_workload(bench, workload, backlog, seconds):
    variables = bench.create_installation(workload, topic_searches=backlog[0])
    settings = build_settings(variables)
    if "history" in workload.features:
        publish_earlier_outcomes(bench, workload, settings)
    with bench.run_contender("juggler", workload, variables) as process:
        cost = bench.measure_cpu_cost(process, settings.topics.ranked, backlog[1], seconds)
    bench.delete_topics(settings.topics.ranked, settings.topics.served)
    return cost


@click.command()
@click.option("--rounds", default=3, show_default=True)
@click.option("--seconds", default=1.5, show_default=True, help="The length of each turn.")
def main(rounds, seconds):
    with open_bench() as bench:
        backlogs, costs = {}, {workload: [] for workload in WORKLOADS}
        for _ in range(rounds):
            for workload in WORKLOADS:
                message_shape = workload.format, "catalog" in workload.features
                if message_shape not in backlogs:
                    backlogs[message_shape] = bench.create_backlog(workload)
                costs[workload].append(measure_workload(bench, workload, backlogs[message_shape], seconds))
        base_cost = statistics.median(costs[WORKLOADS[0]])
        for workload, values in costs.items():
            median = statistics.median(values)
            extremes = f"{min(values):.1f} to {max(values):.1f}"
            print(f"{workload!s:<45}{median:7.1f} µs ({extremes}), {median / base_cost - 1:+.0%}")


if __name__ == "__main__":
    main()
