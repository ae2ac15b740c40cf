"""The ranker: searches in, rankings out. The worker, the command line and the Python API all call it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import load_definition, read_presets
from stream_app.errors import ModelError
from stream_app.messages.rankings import ARM_NAMES, Arm, Ranking
from stream_app.ranking.drift import DriftDetector
from stream_app.ranking.explanation import Explainer
from stream_app.ranking.exploration import compute_exploration_scores
from stream_app.ranking.model import Model
from stream_app.ranking.ordering import compute_weighted_scores
from stream_app.ranking.pipeline import RankingPipeline, to_dict
from stream_app.ranking.rules import rank_by_arrival
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.ranking.warm_up import build_sample_batch, build_sample_model
from stream_app.ranking.weight_selector import WeightSelector

logger = logging.getLogger(__name__)

type ModelSource = Model | str | PathLike[str]

_MODEL, _DEFAULT, _FALLBACK, _SKIPPED = Arm.MODEL.value, Arm.DEFAULT.value, Arm.FALLBACK.value, Arm.SKIPPED.value
_KEEPS_ARRIVAL_ORDER = np.isin(list(Arm), [Arm.OFF, Arm.SKIPPED])  # [arm]
_ARM_WITHOUT_MODEL = np.array([Arm.DEFAULT if arm <= Arm.FALLBACK else arm for arm in Arm], np.uint8)  # [arm]
_FINGERPRINT_KEYS = ("top_k", "steering", "pinned", "context", "items", "outcomes", "adjustments", "history", "rules")


@dataclass(slots=True)
class RankedBatch:
    """A batch's rankings, as columns. An order is [item]: item indices, best first, search by search."""

    order: Ints
    scores: Floats  # [item], in that order
    arms: NDArray[np.uint8]  # [search]
    weight_indices: Ints  # [search]: an index into `Ranker.weights`
    default_order: Ints | None = None  # under default weights and the rules, whatever the arm
    model_order: Ints | None = None  # under the model and the rules, whatever the arm; None without a model
    model_applied: Bools | None = None  # [search]: False where `model_order` is the default order, by drift or failure
    drifted_count: int = 0  # the searches with drift, in any arm but `skipped`
    drift_counts: dict[str, int] = field(default_factory=dict)  # the same by field
    unmet_cap_counts: dict[str, int] = field(default_factory=dict)  # by field: searches that cannot meet a cap on it


class Ranker:
    """Ranks by `model`, or by the default weights of `definition`. Not thread-safe.

    `name` replaces the model's digest in rankings. With `track_levels`, the ranker holds the policy's level floors
    over its recent searches. Otherwise a search's ranking depends on no other search.
    """

    def __init__(
        self, definition: Definition, model: Model | None = None, name: str | None = None, *, track_levels: bool = False
    ) -> None:
        if model and model.definition.fingerprint != definition.fingerprint:
            raise ModelError(f"the model was trained for another definition: {_describe_difference(model, definition)}")
        self.definition = definition
        self.model = model
        self.name = (name or model.digest) if model else None
        try:
            self._selector = WeightSelector(model, track_levels) if model else None
            self._detector = DriftDetector(definition, model.input_profile) if model and model.input_profile else None
        except Exception as error:
            raise ModelError(f"a damaged model ({error}): train it again") from None
        fields = self._selector.fields if self._selector else ()
        self._scorer = self._model_scorer = Scorer(definition, fields)
        if model and model.missing_as_lowest and self._scorer.has_negative_weights:
            self._model_scorer = Scorer(definition, fields, missing_as_lowest=True)
        #: The weights that rankings can name: each candidate's, the default weights, and none.
        self.weights = [dict(zip(model.terms, row, strict=True)) for row in model.candidates] if model else []
        self.weights += [{name: adjustment.weight for name, adjustment in definition.adjustments.items()}, {}]
        self._default_index, self._unweighted_index = len(self.weights) - 2, len(self.weights) - 1
        self._policy_by_arm = [None if is_unranked else definition.policy for is_unranked in _KEEPS_ARRIVAL_ORDER]
        self._has_logged_failure = False

    @classmethod
    def load(cls, source: ModelSource, *models: ModelSource) -> Self:
        """Return a ranker for `source`: a model, its file or, for default weights, a `.toml` definition or a preset.

        `models` serve the policies of that definition, which routes and a search's `policy` can name. A policy
        without a model has default weights. Raises ModelError or DefinitionError.
        """
        loaded = list(map(_load_model, models))
        if isinstance(source, Model) or not _is_definition(source):
            loaded.insert(0, _load_model(source))
            definition = loaded[0].definition
        else:
            definition = load_definition(source)
        return cls._from_models(definition, loaded)

    @classmethod
    def _from_models(cls, definition: Definition, models: Iterable[Model]) -> Self:
        rankers: dict[str, Self] = {}
        for model in models:
            if (policy := model.definition.policy) in rankers:
                raise ModelError(f"two models are for the policy {policy}; pass one model for each policy")
            rankers[policy] = cls(definition.with_options(policy=policy), model, track_levels=True)
        ranker = rankers.get(definition.policy) or cls(definition)
        ranker.pipeline = RankingPipeline(ranker, rankers.values())
        return ranker

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the definition and the models: lookup tables are keyed by hashes that differ in each process."""
        if self.pipeline.has_enrichment_data:
            raise TypeError("a Ranker with a catalog or user history cannot be pickled; load it in each process")
        return self._from_models, (self.definition, self.pipeline.get_models())

    @cached_property
    def pipeline(self) -> RankingPipeline:
        """The stages that `rank` runs around `rank_batch`."""
        return RankingPipeline(self)

    @overload
    def rank(self, searches: Mapping[str, Any], *, explain: bool = False) -> dict[str, Any]: ...
    @overload
    def rank(self, searches: Iterable[Any], *, explain: bool = False) -> list[dict[str, Any]]: ...
    def rank(self, searches: Any, *, explain: bool = False) -> Any:
        """Return the rankings of `searches`, which are dicts, or the ranking of one. Raises InvalidMessageError.

        It applies the catalog, user history and routes, as a worker does. `explain` adds the keys of `Ranker.explain`.
        """
        if isinstance(searches, Mapping):
            rankings = self.pipeline.rank_messages([searches], explain)
            return rankings[0] if len(rankings) == 1 else rankings  # a transform may give none, or several
        return self.pipeline.rank_messages(searches, explain)

    def add_outcomes(self, outcomes: Iterable[Mapping[str, Any]]) -> None:
        """Add outcome messages that have a `user_id` to the history that `rank` reads. Raises InvalidMessageError."""
        self.pipeline.add_outcomes(outcomes)

    def warm_up(self) -> None:
        """Compile every kernel that any model of the definition needs, and try this model. Raises ModelError."""
        batch = build_sample_batch(self.definition)
        batch.previous_item_ids = [[] for _ in range(len(batch))]
        model, extractor = build_sample_model(self.definition)
        sample_ranker = Ranker(self.definition, model)
        sample_ranker.explain(batch, sample_ranker.rank_batch(batch))
        DriftDetector(self.definition, []).detect_drift(batch, batch.sizes > 0)
        extractor.compute(self._scorer.score(batch))
        try:
            if self._selector:
                self._selector.select_weights(self._model_scorer.score(batch))
        except Exception as error:
            raise ModelError(f"a damaged model ({error}): train it again") from None

    def rank_batch(self, batch: Batch, arms: NDArray[np.uint8] | None = None) -> RankedBatch:
        """Rank `batch`, whose catalog fields and history features are already filled. It ignores routes.

        `arms` [search] requests MODEL (the default), HOLDBACK, EXPLORE, OFF or SKIPPED, and the result has the arm
        that served. Default weights serve a search that has drifted, or on which the model fails.
        """
        scored = self._scorer.score(batch)
        if self._selector:
            ranked = self._rank_by_model(self._selector, scored, arms)
            ranked.arms = ranked.arms if arms is None else np.where(arms == _MODEL, ranked.arms, arms).astype(np.uint8)
        else:
            served_arms = np.full(len(batch), _DEFAULT, np.uint8) if arms is None else _ARM_WITHOUT_MODEL[arms]
            weight_indices = np.full(len(batch), self._default_index)
            ranked = RankedBatch(scored.order, scored.scores[scored.order], served_arms, weight_indices)
        ranked.default_order = scored.order
        for name, is_unmet in scored.unmet_caps.items():
            if count := np.count_nonzero(is_unmet if arms is None else is_unmet & ~_KEEPS_ARRIVAL_ORDER[arms]):
                ranked.unmet_cap_counts[name] = int(count)
        if arms is not None and np.count_nonzero(arms):
            self._apply_arms(scored, ranked)
        return ranked

    def _rank_by_model(
        self, selector: WeightSelector, scored: ScoredBatch, arms: NDArray[np.uint8] | None
    ) -> RankedBatch:
        batch = scored.batch
        model_scored = scored if self._model_scorer is self._scorer else self._model_scorer.score(batch)
        applied = np.ones(len(batch), np.bool_)
        scores, candidate_indices, metric_values = self._compute_model_scores(selector, model_scored, applied)
        order = model_scored.rank_by(scores)
        ranked = RankedBatch(order, scores[order], np.zeros(len(batch), np.uint8), candidate_indices)
        # A skipped search is of another kind, such as a sort by price without scores, so it is no sign of drift.
        is_eligible = applied if arms is None else arms != _SKIPPED
        if self._detector and (drift := self._detector.detect_drift(batch, is_eligible)):
            applied &= ~drift.drifted
            ranked.drifted_count, ranked.drift_counts = int(np.count_nonzero(drift.drifted)), drift.counts
        if np.count_nonzero(applied) < len(applied):
            ranked.arms[~applied] = _FALLBACK
            self._replace_rankings(batch, ranked, ~applied, scored.order, scored.scores, self._default_index)
        if selector.level_controller and metric_values is not None:
            selector.level_controller.add_searches(metric_values[applied & is_eligible])
        ranked.model_order, ranked.model_applied = ranked.order, applied
        return ranked

    def _compute_model_scores(
        self, selector: WeightSelector, scored: ScoredBatch, applied: Bools
    ) -> tuple[Floats, Ints, Floats | None]:
        """Return scores [item], candidates [search] and simulated metrics. Clear `applied` where the model fails.

        Weights are selected as for a first page, so that all pages of a search continue one ranking.
        """
        batch, mirrored_terms = scored.batch, scored.constraints.mirrored_terms
        try:
            indices, terms, metric_values = selector.select_weights(self._model_scorer.drop_previous_items(scored))
            scores = compute_weighted_scores(batch.offsets, terms, mirrored_terms, selector.candidates.weights, indices)
            if np.count_nonzero(np.isfinite(scores)) < len(scores):
                raise ArithmeticError("a score is not finite")
        except Exception as error:
            if len(batch) > 1:
                results = [
                    self._compute_model_scores(selector, self._model_scorer.score(batch.slice(s, s + 1)), applied[s:])
                    for s in range(len(batch))
                ]
                return np.concatenate([r[0] for r in results]), np.concatenate([r[1] for r in results]), None
            if not self._has_logged_failure:
                logger.error("Model %s failed on a search, which default weights served: %r", self.name, error)
                self._has_logged_failure = True
            applied[:1] = False
            return scored.scores, np.zeros(len(batch), np.int64), None
        return scores, indices, metric_values

    def _apply_arms(self, scored: ScoredBatch, ranked: RankedBatch) -> None:
        batch, arms = scored.batch, ranked.arms
        counts = np.bincount(arms, minlength=len(Arm)).tolist()
        if counts[Arm.HOLDBACK]:
            holdback = arms == Arm.HOLDBACK.value
            self._replace_rankings(batch, ranked, holdback, scored.order, scored.scores, self._default_index)
        if counts[Arm.EXPLORE]:
            scores = compute_exploration_scores(batch, scored.order)
            order = scored.rank_by(scores)
            self._replace_rankings(batch, ranked, arms == Arm.EXPLORE.value, order, scores, self._unweighted_index)
        if counts[Arm.OFF] or counts[Arm.SKIPPED]:
            order, scores = rank_by_arrival(batch), 0.0 - np.log(batch.get_positions())
            self._replace_rankings(batch, ranked, _KEEPS_ARRIVAL_ORDER[arms], order, scores, self._unweighted_index)

    @staticmethod
    def _replace_rankings(
        batch: Batch, ranked: RankedBatch, searches: Bools, order: Ints, scores: Floats, weight_index: int
    ) -> None:
        """Give `searches` their part of `order`, and their `scores` [item]. `ranked.order` may be shared."""
        items = np.flatnonzero(searches.repeat(batch.sizes))
        ranked.order = ranked.order.copy()
        ranked.order[items] = ranked_items = order[items]
        ranked.scores[items], ranked.weight_indices[searches] = scores[ranked_items], weight_index

    def build_rankings(self, batch: Batch, ranked: RankedBatch) -> list[Ranking]:
        """Return the message for each search of `batch`. The messages share their `weights`, which must not change."""
        item_ids, scores = batch.item_ids[ranked.order].tolist(), ranked.scores.tolist()
        name, weights, policies = self.name, self.weights, self._policy_by_arm
        bounds, weight_indices = pairwise(batch.offsets.tolist()), ranked.weight_indices.tolist()
        return [
            Ranking(
                search_id, item_ids[start:stop], scores[start:stop], weights[index], name, ARM_NAMES[arm], policies[arm]
            )
            for search_id, (start, stop), index, arm in zip(
                batch.search_ids, bounds, weight_indices, ranked.arms.tolist(), strict=True
            )
        ]

    def explain(self, batch: Batch, ranked: RankedBatch) -> list[dict[str, Any]]:
        """Return the rankings as dicts, each with three more keys.

        `terms` has, for each item in ranked order, each weighted term by name; they add up to its score.
        `changes` has each policy metric's simulated change against default weights, which is why these weights won.
        `explanations` has an `ItemExplanation` for each item in ranked order.
        """
        explained = []
        for search, ranking in enumerate(self.build_rankings(batch, ranked)):
            start, stop = batch.offsets[search : search + 2]
            arm, order, scores = Arm(ranked.arms[search]), ranked.order[start:stop] - start, ranked.scores[start:stop]
            candidate = int(ranked.weight_indices[search]) if arm == Arm.MODEL else None
            keys = self._explainer.explain_search(batch.take([search]), arm, candidate, order, scores)
            explained.append(to_dict(ranking) | keys)
        return explained

    def reproduce_ranking(self, batch: Batch, arm: Arm, order: Ints) -> RankedBatch | None:
        """Return how `batch`, which is one search, was given `order` in `arm`; None if this ranker cannot give it."""
        is_default = arm in (Arm.DEFAULT, Arm.FALLBACK)
        ranked = self.rank_batch(batch, np.array([Arm.HOLDBACK if is_default else arm], np.uint8))
        ranked.arms[0] = arm
        if arm != Arm.MODEL or not self._selector:
            return ranked if arm != Arm.MODEL and np.array_equal(ranked.order, order) else None
        scored, weights = self._model_scorer.score(batch), self._selector.candidates.weights
        selected, terms, _ = self._selector.select_weights(self._model_scorer.drop_previous_items(scored))
        for indices in (selected, *np.arange(len(weights))[:, None]):  # a level floor may have changed the selection
            scores = compute_weighted_scores(batch.offsets, terms, scored.constraints.mirrored_terms, weights, indices)
            if np.array_equal(scored.rank_by(scores), order):
                return RankedBatch(order, scores[order], ranked.arms, indices)
        return None

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.definition, self._scorer, self._model_scorer, self.model, self._selector)


def _is_definition(source: str | PathLike[str]) -> bool:
    return Path(source).suffix.lower() == ".toml" or (not Path(source).is_file() and str(source) in read_presets())


def _load_model(source: ModelSource) -> Model:
    return source if isinstance(source, Model) else Model.load(source)


def _describe_difference(model: Model, definition: Definition) -> str:
    keys = (*_FINGERPRINT_KEYS, "policy")
    differing = [key for key in keys if repr(getattr(model.definition, key)) != repr(getattr(definition, key))]
    return f"they differ in {', '.join(differing) or 'the policy or its metrics'}; train it again"
