"""A policy comparison in words, for the terminal and the report."""

from collections import Counter
from typing import NamedTuple

from stream_app.config.definition import Definition, Metric
from stream_app.evaluation.ips_estimator import NAIVE_NDCG
from stream_app.ranking.gate_result import MetricDelta
from stream_app.reporting.comparison_results import MethodResult, OutcomeTotal, PolicyComparison
from stream_app.reporting.formatting import FormattedDelta, describe_metric, format_number, group_by_stakeholder


class Recommendation(NamedTuple):
    style: str  # `better`, `unclear` or `worse`
    title: str
    explanation: str


class StakeholderChange(NamedTuple):
    """A metric in plain units. For a `kendall` metric, `primary` is its field's average, and `correlation` the τ."""

    metric: str
    label: str
    description: str
    primary: FormattedDelta
    correlation: FormattedDelta | None


class StakeholderSummary(NamedTuple):
    name: str
    style: str
    conclusion: str
    changes: list[StakeholderChange]


def build_recommendation(definition: Definition, comparison: PolicyComparison) -> Recommendation:
    """Return what to do with the served policy, which follows from the gate's result."""
    gate, policy = comparison.gate_result, f"policy “{comparison.policy}”"
    if gate is None:
        return Recommendation(
            "worse", f"No model could be trained for {policy}", " ".join(comparison.served_result.notes)
        )
    changes_text = _describe_clear_changes(definition, comparison)
    if gate.status == "promoted":
        return Recommendation(
            "better", f"Roll out {policy}", f"{changes_text} Ramp it up, and confirm it against a holdback."
        )
    if gate.status == "rejected":
        return Recommendation(
            "worse",
            f"Do not roll out {policy}",
            f"{changes_text} Change its objectives or floors, or keep the current ranking.",
        )
    if gate.needs_exploration:
        action = (
            "This log cannot separate an item's relevance from its position. A worker measures that by exploration."
        )
        return Recommendation(
            "unclear", f"Measure position bias before rolling out {policy}", f"{changes_text} {action}"
        )
    required = f" A log of about {gate.required_searches:,} searches would decide." if gate.required_searches else ""
    return Recommendation("unclear", f"Collect more searches before rolling out {policy}", changes_text + required)


def summarize_stakeholders(definition: Definition, result: MethodResult) -> list[StakeholderSummary]:
    """Return each stakeholder's changes under `result`. The conclusion follows the figures in plain units."""
    summaries = []
    for stakeholder, names in group_by_stakeholder(definition).items():
        changes = [_build_stakeholder_change(definition, result, name) for name in names]
        directions = {change.primary.direction for change in changes}
        style, conclusion = {
            (True, True): ("unclear", "mixed"),
            (True, False): ("better", "better off"),
            (False, True): ("worse", "worse off"),
            (False, False): ("same", "no clear change"),
        }["better" in directions, "worse" in directions]
        summaries.append(StakeholderSummary(stakeholder, style, conclusion, changes))
    return summaries


def format_total(total: OutcomeTotal) -> tuple[str, FormattedDelta]:
    """Return the name of `total`, and its formatted delta."""
    quantity = f"Total {total.field} of “{total.outcome}”" if total.field else f"“{total.outcome}”"
    return f"{quantity} per 1,000 searches", FormattedDelta(Metric(kind="value"), total.delta)


def format_amount(delta: MetricDelta, amount: float) -> str:
    """Format `amount`, a change in the units of `delta`, with a sign and no more decimals than its default needs."""
    return format_number(amount, delta.default, "+")


def list_informative_methods(comparison: PolicyComparison, policies: list[str]) -> list[str]:
    """Return the served method, and each other one that changes a ranking under any of `policies`."""
    methods = comparison.policies[comparison.policy].results
    return [
        method
        for method in methods
        if method == comparison.method
        or any(comparison.policies[name].results[method].changes_ranking for name in policies)
    ]


def describe_objectives(definition: Definition, policy: str, result: MethodResult) -> str:
    """Return text such as `5 of 6 up, 1 down, floor broken`, counting only what an interval shows clearly."""
    if not result.deltas:
        return "no model"
    definition = definition.with_options(policy=policy)
    counts = Counter(
        FormattedDelta.from_definition(definition, result.deltas[name]).direction for name in definition.objectives
    )
    is_floor_broken = any(
        result.deltas[name].high < floor.get_min_change(result.deltas[name].default)
        for name, floor in definition.floors.items()
    )
    down = f", {counts['worse']} down" if counts["worse"] else ""
    return f"{counts['better']} of {len(definition.objectives)} up{down}{', floor broken' * is_floor_broken}"


def describe_evaluation_set(comparison: PolicyComparison) -> str:
    """Return a sentence that says which searches were trained on, and which evaluated."""
    if comparison.fold_count > 1:
        return (
            f"Evaluated on all {comparison.search_count:,} searches, by {comparison.fold_count}-fold cross-validation."
        )
    return f"Trained on {comparison.training_count:,} searches; evaluated on the newest {comparison.evaluated_count:,}."


def explain_naive_ndcg(naive: FormattedDelta) -> str:
    """Return why naive NDCG differs from the estimates, for a delta that is not `same`."""
    return (
        f"Naive NDCG changes by {naive.difference} ({naive.interval}). It counts outcomes where they were logged, "
        "so it favours the order that was shown, and can fall under a better one. The policy does not aim at it."
    )


def get_metric_label(name: str) -> str:
    return "naive NDCG" if name == NAIVE_NDCG else name


def _build_stakeholder_change(definition: Definition, result: MethodResult, name: str) -> StakeholderChange:
    metric, formatted = definition.metrics[name], FormattedDelta.from_definition(definition, result.deltas[name])
    if name not in result.averages:
        return StakeholderChange(name, name, describe_metric(definition, metric), formatted, None)
    average = Metric(kind="average", field=metric.field, best=metric.best, top_k=metric.top_k)
    description = f"in the top {metric.top_k or definition.top_k}"
    return StakeholderChange(
        name, f"average {metric.field}", description, FormattedDelta(average, result.averages[name]), formatted
    )


def _describe_clear_changes(definition: Definition, comparison: PolicyComparison) -> str:
    result, objectives = comparison.served_result, comparison.policies[comparison.policy].objectives
    if not result.changes_ranking:
        return "It ranks as default weights do."
    deltas = {name: FormattedDelta.from_definition(definition, result.deltas[name]) for name in definition.metrics}
    improved_count = sum(deltas[name].direction == "better" for name in objectives)
    if len(objectives) == 1:
        name = next(iter(objectives))
        sentence = f"Its objective, {name}, changes by {deltas[name].difference}" + (
            f" ({deltas[name].interval})." if deltas[name].interval else "."
        )
    elif improved_count == len(objectives):
        sentence = (
            f"It clearly improves {'both' if improved_count == 2 else f'all {improved_count}'} of its objectives."
        )
    else:
        sentence = f"It clearly improves {improved_count or 'none'} of its {len(objectives)} objectives."
    changes = [change for summary in summarize_stakeholders(definition, result) for change in summary.changes]
    costs = [
        f"{change.label} ({change.primary.difference})" for change in changes if change.primary.direction == "worse"
    ]
    costs += [
        f"{change.metric} ({change.correlation.difference})"
        for change in changes
        if change.correlation and change.correlation.direction == "worse" and change.primary.direction != "worse"
    ]
    return f"{sentence} Clearly worse: {', '.join(costs)}." if costs else sentence
