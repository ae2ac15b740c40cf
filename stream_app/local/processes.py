"""Child processes that cannot outlive their parent."""

import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

# Leads the process group. Its input closes when the parent ends, however that happens. It then
# forks out of the group, so that it can still remove the directory after killing the group.
_WATCHDOG_SCRIPT = """
import os, shutil, signal, sys
sys.stdin.read()
group = os.getpgrp()
if os.fork():
    os.wait()
else:
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    for _ in range(3):
        shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class ProcessGroup:
    """Processes and a temporary directory that are removed on `close`, or when this process dies."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="juggler-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG_SCRIPT, self.directory],
            stdin=subprocess.PIPE,
            process_group=0,
        )

    def spawn(
        self, command: Sequence[str], log_path: Path, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start `command`, appending its output to `log_path`."""
        with log_path.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                process_group=self._watchdog.pid,
            )
        self._children.append(child)
        return child

    def close(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        shutil.rmtree(self.directory, ignore_errors=True)
        self._watchdog.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_allocated_ports: set[int] = set()


def find_free_port() -> int:
    """Return a loopback port that is free now, and that this process has not been given before."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port
