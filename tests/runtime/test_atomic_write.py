import errno
import os
import stat
import subprocess
import sys

import pytest

from stream_app.errors import WriteError
from stream_app.runtime.atomic_write import write_atomically


def test_failed_write_keeps_old_file_and_names_path(tmp_path):
    path = tmp_path / "report"
    path.write_text("old")
    with pytest.raises(WriteError, match=str(path)), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"report": "old"}


def test_symbolic_link_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "model", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert (link.is_symlink(), target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (True, "new", 0o600)


def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with write_atomically(pipe) as path:
        assert path == pipe
    assert pipe.is_fifo()


def test_sigterm_during_write_leaves_nothing(tmp_path):
    program = """
import signal, sys
from stream_app.runtime.atomic_write import write_atomically
with write_atomically(sys.argv[1]) as path:
    path.write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "export.csv"]).returncode == 143
    assert list(tmp_path.iterdir()) == []
