import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.batch import SearchLog
from stream_app.config.definition_loader import parse_definition
from stream_app.enrichment import history_items
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history import (
    MAX_AGE,
    MAX_EVENTS_PER_USER,
    UserHistory,
    fill_history_features,
    list_history_features,
)
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.messages.user_ids import hash_user_id

DEFINITION = parse_definition("""
[items]
price = "number"
seller = "category"
tags = "categories"
[catalog]
fields = ["price", "seller", "tags"]
[history]
fields = ["seller", "tags", "price"]
[outcomes]
click = 1
hide = 0
[adjustments]
engine = { kind = "position" }
[metrics]
ndcg = { kind = "ndcg" }
[policies]
only.improve = ["ndcg"]
""")
FEATURE_NAMES = [feature.name for feature in list_history_features(DEFINITION)]
ITEMS = [
    {"id": "a", "price": 10, "seller": "north", "tags": ["garden", "tool"]},
    {"id": "b", "price": 20, "seller": "north", "tags": ["garden"]},
    {"id": "c", "price": 30, "seller": "south", "tags": ["toy", "tool", "red", "small"]},
    {"id": "d", "price": 40, "seller": "south", "tags": []},
    {"id": "e"},
]
NOW = 1_700_000_000.0


def make_batch(*searches):
    defaults = {"user_id": "ann", "timestamp": NOW, "items": ITEMS}
    messages = [{"search_id": str(index)} | defaults | search for index, search in enumerate(searches)]
    return SearchDecoder(DEFINITION).convert(messages).batch


def make_catalog():
    batch, catalog = make_batch({}), Catalog(DEFINITION)
    catalog.upsert(batch.item_ids.tolist(), batch.items, batch.labels, batch.item_lists)
    return catalog


def make_history(*item_ids, **options):
    history = UserHistory(DEFINITION, make_catalog(), **options)
    for item_id in item_ids:
        history.add_outcome("ann", item_id, "click", NOW - 10)
    return history


def get_features(history, /, arrival_time=None, **search):
    batch = make_batch(search)
    history.fill_batch(batch, None if arrival_time is None else np.array([arrival_time]))
    return dict(zip(FEATURE_NAMES, batch.history_features.tolist(), strict=True))


def make_log(searches):
    """`searches` has the user, the time and a click flag for each item, oldest first."""
    batch = make_batch(*({"user_id": user, "timestamp": NOW + time} for user, time, _ in searches))
    clicks = np.concatenate([clicks for _, _, clicks in searches])
    return SearchLog(batch, batch.get_positions(), np.array([clicks, ~clicks]))


logged_searches = st.lists(
    st.tuples(
        st.sampled_from(["ann", "bob", "guest", None]),
        st.integers(0, 6),
        st.lists(st.booleans(), min_size=len(ITEMS), max_size=len(ITEMS)),
    ),
    min_size=1,
    max_size=10,
).map(lambda searches: sorted(searches, key=lambda search: search[1]))


def test_features_match_their_formulas():
    features = get_features(make_history("a", "b"))
    assert features["length"] == [2] * 5
    assert features["repeat"] == [1, 1, 0, 0, 0]
    assert features["seller.cosine"] == pytest.approx([2 / 8**0.5, 2 / 8**0.5, 0, 0, 0])
    assert features["tags.cosine"] == pytest.approx([3 / 2**0.5 / 3, 2 / 3, 1 / 2 / 3, 0, 0])
    assert features["tags.coverage"] == [1, 1, 0.25, 0, 0]
    percentiles, confidence = np.array([-3, -1, 1, 3]) / 8, 2 / 7
    assert features["price.direction"] == pytest.approx([*(confidence * percentiles * -0.25), 0])
    assert features["price.closeness"] == pytest.approx([*(confidence * (0.25 - abs(percentiles + 0.25))), 0])


def test_user_without_history_has_zero_features():
    history = make_history("a")
    history.add_outcome("anonymous", "a", "click", NOW - 1)
    history.add_outcome("bob", "a", "hide", NOW - 1)
    for user_id in ("bob", "anonymous", None):
        assert not np.any(list(get_features(history, user_id=user_id).values()))


def test_history_of_the_search_replaces_the_stored_one():
    history = make_history("a", "b")
    assert get_features(history, history=["c", "unknown"]) == get_features(make_history("unknown", "c"))
    assert get_features(history, history=[])["length"][0] == 0


@pytest.mark.parametrize(("age", "length"), [(-1, 0), (0, 0), (0.001, 1), (MAX_AGE - 1, 1), (MAX_AGE, 0)])
def test_only_earlier_and_unexpired_events_count(age, length):
    by_timestamp, by_arrival = make_history(), make_history()
    by_timestamp.add_outcome("ann", "a", "click", NOW - age)
    by_arrival.add_outcome("ann", "a", "click", NOW - age, is_arrival_time=True)
    assert get_features(by_timestamp, arrival_time=0.0)["length"][0] == length
    assert get_features(by_timestamp, arrival_time=NOW, timestamp=None)["length"][0] == length
    assert get_features(by_arrival, arrival_time=NOW, timestamp=NOW - 1e8)["length"][0] == length


@settings(max_examples=40)
@given(logged_searches, st.randoms(), st.booleans())
def test_events_in_any_order_give_the_features_of_the_log(searches, random, has_catalog):
    log = make_log(searches)
    fill_history_features(DEFINITION, log, make_catalog() if has_catalog else None)
    events = [
        (user, item["id"], "click", NOW + time)
        for user, time, clicks in searches
        for item, click in zip(ITEMS, clicks, strict=True)
        if click
    ]
    history = UserHistory(DEFINITION, make_catalog() if has_catalog else None)
    for event in random.sample(events * 2, 2 * len(events)):
        history.add_outcome(*event)
    for index in range(len(log)):
        batch = make_log(searches[index : index + 1]).batch
        history.fill_batch(batch)
        np.testing.assert_array_equal(batch.history_features, log.batch.slice(index, index + 1).history_features)


@settings(max_examples=40)
@given(logged_searches, st.data())
def test_own_and_later_outcomes_do_not_change_features(searches, data):
    index = data.draw(st.integers(0, len(searches) - 1))
    original, changed = make_log(searches), make_log(searches)
    changed.outcomes[:, changed.batch.offsets[index] :] ^= True
    for log in (original, changed):
        fill_history_features(DEFINITION, log, make_catalog())
    np.testing.assert_array_equal(*(log.batch.slice(0, index + 1).history_features for log in (original, changed)))


def test_log_without_timestamps_is_replayed_in_order_across_chunks():
    log = make_log([("ann", 0, [item == search for item in range(5)]) for search in range(4)])
    log.batch.timestamps[:] = np.nan
    history, chunks = make_history(), [log.slice(0, 2), log.slice(2, 4)]
    for chunk in chunks:
        history.replay_log(chunk)
    assert SearchLog.concat(chunks).batch.history_features[0, ::5].tolist() == [0, 1, 2, 3]


def test_search_sees_the_newest_earlier_events_despite_later_ones():
    history = make_history("a")
    for index in range(MAX_EVENTS_PER_USER):
        history.add_outcome("ann", "b", "click", NOW + index)
        history.add_outcome("ann", f"item {index}", "click", NOW - 5)
    features = get_features(history)
    assert (features["length"][0], features["repeat"]) == (MAX_EVENTS_PER_USER, [0] * 5)


@pytest.mark.parametrize("limit", [{"max_users": 1024}, {"max_bytes": 30_000}])
def test_inactive_users_are_evicted_at_the_limit(limit):
    history = make_history(**limit)
    for index in range(5000):
        history.add_outcome(f"user {index}", "a", "click", NOW - 1)
    assert 700 < len(history) <= limit.get("max_users", 5000)
    assert history.byte_count <= limit.get("max_bytes", np.inf)
    assert [get_features(history, user_id=f"user {index}")["length"][0] for index in (0, 4999)] == [0, 1]


def test_inline_items_are_bounded(monkeypatch):
    monkeypatch.setattr(history_items, "MAX_INLINE_ITEMS", 6)
    history = UserHistory(DEFINITION)
    assert get_features(history, history=["a"])["seller.coverage"][1] == 1
    get_features(history, items=[{"id": str(index), "seller": "west"} for index in range(3)])
    assert get_features(history, history=["a"], items=ITEMS[1:2])["seller.coverage"] == [0]


def test_searches_supply_the_values_that_the_catalog_lacks():
    catalog, batch = Catalog(DEFINITION), make_batch({"items": [ITEMS[0] | {"seller": "south"}, {"id": "b"}]})
    catalog.upsert(["a", "b"], batch.items, batch.labels, batch.item_lists)
    history = UserHistory(DEFINITION, catalog)
    features = get_features(history, history=["a", "c"])
    assert features["seller.cosine"] == pytest.approx([0, 0, 2 / 8**0.5, 2 / 8**0.5, 0])
    assert features["tags.coverage"] == [1, 1, 1, 0, 0]


def test_forgotten_and_expired_events_are_erased():
    history = make_history("a")
    history.add_outcome("bob", "old item", "click", NOW - MAX_AGE)
    history.add_outcome("bob", "new item", "click", NOW - 1)
    assert b"ann" not in b"".join(history.iter_snapshot())
    history.forget_user(hash_user_id("ann"))
    history.expire_events(NOW)
    snapshot = b"".join(history.iter_snapshot())
    assert (len(history), b"old item" in snapshot, b"new item" in snapshot) == (1, False, True)
    history.expire_events(NOW + MAX_AGE)
    assert (len(history), history.byte_count) == (0, 0)


def test_snapshot_restores_users_and_inline_items():
    history, restored, peer = (UserHistory(DEFINITION) for _ in range(3))
    history.add_outcome("ann", "a", "click", NOW - 1)
    get_features(history)
    for chunk in [*history.iter_snapshot()] * 2:
        restored.load_snapshot(chunk)
    peer.load_snapshot(history.take_new_items())
    expected = get_features(history, items=ITEMS[1:])
    assert expected["tags.coverage"][0] == 1
    assert get_features(restored, items=ITEMS[1:]) == get_features(peer, items=ITEMS[1:], history=["a"]) == expected
    assert (restored.byte_count, history.take_new_items()) == (history.byte_count, None)


@pytest.mark.parametrize(
    ("chunk", "cause"), [(b"\xc1", "corrupt"), (msgspec.msgpack.encode({"format": 2}), "format 2")]
)
def test_unreadable_snapshot_is_refused(chunk, cause):
    with pytest.raises(ValueError, match=cause):
        make_history().load_snapshot(chunk)
