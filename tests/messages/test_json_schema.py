import json

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from stream_app.cli import main
from stream_app.config.definition_loader import parse_definition, read_presets
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.json_schema import build_message_schema
from stream_app.messages.message_builder import build_outcome_messages, build_search_messages
from stream_app.ranking.ranker import Ranker

PATHS = '\n[paths]\nitems = "hits.hits"\nid = "_id"\nprice = "_source.price"\nitem_id = "product.id"\n'


@pytest.mark.parametrize("paths", ["", PATHS], ids=["plain", "paths"])
def test_each_message_matches_only_its_own_schema(paths):
    definition, log = parse_definition(read_presets()["hotels"] + paths), Marketplace(0).generate_log(5)
    searches = list(build_search_messages(definition, log.batch))
    messages = {
        "search": searches,
        "outcome": list(build_outcome_messages(definition, log)),
        "ranking": Ranker(definition).rank(searches),
    }
    for name in (*messages, None):
        schema = build_message_schema(definition, name)
        Draft202012Validator.check_schema(schema)
        for kind, examples in messages.items():
            expected = name in (kind, None) or (name, kind, paths) == ("search", "ranking", "")  # of bare ids
            assert set(map(Draft202012Validator(schema).is_valid, examples)) == {expected}


def test_printed_schema_locates_invalid_values():
    schema = json.loads(CliRunner().invoke(main, ["schema", "hotels", "--message", "search"]).stdout)
    errors = Draft202012Validator(schema).iter_errors({"search_id": 1, "items": [{"price": "ask us"}]})
    assert {error.json_path for error in errors} == {"$.items[0]", "$.items[0].price"}
