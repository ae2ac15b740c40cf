"""The checks of a definition that its types cannot express: references between sections, and ranges."""

import math

import msgspec

from stream_app.config.definition import (
    LOG_COLUMNS,
    OUTCOME_PATHS,
    SEARCH_PATHS,
    Adjustment,
    Definition,
    Floor,
    Metric,
    Policy,
    Route,
    require_choice,
)
from stream_app.config.metric_specs import METRIC_SPECS
from stream_app.errors import DefinitionError


def validate_definition(definition: Definition) -> None:
    """Raise a DefinitionError that names the first invalid key of `definition`."""
    for section in ("adjustments", "policies"):
        _require_true(bool(getattr(definition, section)), f"[{section}] needs at least one entry")
    _validate_fields(definition)
    _validate_input_mappings(definition)
    for name, adjustment in definition.adjustments.items():
        _validate_adjustment(definition, f"adjustments.{name}", adjustment)
    for name, metric in definition.metrics.items():
        _validate_metric(definition, f"metrics.{name}", metric)
    has_ndcg = any(metric.kind == "ndcg" for metric in definition.metrics.values())
    _require_true(has_ndcg, "metrics.ndcg must be of kind ndcg")
    for name, policy in definition.policies.items():
        _validate_policy(definition, f"policies.{name}", policy)
    _validate_rules(definition)
    for index, route in enumerate(definition.routes):
        _validate_route(definition, f"routes[{index}]", route)
    _require_true(
        definition.position_bias.randomized is None or definition.position_bias.exponent is None,
        "[position_bias] has both randomized and exponent; set one of them",
    )


def _require_true(condition: bool, message: str) -> None:
    if not condition:
        raise DefinitionError(message)


def _list_item_fields(definition: Definition, *kinds: str) -> list[str]:
    return [name for name, kind in definition.items.items() if kind in kinds]


def _validate_fields(definition: Definition) -> None:
    owners = dict.fromkeys((*SEARCH_PATHS, *LOG_COLUMNS), "Juggler itself")
    for section in ("context", "items", "outcomes"):
        for name in getattr(definition, section):
            _require_true(name not in owners, f"{section}.{name}: that name is used by {owners.get(name)}; rename it")
            owners[name] = f"[{section}]"
    for name, kind in definition.context.items():
        require_choice(f"context.{name}", kind, ("number", "category", "date"))
    for name, kind in definition.items.items():
        require_choice(f"items.{name}", kind, ("number", "category", "categories"))
    for section, selection in (("catalog", definition.catalog), ("history", definition.history)):
        for name in selection.fields:
            require_choice(f"an entry of {section}.fields", name, definition.items)
            _require_true(selection.fields.count(name) == 1, f"{section}.fields names {name!r} twice")


def _validate_input_mappings(definition: Definition) -> None:
    fields = (*definition.context, *definition.items)
    for name in definition.columns:
        require_choice("a key of [columns]", name, (*LOG_COLUMNS, *fields, *definition.outcomes))
    for name, path in definition.paths.items():
        require_choice("a key of [paths]", name, (*SEARCH_PATHS, *OUTCOME_PATHS, *fields))
        _require_true(all(path.split(".")), f"paths.{name} is {path!r}; write keys joined by dots, as in hits.hits")
    for name in definition.transforms:
        require_choice("a key of [transforms]", name, ("searches", "outcomes", "catalog"))


def _validate_adjustment(definition: Definition, path: str, adjustment: Adjustment) -> None:
    _require_true(not path.startswith("adjustments.steer."), f"{path}: names that start with steer. are reserved")
    require_choice(f"{path}.kind", adjustment.kind, ("field", "position"))
    if adjustment.kind == "field":
        require_choice(f"{path}.field", adjustment.field, _list_item_fields(definition, "number"))
        if adjustment.transform is not None:
            require_choice(f"{path}.transform", adjustment.transform, ("log", "zscore"))
    else:
        _require_true(not (adjustment.field or adjustment.transform), f"{path}: a position has no field or transform")
    low, high = adjustment.range or (-math.inf, math.inf)
    _require_true(low < high, f"{path}.range must be [low, high], with low below high")
    _require_true(low <= adjustment.weight <= high, f"{path}: the weight {adjustment.weight:g} is outside its range")


def _validate_metric(definition: Definition, path: str, metric: Metric) -> None:
    require_choice(f"{path}.kind", metric.kind, METRIC_SPECS)
    spec = metric.spec
    valid_keys = ("kind", *spec.required_keys, *spec.optional_keys, "top_k", "stakeholder")
    for key in msgspec.to_builtins(metric):
        require_choice(f"a key of {path} ({metric.kind})", key, valid_keys)
    if "field" in spec.required_keys:
        groups_by_value = "bins" in spec.optional_keys and metric.bins is None
        kinds = ("number", "category") if groups_by_value else ("number",)
        require_choice(f"{path}.field", metric.field, _list_item_fields(definition, *kinds))
    if "outcome" in spec.required_keys:
        require_choice(f"{path}.outcome", metric.outcome, definition.outcomes)
    require_choice(f"{path}.best", metric.best or "high", ("high", "low"))
    if isinstance(metric.bins, list):
        _require_true(metric.bins == sorted(set(metric.bins)), f"{path}.bins must be strictly increasing")


def _validate_policy(definition: Definition, path: str, policy: Policy) -> None:
    _require_true(bool(policy.improve), f"{path}.improve names no metric")
    for name in (*policy.improve, *policy.floors):
        require_choice(f"a metric of {path}", name, definition.metrics)
    for name, value in policy.floors.items():
        prefix, metric = f"{path}.floors.{name} is {value!r}", definition.metrics[name]
        try:
            floor = Floor.parse(value)
        except ValueError:
            expected = 'a number, a percentage such as "-1%", or a level such as ">= 0.1"'
            raise DefinitionError(f"{prefix}; write {expected}") from None
        # Only a metric in its field's own units is negated by best = "low".
        is_negated = metric.sign < 0 and metric.spec.winsorized
        operator = "<=" if is_negated else ">="
        _require_true(
            not floor.is_level or floor.negated == is_negated, f"{prefix}; a level of {name} needs {operator}"
        )


def _validate_rules(definition: Definition) -> None:
    scalar_fields = _list_item_fields(definition, "number", "category")
    if definition.pinned:
        require_choice("pinned", definition.pinned, scalar_fields)
    for index, demotion in enumerate(definition.rules.demote):
        require_choice(f"rules.demote[{index}].field", demotion.field, definition.items)
        _require_true(
            definition.items[demotion.field] != "number" or not isinstance(demotion.equals, str),
            f"rules.demote[{index}].equals is {demotion.equals!r}, but {demotion.field} is a number",
        )
    for index, cap in enumerate(definition.rules.caps):
        require_choice(f"rules.caps[{index}].field", cap.field, scalar_fields)


def _validate_route(definition: Definition, path: str, route: Route) -> None:
    _require_true(bool(route.when), f"{path}.when names no context field")
    routable_fields = [name for name, kind in definition.context.items() if kind != "date"]
    for name, values in route.when.items():
        require_choice(f"a key of {path}.when", name, routable_fields)
        _require_true(values != [], f"{path}.when.{name} lists no value")
    _require_true(route.skip != (route.policy is not None), f"{path} needs either a policy or skip = true")
    if route.policy is not None:
        require_choice(f"{path}.policy", route.policy, definition.policies)
