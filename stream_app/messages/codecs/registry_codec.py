"""What the binary formats share whose messages can be read only with a schema from a registry."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar, override

import msgspec

from stream_app.config.definition import Definition
from stream_app.config.settings import SettingsError
from stream_app.errors import DefinitionError, InvalidMessageError
from stream_app.messages.codecs.base import (
    DECODE_ERRORS,
    Codec,
    Decoder,
    Encoder,
    MessageKind,
    describe_decode_error,
    describe_format_mismatch,
)
from stream_app.messages.codecs.schema_registry import PREFIX_BYTES, SchemaRegistry, has_prefix
from stream_app.messages.limits import DEPTH_ERROR
from stream_app.runtime.extras import require_extra
lazy from stream_app.messages.json_schema import Schema, build_message_schema, conform_value

type PayloadReader = Callable[[bytes], Any]
type PayloadWriter = Callable[[Any], bytes]

_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class RegistryCodec(Codec):
    """Each message is read with its writer's schema and matched to the definition by field name, as JSON is.

    So a producer may add, remove and reorder fields at any time.
    """

    schema_type: ClassVar[str]  # as the registry names it
    library_name: ClassVar[str]  # a module of the extra that has the format's name

    @abstractmethod
    def compile_reader(self, schema_text: str, references: list[tuple[str, str]]) -> PayloadReader:
        """Return the function that reads what follows the prefix, as dicts and lists."""

    @abstractmethod
    def compile_writer(self, kind: MessageKind, schema: Schema) -> tuple[str, PayloadWriter]:
        """Translate the JSON `schema`. Returns the text to register, and the function that writes a dict."""

    @cached_property
    def registry(self) -> SchemaRegistry:
        if self.registry_config is None:
            raise SettingsError(f"JUGGLER_FORMAT={self.name} needs the registry's URL in JUGGLER_SCHEMA_REGISTRY.")
        for module_name in ("confluent_kafka", "authlib", self.library_name):
            require_extra(self.name, module_name, f"JUGGLER_FORMAT={self.name}")
        return SchemaRegistry(self.registry_config, self.schema_type, self.compile_reader)

    @override
    def create_decoder(self, target_type: Any = Any) -> Decoder:
        get_reader, decode_json = self.registry.get_compiled_schema, msgspec.json.Decoder(target_type).decode

        def decode(value: bytes) -> Any:
            if not has_prefix(value):
                reason = f"Expected {self.name} after a zero byte and a schema id, got no such prefix"
                raise InvalidMessageError(describe_format_mismatch(self.name, value) or reason)
            read_payload = get_reader(value)
            try:
                # Through JSON, so that times, decimals and UUIDs arrive as they would from a JSON producer.
                text = _encode_json(read_payload(value[PREFIX_BYTES:]))
            except RecursionError:
                raise InvalidMessageError(DEPTH_ERROR) from None
            except Exception as error:  # the libraries raise many types, and may quote the message
                schema_id = int.from_bytes(value[1:PREFIX_BYTES])
                reason = f"Expected {self.name} of the schema {schema_id}, got other bytes ({type(error).__name__})"
                raise InvalidMessageError(reason) from None
            try:
                return decode_json(text)
            except DECODE_ERRORS as error:
                raise InvalidMessageError(describe_decode_error(error)) from None

        return decode

    @override
    def create_encoder(self, definition: Definition, kind: MessageKind, topic: str | None = None) -> Encoder:
        if topic is None:
            raise ValueError(f"an encoder of {self.name} needs the topic whose subject holds its schema")
        registry, schema = self.registry, build_message_schema(definition, kind)
        schema_text, write_payload = self.compile_writer(kind, schema)
        get_prefix = registry.start_registration(topic, schema_text)

        def encode(message: object) -> bytes:
            fields = msgspec.to_builtins(message)
            return get_prefix() + write_payload(fields if kind == "ranking" else conform_value(fields, schema))

        return encode

    @override
    def count_ready(self, values: Iterable[bytes | None]) -> int | None:
        return self.registry.count_ready(values)

    @override
    def check_registry(self) -> None:
        self.registry.check_connection()

    def check_field_name(self, key: str) -> str:
        """Return `key`, or raise DefinitionError if it cannot name a field in this format."""
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            raise DefinitionError(f"{key!r} cannot be a field name in {self.name}: give it another key in [paths]")
        return key


def to_type_name(key: str) -> str:
    """Return the name for the type of the nested field `key`, such as `ItemsValue` for `items`."""
    return "".join(word.capitalize() or "X" for word in key.split("_")) + "Value"
