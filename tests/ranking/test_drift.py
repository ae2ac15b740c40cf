from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app import Ranker
from stream_app.messages.rankings import Arm
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.input_profile import build_input_profile
from stream_app.ranking.model import Model
from tests.support.factories import get_simulated_dataset, get_trained_model, make_batch, make_small_definition


@cache
def build_ranker():
    model = get_trained_model("III")
    model = replace(model, input_profile=build_input_profile(model, get_simulated_dataset()[1].batch))
    return Ranker(model.definition, Model.from_bytes(model.to_bytes()))


def build_batch(field, change, search_count=400):
    """Return fresh searches, with `change` applied to `field` in every second one."""
    batch = get_simulated_dataset()[3].batch.take(np.arange(search_count))
    values, items = batch.items[list(build_ranker().definition.items).index(field)], batch.get_search_indices() % 2 == 1
    values[items] = change(values[items])
    return batch


def test_clean_traffic_rarely_falls_back():
    ranked = build_ranker().rank_batch(get_simulated_dataset()[3].batch)
    assert (ranked.arms == Arm.FALLBACK).mean() < 0.001


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("utility", lambda values: np.nan),
        ("utility", lambda values: values / 100),
        ("utility", lambda values: values * 100),
        ("utility", lambda values: values + 1000),
        ("utility", lambda values: 0),
        ("compensation", lambda values: values / 100),
        ("margin", lambda values: np.nan),
    ],
)
def test_drifted_searches_get_default_weights_and_are_counted(field, change):
    ranker, batch = build_ranker(), build_batch(field, change)
    ranked, default = ranker.rank_batch(batch), Ranker(ranker.definition).rank_batch(batch)
    fell_back = ranked.arms == Arm.FALLBACK
    assert fell_back[1::2].mean() > 0.95
    assert not fell_back[::2].any()
    assert ranked.drift_counts == {field: ranked.drifted_count} == {field: fell_back.sum()}
    items = fell_back.repeat(batch.sizes)
    np.testing.assert_array_equal(ranked.order[items], default.order[items])
    np.testing.assert_array_equal(ranked.scores[items], default.scores[items])
    np.testing.assert_array_equal(ranked.model_applied, ~fell_back)


def test_unimportant_field_and_single_outlier_are_not_drift():
    assert build_ranker().rank_batch(build_batch("recency", lambda values: np.nan)).drifted_count == 0
    batch = build_batch("margin", lambda values: np.where(np.arange(len(values)) % 50, values, 999999))
    assert build_ranker().rank_batch(batch).drifted_count == 0


def test_holdback_keeps_its_arm_under_drift():
    arms = np.full(10, Arm.HOLDBACK, np.uint8)
    ranked = build_ranker().rank_batch(build_batch("utility", lambda values: np.nan, 10), arms)
    assert (ranked.arms.tolist(), ranked.drifted_count) == (arms.tolist(), 5)


def test_skipped_search_is_not_drift():
    arms = np.full(10, Arm.SKIPPED, np.uint8)
    assert build_ranker().rank_batch(build_batch("utility", lambda values: np.nan, 10), arms).drift_counts == {}


def test_field_that_training_often_lacked_may_be_missing():
    definition = make_small_definition()
    lists = [[{"score": n + item, "bonus": item if n % 10 else None} for item in range(8)] for n in range(100)]
    model = Model(definition=definition, candidates=[[1.0, 1.0]], classifier=BoostedTrees([0.0]))
    model = replace(model, input_profile=build_input_profile(model, make_batch(definition, *lists)))
    batch = make_batch(definition, [{"score": n} for n in range(8)], [{"bonus": n} for n in range(8)], [{}], [])
    assert Ranker(definition, model).rank_batch(batch).arms.tolist() == [Arm.MODEL, Arm.FALLBACK, Arm.MODEL, Arm.MODEL]


def test_change_of_unit_is_detected_in_a_field_that_is_sometimes_constant():
    definition = make_small_definition()
    lists = [[{"score": item * (n % 10), "bonus": 0} for item in range(8)] for n in range(200)]
    model = Model(definition=definition, candidates=[[1.0, 1.0]], classifier=BoostedTrees([0.0]))
    model = replace(model, input_profile=build_input_profile(model, make_batch(definition, *lists)))
    batch = make_batch(definition, *([{"score": n * unit, "bonus": 0} for n in range(8)] for unit in (0, 0.05, 5)))
    assert Ranker(definition, model).rank_batch(batch).arms.tolist() == [Arm.MODEL, Arm.FALLBACK, Arm.MODEL]
