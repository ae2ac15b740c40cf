"""The JSON Schema of a definition's messages, laid out as its `[paths]` says.

The Avro and Protobuf schemas are translated from it, taking the first of each value's types.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from stream_app.config.definition import Definition
from stream_app.messages.catalog_decoder import get_catalog_kinds, get_catalog_paths
from stream_app.messages.codecs import MessageKind
from stream_app.messages.limits import MAX_ITEMS
from stream_app.messages.outcome_decoder import get_outcome_paths
from stream_app.messages.rankings import ARM_NAMES, Ranking
from stream_app.messages.search_decoder import get_optional_search_paths, get_search_paths
from stream_app.messages.transform import BYPASS_KEY

type Schema = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_TRANSFORM_NAMES = {"search": "searches", "outcome": "outcomes", "catalog": "catalog"}
_ID: Schema = {"type": ["string", "integer"], "minLength": 1}
_OPTIONAL_ID: Schema = _ID | {"type": ["string", "integer", "null"]}
_OPTIONAL_IDS: Schema = {"type": ["array", "null"], "items": _ID}
_FIELD_SCHEMAS: dict[str, Schema] = {
    "number": {"type": ["number", "null"]},
    "category": {"type": ["string", "number", "boolean", "null"]},
    "categories": {"type": ["array", "null"], "items": {"type": ["string", "number", "boolean"]}},
    "date": {
        "type": ["string", "number", "null"],
        "description": "ISO 8601 (UTC if it has no offset), or epoch seconds or milliseconds",
    },
}


def list_message_kinds(definition: Definition) -> list[MessageKind]:
    """Return the kinds of message that `definition` has."""
    return (
        ["search", "outcome", "catalog", "ranking"] if definition.catalog.fields else ["search", "outcome", "ranking"]
    )


def build_message_schema(definition: Definition, kind: MessageKind | None = None) -> Schema:
    """Return the schema of one `kind` of message, or else of any, with each kind under `$defs`.

    It says what a producer should send, or a transform should yield. The worker also repairs much else.
    """
    header = {"$schema": _DIALECT, "title": f"{definition.name}: {kind or 'messages'}"}
    if kind:
        return header | _build_kind_schema(definition, kind)
    schemas = {name: _build_kind_schema(definition, name) for name in list_message_kinds(definition)}
    return header | {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in schemas], "$defs": schemas}


def get_primary_type(schema: Schema) -> str:
    """Return the one type that stands for `schema` in a format without unions."""
    return str(schema["type"] if isinstance(schema["type"], str) else schema["type"][0])


def is_optional(object_schema: Schema, key: str) -> bool:
    """Return whether the property `key` of `object_schema` may be absent or null."""
    return key not in object_schema.get("required", ()) or "null" in object_schema["properties"][key]["type"]


def conform_value(value: Any, schema: Schema) -> Any:
    """Return the dicts and lists of `value` with each scalar as its primary type, and each bare id as an object."""
    if value is None:
        return None
    match get_primary_type(schema):
        case "object" if "properties" in schema:
            properties = schema["properties"]
            if not isinstance(value, dict):
                value = {schema["required"][0]: value}
            return {key: conform_value(value[key], properties[key]) for key in properties if key in value}
        case "array":
            return [conform_value(element, schema["items"]) for element in value]
        case "string":
            return str(value)
        case _:
            return value


def _build_kind_schema(definition: Definition, kind: MessageKind) -> Schema:
    if kind == "ranking":
        return _build_ranking_schema()
    build = {"search": _build_search_schema, "outcome": _build_outcome_schema, "catalog": _build_catalog_schema}[kind]
    schema = build(definition)
    if _TRANSFORM_NAMES[kind] in definition.transforms:
        schema["properties"][BYPASS_KEY] = {"type": "boolean", "description": "true if it needs no transform"}
    return schema


def _build_search_schema(definition: Definition) -> Schema:
    search_paths, item_paths = get_search_paths(definition)
    item = _build_object(item_paths, {"id": _ID}, _get_field_schemas(definition.items))
    items = {"type": "array", "maxItems": MAX_ITEMS, "items": item | {"type": ["object", "string", "integer"]}}
    optional = {
        "timestamp": _FIELD_SCHEMAS["date"],
        "user_id": _OPTIONAL_ID,
        "$previous_items": _OPTIONAL_IDS,
        "$policy": {"type": ["string", "null"]},
        **_get_field_schemas(definition.context),
        "$history": _OPTIONAL_IDS,
    }
    paths = search_paths | get_optional_search_paths(definition)
    return _build_object(paths, {"search_id": _ID, "items": items}, optional)


def _build_outcome_schema(definition: Definition) -> Schema:
    paths = get_outcome_paths(definition)
    properties = {
        "search_id": _OPTIONAL_ID,
        "item_id": _ID | {"type": ["string", "integer", "array"], "items": _ID},
        "type": {"type": "string", "enum": list(definition.outcomes)},
        "shown": {"type": "array", "maxItems": MAX_ITEMS, "items": _OPTIONAL_ID},
        "offset": {"type": "integer", "minimum": 0, "maximum": MAX_ITEMS},
        "user_id": _OPTIONAL_ID,
        "timestamp": _FIELD_SCHEMAS["date"],
        "value": _FIELD_SCHEMAS["number"],
    }
    variants = [("search_id", "item_id", "type"), ("search_id", "shown"), ("user_id", "item_id", "type")]
    required = [_build_object(paths, {name: {} for name in names}, {}) for names in variants if names[0] in paths]
    return _build_object(paths, {}, properties) | {"anyOf": required}


def _build_catalog_schema(definition: Definition) -> Schema:
    paths = {"deleted": ("deleted",)} | get_catalog_paths(definition)
    optional = {"deleted": {"type": "boolean"}} | _get_field_schemas(get_catalog_kinds(definition))
    return _build_object(paths, {"id": _ID}, optional)


def _build_ranking_schema() -> Schema:
    schema: Schema = msgspec.json.schema(Ranking)["$defs"]["Ranking"]
    properties = schema["properties"]
    for key, value in properties.items():
        if "anyOf" in value:  # msgspec's form of `T | None`
            [variant] = [variant for variant in value["anyOf"] if variant["type"] != "null"]
            properties[key] = variant | {"type": [variant["type"], "null"]}
    properties["arm"] = {"type": "string", "description": f"one of {', '.join(ARM_NAMES)}"}
    return schema


def _get_field_schemas(kinds: Mapping[str, str]) -> dict[str, Schema]:
    return {name: _FIELD_SCHEMAS[kind] for name, kind in kinds.items()}


def _build_object(paths: Mapping[str, tuple[str, ...]], required: Schema, optional: Schema) -> Schema:
    """Return the schema of an object with each of the named schemas at its path. Names without a path are left out."""
    root: Schema = {"type": "object"}
    for name, leaf in (required | optional).items():
        parent = root
        for depth, key in enumerate(paths.get(name, ()), 1):
            if name in required and key not in parent.setdefault("required", []):
                parent["required"].append(key)
            child = leaf if depth == len(paths[name]) else {"type": "object"}
            parent = parent.setdefault("properties", {}).setdefault(key, child)
    return root
