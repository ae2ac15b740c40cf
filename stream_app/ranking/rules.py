"""A definition's rules, applied to a batch: `pinned`, `demote`, `caps`, `max_move` and a search's `previous_items`."""

from typing import NamedTuple

import numpy as np

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import Definition, DemotionRule
from stream_app.messages.coercion import encode_category
from stream_app.ranking.constraints import FREE, Constraints, assign_fixed_positions, build_windows, insert_fixed_items
from stream_app.ranking.ordering import sort_by_score
from stream_app.ranking.selection import rank_within_windows

_NO_ROWS = np.empty((0, 1), np.int64)
_UNLIMITED_MOVE = 2**31


class DefaultRanking(NamedTuple):
    order: Ints  # [item]: item indices, best first, search by search
    constraints: Constraints
    unmet_caps: dict[str, Bools]  # by field, [search]: whether a cap on it cannot be met


class RuleSet:
    """Derives the default ranking of a batch, and the constraints on all its other rankings."""

    def __init__(self, definition: Definition) -> None:
        self._definition, rules = definition, definition.rules
        self._field_indices = {name: index for index, name in enumerate(definition.items)}
        self.cap_fields = [cap.field for cap in rules.caps]
        caps = [(self._field_indices[cap.field], cap.max, cap.top_k or definition.top_k) for cap in rules.caps]
        self._caps = np.array(caps, np.int64).reshape(len(caps), 3)
        self._max_move = _UNLIMITED_MOVE if rules.max_move is None else rules.max_move
        self._needs_windows = bool(rules.demote or rules.caps) or rules.max_move is not None
        self._demoted_values = {
            rule: float(rule.equals) if definition.items[rule.field] == "number" else encode_category(rule.equals)
            for rule in rules.demote
        }

    def rank_default(
        self, batch: Batch, scores: Floats, centered_ranks: Floats, mirrored_terms: Floats
    ) -> DefaultRanking:
        """Rank `batch` by its default `scores` [item]. `centered_ranks` must have the rows of `cap_fields`."""
        offsets, fixed = batch.offsets, self._find_fixed_positions(batch)
        if not self._needs_windows:
            constraints = Constraints(fixed, None, _NO_ROWS, mirrored_terms)
            return DefaultRanking(rank_with_rules(offsets, scores, constraints), constraints, {})
        demoted = np.zeros(len(scores), np.bool_)
        for rule in self._demoted_values:
            demoted |= self.find_demoted_items(batch, rule)
        order, windows, slot_counts, is_unmet = build_windows(
            offsets, sort_by_score(offsets, scores), fixed, demoted, centered_ranks, self._caps, self._max_move
        )
        unmet_caps: dict[str, Bools] = {}
        for field, searches in zip(self.cap_fields, is_unmet, strict=True):
            unmet_caps[field] = searches | unmet_caps[field] if field in unmet_caps else searches
        return DefaultRanking(order, Constraints(fixed, windows, slot_counts, mirrored_terms), unmet_caps)

    def find_demoted_items(self, batch: Batch, rule: DemotionRule) -> Bools:
        """Return [item]: whether the item's field equals the value of `rule` or, for a list, contains it."""
        value = self._demoted_values[rule]
        if (lists := batch.item_lists.get(rule.field)) is None:
            matches: Bools = batch.items[self._field_indices[rule.field]] == value
        else:
            matches = np.zeros(len(batch.item_ids), np.bool_)
            matches[np.searchsorted(lists.offsets, np.flatnonzero(lists.codes == value), "right") - 1] = True
        return matches

    def find_pinned_items(self, batch: Batch) -> Bools:
        """Return [item]: whether the item is pinned."""
        if not self._definition.pinned:
            return np.zeros(len(batch.item_ids), np.bool_)
        pinned: Bools = batch.items[self._field_indices[self._definition.pinned]] == 1
        return pinned

    def _find_fixed_positions(self, batch: Batch) -> Ints:
        if not self._definition.pinned and batch.previous_item_ids is None:
            return _NO_ROWS
        return assign_fixed_positions(batch.offsets, self.find_pinned_items(batch), find_previous_positions(batch))


def find_previous_positions(batch: Batch) -> Ints:
    """Return [item]: the item's index in its search's `previous_items`, or FREE.

    Ids that the search lacks, and repeated ids, are not counted.
    """
    positions = np.full(len(batch.item_ids), FREE, np.int64)
    for search, previous_ids in enumerate(batch.previous_item_ids or ()):
        if previous_ids:
            start, stop = batch.offsets[search : search + 2].tolist()
            indices = dict(zip(batch.item_ids[start:stop].tolist(), range(start, stop), strict=True))
            items = [indices.pop(item_id) for item_id in previous_ids if item_id in indices]
            positions[items] = range(len(items))
    return positions


def rank_by_arrival(batch: Batch) -> Ints:
    """Return [item]: item indices in arrival order, after each search's `previous_items`, so that none is repeated."""
    order = np.arange(len(batch.item_ids))
    if batch.previous_item_ids is None:
        return order
    positions = find_previous_positions(batch)
    return np.lexsort((np.where(positions == FREE, len(order), positions), batch.get_search_indices()))


def rank_with_rules(offsets: Ints, scores: Floats, constraints: Constraints) -> Ints:
    """Return [item]: item indices in ranked order, search by search, for `scores` [item] under `constraints`."""
    fixed, windows, slot_counts, _ = constraints
    if windows is not None:
        return rank_within_windows(offsets, scores, fixed, windows, slot_counts)
    order = sort_by_score(offsets, scores)
    return insert_fixed_items(offsets, order, fixed) if len(fixed) else order
