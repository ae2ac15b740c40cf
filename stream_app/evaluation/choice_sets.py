"""The parts of a log that identify position bias, as choice sets of a conditional logit.

Under the position-based model, an outcome has the probability relevance × examination(position). If an item's position
is random, then given an outcome on it, each possible position has a probability proportional to its propensity times
its examination. Relevance cancels, so these likelihoods hold whatever the search engine knows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_app.batch import UNKNOWN_ARM, Bools, Floats, Ints, SearchLog
from stream_app.config.definition import Definition, Rules
from stream_app.messages.rankings import Arm
from stream_app.ranking.exploration import compute_exploration_scores
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.relevance.conditional_logit import Choices
from stream_app.relevance.linear_model import compute_within_search_std
from stream_app.relevance.observed_outcomes import find_searches_with_outcomes, select_newest_searches

_MAX_ITEMS = 1_000_000  # in one set of choices; the newest are used
_BLOCK_SEARCHES = 2000  # the arms' propensities are their fractions in blocks of this many consecutive searches
_DEFAULT, _EXPLORE, _MODEL, _ARRIVAL = range(4)  # the orders that an arm can show
_ORDER_BY_ARM = np.full(UNKNOWN_ARM + 1, -1)
_ORDER_BY_ARM[[Arm.DEFAULT, Arm.HOLDBACK]] = _DEFAULT
_ORDER_BY_ARM[[Arm.EXPLORE, Arm.MODEL, Arm.OFF]] = _EXPLORE, _MODEL, _ARRIVAL
_MAX_INVERSION_FRACTION = 0.01  # of adjacent impressions, for a score to reproduce the logged order
_MAX_TIE_FRACTION = 0.1
_MIN_GAP_RATIO_STD = 0.1  # about 0.28 for a real score, and 0 for one that is computed from the position
_MIN_SCORE_SEARCHES = 30
_SCORE_KNOT_QUANTILES = (0.25, 0.5, 0.75, 0.9, 0.97)
_MAX_STANDARDIZED_SCORE = 12.0


class ChoiceSets(NamedTuple):
    """Choices, and the index in the log of each set's search."""

    choices: Choices
    search_indices: Ints

    @staticmethod
    def concat(parts: Sequence[ChoiceSets]) -> ChoiceSets:
        """Concatenate `parts`, of which at most one has features."""
        all_choices = [part.choices for part in parts]
        feature_count = max(len(choices.features) for choices in all_choices)
        merged = Choices(
            np.append(0, np.cumsum(np.concatenate([np.diff(choices.offsets) for choices in all_choices]))),
            np.hstack([np.pad(c.features, ((0, feature_count - len(c.features)), (0, 0))) for c in all_choices]),
            np.concatenate([choices.positions for choices in all_choices]),
            np.concatenate([choices.counts for choices in all_choices]),
            np.concatenate([np.zeros(len(c.counts)) if c.base_logits is None else c.base_logits for c in all_choices]),
        )
        return ChoiceSets(merged, np.concatenate([part.search_indices for part in parts]))


def build_impression_choices(
    definition: Definition, log: SearchLog, weights: Floats, included: Bools | None = None
) -> ChoiceSets | None:
    """Return a set for each `included` [search] with an outcome: its unpinned impressions. None if there is none.

    On shuffled searches this identifies position bias. On others it gives the log's decay of outcomes by position.
    """
    searches = find_searches_with_outcomes(log)
    searches = searches if included is None else searches[included[searches]]
    searches = select_newest_searches(log.batch, searches, _MAX_ITEMS)
    items = log.batch.get_item_indices(searches)
    set_indices = np.repeat(np.arange(len(searches)), log.batch.sizes[searches])
    kept = _find_free_impressions(definition, log, items)
    items, set_indices = items[kept], set_indices[kept]
    counts = log.outcomes[:, items].any(axis=0) * weights[searches][set_indices]
    return _build_choice_sets(set_indices, searches, log.positions[items], counts, np.empty((0, len(items))))


def build_arm_choices(definition: Definition, log: SearchLog, weights: Floats) -> ChoiceSets | None:
    """Return a set for each outcome: its item's position under each arm that served searches at that time."""
    if log.arms is None:
        return None
    served_orders = _ORDER_BY_ARM[log.arms]
    if log.randomized is not None:
        served_orders[log.randomized & (served_orders != _EXPLORE)] = -1
    if len(np.unique(served_orders[served_orders >= 0])) < 2:
        return None
    has_model = np.zeros(len(log), np.bool_)
    if log.model_positions is not None:
        has_model[np.searchsorted(log.batch.offsets, np.flatnonzero(log.model_positions == 1), "right") - 1] = True
    served_orders[(served_orders == _MODEL) & ~has_model] = -1
    strata = 2 * (np.arange(len(log)) // _BLOCK_SEARCHES) + has_model
    propensities = np.zeros((strata.max() + 1, 4))
    np.add.at(propensities, (strata, served_orders), weights * (served_orders >= 0))

    is_randomized = (served_orders >= 0) & (np.count_nonzero(propensities, axis=1) > 1)[strata]
    searches = find_searches_with_outcomes(log)
    searches, scorer, parts = searches[is_randomized[searches]], Scorer(definition, ()), []
    for start in range(0, len(searches), _BLOCK_SEARCHES):
        block = searches[start : start + _BLOCK_SEARCHES]
        chunk = log.take(block)
        chosen = np.flatnonzero(chunk.outcomes.any(axis=0) & (chunk.positions > 0))
        chunk_searches = chunk.batch.get_search_indices()[chosen]
        positions = _compute_potential_positions(scorer.score(chunk.batch), chunk)[:, chosen].T  # [outcome, order]
        indices = block[chunk_searches]
        is_served = served_orders[indices, None] == np.arange(4)
        deepest = np.maximum.reduceat(chunk.positions, chunk.batch.offsets[:-1])[chunk_searches]
        is_possible = (propensities[strata[indices]] > 0) & (positions > 0) & (positions <= deepest[:, None])
        is_possible &= (positions[is_served] == chunk.positions[chosen])[:, None]  # the caller showed this order
        is_possible &= (is_possible & (positions != chunk.positions[chosen, None])).any(axis=1, keepdims=True)
        rows = np.nonzero(is_possible)[0]
        counts, logits = is_served[is_possible] * weights[indices[rows]], propensities[strata[indices]][is_possible]
        parts.append(
            _build_choice_sets(rows, indices, positions[is_possible], counts, np.empty((0, len(rows))), np.log(logits))
        )
    nonempty_parts = [part for part in parts if part]
    return ChoiceSets.concat(nonempty_parts) if nonempty_parts else None


def build_score_choices(definition: Definition, log: SearchLog, weights: Floats) -> ChoiceSets | None:
    """Return the searches whose order a declared score reproduces, with splines of that score as features.

    Given such a score, nothing hidden decides the position. Each arm qualifies as a whole or not at all, since
    selecting single searches by their order would select on what the search engine knows.
    """
    if not any(adjustment.field for adjustment in definition.adjustments.values()):
        return None
    arms = np.full(len(log), UNKNOWN_ARM) if log.arms is None else log.arms
    eligible = ~np.isin(arms, (Arm.MODEL, Arm.EXPLORE)) & (True if log.randomized is None else ~log.randomized)
    searches = find_searches_with_outcomes(log)
    searches = select_newest_searches(log.batch, searches[eligible[searches]], _MAX_ITEMS)
    if len(searches) < _MIN_SCORE_SEARCHES:
        return None
    sample = log.take(searches)
    scored, item_searches = Scorer(definition, ()).score(sample.batch), sample.batch.get_search_indices()
    items = np.flatnonzero(_find_free_impressions(definition, sample, np.arange(len(sample.positions))))
    items = items[np.lexsort((sample.positions[items], item_searches[items]))]
    for scores, sort_keys in _list_declared_scores(definition, scored):
        qualifies = np.zeros(len(items), np.bool_)
        for arm in np.unique(arms[searches]):
            in_arm = arms[searches][item_searches[items]] == arm
            arm_items = items[in_arm]
            qualifies[in_arm] = _reproduces_order(scores[arm_items], sort_keys[arm_items], item_searches[arm_items])
        if qualifies.any():
            items = items[qualifies]
            counts = sample.outcomes[:, items].any(axis=0) * weights[searches][item_searches[items]]
            features = _compute_score_features(definition, scored, scores, items)
            return _build_choice_sets(item_searches[items], searches, sample.positions[items], counts, features)
    return None


def _build_choice_sets(
    set_indices: Ints,
    search_indices: Ints,
    positions: np.typing.NDArray[np.integer],
    counts: Floats,
    features: Floats,
    base_logits: Floats | None = None,
) -> ChoiceSets | None:
    """Group alternatives by their ascending `set_indices`, which index `search_indices`."""
    if not counts.any():
        return None
    present, sizes = np.unique(set_indices, return_counts=True)
    offsets = np.append(0, np.cumsum(sizes))
    choices = Choices(offsets, np.ascontiguousarray(features), positions.astype(np.int64), counts, base_logits)
    return ChoiceSets(choices, search_indices[present])


def _find_free_impressions(definition: Definition, log: SearchLog, items: Ints) -> Bools:
    """Return whether each of `items` was shown and not pinned."""
    is_free: Bools = log.positions[items] > 0
    if definition.pinned:
        is_free &= log.batch.items[list(definition.items).index(definition.pinned), items] != 1
    return is_free


def _compute_potential_positions(scored: ScoredBatch, log: SearchLog) -> Ints:
    """Return [order, item]: the position in the default, exploration, model and arrival order, or 0 if unknown."""
    batch = scored.batch
    exploration_order = scored.rank_by(compute_exploration_scores(batch, scored.order))
    model_positions = np.zeros_like(log.positions) if log.model_positions is None else log.model_positions
    rows = batch.get_positions(scored.order), batch.get_positions(exploration_order), model_positions
    return np.array([*rows, batch.get_positions()], np.int64)


def _list_declared_scores(definition: Definition, scored: ScoredBatch) -> list[tuple[Floats, Floats]]:
    """Return (score, descending sort key) [item] for the default score, with and without rules, and each field's."""
    adjustments = list(definition.adjustments.values())
    candidates = []
    if all(adjustment.field or not adjustment.weight for adjustment in adjustments):
        default_positions = scored.batch.get_positions(scored.order).astype(float)
        candidates += [(scored.scores, -default_positions), (scored.scores, scored.scores)]
    for adjustment, values in zip(adjustments, scored.adjustments, strict=True):
        if adjustment.field:
            signed_values = np.copysign(1, adjustment.weight) * values
            candidates.append((signed_values, signed_values))
    return candidates


def _reproduces_order(scores: Floats, sort_keys: Floats, search_indices: Ints) -> bool:
    """Return whether `scores` [impression, in logged order] decide the order, and are not derived from it."""
    is_adjacent, gaps = np.diff(search_indices) == 0, np.abs(np.diff(scores))
    starts = np.flatnonzero(np.diff(search_indices, prepend=-1))
    starts = starts[starts + 2 < len(scores)]
    starts = starts[is_adjacent[starts] & is_adjacent[starts + 1] & (gaps[starts] + gaps[starts + 1] > 0)]
    return bool(
        len(starts) >= _MIN_SCORE_SEARCHES
        and np.mean(np.diff(sort_keys)[is_adjacent] > 0) <= _MAX_INVERSION_FRACTION
        and np.mean(gaps[is_adjacent] == 0) <= _MAX_TIE_FRACTION
        and np.std(gaps[starts] / (gaps[starts] + gaps[starts + 1])) >= _MIN_GAP_RATIO_STD
    )


def _compute_score_features(definition: Definition, scored: ScoredBatch, scores: Floats, items: Ints) -> Floats:
    """Return [feature, item of `items`]: linear splines of `scores`, the adjustments, and the moves made by rules."""
    batch = scored.batch
    searches, sizes = batch.get_search_indices(), np.maximum(batch.sizes, 1)

    def center_values(values: Floats) -> Floats:
        centered: Floats = values - (np.bincount(searches, values, len(sizes)) / sizes)[searches]
        return centered

    def standardize_values(values: Floats) -> Floats:
        standardized = center_values(values)[items] / (compute_within_search_std(scored, values) or np.inf)
        return standardized.clip(-_MAX_STANDARDIZED_SCORE, _MAX_STANDARDIZED_SCORE)

    centered, standardized = center_values(scores), standardize_values(scores)
    search_stds = np.sqrt(np.bincount(searches, centered**2, len(sizes)) / sizes)
    features = [standardized, (centered / np.maximum(search_stds, 1e-300)[searches])[items]]
    features += [np.maximum(standardized - knot, 0) for knot in (0.0, 1.5)]
    knots = np.quantile(scores[items], [0.001, *_SCORE_KNOT_QUANTILES, 0.999])
    features += [np.interp(scores[items], knots, basis) for basis in np.tri(len(knots))[:, 1:].T]
    if len(definition.adjustments) > 1:
        pairs = zip(definition.adjustments.values(), scored.adjustments, strict=True)
        features += [standardize_values(values) for adjustment, values in pairs if adjustment.field]
    if definition.rules != Rules():
        score_positions = batch.get_positions(np.lexsort((-scores, searches)))
        features.append(np.log(batch.get_positions(scored.order) / score_positions)[items])
    return np.array(features)
