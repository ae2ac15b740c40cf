"""Each metric against a reference implementation of its formula, on rankings from a reference sort."""

import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kendalltau, rankdata
from sklearn.metrics import average_precision_score, ndcg_score

from stream_app.config.metric_specs import METRIC_SPECS, Aggregation, MetricSpec
from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import Candidates, compute_exact_metrics
from stream_app.relevance.observed_outcomes import NaiveMetrics
from tests.support.factories import item_lists, make_batch, make_log, make_small_definition
from tests.support.reference_ranking import rank_by_reference


def get_gain(item):
    return 5 if item["buy"] else int(item["click"])


def compute_dcg(gains, k):
    return sum(gain / math.log2(1 + rank) for rank, gain in enumerate(gains[:k], 1))


def compute_ndcg(ranked, k):
    gains = list(map(get_gain, ranked))
    return compute_dcg(gains, k) / compute_dcg(sorted(gains, reverse=True), k) if any(gains) else math.nan


def compute_average_precision(ranked, k):
    hits = [rank for rank, item in enumerate(ranked, 1) if get_gain(item)]
    return sum(n / rank for n, rank in enumerate(hits, 1) if rank <= k) / min(len(hits), k) if hits else math.nan


def compute_reciprocal_rank(ranked, k):
    hits = [rank for rank, item in enumerate(ranked, 1) if get_gain(item)]
    return (1 / hits[0] if hits[0] <= k else 0) if hits else math.nan


def compute_kendall_low(ranked, k):
    pairs = [(a["price"], b["price"]) for (position, a), (_, b) in combinations(enumerate(ranked), 2) if position < k]
    return sum(np.sign(b - a) for a, b in pairs if None not in (a, b)) / max(len(pairs), 1)


def compute_average(ranked, k):
    weighted = [
        (item["price"], 1 / math.log2(1 + r)) for r, item in enumerate(ranked[:k], 1) if item["price"] is not None
    ]
    return sum(price * w for price, w in weighted) / sum(w for _, w in weighted) if weighted else math.nan


def build_fairness_formula(groups):
    return lambda ranked, k: sum(map(math.sqrt, Counter(groups(ranked)[:k]).values()))


def get_price_terciles(ranked):
    ranks = rankdata([item["price"] for item in ranked if item["price"] is not None]).tolist()
    terciles = iter(3 * (2 * rank - 1) // (2 * len(ranks)) for rank in ranks)
    return [None if item["price"] is None else next(terciles) for item in ranked]


def get_price_bins(ranked):
    return [None if item["price"] is None else (item["price"] >= 0) + (item["price"] >= 2) for item in ranked]


FORMULAS = {
    '"ndcg"': compute_ndcg,
    '"map"': compute_average_precision,
    '"mrr"': compute_reciprocal_rank,
    '"kendall", field = "price", best = "low"': compute_kendall_low,
    '"kendall", field = "price"': lambda ranked, k: -compute_kendall_low(ranked, k),
    '"average", field = "price"': compute_average,
    '"average", field = "price", best = "low", top_k = 2': lambda ranked, k: -compute_average(ranked, 2),
    '"fairness", field = "area"': build_fairness_formula(lambda ranked: [item["area"] for item in ranked]),
    '"fairness", field = "price", bins = 3': build_fairness_formula(get_price_terciles),
    '"fairness", field = "price", bins = [0, 2]': build_fairness_formula(get_price_bins),
    '"rate", outcome = "buy"': lambda ranked, k: sum(item["buy"] for item in ranked[:k]),
    '"value", field = "price", outcome = "buy"': lambda ranked, k: sum(i["price"] or 0 for i in ranked[:k] if i["buy"]),
}


def simulate_metric(definition, lists, weights):
    log, naive = make_log(definition, *lists), NaiveMetrics(definition, ["it"])
    scored = Scorer(definition).score(log.batch)
    values, factor = naive.compute_item_values(scored, log)
    arguments = log.batch.offsets, scored.adjustments, scored.constraints, values
    return (Candidates(np.array(weights)).simulate(naive.metrics, *arguments) * factor)[:, 0]


@pytest.mark.parametrize("kind", FORMULAS)
@given(lists=item_lists, k=st.integers(1, 12))
def test_simulated_metric_equals_its_formula(kind, lists, k):
    weights = [(a, b) for a in (0, 0.7, 1) for b in (-1, 0, 1)]  # more than one SIMD block
    expected = [[FORMULAS[kind](rank_by_reference(items, candidate), k) for candidate in weights] for items in lists]
    np.testing.assert_allclose(
        simulate_metric(make_small_definition(f"{{ kind = {kind} }}", k), lists, weights), expected, atol=1e-9
    )


@pytest.mark.parametrize(("size", "k"), [(64, 64), (65, 40), (191, 30), (193, 200), (500, 30), (500, 150)])
@pytest.mark.parametrize("kind", FORMULAS)
def test_simulated_metric_equals_its_formula_on_long_lists(kind, size, k):
    random = np.random.default_rng(size)

    def draw_number():
        return None if random.random() < 0.1 else float(random.integers(-20, 20))

    items = [
        {name: draw_number() for name in ("score", "bonus", "price")}
        | {name: bool(random.random() < 0.1) for name in ("paid", "click", "buy")}
        | {"area": str(random.integers(9))}
        for _ in range(size)
    ]
    actual = simulate_metric(make_small_definition(f"{{ kind = {kind} }}", k), [items], [(1, 0.5)])
    assert actual[0, 0] == pytest.approx(FORMULAS[kind](rank_by_reference(items, (1, 0.5)), k))


@given(st.integers(2, 25), st.integers(0, 1000))
def test_scipy_and_scikit_learn_agree(size, seed):
    random = np.random.default_rng(seed)
    scores, prices, clicks = random.permutation(size), random.permutation(size), random.random(size) < 0.4
    clicks[0] = True
    items = [{"score": float(s), "price": float(p), "click": c} for s, p, c in zip(scores, prices, clicks, strict=True)]

    def get_actual(kind, k):
        return pytest.approx(simulate_metric(make_small_definition(f"{{ kind = {kind} }}", k), [items], [(1, 1)])[0, 0])

    assert kendalltau(scores, prices).statistic == get_actual('"kendall", field = "price"', 25)
    assert ndcg_score([clicks], [scores], k=5) == get_actual('"ndcg"', 5)
    assert average_precision_score(clicks, scores) == get_actual('"map"', 25)


def test_expected_value_is_field_times_relevance_times_examination():
    definition = make_small_definition('{ kind = "value", field = "price", outcome = "buy" }', 2)
    batch = make_batch(definition, [{"score": 1, "price": 10}, {"score": 3, "price": 20}, {"score": 0, "price": 90}])
    metrics, scored = MetricSet(definition, ["it"], np.array([1.0, 0.5])), Scorer(definition).score(batch)
    values = metrics.compute_item_values(scored, np.array([[9, 9, 9], [9, 9, 9], [0.1, 0.2, 0.3]]))
    results = Candidates(np.ones((1, 2))).simulate(
        metrics, batch.offsets, scored.adjustments, scored.constraints, values
    )
    assert results.item() == pytest.approx(20 * 0.2 + 10 * 0.1 * 0.5)


def test_exact_metrics_accept_any_order_and_are_nan_for_outcome_metrics():
    definition = make_small_definition('{ kind = "kendall", field = "price" }')
    batch = make_batch(definition, [{"price": 1}, {"price": 2}, {"price": 3}])
    tau, ndcg = compute_exact_metrics(definition, batch, [np.array([2, 1, 0]), np.array([0, 1, 2])])[0]
    assert tau.tolist() == [1, -1]
    assert np.isnan(ndcg).all()


def test_every_metric_kind_has_a_reference_formula():
    assert {formula.split('"')[1] for formula in FORMULAS} == set(METRIC_SPECS)


def test_new_kind_needs_only_a_spec(monkeypatch):
    spec = MetricSpec("discounted {field}", Aggregation.DISCOUNTED_SUM, required_keys=("field",))
    monkeypatch.setitem(METRIC_SPECS, "exposure", spec)
    definition = make_small_definition('{ kind = "exposure", field = "price" }')
    batch = make_batch(definition, [{"price": 4}, {"price": 0}, {"price": 6}])
    assert compute_exact_metrics(definition, batch, [np.arange(3)])[0, 0, 0] == 4 + 6 / 2


def test_aggregation_without_a_kernel_branch_raises(monkeypatch):
    monkeypatch.setitem(METRIC_SPECS, "novel", MetricSpec("novel", len(Aggregation), required_keys=("field",)))
    definition = make_small_definition('{ kind = "novel", field = "price" }')
    with pytest.raises(NotImplementedError, match="Aggregation"):
        compute_exact_metrics(definition, make_batch(definition, [{"price": 4}]), [np.arange(1)])


def test_value_bounds_clip_the_field_before_its_sign():
    definition = make_small_definition('{ kind = "average", field = "price", best = "low" }')
    batch = make_batch(definition, [{"price": 999999}], [{"price": -5}], [{"price": 7}])
    results = compute_exact_metrics(definition, batch, [np.arange(3)], {"it": (1, 10)})
    assert results[:, 0, 0].tolist() == [-10, -1, -7]


def test_outcome_amount_replaces_the_field_and_is_clipped():
    definition = make_small_definition('{ kind = "value", field = "price", outcome = "buy" }')
    scored = Scorer(definition).score(make_batch(definition, [{"price": 3}, {"price": 3}, {"price": 3}, {}]))
    amounts = np.array([[50.0] * 4, [np.nan, 8, 1e300, 2]])
    values = MetricSet(definition, ["it"], value_bounds={"it": (0, 10)}).compute_item_values(
        scored, np.ones((3, 4)), amounts
    )
    assert values.tolist() == [[3, 8, 10, 2]]


@pytest.mark.parametrize("item_count", [25, 30])
def test_reordering_the_top_k_leaves_fairness_exactly_unchanged(item_count):
    definition, random = make_small_definition('{ kind = "fairness", field = "area" }', 25), np.random.default_rng(0)
    batch = make_batch(definition, [{"area": f"area {number}"} for number in random.integers(0, 5, item_count)])
    orders = [np.append(random.permutation(25), np.arange(25, item_count)) for _ in range(40)]
    assert len(set(compute_exact_metrics(definition, batch, orders)[0, 0].tolist())) == 1
