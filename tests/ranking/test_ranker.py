import math

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stream_app import JugglerError, Ranker
from stream_app.config.definition import Adjustment
from stream_app.errors import ModelError
from stream_app.messages.message_builder import build_search_messages
from stream_app.messages.rankings import Arm
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.exploration import compute_exploration_scores
from stream_app.ranking.model import Model
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.weight_selector import WeightSelector
from tests.support.factories import (
    get_simulated_dataset,
    get_trained_model,
    item_lists,
    make_batch,
    make_hotels_definition,
    make_small_definition,
)
from tests.support.reference_ranking import build_hotel_searches, build_trained_ranker, rank_by_reference


@given(item_lists)
def test_default_weights_sort_by_score_and_keep_ties_and_pinned_positions(lists):
    lists = [[{**item, "id": str(n)} for n, item in enumerate(items)] for items in lists]
    rankings = Ranker(make_small_definition()).rank({"search_id": "s", "items": items} for items in lists)
    assert [ranking["items"] for ranking in rankings] == [
        [i["id"] for i in rank_by_reference(items, (1, 1))] for items in lists
    ]


@pytest.mark.parametrize(
    ("adjustment", "scores"),
    [
        (Adjustment(field="score", weight=2), [8, 2, -2, -2]),
        (Adjustment(field="score", transform="log"), [math.log(4), 0, 0, 0]),
        (Adjustment(field="score", transform="zscore"), [1.29777, -0.16222, -1.13555, -1.13555]),
        (Adjustment(kind="position"), -np.log([1, 2, 3, 4])),
    ],
)
def test_adjustment_scores_with_a_missing_value(adjustment, scores):
    items = [{"id": n, "score": score} for n, score in enumerate([1, None, 4, -1])]
    ranking = Ranker(replace(make_small_definition(), adjustments={"a": adjustment})).rank(
        {"search_id": 1, "items": items}
    )
    assert ranking["scores"] == pytest.approx(list(scores), abs=1e-5)


def test_ranking_is_the_documented_message():
    assert Ranker.load("shop").rank([{"search_id": 7, "items": [{"id": "a/v <b>"}]}]) == [
        {
            "search_id": "7",
            "items": ["a/v <b>"],
            "scores": [0],
            "weights": {"engine": 1},
            "model": None,
            "arm": "default",
            "policy": Ranker.load("shop").definition.policy,
        }
    ]


def test_invalid_search_error_names_its_index():
    with pytest.raises(JugglerError, match=r"search 1: .*`id` - at `\$.items\[0\]`"):
        Ranker(make_small_definition()).rank([{"search_id": 1}, {"search_id": 2, "items": [{}]}])


@pytest.mark.parametrize("method", ["simulation", "classifier"])
def test_ranking_does_not_depend_on_its_batch(method):
    ranker, messages = build_trained_ranker(method), build_hotel_searches(300)
    batch_rankings = ranker.rank(messages)
    assert batch_rankings == [ranker.rank(search) for search in messages]
    assert len({str(ranking["weights"]) for ranking in batch_rankings}) > 1


@given(st.lists(st.dictionaries(st.sampled_from(list(make_hotels_definition().items)), st.floats()), max_size=40))
def test_model_ranks_any_numbers(items):
    ranking = build_trained_ranker().rank(
        {"search_id": 1, "items": [{"id": n, **item} for n, item in enumerate(items)]}
    )
    assert sorted(map(int, ranking["items"])) == list(range(len(items)))
    assert ranking["scores"] == sorted(filter(math.isfinite, ranking["scores"]), reverse=True)
    assert ranking["arm"] == "model"


def test_each_arm_has_its_order():
    ranker, batch = build_trained_ranker(), get_simulated_dataset()[3].batch.slice(0, 3)
    batch.items[0] *= -1  # so that arrival order and default order differ
    ranked = ranker.rank_batch(batch, np.array([Arm.MODEL, Arm.HOLDBACK, Arm.OFF], np.uint8))
    model, holdback, off = map(msgspec.structs.asdict, ranker.build_rankings(batch, ranked))
    messages = list(build_search_messages(make_hotels_definition(), batch))
    assert model == ranker.rank(messages[0])
    assert "steer.price" in model["weights"]
    assert holdback == Ranker(make_hotels_definition()).rank(messages[1]) | {"arm": "holdback", "model": ranker.name}
    assert (off["arm"], off["items"]) == ("off", [item["id"] for item in messages[2]["items"]])


def test_default_weights_serve_only_the_search_on_which_the_model_fails(monkeypatch):
    ranker, messages = build_trained_ranker(), build_hotel_searches(5)
    expected = ranker.rank(messages)
    expected[2] = Ranker(make_hotels_definition()).rank(messages[2]) | {"arm": "fallback", "model": ranker.name}
    select_weights = WeightSelector.select_weights

    def fail_on_one_search(self, scored):
        assert messages[2]["search_id"] not in scored.batch.search_ids
        return select_weights(self, scored)

    monkeypatch.setattr(WeightSelector, "select_weights", fail_on_one_search)
    assert ranker.rank(messages) == expected


def test_terms_add_up_to_the_scores_and_changes_have_positive_utility():
    model, utilities = get_trained_model(), []
    for ranking in build_trained_ranker().rank(build_hotel_searches(20), explain=True):
        assert [sum(terms.values()) for terms in ranking["terms"]] == pytest.approx(ranking["scores"])
        assert list(ranking["changes"]) == model.definition.policy_metrics
        utilities.append(np.dot(model.metric_weights, list(ranking["changes"].values())))
    assert min(utilities) >= 0 < max(utilities)


def test_model_keeps_pinned_positions():
    model = get_trained_model()
    definition = replace(model.definition, pinned="branded")
    ranker, batch = (
        Ranker(definition, replace(model, definition=definition)),
        get_simulated_dataset()[3].batch.slice(0, 50),
    )
    is_unmoved = ranker.rank_batch(batch).order == np.arange(len(batch.item_ids))
    pinned = batch.items[list(definition.items).index("branded")] == 1
    assert is_unmoved[pinned].all()
    assert not is_unmoved[~pinned].all()


def test_model_for_another_definition_is_refused():
    with pytest.raises(ModelError, match="another definition: they differ in top_k"):
        Ranker(replace(make_hotels_definition(), top_k=5), get_trained_model())


def test_empty_batches_rank():
    assert build_trained_ranker().rank([]) == []
    assert len(build_trained_ranker().rank_batch(make_batch(make_hotels_definition())).order) == 0


@pytest.mark.parametrize("has_model", [False, True])
def test_explore_and_skipped_arms_with_and_without_a_model(has_model):
    ranker = build_trained_ranker() if has_model else Ranker(make_hotels_definition())
    batch = get_simulated_dataset()[3].batch.take([0, 1, 2])
    batch.items[0] *= -1  # so that arrival order and default order differ
    ranked = ranker.rank_batch(batch, np.array([Arm.EXPLORE, Arm.SKIPPED, Arm.HOLDBACK], np.uint8))
    explored, skipped, holdback = ranker.build_rankings(batch, ranked)
    scored = Scorer(ranker.definition).score(batch)
    expected = batch.item_ids[scored.rank_by(compute_exploration_scores(batch, scored.order))][: batch.sizes[0]]
    assert (explored.arm, explored.policy, explored.items) == ("explore", "VI", expected.tolist())
    assert explored.items != batch.item_ids[scored.order][: batch.sizes[0]].tolist()
    assert (skipped.arm, skipped.policy, skipped.items) == ("skipped", None, batch.slice(1, 2).item_ids.tolist())
    assert holdback.arm == ("holdback" if has_model else "default")


def test_model_order_is_available_in_every_arm():
    ranker, batch = build_trained_ranker(), get_simulated_dataset()[3].batch.slice(0, 40)
    arms = np.resize(np.array([Arm.MODEL, Arm.HOLDBACK, Arm.OFF, Arm.EXPLORE], np.uint8), len(batch))
    ranked = ranker.rank_batch(batch, arms)
    np.testing.assert_array_equal(ranked.model_order, ranker.rank_batch(batch).order)
    np.testing.assert_array_equal(ranked.default_order, Ranker(ranker.definition).rank_batch(batch).order)
    np.testing.assert_array_equal(ranked.arms, arms)


@pytest.mark.parametrize("transform", [None, "log", "zscore"])
@pytest.mark.parametrize(
    ("default_weight", "weight_range", "weight"),
    [(-1, None, -1), (0, (-2, 0), -1), (1, (-2, 2), -1), (-1, (-2, 2), 1), (0, (-2, 2), -1)],
)
def test_missing_value_is_never_promoted(transform, default_weight, weight_range, weight):
    adjustment = Adjustment(field="price", transform=transform, weight=default_weight, range=weight_range)
    definition = replace(make_small_definition(), adjustments={"price": adjustment})
    model = Model(definition=definition, candidates=[[weight]], classifier=BoostedTrees([0.0]))
    search = {"search_id": 1, "items": [{"id": n, "price": price} for n, price in enumerate([None, 10, 20, 30])]}
    for ranker in (Ranker(definition), Ranker(definition, model)):
        ranking = ranker.rank(search, explain=True)
        assert ranking["scores"][ranking["items"].index("0")] == min(ranking["scores"])
        assert [sum(terms.values()) for terms in ranking["terms"]] == pytest.approx(ranking["scores"])
