"""The baseline: LightGBM's stock LambdaMART on the fields of a definition."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
lazy import lightgbm

from stream_app.batch import Batch, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.ranking.item_features import ItemFeature, ItemFeatureExtractor
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.relevance.boosting import DETERMINISTIC_PARAMETERS
from stream_app.relevance.feature_selection import build_search_features, find_frequent_categories
from stream_app.relevance.observed_outcomes import (
    compute_observed_relevance,
    find_searches_with_outcomes,
    select_newest_searches,
)

_TREE_COUNT = 200
_PARAMETERS = DETERMINISTIC_PARAMETERS | {"objective": "lambdarank", "num_leaves": 15, "learning_rate": 0.05}
_MAX_TRAINING_ITEMS = 500_000
_MAX_TRAINING_VALUES = 40_000_000
_MAX_CATEGORIES = 200
_MAX_LIST_CATEGORIES = 20


def fit_lambdamart(definition: Definition, log: SearchLog, *, debias: bool = False) -> Callable[[Batch], Ints]:
    """Fit on the newest searches of `log` that have an outcome, and return the function that orders a batch's items.

    The model reads the adjustments, the context, each item field, each number's rank in its search, and a flag for
    each of a list's most frequent categories. It knows neither item ids nor user history. With `debias`, LightGBM is
    given the positions, to correct for position bias.
    """
    return _LambdaMart(definition, log, debias).compute_order


class _LambdaMart:
    def __init__(self, definition: Definition, log: SearchLog, debias: bool) -> None:
        max_items = min(_MAX_TRAINING_ITEMS, _MAX_TRAINING_VALUES // (1 + 2 * len(definition.items)))
        log = log.take(select_newest_searches(log.batch, find_searches_with_outcomes(log), max_items))
        features = _build_item_features(definition, log.batch)
        meta_features = [
            feature
            for feature in build_search_features(definition, log.batch)
            if feature.kind in ("number", "category", "days")
        ]
        self._extractor, self._scorer = ItemFeatureExtractor(definition, features, meta_features), Scorer(definition)
        self._list_codes = {
            name: find_frequent_categories(lists.codes, _MAX_LIST_CATEGORIES)
            for name, lists in log.batch.item_lists.items()
        }
        shown = log.positions > 0
        values = np.vstack([self._compute_features(self._scorer.score(chunk.batch)) for chunk in log.iter_chunks()])
        gains = compute_observed_relevance(definition, log)[0, shown]
        label_gains = np.union1d(gains, [0.0])
        kinds = [feature.kind for feature in features] + [feature.kind for feature in meta_features]
        dataset = lightgbm.Dataset(
            values[shown],
            np.searchsorted(label_gains, gains),
            group=np.add.reduceat(shown, log.batch.offsets[:-1], dtype=np.int32),
            position=log.positions[shown] - 1 if debias else None,
            categorical_feature=[index for index, kind in enumerate(kinds) if kind == "category"],
        )
        self._booster = lightgbm.train(_PARAMETERS | {"label_gain": label_gains.tolist()}, dataset, _TREE_COUNT)

    def compute_order(self, batch: Batch) -> Ints:
        """Return [item]: the item indices of `batch`, best first in each search, under the definition's rules."""
        scored = self._scorer.score(batch)
        if not len(scored.order):
            return scored.order
        return scored.rank_by(np.asarray(self._booster.predict(self._compute_features(scored), num_threads=1)))

    def _compute_features(self, scored: ScoredBatch) -> NDArray[np.float32]:
        """Return [item, feature]."""
        rows = [self._extractor.compute(scored)]
        for name, codes in self._list_codes.items():
            lists, flags = scored.batch.item_lists[name], np.zeros((len(codes), len(scored.order)))
            items, frequent = np.arange(flags.shape[1]).repeat(np.diff(lists.offsets)), np.isin(lists.codes, codes)
            flags[np.searchsorted(codes, lists.codes[frequent]), items[frequent]] = 1
            rows.append(flags)
        return np.vstack(rows, dtype=np.float32).T


def _build_item_features(definition: Definition, batch: Batch) -> list[ItemFeature]:
    features = [ItemFeature("adjustment", name, (1.0,)) for name in definition.adjustments]
    for (name, kind), column in zip(definition.items.items(), batch.items, strict=True):
        if kind == "category":
            codes = tuple(find_frequent_categories(column, _MAX_CATEGORIES).tolist())
            features.append(ItemFeature(kind, name, tuple(map(float, range(len(codes) + 1))), codes))
        else:
            features += [ItemFeature("value", name), *([ItemFeature(kind, name)] if kind == "number" else [])]
    return features
