"""Kafka's record batch format: decompression within a limit, and a parser that accepts any header name."""

import mmap
import struct
import zlib
from collections.abc import Buffer, Callable, Iterator
from compression import zstd
from typing import Any, NamedTuple

import cramjam
import google_crc32c
from aiokafka import codec
from aiokafka.record.util import decode_varint

#: The largest batch that is read, after decompression.
MAX_BATCH_BYTES = 32 * 2**20

_LZ4_MAX_RATIO = 255
_SNAPPY_MAX_RATIO = 22
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16  # the Java client's framing of snappy blocks
_PREFIX = struct.Struct(">qi4xb")  # base offset, length of the rest, magic
_LENGTH_END = 12
# In format 2: attributes, last offset delta, first timestamp, max timestamp, record count.
_HEADER = struct.Struct(">21xhiqq14xi")
_CRC = slice(17, 21)  # it covers the rest of the batch
_COMPRESSION_MASK, _LOG_APPEND_TIME_MASK = 0x07, 0x08


class BatchTooLargeError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"over the limit of {MAX_BATCH_BYTES:,} bytes when decompressed")


class RawBatch(NamedTuple):
    """One batch of a fetch response. It holds the offsets from `base_offset` up to, not including, `next_offset`."""

    data: memoryview
    magic: int
    base_offset: int
    next_offset: int
    max_timestamp: int


class ParsedRecord(NamedTuple):
    offset: int
    timestamp: int
    timestamp_type: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


def _decompress_frames(create_decompressor: Callable[[], Any], data: Buffer) -> bytes:
    frames, remaining_bytes = [], MAX_BATCH_BYTES
    while data:
        decompressor = create_decompressor()
        frames.append(decompressor.decompress(data, remaining_bytes + 1))
        remaining_bytes -= len(frames[-1])
        if remaining_bytes < 0:
            raise BatchTooLargeError
        data = decompressor.unused_data
    return b"".join(frames)


def decompress_gzip(data: Buffer) -> Buffer:
    """Like the other three, raises BatchTooLargeError before it holds more than `MAX_BATCH_BYTES`."""
    return _decompress_frames(lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), data)


def decompress_zstd(data: Buffer) -> Buffer:
    return _decompress_frames(zstd.ZstdDecompressor, data)


def decompress_lz4(data: Buffer) -> Any:
    if len(memoryview(data)) * _LZ4_MAX_RATIO <= MAX_BATCH_BYTES:
        return codec.lz4_decode(data)
    with mmap.mmap(-1, MAX_BATCH_BYTES) as output:  # only the pages that are written take memory
        try:
            return output[: cramjam.lz4.decompress_into(data, output)]
        except cramjam.DecompressionError:  # the broker has decompressed it, so only the size can be at fault
            raise BatchTooLargeError from None


def decompress_snappy(data: Buffer) -> Any:
    view = memoryview(data)
    if len(view) * _SNAPPY_MAX_RATIO > MAX_BATCH_BYTES:
        blocks = _split_xerial_blocks(view) if view[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC else [view]
        if sum(map(cramjam.snappy.decompress_raw_len, blocks)) > MAX_BATCH_BYTES:
            raise BatchTooLargeError
    return codec.snappy_decode(data)


def _split_xerial_blocks(view: memoryview) -> Iterator[memoryview]:
    stop = _XERIAL_HEADER_BYTES
    while stop < len(view):
        start = stop + 4
        stop = start + int.from_bytes(view[stop:start])
        yield view[start:stop]


#: By compression type, as a batch's attributes give it.
DECOMPRESSORS: dict[int, Callable[[Buffer], Any]] = {
    1: decompress_gzip,
    2: decompress_snappy,
    3: decompress_lz4,
    4: decompress_zstd,
}


def split_batches(data: bytes) -> Iterator[RawBatch]:
    """Yield the complete batches of one partition's fetch response."""
    view, start = memoryview(data), 0
    while start + _PREFIX.size <= len(view):
        base_offset, length, magic = _PREFIX.unpack_from(view, start)
        if (stop := start + _LENGTH_END + length) > len(view):
            return
        # A message set of format 0 or 1 carries the offset of its last message.
        _, last_offset_delta, _, max_timestamp, _ = _HEADER.unpack_from(view, start) if magic >= 2 else (0,) * 5
        yield RawBatch(view[start:stop], magic, base_offset, base_offset + last_offset_delta + 1, max_timestamp)
        start = stop


def has_valid_checksum(batch: RawBatch) -> bool:
    """Return whether `batch` is of format 2, and its CRC-32C is right."""
    return batch.magic >= 2 and google_crc32c.value(batch.data[_CRC.stop :]) == int.from_bytes(batch.data[_CRC])


def parse_records(batch: RawBatch) -> Iterator[ParsedRecord]:
    """Yield the records of a batch of format 2. In header names, bytes that are not UTF-8 become U+FFFD."""
    attributes, _, first_timestamp, max_timestamp, record_count = _HEADER.unpack_from(batch.data)
    body: Any = batch.data[_HEADER.size :]
    if compression_type := attributes & _COMPRESSION_MASK:
        body = DECOMPRESSORS[compression_type](body)
    body, position = bytearray(body), 0

    def read_varint() -> int:
        nonlocal position
        number, position = decode_varint(body, position)
        return int(number)

    def read_bytes() -> bytes | None:
        nonlocal position
        if (length := read_varint()) < 0:
            return None
        position += length
        return bytes(body[position - length : position])

    log_append_time = bool(attributes & _LOG_APPEND_TIME_MASK)
    for _ in range(record_count):
        read_varint()  # the record's length
        position += 1  # its attributes, which are unused
        timestamp, offset = first_timestamp + read_varint(), batch.base_offset + read_varint()
        key, value = read_bytes(), read_bytes()
        headers = [((read_bytes() or b"").decode(errors="replace"), read_bytes()) for _ in range(read_varint())]
        yield ParsedRecord(
            offset, max_timestamp if log_append_time else timestamp, int(log_append_time), key, value, headers
        )
