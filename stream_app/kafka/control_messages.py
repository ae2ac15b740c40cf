"""The messages of the control topic. They are JSON in every format, and users may write them too."""

import asyncio

import msgspec
from aiokafka import AIOKafkaProducer

from stream_app.config.settings import Settings
from stream_app.errors import InvalidMessageError
from stream_app.kafka import admin, clients

CONTROL_PARTITION = 0  # one partition holds all control messages, so that they are totally ordered


class ControlMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """One instruction to the workers. Readers skip an `action` that they do not know, and ignore unknown keys."""

    action: str
    #: For `traffic`: `off`, `shadow` or a percentage.
    traffic: str = ""
    #: For a republished message: when the original was published, in epoch seconds. It never overrides a later one.
    renews: float | None = None
    #: For `forget`: the hash of the user to erase, and when that was requested, in epoch seconds.
    user_hash: str | None = None
    timestamp: float | None = None
    #: For `confirm`: the worker that has applied the message at the offset `confirms`.
    worker: str | None = None
    confirms: int | None = None
    #: For `claim`: the name and the fields of the definition that owns the prefix, and whether it replaces another.
    name: str | None = None
    fields: tuple[str, ...] = ()
    rename: bool = False

    @property
    def key(self) -> bytes:
        """The record key. Compaction keeps the last message of each action and subject."""
        subject = self.user_hash or self.worker
        return (f"{self.action}:{subject}" if subject else self.action).encode()


def decode_control_message(value: bytes | None) -> ControlMessage:
    """Decode a record's `value`. Raises InvalidMessageError."""
    try:
        fields = msgspec.json.decode(value or b"", type=dict[str, object])
        if fields.get("action") == "retrain":  # a user's own keys, such as `timestamp`, may have any type
            return ControlMessage("retrain")
        return msgspec.convert(fields, ControlMessage)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidMessageError(f"Expected a control message in JSON ({type(error).__name__})") from None


async def send_control_message(
    settings: Settings, message: ControlMessage, *, create_topic: bool = False, producer: AIOKafkaProducer | None = None
) -> int:
    """Publish `message`, with an open `producer` or a new one, and return its offset.

    Raises KafkaError. Without `create_topic` or `producer`, a missing control topic is reported as a wrong prefix.
    """
    topic = settings.topics.control
    if producer is None:
        if create_topic:
            await admin.ensure_topics(settings, [topic])
        elif not await admin.topic_exists(settings, topic):
            raise clients.KafkaError(
                f"There is no topic {topic} at {settings.kafka}, so no worker has run with the prefix "
                f"{settings.prefix!r}. Check JUGGLER_PREFIX and JUGGLER_KAFKA."
            )
        async with clients.open_producer(settings) as new_producer:
            return await send_control_message(settings, message, producer=new_producer)
    try:
        async with asyncio.timeout(settings.kafka_request_timeout):
            value = msgspec.json.encode(message)
            metadata = await producer.send_and_wait(topic, value, message.key, partition=CONTROL_PARTITION)
    except clients.CLIENT_ERRORS as error:
        raise clients.KafkaError(f"Kafka did not acknowledge the message for {topic}: {error!r}.") from None
    return int(metadata.offset)
