"""JSON, plain or behind a schema registry's prefix."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, override

import msgspec

from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs.base import (
    DECODE_ERRORS,
    Codec,
    Decoder,
    Encoder,
    MessageKind,
    convert_message,
    describe_decode_error,
    describe_format_mismatch,
)
from stream_app.messages.codecs.schema_registry import PREFIX_BYTES, SchemaRegistry
from stream_app.messages.limits import check_json_depth
from stream_app.runtime.extras import require_extra
lazy from stream_app.messages.json_schema import build_message_schema


class JsonCodec(Codec):
    """JSON describes itself, so decoding never needs a registry. With one, encoded messages carry a schema id."""

    name = "json"

    @cached_property
    def registry(self) -> SchemaRegistry | None:
        if self.registry_config is None:
            return None
        for module_name in ("confluent_kafka", "authlib"):
            require_extra("json-schema", module_name, "JUGGLER_SCHEMA_REGISTRY")
        return SchemaRegistry(self.registry_config, "JSON")

    @override
    def create_decoder(self, target_type: Any = Any) -> Decoder:
        decode_strict = msgspec.json.Decoder(target_type).decode

        def decode(value: bytes) -> Any:
            if value[0] == 0 and value[PREFIX_BYTES:].lstrip().startswith((b"{", b"[")):
                value = value[PREFIX_BYTES:]
            check_json_depth(value)
            try:
                return decode_strict(value)
            except RecursionError as error:
                raise InvalidMessageError(describe_decode_error(error)) from None
            except DECODE_ERRORS as error:
                reason = describe_format_mismatch(self.name, value) or describe_decode_error(error)
            try:
                message = json.loads(value)  # Python's own encoder writes NaN and Infinity, which strict JSON lacks
            except ValueError, RecursionError:
                raise InvalidMessageError(reason) from None
            return convert_message(message, target_type)

        return decode

    @override
    def create_encoder(self, definition: Definition, kind: MessageKind, topic: str | None = None) -> Encoder:
        encode_plain = msgspec.json.Encoder().encode
        if topic is None or self.registry is None:
            return encode_plain
        schema_text = json.dumps(build_message_schema(definition, kind))
        get_prefix = self.registry.start_registration(topic, schema_text)
        return lambda message: get_prefix() + encode_plain(message)

    @override
    def count_ready(self, values: Iterable[bytes | None]) -> int | None:
        return self.registry.count_ready(values) if self.registry else None

    @override
    def check_registry(self) -> None:
        if self.registry:
            self.registry.check_connection()


CODEC = JsonCodec
