import numpy as np
import pytest

from stream_app.errors import JugglerError
from stream_app.experiment.policy_experiment import analyze_experiment, build_experiment
from tests.support.live_traffic import EXPERIMENT, MONEY, iter_experiment_results


def test_200_aa_runs_read_repeatedly_declare_a_winner_in_at_most_5_percent():
    runs = [list(iter_experiment_results(seed, look_count=10, step=2000)) for seed in range(200)]
    assert all(len(run[-1].comparisons[-1].lift.metrics) == 3 for run in runs)
    assert sum(any(result.winners_by_metric for result in run) for run in runs) <= 10
    assert not any(result.problems for run in runs for result in run)


def test_truly_better_policy_wins_after_about_the_estimated_traffic():
    required_counts, actual_counts = [], []
    for seed in range(10):
        results = list(iter_experiment_results(seed, gain=0.4, look_count=30))
        assert {result.winner for result in results} == {None, "twin"}
        actual_counts.append(next(sum(result.searches.values()) for result in results if result.winner))
        required_counts += [result.required_searches for result in results[2:4] if result.required_searches]
    assert 0.5 < np.median(required_counts) / np.median(actual_counts) < 3


def test_wrong_split_is_a_sample_ratio_mismatch():
    *_, result = iter_experiment_results(0, look_count=5, shares=(0.6, 0.35, 0.05))
    assert [problem.code for problem in result.problems] == ["sample_ratio_mismatch"]


def test_experiment_without_searches_is_undecided():
    result = analyze_experiment(MONEY, EXPERIMENT, {})
    assert (result.metric, result.winner, result.required_searches) == ("money", None, None)
    assert "too few searches" in result.format_conclusion()


@pytest.mark.parametrize(
    ("name", "shares", "metric", "expected"),
    [
        ("a b", {"VI": 0.5, "twin": 0.5}, None, "'a b'"),
        ("test", {"VI": 0.5, "other": 0.5}, None, "VI, twin"),
        ("test", {"VI": 1.0}, None, "two policies"),
        ("test", {"VI": 0.5, "twin": 0.3}, None, "80%"),
        ("test", {"VI": 1.0, "twin": 0.0}, None, "above 0%"),
        ("test", {"VI": 0.5, "twin": 0.5}, "profit", "ndcg, bookings, money"),
    ],
)
def test_invalid_experiment_is_refused_with_its_cause(name, shares, metric, expected):
    with pytest.raises(JugglerError, match=expected):
        build_experiment(MONEY, name, shares, metric, 0.0)
