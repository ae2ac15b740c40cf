"""Creating a definition from a file, a preset, TOML text or plain data. Every function raises DefinitionError."""

import tomllib
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Struct

from stream_app.config.definition import Definition, Metric, require_choice
from stream_app.config.validation import validate_definition
from stream_app.errors import DefinitionError


def read_presets() -> dict[str, str]:
    """Return the TOML text of each definition that ships with Juggler, by name."""
    files = sorted(resources.files("stream_app.presets").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file.read_text() for file in files if file.name.endswith(".toml")}


def load_definition(source: str | PathLike[str]) -> Definition:
    """Read the definition that `source` names: a path, or a preset."""
    path = Path(source)
    if not path.is_file() and str(source) in read_presets():
        return parse_definition(read_presets()[str(source)])
    try:
        return parse_definition(path.read_text("utf-8-sig"))
    except OSError as error:
        raise DefinitionError(f"{path}: {error.strerror}. The presets are: {', '.join(read_presets())}") from None
    except UnicodeDecodeError:
        raise DefinitionError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from None


def parse_definition(text: str) -> Definition:
    """Read a definition from the TOML in `text`."""
    try:
        return build_definition(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise DefinitionError(f"not valid TOML: {error}") from None


def build_definition(table: dict[str, Any]) -> Definition:
    """Convert `table` to a definition, add its implicit entries, and validate it."""
    definition: Definition = _convert_section(table, Definition, "")
    if definition.pinned:
        definition.items.setdefault(definition.pinned, "category")
    if not any(metric.kind == "ndcg" for metric in definition.metrics.values()):
        definition.metrics.setdefault("ndcg", Metric(kind="ndcg"))
    validate_definition(definition)
    only_policy = next(iter(definition.policies)) if len(definition.policies) == 1 else None
    return definition.with_options(policy=definition.policy or only_policy)


def _convert_section(value: Any, value_type: Any, path: str) -> Any:
    """Convert the structs in `value` innermost first, so that an error names the section's `path` and valid keys."""
    container, arguments = get_origin(value_type), get_args(value_type)
    if container is dict and isinstance(value, dict):
        return {key: _convert_section(entry, arguments[1], f"{path}.{key}") for key, entry in value.items()}
    if container in (list, tuple) and isinstance(value, list):
        return [_convert_section(entry, arguments[0], f"{path}[{index}]") for index, entry in enumerate(value)]
    if not (isinstance(value_type, type) and issubclass(value_type, Struct)):
        return value
    if isinstance(value, dict):
        field_types = {field.encode_name: field.type for field in msgspec.structs.fields(value_type)}
        for key in value:
            require_choice(f"a key of {path or 'the definition'}", key, field_types)
        prefix = f"{path}." if path else ""
        value = {key: _convert_section(entry, field_types[key], prefix + key) for key, entry in value.items()}
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise DefinitionError(f"{path or 'the definition'}: {error}") from None
