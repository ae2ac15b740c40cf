import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition import Adjustment
from stream_app.errors import TrainingError
from stream_app.ranking.meta_features import MetaFeature
from stream_app.ranking.ranker import Ranker
from stream_app.relevance.feature_selection import select_meta_features
from stream_app.training.classifier import assign_labels, build_section_grids, fit_classifier
from tests.support.factories import make_batch, make_hotels_definition, make_log, make_small_definition


def test_hotels_grid_has_five_sections_of_twelve_points():
    grids = build_section_grids(make_hotels_definition())
    assert {name: len(points) for name, points in grids.items()} == dict.fromkeys(
        ["medium/medium", "low/low", "low/high", "high/low", "high/high"], 12
    )
    assert [1, 1, 1] in grids["medium/medium"].tolist()
    assert (grids["low/high"].min(axis=0).tolist(), grids["low/high"].max(axis=0).tolist()) == (
        [0.8, 1.2, 1],
        [1, 1.5, 1],
    )


@pytest.mark.parametrize("count", [1, 3, 6])
def test_section_count_grows_with_ranged_adjustments(count):
    adjustments = {str(n): Adjustment(field="score", range=(0, 300)) for n in range(count)}
    grids = build_section_grids(replace(make_small_definition(), adjustments=adjustments))
    assert len(grids) == 2**count + 1
    assert all(1 < len(points) <= 64 for points in grids.values())


def test_classifier_without_a_range_is_refused():
    with pytest.raises(TrainingError, match="adjustments with a range"):
        build_section_grids(replace(make_small_definition(), adjustments={"fixed": Adjustment(field="score")}))


def test_classifier_learns_the_best_weights_for_each_context():
    definition = make_small_definition(top_k=2).with_options(method="classifier")
    prefers_bonus = np.random.default_rng(0).random(600) < 0.5
    lists = [[{"score": 1, "bonus": 0, "click": not w}, {"score": 0, "bonus": 1, "click": w}] for w in prefers_bonus]
    log = make_log(definition, *lists)
    log.batch.context[2] = prefers_bonus
    assert (assign_labels(definition, log, np.array([[1.0, 0], [0, 1]])) == prefers_bonus).all()
    ranker = Ranker(definition, fit_classifier(definition, log))
    top_items = [ranker.rank_batch(make_batch(definition, lists[0], context={"guests": n})).order[0] for n in (0, 1)]
    assert top_items == [0, 1]


def test_selection_drops_uninformative_and_redundant_meta_features():
    signal, other, noise = np.random.default_rng(0).standard_normal((3, 2000))
    values = np.column_stack([noise, signal, 2 * signal + 1, other, np.ones(2000)])
    kept = select_meta_features([MetaFeature("number", "")] * 5, values, np.column_stack([signal, other**2]))
    assert kept == [1, 3]
