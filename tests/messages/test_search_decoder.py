import json
import math
from datetime import datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_app.config.definition_loader import parse_definition
from stream_app.errors import InvalidMessageError
from stream_app.messages.coercion import encode_category, to_number, to_timestamp
from stream_app.messages.limits import MAX_DEPTH, check_json_depth, check_msgpack_depth
from stream_app.messages.message_builder import build_search_messages
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.messages.user_ids import get_randomization_units
from tests.support.factories import item_lists, make_batch, make_small_definition

VALID = b'{"search_id": "valid", "items": [{"id": "a"}]}'


def decode_messages(*messages, definition=None):
    values = [json.dumps(message).encode() if isinstance(message, dict) else message for message in messages]
    return SearchDecoder(definition or make_small_definition()).decode(values)


def test_ids_are_text():
    batch = decode_messages({"search_id": 17, "user_id": 3, "items": [{"id": 42}, {"id": 7.0}, {"id": "007"}]}).batch
    assert (batch.search_ids, batch.user_ids, list(batch.item_ids)) == (["17"], ["3"], ["42", "7", "007"])


@pytest.mark.parametrize(
    "spellings",
    [
        (5, 5.0, "5", "5.0", " 5"),
        (True, "true", "TRUE", "True"),
        ("Zürich West", "Zu\u0308rich\u00a0West"),
        (2.5, "2.50"),
    ],
)
def test_equivalent_values_have_one_category_code(spellings):
    areas = make_batch(make_small_definition(), [{"area": value} for value in spellings]).items[3]
    assert set(areas) == {encode_category(spellings[0])}
    assert encode_category("05") not in areas


@pytest.mark.parametrize(
    ("price", "number", "repair"),
    [
        (3, 3, None),
        ("120.50", 120.5, "text"),
        *((text, 1234.5, "text") for text in ("1,234.50", "1.234,50", "1 234,5", "1'234.5", "1234,5")),
        *((text, -0.5, "text") for text in ("−0.5", "(0.5)", "0,5-", "－０．５")),
        ("1,234,567", 1234567, "text"),
        ("1.234", 1.234, "text"),
        *((value, math.nan, "missing") for value in (None, math.nan, math.inf, "", "NULL", "NA", r"\N")),
        *((value, math.nan, "unreadable") for value in ("ask us", "1,234", "1,2,3", [1], {"amount": 3}, 10**400)),
    ],
)
def test_numbers_are_read_or_missing_and_each_repair_is_counted(price, number, repair):
    result = decode_messages({"search_id": 1, "items": [{"id": 1, "price": price}, {"id": 2, "price": 9.5}]})
    np.testing.assert_equal(result.batch.items[2], [number, 9.5])
    assert {kind: n for (kind, name), n in result.repairs.items() if name == "price"} == ({repair: 1} if repair else {})


@pytest.mark.parametrize(
    "time",
    [
        "2027-01-04T10:00:00Z",
        "2027-01-04 10:00:00",
        "2027-01-04T12:00+02:00",
        1799056800,
        "1799056800000",
        1799056800e3,
        [2027, 1, 4, 10, 0],
        "2027/01/04 10:00",
        "4 Jan 2027 10:00",
        "Mon, 04 Jan 2027 11:00:00 +0100",
        "January 4, 2027 10:00 AM",
        "04.01.2027 10:00",
        "2027-01-04 10:00:00.000 UTC",
    ],
)
def test_equivalent_values_have_one_timestamp(time):
    assert to_timestamp(time) == 1799056800


def test_search_with_unreadable_context_is_accepted():
    result = decode_messages({"search_id": 1, "context": {"day": "soon"}}, {"search_id": 2, "context": [], "items": []})
    assert np.isnan(result.batch.context).all()
    assert (len(result.batch), result.repairs["unreadable", "day"], result.repairs["missing", "items"]) == (2, 1, 1)


def test_duplicate_item_id_keeps_first_item():
    result = decode_messages(
        {"search_id": 1, "items": [{"id": 1, "price": 5}, {"id": 2, "price": 6}, {"id": "1"}]}, VALID
    )
    assert (result.batch.offsets.tolist(), result.batch.items[2, :2].tolist()) == ([0, 2, 3], [5, 6])
    assert result.repairs["duplicate", "id"] == 1


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "null value"),
        (b"{oops", "malformed"),
        (b'{"search_id": "\xff"}', "UTF-8"),
        (b'{"search_id": "\\ud800"}', "UTF-8"),
        (b"[]", "Expected `object`, got `array`"),
        ({"items": []}, "missing required field `search_id`"),
        ({"search_id": 1, "items": [{"id": 1}, {}]}, "`id` - at `$.items[1]`"),
        ({"search_id": 1, "items": [{"id": n} for n in range(5001)]}, "length <= 5000"),
        (b'{"search_id": 1, "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "depth limit"),
        (b" " * 8_000_001, "limit of 8,000,000"),
        (b"\0\0\0\0\x07\x02a", "schema registry"),
        (msgspec.msgpack.encode({"search_id": 1}), "JUGGLER_FORMAT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_message_is_rejected_alone_with_reason(message, reason):
    result = decode_messages(VALID, message, VALID)
    assert result.accepted_indices == [0, 2]
    assert [(index, reason in text) for index, text in result.rejected] == [(1, True)], result.rejected


def test_paths_select_nested_values():
    paths = '[paths]\nsearch_id = "q.id"\nitems = "hits.hits"\nid = "_id"\nprice = "_source.price"\ncity = "q.city"'
    hits = [{"_id": "a", "_source": {"price": 3}}, {"_id": "b"}, {"_id": "c", "_source": None}]
    batch = decode_messages(
        {"q": {"id": 1, "city": "Oslo"}, "hits": {"hits": hits}}, definition=make_small_definition(more=paths)
    ).batch
    np.testing.assert_equal(batch.items[2], [3, np.nan, np.nan])
    assert (list(batch.item_ids), batch.labels[batch.context[0, 0]]) == (["a", "b", "c"], "Oslo")


@pytest.mark.parametrize("format", ["json", "msgpack"])
@pytest.mark.parametrize("paths", ["", '[paths]\nitems = "a.b"\nprice = "c.price"\narea = "c.area"'])
@given(lists=item_lists)
def test_built_messages_round_trip(format, paths, lists):
    batch, definition = (
        make_batch(make_small_definition(), *lists, context={"day": "2027-03-01", "city": 5}),
        make_small_definition(more=paths),
    )
    round_tripped = (
        SearchDecoder(definition, format)
        .decode(map(getattr(msgspec, format).encode, build_search_messages(definition, batch)))
        .batch
    )
    for column in ("search_ids", "offsets", "item_ids", "items", "context"):
        np.testing.assert_equal(getattr(round_tripped, column), getattr(batch, column))


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=8)
json_values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.text(max_size=2), x, max_size=2)
)
SEARCH = {"search_id": "s", "timestamp": 1, "user_id": "u", "context": {"city": "x", "day": "2027-01-01", "guests": 1}}
ITEM = {"id": "i", "price": 1.5, "area": "a", "paid": False}


@pytest.mark.parametrize("format", ["json", "msgpack"])
@given(data=st.data())
def test_mutated_search_is_accepted_or_rejected_without_exception(format, data):
    search = {**SEARCH, "context": dict(SEARCH["context"]), "items": [dict(ITEM)]}
    parent = data.draw(st.sampled_from([search, search["context"], search["items"][0]]))
    parent[data.draw(st.sampled_from(list(parent)))] = data.draw(json_values)
    value = getattr(msgspec, format).encode(search)
    index = data.draw(st.integers(0, len(value)))
    result = SearchDecoder(make_small_definition(), format).decode(
        [value, value[:index] + data.draw(st.binary(max_size=2)) + value[index + 1 :]]
    )
    assert sorted(result.accepted_indices + [index for index, _ in result.rejected]) == [0, 1]
    assert not np.isinf(result.batch.items).any()
    assert getattr(msgspec, format).encode(list(build_search_messages(make_small_definition(), result.batch)))


@pytest.mark.parametrize(
    "day", [20850, "20850", "01/02/2027", "Feb 2027", "3 Feb", "3 Feb 2027 10:00 CST", [2027, 13, 1]]
)
def test_ambiguous_or_implausible_date_is_unreadable(day):
    result = decode_messages({"search_id": 1, "context": {"day": day}})
    assert np.isnan(result.batch.context[1, 0])
    assert result.repairs["unreadable", "day"] == 1


def test_namibia_is_a_category():
    batch = make_batch(make_small_definition(), [{"area": value} for value in ("NA", "N/A", r"\N")])
    assert [batch.labels.get(code) for code in batch.items[3]] == ["NA", None, None]


def test_float_id_past_53_bits_is_counted_as_lossy():
    result = decode_messages(b'{"search_id": 1, "items": [{"id": 9007199254740993.0}, {"id": 1234567890123456789}]}')
    assert result.batch.item_ids[1] == "1234567890123456789"
    assert result.repairs["lossy", "id"] == 1


@pytest.mark.parametrize("user_id", ["anonymous", "Guest", "null", "N/A", r"\N", 0, "0", -1, "", None, {"id": 1}])
def test_placeholder_user_id_is_no_user(user_id):
    batch = decode_messages({"search_id": "a", "user_id": user_id}, {"search_id": "b", "user_id": 7}).batch
    assert batch.user_ids == [None, "7"]
    batch.user_ids[0] = None if isinstance(user_id, dict | None) else str(user_id)  # as format 1 journaled it
    assert get_randomization_units(batch) == ["a", "7"]


@pytest.mark.parametrize(
    ("check_depth", "nest"),
    [
        (check_json_depth, lambda depth: b'["]]\\"]",' + b'{"[":' * (depth - 1) + b"1" + b"}" * (depth - 1) + b"]"),
        (check_msgpack_depth, lambda depth: b"\x91" * depth + b"\x01"),
    ],
)
def test_depth_limit_is_exact(check_depth, nest):
    check_depth(nest(MAX_DEPTH))
    with pytest.raises(InvalidMessageError, match="1,024"):
        check_depth(nest(MAX_DEPTH + 1))


def test_wide_message_is_within_depth_limit():
    result = decode_messages({"search_id": "[" * 3000, "items": [{"id": index} for index in range(3000)]})
    assert len(result.batch.item_ids) == 3000


ENRICHED = """
items = { score = "number", seller = "category", tags = "categories" }
catalog.fields = ["seller", "tags"]
history.fields = ["tags"]
adjustments.engine = { kind = "position" }
policies.all.improve = ["ndcg"]
"""


def test_lists_bare_ids_and_optional_keys_round_trip():
    definition = parse_definition(ENRICHED)
    tags = [["x", 5.0, None], [], "x|y", "['y', 'z']", 7, None, {"a": 1}]
    result = decode_messages(
        {"search_id": 1, "items": [{"id": index, "tags": value} for index, value in enumerate(tags)]},
        {"search_id": 2, "items": ["a", 3, {"id": "b", "score": 1}, "a"], "history": [1, "b"], "policy": "all"},
        {"search_id": 3, "items": ["c"], "previous_items": ["a"], "history": "yesterday", "policy": {}},
        definition=definition,
    )
    messages = list(build_search_messages(definition, result.batch))
    expected_tags = [["x", "5"], [], ["x", "y"], ["y", "z"], ["7"], None, None]
    assert [item["tags"] for item in messages[0]["items"]] == expected_tags
    assert [(item["id"], item["score"]) for item in messages[1]["items"]] == [("a", None), ("3", None), ("b", 1)]
    assert result.batch.history_item_ids == [None, ["1", "b"], None]
    assert (result.batch.previous_item_ids, result.batch.policies) == ([None, None, ["a"]], [None, "all", None])
    assert result.repairs == {
        ("missing", "score"): 10,
        ("duplicate", "id"): 1,
        **{("unreadable", name): 1 for name in ("tags", "history", "policy")},
    }
    assert list(build_search_messages(definition, decode_messages(*messages, definition=definition).batch)) == messages


def test_catalog_field_in_a_search_is_read_after_searches_without_it():
    decoder = SearchDecoder(parse_definition(ENRICHED))
    bare = b'{"search_id": 1, "items": [{"id": "a", "score": 2}, "b"]}'
    np.testing.assert_equal(decoder.decode([bare]).batch.items, [[2, np.nan], [np.nan] * 2, [np.nan] * 2])
    result = decoder.decode(iter([bare, b'{"search_id": 2, "items": [{"id": "a", "seller": "north"}]}', b"{"]))
    assert (result.accepted_indices, result.batch.items[1, 2]) == ([0, 1], encode_category("north"))


def test_field_at_the_path_of_an_optional_key_keeps_its_meaning():
    definition = make_small_definition(more='[paths]\ncity = "policy"\nguests = "previous_items.count"')
    batch = decode_messages(
        {"search_id": 1, "policy": "flex", "previous_items": {"count": 2}}, definition=definition
    ).batch
    assert (batch.labels[batch.context[0, 0]], batch.context[2, 0], batch.policies) == ("flex", 2, None)


wide_values = (
    scalars
    | st.lists(scalars, max_size=17)
    | st.just({"a": {"b": [1]}})
    | st.integers()
    | st.text(min_size=32, max_size=300)
    | st.binary(max_size=300)
    | st.datetimes()
)


@pytest.mark.parametrize("paths", [{}, {"price": "a.b.price", "area": "a.area"}, {"price": "both", "area": "both"}])
@settings(max_examples=40)
@given(rows=st.lists(st.tuples(wide_values, wide_values), max_size=6))
def test_columns_equal_the_coercion_of_each_value(paths, rows):
    if paths.get("area") == "both":
        rows = [(price, price) for price, _ in rows]
    items = [
        {
            "id": index,
            "price": price,
            "area": area,
            "both": price,
            "a": {"b": {"price": price}, "area": area},
            "bonus": 3,
        }
        for index, (price, area) in enumerate(rows)
    ]
    decoder = SearchDecoder(msgspec.structs.replace(make_small_definition(), paths=paths))
    for _ in range(2):  # the second time, categories are cached
        matrix = decoder.convert([{"search_id": 1, "items": [*items, "bare", {"id": "x", "a": []}]}]).batch.items
        expected = [
            [3, to_number(price), encode_category(area.isoformat() if isinstance(area, datetime) else area)]
            for price, area in rows
        ]
        np.testing.assert_equal(matrix[1:4].T, np.array(expected + [[math.nan] * 3] * 2))


def test_labels_stay_complete_when_the_category_cache_overflows():
    decoder = SearchDecoder(make_small_definition())
    for start in range(0, 100_000, 5000):
        labels = ["frequent", *(f"area {index}" for index in range(start, start + 4999))]
        items = [{"id": label, "area": label} for label in labels]
        batch = decoder.decode([msgspec.json.encode({"search_id": 1, "items": items})]).batch
        assert [batch.labels[code] for code in batch.items[3].tolist()] == labels
    assert len(batch.labels) < 80_000


def test_numpy_scalars_are_accepted():
    item = {"id": np.int64(4), "price": np.float32(2.5), "area": np.str_("a"), "paid": np.True_}
    batch = SearchDecoder(make_small_definition()).convert([{"search_id": np.int32(1), "items": [item]}]).batch
    assert (batch.item_ids[0], batch.items[2:, 0].tolist()) == ("4", [2.5, encode_category("a"), 1])
