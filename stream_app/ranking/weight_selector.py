"""Applying a model: from a scored batch to the candidate that serves each search."""

from typing import NamedTuple

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.config.definition import MAX_TOP_K, Definition
from stream_app.ranking.boosted_trees import MetaModelPredictor
from stream_app.ranking.constraints import Constraints
from stream_app.ranking.level_floors import LevelFloorController, get_controlled_levels
from stream_app.ranking.metrics import NO_RELEVANCE, MetricSet, ValueBounds
from stream_app.ranking.model import Model
from stream_app.ranking.relevance_model import RelevanceModel, RelevancePredictor
from stream_app.ranking.scoring import ScoredBatch
from stream_app.ranking.simulator import Candidates, select_best_candidates
from stream_app.ranking.steering import compute_terms


class SimulationInput(NamedTuple):
    """The arguments of `Candidates.simulate` for one batch."""

    metrics: MetricSet
    offsets: Ints  # [search + 1]
    terms: Floats  # [term, item]
    constraints: Constraints
    values: Floats  # [metric, item]


class SimulationInputBuilder:
    """Prepares batches for simulating the served policy's metrics, in training as in serving.

    `score_std` is the scale of the steering terms; with 0 there are none.
    """

    def __init__(
        self,
        definition: Definition,
        relevance_model: RelevanceModel | None,
        score_std: float,
        value_bounds: ValueBounds | None = None,
        fairness_iterations: int = 0,
    ) -> None:
        examination = np.ones(MAX_TOP_K)
        if relevance_model:
            examination = relevance_model.position_bias.get_examination(np.arange(1, MAX_TOP_K + 1))
        self.metrics = MetricSet(definition, definition.policy_metrics, examination, value_bounds)
        #: The item fields whose centered ranks `build_input` reads.
        self.fields = self.metrics.fields + (relevance_model.fields if relevance_model else [])
        row_count = None if any(metric.outcome for metric in self.metrics.metrics) else 1
        self.predictor = RelevancePredictor(definition, relevance_model, row_count) if relevance_model else None
        self._score_std, self._fairness_iterations = score_std, fairness_iterations

    def build_input(self, scored: ScoredBatch) -> SimulationInput:
        """Return the terms and metric values of `scored`, on predicted relevance."""
        relevance = self.predictor.predict_relevance(scored) if self.predictor else NO_RELEVANCE
        values = self.metrics.compute_item_values(scored, relevance)
        terms = scored.adjustments
        if self._score_std:
            terms = compute_terms(self.metrics, scored, values, self._score_std, self._fairness_iterations)
        return SimulationInput(self.metrics, scored.batch.offsets, terms, scored.constraints, values)


class WeightSelection(NamedTuple):
    candidate_indices: Ints  # [search]
    terms: Floats  # [term, item]
    metric_values: Floats | None  # [search, metric, candidate], if they were simulated


class WeightSelector:
    """Selects a candidate of `model` for each search. With `track_levels`, it has a `level_controller` if needed.

    Raises ValueError for a model whose parts have inconsistent shapes, since kernels check no index.
    """

    def __init__(self, model: Model, track_levels: bool = False) -> None:
        definition, candidate_count = model.definition, len(model.candidates)
        self.candidates = Candidates(np.array(model.candidates).reshape(candidate_count, len(model.terms)))
        self._classifier = MetaModelPredictor(definition, model.classifier) if model.classifier else None
        self.builder = SimulationInputBuilder(
            definition, model.relevance_model, model.score_std, model.value_bounds, model.fairness_iterations
        )
        self._metric_weights = np.array(model.metric_weights, np.float64)
        #: The item fields whose centered ranks `select_weights` reads.
        self.fields = [] if model.classifier else self.builder.fields
        self.level_controller = None
        if model.classifier:
            if (label_count := len(model.classifier.base)) != candidate_count:
                raise ValueError(f"expected {candidate_count} classifier labels, got {label_count}")
        elif len(model.metric_weights) != (metric_count := len(definition.policy_metrics)):
            raise ValueError(f"expected {metric_count} metric weights, got {len(model.metric_weights)}")
        elif track_levels and (levels := get_controlled_levels(definition)):
            self.level_controller = LevelFloorController(levels, self._metric_weights, candidate_count)

    def select_weights(self, scored: ScoredBatch) -> WeightSelection:
        """Return the candidate for each search of `scored`. It changes no state."""
        if self._classifier:
            return WeightSelection(self._classifier.predict(scored).argmax(axis=1), scored.adjustments, None)
        simulation_input = self.builder.build_input(scored)
        metric_values = self.candidates.simulate(*simulation_input)
        weights = self.level_controller.metric_weights if self.level_controller else self._metric_weights
        return WeightSelection(select_best_candidates(metric_values, weights), simulation_input.terms, metric_values)
