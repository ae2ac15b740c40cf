"""Printing a model's gate result."""

from rich.text import Text

from stream_app.cli.output import DIRECTION_STYLES, print_line, print_table
lazy from stream_app.ranking.gate_result import GateResult
lazy from stream_app.ranking.model import Model
lazy from stream_app.reporting.formatting import FormattedDelta


def describe_gate_status(gate_result: GateResult) -> str:
    """Return the status for display. The gate's `promoted` says only that the model passed, not that it is served."""
    return "passed" if gate_result.status == "promoted" else gate_result.status


def print_gate_result(model: Model) -> None:
    """Print each metric's change on the holdout set, the source of position bias, and the gate's decision."""
    definition, gate_result = model.definition, model.gate_result
    if not gate_result:
        return
    rows = []
    for delta in gate_result.deltas:
        name, formatted = delta.metric, FormattedDelta.from_definition(definition, delta)
        roles = ["improve"] * (name in definition.objectives)
        roles += [f"floor {definition.floors[name]}"] if name in definition.floors else []
        difference = Text(formatted.difference, DIRECTION_STYLES[formatted.direction])
        figures = formatted.before, formatted.after, difference, formatted.interval, formatted.direction
        label = f"{name} {formatted.level_unit}".rstrip() if name in definition.metrics else "naive NDCG"
        rows.append((label, ", ".join(roles), *figures))
    title = (
        f"Policy {definition.policy} by {model.method}, on the {gate_result.search_count:,} newest searches, held out"
    )
    print_table(("Metric", "Policy", "Default", "Model", "Change", "95% interval", "Result"), rows, title)
    print_line("Naive NDCG favours the order that was logged. The other estimates correct for position bias.")
    if gate_result.position_bias:
        print_line(f"Position bias: {gate_result.position_bias.describe()}.")
    print_line(f"Gate result: {describe_gate_status(gate_result)}; {gate_result.reason}.")
    if gate_result.needs_exploration:
        print_line(
            "A worker measures position bias by exploration. `[position_bias]` in the definition can also give it."
        )
    elif gate_result.required_searches:
        print_line(f"A log of about {gate_result.required_searches:,} searches would decide.")
    for note in model.notes:
        print_line(note)
