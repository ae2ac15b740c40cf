"""Replacing a file atomically."""

import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from stream_app.errors import WriteError


@contextmanager
def write_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds. Otherwise `path` is unchanged.

    A symbolic link and the permissions of an existing file are kept. A device or a pipe, such as /dev/stdout, cannot be
    replaced, and is yielded itself. Raises WriteError, which names `path`, for any OSError in the block.
    """
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.parent / f".juggler-{uuid.uuid4().hex}.tmp"
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():
            yield Path(path)
            return
        with _exit_on_sigterm():
            yield temporary_path
        if target_path.is_file():
            shutil.copymode(target_path, temporary_path)
        if temporary_path.is_file():
            with temporary_path.open("rb") as file:  # or a power failure could leave the new name on an empty file
                os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would kill the process at once, raise SystemExit instead, so that temporary files are removed."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
