"""Copies of the traffic level in Redis and in the state directory, for a control topic whose records expire."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError, WriteError
from stream_app.runtime.atomic_write import write_atomically
from stream_app.storage.redis_store import RedisStore

logger = logging.getLogger(__name__)

# Arguments: the level, and when it was set. A worker that lags must not overwrite a later level.
_SAVE_SCRIPT = """
if tonumber(redis.call('HGET', KEYS[1], 'set_at') or 0) <= tonumber(ARGV[2]) then
  redis.call('HSET', KEYS[1], 'format', 1, 'level', ARGV[1], 'set_at', ARGV[2])
end
"""


class TrafficSetting(msgspec.Struct, frozen=True, order=True):
    """A `level` as `juggler traffic` takes it, and when it was first published, in epoch seconds."""

    set_at: float
    level: str
    format: int = 1


class TrafficBackup:
    """Both methods block, and raise no error for an unavailable Redis or disk."""

    def __init__(self, settings: Settings) -> None:
        self._store = RedisStore(settings)
        self._key = self._store.build_key("control", "traffic")
        topic_hash = hashlib.sha256(f"{settings.kafka}/{settings.topics.control}".encode()).hexdigest()[:12]
        self._path: Path = settings.state_dir / f"{settings.prefix}-{topic_hash}.traffic"

    def load_setting(self) -> TrafficSetting | None:
        """Return the later of the two copies, or None if there is neither."""
        copies = []
        with suppress(OSError, msgspec.DecodeError):
            copies.append(msgspec.json.decode(self._path.read_bytes(), type=TrafficSetting))
        with suppress(JugglerError), self._store.open_client() as client:
            set_at, level = client.hmget(self._key, "set_at", "level")
            if level:
                copies.append(TrafficSetting(float(set_at), level.decode()))
        return max(copies, default=None)

    def save_to_file(self, setting: TrafficSetting) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(setting))
        except (OSError, WriteError) as error:
            logger.warning("Cannot save the traffic level: %s. Set JUGGLER_STATE_DIR.", error)

    def save_to_redis(self, setting: TrafficSetting) -> None:
        with suppress(JugglerError):  # the model watcher reports an unavailable Redis, and the caller repeats this
            self._store.run_script(_SAVE_SCRIPT, self._key, setting.level, repr(setting.set_at))
