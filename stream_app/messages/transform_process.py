"""The child process that runs one jq program. It imports only the standard library, jq and msgspec.

Usage: `python -I -S transform_process.py PACKAGE_DIRECTORY...`. All input and output is `marshal` data. The first input
is the program and its limits, and the reply is None or a compile error. Each later input is a list of JSON records.
Each record gets one reply: its list of JSON outputs, or an error's text. SIGPROF ends the process at the time limit.
"""

import contextlib
import marshal
import os
import re
import resource
import signal
import sys
from collections.abc import Iterable
from typing import Any

_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789,[-", b"000000000:::")
_PAST_EXACT_INTEGERS = re.compile(rb"[:,\[-](9\d{15}|\d{17})")


def _send_reply(reply: str | list[str] | None) -> None:
    sys.stdout.buffer.write(marshal.dumps(reply))
    sys.stdout.buffer.flush()


def _may_be_rounded(output: str) -> bool:
    """Return whether the JSON `output` may have an integer past 2^53, or a number that overflowed a float."""
    text = b":" + output.encode()
    has_long_integer = b":" + b"0" * 16 in text.translate(_DIGITS_TO_ZEROS)  # ten times as fast as the pattern
    return b"e308" in text or bool(has_long_integer and _PAST_EXACT_INTEGERS.search(text))


def _collect_outputs(outputs: Iterable[str], max_count: int, max_characters: int) -> list[str]:
    collected, character_count = [], 0
    for output in outputs:
        collected.append(output)
        character_count += len(output)
        if len(collected) > max_count or character_count > max_characters:
            raise ValueError(f"its output is over the limit of {max_count:,} messages or {max_characters:,} bytes")
    return collected


def _serve_requests(jq: Any, encode_json: Any) -> None:
    text, cpu_seconds, memory_bytes, max_count, max_characters = marshal.load(sys.stdin.buffer)
    for name in list(os.environ):  # `clear` would leave a null `environ`, on which jq crashes
        del os.environ[name]
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # from here on, no file or socket can be opened
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS does not support this limit
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    signal.setitimer(signal.ITIMER_PROF, 5 * cpu_seconds)  # the compiler evaluates constant expressions
    try:
        program, exact_program = jq.compile(text), None
    except ValueError as error:
        _send_reply(str(error))
        return
    _send_reply(None)
    while True:
        signal.setitimer(signal.ITIMER_PROF, 0)
        for record in marshal.load(sys.stdin.buffer):
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds * (1 + len(record) // 1_000_000))
            try:
                # jq hands numbers over as floats. Its own encoder keeps all their digits, and is much slower.
                if exact_program is None:
                    texts = (encode_json(value).decode() for value in program.input_text(record.decode()))
                    outputs = _collect_outputs(texts, max_count, max_characters)
                    exact_program = jq.compile(f"{text} | tojson") if any(map(_may_be_rounded, outputs)) else None
                if exact_program is not None:
                    outputs = _collect_outputs(exact_program.input_text(record.decode()), max_count, max_characters)
                _send_reply(outputs)
            except (ValueError, RecursionError) as error:
                _send_reply(str(error))


if __name__ == "__main__":
    sys.path += sys.argv[1:]
    with contextlib.suppress(EOFError):
        _serve_requests(__import__("jq"), __import__("msgspec").json.encode)
