import numpy as np
import pytest

from stream_app.errors import InvalidMessageError
from stream_app.messages.message_builder import build_outcome_messages
from stream_app.messages.outcome_decoder import Impressions, Outcome, OutcomeDecoder, UndeclaredTypeError
from tests.support.factories import make_log, make_small_definition


def test_outcome_and_impressions_are_decoded():
    decode = OutcomeDecoder(make_small_definition()).decode_events
    assert decode(b'{"search_id": 1, "item_id": 2.0, "type": " Click"}') == [Outcome("1", "2", "click")]
    assert decode(b'{"search_id": "s", "shown": [3, null], "offset": 10}') == [Impressions("s", ["3", None], 10)]


def test_topic_type_and_paths_apply():
    decoder = OutcomeDecoder(make_small_definition(more='[paths]\nsearch_id = "q.id"\nitem_id = "product.sku"'))
    for search in ({"q": {"id": 1}}, {"search_id": 1}):
        assert decoder.convert_events({**search, "product": {"sku": "a"}}, "buy") == [Outcome("1", "a", "buy")]


@pytest.mark.parametrize(
    ("value", "expected"), [("30", [15, 15]), ([10, None], [10, None]), ("gift", [None, None]), ({}, [None, None])]
)
@pytest.mark.parametrize("items", [{"item_id": ["a", 2]}, {"items": [{"id": "a"}, {"id": 2}]}])
def test_order_without_search_id_gives_one_outcome_per_item(items, value, expected):
    message = {"user_id": 7, "timestamp": "1970-01-01T00:01:00Z", "type": "buy", "value": value, **items}
    assert OutcomeDecoder(make_small_definition()).convert_events(message) == [
        Outcome(None, item_id, "buy", "7", amount, 60) for item_id, amount in zip("a2", expected, strict=True)
    ]


def test_key_that_paths_gives_to_another_name_is_not_the_value():
    decoder = OutcomeDecoder(make_small_definition(more='[paths]\nitem_id = "value"'))
    assert decoder.convert_events({"search_id": 1, "value": 42, "type": "buy"}) == [Outcome("1", "42", "buy")]


@pytest.mark.parametrize(
    ("message", "error_type", "reason"),
    [
        ({"search_id": 1, "item_id": 2, "type": "hover"}, UndeclaredTypeError, "click, buy"),
        ({"search_id": 1, "type": "click"}, InvalidMessageError, r"\$\.item_id"),
        ({"search_id": 1, "item_id": 2}, InvalidMessageError, r"\$\.type"),
        ({"user_id": "guest", "item_id": 2, "type": "click"}, InvalidMessageError, r"\$\.search_id"),
    ],
)
def test_error_names_the_cause(message, error_type, reason):
    with pytest.raises(error_type, match=reason):
        OutcomeDecoder(make_small_definition()).convert_events(message)


def test_built_messages_keep_position_gaps_user_time_and_value():
    definition = make_small_definition()
    log = make_log(definition, [{"buy": True}, {}, {}])
    log.positions[:] = 3, 0, 1
    log.batch.user_ids[0], log.batch.timestamps[0] = "u", 1799056800
    log.outcome_values = np.where(log.outcomes, 9.5, np.nan)
    results = OutcomeDecoder(definition).read_records(build_outcome_messages(definition, log), encoded=False)
    assert results == [(0, Impressions("0", ["2", None, "0"], 0)), (1, Outcome("0", "0", "buy", "u", 9.5, 1799056800))]
