"""The settings as command-line flags."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from stream_app.config.settings import Settings, get_flag_name, get_variable_name

KAFKA = ("kafka", "topic", "outcome_topics", "partitions", "replication_factor", "prefix", "format", "schema_registry")
REDIS = ("redis", "prefix")

type Command = Callable[..., Any]


def with_settings(*prefixes: str) -> Callable[[Command], Command]:
    """Pass a command `settings`, read from its flags and the environment.

    Every setting is a flag. Given `prefixes`, `--help` lists only the settings whose names start with one.
    """
    specs = dataclasses.fields(Settings)

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(*args: Any, **kwargs: Any) -> Any:
            flags = {spec.name: kwargs.pop(f"setting_{spec.name}") for spec in specs}
            return function(*args, settings=Settings.load(**flags), **kwargs)

        for spec in reversed(specs):
            default = f", default {spec.metadata['default']}" if spec.metadata["default"] else ""
            click.option(
                get_flag_name(spec.name),
                f"setting_{spec.name}",
                help=f"{spec.metadata['help']} [{get_variable_name(spec.name)}{default}]",
                hidden=not spec.name.startswith(prefixes or ""),
            )(command)
        return command

    return decorate
