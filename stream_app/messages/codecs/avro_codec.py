"""Avro, through a schema registry."""

import json
from io import BytesIO
from typing import Any, override

lazy import fastavro
lazy from fastavro import _read_py

from stream_app.config.definition import Definition
from stream_app.messages.codecs.base import MessageKind
from stream_app.messages.codecs.registry_codec import PayloadReader, PayloadWriter, RegistryCodec, to_type_name
lazy from stream_app.messages.json_schema import (
    Schema,
    build_message_schema,
    get_primary_type,
    is_optional,
    list_message_kinds,
)

_SCALAR_TYPES = {"string": "string", "number": "double", "integer": "long", "boolean": "boolean"}


class AvroCodec(RegistryCodec):
    name = "avro"
    schema_type = "AVRO"
    library_name = "fastavro"

    @override
    def compile_reader(self, schema_text: str, references: list[tuple[str, str]]) -> PayloadReader:
        named_schemas: dict[str, Any] = {}
        for _, text in references:
            fastavro.parse_schema(json.loads(text), named_schemas)
        schema = fastavro.parse_schema(json.loads(schema_text), named_schemas)
        # The compiled reader has no recursion limit, so a deeply nested message would overflow the C stack.
        read: Any = (_read_py if _is_recursive(schema, named_schemas, ()) else fastavro).schemaless_reader
        return lambda payload: read(BytesIO(payload), schema)

    @override
    def compile_writer(self, kind: MessageKind, schema: Schema) -> tuple[str, PayloadWriter]:
        avro_schema = self._translate_schema(schema, f"juggler.{kind.capitalize()}")
        parsed_schema, write = fastavro.parse_schema(avro_schema), fastavro.schemaless_writer

        def write_payload(fields: Any) -> bytes:
            output = BytesIO()
            write(output, parsed_schema, fields)
            return output.getvalue()

        return json.dumps(avro_schema), write_payload

    @override
    def format_schema(self, definition: Definition, kind: MessageKind | None) -> str:
        records = [
            self._translate_schema(build_message_schema(definition, name), f"juggler.{name.capitalize()}")
            for name in ([kind] if kind else list_message_kinds(definition))
        ]
        return json.dumps(records[0] if kind else records, indent=2)

    def _translate_schema(self, schema: Schema, full_name: str) -> Any:
        match get_primary_type(schema):
            case "object" if "properties" in schema:
                fields = []
                for key, child in schema["properties"].items():
                    field_type = self._translate_schema(child, full_name + to_type_name(key))
                    field = {"name": self.check_field_name(key), "type": field_type}
                    fields.append(
                        field | {"type": ["null", field_type], "default": None} if is_optional(schema, key) else field
                    )
                return {"type": "record", "name": full_name, "fields": fields}
            case "object":
                return {"type": "map", "values": self._translate_schema(schema["additionalProperties"], full_name)}
            case "array":
                item_type = self._translate_schema(schema["items"], full_name)
                return {
                    "type": "array",
                    "items": ["null", item_type] if "null" in schema["items"]["type"] else item_type,
                }
            case scalar_type:
                return _SCALAR_TYPES[scalar_type]


def _is_recursive(schema: Any, named_schemas: dict[str, Any], ancestors: tuple[str, ...]) -> bool:
    """Return whether a record of the parsed `schema` can contain itself."""
    if isinstance(schema, str):
        return schema in ancestors or (
            schema in named_schemas and _is_recursive(named_schemas[schema], named_schemas, ancestors)
        )
    if isinstance(schema, list):
        children = schema
    elif "fields" in schema:
        children, ancestors = [field["type"] for field in schema["fields"]], (*ancestors, schema["name"])
    else:
        children = [schema[key] for key in ("items", "values") if key in schema]
    return any(_is_recursive(child, named_schemas, ancestors) for child in children)


CODEC = AvroCodec
