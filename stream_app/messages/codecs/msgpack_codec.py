"""MessagePack."""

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
    describe_decode_error,
    describe_format_mismatch,
)
from stream_app.messages.limits import check_msgpack_depth


class MessagePackCodec(Codec):
    name = "msgpack"

    @override
    def create_decoder(self, target_type: Any = Any) -> Decoder:
        decode_strict = msgspec.msgpack.Decoder(target_type).decode

        def decode(value: bytes) -> Any:
            check_msgpack_depth(value)
            try:
                return decode_strict(value)
            except DECODE_ERRORS as error:
                reason = describe_format_mismatch(self.name, value) or describe_decode_error(error)
                raise InvalidMessageError(reason) from None

        return decode

    @override
    def create_encoder(self, definition: Definition, kind: MessageKind, topic: str | None = None) -> Encoder:
        return msgspec.msgpack.Encoder().encode


CODEC = MessagePackCodec
