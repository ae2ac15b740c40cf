"""Spawned processes that yield the CPU to ranking, and exit with their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

from stream_app.runtime.logging_setup import set_up_logging

_CONTEXT = multiprocessing.get_context("spawn")  # LightGBM hangs after a fork

#: What a process has discovered and its children need too. Each child starts with a copy.
inherited_state: dict[str, Any] = {}


def spawn_process(name: str, nice: int, target: Callable[..., None], *args: Any) -> BaseProcess:
    """Run `target(*args)`, `nice` steps below this process's priority. The caller must call `stop_process`."""
    child = _CONTEXT.Process(target=_run_child, args=(target, args, dict(inherited_state)), name=name)
    child.start()
    with suppress(ProcessLookupError):
        os.setpriority(os.PRIO_PROCESS, child.pid or 0, os.getpriority(os.PRIO_PROCESS, 0) + nice)
    return child


def stop_process(child: BaseProcess, timeout: float = 0) -> None:
    """Send SIGTERM to `child`, and kill it after `timeout` seconds. Blocks."""
    child.terminate()
    child.join(timeout)
    child.kill()
    child.join()


def _run_child(target: Callable[..., None], args: tuple[Any, ...], state: dict[str, Any]) -> None:
    inherited_state.update(state)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops this one
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    set_up_logging()
    target(*args)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
