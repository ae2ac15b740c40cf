"""The result of `juggler evaluate`: its JSON, from which the report and the tables are made."""

import msgspec
from msgspec import Struct

from stream_app.ranking.gate_result import GateResult, MetricDelta, PositionBiasSummary
from stream_app.reporting.classifier_analysis import ClassifierAnalysis
from stream_app.reporting.impact_analysis import ImpactAnalysis
from stream_app.reporting.relevance_analysis import RelevanceAnalysis

METHOD_LABELS = {
    "simulation": "simulation",
    "classifier": "classifier",
    "fixed": "best fixed weights",
    "lambdamart": "LambdaMART",
}


class MethodResult(Struct, kw_only=True):
    """One method's result for one policy, against default weights. It is empty if no model could be trained."""

    deltas: dict[str, MetricDelta] = msgspec.field(default_factory=dict, name="changes")  # each metric, then naive NDCG
    averages: dict[str, MetricDelta] = {}  # for each `kendall` metric, its field's average in the top k
    joint_gain: float | None = None
    weights: dict[str, float] | None = None  # of the method `fixed`; over several folds, their mean
    notes: list[str] = []

    @property
    def changes_ranking(self) -> bool:
        return any(delta.low or delta.high for delta in self.deltas.values())


class PolicyResult(Struct):
    objectives: dict[str, float] = msgspec.field(name="goals")
    floors: dict[str, str]
    results: dict[str, MethodResult]  # by method
    classifier_analysis: ClassifierAnalysis | None = msgspec.field(default=None, name="labels")


class TradeOffPoint(Struct):
    """One policy on the trade-off curve."""

    policy: str
    ndcg: MetricDelta
    metric: MetricDelta


class OutcomeTotal(Struct, kw_only=True):
    """Outcomes of one type, or the sum of `field` over them, per 1,000 searches and over the whole list."""

    outcome: str
    field: str | None
    delta: MetricDelta


class SegmentResult(Struct, kw_only=True):
    """The policy's metrics on the searches whose context `field` has `value`."""

    field: str
    value: str
    search_count: int = msgspec.field(name="searches")
    deltas: dict[str, MetricDelta] = msgspec.field(name="changes")


class RuleCost(Struct):
    """The change in each metric when `rule` is added to the same model with all the other rules."""

    rule: str
    deltas: dict[str, MetricDelta] = msgspec.field(name="changes")


class PolicyComparison(Struct, kw_only=True):
    """`gate_result`, `totals`, `impact`, `segments` and `rule_costs` describe `policy`, trained by `method`."""

    name: str
    policy: str
    method: str
    search_count: int = msgspec.field(name="searches")
    training_count: int = msgspec.field(name="trained")  # of one fold
    evaluated_count: int = msgspec.field(name="judged")
    fold_count: int = msgspec.field(name="folds")  # 1 for a holdout set of the newest searches
    period: tuple[float, float] | None  # of the evaluated searches, in epoch seconds
    position_bias: PositionBiasSummary
    gate_result: GateResult | None = msgspec.field(name="verdict")
    totals: list[OutcomeTotal]
    impact: ImpactAnalysis | None
    segments: list[SegmentResult]
    rule_costs: list[RuleCost] = msgspec.field(name="rules")
    defaults: dict[str, float]  # each metric under default weights
    policies: dict[str, PolicyResult]
    baselines: dict[str, MethodResult]  # rankers that ignore the policies
    correlations: list[list[float]]  # between the metrics, over searches under default weights
    trade_off: list[TradeOffPoint]
    relevance_analysis: RelevanceAnalysis = msgspec.field(name="taste")

    @property
    def served_result(self) -> MethodResult:
        return self.policies[self.policy].results[self.method]
