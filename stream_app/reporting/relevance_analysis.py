"""A fitted relevance model, described: its coefficients by context, and the position bias that it was fitted with."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
from msgspec import Struct, field

from stream_app.batch import Bools, Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.ranking.boosted_trees import MetaModelPredictor
from stream_app.ranking.meta_features import MetaFeature, MetaFeatureExtractor
from stream_app.ranking.relevance_model import RelevanceModel
from stream_app.ranking.scoring import Scorer
from stream_app.reporting.classifier_analysis import compute_family_importance
from stream_app.reporting.input_importance import compute_input_importance

_MAX_META_FEATURES = 2
_MAX_CATEGORIES = 6
_MAX_POSITIONS = 40


class ContextCoefficients(Struct):
    """The searches with one value, or one range, of a meta-feature."""

    name: str
    search_count: int = field(name="searches")
    coefficients: list[float]  # [item feature]: the mean over these searches


class RelevanceAnalysis(Struct):
    item_features: list[str] = field(name="traits")
    contexts: list[ContextCoefficients] = field(
        name="audiences"
    )  # all searches first; no more if context has no effect
    importance: dict[str, float]  # each meta-feature family's fraction of the coefficient trees' splits
    examination: list[float] = field(name="attention")  # [position], relative to position 1
    inputs: dict[str, float]  # the result of `compute_input_importance`


def analyze_relevance_model(definition: Definition, model: RelevanceModel, log: SearchLog) -> RelevanceAnalysis:
    """Average the coefficients of `model` over `log`, split by the meta-features that its trees use most."""
    split_counts = model.coefficient_trees.count_splits()
    used_features = sorted(filter(split_counts.__getitem__, split_counts), key=lambda feature: -split_counts[feature])
    meta_features = used_features[:_MAX_META_FEATURES]
    scorer, predictor = Scorer(definition, ()), MetaModelPredictor(definition, model.coefficient_trees)
    extractor = MetaFeatureExtractor(definition, meta_features)
    scored_chunks = (scorer.score(chunk.batch) for chunk in log.iter_chunks())
    chunks = [(predictor.predict(scored), extractor.compute(scored)) for scored in scored_chunks]
    coefficients, meta_feature_values = map(np.concatenate, zip(*chunks, strict=True))
    groups = [("all searches", np.ones(len(log), np.bool_))]
    for meta_feature, column in zip(meta_features, meta_feature_values.T, strict=True):
        groups += _split_searches(meta_feature, column, log.batch.labels)
    indices = [index for index, feature in enumerate(model.item_features) if feature.kind != "category"]
    positions = np.arange(1, min(int(log.positions.max()), _MAX_POSITIONS) + 1)
    return RelevanceAnalysis(
        [model.item_features[index].name for index in indices],
        [
            ContextCoefficients(name, int(is_member.sum()), coefficients[is_member].mean(axis=0)[indices].tolist())
            for name, is_member in groups
            if is_member.any()
        ],
        compute_family_importance([model.coefficient_trees]),
        model.position_bias.get_examination(positions).tolist(),
        compute_input_importance(definition, model, log),
    )


def _split_searches(feature: MetaFeature, column: Floats, labels: Mapping[float, str]) -> Iterator[tuple[str, Bools]]:
    """Yield the name and the members of each frequent category, or each quartile, of `column` [search]."""
    present = column[~np.isnan(column)]
    if feature.kind == "category":
        counts = np.bincount(present.astype(np.int64), minlength=len(feature.values) + 1)[1:]
        for index in np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]:
            yield f"{feature.name}: {labels.get(feature.values[index])}", column == index + 1
    elif len(present):
        edges = np.unique(np.quantile(present, [0.25, 0.5, 0.75], method="lower"))
        for low, high in pairwise([-np.inf, *edges, np.inf]):
            if (is_member := (column > low) & (column <= high)).any():
                bounds = dict.fromkeys(f"{bound:.3g}" for bound in (column[is_member].min(), column[is_member].max()))
                yield f"{feature.name}: {' to '.join(bounds)}", is_member
