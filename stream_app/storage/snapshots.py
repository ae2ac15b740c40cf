"""Registry snapshots in a worker's state directory, for when Redis is unavailable or has lost its data."""

import hashlib
import logging
from pathlib import Path

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError, WriteError
from stream_app.runtime.atomic_write import write_atomically
from stream_app.storage.records import RecordFormat
from stream_app.storage.registry_index import RegistrySnapshot

logger = logging.getLogger(__name__)

_SNAPSHOT_FORMAT = RecordFormat("The snapshot", RegistrySnapshot, version=2)
_SUFFIX = ".memory"


def save_snapshot(settings: Settings, snapshot: RegistrySnapshot) -> None:
    """Replace the file of the deployment of `snapshot` atomically. A failure is logged, not raised."""
    path = _get_directory(settings) / f"{snapshot.deployment.definition.fingerprint}{_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(_SNAPSHOT_FORMAT.encode(snapshot))
    except (OSError, WriteError) as error:
        logger.warning("Cannot save the model for a restart without Redis: %s. Set JUGGLER_STATE_DIR.", error)


def load_snapshots(settings: Settings) -> dict[str, RegistrySnapshot]:
    """Return this machine's snapshots of the installation, by fingerprint. Unreadable files are logged."""
    snapshots = {}
    for path in _get_directory(settings).glob(f"*{_SUFFIX}"):
        try:
            snapshots[path.stem] = _SNAPSHOT_FORMAT.decode(path.read_bytes())
        except (OSError, JugglerError) as error:
            logger.warning("Ignoring %s: %s", path, error)
    return snapshots


def _get_directory(settings: Settings) -> Path:
    address_hash = hashlib.sha256(settings.redis_address.encode()).hexdigest()[:12]
    return settings.state_dir / f"{settings.prefix}-{address_hash}"
