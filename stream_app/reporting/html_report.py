"""The evaluation report: one HTML file that needs no other file, no network and no script."""

from functools import partial

import jinja2
import numpy as np
from markupsafe import Markup

from stream_app.config.definition import Definition
from stream_app.evaluation.ips_estimator import NAIVE_NDCG
from stream_app.reporting import plots, summaries
from stream_app.reporting.comparison_results import METHOD_LABELS, PolicyComparison
from stream_app.reporting.dashboard import read_templates
from stream_app.reporting.formatting import FormattedDelta, describe_metric, format_number, group_by_stakeholder


def render_report(definition: Definition, comparison: PolicyComparison) -> str:
    """Return the HTML of the report on `comparison`, which `compare_policies` made from `definition`."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read_templates),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "field_value": _format_field_value,
        "metric_label": summaries.get_metric_label,
        "breakable": _allow_breaks_after_underscores,
    }
    environment.globals |= {
        "definition": definition,
        "comparison": comparison,
        "plots": plots,
        "summaries": summaries,
        "naive_ndcg": NAIVE_NDCG,
        "method_labels": METHOD_LABELS,
        "format_delta": partial(FormattedDelta.from_definition, definition),
        "describe_metric": partial(describe_metric, definition),
    }
    methods = summaries.list_informative_methods(comparison, list(comparison.policies))
    analyses = {name: policy.classifier_analysis for name, policy in comparison.policies.items()}
    return environment.get_template("report.html").render(
        style=read_templates("theme.css", "report.css"),
        served=comparison.served_result,
        served_policy=comparison.policies[comparison.policy],
        impact=comparison.impact if comparison.served_result.changes_ranking else None,
        dates=sorted({str(np.datetime64(int(time), "s"))[:10] for time in comparison.period or ()}),
        metric_names=[name for names in group_by_stakeholder(definition).values() for name in names],
        methods=methods,
        classifier_analyses={
            name: analysis for name, analysis in analyses.items() if analysis and "classifier" in methods
        },
        ranged_adjustments=[name for name, adjustment in definition.adjustments.items() if adjustment.range],
    )


def _allow_breaks_after_underscores(name: object) -> Markup:
    """Return `name`, escaped, so that a narrow cell wraps it between its words."""
    return Markup("_<wbr>").join(str(name).split("_"))


def _format_field_value(value: float | str | None) -> str:
    if isinstance(value, float):
        return format_number(value, 100 if value.is_integer() else None)
    return "–" if value is None else value
