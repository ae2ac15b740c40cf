"""The relevance model: each item's predicted relevance to the user behind a search.

An item's utility is the sum of a linear term whose coefficients depend on the search, item-level trees, and effects.
Its relevance is the softmax of the utilities in its search.
"""

from collections import defaultdict
from typing import Any, Self

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition
from stream_app.enrichment.history import list_history_features
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.boosted_trees import BoostedTrees, ItemTrees, MetaModelPredictor
from stream_app.ranking.effects import Effects, EffectTable
from stream_app.ranking.item_features import ItemFeature, ItemFeatureExtractor
from stream_app.ranking.scoring import ScoredBatch

STEP_POSITIONS = np.array([*range(2, 16), 20, 25, 30])
ITEM_EFFECT_LABEL = "item effect"
HISTORY_LABEL = "history"


class PositionBias(Struct, frozen=True):
    """Examination probability relative to position 1: a power law, with a log step at each of `STEP_POSITIONS`."""

    exponent: float = field(name="eta")
    steps: list[float]

    @classmethod
    def from_exponent(cls, exponent: float) -> Self:
        """Return the pure power law position ** −`exponent`."""
        return cls(exponent, [0.0] * len(STEP_POSITIONS))

    def get_examination(self, positions: NDArray[np.integer[Any]]) -> Floats:
        """Return the examination probability of each of `positions`; 0 for position 0, which means no impression."""
        steps = np.append(0, np.cumsum(self.steps))[np.searchsorted(STEP_POSITIONS, positions, "right")]
        return np.where(positions > 0, np.exp(steps - self.exponent * np.log(np.maximum(positions, 1))), 0.0)


class RelevanceModel(Struct, frozen=True, omit_defaults=True):
    """`coefficient_trees` predicts a search's coefficient for each of `item_features`.

    `outcome_offsets` and `rates` have an entry for the gain and one for each outcome type. An offset is added to the
    coefficients, since purchases differ from clicks. A rate scales the prediction to the observed mean. A model of
    format 1 has neither `item_trees` nor `effects`.
    """

    item_features: list[ItemFeature] = field(name="traits")
    coefficient_trees: BoostedTrees = field(name="forest")
    position_bias: PositionBias = field(name="attention")
    outcome_offsets: list[list[float]] = field(name="tilts")
    rates: list[float]
    item_trees: ItemTrees | None = None
    effects: list[Effects] = []

    @property
    def fields(self) -> list[str]:
        """The item fields whose centered ranks the model reads."""
        features = self.item_features + (self.item_trees.used_features if self.item_trees else [])
        return list(dict.fromkeys(feature.name for feature in features if feature.kind == "number"))


class RelevancePredictor:
    """Applies `model` to batches. `row_count` limits the rows that `predict_relevance` returns.

    Raises ValueError for a model whose parts do not match, since kernels check no index.
    """

    def __init__(self, definition: Definition, model: RelevanceModel, row_count: int | None = None) -> None:
        feature_count, base = len(model.item_features), model.coefficient_trees.base
        if len(base) != feature_count:
            raise ValueError(f"expected {feature_count} coefficients, got {len(base)}")
        self._definition = definition
        self.predictor = MetaModelPredictor(definition, model.coefficient_trees)
        self._extractor = ItemFeatureExtractor(definition, model.item_features)
        self._rates = np.array(model.rates).reshape(1 + len(definition.outcomes))
        self._outcome_offsets = np.array(model.outcome_offsets).reshape(len(self._rates), feature_count)[:row_count]
        trees = model.item_trees
        self._trees = (trees.ensemble, trees.build_extractor(definition)) if trees else None
        self._effect_tables = [EffectTable(definition, effects) for effects in model.effects]

    def predict_relevance(self, scored: ScoredBatch) -> Floats:
        """Return [1 + type, item]: each item's expected gain, and probability of each outcome, at position 1."""
        if self._trees:
            ensemble, extractor = self._trees
            utilities = np.concatenate([ensemble.predict(block)[0] for block in extractor.iter_blocks(scored)])
        else:
            utilities = np.zeros(len(scored.scores))
        for table in self._effect_tables:
            table.add_effects(scored.batch, utilities)
        linear_inputs = self._extractor.compute(scored), self.predictor.predict(scored), self._outcome_offsets
        return compute_relevance(scored.batch.offsets, utilities, *linear_inputs, self._rates)

    def compute_contributions(self, scored: ScoredBatch) -> dict[str, Floats]:
        """Return each input's term [item] of the log of the expected gain, centered within each search.

        A key is a field, an adjustment without a field, `ITEM_EFFECT_LABEL`, `HISTORY_LABEL` or "history: FIELD". The
        differences between two items of a search add up to the log ratio of their expected gains.
        """
        batch = scored.batch
        searches = batch.get_search_indices()
        terms: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(searches)))
        coefficients = (self.predictor.predict(scored) + self._outcome_offsets[0])[searches].T
        for feature, term in zip(self._extractor.features, coefficients * self._extractor.compute(scored), strict=True):
            terms[self._get_label(feature)] += term
        if self._trees:
            ensemble, extractor = self._trees
            labels = [*map(self._get_label, extractor.features), *(feature.name for feature in extractor.meta_features)]
            groups = [labels.index(label) for label in labels]
            for group, term in ensemble.compute_contributions(extractor.compute(scored), groups).items():
                terms[labels[group]] += term[0]
        for table in self._effect_tables:
            table.add_effects(batch, terms[table.field or ITEM_EFFECT_LABEL])
        sizes = batch.sizes[searches]
        return {label: term - np.bincount(searches, term)[searches] / sizes for label, term in terms.items()}

    def _get_label(self, feature: ItemFeature) -> str:
        if feature.kind == "adjustment":
            return self._definition.adjustments[feature.name].field or feature.name
        if feature.kind == "history":
            history_field = dict(list_history_features(self._definition))[feature.name]
            return f"{HISTORY_LABEL}: {history_field}" if history_field else HISTORY_LABEL
        return feature.name


@kernel_helper
def apply_softmax(logits: Floats) -> None:
    """Turn one search's logits into probabilities, in place."""
    highest, total = -np.inf, 0.0
    for logit in logits:
        highest = max(highest, logit)
    for item in range(len(logits)):
        logits[item] = np.exp(logits[item] - highest)
        total += logits[item]
    for item in range(len(logits)):
        logits[item] /= total


@kernel_helper
def add_multiple(target: Floats, factor: float, values: Floats) -> None:
    """Add `factor` times `values` to `target`."""
    for item in range(len(target)):
        target[item] += factor * values[item]


@kernel
def compute_relevance(
    offsets: Ints, utilities: Floats, features: Floats, coefficients: Floats, outcome_offsets: Floats, rates: Floats
) -> Floats:
    """Return [row, item]: rates[row] × softmax(utilities + (coefficients + outcome_offsets[row]) · features)."""
    relevance = np.zeros((len(outcome_offsets), offsets[-1]))
    for row in range(len(outcome_offsets)):
        add_multiple(relevance[row], 1.0, utilities)
        _compute_relevance_row(offsets, features, coefficients, outcome_offsets[row], rates[row], relevance[row])
    return relevance


@kernel_helper
def _compute_relevance_row(
    offsets: Ints, features: Floats, coefficients: Floats, outcome_offset: Floats, rate: float, output: Floats
) -> None:
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        for feature in range(len(features)):
            coefficient = coefficients[search, feature] + outcome_offset[feature]
            add_multiple(output[start:stop], coefficient, features[feature, start:stop])
        apply_softmax(output[start:stop])
        for item in range(start, stop):
            output[item] *= rate
