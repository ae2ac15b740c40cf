"""Juggler and its peers on a backlog, in CPU time per search: `python -m benchmarks.stream`."""

import dataclasses
import statistics

import click
import msgspec

from benchmarks.harness import WARM_UP_SEARCHES, Workload, build_settings, open_bench
from tests.support.services import read_topic

CONTENDERS = ("juggler", "io_baseline", "quix", "quix_batched", "stock_faust")
CATALOG_CONTENDER = "juggler, catalog"
WORKLOADS = [Workload(30, 10), Workload(100, 30)]
_COMPARED_RANKINGS = 2000


def check_agreement(name, rankings, juggler_rankings):
    """Assert that contender `name` ranks as Juggler's model arm does, and return the number of searches compared."""
    normalize = sorted if name in ("io_baseline", CATALOG_CONTENDER) else list  # these two have other orders
    keys = [key for key in rankings.keys() & juggler_rankings.keys() if juggler_rankings[key]["arm"] == "model"]
    differing = [key for key in keys if normalize(rankings[key]["items"]) != normalize(juggler_rankings[key]["items"])]
    assert keys and not differing, f"{name} disagrees on {len(differing)} of {len(keys)} searches: {differing[:5]}"
    return len(keys)


def run_turn(bench, name, workload, backlog, seconds, ranking_count=_COMPARED_RANKINGS):
    """Let contender `name` read `backlog` from its start. Return its CPU µs per search, and some rankings by key."""
    variables = bench.create_installation(workload, topic_searches=backlog[0])
    settings = build_settings(variables)
    warm_up_count = 500 if name in ("quix", "stock_faust") else WARM_UP_SEARCHES
    with bench.run_contender(name, workload, variables) as process:
        cost = bench.measure_cpu_cost(process, settings.topics.ranked, backlog[1], seconds, warm_up_count)
    records = read_topic(
        settings, settings.topics.ranked, min(ranking_count, bench.count_records(settings.topics.ranked))
    )
    rankings = {record.key(): getattr(msgspec, workload.format).decode(record.value()) for record in records}
    bench.delete_topics(settings.topics.ranked, settings.topics.served)
    if name == "juggler":
        model_count = sum(ranking["arm"] == "model" for ranking in rankings.values())
        assert model_count > 0.85 * len(rankings), f"the model ranked only {model_count} of {len(rankings)} searches"
    return cost, rankings


def compare_contenders(bench, workload, contenders, rounds, seconds):
    catalog_workload = dataclasses.replace(workload, features=("catalog",))
    backlogs = {variant: bench.create_backlog(variant) for variant in (workload, catalog_workload)}
    turns = {name: (name, workload) for name in contenders} | {CATALOG_CONTENDER: ("juggler", catalog_workload)}
    costs, rankings = {label: [] for label in turns}, {}
    for round_index in range(rounds):
        for label, (name, variant) in turns.items():
            if name != "stock_faust" or not round_index:  # it is too far behind for its noise to matter
                ranking_count = 40_000 if label == "juggler" and not round_index else _COMPARED_RANKINGS
                cost, turn_rankings = run_turn(bench, name, variant, backlogs[variant], seconds, ranking_count)
                costs[label].append(cost)
                rankings.setdefault(label, turn_rankings)
    bench.delete_topics(*(topic for topic, _ in backlogs.values()))

    sizes = [statistics.mean(map(len, variant.get_encoded_searches())) for variant in backlogs]
    print(f"\n{workload}: {sizes[0]:,.0f} bytes per search, or {sizes[1]:,.0f} with the catalog")
    medians = {label: statistics.median(values) for label, values in costs.items()}
    for label, median in medians.items():
        compared_count = check_agreement(label, rankings[label], rankings["juggler"])
        print(
            f"  {label:<17}{median:7.1f} µs ({min(costs[label]):.1f} to {max(costs[label]):.1f}), "
            f"{median / medians['io_baseline']:5.2f} × baseline, {median / medians['juggler']:5.2f} × Juggler, "
            f"agrees on {compared_count:,}",
            flush=True,
        )


@click.command()
@click.option("--rounds", default=3, show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="The length of each contender's turn.")
@click.option("--workloads", default=len(WORKLOADS), show_default=True, help="Run only the first few.")
@click.option("--skip", multiple=True, type=click.Choice(CONTENDERS[2:]), help="Leave out a peer.")
def main(rounds, seconds, workloads, skip):
    with open_bench() as bench:
        for workload in WORKLOADS[:workloads]:
            compare_contenders(bench, workload, [name for name in CONTENDERS if name not in skip], rounds, seconds)


if __name__ == "__main__":
    main()
