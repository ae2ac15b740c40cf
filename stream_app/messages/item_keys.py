"""Item keys: a 64-bit hash of each item id, for finding duplicates and for lookups without a Python call per id.

The hash is seeded at random, so a key is valid only in one process and its forks. Among a million ids, a lookup finds
the wrong one with a probability of 5 in 10¹⁴.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from stream_app.batch import Batch, Ints
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.messages.column_kernel import read_header

_SEED = secrets.randbits(63)
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=str).encode


def hash_ids(item_ids: Sequence[str]) -> Ints:
    """Return [id]: the key of each of `item_ids`. No key is 0."""
    return _hash_strings(_encode_msgpack(item_ids if isinstance(item_ids, list) else list(item_ids)), _SEED)


def get_item_keys(batch: Batch) -> Ints:
    """Return [item]: the keys of the items of `batch`, which a decoded batch already has."""
    return hash_ids(batch.item_ids.tolist()) if batch.item_keys is None else batch.item_keys


@kernel_helper
def _mix_bits(state: Any) -> Any:
    """The SplitMix64 finalizer, which is a bijection."""
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


@kernel
def _hash_strings(data: Any, seed: int) -> Ints:
    """Hash each element of `data`, a MessagePack array of strings, with its header, which holds its length."""
    offset, string_count = read_header(data, 0)
    keys = np.empty(string_count, np.int64)
    for index in range(string_count):
        stop, state = read_header(data, offset)[0], np.uint64(seed)
        while offset < stop:
            word, word_stop = np.uint64(0), min(offset + 8, stop)
            for byte_offset in range(offset, word_stop):
                word = word << np.uint64(8) | np.uint64(data[np.uint64(byte_offset)])
            state, offset = _mix_bits(state ^ word), word_stop
        keys[index] = np.int64(state) if state else -1
    return keys


@kernel
def find_repeated_keys(offsets: Ints, keys: Ints) -> Ints:
    """Return the indices of the `keys` [item] that an earlier item of the same search also has."""
    max_size = 0
    for search in range(len(offsets) - 1):
        max_size = max(max_size, offsets[search + 1] - offsets[search])
    capacity = 16
    while capacity < 8 * max_size:
        capacity *= 2
    table, repeated, repeated_count = np.full(capacity, -1, np.int32), np.empty(len(keys), np.int64), 0
    for search in range(len(offsets) - 1):
        start = offsets[search]
        for item in range(start, offsets[search + 1]):
            slot = keys[item] & (capacity - 1)
            while table[slot] >= start and keys[table[slot]] != keys[item]:  # an earlier search's entry counts as empty
                slot = (slot + 1) & (capacity - 1)
            if table[slot] >= start:
                repeated[repeated_count] = item
                repeated_count += 1
            else:
                table[slot] = item
    return repeated[:repeated_count]
