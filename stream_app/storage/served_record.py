"""The record of one served ranking, as the served topic carries it and the journal stores it.

A record names its own fields, so it stays readable after the definition's fields are edited. Format 2 appends
attributes to format 1, whose records get their defaults.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stream_app.batch import Batch, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.messages.rankings import ARM_NAMES, Arm
from stream_app.storage.records import RecordFormat

SEPARATOR = b"\xff"  # never part of UTF-8
INDEX = np.dtype("<u2")
VALUE = np.dtype("<f8")
HISTORY_VALUE = np.dtype("<f4")

type FieldKinds = tuple[tuple[str, str], ...]  # (name, kind)


class TrafficAllocation(Struct, array_like=True, frozen=True, gc=False):
    """The probabilities of arm assignment when a search was ranked."""

    traffic: float  # of users who are re-ranked; 0 in shadow mode
    holdback: float  # of re-ranked users
    explore: float = 0.0  # of re-ranked searches outside the holdback


class ServedRecord(Struct, array_like=True, gc=False):
    """One ranking of one page of a search. Attributes are stored by position: add new ones last, with a default."""

    search_id: str
    user_id: str | None
    timestamp: float  # the message's own, or NaN
    received_at: float  # when the search reached Kafka
    stale: bool  # ranked later than `max_age`
    arm: str
    model: str | None
    fingerprint: str
    context_fields: FieldKinds
    item_fields: FieldKinds
    item_ids: bytes  # each between two SEPARATORs
    context: bytes  # VALUE[field]
    items: bytes  # VALUE[field, item]
    labels: list[str]  # the text of its categories
    order: bytes  # INDEX[item], best first
    model_order: bytes | None  # the same for the model's order, where another order was served
    # Format 2
    ranked_at: float | None = None  # by the rank worker's clock
    policy: str | None = None
    experiment: str | None = None  # the experiment that assigned `policy`
    allocation: TrafficAllocation | None = None
    assigned_holdback: bool = False  # also while no model serves, when `arm` is `default`
    item_lists: dict[str, bytes] | None = None  # VALUE[code] of each `categories` field; `items` has the lengths
    history_fields: tuple[str, ...] = ()
    history_features: bytes | None = None  # HISTORY_VALUE[feature, item]
    previous_item_ids: list[str] | None = None

    @property
    def item_count(self) -> int:
        return len(self.order) // INDEX.itemsize

    @property
    def page_offset(self) -> int:
        """The number of items that earlier pages showed."""
        return len(self.previous_item_ids or ())

    def get_item_ids(self) -> list[str]:
        """Return the item ids in arrival order."""
        return self.item_ids.decode(errors="surrogateescape").split("\udcff")[1:-1]


SERVED_RECORD_FORMAT = RecordFormat("A served record", ServedRecord, version=2)


def decode_served_record(value: bytes | None) -> ServedRecord:
    """Decode a `value` of the served topic. Raises CorruptDataError or NewerFormatError."""
    return SERVED_RECORD_FORMAT.decode(value or b"")


class ServedRecordEncoder:
    """Encodes the searches that the policy of `definition` served. One ranked after `max_age` seconds is stale."""

    def __init__(self, definition: Definition, max_age: float) -> None:
        self._definition, self._max_age = definition, max_age
        self._layout = definition.fingerprint, tuple(definition.context.items()), tuple(definition.items.items())
        self._context_category_rows, self._item_category_rows = (
            np.flatnonzero([kind == "category" for kind in fields.values()])
            for fields in (definition.context, definition.items)
        )

    def encode(
        self,
        batch: Batch,
        search_indices: Ints,
        *,
        order: Ints,
        arms: NDArray[np.uint8],
        received: Floats,
        now: float,
        model: str | None,
        model_order: Ints | None = None,
        experiment: str | None = None,
        allocation: TrafficAllocation | None = None,
        assigned_arms: NDArray[np.uint8] | None = None,
    ) -> list[tuple[bytes, bytes]]:
        """Return the record key and value of each search of `batch` at `search_indices`.

        `order` and `model_order` [item] are item indices of the batch, best first. `arms` [search] are the arms that
        served, `assigned_arms` those that were requested, and `received` the times at which searches reached Kafka.
        """
        records = []
        for search in search_indices.tolist():
            start, stop = batch.offsets[search : search + 2].tolist()
            context, items, arm = batch.context[:, search], batch.items[:, start:stop], int(arms[search])
            item_lists = {
                name: lists.codes[lists.offsets[start] : lists.offsets[stop]]
                for name, lists in batch.item_lists.items()
            }
            codes = {*context[self._context_category_rows].tolist(), *items[self._item_category_rows].ravel().tolist()}
            codes.update(*(list_codes.tolist() for list_codes in item_lists.values()))
            received_at = min(float(received[search]), now)
            record = ServedRecord(
                batch.search_ids[search],
                batch.user_ids[search],
                float(batch.timestamps[search]),
                received_at,
                now - received_at > self._max_age,
                ARM_NAMES[arm],
                model,
                *self._layout,
                join_item_ids(batch.item_ids[start:stop].tolist()),
                context.astype(VALUE, copy=False).tobytes(),
                items.astype(VALUE, copy=False).tobytes(),
                [label for label in map(batch.labels.get, codes) if label is not None],
                _encode_order(order, start, stop),
                None
                if model_order is None or arm in _ARMS_WITHOUT_MODEL_ORDER
                else _encode_order(model_order, start, stop),
                now,
                self._definition.policy,
                experiment,
                allocation,
                (arm if assigned_arms is None else int(assigned_arms[search])) == Arm.HOLDBACK,
            )
            if item_lists:
                record.item_lists = {
                    name: codes.astype(VALUE, copy=False).tobytes() for name, codes in item_lists.items()
                }
            if batch.history_features is not None:
                record.history_fields = self._definition.history.fields
                record.history_features = batch.history_features[:, start:stop].astype(HISTORY_VALUE).tobytes()
            if batch.previous_item_ids:
                record.previous_item_ids = batch.previous_item_ids[search]
            records.append((record.search_id.encode(), SERVED_RECORD_FORMAT.encode(record)))
        return records


_ARMS_WITHOUT_MODEL_ORDER = frozenset({Arm.MODEL, Arm.FALLBACK, Arm.SKIPPED})  # it was served, or does not apply


def _encode_order(order: Ints, start: int, stop: int) -> bytes:
    return (order[start:stop] - start).astype(INDEX).tobytes()


def hash_search_id(search_id: str) -> bytes:
    """Return the digest that names a search in Redis. Its first four bytes are the search's sampling hash."""
    return hashlib.blake2b(search_id.encode(), digest_size=12, person=b"journal").digest()


def compute_sampling_hashes(search_ids: Sequence[str]) -> Floats:
    """Return [search]: a number in [0, 1) for each of `search_ids`. A sample is the searches with the lowest."""
    return np.frombuffer(b"".join(map(hash_search_id, search_ids)), ">u4")[::3].astype(np.float64) / 2.0**32


def join_item_ids(item_ids: Sequence[str]) -> bytes:
    """Return `item_ids` in the encoding of `ServedRecord.item_ids`."""
    return SEPARATOR.join([b"", *map(str.encode, item_ids), b""])


def concat_orders(batch: Batch, orders: Sequence[bytes]) -> Ints:
    """Return [item]: the encoded `orders`, one for each search of `batch`, as item indices of the batch."""
    return np.frombuffer(b"".join(orders), INDEX).astype(np.int64) + np.repeat(batch.offsets[:-1], batch.sizes)
