"""From a record to structs: the size check, the codec and the optional transform."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs import Codec, get_codec
from stream_app.messages.codecs.base import convert_message
from stream_app.messages.limits import MAX_MESSAGE_BYTES
from stream_app.messages.transform import get_transform
from stream_app.messages.transform_input import convert_enriched_event

type ReadResult = tuple[int, Any]
"""The index of a record, and one of its structs or an InvalidMessageError."""

_encode_json = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


class MessageReader:
    """Reads one message as a struct of `message_type`. A bad message raises InvalidMessageError."""

    def __init__(self, message_type: Any, format: str | Codec = "json") -> None:
        self._decode = (get_codec(format) if isinstance(format, str) else format).create_decoder(message_type)
        self.convert: Callable[[object], Any] = partial(convert_message, target_type=message_type)

    def decode(self, value: bytes | None) -> Any:
        """Decode the encoded message `value`."""
        if not value:
            actual = "a null" if value is None else "an empty"
            raise InvalidMessageError(f"Expected `object`, got {actual} value - at `$`")
        if len(value) > MAX_MESSAGE_BYTES:
            raise InvalidMessageError(f"{len(value):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        return self._decode(value)


class RecordReader:
    """Reads records as structs of `message_type`, through the transform `transform_name` if `definition` has it."""

    def __init__(self, definition: Definition, transform_name: str, message_type: Any, format: str | Codec) -> None:
        expression = definition.transforms.get(transform_name)
        self._transform = None if expression is None else get_transform(transform_name, expression)
        self._transform_name = transform_name
        self._record_reader = MessageReader(Any if self._transform else message_type, format)
        self._output_reader = MessageReader(message_type) if self._transform else self._record_reader

    def read_records(self, records: Iterable[Any], *, encoded: bool) -> Iterable[ReadResult]:
        """Return the results of `records`, which are bytes if `encoded` and else plain data, in order.

        A record has one result that is an error, or else one struct; under a transform, any number of structs.
        """
        if encoded and self._transform:
            records = ((record and convert_enriched_event(record)) or record for record in records)
        results = _read_all(self._record_reader.decode if encoded else self._record_reader.convert, records)
        return results if self._transform is None else self._apply_transform(list(results))

    def _apply_transform(self, records: list[ReadResult]) -> Iterator[ReadResult]:
        assert self._transform
        valid = [_encode_json(record) for _, record in records if not isinstance(record, InvalidMessageError)]
        results = iter(self._transform.apply(valid))
        for index, record in records:
            outputs = record if isinstance(record, InvalidMessageError) else next(results)
            if isinstance(outputs, InvalidMessageError):
                yield index, outputs
                continue
            try:
                structs = [self._output_reader.decode(output.encode()) for output in outputs]
            except InvalidMessageError as error:
                structs = [InvalidMessageError(f"the output of transforms.{self._transform_name}: {error}")]
            yield from ((index, struct) for struct in structs)


def _read_all(read: Callable[[Any], Any], records: Iterable[Any]) -> Iterator[ReadResult]:
    for index, record in enumerate(records):
        try:
            yield index, read(record)
        except InvalidMessageError as error:
            yield index, error.with_traceback(None)
