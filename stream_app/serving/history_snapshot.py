"""A worker's user history in its state directory, so that a restart need not read all outcomes again."""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from stream_app.config.settings import Settings
from stream_app.enrichment.history import UserHistory
from stream_app.errors import WriteError
from stream_app.runtime.atomic_write import write_atomically

logger = logging.getLogger(__name__)

FORMAT = 1
_LENGTH_BYTES = 4  # the file is a sequence of length-prefixed frames: the header, the chunks, and an empty one


class SnapshotHeader(msgspec.Struct, kw_only=True):
    """The snapshot has at least the records before `offsets`, and none that `tombstones` erased."""

    format: int = FORMAT
    offsets: list[tuple[str, int, int]] = []  # topic, partition, next offset
    tombstones: dict[str, float] = {}  # by user hash: records that arrived until then are ignored
    event_clock_lag: float = 0.0


def get_snapshot_path(settings: Settings) -> Path:
    """Return a path that depends on the brokers, since offsets are only valid in one cluster."""
    return settings.state_dir / f"{settings.prefix}-{hashlib.sha256(settings.kafka.encode()).hexdigest()[:12]}.history"


async def save_history(path: Path, header: SnapshotHeader, history: UserHistory) -> None:
    """Replace the file at `path`, yielding to the event loop after each chunk. A failure is logged, not raised."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            temporary_path.chmod(0o600)
            _write_frame(file, msgspec.msgpack.encode(header))
            for chunk in history.iter_snapshot():
                await asyncio.to_thread(_write_frame, file, chunk)
            _write_frame(file, b"")
    except (OSError, WriteError) as error:
        logger.warning("Cannot save the user history: %s. Set JUGGLER_STATE_DIR.", error)


def load_history(path: Path, history: UserHistory) -> SnapshotHeader:
    """Merge the file at `path` into `history`. If it is absent or corrupt, the header is empty: all is read again."""
    try:
        with path.open("rb") as file:
            frames = _iter_frames(file)
            header = msgspec.msgpack.decode(next(frames, b""), type=SnapshotHeader)
            if header.format > FORMAT:
                raise ValueError(f"its format {header.format} is newer than {FORMAT}")
            for chunk in frames:
                history.load_snapshot(chunk)
        return header
    except FileNotFoundError:
        return SnapshotHeader()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        logger.warning("Cannot load %s, so the user history is rebuilt from the outcome topics: %s", path, error)
        return SnapshotHeader()


def _write_frame(file: BinaryIO, frame: bytes) -> None:
    file.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)


def _iter_frames(file: BinaryIO) -> Iterator[bytes]:
    """Yield the frames before the empty one. Raises ValueError if the file ends earlier."""
    while (length_prefix := file.read(_LENGTH_BYTES)) != bytes(_LENGTH_BYTES):
        if len(length_prefix) < _LENGTH_BYTES:
            raise ValueError("it is truncated")
        yield file.read(int.from_bytes(length_prefix))
