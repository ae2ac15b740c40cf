"""The rules' guarantees, on seeded random searches, against brute force and a reference greedy ranking."""

import random
from collections import Counter
from itertools import pairwise, permutations

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from stream_app import Ranker
from stream_app.config.definition import CapRule, DemotionRule, Rules
from stream_app.config.definition_loader import parse_definition
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.ordering import compute_weighted_scores
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import Candidates, compute_order_metrics
from tests.support.factories import get_simulated_dataset, get_trained_model
from tests.support.reference_ranking import build_hotel_searches, build_trained_ranker, compute_reference_scores

DEFINITION = parse_definition("""
pinned = "paid"
[items]
score = "number"
bonus = "number"
noise = "number"
seller = "category"
brand = "category"
size = "number"
in_stock = "category"
tags = "categories"
[outcomes]
click = 1
[adjustments]
score = { field = "score", range = [0, 2] }
bonus = { field = "bonus", range = [-2, 2] }
[metrics]
checksum = { kind = "average", field = "noise" }
[policies]
only.improve = ["checksum"]
""")
OUT_OF_STOCK = DemotionRule(field="in_stock", equals=False)


def generate_case(seed, max_size, max_cap_count=3):
    """Return a definition with random rules, and searches with ties, missing values, pins and earlier pages."""
    rng = random.Random(seed)
    caps = tuple(
        CapRule(field=rng.choice(["seller", "brand", "size"]), max=rng.randint(1, 3), top_k=rng.randint(1, max_size))
        for _ in range(rng.randint(0, max_cap_count))
    )
    rules = Rules(demote=(OUT_OF_STOCK,) * rng.randint(0, 1), caps=caps, max_move=rng.choice([None, None, 0, 1, 2, 5]))
    searches = []
    for search_id in range(8):
        size, pin_rate, group_count = rng.randint(0, max_size), rng.choice([0, 0, 0.3]), rng.randint(2, max_size)
        items = [
            {"id": str(index), "noise": rng.random(), "paid": rng.random() < pin_rate}
            | {name: rng.choice([None, rng.randint(0, 2), rng.random(), rng.random()]) for name in ("score", "bonus")}
            | {name: rng.choice([None, *range(group_count), 0, 1]) for name in ("seller", "brand", "size")}
            | {"in_stock": rng.choice([True, True, True, False, None])}
            for index in range(size)
        ]
        previous_items = [str(rng.randint(0, size)) for _ in range(rng.choice([0, 0, 0, 3]))]
        searches.append({"search_id": search_id, "items": items, "previous_items": previous_items})
    return replace(DEFINITION, rules=rules, top_k=rng.randint(1, max_size)), searches


def rank_with_weights(scored, weights):
    """Return the served order under `weights`, for the whole batch and as item indices within each search."""
    offsets, indices = scored.batch.offsets, np.zeros(len(scored.batch), np.int64)
    mirrored_terms = scored.constraints.mirrored_terms
    order = scored.rank_by(
        compute_weighted_scores(offsets, scored.adjustments, mirrored_terms, np.array([weights], float), indices)
    )
    return order, [(order[start:stop] - start).tolist() for start, stop in pairwise(offsets)]


def score_searches(definition, searches):
    return Scorer(definition).score(SearchDecoder(definition).convert(searches).batch)


def get_fixed_items(search):
    """Return the item index at each fixed position."""
    items = search["items"]
    fixed = dict(enumerate(index for index in dict.fromkeys(map(int, search["previous_items"])) if index < len(items)))
    pinned = [index for index, item in enumerate(items) if item["paid"] and index not in fixed.values()]
    displaced = [index for index in pinned if index in fixed]
    fixed |= {index: index for index in pinned if index not in fixed}
    return fixed | dict(zip([p for p in range(len(items)) if p not in fixed], displaced, strict=False))


def is_demoted(rules, item):
    return bool(rules.demote) and item["in_stock"] is False


def is_demotion_met(rules, search, order):
    fixed = get_fixed_items(search)
    flags = [is_demoted(rules, search["items"][index]) for p, index in enumerate(order) if p not in fixed]
    return flags == sorted(flags)


def get_cap_depth(cap, search, order):
    """Return the most positions in which no free item is in a group of more than `cap.max`."""
    fixed, groups = get_fixed_items(search), [search["items"][index][cap.field] for index in order]
    for depth in range(min(cap.top_k, len(order)), 0, -1):
        counts = Counter(groups[:depth])
        if all(group is None or p in fixed or counts[group] <= cap.max for p, group in enumerate(groups[:depth])):
            return depth
    return 0


@pytest.mark.parametrize("max_size", [6, 14, 45, 210])
def test_any_weights_obey_the_rules_and_the_simulator_agrees(max_size):
    for seed in range(2400 // max_size):
        definition, searches = generate_case(seed, min(max_size, 200))
        rules, scored = definition.rules, score_searches(definition, searches)
        rng = np.random.default_rng(seed)
        weights = np.array([(1, 1), (0, 0), (0, -1), *zip(rng.uniform(0, 2, 7), rng.uniform(-2, 2, 7), strict=True)])
        orders, search_orders = zip(*(rank_with_weights(scored, candidate) for candidate in weights), strict=True)
        np.testing.assert_array_equal(orders[0], scored.order)
        for search, *candidate_orders in zip(searches, *search_orders, strict=True):
            default_order = candidate_orders[0]
            default_depths = [get_cap_depth(cap, search, default_order) for cap in rules.caps]
            for order in candidate_orders:
                assert sorted(order) == list(range(len(search["items"]))), seed
                assert all(order[position] == index for position, index in get_fixed_items(search).items()), seed
                assert is_demotion_met(rules, search, order), seed
                depths = [get_cap_depth(cap, search, order) for cap in rules.caps]
                assert all(depth >= default for depth, default in zip(depths, default_depths, strict=True)), seed
                if rules.max_move is not None:
                    assert all(abs(default_order.index(i) - p) <= rules.max_move for p, i in enumerate(order)), seed

        metrics = MetricSet(definition, ["checksum"])
        values = metrics.compute_item_values(scored)
        arguments = scored.batch.offsets, scored.adjustments, scored.constraints, values
        simulated = Candidates(weights).simulate(metrics, *arguments)
        np.testing.assert_array_equal(simulated, compute_order_metrics(metrics, scored, values, orders))


def list_valid_orders(rules, search):
    fixed, size = get_fixed_items(search), len(search["items"])
    for permutation in map(iter, permutations(sorted(set(range(size)) - set(fixed.values())))):
        order = [fixed[position] if position in fixed else next(permutation) for position in range(size)]
        if is_demotion_met(rules, search, order):
            yield order


def test_default_ranking_is_the_best_order_that_meets_the_caps_farthest():
    for seed in range(150):
        definition, searches = generate_case(seed, 6)
        rules, scored = definition.rules, score_searches(definition, searches)
        for search, actual in zip(searches, rank_with_weights(scored, (1, 1))[1], strict=True):
            scores = compute_reference_scores(search["items"], (1, 1))
            keys = [
                ([get_cap_depth(cap, search, order) for cap in rules.caps], [(scores[i], -i) for i in order], order)
                for order in list_valid_orders(rules, search)
            ]
            assert actual == max(keys)[2], seed


@pytest.mark.parametrize(("size", "top_k", "limits"), [(60, 10, (1, 1)), (60, 20, (2, 3)), (200, 30, (2, 3))])
def test_two_caps_are_met_whenever_the_maximum_flow_allows(size, top_k, limits):
    fields, generator = ("seller", "brand"), np.random.default_rng(size)
    caps = tuple(CapRule(field=field, max=limit, top_k=top_k) for field, limit in zip(fields, limits, strict=True))
    ranker, group_counts = Ranker(replace(DEFINITION, rules=Rules(caps=caps))), [int(1.4 * top_k / n) for n in limits]
    satisfiable_count = 0
    for _ in range(60):
        sellers, brands = ((count * generator.random(size) ** 2).astype(int) for count in group_counts)
        search = build_search(*({"seller": a, "brand": b} for a, b in zip(sellers, brands, strict=True)))
        order = list(map(int, ranker.rank(search)["items"]))
        graph = np.zeros((102, 102), np.int32)  # sellers from 0, brands from 50, the source and the sink
        np.add.at(graph, (sellers, 50 + brands), 1)
        graph[100, :50], graph[50:100, 101] = limits
        is_satisfiable = maximum_flow(csr_array(graph), 100, 101).flow_value >= top_k
        largest_groups = [np.bincount(groups[order[:top_k]]).max() for groups in (sellers, brands)]
        assert np.less_equal(largest_groups, limits).all() == is_satisfiable
        satisfiable_count += is_satisfiable
    assert satisfiable_count > 20


def test_three_tight_caps_are_met_where_a_solution_was_planted():
    fields, generator = ("seller", "brand", "noise"), np.random.default_rng(0)
    caps = tuple(CapRule(field=field, max=2, top_k=20) for field in fields)
    definition = replace(DEFINITION, rules=Rules(caps=caps, demote=(DemotionRule(field="bonus", equals=0),)))
    for _ in range(20):
        groups = (12 * generator.random((3, 100)) ** 3).astype(int)
        groups[:, generator.choice(np.arange(5, 100), 20, replace=False)] = [
            generator.permutation(20) // 2 for _ in fields
        ]
        items = [dict(zip(fields, row, strict=True), bonus=int(n >= 5)) for n, row in enumerate(groups.T.tolist())]
        order = list(map(int, Ranker(definition).rank(build_search(*items))["items"]))
        assert max(np.bincount(row[order[:20]]).max() for row in groups) == 2
        assert order == [*sorted(order[:20]), *sorted(set(range(5, 100)) - set(order[:20])), *range(5)]


def test_candidate_ranking_is_the_best_order_within_max_move_and_one_cap():
    for seed in range(150):
        definition, searches = generate_case(seed, 6, max_cap_count=1)
        if (rules := definition.rules) == Rules():
            continue
        scored = score_searches(definition, searches)
        orders = rank_with_weights(scored, (1, 1))[1], rank_with_weights(scored, (0.3, -1))[1]
        for search, default, actual in zip(searches, *orders, strict=True):
            scores = compute_reference_scores(search["items"], (0.3, -1))
            keys = [
                ([(scores[index], -default.index(index)) for index in order], order)
                for order in list_valid_orders(rules, search)
                if all(get_cap_depth(cap, search, order) >= get_cap_depth(cap, search, default) for cap in rules.caps)
                and all(
                    abs(default.index(i) - p) <= [rules.max_move, 9][rules.max_move is None]
                    for p, i in enumerate(order)
                )
            ]
            assert actual == max(keys)[1], seed


def build_search(*items, **keys):
    return {"search_id": 1, "items": [{"id": n, "score": -n, **item} for n, item in enumerate(items)], **keys}


def test_two_caps_are_met_where_the_greedy_order_fails():
    caps = CapRule(field="seller", max=1, top_k=2), CapRule(field="brand", max=1, top_k=2)
    search = build_search(*({"seller": seller, "brand": brand} for seller, brand in ("ax", "ay", "bx")))
    assert Ranker(replace(DEFINITION, rules=Rules(caps=caps))).rank(search)["items"] == ["1", "2", "0"]


def test_unmet_caps_are_counted_by_field():
    definition = replace(DEFINITION, rules=Rules(caps=(CapRule(field="seller", max=1, top_k=3),)))
    searches = [build_search(*({"seller": seller} for seller in sellers)) for sellers in ("aaab", "aabc", "ab", "")]
    searches.append(build_search(*[{"seller": "a", "paid": True}] * 2, {"seller": "a"}, {"seller": "b"}))
    batch, ranker = SearchDecoder(definition).convert(searches).batch, Ranker(definition)
    ranked = ranker.rank_batch(batch)
    assert ranked.unmet_cap_counts == {"seller": 2}
    assert ranker.rank_batch(batch, np.full(len(batch), Arm.SKIPPED, np.uint8)).unmet_cap_counts == {}
    assert ["".join(ranking.items) for ranking in ranker.build_rankings(batch, ranked)] == [
        "0312",
        "0231",
        "01",
        "",
        "0132",
    ]


@pytest.mark.parametrize(
    ("rule", "matching", "other"),
    [
        (DemotionRule(field="size", equals=0), {"size": 0.0}, {"size": 2}),
        (DemotionRule(field="size", equals=False), {"size": False}, {}),
        (DemotionRule(field="seller", equals="north"), {"seller": " north"}, {"seller": "south"}),
        (DemotionRule(field="tags", equals="used"), {"tags": ["garden", "used"]}, {"tags": []}),
    ],
)
def test_demotion_matches_each_field_kind(rule, matching, other):
    ranker = Ranker(replace(DEFINITION, rules=Rules(demote=(rule,))))
    assert ranker.rank(build_search(other, matching, other))["items"] == ["0", "2", "1"]


def test_rules_hold_in_every_arm_but_off_and_skipped():
    model, batch = get_trained_model(), get_simulated_dataset()[3].batch.slice(0, 100)
    rules = Rules(demote=(DemotionRule(field="branded", equals=True),), max_move=3)
    definition = replace(model.definition, rules=rules)
    ranker = Ranker(definition, replace(model, definition=definition))
    is_branded = batch.items[list(definition.items).index("branded")] == 1
    for arm in (Arm.MODEL, Arm.HOLDBACK, Arm.EXPLORE, Arm.OFF, Arm.SKIPPED):
        ranked = ranker.rank_batch(batch, np.full(len(batch), arm, np.uint8))
        if arm in (Arm.OFF, Arm.SKIPPED):
            np.testing.assert_array_equal(ranked.order, np.arange(len(is_branded)))
            continue
        moves = batch.get_positions(ranked.order) - batch.get_positions(ranked.default_order)
        assert np.abs(moves).max() == (0 if arm == Arm.HOLDBACK else 3)
        assert (np.diff(2 * batch.get_search_indices() + is_branded[ranked.order]) >= 0).all()


@pytest.mark.parametrize("page_size", [10, 30])
def test_later_page_continues_the_ranking_of_the_first(page_size):
    ranker, searches = build_trained_ranker(), build_hotel_searches(50)
    first_pages = ranker.rank(searches)
    later_pages = [
        search | {"previous_items": ranking["items"][:page_size]}
        for search, ranking in zip(searches, first_pages, strict=True)
    ]
    assert ranker.rank(later_pages) == first_pages


@pytest.mark.parametrize("arm", [Arm.OFF, Arm.SKIPPED])
def test_page_in_arrival_order_repeats_no_earlier_item(arm):
    searches = [build_search({}, {}), build_search({}, {"paid": True}, {}, {}, previous_items=["3", "gone", "2"])]
    batch = SearchDecoder(DEFINITION).convert(searches).batch
    assert Ranker(DEFINITION).rank_batch(batch, np.full(2, arm, np.uint8)).order.tolist() == [0, 1, 5, 4, 2, 3]


def test_previous_items_stay_first_when_the_list_has_changed():
    search = build_search({}, {"paid": True}, {}, {}, {}, previous_items=["4", "gone", 2, "4"])
    assert Ranker(DEFINITION).rank(search)["items"] == ["4", "2", "1", "0", "3"]
