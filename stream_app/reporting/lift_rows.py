"""Metric deltas and live lift as formatted table rows, for the dashboard and the terminal."""

from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from stream_app.config.definition import Definition, Metric
from stream_app.experiment.lift import Lift, MetricLift
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting.formatting import Direction, FormattedDelta, describe_metric, get_stakeholder


class LiftRow(Struct, kw_only=True):
    metric: str
    label: str  # the name of the quantity in this row, which live is not always the metric itself
    stakeholder: str
    description: str = field(name="meaning")
    is_objective: bool = field(name="goal")
    floor: str = ""
    direction: Direction
    before: str
    after: str
    level_unit: str = ""  # of `before` and `after`, where it is not the metric's own
    difference: str
    interval: str
    amounts: tuple[float, float, float]  # the numbers in `difference` and `interval`: change, low, high
    unit: str  # of `amounts`: `%`, `τ`, or empty for the metric's own
    bar: list[float]  # low, change and high in [−1, 1], positive being better; rows with one unit share a scale
    minimum_detectable_effect: str = field(default="", name="detectable")  # only for comparisons between arms


def build_delta_rows(definition: Definition, deltas: Iterable[MetricDelta]) -> list[LiftRow]:
    """Return a row for each of `deltas` that is a metric of `definition`, sorted by stakeholder."""
    formatted_deltas = [
        FormattedDelta.from_definition(definition, delta) for delta in deltas if delta.metric in definition.metrics
    ]
    rows = []
    for formatted in formatted_deltas:
        name = formatted.delta.metric
        same_unit = (other for other in formatted_deltas if other.is_relative == formatted.is_relative)
        bar_scale = max(abs(value) for other in same_unit for value in _get_bar_values(other)) or 1
        row = LiftRow(
            metric=name,
            label=name,
            stakeholder=get_stakeholder(formatted.metric),
            description=describe_metric(definition, formatted.metric),
            is_objective=name in definition.objectives,
            floor=str(definition.floors.get(name, "")),
            direction=formatted.direction,
            before=formatted.before,
            after=formatted.after,
            level_unit=formatted.level_unit,
            difference=formatted.difference,
            interval=formatted.interval,
            amounts=formatted.get_amounts(),
            unit=formatted.unit,
            bar=[value / bar_scale for value in _get_bar_values(formatted)],
        )
        rows.append(row)
    return sorted(rows, key=lambda row: row.stakeholder)


def build_lift_rows(definition: Definition, lift: Lift | None) -> list[LiftRow]:
    """Return a row for each metric of `lift`. A ranking metric such as NDCG is labelled as what is measured live."""
    metric_lifts = {metric_lift.metric: metric_lift for metric_lift in lift.metrics} if lift else {}
    names = [name for name in metric_lifts if name in definition.metrics]
    rows = build_delta_rows(
        definition, (convert_to_delta(definition.metrics[name], metric_lifts[name]) for name in names)
    )
    for row in rows:
        metric, metric_lift = definition.metrics[row.metric], metric_lifts[row.metric]
        row.description = describe_metric(definition, metric, live=True)
        if not metric_lift.paired:
            effect = FormattedDelta(
                metric, replace(convert_to_delta(metric, metric_lift), change=metric_lift.minimum_detectable_effect)
            )
            row.minimum_detectable_effect = "±" + effect.difference.lstrip("+−") if effect.interval else ""
        if metric.spec.normalized:
            row.label = get_live_label(definition, row.metric)
            row.description = "the gains of a search's outcomes, summed"
    return rows


def get_live_label(definition: Definition, name: str) -> str:
    """Return the name of what is measured live for the metric `name`."""
    return f"outcome gain (for {name})" if definition.metrics[name].spec.normalized else name


def convert_to_delta(metric: Metric, metric_lift: MetricLift) -> MetricDelta:
    """Convert `metric_lift`. A percentage between two arms gets the relative interval, as its baseline is uncertain."""
    low, high = metric_lift.low, metric_lift.high
    is_ratio = not metric_lift.paired and not metric.spec.is_correlation
    if is_ratio and metric_lift.relative_low is not None and metric_lift.relative_high is not None:
        low, high = (abs(metric_lift.baseline) * end for end in (metric_lift.relative_low, metric_lift.relative_high))
    return MetricDelta(
        metric=metric_lift.metric,
        basis="live",
        default=metric_lift.baseline,
        deviation=0,
        change=metric_lift.change,
        low=low,
        high=high,
    )


def _get_bar_values(formatted: FormattedDelta) -> list[float]:
    delta = formatted.delta
    divisor = abs(delta.default) if formatted.is_relative else 1
    return [value / divisor for value in (delta.low, delta.change, delta.high)]
