"""Formatting of numbers, times and metric deltas, shared by the terminal, the dashboard and the report."""

import math
import re
from dataclasses import dataclass
from typing import Literal, Self

from stream_app.config.definition import Definition, Metric
from stream_app.datasets.inference.name_patterns import EARNINGS
from stream_app.ranking.gate_result import MetricDelta

type Direction = Literal["better", "worse", "unclear", "same"]

_DEFAULT_METRIC = Metric(kind="ndcg")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def get_stakeholder(metric: Metric) -> str:
    """Return the stakeholder that `metric` names, else `system` for an earnings field, else its kind's default."""
    is_earnings = not metric.spec.groups_items and re.search(rf"(^|_)({EARNINGS})(_|$)", metric.field or "")
    return metric.stakeholder or ("system" if is_earnings else metric.spec.stakeholder)


def describe_metric(definition: Definition, metric: Metric, *, live: bool = False) -> str:
    """Return a phrase that says what `metric` measures. Outcomes count in the top k offline, and anywhere if `live`."""
    top_k = metric.top_k or definition.top_k
    description = metric.spec.description.format(
        field=metric.field, outcome=metric.outcome, best=metric.best or "high", top_k=top_k
    )
    if metric.outcome:
        description += ", at any position" if live else f", in the top {top_k}"
    return description


def group_by_stakeholder(definition: Definition) -> dict[str, list[str]]:
    """Return the metric names of each stakeholder, with stakeholders in alphabetical order."""
    groups: dict[str, list[str]] = {}
    for name, metric in definition.metrics.items():
        groups.setdefault(get_stakeholder(metric), []).append(name)
    return dict(sorted(groups.items()))


def format_number(value: float, scale: float | None = None, sign: str = "") -> str:
    """Format `value` with the decimals that give `scale` (by default, `value`) three significant digits."""
    if not math.isfinite(value):
        return str(value).replace("-", "−").replace("inf", "∞").replace("nan", "–")
    magnitude = abs(scale or value)
    decimals = min(max(2 - math.floor(math.log10(magnitude)), 0), 6) if 0 < magnitude < math.inf else 2
    negative_zero = "" if sign and value else "z"  # a change that rounds to 0 keeps its direction
    return f"{value:{sign}{negative_zero},.{decimals}f}".replace("-", "−")


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with at most four significant digits."""
    return f"{round(100 * fraction, 4):.4g}%"


def format_count(count: float, noun: str, plural: str | None = None) -> str:
    """Return `count` with `noun`, or with `plural` (by default, `noun` + "s")."""
    return f"{count:,.0f} {noun if count == 1 else plural or noun + 's'}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that it holds twice."""
    unit, unit_seconds = next((pair for pair in _TIME_UNITS if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / unit_seconds:.0f} {unit}"


def format_relative_time(timestamp: float, now: float) -> str:
    """Return text such as `5 min ago` or `in 3 h`."""
    return f"in {format_duration(timestamp - now)}" if timestamp > now else f"{format_duration(now - timestamp)} ago"


@dataclass(frozen=True)
class FormattedDelta:
    """A `MetricDelta` in display units: a rate is per 100 searches, and an average has its field's sign."""

    metric: Metric
    delta: MetricDelta

    @classmethod
    def from_definition(cls, definition: Definition, delta: MetricDelta) -> Self:
        return cls(definition.metrics.get(delta.metric, _DEFAULT_METRIC), delta)

    @property
    def direction(self) -> Direction:
        """`better` or `worse` if the interval excludes 0, `same` if it is exactly 0, else `unclear`."""
        if self.delta.low == self.delta.high == 0:
            return "same"
        return "better" if self.delta.low > 0 else "worse" if self.delta.high < 0 else "unclear"

    @property
    def is_relative(self) -> bool:
        """Whether the change is shown in % of the default. Kendall's τ is not on a ratio scale."""
        return not self.metric.spec.is_correlation and bool(self.delta.default)

    @property
    def unit(self) -> str:
        """The unit of the change: `%`, `τ`, or empty for the metric's own."""
        return "%" if self.is_relative else "τ" if self.metric.spec.is_correlation else ""

    @property
    def level_unit(self) -> str:
        """The unit of `before` and `after` for a rate; else empty."""
        return f"per {self.metric.spec.per_searches:g} searches" if self.metric.spec.per_searches > 1 else ""

    @property
    def before(self) -> str:
        return self._format_level(self.delta.default)

    @property
    def after(self) -> str:
        return self._format_level(self.delta.default + self.delta.change)

    @property
    def difference(self) -> str:
        if self.direction == "same":
            return "same"
        return self._format_change(self.get_amounts()[0]) + " τ" * (self.unit == "τ")

    @property
    def interval(self) -> str:
        return "" if self.direction == "same" else " to ".join(map(self._format_change, self.get_amounts()[1:]))

    def get_amounts(self) -> tuple[float, float, float]:
        """Return (change, low, high), in % of the default if `is_relative`, else in display units."""
        factor = math.copysign(100 / self.delta.default, self._scale) if self.is_relative else self._scale
        low, high = sorted((self.delta.low * factor, self.delta.high * factor))
        return self.delta.change * factor, low, high

    @property
    def _scale(self) -> float:
        return self.metric.sign if self.metric.spec.in_field_units else self.metric.spec.per_searches

    def _format_level(self, value: float) -> str:
        magnitude = 0.1 if self.metric.spec.is_correlation else abs(self.delta.default * self._scale)
        return format_number(value * self._scale, magnitude / 10 if magnitude >= 10 else magnitude)

    def _format_change(self, amount: float) -> str:
        return format_number(amount, 10, "+") + "%" if self.is_relative else format_number(amount, 0.1, "+")
