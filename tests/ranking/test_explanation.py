import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition_loader import parse_definition
from stream_app.messages.rankings import Arm
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from tests.support.factories import get_simulated_dataset, make_batch
from tests.support.reference_ranking import build_hotel_searches, build_trained_ranker

DEFINITION = parse_definition("""
pinned = "paid"
[items]
score = "number"
price = "number"
seller = "category"
in_stock = "category"
[outcomes]
click = 1
[adjustments]
score = { field = "score" }
price = { field = "price", weight = 0, range = [-1, 0] }
[policies]
only.improve = ["ndcg"]
[rules]
demote = [{ field = "in_stock", equals = false }]
caps = [{ field = "seller", max = 1, top_k = 2 }]
max_move = 2
""")
MODEL = Model(definition=DEFINITION, candidates=[[1.0, -1.0]], classifier=BoostedTrees([0.0]))


def explain_items(ranker, *items, **keys):
    items = [{"id": "abcdefgh"[index], "score": -index, **item} for index, item in enumerate(items)]
    ranking = ranker.rank({"search_id": 1, "items": items, **keys}, explain=True)
    assert [explanation["item_id"] for explanation in ranking["explanations"]] == ranking["items"]
    return {explanation["item_id"]: explanation for explanation in ranking["explanations"]}


def test_field_and_max_move_explain_a_drop():
    explanations = explain_items(Ranker(DEFINITION, MODEL), {"price": 987}, *[{"price": 7}] * 4)
    text = explanations["a"].pop("text")
    assert explanations["a"] == {
        "item_id": "a",
        "position": 3,
        "default_position": 1,
        "arrival_position": 1,
        "passed_by": ["b", "c"],
        "passed": [],
        "factors": [{"term": "price", "effect": -980, "fields": ["price"]}],
        "rules": [{"rule": "max_move", "field": None, "applies_to_item": True, "position_without": 5}],
    }
    assert "higher price" in text and "position 5" in text
    assert "7" not in text  # no item's value
    assert "lower price" in explanations["b"]["text"]
    assert explanations["b"]["passed"] == ["a"]


def test_each_rule_is_named_for_the_items_that_it_applies_to():
    items = {"in_stock": False}, {"seller": "x"}, {"seller": "x"}, {"seller": "y"}, {"paid": True, "score": 9}, {}
    explanations = explain_items(Ranker(DEFINITION), *items)
    own_rules = {
        item_id: [(rule["rule"], rule["field"]) for rule in explanation["rules"] if rule["applies_to_item"]]
        for item_id, explanation in explanations.items()
    }
    expected = {"a": [("demote", "in_stock")], "c": [("caps", "seller")], "e": [("pinned", "paid")]}
    assert {item_id: rules for item_id, rules in own_rules.items() if rules} == expected
    assert "in_stock is false" in explanations["a"]["text"]
    assert "it would be at position 4" in explanations["d"]["text"]
    assert "earlier page" in explain_items(Ranker(DEFINITION), {}, {}, previous_items=["b"])["b"]["text"]


@pytest.mark.parametrize("arm", [Arm.HOLDBACK, Arm.EXPLORE, Arm.OFF, Arm.SKIPPED])
def test_other_arms_have_no_factors(arm):
    ranker, batch = Ranker(DEFINITION, MODEL), make_batch(DEFINITION, [{"score": n, "price": n} for n in range(9)], [])
    full, empty = ranker.explain(batch, ranker.rank_batch(batch, np.full(2, arm, np.uint8)))
    assert [explanation["factors"] for explanation in full["explanations"]] == [[]] * 9
    assert (empty["terms"], empty["explanations"]) == ([], [])


def test_every_move_of_a_trained_model_has_a_factor_in_its_direction():
    ranker, searches = build_trained_ranker(), build_hotel_searches(10)
    default_rankings = Ranker(ranker.definition).rank(searches)
    for ranking, default in zip(ranker.rank(searches, explain=True), default_rankings, strict=True):
        for explanation in ranking["explanations"]:
            assert explanation["default_position"] == default["items"].index(explanation["item_id"]) + 1
            direction = np.sign(explanation["default_position"] - explanation["position"])
            signs = {np.sign(factor["effect"]) for factor in explanation["factors"]}
            assert signs == ({direction} if direction else set())


def test_served_ranking_is_reproduced_under_other_metric_weights():
    ranker, batch = build_trained_ranker(), get_simulated_dataset()[3].batch.take([0])
    served = ranker.rank_batch(batch)
    other_ranker = Ranker(ranker.definition, replace(ranker.model, metric_weights=[0.0] * 11))
    assert other_ranker.rank_batch(batch).weight_indices != served.weight_indices
    assert other_ranker.reproduce_ranking(batch, Arm.MODEL, served.order).weight_indices == served.weight_indices
    assert ranker.reproduce_ranking(batch, Arm.FALLBACK, served.default_order).arms == Arm.FALLBACK
    assert ranker.reproduce_ranking(batch, Arm.MODEL, served.order[::-1]) is None
