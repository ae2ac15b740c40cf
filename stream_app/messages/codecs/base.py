"""The interface of a message format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from stream_app.config.definition import Definition
from stream_app.config.settings import SchemaRegistryConfig
from stream_app.errors import InvalidMessageError, JugglerError
from stream_app.messages.limits import DEPTH_ERROR
lazy from stream_app.messages.json_schema import build_message_schema

type MessageKind = Literal["search", "outcome", "catalog", "ranking"]
type Decoder = Callable[[bytes], Any]
type Encoder = Callable[[object], bytes]

#: What msgspec raises for a message that is malformed or has the wrong type.
DECODE_ERRORS = (msgspec.DecodeError, ValueError, TypeError, RecursionError)


class SchemaUnavailableError(JugglerError):
    """The schema registry cannot be reached. The message may be valid, so it must be retried and never dropped."""


class Codec(ABC):
    """Converts between the bytes of a record's value and messages."""

    name: ClassVar[str]

    def __init__(self, registry_config: SchemaRegistryConfig | None = None) -> None:
        self.registry_config = registry_config

    @abstractmethod
    def create_decoder(self, target_type: Any = Any) -> Decoder:
        """Return the function that decodes a non-empty value into `target_type`; `Any` gives dicts and lists.

        It raises InvalidMessageError. It blocks to look up an unknown schema, and may then raise
        SchemaUnavailableError; neither happens for the values that `count_ready` counts.
        """

    @abstractmethod
    def create_encoder(self, definition: Definition, kind: MessageKind, topic: str | None = None) -> Encoder:
        """Return the function that encodes a message of `kind`, given as a dict or a Struct.

        With a schema registry, the schema is registered for `topic`, and the function blocks as a decoder does.
        """

    def count_ready(self, values: Iterable[bytes | None]) -> int | None:
        """Return how many leading `values` can be processed without a request to the registry, or None for all.

        Starts the missing requests in the background, and never blocks.
        """
        return None

    def check_registry(self) -> None:  # noqa: B027
        """Raise a JugglerError if this codec needs a schema registry that cannot be used. Blocks."""

    def format_schema(self, definition: Definition, kind: MessageKind | None) -> str:
        """Return the schema of one `kind` of message, or of all, in the format's own language or as JSON Schema."""
        return msgspec.json.format(msgspec.json.encode(build_message_schema(definition, kind))).decode()


class _NumpyValueError(Exception):
    """A message has a numpy scalar or array, which msgspec does not convert."""


# msgspec looks up a struct's keys in any subscriptable object, to which a numpy scalar responds with IndexError.
_UNWRAPPING_ERRORS = (msgspec.ValidationError, OverflowError, IndexError, _NumpyValueError)


def convert_message(message: object, target_type: Any) -> Any:
    """Convert dicts and lists to `target_type`; numpy values count as Python's.

    Raises InvalidMessageError, also for text that is not valid UTF-8.
    """
    try:
        try:
            converted = msgspec.convert(message, target_type)
            # A lone surrogate would otherwise fail later, when the ranking is encoded.
            msgspec.msgpack.encode(converted, enc_hook=_encode_unknown_value)
        except _UNWRAPPING_ERRORS:
            converted = msgspec.convert(unwrap_numpy_values(message), target_type)
            msgspec.json.encode(converted, enc_hook=str)  # it is slower, but takes any integer
    except DECODE_ERRORS as error:
        raise InvalidMessageError(describe_decode_error(error)) from None
    return converted


def unwrap_numpy_values(value: Any) -> Any:
    """Return a copy of the dicts and lists of `value`, with Python's values for numpy's scalars and arrays."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):  # such as a data frame's column
        value = np.asarray(value)
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(map(unwrap_numpy_values, value))
    if isinstance(value, Mapping):
        return {key: unwrap_numpy_values(entry) for key, entry in value.items()}
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _encode_unknown_value(value: object) -> str:
    if hasattr(value, "__array__"):
        raise _NumpyValueError
    return str(value)


def describe_decode_error(error: Exception) -> str:
    """Return the reason for a dead letter. It never quotes the message."""
    if isinstance(error, RecursionError):
        return DEPTH_ERROR
    return "Expected UTF-8 text, got bytes that are not" if isinstance(error, UnicodeError) else str(error)


def describe_format_mismatch(format_name: str, value: bytes) -> str | None:
    """Return the reason for a dead letter if the undecodable `value` starts like another format than `format_name`."""
    if value[0] == 0 and len(value) > 5:
        detected = "Avro or Protobuf from a schema registry"
    elif value[0] >> 4 == 8 or value[0] == 0xDE:
        detected = "msgpack"
    elif value[0] == ord("{"):
        detected = "json"
    else:
        return None
    if detected == format_name:
        return None
    return f"Expected {format_name}, got what looks like {detected}: check JUGGLER_FORMAT"
