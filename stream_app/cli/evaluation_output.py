"""Printing a policy comparison."""

from collections.abc import Mapping

from rich.text import Text

from stream_app.cli.output import DIRECTION_STYLES, print_line, print_table
from stream_app.config.definition import Definition
from stream_app.evaluation.ips_estimator import NAIVE_NDCG
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting import summaries
from stream_app.reporting.comparison_results import METHOD_LABELS, PolicyComparison
from stream_app.reporting.formatting import FormattedDelta


def print_comparison(definition: Definition, comparison: PolicyComparison) -> None:
    """Print the served policy by each method, the costs of rules, all policies, and the recommendation."""
    _print_served_policy(definition, comparison)
    if costs := comparison.rule_costs:
        rows = ([name, *(_format_cell(definition, cost.deltas, name) for cost in costs)] for name in definition.metrics)
        print_table(["Metric", *(cost.rule for cost in costs)], rows, "What each rule costs, with the same model")
    _print_all_policies(definition, comparison)
    for total in comparison.totals if comparison.served_result.changes_ranking else ():
        name, delta = summaries.format_total(total)[0], total.delta
        change, low, high = (summaries.format_amount(delta, amount) for amount in (delta.change, delta.low, delta.high))
        print_line(f"{name}, over the whole list: {change} ({low} to {high})")
    print_line(f"Position bias: {comparison.position_bias.describe()}.")
    recommendation = summaries.build_recommendation(definition, comparison)
    print_line(f"{recommendation.title}. {recommendation.explanation}")


def _print_served_policy(definition: Definition, comparison: PolicyComparison) -> None:
    policy = comparison.policies[comparison.policy]
    methods = summaries.list_informative_methods(comparison, [comparison.policy])
    results = {method: policy.results[method] for method in methods} | comparison.baselines
    rows = []
    for name, delta in comparison.baselines["lambdamart"].deltas.items():
        formatted = FormattedDelta.from_definition(definition, delta)
        label = summaries.get_metric_label(name) + " *" * (name in policy.objectives)
        if (per_searches := formatted.metric.spec.per_searches) > 1:
            label += f" (per {per_searches} searches)"
        rows.append(
            [label, formatted.before, *(_format_cell(definition, result.deltas, name) for result in results.values())]
        )
    title = f"Policy {comparison.policy}: change against default weights, with 95% intervals (* an objective)"
    print_table(["Metric", "Default", *(METHOD_LABELS[method] for method in results)], rows, title)


def _print_all_policies(definition: Definition, comparison: PolicyComparison) -> None:
    methods = summaries.list_informative_methods(comparison, list(comparison.policies))
    rows, notes = [], []
    for name, policy in comparison.policies.items():
        for method in methods:
            result = policy.results[method]
            joint_gain = "-" if result.joint_gain is None else f"{result.joint_gain:.1f}"
            ndcgs = (_format_cell(definition, result.deltas, metric) for metric in (definition.ndcg_metric, NAIVE_NDCG))
            rows.append([name, method, summaries.describe_objectives(definition, name, result), joint_gain, *ndcgs])
            notes += [[name, method, note] for note in result.notes]
    headers = ["Policy", "Method", "Objectives", "Joint gain", "NDCG", "Naive NDCG"]
    print_table(headers, rows, summaries.describe_evaluation_set(comparison))
    if notes:
        print_table(["Policy", "Method", "Note"], notes)


def _format_cell(definition: Definition, deltas: Mapping[str, MetricDelta], name: str) -> Text:
    if name not in deltas:
        return Text("-")
    formatted = FormattedDelta.from_definition(definition, deltas[name])
    interval = f" ({formatted.interval})" if formatted.interval else ""
    return Text.assemble((formatted.difference, DIRECTION_STYLES[formatted.direction]), (interval, "dim"))
