"""Fitting the effects of item ids and category values: random intercepts in the conditional logit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.sparse import csr_array

from stream_app.batch import Bools, Floats, Ints
from stream_app.messages.user_ids import get_randomization_units
from stream_app.ranking.effects import Effects, get_category_lists
from stream_app.relevance.conditional_logit import compute_logit_losses
from stream_app.relevance.linear_model import MAX_LINEAR_CATEGORIES, LinearFit
from stream_app.relevance.validation_split import ValidationSplit, index_names, is_significant_reduction

MAX_ITEM_EFFECTS = 100_000
MAX_CATEGORY_EFFECTS = 100_000  # over all fields
_MIN_EFFECT = 0.002
_VARIANCES = 0.002 * 2.5 ** np.arange(8)  # the prior variances to choose from
_JOINT_VARIANCES = _VARIANCES[2:]
_SHIFT_PRECISION = 4.0
_EXCLUDED_LOGIT = -200.0
_OPTIMIZER_OPTIONS = {"maxiter": 30, "maxcor": 5, "ftol": 1e-6}


@dataclass(slots=True)
class _Term:
    """The effects of the item id, or of the values of `field`."""

    field: str | None
    keys: list[Any]
    design: Any  # sparse [impression, key]
    effects: Floats
    variance: float = 0.0


class UtilityFit:
    """The utilities of the impressions of `linear_fit`: its linear term, `tree_scores`, and effects.

    Effects are penalized maximum likelihood estimates, so each is about the log of observed over expected outcomes,
    shrunk toward 0. What depends on fields is validated on held-out items, so that it also holds for new ones. Item
    effects are added last, and validated on held-out users.
    """

    def __init__(self, linear_fit: LinearFit) -> None:
        self._linear_fit, log = linear_fit, linear_fit.log
        self._choices = choices = linear_fit.choices
        self.counts = choices.counts
        self._shown = np.flatnonzero(log.positions > 0)
        self._item_ids, self._item_indices = index_names(log.batch.item_ids[self._shown].tolist())
        self.item_split = ValidationSplit(self._item_ids, self._item_indices, choices.offsets, choices.counts)
        self._linear_logits = np.log(linear_fit.position_bias.get_examination(choices.positions))
        coefficients = linear_fit.coefficients + linear_fit.search_shifts
        for coefficient, feature in zip(coefficients.T, choices.features, strict=True):
            self._linear_logits += coefficient.repeat(np.diff(choices.offsets)) * feature
        self.tree_scores = np.zeros(len(choices.counts))
        self._treeless_logits = self._linear_logits
        self._terms: list[_Term] = []
        self._shift = np.zeros(len(choices.features))

    def compute_expected_counts(self, split: ValidationSplit | None, added_logits: Floats | float = 0.0) -> Floats:
        """Return [impression] under the current utilities plus `added_logits`, on each side of `split` if given."""
        logits = self._treeless_logits + self.tree_scores + added_logits
        expected = compute_logit_losses(self._choices.offsets, self.counts, logits)[1]
        return split.separate_counts(expected) if split else expected

    def add_category_effects(self) -> None:
        """Add a term for each category field that helps on held-out items, and fit them on the other items.

        A `category` field of few values is left to the linear model, which tests it on all impressions.
        """
        kinds = self._linear_fit.definition.items
        for field in (name for name in self._linear_fit.fields if kinds[name] != "number"):
            term = self._build_category_term(field)
            is_linear = kinds[field] == "category" and len(term.keys) <= MAX_LINEAR_CATEGORIES
            if not is_linear and self._add_term(term, self.item_split):
                self.fit_effects(self.item_split.is_training)

    def add_item_effects(self) -> None:
        """Add the term of the item id if it helps on held-out users, and fit all terms on all impressions."""
        offsets, counts = self._choices.offsets, self.counts
        units, unit_indices = index_names(get_randomization_units(self._linear_fit.log.batch))
        user_split = ValidationSplit(units, unit_indices.repeat(np.diff(offsets)), offsets, counts)
        term = _build_term(None, self._item_ids, self._item_indices, np.arange(len(counts) + 1))
        if self._terms:
            self._add_joint_term(term, user_split)
        else:
            self._add_term(term, user_split)
        self.fit_effects()

    def fit_effects(self, included: Bools | None = None) -> None:
        """Fit the effects on the `included` or all impressions, by L-BFGS.

        The linear coefficients are shifted with them, since a score may be a proxy of an item's effect.
        """
        if not self._terms:
            return
        offsets, features, counts = self._choices.offsets, self._choices.features, self.counts
        fixed_logits = self.tree_scores
        if included is not None:
            counts, fixed_logits = counts * included, np.where(included, fixed_logits, _EXCLUDED_LOGIT)
        # With this linear penalty, the shift is 0 without effects, so the coefficients keep their own shrinkage.
        penalty_slope = features @ (
            counts - compute_logit_losses(offsets, counts, self._linear_logits + fixed_logits)[1]
        )
        expected = compute_logit_losses(offsets, counts, self._treeless_logits + fixed_logits)[1]
        bounds = np.cumsum([len(features), *(len(term.keys) for term in self._terms)])
        precision = np.repeat([_SHIFT_PRECISION, *(1 / term.variance for term in self._terms)], np.diff([0, *bounds]))
        curvatures = [[row**2 @ expected for row in features], *(expected @ term.design for term in self._terms)]
        scales = (np.concatenate(curvatures) + precision) ** -0.5  # a diagonal preconditioner

        def compute_objective(point: Floats) -> tuple[float, Floats]:
            parameters = point * scales
            self._set_parameters(parameters, bounds)
            losses, expected = compute_logit_losses(offsets, counts, self._treeless_logits + fixed_logits)
            errors = expected - counts
            gradient = [features @ errors + penalty_slope, *(errors @ term.design for term in self._terms)]
            penalty = precision @ parameters**2 / 2 + penalty_slope @ self._shift
            return losses.sum() + penalty, (np.concatenate(gradient) + precision * parameters) * scales

        start = np.concatenate([self._shift, *(term.effects for term in self._terms)]) / scales
        result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=_OPTIMIZER_OPTIONS)
        self._set_parameters(result.x * scales, bounds)

    def finish_fit(self) -> list[Effects]:
        """Update the linear fit with the other terms, and return the effects that add the most likelihood."""
        self._linear_fit.coefficients = self._linear_fit.coefficients + self._shift
        self._choices.base_logits = self._add_effects(self.tree_scores)
        expected, tables = self.compute_expected_counts(None), []
        field_count = sum(term.field is not None for term in self._terms)
        for term in self._terms:
            max_count = MAX_CATEGORY_EFFECTS // field_count if term.field else MAX_ITEM_EFFECTS
            gains = (expected @ term.design) * (term.effects + np.expm1(-term.effects))
            indices = np.sort(np.argsort(-gains, kind="stable")[:max_count])
            indices = indices[abs(term.effects[indices]) >= _MIN_EFFECT]
            values, keys = term.effects[indices].round(4).tolist(), [term.keys[index] for index in indices.tolist()]
            tables.append(Effects(values, field=term.field, codes=keys) if term.field else Effects(values, keys))
        return tables

    def _add_joint_term(self, term: _Term, split: ValidationSplit) -> None:
        """Do as `_add_term`, but fit all terms again for each variance, so that `term` can displace the others."""
        self.fit_effects(split.is_training)  # else they have memorized held-out outcomes
        baseline_losses = best_losses = split.compute_losses(self.compute_expected_counts(split))
        self._terms.append(term)
        best_variance = 0.0
        for term.variance in _JOINT_VARIANCES.tolist():
            self.fit_effects(split.is_training)
            losses = split.compute_losses(self.compute_expected_counts(split))
            if losses.sum() >= best_losses.sum():
                break
            best_variance, best_losses = term.variance, losses
        term.variance = best_variance
        if not is_significant_reduction(baseline_losses, best_losses):
            self._terms.pop()

    def _add_effects(self, logits: Floats) -> Floats:
        return sum((term.design @ term.effects for term in self._terms), logits)

    def _set_parameters(self, parameters: Floats, bounds: Ints) -> None:
        self._shift, *effects = np.split(parameters, bounds[:-1])
        for term, term_effects in zip(self._terms, effects, strict=True):
            term.effects = term_effects
        self._treeless_logits = self._add_effects(self._linear_logits + self._shift @ self._choices.features)

    def _build_category_term(self, field: str) -> _Term:
        lists = get_category_lists(self._linear_fit.definition, self._linear_fit.log.batch, field)[self._shown]
        present = ~np.isnan(lists.codes)
        codes = lists.codes[present]
        distinct, offsets = np.unique(codes), np.append(0, np.cumsum(present))[lists.offsets]
        return _build_term(field, distinct.tolist(), np.searchsorted(distinct, codes), offsets)

    def _add_term(self, term: _Term, split: ValidationSplit) -> bool:
        """Add `term` with the prior variance that validates best, if it helps significantly. Returns whether it does.

        Each variance is tried with the shrunk log ratios of observed to expected counts, scaled by a Newton step.
        """
        starts, expected = self._choices.offsets[:-1], self.compute_expected_counts(split)
        baseline_losses = best_losses = split.compute_losses(expected)
        counts, expected = self.counts * split.is_training, expected * split.is_training
        score, curvature = (counts - expected) @ term.design, expected @ term.design
        totals = np.maximum(np.add.reduceat(expected, starts), 1e-300)
        for variance in _VARIANCES.tolist():
            effects = np.log1p(score / (curvature + 1 / variance))
            change = term.design @ effects
            means = np.add.reduceat(expected * change, starts) / totals
            second_derivative = expected @ change**2 - totals @ means**2 + effects @ effects / variance
            step = min(score @ effects / max(second_derivative, 1e-300), 1.0)
            losses = split.compute_losses(self.compute_expected_counts(split, step * change))
            if losses.sum() >= best_losses.sum():
                break
            term.variance, term.effects, best_losses = variance, step * effects, losses
        if is_significant := is_significant_reduction(baseline_losses, best_losses):
            self._terms.append(term)
        return is_significant


def _build_term(field: str | None, keys: list[Any], key_indices: Ints, offsets: Ints) -> _Term:
    """Return the term in which impression `i` has the keys `key_indices[offsets[i]:offsets[i + 1]]`."""
    entries = np.ones(len(key_indices)), key_indices.astype(np.int32), offsets.astype(np.int32)
    return _Term(field, keys, csr_array(entries, shape=(len(offsets) - 1, len(keys))), np.zeros(len(keys)))
