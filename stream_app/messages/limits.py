"""The stated limits of a message, and the checks of its nesting depth."""

import re

import msgpack
import numpy as np

from stream_app.errors import InvalidMessageError

MAX_MESSAGE_BYTES = 8_000_000
MAX_ITEMS = 5000
MAX_DEPTH = 1024  # also the fixed stack size of `msgpack.Unpacker`
DEPTH_ERROR = f"nested past the depth limit of {MAX_DEPTH:,} levels"

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_json_depth(value: bytes) -> None:
    """Raise InvalidMessageError if the JSON text `value` nests more than `MAX_DEPTH` arrays and objects."""
    # The count of opening brackets bounds the depth. `replace` finds them with memchr, 10 times as fast as `count`.
    if len(value) <= MAX_DEPTH or len(value) - len(value.replace(b"{", b"").replace(b"[", b"")) <= MAX_DEPTH:
        return
    changes = _JSON_STRING.sub(b"", value).translate(_DEPTH_CHANGES, _NON_BRACKETS)
    if np.frombuffer(changes, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise InvalidMessageError(DEPTH_ERROR)


def check_msgpack_depth(value: bytes) -> None:
    """Raise InvalidMessageError if the MessagePack `value` nests more than `MAX_DEPTH` arrays and maps."""
    if len(value) <= MAX_DEPTH:
        return
    unpacker = msgpack.Unpacker(read_size=len(value), max_buffer_size=len(value))
    unpacker.feed(value)
    try:
        unpacker.skip()
    except msgpack.StackError:
        raise InvalidMessageError(DEPTH_ERROR) from None
    except ValueError, msgpack.UnpackException:
        pass  # malformed: the decoder reports the offset
