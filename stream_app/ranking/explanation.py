"""Why each item of a search has its position: the score terms and the rules that moved it."""

from dataclasses import replace as replace_fields
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import CapRule, Definition, DemotionRule
from stream_app.messages.rankings import Arm
from stream_app.ranking.constraints import FREE
from stream_app.ranking.explanation_text import describe_explanation
from stream_app.ranking.model import Model
from stream_app.ranking.rules import find_previous_positions
from stream_app.ranking.scoring import ScoredBatch, Scorer
from stream_app.ranking.steering import STEERING_PREFIX
from stream_app.ranking.weight_selector import WeightSelector

MAX_LISTED_ITEMS = 10
_MAX_RIVALS = 100  # more are sampled evenly
_MAX_RELEVANCE_INPUTS = 2
_MIN_INPUT_FRACTION = 0.25  # of the strongest relevance input, for another one to be named


class Factor(Struct):
    """One score term's part in an item's move."""

    term: str
    # What the term added to the item's lead over the items it swapped with, against default weights. Negative: down.
    effect: float
    fields: list[str]  # the fields that the term reads; for predicted relevance, the inputs that mattered most


class RuleEffect(Struct):
    """A rule that applies to an item, or that moved it by applying to others."""

    rule: str  # `previous_items`, `pinned`, `demote`, `caps` or `max_move`
    field: str | None
    applies_to_item: bool
    position_without: int  # the item's position under the same scores and all other rules


class ItemExplanation(Struct):
    """Positions count from 1. The default position is the item's under default weights and the rules."""

    item_id: str
    position: int
    default_position: int
    arrival_position: int
    passed_by: list[str]  # the first MAX_LISTED_ITEMS items that are above it, and below it by default
    passed: list[str]  # the reverse
    factors: list[Factor]  # in the direction of the move, strongest first
    rules: list[RuleEffect]
    text: str = ""


class RuleVariant(NamedTuple):
    rule: str
    config: DemotionRule | CapRule | None
    field: str | None
    scorer: Scorer  # for the definition without this rule


class _TermTable(NamedTuple):
    names: list[str]
    products: Floats  # [term, item]: weight × term
    changes: dict[str, float]  # by policy metric
    relevance_inputs: dict[str, Floats]  # by input: its term [item] of log relevance


class Explainer:
    """Explains the rankings of one ranker, whose scorers, model and selector it shares."""

    def __init__(
        self,
        definition: Definition,
        scorer: Scorer,
        model_scorer: Scorer,
        model: Model | None,
        selector: WeightSelector | None,
    ) -> None:
        self._definition, self._scorer, self._model_scorer = definition, scorer, model_scorer
        self._model, self._selector = model, selector

    def explain_search(
        self, batch: Batch, arm: Arm, candidate: int | None, order: Ints, ranked_scores: Floats
    ) -> dict[str, Any]:
        """Return `terms`, `changes` and `explanations` for `batch`, which is one search.

        It was served `order` in `arm`, with `ranked_scores` in that order, by the model's `candidate` if there is one.
        """
        scored, scores = self._scorer.score(batch), np.empty(len(order))
        scores[order] = ranked_scores
        default_products = scored.adjustments * self._scorer.weights.T
        if candidate is not None:
            table = self._compute_model_terms(batch, candidate)
        elif arm in (Arm.EXPLORE, Arm.OFF, Arm.SKIPPED):
            table = _TermTable([], default_products[:0], {}, {})
        else:
            table = _TermTable(list(self._definition.adjustments), default_products, {}, {})
        term_changes = table.products.copy()
        term_changes[: len(default_products)] -= default_products[: len(term_changes)]
        positions, default_positions = batch.get_positions(order), batch.get_positions(scored.order)
        rule_effects = {} if arm in (Arm.OFF, Arm.SKIPPED) else self._find_rule_effects(scored, scores, positions)
        explanations, ranked_default_positions = [], default_positions[order]
        for index, item in enumerate(order.tolist()):
            passed_by = order[:index][ranked_default_positions[:index] > default_positions[item]]
            passed = order[index:][ranked_default_positions[index:] < default_positions[item]]
            direction = int(np.sign(len(passed) - len(passed_by)))
            rivals = passed if direction > 0 else passed_by
            rivals = rivals[direction * (scores[item] - scores[rivals]) > 0]  # the others swapped because of a rule
            rivals = rivals[:: 1 + len(rivals) // _MAX_RIVALS]
            explanation = ItemExplanation(
                batch.item_ids[item],
                index + 1,
                int(default_positions[item]),
                item + 1,
                batch.item_ids[passed_by[:MAX_LISTED_ITEMS]].tolist(),
                batch.item_ids[passed[:MAX_LISTED_ITEMS]].tolist(),
                self._find_factors(batch, table, term_changes, item, rivals, direction) if len(rivals) else [],
                [effect for effect, _ in rule_effects.get(item, ())],
            )
            weights = self._model.candidates[candidate] if self._model and candidate is not None else []
            explanation.text = describe_explanation(
                self._definition,
                explanation,
                arm,
                len(order),
                dict(zip(table.names, weights, strict=False)),
                [config for _, config in rule_effects.get(item, ())],
            )
            explanations.append(explanation)
        return {
            "terms": [dict(zip(table.names, row, strict=True)) for row in (table.products.T[order] + 0.0).tolist()],
            "changes": table.changes,
            "explanations": msgspec.to_builtins(explanations),
        }

    def _compute_model_terms(self, batch: Batch, candidate: int) -> _TermTable:
        assert self._model and self._selector
        scored = self._model_scorer.drop_previous_items(self._model_scorer.score(batch))
        _, terms, metric_values = self._selector.select_weights(scored)
        weights, mirrored_terms = (
            self._selector.candidates.weights[candidate, :, None],
            scored.constraints.mirrored_terms,
        )
        products = terms * weights
        if count := len(mirrored_terms):
            products[:count] = np.minimum(products[:count], mirrored_terms * weights[:count])
        if metric_values is None:
            return _TermTable(self._model.terms, products, {}, {})
        deltas = np.nan_to_num(metric_values[0, :, candidate] - metric_values[0, :, 0]).tolist()
        changes, predictor = (
            dict(zip(self._definition.policy_metrics, deltas, strict=True)),
            self._selector.builder.predictor,
        )
        return _TermTable(
            self._model.terms, products, changes, predictor.compute_contributions(scored) if predictor else {}
        )

    def _find_factors(
        self, batch: Batch, table: _TermTable, term_changes: Floats, item: int, rivals: Ints, direction: int
    ) -> list[Factor]:
        effects = term_changes[:, item] - term_changes[:, rivals].mean(axis=1)
        return [
            Factor(
                table.names[term], float(effects[term]), self._list_fields(batch, table, term, item, rivals, direction)
            )
            for term in np.argsort(-direction * effects, kind="stable").tolist()
            if direction * effects[term] > 1e-12
        ]

    def _list_fields(
        self, batch: Batch, table: _TermTable, term: int, item: int, rivals: Ints, direction: int
    ) -> list[str]:
        if adjustment := self._definition.adjustments.get(table.names[term]):
            return [adjustment.field] if adjustment.field else []
        metric = self._definition.metrics[table.names[term].removeprefix(STEERING_PREFIX)]
        if not metric.needs_outcomes:
            return [metric.field] if metric.field else []
        inputs = dict(table.relevance_inputs)
        if metric.field:  # the term grows with relevance times this amount, so their logarithms are comparable
            amounts = np.fmax(batch.items[list(self._definition.items).index(metric.field)], 1e-9)
            inputs[metric.field] = inputs.get(metric.field, 0.0) + np.log(amounts)
        leads = {name: direction * (values[item] - values[rivals].mean()) for name, values in inputs.items()}
        min_lead = max(1e-12, _MIN_INPUT_FRACTION * max(leads.values(), default=0))
        strongest = sorted(leads, key=leads.__getitem__, reverse=True)[:_MAX_RELEVANCE_INPUTS]
        return [name for name in strongest if leads[name] >= min_lead]

    def _find_rule_effects(
        self, scored: ScoredBatch, scores: Floats, positions: Any
    ) -> dict[int, list[tuple[RuleEffect, DemotionRule | CapRule | None]]]:
        """Rank by the same `scores` without each rule in turn, and return the effects by item."""
        effects: dict[int, list[tuple[RuleEffect, DemotionRule | CapRule | None]]] = {}
        for variant in self._rule_variants:
            batch = scored.batch
            if variant.rule == "previous_items":
                batch = replace_fields(batch, previous_item_ids=None)
            positions_without = batch.get_positions(variant.scorer.score(batch).rank_by(scores))
            applies = self._find_affected_items(variant, scored, positions, positions_without)
            for item in np.flatnonzero(applies | (positions != positions_without)).tolist():
                effect = RuleEffect(variant.rule, variant.field, bool(applies[item]), int(positions_without[item]))
                effects.setdefault(item, []).append((effect, variant.config))
        return effects

    def _find_affected_items(
        self, variant: RuleVariant, scored: ScoredBatch, positions: Any, positions_without: Any
    ) -> Bools:
        """Return [item]: whether the rule is about the item itself."""
        batch, rules, config = scored.batch, self._scorer.rules, variant.config
        affected: Bools
        if isinstance(config, DemotionRule):
            affected = rules.find_demoted_items(batch, config)
        elif isinstance(config, CapRule):
            values, top_k = batch.items[list(self._definition.items).index(config.field)], config.top_k
            top_k = top_k or self._definition.top_k
            is_group_full = (values[:, None] == values[positions <= top_k]).sum(axis=1) >= config.max
            affected = is_group_full & (positions_without <= top_k) & (positions > top_k)
        elif variant.rule == "max_move":
            unlimited_moves = np.abs(positions_without - batch.get_positions(scored.order))
            affected = (unlimited_moves > self._definition.rules.max_move) & (positions != positions_without)
        elif variant.rule == "pinned":
            affected = rules.find_pinned_items(batch)
        else:
            affected = find_previous_positions(batch) != FREE
        return affected

    @cached_property
    def _rule_variants(self) -> list[RuleVariant]:
        definition, rules = self._definition, self._definition.rules

        def create_scorer(**changed_rules: Any) -> Scorer:
            return Scorer(replace(definition, rules=replace(rules, **changed_rules)), ())

        variants = [RuleVariant("previous_items", None, None, create_scorer())]
        if definition.pinned:
            variants.append(
                RuleVariant("pinned", None, definition.pinned, Scorer(replace(definition, pinned=None), ()))
            )
        for key in ("demote", "caps"):
            for config in dict.fromkeys(configs := getattr(rules, key)):
                others = tuple(other for other in configs if other != config)
                variants.append(RuleVariant(key, config, config.field, create_scorer(**{key: others})))
        if rules.max_move is not None:
            variants.append(RuleVariant("max_move", None, None, create_scorer(max_move=None)))
        return variants
