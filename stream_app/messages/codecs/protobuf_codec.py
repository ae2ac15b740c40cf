"""Protocol Buffers, through a schema registry."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from decimal import Decimal
from importlib import import_module
from io import BytesIO
from typing import Any, NamedTuple, override

lazy from confluent_kafka.schema_registry.serde import SchemaId
lazy from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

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

type Converter = Callable[[Any], Any]

_PACKAGE = "juggler"
_SCALAR_TYPES = {"string": "string", "number": "double", "integer": "int64", "boolean": "bool"}
_FIRST_MESSAGE = b"\0"  # the short form of the message indexes [0], which follow the schema id
_VALUE_TYPE_CONVERTERS: dict[str, Converter] = {
    "confluent.type.Decimal": lambda value: Decimal(int.from_bytes(value.value, signed=True)).scaleb(-value.scale),
    "google.type.Date": lambda value: f"{value.year:04}-{value.month:02}-{value.day:02}",
}


class _Field(NamedTuple):
    label: str  # "", "optional", "repeated" or "map"; a map has string keys
    type_name: str
    name: str


class _Message(NamedTuple):
    name: str
    fields: list[_Field]
    nested: list[_Message]


class ProtobufCodec(RegistryCodec):
    name = "protobuf"
    schema_type = "PROTOBUF"
    library_name = "google.protobuf"

    @override
    def compile_reader(self, schema_text: str, references: list[tuple[str, str]]) -> PayloadReader:
        import_module("confluent_kafka.schema_registry.protobuf")  # loads the files that a schema may import unlisted
        pool = descriptor_pool.DescriptorPool()
        for name, text in [*references, ("juggler-writer.proto", schema_text)]:
            file = descriptor_pb2.FileDescriptorProto.FromString(b64decode(text))
            file.name = name
            _add_file(pool, file)
        converters: dict[str, Converter] = {}
        readers: dict[tuple[int, ...], tuple[Converter, Converter]] = {}

        def read_payload(payload: bytes) -> Any:
            indexes: tuple[int, ...] = (0,)
            start = len(_FIRST_MESSAGE)
            if not payload.startswith(_FIRST_MESSAGE):
                header, prefix = SchemaId("PROTOBUF"), bytes(5)
                start = header.from_bytes(BytesIO(prefix + payload)).tell() - len(prefix)
                indexes = tuple(header.message_indexes or ())
            if indexes not in readers:
                descriptor = pool.FindMessageTypeByName(_get_full_name(file, indexes))
                parse = message_factory.GetMessageClass(descriptor).FromString
                readers[indexes] = parse, _compile_converter(descriptor, converters)
            parse, convert = readers[indexes]
            return convert(parse(payload[start:]))

        return read_payload

    @override
    def compile_writer(self, kind: MessageKind, schema: Schema) -> tuple[str, PayloadWriter]:
        message = self._translate_schema(schema, kind.capitalize())
        file = descriptor_pb2.FileDescriptorProto(name=f"juggler/{kind}.proto", package=_PACKAGE, syntax="proto3")
        _describe_message(message, file.message_type.add(), f".{_PACKAGE}")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{message.name}"))

        def write_payload(fields: Any) -> bytes:
            message = message_class(**(fields if kind == "ranking" else _replace_null_elements(fields)))
            return _FIRST_MESSAGE + bytes(message.SerializeToString())

        return b64encode(file.SerializeToString()).decode(), write_payload

    @override
    def format_schema(self, definition: Definition, kind: MessageKind | None) -> str:
        lines = ['syntax = "proto3";', "", f"package {_PACKAGE};"]
        for name in [kind] if kind else list_message_kinds(definition):
            message = self._translate_schema(build_message_schema(definition, name), name.capitalize())
            lines += ["", *_format_message(message)]
        return "\n".join(lines)

    def _translate_schema(self, schema: Schema, name: str) -> _Message:
        message = _Message(name, [], [])
        for key, child in schema["properties"].items():
            label = "optional" if is_optional(schema, key) else ""
            if get_primary_type(child) == "array":
                label, child = "repeated", child["items"]
            elif "additionalProperties" in child:
                label, child = "map", child["additionalProperties"]
            if "properties" in child:
                message.nested.append(self._translate_schema(child, type_name := to_type_name(key)))
            else:
                type_name = _SCALAR_TYPES[get_primary_type(child)]
            message.fields.append(_Field(label, type_name, self.check_field_name(key)))
        return message


def _format_message(message: _Message) -> Iterator[str]:
    yield f"message {message.name} {{"
    for number, (label, type_name, name) in enumerate(message.fields, 1):
        declaration = f"map<string, {type_name}>" if label == "map" else f"{label} {type_name}".strip()
        yield f"  {declaration} {name} = {number};"
    for nested in message.nested:
        yield ""
        yield from (f"  {line}".rstrip() for line in _format_message(nested))
    yield "}"


def _describe_message(message: _Message, descriptor: Any, scope: str) -> None:
    """Fill the DescriptorProto `descriptor` as protoc would from the text of `_format_message`."""
    descriptor.name, scope = message.name, f"{scope}.{message.name}"
    for number, (label, type_name, name) in enumerate(message.fields, 1):
        field = descriptor.field.add(name=name, number=number)
        field.label = field.LABEL_REPEATED if label in ("repeated", "map") else field.LABEL_OPTIONAL
        if label == "optional":
            field.proto3_optional, field.oneof_index = True, len(descriptor.oneof_decl)
            oneof_name = name if name.startswith("_") else f"_{name}"
            while oneof_name in [other.name for other in (*message.fields, *descriptor.oneof_decl)]:
                oneof_name = f"X{oneof_name}"
            descriptor.oneof_decl.add(name=oneof_name)
        elif label == "map":
            entry_fields = [_Field("", "string", "key"), _Field("", type_name, "value")]
            type_name = "".join(map(str.capitalize, name.split("_"))) + "Entry"
            _describe_message(_Message(type_name, entry_fields, []), entry := descriptor.nested_type.add(), scope)
            entry.options.map_entry = True
        if type_name in _SCALAR_TYPES.values():
            field.type = getattr(field, f"TYPE_{type_name.upper()}")
        else:
            field.type, field.type_name = field.TYPE_MESSAGE, f"{scope}.{type_name}"
    for nested in message.nested:
        _describe_message(nested, descriptor.nested_type.add(), scope)


def _replace_null_elements(value: Any) -> Any:
    """A repeated field cannot hold null, so the empty string stands for it."""
    if isinstance(value, dict):
        return {key: _replace_null_elements(child) for key, child in value.items()}
    if isinstance(value, list):
        return ["" if element is None else _replace_null_elements(element) for element in value]
    return value


def _add_file(pool: Any, file: Any) -> None:
    """Add the FileDescriptorProto `file` to `pool`, after the standard files that it imports."""
    for name in [*file.dependency, file.name]:
        try:
            pool.FindFileByName(name)
        except KeyError:
            if name == file.name:
                pool.Add(file)
            else:
                serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
                _add_file(pool, descriptor_pb2.FileDescriptorProto.FromString(serialized))


def _get_full_name(file: Any, indexes: tuple[int, ...]) -> str:
    names, candidates = [file.package] if file.package else [], file.message_type
    for index in indexes:
        names.append(candidates[index].name)
        candidates = candidates[index].nested_type
    return ".".join(names)


def _compile_converter(descriptor: Any, converters: dict[str, Converter]) -> Converter:
    """Return the function that turns a message of `descriptor` into a dict, several times as fast as MessageToDict.

    A number, boolean or enum without presence is its default when absent. Any other absent field is left out.
    `converters` holds those already compiled, by full name, since a type may contain itself.
    """
    full_name = descriptor.full_name
    if full_name.startswith("google.protobuf."):  # Timestamp, the wrappers and Struct have plain JSON forms
        return json_format.MessageToDict  # type: ignore[no-any-return]
    if converter := converters.get(full_name) or _VALUE_TYPE_CONVERTERS.get(full_name):
        return converter
    defaults: dict[str, Any] = {}
    names = {field: field.name for field in descriptor.fields}
    field_converters: dict[str, Converter] = {}

    def convert(message: Any) -> dict[str, Any]:
        fields = defaults | {names[field]: value for field, value in message.ListFields() if field in names}
        for name, convert_field in field_converters.items():
            if name in fields:
                fields[name] = convert_field(fields[name])
        return fields

    converters[full_name] = convert
    for field in descriptor.fields:
        if convert_field := _compile_field_converter(field, converters):
            field_converters[field.name] = convert_field
        if (
            not field.is_repeated
            and (field.has_default_value or not field.has_presence)
            and field.default_value not in ("", b"")
        ):
            defaults[field.name] = field.default_value
    return convert


def _compile_field_converter(field: Any, converters: dict[str, Converter]) -> Converter | None:
    """Return the function that converts the value of `field`, or None if it needs no conversion."""
    convert: Converter | None = None
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert_value = _compile_field_converter(field.message_type.fields_by_name["value"], converters)
        return lambda entries: {
            str(key): convert_value(value) if convert_value else value for key, value in entries.items()
        }
    if field.message_type:
        convert = _compile_converter(field.message_type, converters)
    elif field.enum_type:
        labels = {value.number: value.name for value in reversed(field.enum_type.values)}
        convert = lambda number: labels.get(number, number)  # noqa: E731
    if not field.is_repeated:
        return convert
    if field.type == field.TYPE_STRING:
        return lambda elements: [element or None for element in elements]
    return (lambda elements: list(map(convert, elements))) if convert else list


CODEC = ProtobufCodec
