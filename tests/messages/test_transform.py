import json

import msgspec
import pytest
from msgspec.structs import replace

from stream_app.errors import DefinitionError
from stream_app.messages.message_builder import build_search_messages
from stream_app.messages.outcome_decoder import Outcome, OutcomeDecoder
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.messages.transform import Transform
from tests.support.factories import make_small_definition


def make_definition(**transforms):
    return replace(make_small_definition(), transforms=transforms)


@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_record_gives_any_number_of_searches(format):
    definition = make_definition(searches=".queries[] | {search_id: .id, items: .hits} # a comment")
    records = [
        {"queries": [{"id": 1234567890123456789, "hits": ["ü"]}, {"id": "b", "hits": []}]},
        {"queries": []},
        {"queries": "secret"},
        {"queries": [{"id": "c"}, {"hits": []}]},
        {"queries": [{"id": "d", "hits": [{"id": 1, "price": 2.5}]}]},
    ]
    decoder = SearchDecoder(definition, format)
    result = decoder.decode(map(getattr(msgspec, format).encode, records))
    assert (result.batch.search_ids, result.accepted_indices) == (["1234567890123456789", "b", "d"], [0, 0, 4])
    assert [index for index, _ in result.rejected] == [2, 3]
    assert all("transforms.searches" in reason and "secret" not in reason for _, reason in result.rejected)
    replayed = decoder.convert(build_search_messages(definition, result.batch)).batch
    assert (replayed.search_ids, replayed.item_ids.tolist()) == (result.batch.search_ids, ["ü", "1"])


@pytest.mark.parametrize("number", ["9007199254740993", "-12345678901234567891", "1799056800000001", "0.1", "1e999"])
def test_number_keeps_its_value(number):
    record = f'{{"id": {number}}}'
    results = Transform("searches", "., [.id]").apply([record.encode()] * 2)
    assert [list(map(json.loads, outputs)) for outputs in results] == [[json.loads(record), [json.loads(number)]]] * 2


def test_undeclared_output_does_not_discard_other_events():
    decoder = OutcomeDecoder(make_definition(outcomes=".[] | {search_id: 1, item_id: 2, type: .}"))
    assert decoder.decode_events(b'["hover", "buy"]') == [Outcome("1", "2", "buy")]
    assert decoder.decode_events(b"[]") == []


@pytest.mark.parametrize(
    ("expression", "reason"),
    [("until(false; .)", "CPU time"), ("range(1e9)", "10,000 messages"), ('"x" * (. * 1e9)', "memory|too long")],
)
def test_runaway_transform_fails_for_one_record(expression, reason):
    first, error, last = Transform("searches", f"if . == 2 then {expression} else . end").apply([b"1", b"2", b"3"])
    assert (first, last) == (["1"], ["3"])
    with pytest.raises(type(error), match=reason):
        raise error


def test_transform_cannot_read_environment_or_files(monkeypatch, tmp_path):
    monkeypatch.setenv("JUGGLER_TOKEN", "secret")
    assert Transform("searches", "[$ENV, env]").apply([b"1"]) == [["[{},{}]"]]
    (tmp_path / "data.json").write_text('"secret"')
    with pytest.raises(DefinitionError):
        Transform("searches", f'import "data" as $data {{search: {json.dumps(str(tmp_path))}}}; $data')


def test_syntax_error_names_the_transform():
    with pytest.raises(DefinitionError, match=r"transforms\.searches is not valid jq.*line 2"):
        SearchDecoder(make_definition(searches=".a |\n | .b"))


def test_enriched_snowplow_event_reaches_the_transform_as_an_object():
    event_id = "00000000-0000-4000-8000-000000000001"
    values = {3: "2027-01-04 10:00:00.000", 6: event_id, 52: '["a", "b"]'}
    record = "\t".join(values.get(index, "") for index in range(131)).encode()
    decoder = SearchDecoder(make_definition(searches="{search_id: .event_id, items: (.contexts | fromjson)}"))
    batch = decoder.decode([record]).batch
    assert (batch.search_ids, batch.item_ids.tolist()) == ([event_id], ["a", "b"])
