"""`juggler experiment`."""

import time

import click

from stream_app.cli.export import definition_option
from stream_app.cli.models import format_time, json_option
from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import print_json, print_line, progress_bar
from stream_app.config.settings import Settings, parse_fraction
from stream_app.errors import JugglerError
lazy from stream_app.cli.status_output import print_lift_table
lazy from stream_app.config.definition import Definition
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.experiment.policy_experiment import HOLDBACK_VARIANT, ExperimentResult, build_experiment
lazy from stream_app.reporting.lift_rows import build_lift_rows
lazy from stream_app.storage.lift_reports import read_experiment, read_segment_experiment
lazy from stream_app.storage.model_registry import ModelRegistry
lazy from stream_app.storage.redis_store import RedisStore


@click.group("experiment")
def command() -> None:
    """Run an A/B test between policies."""


@command.command("start")
@click.argument("name")
@click.argument("assignments", metavar="POLICY=SHARE...", nargs=-1, required=True)
@click.option("--metric", help="The metric that decides the winner. By default, the policies' first outcome objective.")
@definition_option
@with_settings(*REDIS)
def start_experiment(
    name: str, assignments: tuple[str, ...], metric: str | None, source: str | None, settings: Settings
) -> None:
    """Split the re-ranked traffic that matches no route between policies, by user.

    For example: juggler experiment start spring everyone=50% earnings=50%
    """
    registry = ModelRegistry(RedisStore(settings))
    index = registry.read_index()
    current_definition = index.get_deployment().definition  # raises if no worker has run, as with a mistyped prefix
    definition = load_definition(source) if source else current_definition
    experiment = build_experiment(definition, name, _parse_shares(assignments), metric, time.time())
    registry.start_experiment(experiment)
    shares = ", ".join(f"{policy} {fraction:.0%}" for policy, fraction in experiment.shares.items())
    print_line(f"Started the experiment {name}: {shares}. {experiment.metric} decides the winner.")
    for policy in experiment.shares:
        if not index.get_deployment(definition.with_options(policy=policy)).active_version:
            print_line(
                f"The policy {policy} has no model yet, and serves default weights until a retraining promotes one."
            )


@command.command("show")
@click.option("--by", "field", metavar="FIELD", help="Show each value of a context field, from the journal's sample.")
@definition_option
@json_option
@with_settings(*REDIS)
def show_experiment(field: str | None, source: str | None, as_json: bool, settings: Settings) -> None:
    """Compare each policy with the holdback and with the others. The intervals hold however often you look."""
    store = RedisStore(settings)
    definition, result = _read_result(store, source)
    if field is None:
        return print_json(result) if as_json else _print_result(definition, result)
    with progress_bar() as progress:
        results = read_segment_experiment(store, definition, field, progress)
    if as_json:
        return print_json(results)
    print_line(_describe_period(result) + ("" if results else " The journal has none of its searches yet."))
    for label, segment_result in results.items():
        print_line(f"\n{field} = {label}")
        _print_comparisons(definition, segment_result)
    return None


@command.command("stop")
@definition_option
@with_settings(*REDIS)
def stop_experiment(source: str | None, settings: Settings) -> None:
    """End the experiment, and print its result. The default policy then serves its traffic."""
    store = RedisStore(settings)
    ModelRegistry(store).stop_experiment()
    definition, result = _read_result(store, source)
    _print_result(definition, result)
    print_line(f"The policy {definition.policy} serves again. To adopt another, set `policy` in the definition.")


def _parse_shares(assignments: tuple[str, ...]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for assignment in assignments:
        policy, _, fraction = assignment.rpartition("=")
        if policy in shares:
            raise click.BadParameter(f"the policy {policy!r} is named twice")
        try:
            shares[policy] = parse_fraction(fraction if policy else "")
        except ValueError:
            raise click.BadParameter(f"expected POLICY=SHARE, such as everyone=50%, got {assignment!r}") from None
    return shares


def _read_result(store: RedisStore, source: str | None) -> tuple[Definition, ExperimentResult]:
    index = ModelRegistry(store).read_index()
    definition = load_definition(source) if source else index.get_deployment().definition
    if not (result := read_experiment(store, definition, index)):
        raise JugglerError("No experiment has run here. `juggler experiment start` begins one.")
    return definition, result


def _describe_period(result: ExperimentResult) -> str:
    end = f"stopped {format_time(result.stopped_at)} UTC" if result.stopped_at else "running"
    return f"Experiment {result.name}: started {format_time(result.started_at)} UTC, {end}."


def _print_result(definition: Definition, result: ExperimentResult) -> None:
    print_line(_describe_period(result))
    _print_comparisons(definition, result)
    print_line("All intervals hold together with 95% confidence, however often they are read.")


def _print_comparisons(definition: Definition, result: ExperimentResult) -> None:
    print_line("Searches: " + ", ".join(f"{variant} {count:,}" for variant, count in result.searches.items()) + ".")
    for policy, count in result.default_searches.items():
        if count:
            print_line(
                f"Default weights served {count:,} searches of {policy}, for lack of a model. They count as its own."
            )
    for comparison in result.comparisons:
        baseline = "the holdback" if comparison.baseline == HOLDBACK_VARIANT else comparison.baseline
        policy_definition = (
            definition.with_options(policy=comparison.policy)
            if comparison.policy in definition.policies
            else definition
        )
        if rows := build_lift_rows(policy_definition, comparison.lift):
            print_lift_table(f"{comparison.policy} against {baseline}", rows, baseline_label="Baseline")
    for problem in result.problems:
        print_line(f"{problem.message} {problem.action}")
    print_line(result.format_conclusion())
    if other_metrics := [
        f"{policy} on {name}" for name, policy in result.winners_by_metric.items() if name != result.metric
    ]:
        print_line(f"Clearly ahead on other metrics: {', '.join(other_metrics)}.")
