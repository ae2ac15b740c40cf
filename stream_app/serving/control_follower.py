"""Reading the control topic, and the confirmations with which rank workers answer a command."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aiokafka import ConsumerRecord

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.admin import count_group_members
from stream_app.kafka.control_messages import (
    CONTROL_PARTITION,
    ControlMessage,
    decode_control_message,
    send_control_message,
)
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving.topic_follower import TopicFollower

logger = logging.getLogger(__name__)

CONFIRMATION_TIMEOUT_SECONDS = 5
_CONFIRMED_ACTIONS = ("traffic", "forget")

#: Takes a message and its record's timestamp in epoch seconds. May raise JugglerError for an invalid message.
type ControlHandler = Callable[[ControlMessage, float], None]


class ControlFollower:
    """Passes each control message to the handler of its action.

    If `confirms_commands`, `run` publishes a confirmation of each command that it has applied.
    """

    def __init__(self, settings: Settings, *, confirms_commands: bool = False) -> None:
        self._settings, self._worker_id = settings, secrets.token_hex(6) if confirms_commands else None
        self._handlers: dict[str, ControlHandler] = {}
        self._follower = TopicFollower(settings, [settings.topics.control], self._apply_records)
        self._record_count = 0
        self._unconfirmed_offsets: asyncio.Queue[int] | None = None

    @property
    def connected(self) -> bool:
        return self._follower.connected

    @property
    def has_expired_records(self) -> bool:
        """Whether the topic has had more records than were read."""
        return sum(self._follower.next_offsets.values()) > self._record_count

    def add_handler(self, action: str, handler: ControlHandler) -> None:
        self._handlers[action] = handler

    async def read_to_end(self) -> None:
        """Apply the messages that the topic holds now, without confirming them."""
        await self._follower.read_to_end()

    async def run(self) -> None:
        """Apply new messages until cancelled."""
        self._unconfirmed_offsets = asyncio.Queue()
        await run_until_first_completed(self._follower.run(), self._send_confirmations(self._unconfirmed_offsets))

    async def _send_confirmations(self, offsets: asyncio.Queue[int]) -> None:
        while True:
            message = ControlMessage("confirm", worker=self._worker_id, confirms=await offsets.get())
            try:
                await send_control_message(self._settings, message)
            except JugglerError as error:
                logger.error("Cannot confirm a control message: %s", error)

    def _apply_records(self, records: list[ConsumerRecord]) -> None:
        self._record_count += len(records)
        for record in records if records[0].partition == CONTROL_PARTITION else ():
            try:
                message = decode_control_message(record.value)
                if handler := self._handlers.get(message.action):
                    handler(message, record.timestamp / 1000)
            except JugglerError:
                logger.error("Skipped the invalid control message at offset %d.", record.offset)
                continue
            is_command = message.action in _CONFIRMED_ACTIONS and message.renews is None
            if is_command and self._worker_id and self._unconfirmed_offsets is not None:
                self._unconfirmed_offsets.put_nowait(record.offset)


class Confirmations(NamedTuple):
    """How many rank workers have applied a command, and how many are in the consumer group."""

    confirmed_count: int
    worker_count: int

    def __str__(self) -> str:
        if not self.worker_count:
            return "0 workers confirmed: no rank worker is running. Each applies this when it starts."
        summary = f"{self.confirmed_count} of {self.worker_count} workers confirmed"
        if self.confirmed_count < self.worker_count:
            return f"{summary} within {CONFIRMATION_TIMEOUT_SECONDS} s. `juggler status` shows each worker's state."
        return f"{summary}."


async def wait_for_confirmations(settings: Settings, offset: int) -> Confirmations:
    """Wait until every rank worker has confirmed the control message at `offset`, or until the timeout."""
    member_count = await count_group_members(settings, "rank")
    worker_ids: set[str | None] = set()
    all_confirmed = asyncio.Event()

    def count_confirmation(message: ControlMessage, _timestamp: float) -> None:
        if message.confirms == offset:
            worker_ids.add(message.worker)
            if len(worker_ids) >= member_count:
                all_confirmed.set()

    control = ControlFollower(settings)
    control.add_handler("confirm", count_confirmation)
    with suppress(TimeoutError):
        async with asyncio.timeout(CONFIRMATION_TIMEOUT_SECONDS):
            await (
                run_until_first_completed(control.run(), all_confirmed.wait())
                if member_count
                else control.read_to_end()
            )
    return Confirmations(len(worker_ids), max(member_count, len(worker_ids)))
