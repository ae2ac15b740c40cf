"""The kernel that copies the values of decoded structs to a matrix, with no Python call for each value.

Its input is the structs' MessagePack encoding. msgspec writes that from C: an array or nil for each struct, and a map
with constant keys for a nested one. So a fixed program of steps locates each value. The input is never a raw record.
"""

from typing import Any

import numpy as np

from stream_app.jit.kernel import kernel, kernel_helper

# The columns of a program: the operation, the bytes of the key before the value, its operand, and whether the next
# step reads the same value.
OPERATION, KEY_BYTES, OPERAND, REPEATS = range(4)
# ENTER's operand is the number of steps within the object. That of NUMBER and LOOKUP is a row of the matrix.
ENTER, SKIP, NUMBER, LOOKUP = range(4)

CACHE_SLOTS = 1 << 17
PENDING = np.inf  # in the cache: a value that the caller has yet to coerce

_MAX_PROBES = 8


@kernel_helper
def _read_unsigned(data: Any, offset: int, byte_count: int) -> Any:
    value = np.uint64(0)
    for index in range(byte_count):
        value = value << np.uint64(8) | np.uint64(data[np.uint64(offset + index)])
    return value


@kernel_helper
def read_header(data: Any, offset: int) -> tuple[int, int]:
    """Return the offset after the scalar or the container's header at `offset`, and the number of nested values."""
    tag = int(data[np.uint64(offset)])
    if tag < 0x80 or tag >= 0xE0 or 0xC0 <= tag <= 0xC3:
        return offset + 1, 0
    if tag < 0xA0:
        return offset + 1, (tag & 15) * (2 if tag < 0x90 else 1)
    if tag < 0xC0:
        return offset + 1 + (tag & 31), 0
    if 0xCA <= tag <= 0xD3:
        return offset + 1 + (1 << (tag & 3)), 0
    if 0xD4 <= tag <= 0xD8:
        return offset + 2 + (1 << (tag - 0xD4)), 0
    if tag >= 0xDC:
        width = 2 << (tag & 1)
        return offset + 1 + width, np.int64(_read_unsigned(data, offset + 1, width)) * (2 if tag >= 0xDE else 1)  # type: ignore[return-value]
    width = 1 << ((tag - 0xD9) if tag >= 0xD9 else (tag - 0xC4) % 3)
    return offset + 1 + width + int(0xC7 <= tag <= 0xC9) + np.int64(_read_unsigned(data, offset + 1, width)), 0  # type: ignore[return-value]


@kernel_helper
def _skip_value(data: Any, offset: int) -> int:
    remaining = 1
    while remaining:
        offset, nested_count = read_header(data, offset)
        remaining += nested_count - 1
    return offset


@kernel_helper
def _find_slot(data: Any, start: int, stop: int, row: int, keys: Any, values: Any) -> int:
    """Return the cache slot of the value in `data[start:stop]` for `row`. A new slot is set to `PENDING`."""
    key = np.uint64(0xCBF29CE484222325) + np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)
    for offset in range(start, stop):
        key = (key ^ np.uint64(data[np.uint64(offset)])) * np.uint64(0x100000001B3)
    home = np.int64((key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(47))
    for probe in range(_MAX_PROBES + 1):
        slot = int(home + probe % _MAX_PROBES) % CACHE_SLOTS
        if keys[slot] == key:
            return slot
        if keys[slot] == 0:
            break
    keys[slot], values[slot] = key, PENDING
    return slot


@kernel
def fill_matrix(data: Any, program: Any, matrix: Any, keys: Any, values: Any) -> Any:
    """Write the structs in `data`, a sequence of MessagePack arrays, to `matrix` [field, struct], which holds NaN.

    `keys` and `values` are the cache of LOOKUP steps. Return the values that the caller must coerce, as a flat array
    of (row, struct index, start offset, stop offset, cache slot or -1).
    """
    misses = [0 for _ in range(0)]
    offset = column = 0
    while offset < len(data):
        offset, struct_count = read_header(data, offset)
        if column + struct_count > matrix.shape[1]:
            raise ValueError("more structs than columns")
        for _ in range(struct_count):
            step = 0
            while step < len(program):
                operation, row = program[step, OPERATION], program[step, OPERAND]
                start = offset + program[step, KEY_BYTES]
                if start >= len(data):
                    raise ValueError("the data does not match the program")
                tag = data[np.uint64(start)]
                if operation == NUMBER and tag == 0xCB:
                    stop, number = start + 9, np.uint64(_read_unsigned(data, start + 1, 8)).view(np.float64)
                    if abs(number) < np.inf:
                        matrix[row, column] = number
                elif operation == ENTER and (tag >> 4 == 8 or tag == 0xDE or tag == 0xDF or (not step and tag != 0xC0)):
                    stop = read_header(data, start)[0]
                else:
                    stop = _skip_value(data, start)
                    if operation == ENTER:  # a bare id, or an absent object
                        step += row
                    elif operation == SKIP or tag == 0xC0:
                        pass
                    elif operation == LOOKUP:
                        slot = _find_slot(data, start, stop, row, keys, values)
                        if values[slot] == PENDING:
                            misses.extend((row, column, start, stop, slot))
                        else:
                            matrix[row, column] = values[slot]
                    elif tag < 0x80 or tag >= 0xE0:
                        matrix[row, column] = np.int8(tag)
                    elif tag == 0xC2 or tag == 0xC3:
                        matrix[row, column] = tag & 1
                    elif 0xCC <= tag <= 0xCF:
                        matrix[row, column] = _read_unsigned(data, start + 1, stop - start - 1)
                    elif 0xD0 <= tag <= 0xD3:
                        shift = 64 - 8 * (stop - start - 1)
                        matrix[row, column] = (
                            np.int64(_read_unsigned(data, start + 1, stop - start - 1)) << shift >> shift
                        )
                    else:
                        misses.extend((row, column, start, stop, -1))
                if not program[step, REPEATS]:
                    offset = stop
                step += 1
            column += 1
    return np.array(misses)
