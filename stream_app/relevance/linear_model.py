"""The linear part of the relevance model: a conditional logit over a few item features."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.enrichment.history import count_history_features, list_history_features
from stream_app.ranking.item_features import ItemFeature, ItemFeatureExtractor
from stream_app.ranking.relevance_model import STEP_POSITIONS, PositionBias
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.relevance.conditional_logit import FIXED_STD, Choices, Likelihood, Prior
from stream_app.relevance.feature_selection import MAX_ITEM_FIELDS, find_dominant_categories, select_item_fields
from stream_app.relevance.observed_outcomes import find_searches_with_outcomes, select_newest_searches

MAX_TRAINING_ITEMS = 3_000_000
_MAX_MODELED_VALUES = 24_000_000  # items times the fields, list entries and history features that are modeled
_MAX_LOGGED_VALUES = 100_000_000  # items times all fields
_PRIOR_STDS = {"adjustment": 2.0, "number": 0.5, "category": 1.0, "history": 0.5, "outcome_offset": 0.25}
_ADAPTIVE_PRIORS = ("number", "history", "outcome_offset")
MAX_LINEAR_CATEGORIES = 16


class LinearFit:
    """A conditional logit on the newest searches of `log` that have an outcome, of which there must be some.

    `position_bias` is fixed. `search_weights` [search] may have any scale.
    """

    coefficients: Floats  # [feature]
    search_shifts: Floats  # [search, feature]: what the coefficient trees add

    def __init__(
        self, definition: Definition, log: SearchLog, position_bias: PositionBias, search_weights: Floats | None = None
    ) -> None:
        searches = find_searches_with_outcomes(log)
        weights = np.ones(len(log)) if search_weights is None else search_weights
        searches = select_newest_searches(log.batch, searches[weights[searches] > 0], _get_item_limit(definition, log))
        is_contiguous = searches[-1] - searches[0] + 1 == len(searches)
        self.log = log = log.slice(searches[0], searches[-1] + 1) if is_contiguous else log.take(searches)
        self.definition, self.position_bias = definition, position_bias

        shown = log.positions > 0
        offsets = np.append(0, np.cumsum(shown))[log.batch.offsets]
        self._weights = normalize_weights(weights[searches]).repeat(np.diff(offsets))  # [impression]
        counts = log.outcomes[:, shown].max(axis=0) * self._weights
        self.choices = Choices(offsets, np.empty((0, len(counts))), log.positions[shown].astype(np.int64), counts)
        self.item_features: list[ItemFeature] = []
        self.fields = list(definition.items)  # those that are modeled
        features = _build_adjustment_features(definition, log)
        if len(self.fields) > MAX_ITEM_FIELDS:
            self._add_features(features)
            expected_counts = self.compute_likelihood().expected_counts
            features, self.fields = [], select_item_fields(definition, log, counts, expected_counts)
        self._add_features(features + self._build_number_features() + self._build_history_features())
        if category_features := self._build_category_features():
            self._add_features(category_features)

    def compute_features(self, extractor: ItemFeatureExtractor, dtype: DTypeLike = np.float64) -> Floats:
        """Return [feature, impression] for `extractor`."""
        feature_count = len(extractor.features) + len(extractor.meta_features)
        values, start = np.empty((feature_count, len(self.choices.counts)), dtype), 0
        for scored, chunk in iter_scored_chunks(self.definition, self.log, extractor.ranked_fields):
            chunk_values = extractor.compute(scored).compress(chunk.positions > 0, axis=1)
            values[:, start : start + chunk_values.shape[1]] = chunk_values
            start += chunk_values.shape[1]
        return values

    def compute_likelihood(self) -> Likelihood:
        """Return the likelihood under the current coefficients."""
        return self.choices.compute_likelihood(self.coefficients + self.search_shifts, self.position_bias)

    def fit_coefficients(self) -> None:
        """Refit `coefficients`, given `search_shifts`."""
        kinds = [feature.kind for feature in self.item_features]
        self.coefficients = self.coefficients + self._fit_shift(self.choices, kinds, -self.coefficients)

    def fit_outcome_offset(self, relevance: Floats) -> Floats:
        """Return the coefficient offsets for choices weighted by `relevance` [impression]: a gain or an outcome."""
        zeros = np.zeros(len(self.coefficients))
        if not relevance.any():
            return zeros
        choices = replace(self.choices, counts=normalize_weights(relevance * self._weights))
        return self._fit_shift(choices, ["outcome_offset"] * len(zeros), zeros)

    def _fit_shift(self, choices: Choices, kinds: list[str], prior_means: Floats) -> Floats:
        bias_parameters = [self.position_bias.exponent, *self.position_bias.steps]
        names = np.array(kinds + ["fixed"] * (1 + len(STEP_POSITIONS)))
        stds = np.array([_PRIOR_STDS.get(name, FIXED_STD) for name in names])
        groups = [names == kind for kind in _ADAPTIVE_PRIORS if kind in kinds]
        prior = Prior(np.append(prior_means, bias_parameters), stds, groups)
        return choices.fit(self.coefficients + self.search_shifts, self.position_bias, prior).shift

    def _add_features(self, features: list[ItemFeature]) -> None:
        values = self.compute_features(ItemFeatureExtractor(self.definition, features))
        self.choices.features = np.vstack([self.choices.features, values]) if self.item_features else values
        self.item_features += features
        self.coefficients = np.zeros(len(self.item_features))
        self.search_shifts = np.zeros((len(self.choices), len(self.item_features)))
        self.fit_coefficients()

    def _build_number_features(self) -> list[ItemFeature]:
        """Return the ranks of the number fields that are no adjustment: a score's rank would mimic position."""
        score_fields = {adjustment.field for adjustment in self.definition.adjustments.values()}
        number_fields = [name for name in self.fields if self.definition.items[name] == "number"]
        return [ItemFeature("number", name) for name in number_fields if name not in score_fields]

    def _build_history_features(self) -> list[ItemFeature]:
        """Return the standardized history features that vary, but for the length, which is constant in a search."""
        values = self.log.batch.history_features
        if values is None:
            return []
        return [
            ItemFeature("history", name, (1 / std,))
            for (name, _), row in zip(list_history_features(self.definition)[1:], values[1:], strict=True)
            if (std := float(np.nan_to_num(row).std())) > 0
        ]

    def _build_category_features(self) -> list[ItemFeature]:
        """Return a shrunk log odds feature for each field of few categories whose residuals fail a chi-squared test."""
        features, item_counts = [], (self.choices.counts, self.compute_likelihood().expected_counts)
        for (name, kind), column in zip(self.definition.items.items(), self.log.batch.items, strict=True):
            is_candidate = kind == "category" and name in self.fields
            if not (codes := find_dominant_categories(column, MAX_LINEAR_CATEGORIES) if is_candidate else ()):
                continue
            column = column[self.log.positions > 0]
            groups = np.where(np.isin(column, codes), np.searchsorted(codes, column) + 1, 0)
            observed, expected = (np.bincount(groups, counts, len(codes) + 1) for counts in item_counts)
            testable = expected > 5
            degrees_of_freedom = np.count_nonzero(testable) - 1
            excess = ((observed - expected)[testable] ** 2 / expected[testable]).sum() - degrees_of_freedom
            if degrees_of_freedom > 0 and excess > 5 * np.sqrt(2 * degrees_of_freedom):
                prior_count = expected.sum() / excess
                log_odds = np.log((observed + prior_count) / (expected + prior_count))
                features.append(ItemFeature("category", name, tuple(log_odds.tolist()), codes))
        return features


def normalize_weights(weights: Floats) -> Floats:
    """Scale `weights` so that their sum is their effective sample size (Kish)."""
    return weights * float(weights.sum() / (weights @ weights))


def iter_scored_chunks(
    definition: Definition, log: SearchLog, ranked_fields: Iterable[str] = ()
) -> Iterator[tuple[ScoredBatch, SearchLog]]:
    """Yield each chunk of `log` with its scored batch, which has the centered ranks of `ranked_fields`."""
    scorer = Scorer(definition, ranked_fields)
    return ((scorer.score(chunk.batch), chunk) for chunk in log.iter_chunks())


def compute_within_search_std(scored: ScoredBatch, values: Floats) -> float:
    """Return the median standard deviation of `values` [item] within a search, over the searches where they vary."""
    searches, sizes = scored.batch.get_search_indices(), np.maximum(scored.batch.sizes, 1)
    centered = values - (np.bincount(searches, values, len(sizes)) / sizes)[searches]
    variances = np.bincount(searches, centered**2, len(sizes)) / sizes
    varying = variances[variances > 1e-24 * np.median(values**2)]
    return float(np.sqrt(np.median(varying))) if len(varying) else 0.0


def _get_item_limit(definition: Definition, log: SearchLog) -> int:
    """Return the most items to fit on, which bounds the memory of the fit."""
    list_entries = sum(len(lists.codes) for lists in log.batch.item_lists.values()) / len(log.positions)
    width = min(len(definition.items), MAX_ITEM_FIELDS) + count_history_features(definition) + list_entries
    limits = _MAX_MODELED_VALUES / (1 + width), _MAX_LOGGED_VALUES / (1 + len(definition.items))
    return int(min(MAX_TRAINING_ITEMS, *limits))


def _build_adjustment_features(definition: Definition, log: SearchLog) -> list[ItemFeature]:
    newest = select_newest_searches(log.batch, np.arange(len(log)), 150_000)
    scored = Scorer(definition, ()).score(log.batch.slice(newest[0], len(log)))
    return [
        ItemFeature("adjustment", name, (1 / (compute_within_search_std(scored, row) or np.inf),))
        for name, row in zip(definition.adjustments, scored.adjustments, strict=True)
    ]
