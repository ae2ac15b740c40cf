import dataclasses
import random
import time

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition import FieldSelection
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.outcome_decoder import Impressions, Outcome
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.messages.user_ids import hash_user_id
from stream_app.ranking.ranker import Ranker
from stream_app.storage.attribution import OutcomeAttributor
from stream_app.storage.journal import EARLY_OUTCOME_SECONDS, FORMAT_VERSION, Journal
from stream_app.storage.journal_health import find_journal_problems
from stream_app.storage.journal_log import build_batch
from stream_app.storage.journal_sample import EmptyJournalError, read_sample
from stream_app.storage.records import NewerFormatError
from stream_app.storage.redis_store import RedisStore
from tests.support.journals import (
    HOTELS,
    assert_same_log,
    extract_outcomes,
    finalize_journal,
    list_journal_keys,
    make_fixed_model,
    make_search_records,
    make_served_records,
)

WINDOW = 1800


@pytest.fixture
def journal(settings):
    return Journal(RedisStore(settings))


def read_log(journal, definition=HOTELS):
    finalize_journal(journal.store, journal)
    return read_sample(journal, definition).log


def get_outcome_counts(journal):
    return {result: count for result, count in journal.get_state().outcomes.items() if count}


def list_problem_codes(journal):
    return [problem.code for problem in find_journal_problems(journal.get_state())]


def list_outcomes(log, row=0):
    """Return (search id, item id) of each outcome of the type at `row`."""
    search_ids = np.array(log.batch.search_ids)[log.batch.get_search_indices()]
    return list(zip(search_ids[log.outcomes[row]], log.batch.item_ids[log.outcomes[row]], strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_any_order_and_any_duplicates_give_the_original_log(journal, seed):
    marketplace, generator = Marketplace(seed, items=(0, 12)), random.Random(seed)
    searches = marketplace.generate_searches(60)
    records, order = make_served_records(searches.batch, Ranker(HOTELS, make_fixed_model(1.5)))
    expected = marketplace.simulate_outcomes(searches, order)
    messages = [*records, *extract_outcomes(expected)]
    messages += generator.sample(messages, 50)
    generator.shuffle(messages)
    for message in messages:
        if isinstance(message, Outcome):
            journal.add_outcomes([message], time.time())
        else:
            journal.add_searches([message])
    log = read_log(journal)
    assert_same_log(log, expected)
    assert get_outcome_counts(journal)["joined"] == expected.outcomes.sum()
    assert log.batch.labels.items() <= expected.batch.labels.items()
    assert set(expected.batch.context[0]) <= log.batch.labels.keys()
    assert list_problem_codes(journal) == []


def test_first_served_order_is_kept_until_impressions_replace_it(journal):
    journal.add_searches(make_search_records(item_ids="abc"))
    journal.add_searches(make_search_records(item_ids="cba"))
    log = read_log(journal)
    assert (log.batch.item_ids.tolist(), log.positions.tolist()) == (["a", "b", "c"], [1, 2, 3])
    assert journal.get_state().counters["search_ids_reused"] == 0
    journal.add_outcomes([Impressions("s", ["a"], 10), Impressions("s", [None, "c", "unknown"], 0)], time.time())
    assert read_log(journal).positions.tolist() == [11, 0, 2]
    journal.add_outcomes([Impressions("s", [None, "c", "unknown", "b", "a"], 0)], time.time())  # the page grew
    assert read_log(journal).positions.tolist() == [5, 4, 2]


def test_search_is_finalized_only_when_every_partition_is_read_past_its_window(journal):
    now = time.time()
    journal.add_searches(make_search_records(received=now))
    journal.advance_watermark(now + 9000, {"only": now + 9000, "lagging": now + WINDOW - 1})
    assert not journal.fetch_finalization_batch().entry_ids
    journal.advance_watermark(now + 9000, {"only": 0, "lagging": 0, "new": 0})
    assert not journal.fetch_finalization_batch().entry_ids
    with pytest.raises(EmptyJournalError, match="1 wait for their outcomes"):
        read_sample(journal, HOTELS)
    journal.advance_watermark(now + 9000, {"only": 0, "lagging": now + WINDOW + 1})  # another worker read the first
    assert len(journal.fetch_finalization_batch().entry_ids) == 1


def test_late_outcome_joins_a_finalized_search_with_its_largest_amount(journal):
    journal.add_searches(make_search_records())
    assert not read_log(journal).outcomes.any()
    outcomes = [Outcome("s", "b", "booking", value=value) for value in (None, 12.5, 80.25, 3.0)]
    journal.add_outcomes([*outcomes, Outcome("s", "c", "booking")], time.time() + 86400)
    log = read_log(journal)
    assert log.outcomes.tolist() == [[False] * 3, [False, True, True]]
    np.testing.assert_array_equal(log.outcome_values[1], [np.nan, 80.25, np.nan])


def test_outcome_whose_search_never_arrives_is_counted_and_expires(journal):
    journal.add_outcomes([Outcome("lost", "a", "click")] * 2, time.time())
    finalize_journal(journal.store, journal)
    assert journal.get_state().waiting == 1
    finalize_journal(journal.store, journal, time.time() + WINDOW + EARLY_OUTCOME_SECONDS)
    assert get_outcome_counts(journal) == {"unmatched": 1, "duplicate": 1}
    assert journal.get_state().bytes == 0
    assert not [key for key in list_journal_keys(journal) if b":search:" in key]


def test_outcome_for_another_item_is_counted_and_skipped(journal):
    journal.add_outcomes([Outcome("s", "1", "click")], time.time())
    journal.add_searches(make_search_records(item_ids=["10", "21"]))
    journal.add_outcomes([Outcome("s", "2", "click"), Outcome("s", "", "click")], time.time())
    assert not read_log(journal).outcomes.any()
    assert get_outcome_counts(journal) == {"unknown_item": 3}


def test_ids_stay_text(journal):
    ids = ["a/v cables", "x:y;z|", "Zürich", "<b>", "=1+1", "{slot}", "ÿ", "\0", "*"]
    for timestamp, search_id in enumerate(ids, 1_700_000_000):
        journal.add_searches(make_search_records(search_id, ids, user_id=search_id, timestamp=timestamp))
        journal.add_outcomes([Outcome(search_id, search_id, "click")], time.time())
    log = read_log(journal)
    assert log.batch.search_ids == log.batch.item_ids[log.outcomes[0]].tolist() == ids


def test_stale_search_is_used_only_if_it_has_impressions_and_a_skipped_one_never(journal):
    for search_id, delay in (("unseen", 61), ("shown", 61), ("fresh", 59)):
        journal.add_searches(make_search_records(search_id, delay=delay))
    journal.add_searches(make_search_records("skipped", arms=[Arm.SKIPPED]))
    journal.add_outcomes([Impressions("shown", ["b"], 0), Outcome("skipped", "a", "click")], time.time())
    assert read_log(journal).batch.search_ids == ["shown", "fresh"]
    assert get_outcome_counts(journal) == {"joined": 1}


def test_records_stay_readable_after_fields_are_edited(journal):
    batch = Marketplace(items=5).generate_searches(3).batch
    journal.add_searches(make_served_records(batch)[0])
    items = {"added": "number", "price": "number", "reviews": "category", "utility": "number", "tags": "categories"}
    actual = read_log(journal, replace(HOTELS, items=items, context={}, outcomes={"like": 1})).batch
    assert np.isnan(actual.items[[0, 2, 4]]).all()
    np.testing.assert_array_equal(actual.items[[1, 3]], batch.items[[3, 0]])
    assert actual.context.shape == (0, 3)
    assert actual.item_lists["tags"].offsets.tolist() == [0] * 16


def test_lists_history_features_arms_and_model_positions_are_stored_as_ranked(journal):
    definition = replace(HOTELS, items=HOTELS.items | {"tags": "categories"}, history=FieldSelection(fields=("tags",)))
    items = [
        {"id": "a", "utility": 1, "compensation": 0, "tags": ["pool", "spa"]},
        {"id": "b", "utility": 0.9, "compensation": 9},
        {"id": "c", "utility": 0, "compensation": 0, "tags": ["gym"]},
    ]
    messages = [{"search_id": index, "timestamp": 1_700_000_000 + index, "items": items} for index in range(3)]
    batch = SearchDecoder(definition).convert(messages).batch
    batch.history_features = np.arange(18.0).reshape(2, 9) / 4
    ranker = Ranker(definition, make_fixed_model(-5.0, definition=definition))
    journal.add_searches(make_served_records(batch, ranker, arms=[Arm.MODEL, Arm.HOLDBACK, Arm.EXPLORE])[0])
    log = read_log(journal, definition)
    assert [log.batch.labels[code] for code in log.batch.item_lists["tags"].codes] == ["pool", "spa", "gym"] * 3
    np.testing.assert_array_equal(log.batch.item_lists["tags"].offsets, batch.item_lists["tags"].offsets)
    np.testing.assert_array_equal(log.batch.history_features, batch.history_features)
    assert log.arms.tolist() == [Arm.MODEL, Arm.HOLDBACK, Arm.EXPLORE]
    assert log.model_positions.tolist() == [1, 3, 2] * 3
    assert log.positions[:6].tolist() == [1, 3, 2, 2, 1, 3]
    assert read_log(journal, replace(definition, history=FieldSelection())).batch.history_features is None


@pytest.mark.parametrize("page_order", [(0, 1, 2), (2, 0, 1), (1, 1, 2, 0, 0)])
def test_pages_of_one_search_id_are_one_search(journal, page_order):
    pages = [
        make_search_records(item_ids="abcx"),
        make_search_records(item_ids="cdae", previous_items=["a", "b"]),
        make_search_records(item_ids="fe", previous_items=["a", "b", "c", "d"]),
    ]
    for index in page_order:
        journal.add_searches(pages[index])
    journal.add_outcomes([Outcome("s", "b", "click"), Outcome("s", "f", "click")], time.time())
    log = read_log(journal)
    assert dict(zip(log.batch.item_ids, log.positions, strict=True)) == dict(zip("xabcdfe", range(7), strict=True))
    assert log.batch.items[0].tolist() == [0, -1, -2, -3, -1, -3, 0]  # each item's utility on its first page
    assert list_outcomes(log) == [("s", "b"), ("s", "f")]
    assert (get_outcome_counts(journal), journal.get_state().counters["search_ids_reused"]) == ({"joined": 2}, 0)
    assert build_batch(HOTELS, journal.find_search("s").records[1:2]).previous_item_ids == [["a", "b"]]
    assert journal.find_search("another") is None


def test_search_without_a_plausible_timestamp_is_ordered_by_its_receipt(journal):
    now, timestamps = time.time() - 10, {"old": 1.6e9, "future": 4.1e9, "middle": 1.65e9, "none": None, "new": 1.7e9}
    for offset, (search_id, timestamp) in enumerate(timestamps.items()):
        journal.add_searches(make_search_records(search_id, timestamp=timestamp, received=now + offset))
    log = read_log(journal)
    assert log.batch.search_ids == list(timestamps)
    assert np.isnan(log.batch.timestamps).tolist() == [False, True, False, True, False]


def test_outcome_without_a_search_id_is_credited_to_the_last_search_that_showed_the_item(journal):
    start, now, attributor = 1_700_000_000, time.time(), OutcomeAttributor(journal, HOTELS.attribution_days)

    def add_order(user_id, item_id, offset):
        outcome = Outcome(None, item_id, "booking", user_id, 99.0, None if offset is None else start + offset)
        attributor.add_outcomes([(outcome, now + 1)] * 2, now)

    add_order("ann", "a", 250)  # before its searches are stored
    for search_id, item_ids, offset in (("1", "ab", 0), ("2", "ab", 100), ("3", "ac", 200), ("4", "abd", 300)):
        journal.add_searches(
            make_search_records(search_id, item_ids, user_id="ann", timestamp=start + offset, received=now)
        )
    journal.add_searches(make_search_records("5", "ab", user_id="bob", timestamp=start + 240, received=now))
    journal.add_outcomes([Impressions("3", ["c"], 0)], now)  # so `a` was not shown there
    add_order("ann", "d", None)  # by the times of receipt
    for unmatched in (("ann", "d", 250), ("ann", "b", 8 * 86400), ("eve", "a", 250)):
        add_order(*unmatched)
    log = read_log(journal)
    assert list_outcomes(log, 1) == [("2", "a"), ("4", "d")]
    assert np.nansum(log.outcome_values) == 198
    journal.add_searches(make_search_records("6", "a", user_id="eve", timestamp=start, received=now))  # ranked late
    finalize_journal(journal.store, journal, now + 5 * EARLY_OUTCOME_SECONDS)
    assert get_outcome_counts(journal) == {"joined": 3, "unattributed": 2}


@pytest.mark.parametrize(("attribution_days", "result"), [(1, "unattributed"), (30, "joined")])
def test_attribution_days_bound_the_age_of_the_credited_search(journal, attribution_days, result):
    start, now, definition = 1_700_000_000, time.time(), replace(HOTELS, attribution_days=attribution_days)
    journal.add_searches(make_search_records("1", "ab", user_id="ann", timestamp=start, received=now))
    outcome = Outcome(None, "a", "booking", "ann", None, start + 10 * 86400)
    OutcomeAttributor(journal, attribution_days).add_outcomes([(outcome, now + 1)], now)
    for delay in (1, 5):
        finalize_journal(journal.store, journal, now + delay * EARLY_OUTCOME_SECONDS, definition=definition)
    assert get_outcome_counts(journal) == {result: 1}


def test_forgotten_user_is_erased_and_does_not_return_from_kafka(journal):
    now = time.time()
    records = [
        make_search_records(str(n), user_id=user_id, received=now - 9)[0]
        for n, user_id in enumerate(["ann", "bob"] * 2)
    ]
    journal.add_searches(records[:2])
    finalize_journal(journal.store, journal)
    journal.add_searches(records[2:])
    OutcomeAttributor(journal, HOTELS.attribution_days).add_outcomes(
        [(Outcome(None, "a", "click", "ann"), now)], now + 9000
    )
    assert journal.forget_user("ann", now - 5) == 2
    journal.add_searches(records)
    assert read_log(journal).batch.user_ids == ["bob", "bob"]
    assert journal.get_forgotten_users() == {hash_user_id("ann"): now - 5}
    with journal.store.open_client() as client:
        assert (client.zcard(journal.build_key("users")), client.zcard(journal.build_key("unattributed"))) == (2, 0)
    journal.add_searches(make_search_records("later", user_id="ann", received=now))
    assert journal.find_search("later")


def test_slow_producer_clock_is_a_problem(journal):
    journal.add_searches([make_search_records(str(n), received=time.time() - 120, delay=120)[0] for n in range(20)])
    assert journal.get_state().counters["searches_stale"] == 20
    assert list_problem_codes(journal) == ["stale_searches"]


def test_reused_search_ids_are_a_problem(journal):
    journal.add_searches([make_search_records(str(n % 5), user_id=f"u{n}")[0] for n in range(30)])
    assert journal.get_state().counters["search_ids_reused"] == 25
    assert list_problem_codes(journal) == ["reused_search_ids"]


def test_outcomes_that_match_no_search_are_a_problem_long_before_they_expire(journal):
    now = time.time()
    journal.add_outcomes([Outcome(f"other-{n}", "a", "click") for n in range(30)], now)
    journal.advance_watermark(now + 5, {"only": now + 5})
    assert list_problem_codes(journal) == []  # their searches may still be on their way
    journal.advance_watermark(now + 70, {"only": now + 70})
    assert list_problem_codes(journal) == ["unmatched_outcomes"]


def test_every_key_expires_and_old_searches_leave_the_window(journal):
    journal.add_searches(make_search_records(user_id="ann"))
    journal.add_outcomes([Outcome("s", "a", "click"), Outcome("early", "a", "click")], time.time())
    finalize_journal(journal.store, journal)
    window, ttls = journal.store.settings.journal_window, list_journal_keys(journal).values()
    assert len(ttls) == 11
    assert all(0 < ttl <= window * 1000 for ttl in ttls)
    finalize_journal(journal.store, journal, time.time() + window)
    state = journal.get_state()
    assert (state.searches, state.waiting, state.bytes, len(list_journal_keys(journal))) == (0, 0, 0, 2)


def test_two_workers_cannot_finalize_the_same_searches(journal):
    journal.add_searches(make_search_records())
    journal.advance_watermark(time.time(), {"only": time.time() + WINDOW})
    batches = journal.fetch_finalization_batch(), journal.fetch_finalization_batch()
    assert [journal.finalize_batch(batch, {"field": b"%d" % n}, 1) for n, batch in enumerate(batches)] == [True, False]
    with journal.store.open_client() as client:
        assert client.hget(journal.build_key("lift"), "field") == b"0"
    assert journal.get_state().searches == 1


def test_journal_of_a_newer_format_is_not_changed(journal):
    with journal.store.open_client() as client:
        client.hset(journal.build_key("state"), "format", FORMAT_VERSION + 1)
    with pytest.raises(NewerFormatError, match=f"format {FORMAT_VERSION + 1}"):
        journal.add_searches(make_search_records())
    assert len(list_journal_keys(journal)) == 1


def test_sample_rate_recovers_after_a_spike(settings):
    journal, now = Journal(RedisStore(dataclasses.replace(settings, journal_bytes=200_000))), time.time()
    (template,) = make_search_records()
    journal.add_searches([replace(template, search_id=str(n)) for n in range(1000)])
    assert journal.get_sample_rate() < 0.2
    for window_count in (1, 2):
        finalize_journal(journal.store, journal, now + 60 + window_count * (WINDOW + 1))
    assert journal.get_sample_rate() == 1
