"""The result of the promotion gate. It is stored with the model."""

from msgspec import Struct, field

_SOURCE_DESCRIPTIONS = {
    "randomized": "measured on randomized traffic",
    "declared": "declared in the definition",
    "score": "estimated from the score that reproduces the logged order",
    "bounded": "not measured, so every interval covers this whole range",
}


class MetricDelta(Struct, frozen=True, kw_only=True):
    """One metric's mean change against default weights, with its 95% confidence interval, in the metric's units.

    Higher is better, so an `average` whose `best` is low is negated. The interval of an `estimated` metric includes
    the uncertainty of position bias.
    """

    metric: str
    basis: str  # `exact`; `estimated`, corrected for position bias; or `plain`, on the outcomes as logged
    default: float  # the mean under default weights
    deviation: float  # the standard deviation over searches under default weights
    change: float
    low: float
    high: float

    def to_percent(self, amount: float | None = None) -> float | None:
        """Return `amount`, by default `change`, in % of `default`. None if `default` is 0."""
        return 100 * (self.change if amount is None else amount) / abs(self.default) if self.default else None

    @property
    def gain(self) -> float:
        """The change in % of the standard deviation."""
        return 100 * self.change / self.deviation if self.deviation else 0.0


class PositionBiasSummary(Struct, frozen=True, kw_only=True):
    """The exponent η of an examination probability of position^−η. For another curve, the best-fitting exponent."""

    source: str  # `randomized`, `declared`, `score` or `bounded`
    exponent: float
    low: float  # a 95% confidence interval; for `bounded`, the bounds
    high: float

    def describe(self) -> str:
        """Return a phrase such as `exponent 0.35 (0.29 to 0.41), measured on randomized traffic`."""
        interval = f"{self.low:.2f} to {self.high:.2f}"
        figures = {"bounded": interval, "declared": f"{self.exponent:.2f}"}
        value = figures.get(self.source, f"{self.exponent:.2f} ({interval})")
        return f"exponent {value}, {_SOURCE_DESCRIPTIONS[self.source]}"


class GateResult(Struct, frozen=True, kw_only=True):
    """The gate's decision. `deltas` has each metric of the definition, then naive NDCG as `plain ndcg`."""

    status: str  # `promoted`, `rejected` or `inconclusive`
    reason: str
    search_count: int = field(name="searches")  # the size of the holdout set
    required_searches: int | None = field(default=None, name="needed")  # if inconclusive: the log size that decides
    deltas: list[MetricDelta] = field(default_factory=list, name="changes")
    position_bias: PositionBiasSummary | None = None  # None in a model of format 1
    needs_exploration: bool = False  # inconclusive, and position bias is not measured precisely enough
