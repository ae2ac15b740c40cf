"""`juggler evaluate`."""

from pathlib import Path
from typing import Any

import click

from stream_app.cli.log_options import with_log_options
from stream_app.cli.output import print_json, progress_bar, stderr
lazy from stream_app.cli.evaluation_output import print_comparison
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.datasets.log_reader import get_max_training_items, read_log
lazy from stream_app.reporting.evaluation_report import EvaluationReport
lazy from stream_app.reporting.policy_comparison import compare_policies, select_trade_off_metric


@click.command("evaluate")
@click.argument("source", metavar="DEF")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@with_log_options
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML report.")
@click.option("--policy", "policies", metavar="P", multiple=True, help="Only this policy; may be repeated.")
@click.option("--trade-off", metavar="METRIC", help="The metric that the report's curve plots against NDCG.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the candidate search.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(
    source: str,
    logs: tuple[Path, ...],
    out: Path | None,
    policies: tuple[str, ...],
    trade_off: str | None,
    seed: int,
    as_json: bool,
    **log_options: Any,
) -> None:
    """Compare policies, methods and LambdaMART on searches that training did not see.

    A small log is cross-validated. Of a large one, the newest searches are held out.
    """
    definition = load_definition(source)
    for policy in policies:
        definition.with_options(policy=policy)  # refuses an unknown one before the log is read
    trade_off = select_trade_off_metric(definition, trade_off) if out or as_json else None
    if out and not (out.suffix.lower() in (".html", ".htm") and out.parent.is_dir()):
        raise click.BadParameter(f"expected a .html file in a directory that exists, got {out}", param_hint="--out")
    with progress_bar() as progress:
        log = read_log(definition, logs, progress, max_items=get_max_training_items(definition), **log_options)
        comparison = compare_policies(
            definition, log, policies=policies, trade_off=trade_off, seed=seed, progress=progress
        )
    if as_json:
        print_json(comparison)
    else:
        print_comparison(definition, comparison)
    if out:
        EvaluationReport(definition, comparison).save(out)
        stderr.print(f"Wrote {out}", soft_wrap=True)
