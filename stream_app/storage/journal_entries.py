"""The encoding of journal entries, as journal.lua describes it."""

import math
import zlib
from typing import NamedTuple

import cramjam
import msgspec
from msgspec.structs import replace

from stream_app.messages.outcome_decoder import Impressions, Outcome
from stream_app.messages.user_ids import hash_user_id, normalize_user_id
from stream_app.storage.journal_log import JoinedSearch
from stream_app.storage.served_record import SEPARATOR, SERVED_RECORD_FORMAT, ServedRecord, hash_search_id

_USER_PREFIX_LENGTH = 16


class UserIndexMember(NamedTuple):
    """One search in the user index, a sorted set that orders its members by user, then by time of receipt."""

    received_at: float
    timestamp: float  # the search's own, or NaN
    entry_id: str

    @staticmethod
    def get_prefix(user_hash: str) -> str:
        """Return the prefix of all members of the user with `user_hash`."""
        return user_hash[:_USER_PREFIX_LENGTH] + "|"

    def encode(self, user_hash: str) -> str:
        return f"{self.get_prefix(user_hash)}{self.received_at:014.3f}|{self.timestamp!r}|{self.entry_id}"

    @staticmethod
    def decode(member: bytes) -> UserIndexMember:
        _, received_at, timestamp, entry_id = member.decode().split("|")
        return UserIndexMember(float(received_at), float(timestamp), entry_id)


def get_entry_id(search_id: str) -> str:
    return hash_search_id(search_id).hex()


def encode_search(record: ServedRecord) -> tuple[str, tuple[object, ...]]:
    """Return the entry id of `record`, and its arguments of the operation `add_searches`."""
    entry_id, user_id = get_entry_id(record.search_id), normalize_user_id(record.user_id)
    user_hash = hash_user_id(user_id) if user_id else ""
    user_member = UserIndexMember(record.received_at, record.timestamp, entry_id).encode(user_hash) if user_id else ""
    checksum = zlib.crc32(user_hash.encode() + SEPARATOR.join(sorted(record.item_ids.split(SEPARATOR))))
    # The field `i` holds the item ids of the first record. A later page may not become that, so it keeps its own.
    stored_record = record if record.page_offset else replace(record, item_ids=b"")
    data = bytes(cramjam.zstd.compress(SERVED_RECORD_FORMAT.encode(stored_record), level=1))
    page = record.page_offset, f"{checksum:x}"
    return entry_id, (record.received_at, record.item_ids, data, *page, user_hash, user_member, int(record.stale))


def encode_event(event: Outcome | Impressions) -> tuple[bytes, str]:
    """Return the field and the value of `event` in its search's entry."""
    if isinstance(event, Impressions):
        return b"s" + msgspec.msgpack.encode((event.items, event.offset)), ""
    amount = repr(float(event.value)) if event.value is not None and math.isfinite(event.value) else ""
    return SEPARATOR.join([b"o" + event.type.encode(), event.item_id.encode(), b""]), amount


def decode_record(data: bytes) -> ServedRecord:
    """Decode the field `r`, or that of a page. The record of a first page comes without its item ids."""
    return SERVED_RECORD_FORMAT.decode(bytes(cramjam.zstd.decompress(data)))


def decode_entry(fields: dict[bytes, bytes]) -> JoinedSearch:
    """Decode the `fields` of an entry that has a record."""
    record = decode_record(fields[b"r"])
    record.item_ids = fields[b"i"]
    search = JoinedSearch([record])
    for name, value in fields.items():
        if name.startswith(b"o"):
            outcome_type, item_id, _ = name[1:].split(SEPARATOR)
            search.outcomes.append((outcome_type.decode(), item_id.decode(), float(value or "nan")))
        elif name.startswith(b"s"):
            search.impressions.append(Impressions(record.search_id, *msgspec.msgpack.decode(name[1:])))
        elif name.startswith(b"p"):
            page = decode_record(value)
            page.item_ids = page.item_ids or fields[b"j0"]
            search.records.append(page)
    search.records.sort(key=lambda record: record.page_offset)
    return search
