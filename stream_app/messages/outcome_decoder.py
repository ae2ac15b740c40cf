"""Decoding of outcome and impression messages."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from stream_app.config.definition import Definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.codecs import Codec
from stream_app.messages.coercion import to_id, to_number, to_timestamp
from stream_app.messages.limits import MAX_ITEMS
from stream_app.messages.message_reader import RecordReader
from stream_app.messages.struct_layout import Id, KeyPath, Leaf, StructLayout, add_unclaimed_paths, get_path
from stream_app.messages.user_ids import normalize_user_id


class Outcome(NamedTuple):
    """A user's action on one item. `search_id` is None only if `user_id` is set."""

    search_id: str | None
    item_id: str
    type: str
    user_id: str | None = None
    value: float | None = None  # the real amount
    timestamp: float | None = None  # epoch seconds


class Impressions(NamedTuple):
    """What a page showed: `items[i]` had the position `offset + i + 1`. None is a slot with other content."""

    search_id: str
    items: list[str | None]
    offset: int


type Event = Outcome | Impressions


class UndeclaredTypeError(InvalidMessageError):
    """A well-formed outcome has a type that is not in `[outcomes]`."""


def get_shown_positions(pages: Sequence[Impressions]) -> dict[str | None, int]:
    """Return each item's best position on `pages`, which may be in any order."""
    positions: dict[str | None, int] = {}
    for page in pages:
        for position, item_id in enumerate(page.items, page.offset + 1):
            positions[item_id] = min(position, positions.get(item_id, position))
    return positions


def get_outcome_paths(definition: Definition) -> dict[str, KeyPath]:
    """Return the path of each name in an outcome message.

    `user_id`, `timestamp` and `value` are absent if `[paths]` gives their key to another name.
    """
    paths = definition.paths
    required_paths = {
        "search_id": get_path(paths, "outcome_search_id", *get_path(paths, "search_id")),
        "type": get_path(paths, "outcome_type", "type"),
        **{name: get_path(paths, name) for name in ("item_id", "shown", "offset")},
    }
    optional_paths = {name: get_path(paths, name) for name in ("user_id", "timestamp")} | {"value": ("value",)}
    return add_unclaimed_paths(required_paths, optional_paths)


class OutcomeDecoder:
    """Reads outcomes and impressions, through `[transforms]` and `[paths]`."""

    def __init__(self, definition: Definition, format: str | Codec = "json") -> None:
        self._types = {name.casefold(): name for name in definition.outcomes} | {
            name: name for name in definition.outcomes
        }
        self._type_names = ", ".join(definition.outcomes)
        # `[paths]` may have moved a key for searches only. An order may list its items as a search does.
        fallback_paths: dict[str, KeyPath] = {f"${name}": (name,) for name in ("search_id", "user_id", "timestamp")}
        fallback_paths["$items"] = get_path(definition.paths, "items")
        self._paths = add_unclaimed_paths(get_outcome_paths(definition), fallback_paths)
        self._item_id_path = get_path(definition.paths, "id")
        leaf_types: dict[str, Any] = {
            "search_id": str | int | float | None,
            "$search_id": str | int | float | None,
            "item_id": Id | Annotated[list[Id], Meta(max_length=MAX_ITEMS)] | None,
            "shown": Annotated[list[Id | None], Meta(max_length=MAX_ITEMS)] | None,
            "offset": Annotated[int, Meta(ge=0, le=MAX_ITEMS)] | None,
        }
        self._layout = StructLayout({name: Leaf(path, leaf_types.get(name, Any)) for name, path in self._paths.items()})
        self._reader = RecordReader(definition, "outcomes", self._layout.type, format)

    def decode_events(self, value: bytes | None, type: str | None = None) -> list[Event]:
        """Return the events of the encoded record `value`. `type`, a topic's outcome type, overrides the message's.

        Raises InvalidMessageError, or its subclass UndeclaredTypeError.
        """
        return self._read_record(value, type, encoded=True)

    def convert_events(self, message: object, type: str | None = None) -> list[Event]:
        """As `decode_events`, for a `message` that is a dict."""
        return self._read_record(message, type, encoded=False)

    def read_records(
        self, records: Iterable[Any], type: str | None = None, *, encoded: bool = True
    ) -> list[tuple[int, Event | InvalidMessageError]]:
        """Return the events and errors of `records`, each with its record's index. Faster under a transform."""
        results: list[tuple[int, Event | InvalidMessageError]] = []
        for index, struct in self._reader.read_records(records, encoded=encoded):
            try:
                if isinstance(struct, InvalidMessageError):
                    results.append((index, struct))
                else:
                    results += [(index, event) for event in self._build_events(struct, type)]
            except InvalidMessageError as error:
                results.append((index, error.with_traceback(None)))
        return results

    def get_declared_type(self, value: object) -> str | None:
        """Return the name in `[outcomes]` that `value` spells in any case, or None."""
        text = to_id(value)
        return self._types.get(text) or self._types.get(text.strip().casefold())

    def _read_record(self, record: Any, type: str | None, *, encoded: bool) -> list[Event]:
        results = [result for _, result in self.read_records([record], type, encoded=encoded)]
        events = [result for result in results if not isinstance(result, InvalidMessageError)]
        for result in results:
            # Under a transform, one output of an undeclared type does not discard the record's other events.
            if isinstance(result, InvalidMessageError) and not (events and isinstance(result, UndeclaredTypeError)):
                raise result
        return events

    def _build_events(self, struct: Any, type: str | None) -> Sequence[Event]:
        values = self._layout.extract_values(struct)
        for name in ("search_id", "user_id", "timestamp"):
            if values.get(name) is None:
                values[name] = values.get(f"${name}")
        search_id = None if values["search_id"] in (None, "") else to_id(values["search_id"])
        if values["shown"] or (values["shown"] == [] and values["item_id"] is None):  # [] is the default in Avro
            if search_id is None:
                raise self._create_missing_error("search_id")
            items = [item if item is None or isinstance(item, str) else to_id(item) for item in values["shown"]]
            return [Impressions(search_id, items, values["offset"] or 0)]
        user_id = normalize_user_id(values["user_id"])
        if search_id is None and user_id is None:
            raise self._create_missing_error("search_id")
        if type is None and values["type"] is None:
            raise self._create_missing_error("type" if values["item_id"] is not None else "item_id")
        declared_type = self.get_declared_type(type or values["type"])
        if declared_type is None:
            raise UndeclaredTypeError(f"Expected a type of [outcomes] ({self._type_names}), got another")
        item_ids = self._get_item_ids(values)
        timestamp = math.nan if values["timestamp"] is None else to_timestamp(values["timestamp"])
        return [
            Outcome(search_id, item_id, declared_type, user_id, _nan_to_none(amount), _nan_to_none(timestamp))
            for item_id, amount in zip(item_ids, _split_value(values.get("value"), len(item_ids)), strict=True)
        ]

    def _get_item_ids(self, values: dict[str, Any]) -> list[str]:
        item_ids = values["item_id"]
        if item_ids is None and isinstance(item_ids := values.get("$items"), list):
            for key in self._item_id_path:
                item_ids = [item.get(key) if isinstance(item, dict) else item for item in item_ids[:MAX_ITEMS]]
        item_ids = item_ids if isinstance(item_ids, list) else [item_ids]
        if not all(isinstance(item_id, str | int | float) for item_id in item_ids):
            raise self._create_missing_error("item_id")
        return list(map(to_id, item_ids))

    def _create_missing_error(self, name: str) -> InvalidMessageError:
        return InvalidMessageError(f"Expected `int | str`, got nothing - at `$.{'.'.join(self._paths[name])}`")


def _split_value(value: object, item_count: int) -> list[float]:
    """Return each item's amount or NaN. `value` lists the amounts, or is a total that the items share equally."""
    if isinstance(value, list) and len(value) == item_count:
        return list(map(to_number, value))
    return [math.nan if value is None else to_number(value) / max(item_count, 1)] * item_count


def _nan_to_none(number: float) -> float | None:
    return None if math.isnan(number) else number
