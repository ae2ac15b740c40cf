"""Variants of a definition with one rule removed, to measure what each rule costs."""

from collections.abc import Iterator

from msgspec.structs import replace

from stream_app.config.definition import Definition


def iter_rule_variants(definition: Definition) -> Iterator[tuple[str, Definition]]:
    """Yield each rule's description, and `definition` without that rule."""
    rules = definition.rules
    if definition.pinned:
        yield f"keep {definition.pinned} items in position", replace(definition, pinned=None)
    for index, demotion in enumerate(rules.demote):
        value = str(demotion.equals).lower() if isinstance(demotion.equals, bool) else demotion.equals
        remaining = replace(rules, demote=rules.demote[:index] + rules.demote[index + 1 :])
        yield f"demote where {demotion.field} is {value}", replace(definition, rules=remaining)
    for index, cap in enumerate(rules.caps):
        remaining = replace(rules, caps=rules.caps[:index] + rules.caps[index + 1 :])
        description = f"at most {cap.max} per {cap.field} in the top {cap.top_k or definition.top_k}"
        yield description, replace(definition, rules=remaining)
    if rules.max_move is not None:
        yield f"move at most {rules.max_move} positions", replace(definition, rules=replace(rules, max_move=None))
