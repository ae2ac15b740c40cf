"""`juggler export`."""

from collections.abc import Iterator
from pathlib import Path

import click
lazy import numpy as np

from stream_app.cli.options import REDIS, with_settings
from stream_app.cli.output import progress_bar
from stream_app.config.settings import Settings
lazy from stream_app.batch import SearchLog
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.datasets.files import get_file_format
lazy from stream_app.datasets.log_writer import Extra, write_log_chunks
lazy from stream_app.storage.journal import Journal
lazy from stream_app.storage.journal_sample import iter_sample_chunks
lazy from stream_app.storage.model_registry import ModelRegistry
lazy from stream_app.storage.redis_store import RedisStore

definition_option = click.option(
    "--definition", "source", metavar="DEF", help="By default, that of the worker that started last."
)


@click.command("export")
@click.argument("file", type=Path)
@definition_option
@with_settings(*REDIS)
def command(file: Path, source: str | None, settings: Settings) -> None:
    """Write the journal as a log, with each search's arm, model and policy.

    FILE's name gives its format: .csv, .parquet or .jsonl. Searches still waiting for outcomes are left out.
    """
    get_file_format(file)  # refuses a wrong name before the journal is read
    store, search_count, outcome_count = RedisStore(settings), 0, 0
    definition = load_definition(source) if source else ModelRegistry(store).read_index().get_deployment().definition

    def iter_chunks() -> Iterator[tuple[SearchLog, Extra]]:
        nonlocal search_count, outcome_count
        with progress_bar() as progress:
            for log, received_at, models, policies in iter_sample_chunks(Journal(store), definition, progress):
                np.copyto(log.batch.timestamps, received_at, where=np.isnan(log.batch.timestamps))
                search_count, outcome_count = search_count + len(log), outcome_count + int(log.outcomes.sum())
                yield log, {"model": models, "policy": policies}

    write_log_chunks(definition, iter_chunks(), file)
    click.echo(f"Wrote {search_count:,} searches with {outcome_count:,} outcomes to {file}.")
