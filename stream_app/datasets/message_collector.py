"""Reading search and outcome messages, mixed in any order as in a dump of the topics, into a `LogBuilder`."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from stream_app.batch import Batch
from stream_app.datasets.block_store import SEARCH, Block, select_rows
from stream_app.datasets.cell_parsing import NO_ID, to_flag
from stream_app.datasets.chunk_assembly import (
    ARRIVAL,
    EVENT_TYPE,
    EVENT_VALUE,
    IMPRESSION,
    ITEM,
    POSITION,
    SHOWN_AS_ARRIVED,
    get_list_name,
)
from stream_app.datasets.column_mapping import ARM, MODEL_POSITION, RANDOMIZED, get_optional_headers
from stream_app.datasets.files import LogError
from stream_app.datasets.log_builder import OPTIONAL_BATCH_COLUMNS, TIMESTAMP, USER, LogBuilder
from stream_app.datasets.record_files import RECORD_BATCH_SIZE, NumberedRecords, iter_record_batches
from stream_app.datasets.repair_report import RepairReport
from stream_app.errors import InvalidMessageError
from stream_app.messages.coercion import to_number
from stream_app.messages.column_builder import RepairCounts
from stream_app.messages.message_reader import MessageReader, RecordReader
from stream_app.messages.outcome_decoder import (
    Event,
    Impressions,
    OutcomeDecoder,
    UndeclaredTypeError,
    get_outcome_paths,
)
from stream_app.messages.rankings import ARM_NAMES
from stream_app.messages.search_decoder import SearchDecoder, get_search_paths
from stream_app.messages.struct_layout import Leaf, StructLayout, add_unclaimed_paths


class _SkippedObject(msgspec.Struct, gc=False):
    """An object whose content is not decoded."""


def add_message_repairs(report: RepairReport, repairs: RepairCounts) -> None:
    """Add a decoder's `repairs` to `report`, but for missing values, which are counted once the catalog is joined."""
    for (kind, name), count in repairs.items():
        if kind != "missing" or name == "items":
            report.add(kind, name, count, repairs.examples.get(name) if kind == "unreadable" else None)


class MessageCollector:
    """Adds records to `builder`. One that would be a dead letter is counted and skipped.

    A record goes through both transforms, where they are defined. A message is an outcome if it has a declared type,
    or has no items and has an item id or `shown`. Any other message is a search.
    """

    def __init__(self, builder: LogBuilder) -> None:
        self._builder, self._report, definition = builder, builder.report, builder.definition
        untransformed = replace(definition, transforms={})
        self._search_decoder, self._outcome_decoder = SearchDecoder(untransformed), OutcomeDecoder(untransformed)
        self._transforms = {
            name: RecordReader(definition, name, msgspec.Raw, "json")
            for name in ("searches", "outcomes")
            if name in definition.transforms
        }
        search_paths, outcome_paths = get_search_paths(definition)[0], get_outcome_paths(definition)
        headers = get_optional_headers(definition)
        optional_paths = {name: outcome_paths[name] for name in ("item_id", "shown", "type")}
        optional_paths |= {name: (headers[name],) for name in (ARM, MODEL_POSITION)}
        if randomized := definition.position_bias.randomized:
            optional_paths[RANDOMIZED] = search_paths.get(randomized, tuple(randomized.split(".")))
            optional_paths["$context_randomized"] = ("context", randomized)
        paths = add_unclaimed_paths({"items": search_paths["items"]}, optional_paths)
        items_type = list[_SkippedObject | str | float] | None
        self._layout = StructLayout(
            {name: Leaf(path, items_type if name == "items" else Any) for name, path in paths.items()}
        )
        self._classifier = MessageReader(self._layout.type)
        self._type_codes = {name: code for code, name in enumerate(definition.outcomes)}

    def collect_file(self, source: Any, outcome_type: str | None = None) -> Iterator[float]:
        """Add the records of `source`, and yield the fraction read. With `outcome_type`, all are such outcomes."""
        record_count, error_count, first_error = 0, 0, ""
        for records, fraction in iter_record_batches(source):
            errors = self._collect_records(records, f"{source}, line", outcome_type, encoded=True)
            record_count, error_count = record_count + len(records), error_count + len(errors)
            first_error = first_error or next(iter(errors), "")
            yield fraction
        if error_count > record_count / 2:
            raise LogError(
                f"{first_error}. Only {record_count - error_count:,} of its {record_count:,} records are usable: each "
                "must be one whole search or outcome as JSON in UTF-8, laid out as the definition's [paths] says. "
                "[transforms] reads other layouts, and `juggler init` writes one for well-known events"
            )

    def collect_messages(self, messages: Iterable[object]) -> None:
        """Add `messages`, which are dicts."""
        for records in batched(enumerate(messages, 1), RECORD_BATCH_SIZE, strict=False):
            self._collect_records(records, "message", None, encoded=False)

    def _collect_records(
        self, records: NumberedRecords, location: str, outcome_type: str | None, *, encoded: bool
    ) -> list[str]:
        """Add `records`, and return the error of each one that gave nothing."""
        errors: dict[int, str] = {}
        used: set[int] = set()
        untransformed = None
        for name in ("outcomes",) if outcome_type else ("searches", "outcomes"):
            is_encoded = encoded or name in self._transforms
            if name in self._transforms:
                results = self._transforms[name].read_records([record for _, record in records], encoded=encoded)
                messages = self._classify_messages(
                    ((records[index][0], output) for index, output in results), errors, encoded=True
                )
            else:
                messages = untransformed = untransformed or self._classify_messages(records, errors, encoded=encoded)
            if name == "searches":
                searches = [message for message in messages if not message[2]["is_outcome"]]
                used |= self._collect_searches(searches, errors, encoded=is_encoded)
            else:
                is_explicit = bool(outcome_type) or len(self._transforms) == 2
                outcomes = [
                    message
                    for message in messages
                    if message[2]["is_outcome"] or (is_explicit and message[2]["items"] is None)
                ]
                used |= self._collect_outcomes(outcomes, errors, location, outcome_type, encoded=is_encoded)
        reasons = [f"{location} {number}: {reason}" for number, reason in sorted(errors.items()) if number not in used]
        self._report.add("rejected", "message", len(reasons), next(iter(reasons), None))
        return reasons

    def _classify_messages(
        self, messages: Iterable[tuple[int, Any]], errors: dict[int, str], *, encoded: bool
    ) -> list[tuple[int, Any, dict[str, Any]]]:
        """Return (record number, message, its values in `_layout`) for each valid one of `messages`."""
        classified = []
        for number, message in messages:
            try:
                if isinstance(message, InvalidMessageError):
                    raise message
                message = bytes(message) if encoded else message
                values = self._layout.extract_values(
                    (self._classifier.decode if encoded else self._classifier.convert)(message)
                )
            except InvalidMessageError as error:
                errors.setdefault(number, str(error))
                continue
            if values["items"] is None:
                values["is_outcome"] = values.get("item_id") is not None or values.get("shown") is not None
            else:
                values["is_outcome"] = False
            if values.get("type") is not None and self._outcome_decoder.get_declared_type(values["type"]):
                values["is_outcome"] = True
            values["items"] = None if values["items"] is None else len(values["items"])
            classified.append((number, message, values))
        return classified

    def _collect_searches(self, messages: list[Any], errors: dict[int, str], *, encoded: bool) -> set[int]:
        decoder, builder = self._search_decoder, self._builder
        decoded = (decoder.decode if encoded else decoder.convert)([message for _, message, _ in messages])
        for index, reason in decoded.rejected:
            errors.setdefault(messages[index][0], reason)
        add_message_repairs(self._report, decoded.repairs)
        batch, codes = decoded.batch, builder.search_ids.encode_ids(decoded.batch.search_ids)
        row_counts, message_counts = builder.get_counts(), builder.get_counts("messages")
        sizes = batch.sizes.tolist()
        kept: dict[int, int] = {}  # by search code: the index of its first message with items, else its first one
        for index, code in enumerate(codes.tolist()):
            is_new = not (message_counts[code] or row_counts[code])
            if is_new or (sizes[index] and not row_counts[code] and not (code in kept and sizes[kept[code]])):
                kept[code] = index
            self._report.add("duplicate", "search_id", not is_new)
            message_counts[code] += 1
        indices = sorted(kept.values())
        if indices:
            extras = [messages[decoded.accepted_indices[index]][2] for index in indices]
            self._add_batch(batch if len(indices) == len(batch) else batch.take(indices), codes[indices], extras)
        return {messages[index][0] for index in decoded.accepted_indices}

    def _add_batch(self, batch: Batch, codes: Any, extras: list[dict[str, Any]]) -> None:
        builder, definition = self._builder, self._builder.definition
        users = builder.user_ids.encode_ids(batch.user_ids)
        search_values = {TIMESTAMP: batch.timestamps, **dict(zip(definition.context, batch.context, strict=True))}
        item_values = dict(zip(definition.items, batch.items, strict=True))
        for name, column in (search_values | item_values).items():
            self._report.readable_counts[name] += int(np.count_nonzero(np.isfinite(column)))
        search_values[USER] = np.where(users == NO_ID, math.nan, users)
        arms = [values.get(ARM) for values in extras]
        search_values[ARM] = np.array([ARM_NAMES.index(arm) if arm in ARM_NAMES else math.nan for arm in arms], float)
        if definition.position_bias.randomized:
            flags = [values.get(RANDOMIZED) or values.get("$context_randomized") for values in extras]
            search_values[RANDOMIZED] = np.array(list(map(to_flag, flags)))
        builder.set_search_values(codes, search_values)
        for name in OPTIONAL_BATCH_COLUMNS:
            if column := getattr(batch, name):
                builder.optional_values[name] |= zip(codes.tolist(), column, strict=True)
        rows = {
            SEARCH: np.repeat(codes, batch.sizes),
            ITEM: builder.item_ids.encode_ids(batch.item_ids.tolist()),
            ARRIVAL: batch.get_positions().astype(np.float32),
            POSITION: np.full(len(batch.item_ids), SHOWN_AS_ARRIVED, np.float32),
            **item_values,
            **{get_list_name(name): lists for name, lists in batch.item_lists.items()},
        }
        for values, start, size in zip(extras, batch.offsets, batch.sizes, strict=False):
            if isinstance(positions := values.get(MODEL_POSITION), list) and len(positions) == size:
                model_positions = rows.setdefault(MODEL_POSITION, np.zeros(len(batch.item_ids)))
                model_positions[start : start + size] = list(map(to_number, positions))
        builder.add_rows(rows)
        if len(batch.labels) < len(batch.item_ids):
            builder.labels |= batch.labels
        else:
            matrices = (batch.context.ravel(), batch.items.ravel(), *(x.codes for x in batch.item_lists.values()))
            used_codes = set(np.concatenate(matrices).tolist()) & batch.labels.keys()
            builder.labels |= {code: batch.labels[code] for code in used_codes}

    def _collect_outcomes(
        self, messages: list[Any], errors: dict[int, str], location: str, outcome_type: str | None, *, encoded: bool
    ) -> set[int]:
        events: list[Event] = []
        used = set()
        records = [message for _, message, _ in messages]
        for index, result in self._outcome_decoder.read_records(records, outcome_type, encoded=encoded):
            number, _, values = messages[index]
            if isinstance(result, UndeclaredTypeError):
                self._report.add("undeclared", "type", example=f"{location} {number}: {values.get('type')}")
            elif isinstance(result, InvalidMessageError):
                errors.setdefault(number, str(result))
                continue
            else:
                events.append(result)
            used.add(number)
        if events:
            self._add_events(events)
        return used

    def _add_events(self, events: list[Event]) -> None:
        rows: list[tuple[Any, ...]] = []
        item_ids: list[str | None] = []
        for event in events:
            if isinstance(event, Impressions):
                self._report.has_positions = True
                rows.append((len(event.items) or 1, event.search_id, IMPRESSION, None, event.offset + 1, None))
                item_ids += event.items or [None]
            else:
                user_id = event.user_id if event.search_id is None else None
                rows.append((1, event.search_id, self._type_codes[event.type], user_id, event.value, event.timestamp))
                item_ids.append(event.item_id)
        sizes, search_ids, types, user_ids, values, timestamps = map(list, zip(*rows, strict=True))
        columns: Block = {
            SEARCH: self._builder.search_ids.encode_ids(search_ids),
            EVENT_TYPE: np.array(types, np.int16),
            EVENT_VALUE: np.array(values, np.float64),
            USER: self._builder.user_ids.encode_ids(user_ids),
            TIMESTAMP: np.array(timestamps, np.float64),
        }
        columns = select_rows(columns, np.repeat(np.arange(len(sizes)), sizes))
        columns[EVENT_VALUE] += np.arange(len(item_ids)) - np.repeat(np.cumsum(sizes) - sizes, sizes)  # a page's slots
        self._builder.add_events(columns | {ITEM: self._builder.item_ids.encode_ids(item_ids)})
