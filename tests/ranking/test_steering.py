"""The steering term of a fairness metric against a reference implementation."""

import math
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.steering import compute_terms
from tests.support.factories import item, make_batch, make_small_definition

TOP_K = 3
DEFINITION = make_small_definition(
    '{ kind = "fairness", field = "area" }\ncheap = { kind = "kendall", field = "price", best = "low" }', TOP_K
)


def compute_marginal_gains(areas, ranking):
    top_items = ranking[:TOP_K]
    counts = Counter(areas[index] for index in top_items)
    other_counts = [counts[area] - (index in top_items) for index, area in enumerate(areas)]
    return np.array([math.sqrt(count + 1) - math.sqrt(count) for count in other_counts]) * (len(areas) > TOP_K)


@given(st.lists(item, max_size=14), st.integers(0, 3))
def test_fairness_term_is_the_mean_marginal_gain_over_the_iterated_rankings(items, iteration_count):
    metrics = MetricSet(DEFINITION, ["it", "cheap"])
    scored = Scorer(DEFINITION).score(make_batch(DEFINITION, items, items))
    values, size = metrics.compute_item_values(scored), len(items)
    default_ranking = (scored.order[size:] - size).tolist()
    ranking, gains = default_ranking, []
    for count in range(1 + iteration_count):
        gains.append(compute_marginal_gains([fields["area"] for fields in items], ranking))
        fairness_term, price_term = compute_terms(metrics, scored, values, 0.5, count)[-2:, size:]
        np.testing.assert_allclose(fairness_term, 2 * np.mean(gains, axis=0))
        ranking = sorted(default_ranking, key=(-fairness_term - 2 * price_term).__getitem__)
