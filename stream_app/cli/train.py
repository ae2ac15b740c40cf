"""`juggler train`."""

from pathlib import Path
from typing import Any

import click

from stream_app.cli.gate_output import print_gate_result
from stream_app.cli.log_options import with_log_options
from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import print_json, progress_bar
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.datasets.log_reader import get_max_training_items, read_log
lazy from stream_app.feedback.publishing import load_active_model, publish_model, read_journal
lazy from stream_app.ranking.model import Model
lazy from stream_app.training.pipeline import train_model


@click.command("train")
@click.argument("source", metavar="DEF")
@click.argument("logs", metavar="[LOG]...", nargs=-1)
@with_log_options
@click.option("--policy", help="One of the definition's policies, instead of the one that it names.")
@click.option("--method", help="simulation or classifier, instead of the definition's method.")
@click.option("--out", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="The model file to write.")
@click.option("--publish", is_flag=True, help="Add the model to the registry, and promote it if it passes the gate.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds the candidate search.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings(*REDIS)
def command(
    source: str,
    logs: tuple[str, ...],
    policy: str | None,
    method: str | None,
    out: Path | None,
    publish: bool,
    seed: int,
    as_json: bool,
    settings: Settings,
    **log_options: Any,
) -> None:
    """Train a model, and evaluate it on the newest searches.

    It learns from the logs or, without any, from the journal.
    """
    declared = load_definition(source)
    definition = declared.with_options(policy=policy, method=method)
    if not logs and any(log_options.values()):
        raise click.UsageError("--catalog and --outcomes need a LOG: the journal has its own fields and outcomes.")
    if out:
        outcome_paths = [path for _, path in log_options["outcome_tables"]]
        _check_output_path(out, [source, *logs, log_options["catalog"], *outcome_paths])
    incumbent = load_active_model(settings, definition) if publish else None
    with progress_bar() as progress:
        log = (
            read_log(definition, logs, progress, max_items=get_max_training_items(definition), **log_options)
            if logs
            else read_journal(settings, definition, progress)
        )
        model = train_model(
            definition,
            log,
            incumbent=incumbent,
            default_policy=declared.policy,
            refit=not publish,
            seed=seed,
            progress=progress,
        )
    if out:
        model.save(out)
    if as_json:
        print_json(_summarize_model(model))
    else:
        print_gate_result(model)
    if out:
        click.echo(f"Wrote model {model.digest} to {out}.", err=True)
    if publish:
        click.echo(str(publish_model(settings, model)), err=True)
    elif not out:
        click.echo("The model was not saved: give --out FILE or --publish.", err=True)


def _check_output_path(out: Path, input_paths: list[str | Path | None]) -> None:
    if not out.parent.is_dir():
        raise JugglerError(f"--out {out}: the directory {out.parent} does not exist")
    if out.exists() and any(path and Path(path).exists() and out.samefile(path) for path in input_paths):
        raise JugglerError(f"--out {out} would overwrite an input")


def _summarize_model(model: Model) -> dict[str, object]:
    return {
        "model": model.digest,
        "policy": model.definition.policy,
        "method": model.method,
        "searches": model.search_count,
        "verdict": model.gate_result,
        "position_bias": model.gate_result and model.gate_result.position_bias,
        "notes": model.notes,
    }
