"""The default ranking under caps: the best order by score that meets each cap, or meets it as far down as possible."""

from typing import NamedTuple

from stream_app.batch import Bools, Ints
from stream_app.jit.kernel import kernel_helper

UNCAPPED_GROUP = 0
_NO_TWIN = -1
CAP_FIELD, CAP_MAX, CAP_TOP_K = range(3)  # the columns of a table of caps
_MAX_TWIN_DISTANCE = 64
_MAX_BACKTRACKING_STEPS = 100_000  # items visited per attempt; three or more caps are NP-hard to satisfy in general
_MAX_LOOKAHEAD_STEPS = 2_100_000  # enough for two caps on 1,000 items
MATCHING_ROW_COUNT = 5
_SOURCE, _UNREACHED = -1, -2  # in place of the item by which an augmenting path reaches a group


class CapProblem(NamedTuple):
    """One search's input to the cap solver. Its free items are numbered by descending score, the demoted ones last."""

    groups: Ints  # [cap, free item]
    fixed_groups: Ints  # [cap, position]: the group of the fixed item there, else UNCAPPED_GROUP
    slots_before: Ints  # [position + 1]: the number of slots above the position
    item_count: int
    undemoted_count: int


class CapWorkspace(NamedTuple):
    capacities: Ints  # [cap, group]
    slot_counts: Ints  # [cap]
    is_placed: Bools  # [free item]
    twins: Ints  # [free item]: a better item with the same groups, or _NO_TWIN
    slot_items: Ints  # [slot]: the solution
    matching: Ints  # [MATCHING_ROW_COUNT, group]: scratch space of `_has_matching`


@kernel_helper
def reset_capacities(search: CapProblem, cap: int, max_count: int, depth: int, capacities: Ints) -> bool:
    """Set how many free items of each group fit in the first `depth` positions. Return whether the fixed ones fit."""
    capacities[: 2 * search.item_count] = max_count
    capacities[UNCAPPED_GROUP] = 2 * search.item_count
    fixed_items_fit = True
    for group in search.fixed_groups[cap, :depth]:
        fixed_items_fit &= capacities[group] > 0
        capacities[group] -= capacities[group] > 0
    return fixed_items_fit


@kernel_helper
def clear_slots(search: CapProblem, caps: Ints, depths: Ints, workspace: CapWorkspace) -> int:
    """Set up `workspace` for meeting each cap down to `depths` [cap]. Return the number of slots that a cap covers."""
    capped_slot_count = 0
    for cap in range(len(caps)):
        reset_capacities(search, cap, caps[cap, CAP_MAX], depths[cap], workspace.capacities[cap])
        workspace.slot_counts[cap] = search.slots_before[depths[cap]]
        capped_slot_count = max(capped_slot_count, workspace.slot_counts[cap])
    workspace.is_placed[: search.slots_before[search.item_count]] = False
    return capped_slot_count


@kernel_helper
def solve_caps(search: CapProblem, caps: Ints, depths: Ints, max_depths: Ints, workspace: CapWorkspace) -> None:
    """Leave in `workspace` the default ranking, and in `depths` [cap] the number of positions that meet each cap.

    If not all caps can be met, each in turn is met as far down as the earlier ones allow. `max_depths` [cap] receives
    the depths that each cap allows alone.
    """
    for cap in range(len(caps)):
        depths[cap] = max_depths[cap] = min(caps[cap, CAP_TOP_K], search.item_count)
    if _fill_slots(search, caps, depths, 0, workspace):
        return
    depths[:] = 0
    for cap in range(len(caps)):  # the greedy order is optimal for one cap, which bounds the search for several
        _maximize_depth(search, caps, cap, max_depths[cap], depths, 0, workspace)
        max_depths[cap], depths[cap] = depths[cap], 0
    max_steps = _MAX_BACKTRACKING_STEPS if len(caps) > 1 else 0
    if max_steps:
        _find_twins(search, workspace.twins)
    for cap in range(len(caps)):
        _maximize_depth(search, caps, cap, max_depths[cap], depths, max_steps, workspace)
    _fill_slots(search, caps, depths, max_steps, workspace)


@kernel_helper
def _find_twins(search: CapProblem, twins: Ints) -> None:
    """The best order never has an item above its twin, so backtracking need not try that."""
    for item in range(search.slots_before[search.item_count]):
        twins[item] = _NO_TWIN
        for other in range(max(item - _MAX_TWIN_DISTANCE, 0), item):
            is_twin = True
            for cap in range(len(search.groups)):
                is_twin &= search.groups[cap, item] == search.groups[cap, other]
            twins[item] = other if is_twin else twins[item]


@kernel_helper
def _maximize_depth(
    search: CapProblem, caps: Ints, cap: int, max_depth: int, depths: Ints, max_steps: int, workspace: CapWorkspace
) -> None:
    """Set `depths[cap]`, by bisection, to the largest value up to `max_depth` for which the slots can be filled."""
    low, high, depths[cap] = 0, max_depth, max_depth
    while low < high:
        if _fill_slots(search, caps, depths, max_steps, workspace):
            low = depths[cap]
        else:
            high = depths[cap] - 1
        depths[cap] = (low + high + 1) // 2


@kernel_helper
def _fill_slots(search: CapProblem, caps: Ints, depths: Ints, max_steps: int, workspace: CapWorkspace) -> bool:
    """Find the lexicographically best order that meets each cap down to its depth, and return whether there is one.

    It is a depth-first search that gives up at a dead end once it has taken `max_steps` steps. With 0, it is greedy.
    Otherwise it looks ahead by `can_complete`, so that two caps never lead to a dead end.
    """
    capacities, cap_slot_counts, is_placed, twins, slot_items, _ = workspace
    slot_count, capped_slot_count = search.slots_before[search.item_count], clear_slots(search, caps, depths, workspace)
    slot, item, step_count, is_new_slot = 0, 0, 0, max_steps > 0
    while slot < capped_slot_count:
        is_pruned = is_new_slot and not can_complete(search, slot, item, workspace)
        step_count += slot_count if is_new_slot else 1
        is_new_slot = False
        if is_pruned or item >= (search.undemoted_count if slot < search.undemoted_count else slot_count):
            if slot == 0 or step_count > (_MAX_LOOKAHEAD_STEPS if is_pruned else max_steps):
                return False
            slot -= 1
            item = slot_items[slot]
            is_placed[item] = False
            for cap in range(len(caps)):
                capacities[cap, search.groups[cap, item]] += slot < cap_slot_counts[cap]
        else:
            fits = not is_placed[item] and (max_steps == 0 or twins[item] == _NO_TWIN or is_placed[twins[item]])
            for cap in range(len(caps)):
                fits &= (slot >= cap_slot_counts[cap]) | (capacities[cap, search.groups[cap, item]] > 0)
            if fits:
                slot_items[slot], is_placed[item], is_new_slot = item, True, max_steps > 0
                slot += 1
                for cap in range(len(caps)):
                    capacities[cap, search.groups[cap, item]] -= slot <= cap_slot_counts[cap]
                for cap in range(len(caps)):
                    if slot == cap_slot_counts[cap]:  # the items that this cap excluded are eligible again
                        item = -1
        item += 1
    for item in range(slot_count):
        if not is_placed[item]:
            slot_items[slot] = item
            slot += 1
    return True


@kernel_helper
def can_complete(search: CapProblem, slot: int, next_item: int, workspace: CapWorkspace) -> bool:
    """Return whether each cap, and each pair of caps, can be met from `slot` on. For two caps, that is sufficient.

    Until the next cap ends, the search takes only items from `next_item` on.
    """
    slot_counts, slot_count = workspace.slot_counts, search.slots_before[search.item_count]
    next_end = slot_count
    for end in slot_counts:
        next_end = min(next_end, end) if end > slot else next_end
    for first in range(len(slot_counts)):
        for second in range(first, len(slot_counts)):
            for item_stop in (search.undemoted_count, slot_count):
                end = min(slot_counts[first], slot_counts[second], item_stop)
                item_start = next_item if end <= next_end else 0
                if not _has_matching(search.groups, first, second, item_start, item_stop, end - slot, workspace):
                    return False
                if end < item_stop or item_stop == slot_count:  # no demoted item is needed
                    break
    return True


@kernel_helper
def _has_matching(
    groups: Ints, first: int, second: int, item_start: int, item_stop: int, size: int, workspace: CapWorkspace
) -> bool:
    """Return whether `size` unplaced items from `item_start` to `item_stop` fit both caps `first` and `second`.

    That is a bipartite b-matching, in which an item is an edge between its two groups. A greedy matching is
    extended by augmenting paths.
    """
    left, right, matching = groups[first], groups[second], workspace.matching
    left_capacities, right_capacities, is_matched = matching[0], matching[1], matching[2]
    left_parents, right_parents = matching[3], matching[4]
    for item in range(item_start, item_stop):
        left_capacities[left[item]] = workspace.capacities[first, left[item]]
        right_capacities[right[item]] = workspace.capacities[second, right[item]]
    for item in range(item_start, item_stop):
        if size <= 0:
            return True
        fits = not workspace.is_placed[item] and min(left_capacities[left[item]], right_capacities[right[item]]) > 0
        is_matched[item] = fits
        left_capacities[left[item]] -= fits
        right_capacities[right[item]] -= fits
        size -= fits
    for _ in range(size):
        for item in range(item_start, item_stop):
            left_parents[left[item]] = _SOURCE if left_capacities[left[item]] > 0 else _UNREACHED
            right_parents[right[item]] = _UNREACHED
        last_item, has_grown = _UNREACHED, True
        while has_grown and last_item == _UNREACHED:
            has_grown = False
            for item in range(item_start, item_stop):
                has_left, has_right = left_parents[left[item]] != _UNREACHED, right_parents[right[item]] != _UNREACHED
                if is_matched[item] and has_right and not has_left:
                    left_parents[left[item]], has_grown = item, True
                elif has_left and not (has_right or is_matched[item] or workspace.is_placed[item]):
                    right_parents[right[item]], has_grown = item, True
                    last_item = item if right_capacities[right[item]] > 0 else last_item
        if last_item == _UNREACHED:
            return False
        right_capacities[right[last_item]] -= 1
        while left_parents[left[last_item]] != _SOURCE:
            replaced_item = left_parents[left[last_item]]
            is_matched[last_item], is_matched[replaced_item] = True, False
            last_item = right_parents[right[replaced_item]]
        is_matched[last_item] = True
        left_capacities[left[last_item]] -= 1
    return True
