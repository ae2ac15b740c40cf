"""Routes, the catalog and user history in `Ranker.rank`."""

import numpy as np
import pytest

from stream_app import Ranker
from stream_app.batch import SearchLog
from stream_app.config.definition_loader import parse_definition
from stream_app.errors import ModelError
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.model import Model
from stream_app.ranking.routing import drop_skipped_searches

TOML = """
policy = "everyone"
[context]
sort = "category"
country = "category"
guests = "number"
[items]
score = "number"
margin = "number"
seller = "category"
[catalog]
fields = ["margin", "seller"]
[history]
fields = ["seller"]
[outcomes]
click = 1
[adjustments]
score = { field = "score" }
margin = { field = "margin", weight = 0, range = [0, 10] }
[policies]
everyone.improve = ["ndcg"]
earnings.improve = ["ndcg"]
other.improve = ["ndcg"]
[[routes]]
when = { sort = ["price_asc", "newest"] }
skip = true
[[routes]]
when = { country = ["DE", "AT"], guests = 2 }
policy = "earnings"
[[routes]]
when = { country = "DE" }
policy = "other"
"""
DEFINITION = parse_definition(TOML)
ITEMS = [
    {"id": "a", "score": 1, "margin": 0},
    {"id": "b", "score": 3, "margin": 0},
    {"id": "c", "score": 2, "margin": 1},
]


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "shop.toml").write_text(TOML)
    definition = DEFINITION.with_options(policy="earnings")
    Model(definition=definition, candidates=[[1.0, 10.0]], classifier=BoostedTrees([0.0])).save(tmp_path / "earnings")
    return tmp_path / "shop.toml", tmp_path / "earnings"


def test_first_matching_route_or_own_policy_serves(paths):
    cases = [
        ({}, None, ("bca", "default", "everyone")),
        ({"sort": "newest", "country": "DE"}, None, ("abc", "skipped", None)),
        ({"country": "DE", "guests": "2"}, None, ("cba", "model", "earnings")),
        ({"country": "DE", "guests": 3}, None, ("bca", "default", "other")),
        ({"country": "AT"}, None, ("bca", "default", "everyone")),
        ({"country": "DE"}, "earnings", ("cba", "model", "earnings")),
        ({"country": "DE"}, "undeclared", ("bca", "default", "other")),
    ]
    searches = [{"search_id": 1, "context": context, "policy": policy, "items": ITEMS} for context, policy, _ in cases]
    ranker = Ranker.load(*paths)
    for rankings in (ranker.rank(searches), ranker.rank(searches, explain=True), map(ranker.rank, searches)):
        actual = [("".join(ranking["items"]), ranking["arm"], ranking["policy"]) for ranking in rankings]
        assert actual == [expected for *_, expected in cases]


def test_skipped_searches_are_dropped_from_a_log():
    searches = [{"search_id": n, "context": {"sort": sort}} for n, sort in enumerate(["newest", "best", "best", None])]
    arms = np.array([Arm.OFF, Arm.MODEL, Arm.SKIPPED, Arm.OFF], np.uint8)
    log = SearchLog(SearchDecoder(DEFINITION).convert(searches).batch, np.zeros(0), np.zeros((1, 0)), arms=arms)
    assert drop_skipped_searches(DEFINITION, log).batch.search_ids == ["1", "3"]


def test_two_models_for_one_policy_are_refused(paths):
    with pytest.raises(ModelError, match="earnings"):
        Ranker.load(paths[1], paths[1])


def test_bare_ids_rank_as_full_items_do(paths):
    ranking = Ranker.load(paths[1], catalog=ITEMS).rank({"search_id": 1, "items": ["a", "b", "unknown", "c"]})
    assert (ranking["items"], ranking["scores"]) == (["c", "a", "b", "unknown"], [10, 0, 0, 0])


def test_added_outcomes_give_the_features_of_an_explicit_history(monkeypatch):
    ranker, features = Ranker(DEFINITION), []
    rank_batch = ranker.rank_batch
    monkeypatch.setattr(
        ranker, "rank_batch", lambda batch, arms: features.append(batch.history_features) or rank_batch(batch, arms)
    )
    search = {"search_id": 1, "user_id": "u1", "items": [{"id": "a", "seller": "x"}, {"id": "b", "seller": "y"}]}
    ranker.rank(search)
    ranker.add_outcomes([{"search_id": 1, "user_id": "u1", "item_id": "b", "type": "click"}])
    ranker.rank(search)
    ranker.rank(search | {"user_id": "u2", "history": ["b"]})
    without_history, from_outcomes, from_message = (matrix.tobytes() for matrix in features)
    assert from_outcomes == from_message != without_history
