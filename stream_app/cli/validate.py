"""`juggler validate`: check a log against a definition."""

from pathlib import Path
from typing import Any

import click

from stream_app.cli.log_options import with_log_options
lazy from stream_app.cli.output import print_json, print_table, progress_bar
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.datasets.log_reader import iter_log_chunks
lazy from stream_app.datasets.log_summary import summarize_log
lazy from stream_app.datasets.log_validation import FieldSummary, ValidationReport, validate_log
lazy from stream_app.datasets.repair_report import RepairReport


@click.command()
@click.argument("source", metavar="DEF")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@with_log_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(source: str, logs: tuple[Path, ...], as_json: bool, **log_options: Any) -> None:
    """Check a log against a definition.

    Prints counts, each repair with an example, and advice. Exits 1 only if the log cannot be read.
    """
    definition, repairs = load_definition(source), RepairReport()
    with progress_bar() as progress:
        chunks = iter_log_chunks(definition, logs, progress, report=repairs, **log_options)
        report = validate_log(definition, summarize_log(definition, chunks, repairs), repairs)
    if as_json:
        print_json(report)
    else:
        _print_report(report, definition.top_k)


def _print_report(report: ValidationReport, top_k: int) -> None:
    facts = {
        "Searches": f"{report.search_count:,}, of which {report.searches_with_outcome:,} have an outcome",
        "Items": f"{report.item_count:,}; the median search has {report.median_items:g}",
        "Outcomes": ", ".join(f"{name} {count:,}" for name, count in report.outcomes.items()) or "none",
        "Period": " to ".join(map(str, report.period)) or "unknown",
        "Default weights": f"change the incoming order of {report.reordered:.1%} of searches, "
        f"and the top {top_k} of {report.reordered_top:.1%}",
    }
    if report.position_bias:
        facts["Position bias"] = report.position_bias.describe()
    if report.sampled_search_count < report.search_count:
        facts["Sample"] = f"{report.sampled_search_count:,} searches, for medians, distinct counts and the rows above"
    print_table(["Log", ""], facts.items())
    print_table(["Field", "Kind", "Missing", "Distinct", "Values"], map(_format_field, report.fields))
    if rows := [
        (repair.field, f"{repair.count:,}", repair.description, repair.example or "") for repair in report.repairs
    ]:
        print_table(["Repaired", "Count", "How", "Example"], rows)
    print_table(["Advice"], [[line] for line in report.advice or ["Nothing to fix. Next: juggler evaluate"]])


def _format_field(field: FieldSummary) -> list[str]:
    values = [f"{value:.6g}" if isinstance(value, float) else value[:30] for value in field.values]
    if field.kind in ("number", "date") and values:
        values = [f"{values[0]} to {values[2]}", f"median {values[1]}"]
    return [field.name, field.kind, f"{field.missing_fraction:.1%}", f"{field.distinct_count:,}", ", ".join(values)]
