import numpy as np
from msgspec.structs import replace

from stream_app.batch import Batch
from stream_app.config.definition_loader import parse_definition
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.simulator import compute_exact_metrics

DEFINITION = parse_definition("""
top_k = 5
[items]
score = "number"
is_new = "number"
[outcomes]
click = 1
[adjustments]
score = { field = "score" }
[metrics]
quality = { kind = "average", field = "score" }
new_sellers = { kind = "average", field = "is_new" }
[policies]
growth = { improve = ["quality"], floors = { new_sellers = ">= 0.2" } }
""")
MODEL = Model(
    definition=DEFINITION,
    candidates=[[1.0, 0.0, steering, 0.0] for steering in (0.0, 0.1, 0.2, 0.4, 0.8)],
    metric_weights=[1.0, 0.1, 0.0],
    score_std=1.0,
)


def serve_searches(ranker, new_fraction, seed):
    """Return the mean of each metric over the last 3,000 of 4,000 searches."""
    rng, results = np.random.default_rng(seed), []
    for _ in range(40):
        items = np.array([rng.standard_normal(3000), rng.random(3000) < new_fraction])
        columns = ["s"] * 100, [None] * 100, np.zeros(100), np.zeros((0, 100)), np.arange(101) * 30
        batch = Batch(*columns, np.full(3000, "i", object), items, {})
        results.append(compute_exact_metrics(DEFINITION, batch, [ranker.rank_batch(batch).order])[:, :2, 0])
    return np.concatenate(results[10:]).mean(axis=0)


def test_level_holds_when_the_mix_shifts_and_costs_nothing_when_it_shifts_back():
    tracking, fixed = Ranker(DEFINITION, MODEL, track_levels=True), Ranker(DEFINITION, MODEL)
    assert serve_searches(fixed, 0.12, 0)[1] < 0.15
    assert abs(serve_searches(tracking, 0.12, 0)[1] - 0.2) < 0.01
    np.testing.assert_array_equal(serve_searches(tracking, 0.25, 1), serve_searches(fixed, 0.25, 1))


def test_level_that_no_item_can_meet_changes_nothing():
    model = replace(MODEL, metric_weights=[1.0, 0.0, 0.0])
    tracking, fixed = Ranker(DEFINITION, model, track_levels=True), Ranker(DEFINITION, model)
    np.testing.assert_array_equal(serve_searches(tracking, 0, 0), serve_searches(fixed, 0, 0))
