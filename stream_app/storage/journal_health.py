"""The journal's state, and the problems that it shows."""

import time

from msgspec import Struct, field

from stream_app.runtime.problem import Problem

OUTCOME_RESULTS = (
    "joined",
    "duplicate",
    "unsampled",
    "unmatched",
    "unknown_item",
    "invalid",
    "unattributed",
    "oversized",
)
COUNTERS = {
    "searches_stored": "stored",
    "searches_stale": "stale",
    "search_ids_reused": "reused",
    "searches_evicted": "evicted",
    "pages_oversized": "oversized_pages",
}
"""The name of each counter in `JournalState.counters`, with its field in Redis."""

_MIN_COUNT, _MIN_FRACTION, _MIN_ORPHAN_FRACTION = 10, 0.1, 0.25  # for a fault to count as common
_EVICTION_PROBLEM_SECONDS = 86400


class JournalState(Struct):
    searches: int  # finalized
    waiting: int  # in their attribution window, or known only by their outcomes
    bytes: int
    cap: int  # the capacity in force, which Redis's memory may hold below JUGGLER_JOURNAL_BYTES
    sample_rate: float = field(name="share")  # the fraction of new searches that fit
    oldest: float | None
    watermark: float | None = field(name="read_until")  # everything that reached Kafka before this time is stored
    outcomes: dict[str, int]  # by result
    counters: dict[str, int] = {}
    recent: dict[str, int] = {}  # counts by field in Redis, which halve every hour and at 20,000
    orphans: int = 0  # search ids that have outcomes, and whose search is overdue
    configured_cap: int = 0
    evicted_at: float | None = None
    agent_problems: list[Problem] = []  # of a journal agent's Kafka consumer


def find_journal_problems(state: JournalState) -> list[Problem]:
    """Return the faults that are common in the recent input of the journal with `state`."""
    stored, stale, reused, joined, unknown_item, invalid = (
        state.recent.get(name, 0) for name in ("stored", "stale", "reused", "joined", "unknown_item", "invalid")
    )
    problems = list(state.agent_problems)
    if _is_common(stale, stored):
        message = (
            f"{stale / stored:.0%} of recent searches were ranked more than JUGGLER_MAX_AGE after their Kafka "
            "timestamp, so they count only with a `shown` message."
        )
        action = "If the rank lag is low, the producer's clock is slow: correct it, or set the topic to LogAppendTime."
        problems.append(Problem("stale_searches", message, action))
    if _is_common(reused, stored + reused):
        message = (
            f"{reused / (stored + reused):.0%} of recent searches reuse the id of a search with another user or other "
            "items, so their outcomes join the wrong search."
        )
        action = "Give each search a unique id, and send `previous_items` with its later pages."
        problems.append(Problem("reused_search_ids", message, action))
    if _is_common(state.orphans, state.orphans + joined + unknown_item, _MIN_ORPHAN_FRACTION):
        message = f"Outcomes name {state.orphans:,} search ids that were not ranked; {joined:,} recent outcomes joined."
        problems.append(
            Problem("unmatched_outcomes", message, "Compare the search ids of the searches and outcomes topics.")
        )
    outcome_count = joined + unknown_item
    if _is_common(unknown_item, outcome_count):
        message = f"{unknown_item / outcome_count:.0%} of recent outcomes name an item that their search does not have."
        problems.append(
            Problem("unknown_outcome_items", message, "Compare the item ids of the searches and outcomes topics.")
        )
    if _is_common(invalid, invalid + outcome_count / max(state.sample_rate, 1e-9)):  # invalid ones are not sampled
        message = f"{invalid:,} recent outcomes could not be decoded, or have an undeclared type."
        problems.append(Problem("invalid_outcomes", message, "The worker's log has an offset and the reason."))
    memory_action = "Give Redis a maxmemory of 1.5 times JUGGLER_JOURNAL_BYTES and the policy noeviction."
    if state.evicted_at and time.time() < state.evicted_at + _EVICTION_PROBLEM_SECONDS:
        message = (
            f"Redis has evicted {state.counters['searches_evicted']:,} searches from the journal, "
            f"which now limits itself to {state.cap / 1e6:.1f} MB."
        )
        problems.append(Problem("journal_evictions", message, memory_action))
    elif state.cap < state.configured_cap and state.bytes > state.cap / 2:
        message = (
            f"Redis would evict keys before the journal reached {state.configured_cap / 1e6:.0f} MB, "
            f"so the journal limits itself to {state.cap / 1e6:.1f} MB."
        )
        problems.append(Problem("journal_memory_limited", message, memory_action))
    return problems


def _is_common(count: int, total: float, min_fraction: float = _MIN_FRACTION) -> bool:
    return count >= _MIN_COUNT and count >= min_fraction * total
