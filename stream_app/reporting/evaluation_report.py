"""The result of `stream_app.evaluate`: tables, JSON, and the HTML report, which a notebook displays."""

import html
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import Any

import msgspec
import pyarrow as pa

from stream_app.config.definition import Definition
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting.comparison_results import MethodResult, PolicyComparison
from stream_app.reporting.formatting import FormattedDelta
from stream_app.reporting.summaries import build_recommendation, describe_objectives
from stream_app.runtime.atomic_write import write_atomically
lazy from stream_app.reporting.html_report import render_report

type Row = tuple[Any, ...]

_DELTA_COLUMNS = dict.fromkeys(("default", "change", "low", "high", "percent"), "double") | {"finding": "string"}


class EvaluationReport:
    """`convert` turns each Arrow table into the caller's kind of data frame.

    In every table, `default`, `change`, `low` and `high` are those of `to_dict`: higher is better, so an `average`
    whose `best` is low is negated. `percent` is `change` in % of `default`.
    """

    def __init__(
        self, definition: Definition, comparison: PolicyComparison, convert: Callable[[pa.Table], Any] | None = None
    ) -> None:
        self.definition, self.comparison, self._convert = definition, comparison, convert or (lambda table: table)

    @property
    def recommendation(self) -> str:
        """What to do with the served policy, as at the top of the report."""
        recommendation = build_recommendation(self.definition, self.comparison)
        return f"{recommendation.title}. {recommendation.explanation}"

    @property
    def changes(self) -> Any:
        """A row for each policy, method and metric. The baseline `lambdamart` has no policy."""
        rows = (
            (policy, method, *row)
            for policy, method, result in self._iter_results()
            for row in self._iter_delta_rows(result.deltas.values())
        )
        return self._build_table(dict.fromkeys(("policy", "method", "metric"), "string") | _DELTA_COLUMNS, rows)

    @property
    def policies(self) -> Any:
        """A row for each policy and method."""
        rows = (
            (
                policy,
                method,
                describe_objectives(self.definition, policy, result),
                result.joint_gain,
                " ".join(result.notes),
            )
            for policy, method, result in self._iter_results()
            if policy
        )
        columns = dict.fromkeys(("policy", "method", "objectives"), "string") | {
            "joint_gain": "double",
            "notes": "string",
        }
        return self._build_table(columns, rows)

    @property
    def totals(self) -> Any:
        """The served policy's money and outcomes per 1,000 searches."""
        rows = (
            (total.outcome, total.field, *row)
            for total in self.comparison.totals
            for row in self._iter_delta_rows([total.delta])
        )
        return self._build_table(dict.fromkeys(("outcome", "field", "metric"), "string") | _DELTA_COLUMNS, rows)

    @property
    def segments(self) -> Any:
        """The served policy's metrics for each frequent value of a context field."""
        rows = (
            (segment.field, segment.value, segment.search_count, *row)
            for segment in self.comparison.segments
            for row in self._iter_delta_rows(segment.deltas.values())
        )
        columns = {"field": "string", "value": "string", "searches": "int64", "metric": "string"}
        return self._build_table(columns | _DELTA_COLUMNS, rows)

    @property
    def rules(self) -> Any:
        """The change in each metric that each rule causes."""
        rows = (
            (cost.rule, *row)
            for cost in self.comparison.rule_costs
            for row in self._iter_delta_rows(cost.deltas.values())
        )
        return self._build_table({"rule": "string", "metric": "string"} | _DELTA_COLUMNS, rows)

    @property
    def exposure(self) -> Any:
        """First-page appearances per 1,000 searches, for the groups that gain and lose the most."""
        shifts = self.comparison.impact.exposure if self.comparison.impact else []
        rows = (
            (shift.field, group.value, group.default, group.model)
            for shift in shifts
            for group in (*shift.gainers, *shift.losers)
        )
        return self._build_table({"field": "string", "value": "string", "default": "double", "model": "double"}, rows)

    def get_tables(self) -> dict[str, Any]:
        """Return every table, by the name of its property."""
        return {
            name: getattr(self, name) for name in ("changes", "policies", "totals", "segments", "rules", "exposure")
        }

    def to_dict(self) -> dict[str, Any]:
        """Return what `juggler evaluate --json` prints."""
        return dict(msgspec.json.decode(msgspec.json.encode(self.comparison)))

    def to_html(self) -> str:
        """Return the report as a complete HTML document."""
        return render_report(self.definition, self.comparison)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the HTML report to `path` atomically. Raises WriteError."""
        document = self.to_html()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(document, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<EvaluationReport of {self.comparison.name}: {self.recommendation}>"

    def _repr_html_(self) -> str:
        """An inline frame keeps the report's styles and the notebook's apart."""
        document = self.to_html().replace(
            "<head>", '<head>\n<base href="about:srcdoc">', 1
        )  # for the links to sections
        style = "width: 100%; height: 860px; border: 0"
        return f'<iframe title="Evaluation report" sandbox style="{style}" srcdoc="{html.escape(document)}"></iframe>'

    def _iter_results(self) -> Iterator[tuple[str | None, str, MethodResult]]:
        for name, policy in self.comparison.policies.items():
            for method, result in policy.results.items():
                yield name, method, result
        for method, result in self.comparison.baselines.items():
            yield None, method, result

    def _iter_delta_rows(self, deltas: Iterable[MetricDelta]) -> Iterator[Row]:
        for delta in deltas:
            formatted = FormattedDelta.from_definition(self.definition, delta)
            percent = delta.to_percent() if formatted.is_relative else None
            yield delta.metric, delta.default, delta.change, delta.low, delta.high, percent, formatted.direction

    def _build_table(self, columns: dict[str, str], rows: Iterable[Row]) -> Any:
        records = [dict(zip(columns, row, strict=True)) for row in rows]
        return self._convert(pa.Table.from_pylist(records, pa.schema(columns)))
