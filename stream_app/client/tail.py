"""Reading any topic as JSON Lines."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial

import msgspec
from aiokafka import ConsumerRecord

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.admin import ensure_topics, list_partitions
from stream_app.kafka.clients import KafkaError, open_consumer
from stream_app.messages.codecs import Decoder, get_codec
from stream_app.storage.served_record import decode_served_record


async def tail_topic(settings: Settings, topic: str, *, new: bool, follow: bool) -> AsyncGenerator[list[bytes]]:
    """Yield the lines of each fetch from `topic`, without joining a consumer group.

    Starts at the topic's end if `new`, and else at its first record. Ends at the current end unless `follow`.
    """
    if topic in settings.topics:
        await ensure_topics(settings, [topic])
    formatters: dict[str, Callable[[ConsumerRecord], bytes]] = {
        settings.topics.dead_letters: _format_envelope,
        settings.topics.served: _format_served_record,
    }
    decoders = [get_codec(source).create_decoder() for source in (settings, "msgpack")]
    format_record = formatters.get(topic, partial(_format_message, decoders))
    async with open_consumer(settings) as client:
        if not (partitions := await list_partitions(client, [topic])):
            raise KafkaError(f"There is no topic {topic}. Juggler's are {', '.join(settings.topics)}.")
        client.assign(partitions)
        end_offsets = await client.end_offsets(partitions)
        if new:
            await client.seek_to_end()
        while follow or any([await client.position(partition) < end for partition, end in end_offsets.items()]):
            for records in (await client.getmany(timeout_ms=200)).values():
                yield [format_record(record) for record in records]


def _format_message(decoders: list[Decoder], record: ConsumerRecord) -> bytes:
    """Return JSON on one line, what one of `decoders` accepts as JSON, and anything else in an envelope."""
    if record.value:
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.json.format(bytes(record.value), indent=-1)
        for decode in decoders:
            with suppress(JugglerError, ValueError, TypeError, RecursionError):
                return msgspec.json.encode(decode(record.value))
    return _format_envelope(record)


def _format_served_record(record: ConsumerRecord) -> bytes:
    """Return the record's fields by their stored names, with its arrays in Base64."""
    try:
        served = decode_served_record(record.value or b"")
    except JugglerError:
        return _format_envelope(record)
    return msgspec.json.encode(
        {field.encode_name: getattr(served, field.name) for field in msgspec.structs.fields(served)}
    )


def _format_envelope(record: ConsumerRecord) -> bytes:
    headers = {name: _decode_text(value) for name, value in record.headers}
    envelope = {"headers": headers, "key": _decode_text(record.key), "value": _decode_text(record.value)}
    return msgspec.json.encode(envelope)


def _decode_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")
