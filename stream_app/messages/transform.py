"""`[transforms]`: jq programs that map one of the user's records to any number of Juggler's messages.

jq cannot be interrupted, and can read the environment and module files. So each program runs in a child process
with an empty environment, no way to open a file, and limits on CPU time and memory.
"""

import marshal
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from stream_app.errors import DefinitionError, InvalidMessageError
from stream_app.messages.limits import MAX_ITEMS, MAX_MESSAGE_BYTES

BYPASS_KEY = "_juggler"
"""A record in which this key is true is already a message, and is not transformed. `replay` and `export` set it."""

CPU_SECONDS_PER_MEGABYTE = 1.0
MAX_MEMORY_BYTES = 1 << 30
MAX_OUTPUT_COUNT = 2 * MAX_ITEMS

# The expression starts on line 1, so that jq's line numbers are the user's.
_PROGRAM = 'if type == "object" and .{key} == true then . else ({expression}\n) end | select(. != null)'
_QUOTED_VALUES = re.compile(r" \(.*\)", re.DOTALL)

type TransformResult = list[str] | InvalidMessageError


class Transform:
    """The jq `expression` of `transforms.NAME`. Thread-safe and fork-safe. Raises DefinitionError if it is invalid."""

    def __init__(self, name: str, expression: str) -> None:
        self._name, self._expression = name, expression
        self._lock = threading.Lock()
        self._start_process()

    def apply(self, records: Sequence[bytes]) -> list[TransformResult]:
        """Return, for each of the JSON `records`, its JSON messages or the error that it caused. Blocks."""
        results: list[TransformResult] = []
        with self._lock:
            while len(results) < len(records):
                if self._parent_pid != os.getpid() or self._process.poll() is not None:
                    self._start_process()
                try:
                    self._send_request(list(records[len(results) :]))
                    while len(results) < len(records):
                        reply = self._read_reply()
                        results.append(reply if isinstance(reply, list) else self._create_error(reply))
                except EOFError, BrokenPipeError:
                    results.append(self._create_error(self._describe_exit()))
                except BaseException:
                    self._stop_process()  # unread replies would be taken for those of the next call
                    raise
        return results

    def _start_process(self) -> None:
        jq_module = find_spec("jq")
        assert jq_module and jq_module.origin
        script = Path(__file__).with_name("transform_process.py")
        self._process: Any = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                script,
                Path(jq_module.origin).parent,
                *map(os.path.dirname, msgspec.__path__),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            start_new_session=True,
        )
        self._parent_pid = os.getpid()
        self._stop_process = weakref.finalize(self, _stop_process, self._process, self._parent_pid)
        program = _PROGRAM.format(key=BYPASS_KEY, expression=self._expression)
        limits = CPU_SECONDS_PER_MEGABYTE, MAX_MEMORY_BYTES, MAX_OUTPUT_COUNT, 2 * MAX_MESSAGE_BYTES
        try:
            self._send_request((program, *limits))
            error = self._read_reply()
        except EOFError, BrokenPipeError:
            raise DefinitionError(f"transforms.{self._name} cannot be compiled: {self._describe_exit()}") from None
        if error:
            self._stop_process()
            first_line = error.removeprefix("jq: error: ").partition("\n")[0].rstrip(":")
            raise DefinitionError(f"transforms.{self._name} is not valid jq: {re.sub(r', column \d+', '', first_line)}")

    def _send_request(self, request: Any) -> None:
        self._process.stdin.write(marshal.dumps(request))
        self._process.stdin.flush()

    def _read_reply(self) -> Any:
        return marshal.load(self._process.stdout)

    def _describe_exit(self) -> str:
        exit_code = self._process.wait()
        self._stop_process()
        if exit_code == -signal.SIGPROF:
            return f"it ran past the limit of {CPU_SECONDS_PER_MEGABYTE:g} s of CPU time per MB"
        return f"its process ended with status {exit_code}, as it does past the limit of 1 GB of memory"

    def _create_error(self, reason: str) -> InvalidMessageError:
        return InvalidMessageError(f"transforms.{self._name} failed: {_QUOTED_VALUES.sub('', reason[:2000])[:200]}")


def _stop_process(process: Any, parent_pid: int) -> None:
    if parent_pid == os.getpid():
        process.kill()
        with suppress(BrokenPipeError), process:  # closes the pipes and waits
            pass


@lru_cache(16)
def get_transform(name: str, expression: str) -> Transform:
    """Return the process-wide `Transform` of `transforms.NAME = expression`."""
    return Transform(name, expression)
