"""Fitting the meta-model's trees with LightGBM, for any loss that has a gradient for each search and output."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy import lightgbm

from stream_app.batch import Floats
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.meta_features import MetaFeature
from stream_app.relevance.feature_selection import select_meta_features

type LossFunction = Callable[[Floats], tuple[Floats, Floats, Floats]]
"""From outputs [search, output] to each search's loss, and its gradient and Hessian for each output."""

# One thread and no sampling, so that every machine fits the same trees.
DETERMINISTIC_PARAMETERS: dict[str, Any] = {
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_EARLY_STOPPING_ROUNDS = 3
# A small reduction of the loss needs more evidence. It is often curvature, which item-level trees fit better.
_MIN_Z_SCORE, _MIN_Z_SCORE_IF_SMALL, _SMALL_REDUCTION_FRACTION = 1.5, 3.5, 0.01
# Few small trees with a high learning rate, since each tree adds to the cost of every search.
_PARAMETERS = DETERMINISTIC_PARAMETERS | {
    "objective": "none",
    "learning_rate": 0.4,
    "num_leaves": 6,
    "min_data_in_leaf": 40,
    "lambda_l2": 20.0,
    "max_bin": 31,
    "min_data_per_group": 40,
    "feature_pre_filter": False,
}


def fit_boosted_trees(
    features: list[MetaFeature],
    values: Floats,
    base: Floats,
    compute_loss: LossFunction,
    *,
    rounds: int,
    eager: bool = False,
) -> tuple[BoostedTrees, Floats]:
    """Boost from `base` [output] on `values` [search, feature] for at most `rounds`, validating on every fifth search.

    Returns the trees and their outputs [search, output]. There are no trees unless the validation loss falls
    significantly or, with `eager`, at all.
    """
    outputs = np.tile(base, (len(values), 1))
    constant_model = BoostedTrees(base.tolist()), outputs
    initial_losses, gradient, hessian = compute_loss(outputs)
    validation = np.arange(len(values)) % 5 == 4
    training = ~validation
    selected = select_meta_features(features, values[training], gradient[training], min_count=8 * eager)
    if not selected:
        return constant_model
    features, values = [features[index] for index in selected], values[:, selected]
    categorical = [index for index, feature in enumerate(features) if feature.kind == "category"]
    parameters = _PARAMETERS | {"num_class": len(base), "min_gain_to_split": 2.0 if eager else 12.0}
    labels = np.zeros(training.sum())
    dataset = lightgbm.Dataset(values[training], labels, categorical_feature=categorical, params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    best_round, best_losses, best_outputs = 0, initial_losses, outputs
    for iteration in range(rounds):
        derivatives = gradient[training].ravel("F"), hessian[training].ravel("F")
        if iteration - best_round >= _EARLY_STOPPING_ROUNDS or booster.update(fobj=lambda *_, both=derivatives: both):
            break
        increments = booster.predict(values, start_iteration=iteration, num_iteration=1, raw_score=True, num_threads=1)
        outputs = outputs + np.reshape(increments, outputs.shape)
        losses, gradient, hessian = compute_loss(outputs)
        if (best_losses - losses)[validation].sum() > 0.005 * (initial_losses - best_losses)[validation].sum():
            best_round, best_losses, best_outputs = iteration + 1, losses, outputs
    reductions = (initial_losses - best_losses)[validation]
    is_small = reductions.sum() < _SMALL_REDUCTION_FRACTION * initial_losses[validation].sum()
    min_z_score = 0 if eager else _MIN_Z_SCORE_IF_SMALL if is_small else _MIN_Z_SCORE
    if reductions.sum() <= min_z_score * reductions.std() * np.sqrt(len(reductions)):
        return constant_model
    return BoostedTrees(base.tolist(), features, booster.model_to_string(num_iteration=best_round)), best_outputs
