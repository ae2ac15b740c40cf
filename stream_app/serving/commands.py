"""Commands to all workers of an installation, through the control topic."""

import time

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.experiment.assignment import TrafficLevel
from stream_app.kafka.admin import ensure_topics, topic_exists
from stream_app.kafka.clients import KafkaError
from stream_app.kafka.control_messages import ControlMessage, send_control_message
from stream_app.messages.user_ids import hash_user_id, normalize_user_id
from stream_app.serving.control_follower import Confirmations, wait_for_confirmations
from stream_app.serving.traffic_backup import TrafficBackup
from stream_app.serving.traffic_switch import read_switch, read_traffic, set_traffic
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore


async def fetch_traffic(settings: Settings) -> TrafficLevel:
    """Return the traffic level in force. Raises KafkaError if the installation does not exist."""
    await _require_installation(settings)
    return await read_traffic(settings)


async def change_traffic(
    settings: Settings, traffic: TrafficLevel, *, create_topic: bool = False
) -> tuple[TrafficLevel, Confirmations]:
    """Publish `traffic`, and return the level then in force and the workers' confirmations.

    Raises KafkaError if the installation does not exist, unless `create_topic`.
    """
    if create_topic:
        await ensure_topics(settings, [settings.topics.control])
    await _require_installation(settings, "To set a level before the first worker starts, add --create.")
    confirmations = await wait_for_confirmations(settings, await set_traffic(settings, traffic))
    switch = await read_switch(settings)
    if switch.setting and not confirmations.confirmed_count:  # otherwise a worker has written the backup
        TrafficBackup(settings).save_to_redis(switch.setting)
    return switch.traffic, confirmations


async def forget_user(settings: Settings, user_id: str) -> tuple[int, Confirmations]:
    """Erase `user_id` from the workers' history and the journal. Return the searches erased, and the confirmations.

    Both keep a tombstone, so that the user's earlier records are ignored when Kafka delivers them again. Safe to
    repeat, as is necessary if it raises.
    """
    if (normalized_id := normalize_user_id(user_id)) is None:
        raise JugglerError(f"{user_id!r} is a placeholder for no user, so nothing is stored under it.")
    await _require_installation(settings)
    timestamp = time.time()
    message = ControlMessage("forget", user_hash=hash_user_id(normalized_id), timestamp=timestamp)
    offset = await send_control_message(settings, message)
    try:
        search_count = Journal(RedisStore(settings)).forget_user(normalized_id, timestamp)
    except JugglerError as error:
        raise JugglerError(f"The journal may still have the user, so run this command again. {error}") from None
    return search_count, await wait_for_confirmations(settings, offset)


async def _require_installation(settings: Settings, advice: str = "") -> None:
    if not await topic_exists(settings, settings.topics.control):
        raise KafkaError(
            f"There is no topic {settings.topics.control} at {settings.kafka}, so no worker has run with the prefix "
            f"{settings.prefix!r}. Check JUGGLER_PREFIX and JUGGLER_KAFKA. {advice}".rstrip()
        )
