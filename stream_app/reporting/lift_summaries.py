"""Lift over time, exploration and experiments, converted to the status's types."""

from collections.abc import Sequence

from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.experiment.policy_experiment import HOLDBACK_VARIANT, ExperimentResult
from stream_app.reporting.formatting import FormattedDelta, format_count, format_number
from stream_app.reporting.lift_rows import build_lift_rows, convert_to_delta, get_live_label
from stream_app.reporting.status import (
    ExperimentComparison,
    ExperimentSummary,
    ExplorationSummary,
    LiftSeries,
    SeriesPoint,
)
from stream_app.storage.lift_reports import ExplorationStatus
from stream_app.storage.lift_store import LiftPoint

_MIN_OPEN_PERIOD_FRACTION = 0.25  # of the previous period's searches


def build_lift_series(definition: Definition, periods: Sequence[LiftPoint]) -> list[LiftSeries]:
    """Return a series for each metric that has a value in any of `periods`, with the policy's metrics first."""
    if len(periods) > 1 and periods[-1].lift.searches < _MIN_OPEN_PERIOD_FRACTION * periods[-2].lift.searches:
        periods = periods[:-1]  # a period that has just begun is noise, and its interval would set the chart's scale
    all_series: dict[str, LiftSeries] = {}
    for period in reversed(periods):
        for metric_lift in period.lift.metrics:
            if (name := metric_lift.metric) not in definition.metrics:
                continue
            metric = definition.metrics[name]
            formatted = FormattedDelta(metric, convert_to_delta(metric, metric_lift))
            series = all_series.setdefault(name, LiftSeries(name, get_live_label(definition, name), formatted.unit, []))
            if formatted.unit == series.unit:
                series.points.insert(0, SeriesPoint(period.start, period.end, *formatted.get_amounts()))
    names = dict.fromkeys([*definition.policy_metrics, *definition.metrics])
    return [all_series[name] for name in names if name in all_series]


def summarize_exploration(definition: Definition, exploration: ExplorationStatus) -> ExplorationSummary | None:
    """Return None if exploration has never run. Its cost is stated in a rate, or else in any outcome metric."""
    if not exploration.active and not exploration.searches:
        return None
    rows = [
        row for row in build_lift_rows(definition, exploration.cost) if definition.metrics[row.metric].needs_outcomes
    ]
    relative_rows = [row for row in rows if row.unit == "%" and row.interval]
    cost = None
    if row := max(relative_rows, key=lambda row: definition.metrics[row.metric].spec.per_searches, default=None):
        overall = format_number(row.amounts[0] * exploration.fraction, 1, "+")
        cost = f"{row.label} {row.difference} ({row.interval}) in explored searches, so {overall}% of re-ranked traffic"
    searches = format_count(exploration.searches, "search", "searches")
    return ExplorationSummary(
        active=exploration.active,
        since=exploration.since,
        searches=exploration.searches,
        description=f"running, with {searches} so far" if exploration.active else f"ended after {searches}",
        cost=cost or "too few searches to estimate its cost",
        cost_rows=rows,
    )


def summarize_experiment(definition: Definition, result: ExperimentResult) -> ExperimentSummary:
    """Return `result` with formatted rows for each comparison's primary metric and its policies' metrics."""
    names = {result.metric}
    for policy in result.shares.keys() & definition.policies.keys():
        names.update(definition.with_options(policy=policy).policy_metrics)
    comparisons = []
    for comparison in result.comparisons:
        policy_definition = definition.with_options(
            policy=comparison.policy if comparison.policy in definition.policies else None
        )
        rows = [row for row in build_lift_rows(policy_definition, comparison.lift) if row.metric in names]
        baseline = "the holdback" if comparison.baseline == HOLDBACK_VARIANT else comparison.baseline
        comparisons.append(ExperimentComparison(comparison.policy, baseline, comparison.lift, rows))
    metric_label = get_live_label(definition, result.metric) if result.metric in definition.metrics else result.metric
    return ExperimentSummary(
        name=result.name,
        started=result.started_at,
        fractions=result.shares,
        metric=result.metric,
        winner=result.winner,
        conclusion=replace(result, metric=metric_label).format_conclusion(),
        comparisons=comparisons,
        problems=result.problems,
    )
