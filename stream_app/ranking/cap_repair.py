"""A local search (min-conflicts) for several caps, where the cap solver's bounded search found no solution."""

from stream_app.batch import Ints
from stream_app.jit.kernel import kernel_helper
from stream_app.ranking.cap_solver import CapProblem, CapWorkspace, can_complete, clear_slots

_MAX_STEPS = 400_000  # swaps that are evaluated
_RANDOM_SWAP_PERIOD = 24  # on average, one swap in this many is random, to leave a local minimum


@kernel_helper
def repair_caps(search: CapProblem, caps: Ints, depths: Ints, max_depths: Ints, workspace: CapWorkspace) -> None:
    """Try to meet each cap down to `max_depths`. If that succeeds, replace the results of `solve_caps`."""
    is_short = False
    for cap in range(len(caps)):
        is_short |= depths[cap] < max_depths[cap]
    if not is_short:
        return
    capped_slot_count = clear_slots(search, caps, max_depths, workspace)
    order = workspace.twins[: search.slots_before[search.item_count]]
    for slot in range(len(order)):
        order[slot] = workspace.slot_items[slot]
    if not (can_complete(search, 0, 0, workspace) and _remove_conflicts(search, capped_slot_count, order, workspace)):
        clear_slots(search, caps, depths, workspace)
        return
    has_improved = True
    while has_improved:  # until no swap that keeps the caps moves a better item up
        has_improved = False
        for slot in range(len(order)):
            for other in range(slot + 1, len(order)):
                if order[other] < order[slot] and _count_added_conflicts(search, order, slot, other, workspace) <= 0:
                    _swap_items(search, order, slot, other, workspace)
                    has_improved = True
            workspace.slot_items[slot] = order[slot]
    for cap in range(len(caps)):
        depths[cap] = max_depths[cap]


@kernel_helper
def _remove_conflicts(search: CapProblem, capped_slot_count: int, order: Ints, workspace: CapWorkspace) -> bool:
    """Swap items in `order` [slot] until no group exceeds its capacity, and return whether that was reached."""
    conflict_count, state = 0, 1
    for cap in range(len(search.groups)):
        for item in order[: workspace.slot_counts[cap]]:
            workspace.capacities[cap, search.groups[cap, item]] -= 1
            conflict_count += workspace.capacities[cap, search.groups[cap, item]] < 0
    for _ in range(_MAX_STEPS // len(order)):
        state = state * 48271 % 0x7FFFFFFF  # a seeded Lehmer generator, so that a search always has the same ranking
        slot = state % capped_slot_count
        stop = search.undemoted_count if slot < search.undemoted_count else len(order)
        if not conflict_count:
            break
        if slot + 1 == stop:
            continue
        is_random = state // capped_slot_count % _RANDOM_SWAP_PERIOD == 0
        best_other, best_count = slot, 2 if is_random else 1
        for index in range(stop - slot - 1):
            other = slot + 1 + (state // 1024 + index) % (stop - slot - 1)
            count = _count_added_conflicts(search, order, slot, other, workspace)
            if count < best_count:
                best_other, best_count = other, count
                if is_random:
                    break
        if best_other != slot:
            conflict_count += best_count
            _swap_items(search, order, slot, best_other, workspace)
    return conflict_count == 0


@kernel_helper
def _count_added_conflicts(search: CapProblem, order: Ints, slot: int, other: int, workspace: CapWorkspace) -> int:
    """Return how the count of items beyond a capacity changes if `slot` and the later slot `other` swap items."""
    count = 0
    for cap in range(len(search.groups)):
        leaving, entering = search.groups[cap, order[slot]], search.groups[cap, order[other]]
        if slot < workspace.slot_counts[cap] <= other and leaving != entering:
            count += int(workspace.capacities[cap, entering] <= 0) - int(workspace.capacities[cap, leaving] < 0)
    return count


@kernel_helper
def _swap_items(search: CapProblem, order: Ints, slot: int, other: int, workspace: CapWorkspace) -> None:
    for cap in range(len(search.groups)):
        if slot < workspace.slot_counts[cap] <= other:
            workspace.capacities[cap, search.groups[cap, order[slot]]] += 1
            workspace.capacities[cap, search.groups[cap, order[other]]] -= 1
    order[slot], order[other] = order[other], order[slot]
