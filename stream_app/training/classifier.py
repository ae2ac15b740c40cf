"""The `classifier` method, which is the paper's: label each search with its best section, and learn the label."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.special import softmax

from stream_app.batch import Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.errors import TrainingError
from stream_app.evaluation.robust import Bounds, compute_user_weights, compute_value_bounds
from stream_app.messages.user_ids import get_randomization_units
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.ranking.meta_features import MetaFeatureExtractor
from stream_app.ranking.model import Model
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import Candidates
from stream_app.ranking.training_diagnostics import TrainingDiagnostics
from stream_app.relevance.boosting import fit_boosted_trees
from stream_app.relevance.feature_selection import build_meta_features
from stream_app.relevance.observed_outcomes import (
    NaiveMetrics,
    compute_search_mean,
    compute_search_std,
    select_newest_searches,
)

_GRID_STEP = 0.1
_MAX_SECTION_POINTS = 64  # a finer grid is thinned
_MAX_RANGED_ADJUSTMENTS = 8
_MAX_GRID_ITEMS, _MAX_LABELED_ITEMS = 2_000_000, 6_000_000  # the newest are used
_MAX_BOOSTING_ROUNDS = 40


def build_section_grids(definition: Definition) -> dict[str, Floats]:
    """Return the grid [point, adjustment] of the center and of each corner, by names such as `low/high`."""
    adjustments = list(definition.adjustments.values())
    ranged_count = sum(adjustment.range is not None for adjustment in adjustments)
    if not 1 <= ranged_count <= _MAX_RANGED_ADJUSTMENTS:
        raise TrainingError(
            f"the classifier needs 1 to {_MAX_RANGED_ADJUSTMENTS} adjustments with a range, and this definition has "
            f"{ranged_count}: it has a label for each corner of the ranges. The simulation method has no such limit"
        )
    max_axis_points = int(_MAX_SECTION_POINTS ** (1 / ranged_count) + 1e-9)
    grids = {}
    for levels in [("medium",) * ranged_count, *product(("low", "high"), repeat=ranged_count)]:
        remaining_levels = iter(levels)
        axes = [
            _build_axis(*adjustment.range, next(remaining_levels), max_axis_points)
            if adjustment.range
            else [adjustment.weight]
            for adjustment in adjustments
        ]
        grids["/".join(levels)] = np.array(list(product(*axes)))
    return grids


def _build_axis(low: float, high: float, level: str, max_points: int) -> list[float]:
    """Return the grid points in the third of the range from `low` to `high` that `level` names."""
    third = (high - low) / 3
    count, step = int(np.ceil(third / _GRID_STEP - 1e-9)), _GRID_STEP
    if not 1 < count <= max_points:  # a range on another scale than the paper's
        count = min(max_points, 8)
        step = third / count
    steps = step * np.arange(count)
    points = {"low": low + steps, "medium": low + step * np.floor(third / step + 1e-9) + steps, "high": high - steps}
    return list(points[level].round(10).tolist())


class _ObjectiveSimulator:
    """Simulates the policy's objectives on the logged outcomes."""

    def __init__(self, definition: Definition, log: SearchLog, value_bounds: dict[str, Bounds]) -> None:
        self._naive_metrics, self._log = NaiveMetrics(definition, list(definition.objectives), value_bounds), log
        self._scorer = Scorer(definition, self._naive_metrics.metrics.fields)
        self._priorities = np.array(list(definition.objectives.values()))

    def _iter_metric_values(self, candidates: Candidates) -> Iterator[Floats]:
        for chunk in self._log.iter_chunks():
            scored = self._scorer.score(chunk.batch)
            values, factor = self._naive_metrics.compute_item_values(scored, chunk)
            arguments = chunk.batch.offsets, scored.adjustments, scored.constraints, values
            yield candidates.simulate(self._naive_metrics.metrics, *arguments) * factor

    def select_best_points(self, points: Floats, *, per_search: bool) -> Ints:
        """Return the index in `points` [point, adjustment] with the best mean rank over the objectives.

        The result is [search] or, for the means over all searches, a scalar. A tie goes to the point with the larger
        sum of standardized means.
        """
        values = np.concatenate(list(self._iter_metric_values(Candidates(points))))  # [search, metric, point]
        means, stds = compute_search_mean(values), np.maximum(compute_search_std(values[:, :, 0]), 1e-12)
        tie_order = np.argsort(-((self._priorities / stds) @ means), kind="stable")
        values = (values if per_search else means).round(12)
        centered_ranks = np.zeros(values.shape)
        for other in range(len(points)):
            centered_ranks += np.sign(np.nan_to_num(values - values[..., other : other + 1]))
        best: Ints = tie_order[(self._priorities @ centered_ranks).round(9)[..., tie_order].argmax(axis=-1)]
        return best


def assign_labels(
    definition: Definition, log: SearchLog, candidates: Floats, value_bounds: dict[str, Bounds] | None = None
) -> Ints:
    """Return [search]: the index of the row of `candidates` that serves the policy best."""
    return _ObjectiveSimulator(definition, log, value_bounds or {}).select_best_points(candidates, per_search=True)


def fit_classifier(definition: Definition, log: SearchLog, progress: ProgressCallback = ignore_progress) -> Model:
    """Return an ungated model. A heavy user's searches are subsampled at their weight."""
    progress("Simulating the sections", 0)
    grids, value_bounds = build_section_grids(definition), compute_value_bounds(definition, log)
    user_weights = compute_user_weights(get_randomization_units(log.batch))
    searches = np.flatnonzero(np.random.default_rng(0).random(len(log)) < user_weights)
    sample = log.take(select_newest_searches(log.batch, searches, _MAX_LABELED_ITEMS))
    first_grid_search = select_newest_searches(sample.batch, np.arange(len(sample)), _MAX_GRID_ITEMS)[0]
    simulator = _ObjectiveSimulator(definition, sample.slice(first_grid_search, len(sample)), value_bounds)
    best_points = []
    for done_count, points in enumerate(grids.values(), 1):
        best_points.append(points[simulator.select_best_points(points, per_search=False)])
        progress("Simulating the sections", done_count / len(grids))

    progress("Learning the labels", 0)
    candidates = np.array(best_points)
    labels = np.eye(len(candidates))[assign_labels(definition, sample, candidates, value_bounds)]

    def compute_loss(logits: Floats) -> tuple[Floats, Floats, Floats]:
        probabilities = softmax(logits, axis=1)
        losses = -np.log((probabilities * labels).sum(axis=1))
        return losses, probabilities - labels, 2 * probabilities * (1 - probabilities)

    features = build_meta_features(definition, sample.batch)
    scorer, extractor = Scorer(definition, ()), MetaFeatureExtractor(definition, features)
    values = np.concatenate([extractor.compute(scorer.score(chunk.batch)) for chunk in sample.iter_chunks()])
    label_counts = labels.sum(axis=0)
    trees, _ = fit_boosted_trees(
        features, values, np.log(label_counts + 0.5), compute_loss, rounds=_MAX_BOOSTING_ROUNDS, eager=True
    )
    progress("Learning the labels", 1)
    return Model(
        definition=definition,
        candidates=candidates.tolist(),
        classifier=trees,
        search_count=len(log),
        value_bounds=value_bounds,
        diagnostics=TrainingDiagnostics(section_names=list(grids), label_counts=label_counts.astype(int).tolist()),
    )
