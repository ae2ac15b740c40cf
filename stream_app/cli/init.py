"""`juggler init`: draft a definition from a log."""

from pathlib import Path

import click

from stream_app.cli.log_options import with_log_options
lazy from stream_app.datasets.inference.drafting import infer_definition


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@with_log_options
@click.option("--search-id", metavar="COLUMN", help="The column of search ids, if the inferred one is wrong.")
@click.option("--item-id", metavar="COLUMN", help="The column of item ids.")
@click.option("--position", metavar="COLUMN", help="The column of the positions in which items were shown.")
@click.option("--outcome", "outcome_headers", metavar="COLUMN", multiple=True, help="A 0/1 column. Repeatable.")
def command(
    logs: tuple[Path, ...],
    catalog: Path | None,
    outcome_tables: list[tuple[str, Path]],
    outcome_headers: tuple[str, ...],
    **headers: str | None,
) -> None:
    """Print a draft definition for a log.

    Its comments say what was inferred. Save it with `juggler init log.csv > shop.toml`.
    """
    role_headers = {role: header for role, header in headers.items() if header}
    text = infer_definition(logs, role_headers, outcome_headers, catalog=catalog, outcome_tables=outcome_tables)
    click.echo(text.encode(errors="replace"), nl=False)
