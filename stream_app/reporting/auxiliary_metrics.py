"""Metrics that the report evaluates besides the definition's, to state its results in plain units."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from stream_app.config.definition import MAX_TOP_K, Definition, Metric
from stream_app.datasets.inference.name_patterns import EARNINGS
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting.comparison_results import OutcomeTotal

_TOTAL_SEARCHES = 1000
_MAX_MONEY_FIELDS = 2
_MONEY_FIELD = r"((item|product|unit|gross|net)_)?({})(_(usd|eur|gbp|amount))?"  # not `margin_rate` or `log_price`


class AuxiliaryMetrics:
    """Adds an `average` for each `kendall` metric, and whole-list totals of each outcome and of money.

    `definition` is the given one with these metrics too.
    """

    def __init__(self, definition: Definition) -> None:
        metrics = dict(definition.metrics)

        def add_metric(name: str, metric: Metric) -> str:
            while name in metrics:
                name += "'"
            metrics[name] = metric
            return name

        self._average_names = {
            name: add_metric(f"average {metric.field}", replace(metric, kind="average"))
            for name, metric in definition.metrics.items()
            if metric.spec.is_correlation
        }
        totals = [Metric(kind="value", field=field, outcome=outcome) for field, outcome in _find_money(definition)]
        totals += [Metric(kind="rate", outcome=outcome) for outcome in _sort_outcomes_by_gain(definition)]
        self._total_names = [
            add_metric(f"{metric.field or metric.outcome} per 1,000 searches", replace(metric, top_k=MAX_TOP_K))
            for metric in totals
        ]
        self.definition = replace(definition, metrics=metrics)

    def select_declared(self, deltas: Iterable[MetricDelta]) -> dict[str, MetricDelta]:
        """Return, by name, those of `deltas` that are not of auxiliary metrics."""
        added_names = {*self._average_names.values(), *self._total_names}
        return {delta.metric: delta for delta in deltas if delta.metric not in added_names}

    def select_averages(self, deltas: Iterable[MetricDelta]) -> dict[str, MetricDelta]:
        """Return the averages among `deltas`, by the name of their `kendall` metric."""
        by_name = {delta.metric: delta for delta in deltas}
        return {name: by_name[average_name] for name, average_name in self._average_names.items()}

    def build_totals(self, deltas: Iterable[MetricDelta]) -> list[OutcomeTotal]:
        """Return the totals among `deltas`, scaled from one search to 1,000."""
        by_name: Mapping[str, MetricDelta] = {delta.metric: delta for delta in deltas}
        totals = []
        for name in self._total_names:
            metric, delta = self.definition.metrics[name], by_name[name]
            keys = ("default", "deviation", "change", "low", "high")
            delta = replace(delta, **{key: _TOTAL_SEARCHES * getattr(delta, key) for key in keys})
            totals.append(OutcomeTotal(outcome=metric.outcome or "", field=metric.field, delta=delta))
        return totals


def _sort_outcomes_by_gain(definition: Definition) -> list[str]:
    return sorted(definition.outcomes, key=lambda outcome: -definition.outcomes[outcome])


def _find_money(definition: Definition) -> list[tuple[str | None, str | None]]:
    """Return the (field, outcome) of each `value` metric; else of the earnings, or the price, at the final outcome."""
    pairs = [(metric.field, metric.outcome) for metric in definition.metrics.values() if metric.spec.sums_amounts]
    if not pairs and len(definition.outcomes) > 1:
        numbers = [name for name, kind in definition.items.items() if kind == "number"]
        earnings, prices = (
            [name for name in numbers if re.fullmatch(_MONEY_FIELD.format(words), name, re.IGNORECASE)]
            for words in (EARNINGS, "price")
        )
        pairs = [(name, _sort_outcomes_by_gain(definition)[0]) for name in earnings or prices]
    return list(dict.fromkeys(pairs))[:_MAX_MONEY_FIELDS]
