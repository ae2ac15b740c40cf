"""Searches as flat columns: the one representation in which files, Redis and Kafka pass them to the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Selection = Ints | slice

CHUNK_ITEMS = 100_000
UNKNOWN_ARM = 255


def _to_kernel_layout(array: ArrayLike, dtype: Any) -> Any:
    """Return `array` contiguous and writable. Kernels would be compiled again for any other layout."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.writeable else array.copy()


def expand_ranges(offsets: Ints, indices: Ints) -> Ints:
    """Return the concatenation of `range(offsets[i], offsets[i + 1])` for each `i` in `indices`."""
    sizes = offsets[indices + 1] - offsets[indices]
    expanded: Ints = np.repeat(offsets[indices] - (np.cumsum(sizes) - sizes), sizes)
    return expanded + np.arange(len(expanded))


@dataclass(frozen=True, slots=True)
class CategoryLists:
    """A field of kind `categories`: item `i` has the category codes `codes[offsets[i]:offsets[i + 1]]`."""

    offsets: Ints  # [item + 1], starting at 0
    codes: Floats

    def __getitem__(self, items: Selection) -> CategoryLists:
        if isinstance(items, slice):
            offsets = self.offsets[items.start : items.stop + 1]
            return CategoryLists(offsets - offsets[0], self.codes[offsets[0] : offsets[-1]])
        sizes = self.offsets[items + 1] - self.offsets[items]
        return CategoryLists(np.append(0, np.cumsum(sizes)), self.codes[expand_ranges(self.offsets, items)])

    @staticmethod
    def concat(parts: Sequence[CategoryLists]) -> CategoryLists:
        sizes = np.concatenate([np.diff(part.offsets) for part in parts])
        return CategoryLists(np.append(0, np.cumsum(sizes)), np.concatenate([part.codes for part in parts]))


def _select_entries(column: Any, selection: Selection) -> Any:
    """Index the last axis of `column`: a list, an array, or None for an optional column that is absent."""
    if column is None:
        return None
    if isinstance(column, list):
        return column[selection] if isinstance(selection, slice) else [column[index] for index in selection.tolist()]
    if column.ndim == 1 or isinstance(selection, slice):
        return column[..., selection]
    selected = np.empty((len(column), len(selection)), column.dtype)
    for row, selected_row in zip(column, selected, strict=True):  # `take` would first copy a whole sliced matrix
        selected_row[:] = row[selection]
    return selected


def _concat_optional(columns: Sequence[Any], lengths: Sequence[int], fill_value: Any) -> Any:
    """Concatenate `columns` along the last axis. One that is None stands for its length in `fill_value`s."""
    template = next((column for column in columns if column is not None), None)
    if template is None:
        return None
    pairs = zip(columns, lengths, strict=True)
    if isinstance(template, list):
        return list(chain.from_iterable(column or [fill_value] * length for column, length in pairs))
    filled = [
        np.full((*template.shape[:-1], length), fill_value, template.dtype) if column is None else column
        for column, length in pairs
    ]
    return np.concatenate(filled, axis=-1)


@dataclass(slots=True)
class Batch:
    """Search `s` has the items `offsets[s]:offsets[s + 1]`, in arrival order.

    Fields are in the definition's order. A missing value is NaN, and no value is infinite. A date is in epoch
    seconds. A category is its `encode_category` code, whose text is in `labels`. The row of a `categories` field
    in `items` holds each list's length, and `item_lists` holds the codes. An optional column is None when no search
    has a value.
    """

    search_ids: list[str]
    user_ids: list[str | None]
    timestamps: Floats  # [search]
    context: Floats  # [field, search]
    offsets: Ints  # [search + 1]
    item_ids: NDArray[np.object_]  # [item]
    items: Floats  # [field, item]
    labels: dict[float, str]
    item_lists: dict[str, CategoryLists] = field(default_factory=dict)  # one entry for each `categories` field
    history_features: Floats | None = None  # [feature, item]: similarity to the user's earlier outcomes
    history_item_ids: list[list[str] | None] | None = None  # [search]: the message's `history`
    previous_item_ids: list[list[str] | None] | None = None  # [search]: the message's `previous_items`
    policies: list[str | None] | None = None  # [search]: the message's `policy`
    item_keys: Ints | None = None  # [item]: the `hash_ids` of `item_ids`, if the decoder has computed them

    def __post_init__(self) -> None:
        self.timestamps = _to_kernel_layout(self.timestamps, np.float64)
        self.context = _to_kernel_layout(self.context, np.float64)
        self.offsets = _to_kernel_layout(self.offsets, np.int64)
        self.items = np.asarray(self.items, np.float64)  # shared with slices; `Scorer` converts it for kernels

    def __len__(self) -> int:
        return len(self.search_ids)

    @property
    def sizes(self) -> Ints:
        """[search]: the item count."""
        return self.offsets[1:] - self.offsets[:-1]

    def get_search_indices(self) -> Ints:
        """Return [item]: the index of each item's search."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def get_positions(self, order: Ints | None = None) -> NDArray[np.int32]:
        """Return [item]: each item's position, from 1, in `order` (item indices), or else in arrival order."""
        in_order = (np.arange(1, len(self.item_ids) + 1) - np.repeat(self.offsets[:-1], self.sizes)).astype(np.int32)
        if order is None:
            return in_order
        positions = np.empty_like(in_order)
        positions[order] = in_order
        return positions

    def get_item_indices(self, search_indices: Ints) -> Ints:
        """Return the indices of the items of the searches at `search_indices`."""
        return expand_ranges(self.offsets, search_indices)

    def take(self, search_indices: ArrayLike) -> Batch:
        """Return a copy with the searches at `search_indices`."""
        searches = np.asarray(search_indices, np.int64)
        return self._select_searches(
            searches, self.get_item_indices(searches), np.append(0, np.cumsum(self.sizes[searches]))
        )

    def slice(self, start: int, stop: int) -> Batch:
        """Return a view of the searches from `start` up to `stop`."""
        offsets = self.offsets[start : stop + 1]
        return self._select_searches(slice(start, stop), slice(offsets[0], offsets[-1]), offsets - offsets[0])

    def _select_searches(self, searches: Selection, items: Selection, offsets: Ints) -> Batch:
        return Batch(
            _select_entries(self.search_ids, searches),
            _select_entries(self.user_ids, searches),
            self.timestamps[searches],
            self.context[:, searches],
            offsets,
            self.item_ids[items],
            _select_entries(self.items, items),
            self.labels,
            {name: lists[items] for name, lists in self.item_lists.items()},
            _select_entries(self.history_features, items),
            _select_entries(self.history_item_ids, searches),
            _select_entries(self.previous_item_ids, searches),
            _select_entries(self.policies, searches),
            _select_entries(self.item_keys, items),
        )

    def iter_chunk_bounds(self) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) search indices of consecutive chunks of about `CHUNK_ITEMS` items."""
        starts = np.searchsorted(self.offsets, np.arange(CHUNK_ITEMS, self.offsets[-1], CHUNK_ITEMS))
        return pairwise(sorted({0, *starts.tolist(), len(self)}))

    @staticmethod
    def concat(batches: Sequence[Batch]) -> Batch:
        """Concatenate one or more `batches` of one definition."""
        labels: dict[float, str] = {}
        for distinct_labels in {id(batch.labels): batch.labels for batch in batches}.values():
            labels.update(distinct_labels)
        search_counts, item_counts = list(map(len, batches)), [len(batch.item_ids) for batch in batches]
        return Batch(
            list(chain.from_iterable(batch.search_ids for batch in batches)),
            list(chain.from_iterable(batch.user_ids for batch in batches)),
            np.concatenate([batch.timestamps for batch in batches]),
            np.concatenate([batch.context for batch in batches], axis=1),
            np.append(0, np.cumsum(np.concatenate([batch.sizes for batch in batches]))),
            np.concatenate([batch.item_ids for batch in batches]),
            np.concatenate([batch.items for batch in batches], axis=1),
            labels,
            {
                name: CategoryLists.concat([batch.item_lists[name] for batch in batches])
                for name in batches[0].item_lists
            },
            _concat_optional([batch.history_features for batch in batches], item_counts, np.nan),
            _concat_optional([batch.history_item_ids for batch in batches], search_counts, None),
            _concat_optional([batch.previous_item_ids for batch in batches], search_counts, None),
            _concat_optional([batch.policies for batch in batches], search_counts, None),
        )


@dataclass(slots=True)
class SearchLog:
    """Searches, oldest first, with their impressions and outcomes. An optional column is None where it is unknown."""

    batch: Batch
    positions: NDArray[np.int32]  # [item]: the position shown, from 1; 0 if the item had no impression
    outcomes: Bools  # [type, item]
    outcome_values: Floats | None = None  # [type, item]: an outcome's real amount, or NaN
    model_positions: NDArray[np.int32] | None = None  # [item]: the position under the then active model, or 0
    arms: NDArray[np.uint8] | None = None  # [search]: the `Arm` that served it, or UNKNOWN_ARM
    randomized: Bools | None = None  # [search]: the column that `position_bias.randomized` names

    def __post_init__(self) -> None:
        self.positions = _to_kernel_layout(self.positions, np.int32)
        self.outcomes = _to_kernel_layout(self.outcomes, np.bool_)

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, search_indices: ArrayLike) -> SearchLog:
        """Return a copy with the searches at `search_indices`."""
        searches = np.asarray(search_indices, np.int64)
        return self._select_searches(self.batch.take(searches), searches, self.batch.get_item_indices(searches))

    def slice(self, start: int, stop: int) -> SearchLog:
        """Return a view of the searches from `start` up to `stop`."""
        items = slice(self.batch.offsets[start], self.batch.offsets[min(stop, len(self))])
        return self._select_searches(self.batch.slice(start, stop), slice(start, stop), items)

    def _select_searches(self, batch: Batch, searches: Selection, items: Selection) -> SearchLog:
        item_columns = self.positions, self.outcomes, self.outcome_values, self.model_positions
        return SearchLog(
            batch,
            *(_select_entries(column, items) for column in item_columns),
            *(_select_entries(column, searches) for column in (self.arms, self.randomized)),
        )

    def iter_chunks(self) -> Iterator[SearchLog]:
        """Yield views of consecutive chunks of about `CHUNK_ITEMS` items."""
        return (self.slice(start, stop) for start, stop in self.batch.iter_chunk_bounds())

    @staticmethod
    def concat(logs: Sequence[SearchLog]) -> SearchLog:
        """Concatenate one or more `logs` of one definition."""
        search_counts, item_counts = list(map(len, logs)), [len(log.positions) for log in logs]
        return SearchLog(
            Batch.concat([log.batch for log in logs]),
            np.concatenate([log.positions for log in logs]),
            np.concatenate([log.outcomes for log in logs], axis=1),
            _concat_optional([log.outcome_values for log in logs], item_counts, np.nan),
            _concat_optional([log.model_positions for log in logs], item_counts, 0),
            _concat_optional([log.arms for log in logs], search_counts, UNKNOWN_ARM),
            _concat_optional([log.randomized for log in logs], search_counts, False),
        )
