"""Filling a search's slots under its constraints, for eight candidates at once.

The simulator and the served ranking both call `select_within_windows`, so they cannot disagree.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.jit.simd import VECTOR_WIDTH, fill, is_any_set, load, store, where
from stream_app.ranking.constraints import (
    CAP_ROWS,
    LAST_SLOT,
    RANK_ITEM,
    merge_fixed_items,
)
from stream_app.ranking.ordering import allocate_scratch, get_max_item_count, sort_search

_PLACED = -np.inf
_MIN_SCORE = -1e300


class SelectionWorkspace(NamedTuple):
    scores: Floats  # [default rank, candidate]: the input of `select_within_windows`
    selected: Floats  # [slot, candidate]: its output
    remaining_scores: Floats  # [default rank, candidate]: _PLACED once the item has a slot
    eligible_scores: Floats  # [default rank, candidate]: also _PLACED where a cap excludes the item
    capacities: Floats  # [cap, group, candidate]
    first_attempt: Floats  # [slot, candidate]


@kernel
def allocate_selection_workspace(offsets: Ints, cap_count: int) -> SelectionWorkspace:
    """Return a workspace that is large enough for any of these searches."""
    size = get_max_item_count(offsets)
    tables = np.empty((5, size + 1, VECTOR_WIDTH))
    capacities = np.empty((cap_count, 2 * size + 1, VECTOR_WIDTH))
    return SelectionWorkspace(tables[0], tables[1], tables[2], tables[3], capacities, tables[4])


@kernel_helper
def count_capped_slots(slot_counts: Ints) -> int:
    """Return how many slots any cap covers, given a search's row of `Constraints.slot_counts`."""
    count = 0
    for cap in range(1, len(slot_counts)):
        count = max(count, slot_counts[cap])
    return count


@kernel_helper
def count_reachable_ranks(windows: Ints, slot_counts: Ints, start: int, depth: int) -> int:
    """Return how many default ranks `select_within_windows` reads, given the same arguments."""
    depth = max(depth, count_capped_slots(slot_counts))
    return windows[LAST_SLOT, start + depth - 1] + 1 if depth else 0


@kernel_helper
def select_within_windows(
    windows: Ints, slot_counts: Ints, start: int, depth: int, workspace: SelectionWorkspace
) -> None:
    """Write to `workspace.selected` the default ranks that each candidate puts in the first `depth` slots.

    Each slot takes the item with the highest score that leaves every other item a slot in its window, and exceeds
    no cap. Several caps can leave no such item. That candidate then keeps the default ranking's set of items within
    each cap's slots, which is known to meet the caps. `slot_counts` is the row of the search at `start`.
    """
    depth = max(depth, count_capped_slots(slot_counts))
    if _select_greedily(windows, slot_counts, start, depth, True, workspace):
        return
    selected, first_attempt = workspace.selected, workspace.first_attempt
    lowest = fill(0.0)
    for slot in range(depth):
        store(first_attempt, slot, load(selected, slot))
        lowest = where(lowest > load(selected, slot), load(selected, slot), lowest)
    _select_greedily(windows, slot_counts, start, depth, False, workspace)
    for slot in range(depth):
        store(selected, slot, where(lowest == 0.0, load(first_attempt, slot), load(selected, slot)))


@kernel_helper
def _select_greedily(
    windows: Ints, slot_counts: Ints, start: int, depth: int, counts_groups: bool, workspace: SelectionWorkspace
) -> bool:
    """Return whether every slot was filled. A slot that no item fits is -1, which needs `counts_groups`."""
    scores, selected, remaining_scores, eligible_scores, capacities, _ = workspace
    cap_count, last_slots = len(slot_counts) - 1, windows[LAST_SLOT][start:]
    rank_count = count_reachable_ranks(windows, slot_counts, start, depth)
    for rank in range(rank_count):
        score = load(scores, rank)
        store(remaining_scores, rank, where(score > _MIN_SCORE, score, _MIN_SCORE))
    for cap in range(cap_count):
        groups, group_capacities = windows[CAP_ROWS + 2 * cap][start:], windows[CAP_ROWS + 2 * cap + 1][start:]
        for rank in range(rank_count):
            store(capacities[cap], groups[rank], fill(float(group_capacities[rank])))
    is_complete, first_rank = True, 0
    for slot in range(depth):
        while last_slots[first_rank] < slot:
            first_rank += 1
        stop_rank, slot_scores = last_slots[slot] + 1, remaining_scores
        for cap in range(cap_count):
            if slot < slot_counts[1 + cap] and counts_groups:
                groups, cap_capacities = windows[CAP_ROWS + 2 * cap][start:], capacities[cap]
                for rank in range(np.uint64(first_rank), np.uint64(stop_rank)):
                    has_capacity = load(cap_capacities, groups[rank]) > 0.0
                    store(eligible_scores, rank, where(has_capacity, load(slot_scores, rank), _PLACED))
                slot_scores = eligible_scores
            elif slot < slot_counts[1 + cap]:
                stop_rank = min(stop_rank, slot_counts[1 + cap])
        best_ranks = _find_best_ranks(slot, first_rank, stop_rank, last_slots, slot_scores, remaining_scores)
        store(selected, slot, best_ranks)
        is_complete &= not is_any_set(best_ranks == -1.0)
        for candidate in range(VECTOR_WIDTH):
            best_rank = np.uint64(max(int(selected[slot, candidate]), 0))
            remaining_scores[best_rank, candidate] = _PLACED
            for cap in range(cap_count):
                group = np.uint64(windows[CAP_ROWS + 2 * cap, np.uint64(start) + best_rank])
                capacities[cap, group, candidate] -= 1.0
    return is_complete


@kernel_helper
def _find_best_ranks(
    slot: int, first_rank: int, stop_rank: int, last_slots: Ints, scores: Floats, remaining_scores: Floats
) -> Any:
    """Return each candidate's rank with the highest of `scores` that pushes no earlier rank out of its window."""
    best_score, best_ranks, ranks = fill(_PLACED), fill(-1.0), fill(float(first_rank))
    rank, pushed_slots = first_rank, fill(float(slot))  # the slot that `rank` gets, if a later rank is selected
    while rank < stop_rank and last_slots[np.uint64(rank)] < stop_rank - 1:
        score = load(scores, rank)
        best_ranks, best_score = (
            where(score > best_score, ranks, best_ranks),
            where(score > best_score, score, best_score),
        )
        pushed_slots += where(load(remaining_scores, rank) > _PLACED, 1.0, 0.0)
        best_score = where(pushed_slots > float(last_slots[np.uint64(rank)]), np.inf, best_score)
        rank, ranks = rank + 1, ranks + 1.0
    for later_rank in range(rank, stop_rank):  # their windows reach past every rank that this slot may take
        score = load(scores, later_rank)
        best_ranks, best_score = (
            where(score > best_score, ranks, best_ranks),
            where(score > best_score, score, best_score),
        )
        ranks += 1.0
    return best_ranks


@kernel
def rank_within_windows(offsets: Ints, scores: Floats, fixed: Ints, windows: Ints, slot_counts: Ints) -> Ints:
    """Return [item]: item indices in ranked order, for `scores` [item] and the tables of `Constraints`.

    Ties keep the default order.
    """
    order, scratch = np.empty(len(scores), np.int64), allocate_scratch(offsets)
    workspace = allocate_selection_workspace(offsets, slot_counts.shape[1] - 1)
    indices, rank_scores = np.empty((3, scratch.shape[1]), np.int64), np.empty(scratch.shape[1])
    free_items, sorted_indices, is_placed = indices[0], indices[1], indices[2]
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        slot_count = slot_counts[search, 0]
        for rank in range(slot_count):
            rank_scores[rank] = scores[start + windows[RANK_ITEM, start + rank]]
            store(workspace.scores, rank, fill(rank_scores[rank]))
        depth = _count_constrained_slots(windows[LAST_SLOT, start : start + slot_count], slot_counts[search])
        select_within_windows(windows, slot_counts[search], start, depth, workspace)
        is_placed[:slot_count] = False
        for slot in range(depth):
            rank = int(workspace.selected[slot, 0])
            free_items[slot], is_placed[rank] = windows[RANK_ITEM, start + rank], True
        if depth < slot_count:
            sort_search(rank_scores[:slot_count], 0, scratch, sorted_indices)
            _append_unplaced(windows, start, sorted_indices[:slot_count], is_placed, free_items[depth:])
        merge_fixed_items(fixed, start, free_items, order[start:stop])
    return order


@kernel_helper
def _count_constrained_slots(last_slots: Ints, slot_counts: Ints) -> int:
    """Return the number of slots below which a sort gives the greedy order: all of them, if `max_move` binds."""
    for rank in range(len(last_slots)):
        if last_slots[rank] != last_slots[0] and (rank <= last_slots[0] or last_slots[rank] != len(last_slots) - 1):
            return len(last_slots)
    return count_capped_slots(slot_counts)


@kernel_helper
def _append_unplaced(windows: Ints, start: int, sorted_ranks: Ints, is_placed: Ints, out: Ints) -> None:
    count, last_undemoted_rank = 0, windows[LAST_SLOT, start]
    for is_demoted in (False, True):
        for rank in sorted_ranks:
            if not is_placed[rank] and (rank > last_undemoted_rank) == is_demoted:
                out[count] = windows[RANK_ITEM, start + rank]
                count += 1
