"""User history: the items that each user had outcomes on, in bounded memory. No I/O."""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history_features import compute_history_features
from stream_app.enrichment.history_items import MAX_ITEM_ID_LENGTH, HistoryItems, StoredItems
from stream_app.messages.user_ids import hash_user_id, normalize_user_id

MAX_EVENTS_PER_USER = 100  # that a search sees
MAX_STORED_EVENTS = 256  # more, since a worker may read outcomes ahead of the searches that precede them
MAX_AGE = 90 * 86400.0  # seconds
MAX_USERS = 2**20
MAX_BYTES = 200_000_000  # of encoded events
SHARD_COUNT = 256
SNAPSHOT_FORMAT = 1
_SNAPSHOT_ITEM_COUNT = 5_000
_LOG_TICK = 1e-3  # seconds between the arrival times of a log's searches

type _Event = tuple[float, bool, str]  # timestamp, whether that is an arrival time, item id
_HEADER = struct.Struct("<d")  # the timestamp of a user's oldest event, which precedes the encoded events
_encode = msgspec.msgpack.Encoder().encode
_decode_events = msgspec.msgpack.Decoder(list[tuple[float, bool, str]]).decode


class HistoryFeature(NamedTuple):
    """A row of `Batch.history_features`. `field` is None for the features that need no field."""

    name: str
    field: str | None


class _Snapshot(Struct, omit_defaults=True):
    format: int
    users: list[tuple[int, bytes]] = []
    items: StoredItems | None = None


def list_history_features(definition: Definition) -> list[HistoryFeature]:
    """Return the rows of `Batch.history_features`; none without `[history]`."""
    features = [HistoryFeature("length", None), HistoryFeature("repeat", None)] if definition.history.fields else []
    for name in definition.history.fields:
        measures = ("direction", "closeness") if definition.items[name] == "number" else ("cosine", "coverage")
        features += [HistoryFeature(f"{name}.{measure}", name) for measure in measures]
    return features


def count_history_features(definition: Definition) -> int:
    """Return the number of rows of `Batch.history_features`."""
    return len(list_history_features(definition))


def fill_history_features(definition: Definition, log: SearchLog, catalog: Catalog | None = None) -> None:
    """Set `log.batch.history_features` from each user's earlier searches in `log`. A no-op without `[history]`."""
    if definition.history.fields:
        UserHistory(definition, catalog).replay_log(log)


class UserHistory:
    """Each user's newest `MAX_STORED_EVENTS` outcomes. Not thread-safe.

    Beyond `max_users` or `max_bytes`, the users whose last outcome was added longest ago are evicted. Users are keyed
    by a hash of their id. `HistoryItems` has the fields of their items, from `catalog` or from searches.
    """

    def __init__(
        self,
        definition: Definition,
        catalog: Catalog | None = None,
        *,
        max_users: int = MAX_USERS,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._definition, self._items = definition, HistoryItems(definition, catalog)
        self._outcome_types = {name for name, gain in definition.outcomes.items() if gain > 0}
        # Shards bound the pause of a dict resize, a snapshot chunk and an expiry step.
        self._shards: list[dict[int, bytes]] = [{} for _ in range(SHARD_COUNT)]
        self._shard_bytes = [0] * SHARD_COUNT
        self._max_shard_users, self._max_shard_bytes = max_users // SHARD_COUNT, max_bytes // SHARD_COUNT
        self._replayed_count = 0

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    @property
    def byte_count(self) -> int:
        """The size of the encoded events. Each user costs about 130 bytes more."""
        return sum(self._shard_bytes)

    def add_outcome(
        self, user_id: str | None, item_id: str, outcome_type: str, timestamp: float, is_arrival_time: bool = False
    ) -> None:
        """Record an outcome at the finite `timestamp` (epoch seconds). Repeats and the order of calls do not matter.

        `is_arrival_time` says that `timestamp` is the broker's, not the message's. An outcome without a real
        `user_id`, or of a type with no gain, is ignored.
        """
        if outcome_type in self._outcome_types and (key := _get_user_key(user_id)) is not None:
            self._add_events(key, [(timestamp, is_arrival_time, item_id)])

    def fill_batch(self, batch: Batch, arrival_times: Floats | None = None) -> None:
        """Set `batch.history_features` from the events strictly before each search, or from its own `history`.

        Catalog fields must be filled already. An event with an arrival time is compared with `arrival_times`
        [search], and any other with the search's timestamp. Without the time to compare with, an event counts.
        """
        arrivals = [math.nan] * len(batch) if arrival_times is None else arrival_times.tolist()
        searches = zip(batch.user_ids, batch.timestamps.tolist(), arrivals, strict=True)
        self._set_features(batch, [self._get_item_ids(_get_user_key(user), *times) for user, *times in searches])

    def replay_log(self, log: SearchLog) -> None:
        """Set `log.batch.history_features`, adding each search's outcomes after it. Pass the oldest chunk first."""
        counted_types = [name in self._outcome_types for name in self._definition.outcomes]
        features = np.empty((count_history_features(self._definition), len(log.positions)))
        for start, stop in log.batch.iter_chunk_bounds():
            chunk = log.slice(start, stop)
            batch, histories = chunk.batch, []
            chosen = np.flatnonzero(chunk.outcomes[counted_types].any(axis=0))
            chosen_ids, bounds = batch.item_ids[chosen].tolist(), np.searchsorted(chosen, batch.offsets).tolist()
            for user_id, timestamp, (first, last) in zip(
                batch.user_ids, batch.timestamps.tolist(), pairwise(bounds), strict=True
            ):
                self._replayed_count += 1
                key, arrival_time = _get_user_key(user_id), self._replayed_count * _LOG_TICK
                histories.append(self._get_item_ids(key, timestamp, arrival_time))
                if key is not None and first < last:
                    time = (arrival_time, True) if math.isnan(timestamp) else (timestamp, False)
                    self._add_events(key, [(*time, item_id) for item_id in chosen_ids[first:last]])
            self._set_features(batch, histories)
            features[:, log.batch.offsets[start] : log.batch.offsets[stop]] = batch.history_features
        log.batch.history_features = features

    def forget_user(self, user_hash: str) -> None:
        """Erase the events of the user whose `hash_user_id` is `user_hash`."""
        self._store_events(_parse_user_hash(user_hash), [])

    def expire_events(self, now: float, shards: Iterable[int] = range(SHARD_COUNT)) -> None:
        """Erase the events that are `MAX_AGE` older than `now`. Passing a few `shards` at a time bounds the pause."""
        cutoff = now - MAX_AGE
        for shard in map(self._shards.__getitem__, shards):
            for key in [key for key, record in shard.items() if _HEADER.unpack_from(record)[0] <= cutoff]:
                self._store_events(key, [event for event in self._load_events(key) if event[0] > cutoff], touch=False)

    def iter_snapshot(self) -> Iterator[bytes]:
        """Yield the state in chunks for `load_snapshot`. Other methods may be called between chunks."""
        for shard in self._shards:
            if shard:
                yield _encode(_Snapshot(SNAPSHOT_FORMAT, users=list(shard.items())))
        item_ids = list(self._items.item_ids)
        for start in range(0, len(item_ids), _SNAPSHOT_ITEM_COUNT):
            yield self._encode_items(item_ids[start : start + _SNAPSHOT_ITEM_COUNT])

    def take_new_items(self, max_count: int = 1000) -> bytes | None:
        """Return a chunk for `load_snapshot` with up to `max_count` items first seen in searches, each only once."""
        pending = self._items.pending_ids
        item_ids = [pending.popleft() for _ in range(min(max_count, len(pending)))]
        return self._encode_items(item_ids) if item_ids else None

    def load_snapshot(self, chunk: bytes) -> None:
        """Merge a `chunk` of `iter_snapshot` or `take_new_items`. Raises ValueError if it is corrupt or too new."""
        try:
            snapshot = msgspec.msgpack.decode(chunk, type=_Snapshot)
            if snapshot.format > SNAPSHOT_FORMAT:
                raise ValueError(f"history snapshot of format {snapshot.format}, expected at most {SNAPSHOT_FORMAT}")
            for key, record in snapshot.users:
                self._add_events(key, _decode_events(record[_HEADER.size :]))
        except msgspec.DecodeError as error:
            raise ValueError(f"corrupt history snapshot: {error}") from None
        if snapshot.items:
            self._items.import_items(snapshot.items)

    def _encode_items(self, item_ids: list[str]) -> bytes:
        return _encode(_Snapshot(SNAPSHOT_FORMAT, items=self._items.export_items(item_ids)))

    def _get_item_ids(self, key: int | None, timestamp: float, arrival_time: float) -> list[str]:
        """Return the item ids of the user's newest events in the `MAX_AGE` before a search."""
        if key is None:
            return []
        limits = (arrival_time if math.isnan(timestamp) else timestamp, arrival_time)
        return [
            item_id
            for event_time, is_arrival_time, item_id in self._load_events(key)
            if not ((age := limits[is_arrival_time] - event_time) <= 0 or age >= MAX_AGE)  # a NaN age counts
        ][-MAX_EVENTS_PER_USER:]

    def _set_features(self, batch: Batch, histories: list[list[str]]) -> None:
        self._items.add_batch(batch)
        for search, item_ids in enumerate(batch.history_item_ids or ()):
            if item_ids is not None:
                histories[search] = item_ids[-MAX_EVENTS_PER_USER:]
        histories = [sorted(set(item_ids)) for item_ids in histories]  # sums then round alike for any event order
        columns = self._items.look_up(list(chain.from_iterable(histories)))
        batch.history_features = compute_history_features(self._definition, batch, histories, columns)

    def _load_events(self, key: int) -> list[_Event]:
        record = self._shards[key % SHARD_COUNT].get(key)
        return _decode_events(record[_HEADER.size :]) if record else []

    def _add_events(self, key: int, events: list[_Event]) -> None:
        stored = self._load_events(key)
        stored_count = len(stored)
        for event in events:
            index = bisect_left(stored, event)
            if stored[index : index + 1] != [event] and len(event[2]) <= MAX_ITEM_ID_LENGTH:
                stored.insert(index, event)
        if len(stored) > stored_count:
            self._store_events(key, stored[-MAX_STORED_EVENTS:])

    def _store_events(self, key: int, events: list[_Event], *, touch: bool = True) -> None:
        """Replace a user's sorted `events`. `touch` moves the user to the end of the eviction order."""
        index = key % SHARD_COUNT
        shard = self._shards[index]
        self._shard_bytes[index] -= len(shard.pop(key, b"") if touch or not events else shard[key])
        if events:
            shard[key] = record = _HEADER.pack(events[0][0]) + _encode(events)
            self._shard_bytes[index] += len(record)
        while len(shard) > self._max_shard_users or self._shard_bytes[index] > self._max_shard_bytes:
            self._shard_bytes[index] -= len(shard.pop(next(iter(shard))))


def _get_user_key(user_id: str | None) -> int | None:
    user_id = normalize_user_id(user_id)
    return None if user_id is None else _parse_user_hash(hash_user_id(user_id))


def _parse_user_hash(user_hash: str) -> int:
    return int(user_hash[:16], 16)
