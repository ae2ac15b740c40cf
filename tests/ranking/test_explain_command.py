"""`juggler explain`, on a journal in Redis."""

import json

import pytest
from click.testing import CliRunner

from stream_app.cli import main
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.ranker import Ranker
from stream_app.storage.journal import Journal
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from tests.support.journals import HOTELS, make_fixed_model, make_served_records

ITEMS = [
    {"id": "[bold]a", "utility": 3, "compensation": 0},
    {"id": "b", "utility": 2, "compensation": 0.9},
    {"id": "c", "utility": 0, "compensation": 0},
]
MODEL = make_fixed_model(1.5)


@pytest.fixture
def explain(settings):
    def run_command(*arguments):
        return CliRunner().invoke(main, ["explain", *arguments, "--redis", settings.redis, "--prefix", settings.prefix])

    return run_command


def journal_search(settings, ranker, arm=Arm.MODEL, **keys):
    store, search = RedisStore(settings), {"search_id": "s", "items": ITEMS, **keys}
    ModelRegistry(store).register_definition(HOTELS)
    records, _ = make_served_records(SearchDecoder(HOTELS).convert([search]).batch, ranker, arms=[arm])
    Journal(store).add_searches(records)
    return search


def test_search_of_a_registered_model_is_explained_as_the_ranker_does(settings, explain):
    ModelRegistry(RedisStore(settings)).add_model(MODEL, promote=True)
    ranker = Ranker(HOTELS, MODEL, "1")
    search = journal_search(settings, ranker)
    assert json.loads(explain("s", "--json").stdout) == ranker.rank(search, explain=True)
    assert "[bold]a" in explain("s").stdout
    journal_search(settings, ranker, previous_items=["b"])
    assert "page 2" in explain("s").stdout
    text = explain("s", "b").stdout  # from the first page, which moved it
    assert "up 1" in text and "higher compensation" in text
    assert "no item z" in explain("s", "z").stderr
    assert "no search t" in explain("t").stderr


def test_model_from_a_file_must_be_given(settings, explain, tmp_path):
    journal_search(settings, Ranker(HOTELS, MODEL))
    assert "--model" in explain("s").stderr
    make_fixed_model(0.3).save(tmp_path / "other")
    assert MODEL.digest in explain("s", "--model", str(tmp_path / "other")).stderr
    MODEL.save(tmp_path / "model")
    assert "up 1" in explain("s", "b", "--model", str(tmp_path / "model")).stdout


def test_search_of_another_policy_is_explained_before_that_has_a_model(settings, explain):
    store, definition = RedisStore(settings), HOTELS.with_options(policy="III")
    ModelRegistry(store).register_definition(HOTELS)
    batch = SearchDecoder(HOTELS).convert([{"search_id": "s", "items": ITEMS}]).batch
    Journal(store).add_searches(make_served_records(batch, Ranker(definition))[0])
    explained = json.loads(explain("s", "--json").stdout)
    assert (explained["policy"], explained["arm"]) == ("III", "default")


@pytest.mark.parametrize("arm", [Arm.HOLDBACK, Arm.EXPLORE, Arm.OFF])
def test_other_arms_need_no_model(settings, explain, arm):
    journal_search(settings, Ranker(HOTELS, MODEL), arm)
    assert json.loads(explain("s", "--json").stdout)["arm"] == arm.name.lower()
