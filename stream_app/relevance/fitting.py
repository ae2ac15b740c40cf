"""Fitting the relevance model to a log."""

import msgspec
import numpy as np

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.meta_features import MetaFeatureExtractor
from stream_app.ranking.relevance_model import PositionBias, RelevanceModel, RelevancePredictor
from stream_app.relevance.boosting import fit_boosted_trees
from stream_app.relevance.effect_fitting import UtilityFit
from stream_app.relevance.feature_selection import build_meta_features
from stream_app.relevance.item_boosting import fit_item_trees
from stream_app.relevance.linear_model import MAX_TRAINING_ITEMS, LinearFit, iter_scored_chunks
from stream_app.relevance.observed_outcomes import compute_observed_relevance, select_newest_searches

_STAGE = "Fitting the relevance model"
_MAX_BOOSTING_ROUNDS = 25


def fit_relevance_model(
    definition: Definition,
    log: SearchLog,
    progress: ProgressCallback = ignore_progress,
    *,
    position_bias: PositionBias,
    search_weights: Floats | None = None,
) -> RelevanceModel:
    """Fit on the newest searches of `log` that have an outcome, of which there must be some.

    `position_bias` is held fixed. `search_weights` [search] may have any scale. Trees and effects are added to the
    linear model only as far as they predict held-out items and users better.
    """
    progress(_STAGE, 0)
    linear_fit = LinearFit(definition, log, position_bias, search_weights)
    progress(_STAGE, 0.1)
    coefficient_trees = _fit_coefficient_trees(linear_fit)
    progress(_STAGE, 0.3)
    utility_fit = UtilityFit(linear_fit)
    utility_fit.add_category_effects()
    progress(_STAGE, 0.45)
    item_trees = fit_item_trees(linear_fit, utility_fit)
    utility_fit.add_item_effects()
    effects = utility_fit.finish_fit()
    del utility_fit
    progress(_STAGE, 0.9)
    relevance = compute_observed_relevance(definition, linear_fit.log)[:, linear_fit.log.positions > 0]
    model = RelevanceModel(
        linear_fit.item_features,
        msgspec.structs.replace(coefficient_trees, base=linear_fit.coefficients.tolist()),
        position_bias,
        [linear_fit.fit_outcome_offset(row).tolist() for row in relevance],
        [1.0] * len(relevance),
        item_trees,
        effects,
    )
    del linear_fit
    recent = select_newest_searches(log.batch, np.arange(len(log)), MAX_TRAINING_ITEMS // 2)
    recent_weights = None if search_weights is None else search_weights[recent]
    model = calibrate_outcome_rates(definition, model, log.slice(recent[0], len(log)), recent_weights)
    progress(_STAGE, 1)
    return model


def calibrate_outcome_rates(
    definition: Definition, model: RelevanceModel, log: SearchLog, search_weights: Floats | None = None
) -> RelevanceModel:
    """Return `model` with `rates` at which its expected gain and outcomes on `log` equal the observed ones."""
    predictor = RelevancePredictor(definition, msgspec.structs.replace(model, rates=[1.0] * len(model.rates)))
    weights = np.ones(len(log)) if search_weights is None else search_weights
    observed, expected, start = np.zeros(len(model.rates)), np.zeros(len(model.rates)), 0
    for scored, chunk in iter_scored_chunks(definition, log, model.fields):
        item_weights = weights[start : start + len(chunk)].repeat(chunk.batch.sizes)
        examination = model.position_bias.get_examination(chunk.positions)
        observed += compute_observed_relevance(definition, chunk) @ item_weights
        expected += predictor.predict_relevance(scored) @ (examination * item_weights)
        start += len(chunk)
    return msgspec.structs.replace(model, rates=(observed / np.maximum(expected, 1e-12)).tolist())


def _fit_coefficient_trees(fit: LinearFit) -> BoostedTrees:
    """Return the trees that make the coefficients depend on meta-features, and update `fit` with their outputs."""
    meta_features = build_meta_features(fit.definition, fit.log.batch, fit.fields)
    extractor = MetaFeatureExtractor(fit.definition, meta_features)
    values = np.concatenate([extractor.compute(scored) for scored, _ in iter_scored_chunks(fit.definition, fit.log)])

    def compute_loss(coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        return fit.choices.compute_likelihood(coefficients, fit.position_bias)[:3]

    trees, outputs = fit_boosted_trees(
        meta_features, values, fit.coefficients, compute_loss, rounds=_MAX_BOOSTING_ROUNDS
    )
    if trees.trees:
        fit.search_shifts = outputs - fit.coefficients
        fit.fit_coefficients()
    return trees
