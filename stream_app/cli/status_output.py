"""Printing a `Status` and tables of live lift."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from stream_app.cli.output import DIRECTION_STYLES, escape_control_characters, print_line, print_table, stdout
from stream_app.config.definition import Definition
from stream_app.experiment.lift import Lift
from stream_app.reporting.formatting import format_count, format_percent, format_relative_time
from stream_app.reporting.lift_rows import LiftRow, build_lift_rows
from stream_app.reporting.status import InstallationStatus, PolicyStatus, Status

type Section = tuple[str, list[str]]

_LABEL_WIDTH = 15
_HEALTH_STYLES = {"healthy": "green", "waiting": "cyan", "warning": "yellow", "critical": "red"}


def print_status(status: Status) -> None:
    """Print the summary, then traffic, each policy, the journal and live lift."""
    summary = status.summary
    health = Text(f"{summary.health}: ", f"bold {_HEALTH_STYLES[summary.health]}")
    stdout.print(Text("Health".ljust(_LABEL_WIDTH), "bold") + health + Text(summary.headline), soft_wrap=True)
    sections = [*_describe_summary(status), *_describe_traffic(status)]
    if isinstance(status, InstallationStatus):
        sections += _describe_learning(status)
    for label, lines in sections:
        for index, line in enumerate(lines):
            heading = Text(("" if index else label).ljust(_LABEL_WIDTH), "bold")
            stdout.print(heading + Text(escape_control_characters(line)), soft_wrap=True)
    if isinstance(status, InstallationStatus):
        for name, policy in status.policies.items():
            _print_policy_lift(status, name, policy)


def print_segment_lift(definition: Definition, field: str, lifts: Mapping[str, Lift]) -> None:
    """Print the live lift of the policy of `definition` for each value of the context `field`."""
    tables = {value: build_lift_rows(definition, lift) for value, lift in lifts.items()}
    for value, rows in tables.items():
        if rows:
            counts = f"{lifts[value].searches:,} searches, {lifts[value].holdback:,} in the control"
            print_lift_table(f"Live lift of policy {definition.policy} where {field} is {value}: {counts}", rows)
    if too_small := [value for value, rows in tables.items() if not rows]:
        print_line(f"Policy {definition.policy} has too few searches where {field} is {', '.join(too_small)}.")
    elif not tables:
        print_line(f"The journal has no search that a model of policy {definition.policy} served.")


def print_lift_table(title: str, rows: Sequence[LiftRow], *, baseline_label: str = "Default") -> None:
    """Print `rows` of `build_lift_rows` under `title`. `baseline_label` heads the column of the baseline's values."""
    headers = "Metric", "For", baseline_label, "Change", "95% interval", "Result", "Could detect"
    cells = (
        (
            f"{row.label} {row.level_unit}".rstrip(),
            row.stakeholder,
            row.before,
            Text(row.difference, DIRECTION_STYLES[row.direction]),
            row.interval,
            row.direction,
            row.minimum_detectable_effect,
        )
        for row in rows
    )
    stdout.print()
    print_table(headers, cells, title)


def _describe_summary(status: Status) -> Iterator[Section]:
    summary = status.summary
    yield "Problems", [f"{problem.message} {problem.action}".strip() for problem in summary.problems]
    serving = [summary.banner] if summary.banner else []
    serving += [f"where {route.condition}: {route.description}" for route in summary.routes]
    users = "other users" if summary.routes else "users"
    serving += [
        f"{format_percent(traffic_slice.fraction)} of {users}: {traffic_slice.description}"
        for traffic_slice in summary.slices
    ]
    yield "Serving", serving
    yield "Next step", [summary.next_step]


def _describe_traffic(status: Status) -> Iterator[Section]:
    if status.traffic:
        yield "Traffic", [status.traffic]
    if status.rates:
        yield "A second", [_format_counts(status.rates)]
    if status.lag:
        yield "Lag", [f"{status.lag.rank:,} searches to rank, {status.lag.journal:,} messages to journal"]
    totals = status.totals
    if totals.since is not None:
        counts = format_count(sum(totals.searches.values()), "ranking")
        counts += ", " + format_count(sum(totals.dead_letters.values()), "dead letter")
        lines = [f"{counts} by all workers, counted from {format_relative_time(totals.since, status.time)}"]
        yield "Totals", lines + [_format_counts(totals.counters)] * bool(totals.counters)
    if catalog := status.input.catalog:
        misses = f"; {catalog.miss_count:,} of {catalog.lookup_count:,} lookups missed" if catalog.lookup_count else ""
        yield "Catalog", [format_count(catalog.item_count, "item") + ", loading" * (not catalog.caught_up) + misses]
    if history := status.input.user_history:
        yield "History", [format_count(history.user_count, "user")]
    if (drift := status.input.drift) and drift.fraction:
        fields = ", ".join(f"{name} in {fraction:.1%}" for name, fraction in drift.fields.items())
        yield "Drift", [f"{drift.fraction:.1%} of recent searches got default weights: {fields}"]


def _describe_learning(status: InstallationStatus) -> Iterator[Section]:
    definition, journal, retraining = status.definition, status.journal, status.retraining
    yield "Definition", [f"{definition.name}, policy {definition.policy}" if definition else "no worker has run yet"]
    yield "Model", [line for name in status.policies for line in _describe_policy(status, name)]
    size = f"{journal.bytes / 1e6:,.1f} of {journal.cap / 1e6:,.0f} MB"
    progress = (
        f"read up to {format_relative_time(min(journal.watermark, status.time), status.time)}"
        if journal.watermark
        else "not read yet"
    )
    yield (
        "Journal",
        [
            f"{journal.searches:,} searches, and {journal.waiting:,} waiting for outcomes; {size}",
            f"samples {format_percent(journal.sample_rate)} of searches; Kafka is {progress}",
        ],
    )
    yield "Outcomes", [_format_counts(journal.outcomes)]
    if running := retraining.running:
        lines = [f"running: {running.stage}, {running.fraction:.0%}"]
    elif retraining.next_run_time:
        lines = [f"next {format_relative_time(retraining.next_run_time, status.time)}"]
    else:
        lines = ["on request"]
    for name, policy in status.policies.items():
        if last := policy.last_retraining:
            subject = f"last of policy {name}" if len(status.policies) > 1 else "last"
            lines.append(f"{subject} {format_relative_time(last.finished, status.time)}, {last.status}: {last.reason}")
    yield "Retraining", lines
    if (default_policy := status.default_policy) and default_policy.position_bias:
        yield "Position bias", [default_policy.position_bias]
    if exploration := status.exploration:
        yield "Exploration", [exploration.description, exploration.cost]
    if experiment := status.experiment:
        started = format_relative_time(experiment.started, status.time)
        yield "Experiment", [f"{experiment.name}, started {started}. {experiment.conclusion}"]


def _describe_policy(status: InstallationStatus, name: str) -> list[str]:
    policy = status.policies[name]
    line = f"policy {name}: " * (len(status.policies) > 1) + policy.serving
    if policy.model and policy.model_name == str(policy.model.version):
        line += f", trained {format_relative_time(policy.model.created, status.time)}"
    elif policy.model:
        line += f"; the registry's active model is {policy.model.version}"
    line += ", pinned" if policy.pinned else ", in cooldown after a rollback" if policy.in_cooldown else ""
    if not (event := next((event for event in policy.history if not event.action.endswith("exploring")), None)):
        return [line]
    target = "to " * (event.action == "rolled back") + (
        f"model {event.version}" if event.version else "default weights"
    )
    return [line, f"{event.action} {target} {format_relative_time(event.time, status.time)}: {event.reason}"]


def _print_policy_lift(status: InstallationStatus, name: str, policy: PolicyStatus) -> None:
    scopes = [(policy.serving, policy.lift.model, policy.lift_rows.model)]
    if policy.lift_rows.overall != policy.lift_rows.model:
        scopes.append(("all models so far", policy.lift.overall, policy.lift_rows.overall))
    suffix = f", policy {name}" * (len(status.policies) > 1) + " (paused)" * (status.traffic == "off")
    for subject, lift, rows in scopes:
        if lift and rows:
            title = f"Live lift of {subject}{suffix}: {lift.searches:,} searches, {lift.holdback:,} in the control"
            print_lift_table(title, rows)


def _format_counts(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count:,.0f} {name.replace('_', ' ')}" for name, count in counts.items())
