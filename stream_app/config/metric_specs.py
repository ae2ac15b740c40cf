"""The metric kinds. A new kind is one row of `METRIC_SPECS`.

If no aggregation fits, it also needs a member of `Aggregation`, and its branch in `ranking/metrics.py`.
"""

from enum import IntEnum, auto
from typing import NamedTuple


class Aggregation(IntEnum):
    """How a metric combines one value per item over a ranking's top k."""

    DISCOUNTED_SUM = 0  # of relevance, times the item's `field` if the metric has one
    WEIGHTED_MEAN = auto()  # of the field's values that are present, weighted by the discount
    KENDALL_TAU = auto()  # between the ranking and the order by the field
    GROUP_SQUARE_ROOTS = auto()  # the sum, over the field's groups, of the square root of the group's item count
    AVERAGE_PRECISION = auto()
    FIRST_RELEVANT = auto()  # the discount of the first relevant item


class Discount(IntEnum):
    """The weight of position p, from 1."""

    LOGARITHMIC = 0  # 1 / log2(1 + p)
    RECIPROCAL = auto()  # 1 / p
    EXAMINATION = auto()  # the examination probability; 1 on observed outcomes, which already include it


class MetricSpec(NamedTuple):
    """Everything that validation, the simulator, lift and reports know of one metric kind."""

    description: str  # a format string over `field`, `outcome`, `best` and `top_k`
    aggregation: Aggregation  # on predicted or IPS-weighted relevance, in which it must be linear
    naive_aggregation: Aggregation | None = None  # on observed outcomes, if it differs
    discount: Discount = Discount.LOGARITHMIC
    required_keys: tuple[str, ...] = ()
    optional_keys: tuple[str, ...] = ()
    needs_outcomes: bool = False
    normalized: bool = False  # divided by the ideal order's value in each search, as NDCG is
    binary_relevance: bool = False  # on observed outcomes, any positive gain counts as 1
    winsorized: bool = False  # sums a field's raw values, which are therefore clipped to bounds fixed in training
    stakeholder: str = "customers"  # the default group in reports
    per_searches: int = 1  # reports show the total over this many searches
    is_correlation: bool = False  # lies in [-1, 1], so a change in percent has no meaning

    @property
    def in_field_units(self) -> bool:
        """Whether the metric is a mean of its field, negated under `best = "low"`."""
        return self.aggregation == Aggregation.WEIGHTED_MEAN

    @property
    def groups_items(self) -> bool:
        """Whether the metric depends only on which items are in the top k, and on their groups."""
        return self.aggregation == Aggregation.GROUP_SQUARE_ROOTS

    @property
    def sums_amounts(self) -> bool:
        """Whether the metric adds up an amount, such as a margin, for each outcome."""
        return self.needs_outcomes and "field" in self.required_keys


METRIC_SPECS = {
    "ndcg": MetricSpec(
        "NDCG: how high the items with outcomes are ranked",
        Aggregation.DISCOUNTED_SUM,
        needs_outcomes=True,
        normalized=True,
    ),
    "map": MetricSpec(
        "mean average precision",
        Aggregation.DISCOUNTED_SUM,
        Aggregation.AVERAGE_PRECISION,
        Discount.RECIPROCAL,
        needs_outcomes=True,
        normalized=True,
        binary_relevance=True,
    ),
    "mrr": MetricSpec(
        "mean reciprocal rank",
        Aggregation.DISCOUNTED_SUM,
        Aggregation.FIRST_RELEVANT,
        Discount.RECIPROCAL,
        needs_outcomes=True,
        normalized=True,
    ),
    "kendall": MetricSpec(
        "agreement with the order by {best}est {field} (τ)",
        Aggregation.KENDALL_TAU,
        required_keys=("field",),
        optional_keys=("best",),
        is_correlation=True,
    ),
    "average": MetricSpec(
        "average {field} in the top {top_k}",
        Aggregation.WEIGHTED_MEAN,
        required_keys=("field",),
        optional_keys=("best",),
        winsorized=True,
    ),
    "rate": MetricSpec(
        "“{outcome}” per 100 searches",
        Aggregation.DISCOUNTED_SUM,
        discount=Discount.EXAMINATION,
        required_keys=("outcome",),
        needs_outcomes=True,
        per_searches=100,
    ),
    "value": MetricSpec(
        "{field} earned per search, counted at “{outcome}”",
        Aggregation.DISCOUNTED_SUM,
        discount=Discount.EXAMINATION,
        required_keys=("field", "outcome"),
        needs_outcomes=True,
        winsorized=True,
        stakeholder="system",
    ),
    "fairness": MetricSpec(
        "how evenly the top {top_k} is shared by {field}",
        Aggregation.GROUP_SQUARE_ROOTS,
        required_keys=("field",),
        optional_keys=("bins",),
        stakeholder="providers",
    ),
}
