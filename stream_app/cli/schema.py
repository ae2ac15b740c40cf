"""`juggler schema`: the schemas of the messages."""

import click

from stream_app.config.settings import FORMATS
lazy from stream_app.config.definition_loader import load_definition
lazy from stream_app.messages.codecs import MessageKind, get_codec


@click.command()
@click.argument("source", metavar="DEF")
@click.option(
    "--message", "kind", type=click.Choice(["search", "outcome", "catalog", "ranking"]), help="Print only this one."
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="json",
    envvar="JUGGLER_FORMAT",
    help="json and msgpack print JSON Schema. [JUGGLER_FORMAT, default json]",
)
def command(source: str, kind: MessageKind | None, format_name: str) -> None:
    """Print the JSON, Avro or Protobuf schema of a definition's messages."""
    click.echo(get_codec(format_name).format_schema(load_definition(source), kind))
