"""The definition: what is ranked, by which metrics, under which policies."""

import hashlib
import re
from collections.abc import Collection
from functools import cache, cached_property
from typing import Annotated, Any, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stream_app.config.metric_specs import METRIC_SPECS, MetricSpec
from stream_app.errors import DefinitionError

METHODS = ("simulation", "classifier")
MAX_TOP_K = 200
MAX_BINS = 1000
DEFAULT_OUTCOME_FLOOR = "-2%"
SEARCH_PATHS = ("search_id", "timestamp", "user_id", "items", "id")
OUTCOME_PATHS = ("outcome_search_id", "item_id", "outcome_type", "shown", "offset")
LOG_COLUMNS = ("search_id", "item_id", "user_id", "timestamp", "position", "arrival")

_FORMAT_1_METRIC_KEYS = ("kind", "field", "best", "bins", "outcome", "top_k", "stakeholder")
_FORMAT_1_ADJUSTMENT_KEYS = ("kind", "field", "transform", "weight", "range")
_NUMBER = r"[-+]?\d*\.?\d+"
_get_struct_fields = cache(msgspec.structs.fields)  # each call evaluates the annotations

type TopK = Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
type Finite = Annotated[float, Meta(ge=-1e15, le=1e15)]
type Positive = Annotated[float, Meta(gt=0, le=1e15)]
type BinCount = Annotated[int, Meta(ge=2, le=MAX_BINS)]
type BinEdges = Annotated[list[Finite], Meta(min_length=1, max_length=MAX_BINS)]
type FieldValue = bool | int | float | str


class Adjustment(Struct, frozen=True, kw_only=True):
    """One term of the score. With a `range`, the model chooses its weight for each search."""

    kind: str = "field"
    field: str | None = None
    transform: str | None = None
    weight: Finite = 1.0
    range: tuple[Finite, Finite] | None = None


class Metric(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A measure of a ranking's top k. Higher is always better."""

    kind: str
    field: str | None = None
    best: str | None = None
    bins: BinCount | BinEdges | None = None
    outcome: str | None = None
    top_k: TopK | None = None
    stakeholder: str | None = None

    @property
    def spec(self) -> MetricSpec:
        return METRIC_SPECS[self.kind]

    @property
    def needs_outcomes(self) -> bool:
        return self.spec.needs_outcomes

    @property
    def sign(self) -> float:
        return -1.0 if self.best == "low" else 1.0


class Policy(Struct, frozen=True, kw_only=True):
    """The objectives, which must rise, and the floors of other metrics."""

    improve: list[str] | dict[str, Positive]
    floors: dict[str, Finite | str] = {}


class Floor(NamedTuple):
    """A lower bound on a metric: on its change against default weights or, if `is_level`, on its mean."""

    amount: float
    relative: bool  # `amount` is a fraction of the mean under default weights
    is_level: bool = False
    negated: bool = False  # written with `<=`, for a metric that is the negative of its field's average

    @classmethod
    def parse(cls, value: float | str) -> Self:
        """Parse a number, `"-1%"`, `">= 0.1"` or `"<= 120"`. Raises ValueError for other text."""
        if not isinstance(value, str):
            return cls(value, False)
        if match := re.fullmatch(rf"({_NUMBER}) ?%", value):
            return cls(float(match[1]) / 100, True)
        if match := re.fullmatch(rf"([<>])= *({_NUMBER}) ?(%?)", value):
            level, negated = float(match[2]) / (100 if match[3] else 1), match[1] == "<"
            return cls(-level if negated else level, False, True, negated)
        raise ValueError(value)

    def get_min_change(self, default: float) -> float:
        """Return the smallest change allowed, in the metric's units, given its mean under `default` weights."""
        if self.is_level:
            return self.amount - default
        return self.amount * abs(default) if self.relative else self.amount

    def __str__(self) -> str:
        if self.is_level:
            return f"<= {-self.amount:g}" if self.negated else f">= {self.amount:g}"
        return f"{self.amount * 100:g}%" if self.relative else f"{self.amount:g}"


class PositionBiasConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`[position_bias]`: the log column that flags randomized searches, or an exponent that the user has measured."""

    randomized: str | None = None
    exponent: Annotated[float, Meta(ge=0, le=5)] | None = None


class FieldSelection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`[catalog]` or `[history]`: the item fields that the feature applies to."""

    fields: tuple[str, ...] = ()


class DemotionRule(Struct, frozen=True, kw_only=True):
    """Items whose `field` has the value `equals` rank below all other items."""

    field: str
    equals: FieldValue


class CapRule(Struct, frozen=True, kw_only=True):
    """At most `max` items with one value of `field` are in the first `top_k` positions; by default, the top k."""

    field: str
    max: Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
    top_k: TopK | None = None


class Rules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`[rules]`: hard constraints on every ranking."""

    demote: tuple[DemotionRule, ...] = ()
    caps: tuple[CapRule, ...] = ()
    max_move: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None


class Route(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Searches whose context matches every key of `when` are served by `policy`, or skipped."""

    when: dict[str, FieldValue | list[FieldValue]]
    policy: str | None = None
    skip: bool = False


class Definition(Struct, frozen=True, kw_only=True, dict=True):
    """A validated definition. `definition_loader` creates them."""

    name: str = "juggler"
    top_k: TopK = 30
    policy: str = ""
    method: str = "simulation"
    steering: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    pinned: str | None = None
    attribution_days: Annotated[float, Meta(gt=0, le=3650)] = 7.0
    context: dict[str, str] = {}
    items: dict[str, str] = {}
    outcomes: dict[str, Annotated[float, Meta(ge=0, le=1e15)]] = {}
    adjustments: dict[str, Adjustment] = {}
    metrics: dict[str, Metric] = {}
    policies: dict[str, Policy] = {}
    columns: dict[str, str] = {}
    paths: dict[str, str] = {}
    transforms: dict[str, str] = {}
    position_bias: PositionBiasConfig = PositionBiasConfig()
    catalog: FieldSelection = FieldSelection()
    history: FieldSelection = FieldSelection()
    rules: Rules = Rules()
    routes: list[Route] = []

    @cached_property
    def objectives(self) -> dict[str, float]:
        """The metrics that the served policy improves, with their priorities."""
        improve = self.policies[self.policy].improve
        return improve if isinstance(improve, dict) else dict.fromkeys(improve, 1.0)

    @cached_property
    def floors(self) -> dict[str, Floor]:
        """The served policy's floors. A policy without an outcome metric gets a floor on NDCG."""
        floors = dict(self.policies[self.policy].floors)
        if not any(self.metrics[name].needs_outcomes for name in (*self.objectives, *floors)):
            floors[self.ndcg_metric] = DEFAULT_OUTCOME_FLOOR
        return {name: Floor.parse(floor) for name, floor in floors.items()}

    @cached_property
    def guardrail_floors(self) -> dict[str, Floor]:
        """What the gate and the guardrail enforce: `floors`, plus a default for each outcome objective without one."""
        outcome_objectives = [name for name in self.objectives if self.metrics[name].needs_outcomes]
        return dict.fromkeys(outcome_objectives, Floor.parse(DEFAULT_OUTCOME_FLOOR)) | self.floors

    @cached_property
    def policy_metrics(self) -> list[str]:
        """The served policy's objectives, then the other metrics that have a floor."""
        return list({**self.objectives, **self.floors})

    @cached_property
    def ndcg_metric(self) -> str:
        """The name of the first NDCG metric. Every definition has one."""
        return next(name for name, metric in self.metrics.items() if metric.kind == "ndcg")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that serving a model depends on. A key added after format 1 counts only when set."""
        metrics = {
            name: _get_hashed_values(replace(self.metrics[name], stakeholder=None), _FORMAT_1_METRIC_KEYS)
            for name in self.policy_metrics
        }
        adjustments = {
            name: _get_hashed_values(adjustment, _FORMAT_1_ADJUSTMENT_KEYS)
            for name, adjustment in self.adjustments.items()
        }
        floors = {name: floor if floor.is_level else floor[:2] for name, floor in self.floors.items()}
        schema = (self.top_k, self.steering, self.pinned, self.context, self.items, self.outcomes)
        later_sections = msgspec.to_builtins({"history": self.history, "rules": self.rules})
        set_sections = [(key, section) for key, section in later_sections.items() if section]
        content = msgspec.json.encode((schema, adjustments, metrics, self.objectives, floors, *set_sections))
        return hashlib.sha256(content).hexdigest()[:16]

    def with_options(self, *, policy: str | None = None, method: str | None = None) -> Self:
        """Return this definition with another served `policy` or training `method`. Raises DefinitionError."""
        require_choice("policy", policy or self.policy, self.policies)
        require_choice("method", method or self.method, METHODS)
        return replace(self, policy=policy or self.policy, method=method or self.method)


def require_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    """Raise a DefinitionError that names `key` and lists `choices`, unless `value` is one of them."""
    if value not in choices:
        actual = f"is {value!r}" if value else "is missing"
        raise DefinitionError(f"{key} {actual}; the choices are: {', '.join(choices) or '(none declared)'}")


def _get_hashed_values(section: Struct, format_1_keys: tuple[str, ...]) -> list[Any]:
    """Return the values of `format_1_keys`, then a (key, value) pair for each other key that is not at its default."""
    later_keys = sorted(
        (field.encode_name, getattr(section, field.name))
        for field in _get_struct_fields(type(section))
        if field.name not in format_1_keys and getattr(section, field.name) != field.default
    )
    return [*(getattr(section, key) for key in format_1_keys), *later_keys]
