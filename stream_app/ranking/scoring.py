"""Adjustments, default scores and the default ranking: everything that a batch yields without a model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import Adjustment, Definition
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.constraints import Constraints
from stream_app.ranking.ordering import compute_centered_ranks, compute_weighted_scores
from stream_app.ranking.rules import RuleSet, rank_with_rules

MAX_MAGNITUDE = 1e100  # values are clipped to it, so that no sum or square overflows
_IDENTITY, _LOG, _ZSCORE, _POSITION = range(4)
_TRANSFORMS = {None: _IDENTITY, "log": _LOG, "zscore": _ZSCORE}
_NO_TERMS = np.empty((0, 0))


@dataclass(slots=True)
class ScoredBatch:
    """A batch under default weights."""

    batch: Batch
    adjustments: Floats  # [adjustment, item], never missing
    scores: Floats  # [item]
    centered_ranks: Floats  # [field, item]: see `compute_centered_ranks`
    order: Ints  # [item]: the default ranking, with the rules applied: item indices, best first, search by search
    constraints: Constraints
    unmet_caps: dict[str, Bools]  # by field, [search]: whether a cap on it cannot be met

    def rank_by(self, scores: Floats) -> Ints:
        """Return the ranking, in the form of `order`, that `scores` [item] give under the rules."""
        return rank_with_rules(self.batch.offsets, np.ascontiguousarray(scores, np.float64), self.constraints)


class Scorer:
    """Scores and ranks batches by a definition's default weights and rules.

    `fields` are the item fields whose centered ranks the caller will read; by default, all. A missing value takes
    the worst value in its search for the sign of its weight or, with `missing_as_lowest`, the lowest for any sign.
    """

    def __init__(
        self, definition: Definition, fields: Iterable[str] | None = None, *, missing_as_lowest: bool = False
    ) -> None:
        names, adjustments = list(definition.items), definition.adjustments.values()
        self.weights = np.array([[adjustment.weight for adjustment in adjustments]])
        self.rules = RuleSet(definition)
        self._transforms = np.array([_TRANSFORMS[term.transform] if term.field else _POSITION for term in adjustments])
        self._sources = np.array([names.index(term.field) if term.field else 0 for term in adjustments])
        self._signs = np.array([1.0 if missing_as_lowest else _get_sign(adjustment) for adjustment in adjustments])
        self._has_mixed_signs = not missing_as_lowest and any(
            term.field and term.range and term.range[0] < 0 < term.range[1] for term in adjustments
        )
        self.has_negative_weights = self._has_mixed_signs or bool((self._signs < 0).any())
        ranked_fields = {*(names if fields is None else fields), *self.rules.cap_fields}
        self._ranked_field_indices = np.array(sorted(map(names.index, ranked_fields)), np.int64)

    def score(self, batch: Batch) -> ScoredBatch:
        """Return `batch` with its adjustments, default scores, default ranking and constraints."""
        if not batch.items.flags.carray:  # a slice shares its items, and kernels are compiled for one layout
            batch = replace(batch, items=batch.items.copy())
        offsets, items = batch.offsets, batch.items
        adjustments = _compute_adjustments(offsets, items, self._transforms, self._sources, self._signs)
        mirrored_terms = _NO_TERMS
        if self._has_mixed_signs:
            mirrored_terms = _compute_adjustments(offsets, items, self._transforms, self._sources, -self._signs)
        scores = compute_weighted_scores(offsets, adjustments, _NO_TERMS, self.weights, np.zeros(len(batch), np.int64))
        centered_ranks = compute_centered_ranks(offsets, items, self._ranked_field_indices)
        default_ranking = self.rules.rank_default(batch, scores, centered_ranks, mirrored_terms)
        return ScoredBatch(batch, adjustments, scores, centered_ranks, *default_ranking)

    def drop_previous_items(self, scored: ScoredBatch) -> ScoredBatch:
        """Return `scored` as it would be if every search were a first page."""
        if scored.batch.previous_item_ids is None:
            return scored
        batch, mirrored_terms = replace(scored.batch, previous_item_ids=None), scored.constraints.mirrored_terms
        default_ranking = self.rules.rank_default(batch, scored.scores, scored.centered_ranks, mirrored_terms)
        return ScoredBatch(batch, scored.adjustments, scored.scores, scored.centered_ranks, *default_ranking)


def _get_sign(adjustment: Adjustment) -> float:
    """Return the sign of the default weight or, if that is 0, of the upper end of its range."""
    return -1.0 if adjustment.weight < 0 or (adjustment.range and adjustment.range[1] <= 0) else 1.0


@kernel_helper
def clip_magnitude(value: float) -> float:
    """Return `value` within ±MAX_MAGNITUDE. NaN stays NaN."""
    return MAX_MAGNITUDE if value > MAX_MAGNITUDE else -MAX_MAGNITUDE if value < -MAX_MAGNITUDE else value


@kernel_helper
def compute_nan_mean(values: Floats) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    total, count = 0.0, 0.0
    for value in values:
        if value == value:
            total += value
            count += 1
    return total / count


@kernel_helper
def standardize_values(values: Floats) -> None:
    """Replace the `values` that are not NaN by their z-scores. If all are equal, they become 0."""
    mean, sum_of_squares, count = compute_nan_mean(values), 0.0, 0
    for value in values:
        if value == value:
            sum_of_squares += (value - mean) ** 2
            count += 1
    std = np.sqrt(sum_of_squares / count)
    scale = 1 / std if std > 1e-13 * abs(mean) else 0.0
    for item in range(len(values)):
        values[item] = (values[item] - mean) * scale


@kernel_helper
def fill_with_worst(values: Floats, sign: float) -> None:
    """Replace each NaN by the lowest of `values` if `sign` is 1, and the highest if it is -1; by 0 if all are NaN."""
    worst = np.inf
    for value in values:
        worst = sign * value if sign * value < worst else worst
    for item in range(len(values)):
        if values[item] != values[item]:
            values[item] = sign * worst if worst < np.inf else 0.0


@kernel_helper
def take_logs(values: Floats) -> None:
    """Replace `values` by their logarithms. A value of 0 or less becomes NaN."""
    for item in range(len(values)):
        values[item] = np.log(values[item]) if values[item] > 0 else np.nan


@kernel
def _compute_adjustments(offsets: Ints, items: Floats, transforms: Ints, sources: Ints, signs: Floats) -> Floats:
    adjustments = np.empty((len(transforms), offsets[-1]))
    for row in range(len(transforms)):
        _write_adjustment(offsets, items, transforms[row], sources[row], signs[row], adjustments[row])
    return adjustments


@kernel_helper
def _write_adjustment(offsets: Ints, items: Floats, transform: int, source: int, sign: float, out: Floats) -> None:
    for search in range(len(offsets) - 1):
        start = offsets[search]
        values = out[start : offsets[search + 1]]
        for item in range(len(values)):
            if transform == _POSITION:
                values[item] = 0.0 - np.log(item + 1.0)
            else:
                values[item] = clip_magnitude(items[source, start + item])
        if transform == _LOG:
            take_logs(values)
        elif transform == _ZSCORE:
            standardize_values(values)
        fill_with_worst(values, sign)
