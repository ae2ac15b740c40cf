"""An item's explanation as prose for its supplier. It names fields, but no other item and none of its values."""

from collections.abc import Mapping, Sequence

from stream_app.config.definition import CapRule, Definition, DemotionRule
from stream_app.messages.rankings import Arm
from stream_app.ranking.relevance_model import HISTORY_LABEL, ITEM_EFFECT_LABEL
from stream_app.ranking.steering import STEERING_PREFIX
lazy from stream_app.ranking.explanation import Factor, ItemExplanation, RuleEffect

_MAX_REASONS = 3
_MIN_REASON_FRACTION = 0.15  # of the strongest factor's effect
_ARM_SENTENCES = {
    Arm.OFF: "Re-ranking was off, so the search engine's order was kept.",
    Arm.SKIPPED: "This kind of search is not re-ranked, so the search engine's order was kept.",
    Arm.EXPLORE: "This search was one of a few whose order is varied at random, to measure the effect of position.",
}
_INPUT_PHRASES = {ITEM_EFFECT_LABEL: "past results", HISTORY_LABEL: "the user's earlier choices"}


def describe_explanation(
    definition: Definition,
    explanation: ItemExplanation,
    arm: Arm,
    item_count: int,
    weights: Mapping[str, float],
    rule_configs: Sequence[DemotionRule | CapRule | None],
) -> str:
    """Return `explanation` as sentences. `weights` served the search; `rule_configs` matches `explanation.rules`."""
    move = explanation.default_position - explanation.position
    sentence = f"Ranked at position {explanation.position} of {item_count}"
    if arm in (Arm.OFF, Arm.SKIPPED):
        return f"{sentence}. {_ARM_SENTENCES[arm]}"
    comparison = f"{_describe_move(move)} from position {explanation.default_position} in" if move else "as in"
    sentences = [f"{sentence}, {comparison} the default ranking."]
    if arm in _ARM_SENTENCES:
        sentences.append(_ARM_SENTENCES[arm])
    if explanation.factors:
        min_effect = _MIN_REASON_FRACTION * abs(explanation.factors[0].effect)
        factors = [factor for factor in explanation.factors if abs(factor.effect) >= min_effect]
        reasons: dict[str, str] = {}
        for factor in factors:
            reasons.setdefault(*_describe_factor(definition, factor, weights, move > 0))
        subject = "Compared with the items that it passed" if move > 0 else "Compared with the items that passed it"
        first, *others = list(reasons.values())[:_MAX_REASONS]
        if all(reason.startswith("had ") for reason in (first, *others)):
            others = [reason.removeprefix("had ") for reason in others]
        sentences.append(f"{subject}, it {_join_phrases([first, *others])}.")
    own_rules = [pair for pair in zip(explanation.rules, rule_configs, strict=True) if pair[0].applies_to_item]
    sentences += [_describe_rule(definition, effect, config, explanation.position) for effect, config in own_rules]
    if not own_rules and explanation.rules:
        positions = [effect.position_without for effect in explanation.rules]
        farthest = max(positions, key=lambda position: abs(position - explanation.position))
        sentences.append(f"Without a rule that applies to other items, it would be at position {farthest}.")
    return " ".join(sentences)


def _describe_move(move: int) -> str:
    return f"{'up' if move > 0 else 'down'} {abs(move)}"


def _join_phrases(phrases: Sequence[str]) -> str:
    return phrases[0] if len(phrases) == 1 else f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def _describe_field(name: str) -> str:
    if (field := name.removeprefix(f"{HISTORY_LABEL}: ")) != name:
        return f"the {_describe_field(field)} of the user's earlier choices"
    return _INPUT_PHRASES.get(name, name.replace("_", " "))


def _describe_factor(
    definition: Definition, factor: Factor, weights: Mapping[str, float], rose: bool
) -> tuple[str, str]:
    """Return a key that factors with the same meaning share, and a verb phrase whose subject is the item."""
    fields = [_describe_field(name) for name in factor.fields]
    if adjustment := definition.adjustments.get(factor.term):
        name = fields[0] if fields else "rank from the search engine"
        weight_rose = weights[factor.term] > adjustment.weight
        emphasis = "more" if abs(weights[factor.term]) > abs(adjustment.weight) else "less"
        return name, f"had {'higher' if rose == weight_rose else 'lower'} {name} (which counted {emphasis} here)"
    metric = definition.metrics[factor.term.removeprefix(STEERING_PREFIX)]
    if metric.needs_outcomes:
        inputs = [field if field.startswith("the ") else f"its {field}" for field in fields]
        cause = f" (mainly because of {_join_phrases(inputs)})" if inputs else ""
        if metric.spec.sums_amounts and metric.field:
            amount = _describe_field(metric.field)
            return amount, f"was expected to earn {'more' if rose else 'less'} {amount}{cause}"
        return "", f"was predicted to be {'more' if rose else 'less'} relevant to this search{cause}"
    if not fields:
        return factor.term, f"did {'more' if rose else 'less'} for {factor.term.removeprefix(STEERING_PREFIX)}"
    if metric.spec.groups_items:
        return fields[0], f"added {'more' if rose else 'less'} variety in {fields[0]}"
    return fields[0], f"had {'higher' if rose == (metric.sign > 0) else 'lower'} {fields[0]}"


def _describe_rule(
    definition: Definition, effect: RuleEffect, config: DemotionRule | CapRule | None, position: int
) -> str:
    if isinstance(config, DemotionRule):
        value = str(config.equals).lower() if isinstance(config.equals, bool) else config.equals
        verb = "include" if definition.items[config.field] == "categories" else "is"
        sentence = f"Items whose {config.field} {verb} {value} are ranked below all others"
    elif isinstance(config, CapRule):
        items, top_k = f"{config.max} item{'s' * (config.max > 1)}", config.top_k or definition.top_k
        sentence = f"The top {top_k} may have at most {items} of one {_describe_field(config.field)}"
    elif effect.rule == "max_move":
        sentence = f"No item may move by more than {definition.rules.max_move} from its default position"
    elif effect.rule == "pinned":
        sentence = "It is pinned to its position"
    else:
        sentence = "It keeps the position that it had on an earlier page"
    if effect.position_without == position:
        return f"{sentence}."
    return f"{sentence}; otherwise it would be at position {effect.position_without}."
