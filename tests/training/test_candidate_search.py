"""The simulation method, measured by the simulated marketplace's ground truth."""

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from stream_app.config.definition_loader import load_definition, parse_definition
from stream_app.datasets.log_reader import read_log
from stream_app.errors import TrainingError
from stream_app.training.nash_solver import PolicyConstraints, solve_nash_bargaining
from stream_app.training.pipeline import train_model
from tests.support.factories import fit_model, get_simulated_dataset, get_trained_model, make_hotels_definition


def compute_true_changes(model):
    marketplace, _, _, searches = get_simulated_dataset()
    return marketplace.evaluate_model(model, searches)


def fit_custom_policy(policy, top_level_keys=""):
    _, log, relevance_model, _ = get_simulated_dataset()
    definition = make_hotels_definition("custom", policies=f"custom = {{ {policy} }}", first=top_level_keys)
    return fit_model(definition, log.slice(0, 3000), relevance_model)


@pytest.mark.parametrize("policy", load_definition("hotels").policies)
def test_every_objective_of_the_preset_policies_rises(policy):
    changes = compute_true_changes(get_trained_model(policy))
    assert min(changes[name] for name in make_hotels_definition(policy).objectives) > 0
    assert changes["ndcg"] > (-3 if policy == "V" else 5)


def test_fairness_terms_are_iterated_only_where_that_raises_the_objectives():
    assert get_trained_model("II").fairness_iterations > 0
    assert get_trained_model("IV").fairness_iterations == 0
    objectives = list(make_hotels_definition("II").objectives)
    assert fit_custom_policy(f"improve = {objectives}", "steering = 0.1").fairness_iterations == 0


def test_margin_rises_without_losing_bookings():
    changes = compute_true_changes(get_trained_model("money"))
    assert changes["money"] > 15
    assert changes["conversion"] > 0


@pytest.mark.parametrize("floor", [-10, -3, 5])
def test_binding_floor_holds(floor):
    model = fit_custom_policy(f'improve = ["margin"], floors = {{ ndcg = "{floor}%" }}')
    assert model.diagnostics.binding_floors == ["ndcg"]
    assert floor - 1 < compute_true_changes(model)["ndcg"] < floor + 4


def test_higher_priority_gives_larger_gain():
    by_price, by_distance = (
        compute_true_changes(fit_custom_policy(f"improve = {{ price = {priority}, distance = {10 - priority} }}"))
        for priority in (9, 1)
    )
    assert by_price["price"] > by_distance["price"] > 0
    assert by_distance["distance"] > by_price["distance"] > 0


def test_without_steering_only_declared_weights_move_within_their_ranges():
    model = fit_custom_policy('improve = ["ndcg", "margin"]', "steering = 0")
    assert model.terms == ["utility", "compensation", "penalty"]
    assert (np.clip(model.candidates, [0.8, 0.3, 1], [1.5, 1.5, 1]) == model.candidates).all()
    assert compute_true_changes(model)["margin"] > 0


def test_conflict_with_an_objective_that_is_already_at_its_best_names_both():
    definition = parse_definition("""
        top_k = 4
        items = { seller = "category" }
        outcomes = { click = 1 }
        adjustments.engine = { kind = "position" }
        metrics.seller = { kind = "fairness", field = "seller" }
        policies.all.improve = ["ndcg", "seller"]
    """)
    random, rows = np.random.default_rng(3), np.arange(4000)
    columns = {"search_id": rows // 8, "item_id": rows, "seller": random.integers(7, size=len(rows))}
    log = read_log(definition, pa.table(columns | {"click": random.random(len(rows)) < 0.5 / (1 + rows % 8) ** 1.5}))
    with pytest.raises(TrainingError, match=r"no weights move ndcg upward and at once seller upward\. "):
        train_model(definition, log)


def test_infeasible_policy_names_only_the_conflicting_metrics():
    with pytest.raises(TrainingError, match=r"no weights move price upward and at once dear upward\. "):
        fit_custom_policy('improve = ["ndcg", "price", "dear", "market"]')
    with pytest.raises(TrainingError, match="no weights move ndcg by at least 90%"):
        fit_custom_policy('improve = ["price"], floors = { ndcg = "90%" }')


def test_unimprovable_objective_is_reported():
    _, log, relevance_model, _ = get_simulated_dataset()
    log, definition = log.take(range(1000)), make_hotels_definition("IV")
    log.batch.items[list(definition.items).index("guest_rating")] = 8
    assert fit_model(definition, log, relevance_model).diagnostics.unimprovable_objectives == ["guest_rating"]
    only_rating = replace(definition.policies["IV"], improve=["guest_rating"])
    with pytest.raises(TrainingError, match="no weights raise any objective"):
        fit_model(replace(definition, policies={"IV": only_rating}), log, relevance_model)


def test_nash_solution_follows_priorities_and_is_scale_invariant():
    # Each search can give its whole gain to either metric, so the fractions equal the priorities.
    gains = np.zeros((2000, 3, 2))
    gains[:, 1, 0], gains[:, 2, 1] = np.random.default_rng(0).uniform(0.9, 1.1, (2, 2000))
    constraints = PolicyConstraints(np.array([3.0, 1.0]), np.full(2, np.nan))
    for unit in (1, 5):
        solution = solve_nash_bargaining(gains * [1, unit], constraints)
        assert solution.gains / [1, unit] == pytest.approx([0.76, 0.26], abs=0.02)
