"""`Constraints`: a batch's rules in the form that kernels read, and the kernel that derives it.

All rules reduce to three constraints:

- A *fixed* item (pinned, or shown on an earlier page) has one position. The positions left over are the *slots*,
  which the *free* items fill.
- A free item has a window of slots. Demotion and `max_move` narrow it.
- A cap gives each group of free items a capacity in the first slots.

The default ranking is computed first. It satisfies all three, which proves that they can be met, and it defines the
*default rank* by which the tables below are indexed.
"""

from typing import NamedTuple

import numpy as np

from stream_app.batch import Bools, Floats, Ints
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.cap_repair import repair_caps
from stream_app.ranking.cap_solver import (
    CAP_FIELD,
    CAP_MAX,
    CAP_TOP_K,
    MATCHING_ROW_COUNT,
    UNCAPPED_GROUP,
    CapProblem,
    CapWorkspace,
    reset_capacities,
    solve_caps,
)
from stream_app.ranking.ordering import get_max_item_count

FREE = -1
ITEM_POSITION, POSITION_ITEM = range(2)  # the rows of `Constraints.fixed`
RANK_ITEM, LAST_SLOT, CAP_ROWS = range(3)  # the rows of `Constraints.windows`


class Constraints(NamedTuple):
    """What every ranking of one batch must respect, under any weights. A table that no rule needs has no rows.

    Column `offsets[s] + i` of a table is about index `i` in search `s`. All indices count from 0 within the search.
    """

    # [2, item]. ITEM_POSITION: the item's position. POSITION_ITEM: the item at the position. Else FREE.
    fixed: Ints
    # [CAP_ROWS + 2 * cap, item], by default rank: RANK_ITEM, the item; LAST_SLOT, the last slot that it may take;
    # and, for each cap, its group and that group's capacity. Windows are symmetric, so column `s` of LAST_SLOT is
    # also the last default rank that slot `s` may take.
    # It is None without `[rules]`, so that kernels are then compiled without the code that reads it.
    windows: Ints | None
    # [search, 1 + cap]: the slot count, then the number of slots that each cap covers.
    slot_counts: Ints
    # [adjustment, item]: the adjustments, with missing values at the opposite end of their search's range. It has
    # rows only if a weight can have either sign. The lower product counts, so that a missing value never promotes.
    mirrored_terms: Floats


@kernel
def assign_fixed_positions(offsets: Ints, pinned: Bools, previous_positions: Ints) -> Ints:
    """Return `Constraints.fixed`. `previous_positions` [item] has an item's position on earlier pages, or FREE.

    A pinned item keeps its arrival position. If an earlier page used that, it takes the first one that is left.
    """
    fixed = np.full((2, offsets[-1]), FREE, np.int64)
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        positions, items = fixed[ITEM_POSITION, start:stop], fixed[POSITION_ITEM, start:stop]
        for item in range(stop - start):
            position = previous_positions[start + item]
            if position != FREE:
                positions[item], items[position] = position, item
        for item in range(stop - start):
            if pinned[start + item] and positions[item] == FREE and items[item] == FREE:
                positions[item], items[item] = item, item
        position = 0
        for item in range(stop - start):
            if pinned[start + item] and positions[item] == FREE:
                while items[position] != FREE:
                    position += 1
                positions[item], items[position] = position, item
    return fixed


@kernel_helper
def is_free_item(fixed: Ints, item: int) -> bool:
    """Return whether the item at the batch index `item` is free."""
    return len(fixed) == 0 or fixed[ITEM_POSITION, item] == FREE


@kernel_helper
def merge_fixed_items(fixed: Ints, start: int, free_items: Ints, out: Ints) -> None:
    """Write to `out` the order of the search at `start`: its fixed items, and `free_items` in the slots."""
    slot = 0
    for position in range(len(out)):
        item = fixed[POSITION_ITEM, start + position] if len(fixed) else FREE
        if item == FREE:
            item = free_items[slot]
            slot += 1
        out[position] = start + item


@kernel
def insert_fixed_items(offsets: Ints, score_order: Ints, fixed: Ints) -> Ints:
    """Return the ranking that has the fixed items at their positions, and the free ones as in `score_order`."""
    order, free_items = np.empty(len(score_order), np.int64), np.empty(len(score_order), np.int64)
    for search in range(len(offsets) - 1):
        start, stop, slot = offsets[search], offsets[search + 1], 0
        for item in score_order[start:stop]:
            free_items[slot] = item - start
            slot += is_free_item(fixed, item)
        merge_fixed_items(fixed, start, free_items, order[start:stop])
    return order


@kernel
def build_windows(
    offsets: Ints,
    score_order: Ints,
    fixed: Ints,
    demoted: Bools,
    centered_ranks: Floats,
    caps: Ints,
    max_move: int,
) -> tuple[Ints, Ints, Ints, Bools]:
    """Return the default ranking, `Constraints.windows`, `Constraints.slot_counts`, and the unmet caps.

    `score_order` is the rule-free order under default weights. `centered_ranks` identifies the groups of the fields
    in `caps` [cap, 3]. The unmet caps are [cap, search]: whether the default ranking exceeds the cap.
    """
    cap_count, max_size = len(caps), get_max_item_count(offsets)
    order, unmet_caps = np.empty(offsets[-1], np.int64), np.empty((cap_count, len(offsets) - 1), np.bool_)
    windows = np.empty((CAP_ROWS + 2 * cap_count, offsets[-1]), np.int64)
    slot_counts = np.empty((len(offsets) - 1, 1 + cap_count), np.int64)
    free_items, slot_positions = np.empty(max_size, np.int64), np.empty(max_size, np.int64)
    groups, fixed_groups = np.empty((cap_count, max_size), np.int64), np.zeros((cap_count, max_size), np.int64)
    slots_before, depths = np.zeros(max_size + 1, np.int64), np.empty((2, cap_count), np.int64)
    workspace = CapWorkspace(
        np.empty((cap_count, 2 * max_size + 1), np.int64),
        np.empty(cap_count, np.int64),
        np.empty(max_size, np.bool_),
        np.empty(max_size, np.int64),
        np.empty(max_size, np.int64),
        np.empty((MATCHING_ROW_COUNT, 2 * max_size + 1), np.int64),
    )
    for index in range(len(offsets) - 1):
        start, stop = offsets[index], offsets[index + 1]
        undemoted_count = _list_free_items(score_order[start:stop], start, fixed, demoted, False, free_items)
        slot_count = undemoted_count + _list_free_items(
            score_order[start:stop], start, fixed, demoted, True, free_items[undemoted_count:]
        )
        search = CapProblem(groups, fixed_groups, slots_before, stop - start, undemoted_count)
        _describe_search(search, start, fixed, free_items[:slot_count], centered_ranks, caps, slot_positions)
        solve_caps(search, caps, depths[0], depths[1], workspace)
        repair_caps(search, caps, depths[0], depths[1], workspace)
        slot_counts[index, 0] = slot_count
        for slot in range(slot_count):
            windows[RANK_ITEM, start + slot] = free_items[workspace.slot_items[slot]]
        merge_fixed_items(fixed, start, windows[RANK_ITEM, start:stop], order[start:stop])
        _write_slot_windows(slot_positions[:slot_count], undemoted_count, max_move, start, windows)
        for cap in range(cap_count):
            slot_counts[index, 1 + cap] = workspace.slot_counts[cap]
            capacities = workspace.capacities[cap]
            fixed_items_fit = reset_capacities(search, cap, caps[cap, CAP_MAX], depths[0, cap], capacities)
            unmet_caps[cap, index] = not fixed_items_fit or depths[0, cap] < min(caps[cap, CAP_TOP_K], stop - start)
            _write_cap_rows(groups[cap], workspace, cap, slot_count, start, windows)
    return order, windows, slot_counts, unmet_caps


@kernel_helper
def _list_free_items(order: Ints, start: int, fixed: Ints, demoted: Bools, is_demoted: bool, out: Ints) -> int:
    count = 0
    for item in order:
        if demoted[item] == is_demoted and is_free_item(fixed, item):
            out[count] = item - start
            count += 1
    return count


@kernel_helper
def _describe_search(
    search: CapProblem,
    start: int,
    fixed: Ints,
    free_items: Ints,
    centered_ranks: Floats,
    caps: Ints,
    slot_positions: Ints,
) -> None:
    """Fill the arrays of `search`, and `slot_positions` [slot]."""
    slot, size = 0, search.item_count
    for position in range(size):
        item = fixed[POSITION_ITEM, start + position] if len(fixed) else FREE
        if item == FREE:
            slot_positions[slot] = position
            slot += 1
        search.slots_before[position + 1] = slot
        for cap in range(len(caps) if len(fixed) else 0):
            centered_rank = np.nan if item == FREE else centered_ranks[caps[cap, CAP_FIELD], start + item]
            search.fixed_groups[cap, position] = _to_group(centered_rank, size)
    for cap in range(len(caps)):
        for index in range(len(free_items)):
            search.groups[cap, index] = _to_group(centered_ranks[caps[cap, CAP_FIELD], start + free_items[index]], size)


@kernel_helper
def _to_group(centered_rank: float, item_count: int) -> int:
    return int(centered_rank) + item_count if centered_rank == centered_rank else UNCAPPED_GROUP


@kernel_helper
def _write_slot_windows(slot_positions: Ints, undemoted_count: int, max_move: int, start: int, windows: Ints) -> None:
    last = 0
    for slot in range(len(slot_positions)):
        stop = undemoted_count if slot < undemoted_count else len(slot_positions)
        last = max(last, slot)
        while last + 1 < stop and slot_positions[last + 1] - slot_positions[slot] <= max_move:
            last += 1
        windows[LAST_SLOT, start + slot] = last


@kernel_helper
def _write_cap_rows(
    groups: Ints, workspace: CapWorkspace, cap: int, slot_count: int, start: int, windows: Ints
) -> None:
    """An item whose window lies within the cap's slots uses its group's capacity in advance, and is then uncapped."""
    capacities, row = workspace.capacities[cap], CAP_ROWS + 2 * cap
    for rank in range(slot_count):  # these items are a prefix, since LAST_SLOT never decreases
        group = groups[workspace.slot_items[rank]]
        if windows[LAST_SLOT, start + rank] < workspace.slot_counts[cap] and group != UNCAPPED_GROUP:
            capacities[group] -= 1
            group = UNCAPPED_GROUP
        windows[row, start + rank], windows[row + 1, start + rank] = group, capacities[group]
