import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.evaluation.ips_estimator import EvaluationResult
from stream_app.evaluation.promotion_gate import apply_promotion_gate
from stream_app.local.shop_simulator import build_shop_definition
from stream_app.ranking.gate_result import PositionBiasSummary
from stream_app.ranking.model import Model

SEARCH_COUNT = 10_000
DECLARED = PositionBiasSummary(source="declared", exponent=0.5, low=0.5, high=0.5)
BOUNDED = PositionBiasSummary(source="bounded", exponent=0.3, low=0, high=0.6)


def run_gate(policy, changes, *, error=0.5, incumbent=None, scenario_shifts=(), position_bias=DECLARED):
    """Return the gate result for exactly these `changes`, by metric, each in % with the standard error `error`."""
    definition = build_shop_definition(policy)
    names = [*definition.metrics, "plain ndcg"]
    noise = np.random.default_rng(0).standard_normal((SEARCH_COUNT, 2))
    noise = (noise - noise.mean(axis=0)) / noise.std(axis=0)
    columns = [{}, changes, *([incumbent] if incumbent else [])]
    values = np.ones((SEARCH_COUNT, len(names), len(columns))) + 0.1 * noise[:, :1, None]
    for column, column_changes in enumerate(columns):
        for name, change in column_changes.items():
            values[:, names.index(name), column] += change / 100 + error * noise[:, 1]
    shifts = np.outer(np.arange(len(columns)) > 0, np.array(scenario_shifts) / 100)
    scenario_values = (values[:, :3, :, None] + shifts).astype(np.float32)
    unit_ids = list(map(str, range(SEARCH_COUNT)))
    result = EvaluationResult(definition, values, scenario_values, unit_ids, np.ones(SEARCH_COUNT), position_bias)
    return apply_promotion_gate(Model(definition=definition, candidates=[[1.0]], search_count=20_000), result)


def test_clear_gain_is_promoted_with_its_figures():
    result = run_gate("margin", {"margin": 8, "conversion": -3})
    assert (result.status, result.needs_exploration, result.position_bias) == ("promoted", False, DECLARED)
    assert "+8.0%" in result.reason
    assert "-3.0%" in result.reason


@pytest.mark.parametrize(
    ("change", "error", "expected_status"),
    [(0, 0.5, "inconclusive"), (0, 0.01, "rejected"), (0.03, 0.001, "rejected"), (-0.5, 0.1, "rejected")],
)
def test_only_objective_must_clearly_rise(change, error, expected_status):
    assert run_gate("relevance", {"ndcg": change}, error=error).status == expected_status


def test_reason_states_the_change_of_a_metric_once():
    reason = run_gate("relevance", {"ndcg": 0}, error=3).reason
    assert reason.startswith("ndcg must improve and has a floor of -2%, and changes by")
    assert reason.count("ndcg") == 1


def test_gain_that_passes_one_test_but_not_repeated_tests_is_inconclusive():
    result = run_gate("relevance", {"ndcg": 1.2})
    assert result.deltas[0].low > 0
    assert (result.status, result.needs_exploration) == ("inconclusive", False)
    assert result.required_searches > 30_000


def test_one_objective_must_rise_and_none_may_clearly_fall():
    assert run_gate("customers", {"ndcg": 0, "price": 5, "rating": 0}).status == "promoted"
    result = run_gate("customers", {"ndcg": 9, "price": 5, "rating": -2})
    assert (result.status, result.reason.split()[0]) == ("rejected", "rating")


@pytest.mark.parametrize(
    ("change", "expected_status"), [(-4.4, "promoted"), (-5.2, "inconclusive"), (-6.3, "rejected")]
)
def test_floor_must_hold_to_within_one_point(change, expected_status):
    assert run_gate("margin", {"margin": 8, "conversion": change}).status == expected_status


def test_floor_must_hold_over_all_bounds_or_exploration_starts():
    changes = {"margin": 12, "conversion": -2}
    assert run_gate("margin", changes, scenario_shifts=(1, -1), position_bias=BOUNDED).status == "promoted"
    result = run_gate("margin", changes, scenario_shifts=(2, -6), position_bias=BOUNDED)
    assert (result.status, result.needs_exploration, result.required_searches) == ("inconclusive", True, None)
    assert "0.00 to 0.60" in result.reason


def test_exploration_stops_once_position_bias_is_measured():
    for half_width, expected in ((0.2, True), (0.05, False)):
        summary = replace(DECLARED, source="randomized", low=0.5 - half_width, high=0.5 + half_width)
        result = run_gate("margin", {"margin": 12, "conversion": -4.5}, scenario_shifts=(-2, 2), position_bias=summary)
        assert (result.status, result.needs_exploration) == ("inconclusive", expected)


def test_clearly_better_active_model_stays_unless_it_violates_a_floor():
    changes = {"margin": 5, "conversion": 0}
    assert run_gate("margin", changes, incumbent={"margin": 10, "conversion": -4}).status == "rejected"
    assert run_gate("margin", changes, incumbent={"margin": 10, "conversion": -9}).status == "promoted"
    assert run_gate("margin", changes, incumbent=changes).status == "promoted"


def test_model_that_changes_no_ranking_is_rejected():
    assert run_gate("margin", {}).status == "rejected"
