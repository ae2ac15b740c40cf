"""Fitting the item-level trees with LightGBM, boosted from the linear model under the same likelihood."""

from typing import Any, NamedTuple

import numpy as np
lazy import lightgbm

from stream_app.batch import Floats
from stream_app.enrichment.history import list_history_features
from stream_app.ranking.boosted_trees import ItemTrees
from stream_app.ranking.item_features import ItemFeature, ItemFeatureExtractor
from stream_app.ranking.meta_features import MetaFeature
from stream_app.relevance.boosting import DETERMINISTIC_PARAMETERS
from stream_app.relevance.effect_fitting import UtilityFit
from stream_app.relevance.feature_selection import find_dominant_categories
from stream_app.relevance.linear_model import LinearFit
from stream_app.relevance.validation_split import ValidationSplit, is_significant_reduction

MAX_TREES = 100  # bounds the cost of serving
_EARLY_STOPPING_ROUNDS = {False: 15, True: 40}  # by whether the log is small, and so its validation loss noisy
_MIN_RELATIVE_IMPROVEMENT = 0.002  # of the reduction in validation loss so far
_MAX_SMALL_LOG_IMPRESSIONS = 300_000  # up to here, randomized trees are tried too, and the best are refitted on all
_MAX_CATEGORIES = 24
_MAX_CONTEXT_FEATURES = 16
_PARAMETERS = DETERMINISTIC_PARAMETERS | {
    "objective": "none",
    "num_leaves": 8,
    "min_data_in_leaf": 100,
    "lambda_l2": 50.0,
    "max_bin": 63,
    "feature_fraction": 0.5,
    "feature_pre_filter": False,
}
_RANDOMIZED_PARAMETERS: dict[str, Any] = {"extra_trees": True, "learning_rate": 0.2}  # for smooth, weak signals


class _Checkpoint(NamedTuple):
    round_index: int
    tree_count: int
    scores: Floats  # [impression]
    losses: Floats  # [validation group]


def fit_item_trees(linear_fit: LinearFit, fit: UtilityFit) -> ItemTrees | None:
    """Return the trees that the held-out items of `fit` support, if any, and set `fit.tree_scores`."""
    features, meta_features = _build_item_features(linear_fit), _build_context_features(linear_fit)
    if not features:
        return None
    values = linear_fit.compute_features(
        ItemFeatureExtractor(linear_fit.definition, features, meta_features), np.float32
    )
    kinds = [feature.kind for feature in features] + [feature.kind for feature in meta_features]
    categorical = [index for index, kind in enumerate(kinds) if kind == "category"]
    counts = linear_fit.choices.counts
    dataset = lightgbm.Dataset(values.T, counts, categorical_feature=categorical, params=_PARAMETERS).construct()
    del values

    learning_rate = float(np.clip(0.1 * (counts.sum() / 10_000) ** 0.4, 0.1, 0.3))  # to converge in `MAX_TREES`
    is_small = len(counts) <= _MAX_SMALL_LOG_IMPRESSIONS
    options = [{"learning_rate": learning_rate}, *([_RANDOMIZED_PARAMETERS] if is_small else [])]
    trials = [_boost_trees(dataset, _PARAMETERS | option, fit, MAX_TREES, fit.item_split) for option in options]
    booster, best = min(trials, key=lambda trial: trial[1].losses.sum())
    if best.tree_count and is_small:
        booster, best = _boost_trees(dataset, booster.params, fit, min(MAX_TREES, round(1.2 * best.tree_count)), None)
    fit.tree_scores = best.scores
    return ItemTrees(features, meta_features, booster.model_to_string(best.tree_count)) if best.tree_count else None


def _boost_trees(
    dataset: lightgbm.Dataset,
    parameters: dict[str, Any],
    fit: UtilityFit,
    max_trees: int,
    split: ValidationSplit | None,
) -> tuple[lightgbm.Booster, _Checkpoint]:
    """Boost, and return the checkpoint to keep: the last or, with `split`, the best if it helps significantly."""
    booster = lightgbm.Booster(parameters, dataset)
    included = split.is_training if split else True
    early_stopping_rounds = _EARLY_STOPPING_ROUNDS[len(fit.counts) <= _MAX_SMALL_LOG_IMPRESSIONS]
    checkpoints: list[_Checkpoint] = []  # the first and the best

    def compute_derivatives(scores: Any, _: object) -> tuple[Floats, Floats]:
        fit.tree_scores = scores.copy()
        expected = fit.compute_expected_counts(split)
        losses = split.compute_losses(expected) if split else np.zeros(0)
        if not (checkpoints and split) or _is_improvement(losses, checkpoints):
            checkpoints[1:] = [_Checkpoint(round_index, booster.current_iteration(), fit.tree_scores, losses)]
        return (expected - fit.counts) * included, expected * included

    for round_index in range(max_trees + 1):  # a round sees the scores of the trees before its own
        booster.update(fobj=compute_derivatives)
        if round_index - checkpoints[-1].round_index >= early_stopping_rounds:
            break
    first, best = checkpoints[0], checkpoints[-1]
    return booster, first if split and not is_significant_reduction(first.losses, best.losses) else best


def _is_improvement(losses: Floats, checkpoints: list[_Checkpoint]) -> bool:
    first_loss, best_loss = checkpoints[0].losses.sum(), checkpoints[-1].losses.sum()
    return bool(best_loss - losses.sum() > _MIN_RELATIVE_IMPROVEMENT * (first_loss - best_loss))


def _build_item_features(linear_fit: LinearFit) -> list[ItemFeature]:
    """Return the inputs of the trees. Arrival order is none, since it would absorb any error of position bias."""
    definition, batch = linear_fit.definition, linear_fit.log.batch
    features = [
        feature
        for feature in linear_fit.item_features
        if feature.kind == "number" or (feature.kind == "adjustment" and definition.adjustments[feature.name].field)
    ]
    for (name, kind), column in zip(definition.items.items(), batch.items, strict=True):
        if name not in linear_fit.fields:
            continue
        if kind != "category" or not (column > 1).any():  # the codes of a flag are 0 and 1
            features.append(ItemFeature("value", name))
        elif codes := find_dominant_categories(column, _MAX_CATEGORIES):
            features.append(ItemFeature("category", name, tuple(map(float, range(len(codes) + 1))), codes))
    if batch.history_features is not None:
        features += [ItemFeature("history", name, (1.0,)) for name, _ in list_history_features(definition)]
    return features


def _build_context_features(linear_fit: LinearFit) -> list[MetaFeature]:
    """Return the context's numbers, categories and days ahead. Calendar dates would not generalize to later ones."""
    features = []
    for (name, kind), column in zip(linear_fit.definition.context.items(), linear_fit.log.batch.context, strict=True):
        if kind == "date":
            features.append(MetaFeature("days", name, (name,), ("timestamp",)))
        elif kind == "number":
            features.append(MetaFeature(kind, name, (name,)))
        elif codes := find_dominant_categories(column, _MAX_CATEGORIES):
            features.append(MetaFeature(kind, name, (name,), values=codes))
    return features[:_MAX_CONTEXT_FEATURES]
