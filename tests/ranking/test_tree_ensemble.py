from functools import cache

import lightgbm
import numpy as np
import pytest

from stream_app.ranking.tree_ensemble import TreeEnsemble


def make_values(seed, row_count):
    """Columns: two with NaN, one without, a constant, then categories of 5 and of 150 values."""
    random = np.random.default_rng(seed)
    values = random.standard_normal((row_count, 6)).astype(np.float32).astype(np.float64)
    values[:, 3], values[:, 4:] = 1, random.integers(0, [5, 150], (row_count, 2))
    values[random.random(values.shape) < [0.2, 0.2, 0, 0, 0.1, 0.1]] = np.nan
    return values


@cache
def fit_booster(output_count):
    values = make_values(0, 4000)
    filled = np.nan_to_num(values, nan=[3, -3, 0, 0, 7, 0])
    targets = filled[:, 0] * filled[:, 2] + filled[:, 1] + filled[:, 2] + 2 * np.sin(5 * filled[:, 4:]).sum(axis=1)
    parameters = {"num_leaves": 20, "min_data_per_group": 5, "cat_smooth": 1, "num_threads": 1, "verbosity": -1}
    if output_count > 1:  # the last class is empty, so its trees have one leaf
        parameters |= {"objective": "multiclass", "num_class": output_count}
        targets = targets > 0
    return lightgbm.train(parameters, lightgbm.Dataset(values, targets, categorical_feature=[4, 5]), 30)


def predict_values(ensemble, values):
    return ensemble.predict(values[:, ensemble.used_features].T.copy())


@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("row_count", [1, 33, 256, 1500])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 0), (np.float32, 1e-5)])
def test_predictions_equal_lightgbm(output_count, row_count, dtype, tolerance):
    booster, random = fit_booster(output_count), np.random.default_rng(row_count)
    values = make_values(row_count, row_count)
    unusual = random.random(values.shape) < 0.1
    values[unusual] = random.choice([np.nan, 0.0, -1.0, 31.0, 32.0, 1000.0, 1e9, -1e30], unusual.sum())
    expected = booster.predict(values, raw_score=True, num_threads=1).reshape(row_count, -1).T
    actual = predict_values(TreeEnsemble(booster.model_to_string(), dtype), values)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_values_at_a_threshold_go_the_way_of_lightgbm(dtype):
    booster = fit_booster(1)
    lines = [line.removeprefix("threshold=") for line in booster.model_to_string().split("\n") if line[:4] == "thre"]
    thresholds = np.array(" ".join(lines).split(), float).clip(-1e30, 1e30).astype(dtype)
    values = make_values(1, 3 * len(thresholds))
    values[:, :3] = np.concatenate([thresholds, *(np.nextafter(thresholds, side) for side in (-9, 9))])[:, None]
    values[abs(values) < 1e-30] = 0  # LightGBM reads these as 0
    actual = predict_values(TreeEnsemble(booster.model_to_string(), dtype), values)[0]
    np.testing.assert_allclose(actual, booster.predict(values, num_threads=1), rtol=0, atol=1e-5)


def test_split_counts_equal_lightgbm_and_omit_unused_features():
    ensemble = TreeEnsemble(fit_booster(3).model_to_string())
    assert 3 not in ensemble.used_features
    assert ensemble.split_counts == {i: count for i, count in enumerate(fit_booster(3).feature_importance()) if count}


def test_contributions_sum_to_the_prediction_and_follow_their_feature():
    ensemble, values = TreeEnsemble(fit_booster(1).model_to_string()), make_values(2, 500)
    inputs = values[:, ensemble.used_features].T.copy()
    contributions = ensemble.compute_contributions(inputs, [0, 1, 0, 2, 2])
    np.testing.assert_allclose(sum(contributions.values()), ensemble.predict(inputs), atol=1e-9)
    assert np.corrcoef(contributions[1][0], np.nan_to_num(values[:, 1], nan=-3))[0, 1] > 0.95


def test_empty_model_and_empty_input_predict_zeros():
    assert TreeEnsemble("").predict(np.empty((0, 3))).tolist() == [[0, 0, 0]]
    assert predict_values(TreeEnsemble(fit_booster(3).model_to_string()), np.empty((0, 6))).shape == (3, 0)


@pytest.mark.parametrize(
    ("original", "replacement", "cause"),
    [
        ("left_child=", "left=", "left_child"),
        ("leaf_value=", "leaf_value=nan ", "leaf value"),
        ("left_child=", "left_child=-99 ", "malformed"),
        ("num_tree_per_iteration=1", "num_tree_per_iteration=7", "7 outputs"),
    ],
)
def test_malformed_model_is_refused(original, replacement, cause):
    with pytest.raises(ValueError, match=cause):
        TreeEnsemble(fit_booster(1).model_to_string().replace(original, replacement, 1))
