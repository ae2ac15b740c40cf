"""The envelope of every stored record: two magic bytes, one byte of format version, then MessagePack."""

from dataclasses import dataclass

import msgspec

from stream_app.errors import JugglerError

_MAGIC = b"JG"
_HEADER_SIZE = len(_MAGIC) + 1


class CorruptDataError(JugglerError):
    """Stored bytes are not a record that Juggler wrote."""


class NewerFormatError(JugglerError):
    """Stored data has a format version that this release cannot read."""


def check_format_version(version: int, max_version: int, description: str) -> None:
    """Raise a NewerFormatError that starts with `description` if `version` exceeds `max_version`."""
    if version > max_version:
        raise NewerFormatError(
            f"{description} has format {version}, and this release reads formats up to {max_version}. Upgrade Juggler."
        )


@dataclass(frozen=True)
class RecordFormat[T]:
    """One kind of stored record. `record_type` must decode every format up to `version`.

    Raise `version` when an earlier release would misread a record, or would drop keys when it rewrites one.
    """

    description: str  # the subject of error messages
    record_type: type[T]
    version: int

    def encode(self, record: T, version: int | None = None) -> bytes:
        """Encode `record`. An earlier `version` declares that the releases of that format read it correctly."""
        return _MAGIC + bytes([version or self.version]) + msgspec.msgpack.encode(record)

    def decode(self, data: bytes) -> T:
        """Decode `data`. Raises CorruptDataError or NewerFormatError."""
        check_format_version(self.get_version(data), self.version, self.description)
        try:
            return msgspec.msgpack.decode(memoryview(data)[_HEADER_SIZE:], type=self.record_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorruptDataError(f"{self.description} is corrupt: {error}.") from None

    def get_version(self, data: bytes) -> int:
        """Return the format version of `data`. Raises CorruptDataError."""
        if len(data) < _HEADER_SIZE or not data.startswith(_MAGIC) or not data[len(_MAGIC)]:
            raise CorruptDataError(f"{self.description} is not in Juggler's format.")
        return data[len(_MAGIC)]
