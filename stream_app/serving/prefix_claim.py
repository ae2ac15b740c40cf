"""The check that keeps two unrelated installations from sharing a prefix, and so each other's searches."""

import asyncio
import logging
from contextlib import suppress

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.clients import KafkaError
from stream_app.kafka.control_messages import ControlMessage, send_control_message
from stream_app.serving.control_follower import ControlFollower
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore

logger = logging.getLogger(__name__)


class PrefixConflictError(JugglerError):
    """The prefix belongs to an unrelated definition."""


class PrefixClaim:
    """Tracks the `claim` message of `control` that names the prefix's definition.

    A claim replaces the current one if it is related to it or is a rename. So of two unrelated workers that start
    at once, the one whose claim is first in the topic wins.
    """

    def __init__(self, settings: Settings, control: ControlFollower) -> None:
        self._settings, self._control = settings, control
        self._current: ControlMessage | None = None
        control.add_handler("claim", self._handle_message)

    async def acquire(self, definition: Definition, *, rename: bool) -> None:
        """Claim the prefix for `definition`, once `control` is read. Raises PrefixConflictError unless `rename`.

        A definition with the fingerprint of the registered one ranks as that does, so its name may change freely.
        """
        claim = _build_claim(definition, rename)
        if not (rename or (self._current and _are_related(claim, self._current))):
            registered = await asyncio.to_thread(self._read_registered_definition)
            if registered and registered.fingerprint == definition.fingerprint:
                claim = _build_claim(definition, rename=True)
            else:
                registered_claim = _build_claim(registered, rename=False) if registered else None
                self._check_related(claim, self._current or registered_claim)
        if not self._current or (self._current.name, self._current.fields) != (claim.name, claim.fields):
            try:
                await send_control_message(self._settings, claim)
            except KafkaError as error:  # read access is enough to rank
                logger.warning("Cannot record which definition uses this prefix: %s", error)
            await self._control.read_to_end()
            self._check_related(claim, self._current)

    def _handle_message(self, message: ControlMessage, _timestamp: float) -> None:
        if message.rename or not self._current or _are_related(message, self._current):
            self._current = message

    def _read_registered_definition(self) -> Definition | None:
        """Return the definition of the worker that started last, if Redis has it. Blocks."""
        with suppress(JugglerError):  # a worker must start without Redis
            deployment = ModelRegistry(RedisStore(self._settings)).read_index().get_deployment()
            if deployment.registered_at:
                return deployment.definition
        return None

    def _check_related(self, claim: ControlMessage, other: ControlMessage | None) -> None:
        if other and not _are_related(claim, other):
            difference = f"is named {claim.name!r}" if claim.name != other.name else "has no item field in common"
            raise PrefixConflictError(
                f"The prefix {self._settings.prefix!r} belongs to the definition {other.name!r}, and this one "
                f"{difference}. Their workers would rank each other's searches. Give this installation its own "
                f"JUGGLER_PREFIX or, if it replaces {other.name!r}, start one worker with --rename."
            )


def _build_claim(definition: Definition, rename: bool) -> ControlMessage:
    return ControlMessage("claim", name=definition.name, fields=tuple(definition.items), rename=rename)


def _are_related(claim: ControlMessage, other: ControlMessage) -> bool:
    """Return whether the definitions have one name and, unless either has none, an item field in common."""
    shares_field = not claim.fields or not other.fields or not set(claim.fields).isdisjoint(other.fields)
    return claim.name == other.name and shares_field
