import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sklearn.metrics import multilabel_confusion_matrix, precision_recall_fscore_support, roc_auc_score

from stream_app.config.definition_loader import load_definition
from stream_app.errors import DefinitionError, TrainingError
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.reporting import policy_comparison
from stream_app.reporting.classifier_analysis import compute_classification_scores
from stream_app.reporting.impact_analysis import analyze_impact
from stream_app.reporting.policy_comparison import compare_policies, select_trade_off_metric
from stream_app.training.pipeline import train_model
from tests.support.factories import make_log, make_small_definition

HOTELS = load_definition("hotels")


@given(st.integers(0, 1000), st.integers(2, 5))
def test_classification_scores_agree_with_scikit_learn(seed, label_count):
    random = np.random.default_rng(seed)
    labels = np.append([0, 1], random.integers(label_count, size=20))
    probabilities = random.random((22, label_count)).round(1)
    predictions, present = probabilities.argmax(axis=1), np.unique(labels)
    scores = precision_recall_fscore_support(labels, predictions, labels=present, average="macro", zero_division=0)
    negatives = multilabel_confusion_matrix(labels, predictions, labels=present)[:, 0]
    auc = np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in present])
    expected = [*scores[:3], np.mean(negatives[:, 1] / negatives.sum(axis=1)), auc]
    np.testing.assert_allclose(compute_classification_scores(labels, probabilities), expected)


def test_large_log_gets_the_gate_result_of_train(monkeypatch):
    monkeypatch.setattr(policy_comparison, "MIN_SEARCHES_FOR_HOLDOUT", 2500)
    definition = replace(HOTELS, top_k=8)
    log = Marketplace(0, items=20).generate_log(2500)
    comparison = compare_policies(definition, log, policies=["III"], trade_off=select_trade_off_metric(definition))
    expected = train_model(definition.with_options(policy="III"), log).gate_result

    assert (comparison.policy, comparison.fold_count, comparison.evaluated_count) == ("III", 1, expected.search_count)
    assert (comparison.gate_result.status, comparison.gate_result.reason) == (expected.status, expected.reason)
    assert comparison.position_bias == expected.position_bias
    for delta in expected.deltas:
        actual = comparison.served_result.deltas[delta.metric]
        assert (actual.change, actual.low, actual.high) == pytest.approx((delta.change, delta.low, delta.high))

    holdout = log.slice(len(log) - expected.search_count, len(log))
    clicks, bookings = holdout.outcomes
    margins = holdout.batch.items[list(definition.items).index("margin")]
    logged_totals = [1000 * total / len(holdout) for total in (margins[bookings].sum(), bookings.sum(), clicks.sum())]
    assert [total.delta.default for total in comparison.totals] == pytest.approx(logged_totals, rel=0.02)

    first_point, last_point = comparison.trade_off[0], comparison.trade_off[-1]
    assert last_point.metric.change > first_point.metric.change
    assert last_point.ndcg.change < first_point.ndcg.change
    names = list(definition.metrics)
    assert comparison.correlations[names.index("price")][names.index("margin")] < -0.5
    segments = [segment for segment in comparison.segments if segment.field == "destination_type"]
    changes = [segment.deltas["margin"].change for segment in segments]
    mean_change = np.average(changes, weights=[segment.search_count for segment in segments])
    assert mean_change == pytest.approx(comparison.served_result.deltas["margin"].change)


def test_cross_validation_evaluates_each_search_once_and_unseen(monkeypatch):
    folds, build_setup = [], policy_comparison.build_training_setup

    def record_fold(definition, training_set, holdout, *arguments):
        folds.append((training_set.batch.search_ids, holdout.batch.search_ids))
        return build_setup(definition, training_set, holdout, *arguments)

    monkeypatch.setattr(policy_comparison, "build_training_setup", record_fold)
    log = Marketplace(0, items=12).generate_log(200)
    comparison = compare_policies(replace(HOTELS, top_k=5), log, policies=["III"])
    assert sorted(search_id for _, holdout in folds for search_id in holdout) == sorted(log.batch.search_ids)
    assert not any(set(training_set) & set(holdout) for training_set, holdout in folds)
    sections = comparison.policies["III"].classifier_analysis.sections
    assert sum(section.predicted_count for section in sections) == comparison.evaluated_count == 200


def test_impact_counts_moves_and_exposure():
    definition = make_small_definition('{ kind = "fairness", field = "area" }', top_k=2)
    items = [{"area": area, "price": 10.0 * index, "click": index == 3} for index, area in enumerate("aabb")]
    log = make_log(definition, *[items] * 20)
    default_order = np.arange(80)
    model_order = default_order.reshape(20, 4).copy()
    model_order[:15] = model_order[:15, [3, 1, 2, 0]]
    impact = analyze_impact(definition, log, default_order, model_order.ravel())

    assert (impact.page_size, impact.first_item_changed, impact.page_overlap) == (2, 0.75, 0.625)
    assert [(move.min, move.max, move.fraction) for move in impact.moves] == [(0, 0, 0.625), (1, 2, 0), (3, 5, 0.375)]
    (gainer,), (loser,) = impact.exposure[-1].gainers, impact.exposure[-1].losers
    assert (gainer.value, gainer.default, gainer.model) == ("b", 0, 750)
    assert (loser.value, loser.default, loser.model) == ("a", 2000, 1250)
    positions = [(item.item_id, item.default_position, item.model_position) for item in impact.example.items]
    assert positions == [("3", 4, 1), ("1", 2, 2), ("0", 1, 4)]
    assert (impact.example.items[0].fields["area"], impact.example.items[0].outcomes) == ("b", ["click"])


def test_impossible_comparison_names_the_cause():
    with pytest.raises(TrainingError, match="found 3 searches"):
        compare_policies(HOTELS, Marketplace(0).generate_log(3))
    with pytest.raises(DefinitionError, match="is 'prise'; the choices are: price"):
        select_trade_off_metric(HOTELS, "prise")
