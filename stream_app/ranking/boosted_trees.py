"""Boosted trees: the meta-model, from a search's meta-features to a few outputs, and the item-level trees."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.ranking.item_features import ItemFeature, ItemFeatureExtractor
from stream_app.ranking.meta_features import MetaFeature, MetaFeatureExtractor
from stream_app.ranking.scoring import ScoredBatch
from stream_app.ranking.tree_ensemble import TreeEnsemble


class BoostedTrees(Struct, frozen=True, dict=True):
    """The meta-model. `trees`, in LightGBM's text format, add to the constant prediction `base` [output]."""

    base: list[float]
    features: list[MetaFeature] = []
    trees: str = ""

    @cached_property
    def ensemble(self) -> TreeEnsemble:
        return TreeEnsemble(self.trees)

    def count_splits(self) -> dict[MetaFeature, int]:
        """Return the number of splits on each meta-feature."""
        return {feature: self.ensemble.split_counts.get(index, 0) for index, feature in enumerate(self.features)}


class ItemTrees(Struct, frozen=True, dict=True):
    """Trees, in LightGBM's text format, that add to an item's utility. They read `features`, then `meta_features`."""

    features: list[ItemFeature]
    meta_features: list[MetaFeature]
    trees: str

    @cached_property
    def ensemble(self) -> TreeEnsemble:
        return TreeEnsemble(self.trees, np.float32)

    @cached_property
    def used_features(self) -> list[ItemFeature]:
        """Those of `features` that have a split."""
        return [self.features[index] for index in self.ensemble.used_features if index < len(self.features)]

    def build_extractor(self, definition: Definition) -> ItemFeatureExtractor:
        """Return the extractor of the inputs of `ensemble`."""
        meta_indices = self.ensemble.used_features[len(self.used_features) :]
        meta_features = [self.meta_features[index - len(self.features)] for index in meta_indices]
        return ItemFeatureExtractor(definition, self.used_features, meta_features)


class MetaModelPredictor:
    """Applies the meta-model to batches. Raises ValueError if its trees and its base differ in their outputs."""

    def __init__(self, definition: Definition, model: BoostedTrees) -> None:
        self._base, self._ensemble = np.array([model.base], np.float64), model.ensemble
        used_features = [model.features[index] for index in self._ensemble.used_features]
        self._extractor = MetaFeatureExtractor(definition, used_features)
        if self._ensemble.tree_count and self._ensemble.output_count != len(model.base):
            raise ValueError(f"expected trees for {len(model.base)} outputs, got {self._ensemble.output_count}")

    def predict(self, scored: ScoredBatch) -> Floats:
        """Return [search, output]."""
        if not self._ensemble.tree_count:
            return self._base.repeat(len(scored.batch), axis=0)
        increments = self._ensemble.predict(self._extractor.compute(scored).T.copy())
        return np.add(self._base, increments.T, order="C")
