"""Live lift and the guardrail on real Redis, from served records to rollbacks."""

import time

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from stream_app.config.definition import Metric, Policy
from stream_app.experiment.lift import BUCKET_COUNT
from stream_app.feedback import finalizer, guardrail_monitor
from stream_app.feedback.publishing import publish_model
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.outcome_decoder import Outcome
from stream_app.messages.rankings import Arm
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.simulator import compute_exact_metrics
from stream_app.storage.journal import Journal
from stream_app.storage.lift_reports import read_exploration, read_policy_lift, read_segment_lift
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import TrafficAllocation
from tests.support.journals import HOTELS, extract_outcomes, finalize_journal, make_fixed_model, make_served_records
from tests.support.live_traffic import MONEY

CHEAP = replace(HOTELS, policies={"VI": Policy(improve=["ndcg", "margin"], floors={"price": 0.0})})
EVEN_SPLIT = TrafficAllocation(1.0, 0.5)


class Installation:
    """Serves simulated searches into a journal, as rank workers and a journal agent would."""

    def __init__(self, settings):
        self.settings, self.store = settings, RedisStore(settings)
        self.journal, self.registry = Journal(self.store), ModelRegistry(self.store)
        self.marketplace, self._generator = Marketplace(0, items=12), np.random.default_rng(0)

    def publish(self, model):
        return Ranker(model.definition, model, str(publish_model(self.settings, model).version))

    def serve(
        self, ranker, search_count, allocation=EVEN_SPLIT, edit_batch=None, edit_log=None, worker_definition=None
    ):
        """Return the log of `search_count` more searches, each by a new user, and their order."""
        searches, uniforms = self.marketplace.generate_searches(search_count), self._generator.random((3, search_count))
        searches.batch.user_ids[:] = [None] * search_count
        conditions = [
            uniforms[0] >= allocation.traffic,
            uniforms[1] < allocation.holdback,
            uniforms[2] < allocation.explore,
        ]
        arms = np.select(conditions, [Arm.OFF, Arm.HOLDBACK, Arm.EXPLORE], Arm.MODEL)
        if edit_batch:
            edit_batch(searches.batch, arms)
        records, order = make_served_records(searches.batch, ranker, arms=arms, allocation=allocation)
        log = self.marketplace.simulate_outcomes(searches, order)
        log.arms = arms
        if edit_log:
            edit_log(log)
        self.journal.add_searches(records)
        self.journal.add_outcomes(extract_outcomes(log), time.time())
        finalize_journal(self.store, self.journal, definition=worker_definition or ranker.definition)
        return log, order

    def read_lift(self, ranker):
        return read_policy_lift(self.store, ranker.definition, ranker.name)

    def get_deployment(self, definition=HOTELS):
        return self.registry.read_index().get_deployment(definition)

    def get_last_reason(self):
        return self.registry.read_index().history[-1].reason


@pytest.fixture
def installation(settings):
    return Installation(settings)


def index_by_metric(lift):
    return {metric_lift.metric: metric_lift for metric_lift in lift.metrics}


def list_problem_codes(policy_lift):
    return [problem.code for problem in policy_lift.problems]


def test_lift_is_the_difference_of_means_and_continues_across_swaps(installation, monkeypatch):
    monkeypatch.setattr(finalizer, "MIN_PERIOD_SEARCHES", 1000)
    ranker = installation.publish(make_fixed_model(1.5))
    log, order = installation.serve(ranker, 1000)
    lifts, is_treated = index_by_metric(installation.read_lift(ranker).model), log.arms == Arm.MODEL
    gains = np.maximum(log.outcomes[0], 5 * log.outcomes[1]).reshape(1000, -1).sum(axis=1)
    assert lifts["ndcg"].change == pytest.approx(gains[is_treated].mean() - gains[~is_treated].mean())
    margins = compute_exact_metrics(HOTELS, log.batch, [order, np.arange(len(order))])[is_treated, -1]
    assert lifts["margin"].change == pytest.approx(margins[:, 0].mean() - margins[:, 1].mean())
    assert lifts["margin"].low > 0

    ranker = installation.publish(make_fixed_model(1.4))
    installation.serve(ranker, 600)
    lift = installation.read_lift(ranker)
    assert [scope_lift.searches + scope_lift.holdback for scope_lift in (lift.model, lift.overall)] == [600, 1600]
    assert [point.lift.searches for point in lift.series] == [is_treated.sum(), lift.model.searches]
    assert lift.series[0].end <= lift.series[1].start
    assert lift.problems == []
    segments = read_segment_lift(installation.store, HOTELS, next(iter(HOTELS.context)))
    assert len(segments) > 1
    assert sum(scope_lift.searches for scope_lift in segments.values()) == lift.overall.searches
    monkeypatch.setattr(finalizer, "MIN_PERIOD_SEARCHES", 200)
    installation.serve(ranker, 200)
    assert len(installation.read_lift(ranker).series) == 3


def test_shadow_mode_reports_only_exact_metrics(installation):
    ranker = installation.publish(make_fixed_model(1.5))
    installation.serve(ranker, 400, TrafficAllocation(0.0, 0.05))
    lifts = index_by_metric(installation.read_lift(ranker).model)
    assert "ndcg" not in lifts
    assert lifts["margin"].low > 0


def test_harmful_first_model_is_replaced_by_default_weights(installation):
    ranker = installation.publish(make_fixed_model(1.0, utility=-1.0))
    installation.serve(ranker, 2500)
    deployment = installation.get_deployment()
    assert (deployment.active_version, deployment.in_cooldown) == (None, True)
    assert "ndcg is clearly under its floor of -2%" in installation.get_last_reason()
    assert list_problem_codes(read_policy_lift(installation.store, HOTELS, None)) == ["floor_broken"]
    assert publish_model(installation.settings, make_fixed_model(0.5), timed=True).status == "waiting"


def test_violated_floor_restores_the_previous_model(installation):
    for compensation in (0.5, 1.5):
        installation.serve(installation.publish(make_fixed_model(compensation, definition=CHEAP)), 600)
        assert installation.get_deployment(CHEAP).active_version == 1
    assert "from model 2, price is clearly under" in installation.get_last_reason()


def test_pinned_model_that_violates_a_floor_stays_and_is_a_critical_problem(installation):
    ranker = installation.publish(make_fixed_model(1.5, definition=CHEAP))
    installation.registry.pin_model()
    installation.serve(ranker, 600)
    (problem,) = installation.read_lift(ranker).problems
    assert (problem.code, problem.severity, installation.get_deployment(CHEAP).active_version) == (
        "floor_broken",
        "critical",
        1,
    )


def test_models_too_brief_to_be_caught_alone_are_caught_together(installation):
    for _ in range(20):
        installation.serve(installation.publish(make_fixed_model(1.5, definition=CHEAP)), 60)
        if not installation.get_deployment(CHEAP).model_versions:
            break
    assert 1 < installation.registry.read_index().last_version < 20


def test_model_file_that_violates_a_floor_is_rolled_back(installation):
    ranker = Ranker(CHEAP, make_fixed_model(1.5, definition=CHEAP))
    installation.registry.register_model_file(CHEAP, ranker.model)
    installation.serve(ranker, 600)
    assert installation.get_deployment(CHEAP).is_file_rolled_back(ranker.name)
    assert list_problem_codes(installation.read_lift(ranker)) == ["floor_broken"]


def test_new_harm_is_rolled_back_after_a_long_good_period(installation, monkeypatch):
    monkeypatch.setattr(guardrail_monitor, "CHECKPOINT_SEARCHES", 500)
    ranker = installation.publish(make_fixed_model(0.3, definition=CHEAP))
    for _ in range(4):
        installation.serve(ranker, 1000)
    installation.serve(Ranker(CHEAP, make_fixed_model(1.5, definition=CHEAP), ranker.name), 600)
    assert index_by_metric(installation.read_lift(ranker).model)["price"].low > 0
    assert "over the last 600 searches" in installation.get_last_reason()


def test_off_traffic_is_the_control_of_a_small_ramp(installation):
    ranker = installation.publish(make_fixed_model(1.0, utility=-1.0))
    log, _ = installation.serve(ranker, 5000, TrafficAllocation(0.1, 0.0))
    assert installation.read_lift(ranker).model.holdback == np.count_nonzero(log.arms == Arm.OFF)
    assert installation.get_deployment().active_version is None


def test_off_traffic_is_no_control_where_it_differs_from_the_default_order(installation):
    def reverse_default_order(batch, _):
        batch.items[0] *= -1

    ranker = installation.publish(make_fixed_model(1.0))
    log, _ = installation.serve(ranker, 400, TrafficAllocation(0.5, 0.2), reverse_default_order)
    assert installation.read_lift(ranker).model.holdback == np.count_nonzero(log.arms == Arm.HOLDBACK)


def test_changing_the_ramp_between_a_good_and_a_bad_period_does_not_bias_lift(installation):
    ranker = installation.publish(make_fixed_model(1.0))  # ranks as default weights do
    installation.serve(ranker, 1500, TrafficAllocation(0.1, 0.1))
    installation.serve(ranker, 1500, TrafficAllocation(1.0, 0.1), edit_log=lambda log: log.outcomes.fill(False))
    lift = index_by_metric(installation.read_lift(ranker).model)["ndcg"]
    assert lift.low < 0 < lift.high
    assert installation.get_deployment().active_version == 1


def test_worker_of_another_definition_counts_and_guards_these_searches(installation):
    ranker = installation.publish(make_fixed_model(1.5, definition=CHEAP))
    installation.serve(ranker, 600, worker_definition=HOTELS)
    lift = installation.read_lift(ranker).model
    assert (lift.searches + lift.holdback, installation.get_deployment(CHEAP).active_version) == (600, None)


def test_edited_metric_starts_new_totals(installation):
    before, after = (
        replace(HOTELS, metrics=HOTELS.metrics | {"extra": Metric(kind="average", field=field)})
        for field in ("price", "guest_rating")
    )
    assert before.fingerprint == after.fingerprint
    model = make_fixed_model(1.5, definition=before)
    installation.serve(installation.publish(model), 300)
    installation.registry.register_definition(after)
    ranker = Ranker(after, model, "1")
    assert index_by_metric(installation.read_lift(ranker).model).keys() == HOTELS.metrics.keys()
    installation.serve(ranker, 300, worker_definition=before)
    assert 5 < index_by_metric(installation.read_lift(ranker).model)["extra"].baseline < 10


def test_bot_is_named_left_out_and_can_be_forgotten(installation):
    def assign_bot(batch, arms):
        batch.user_ids[::10], arms[::10] = ["crawler"] * len(arms[::10]), Arm.MODEL

    def book_everything(log):
        log.outcomes[:, np.equal(log.batch.user_ids, "crawler")[log.batch.get_search_indices()]] = True

    ranker = installation.publish(make_fixed_model(1.0, utility=-1.0))
    for search_count in (100, 100, 3000):
        installation.serve(ranker, search_count, edit_batch=assign_bot, edit_log=book_everything)
    assert installation.get_deployment().active_version is None
    problems = {problem.code: problem.message for problem in installation.read_lift(ranker).problems}
    assert "'crawler' (10%)" in problems["heavy_user"]
    assert installation.journal.forget_user("crawler", time.time()) == 320
    with installation.store.open_client() as client:
        assert not any(b"crawler" in value for value in client.hvals(installation.journal.build_key("lift")))


def test_placeholder_user_id_of_a_format_1_record_is_no_user(installation):
    def assign_placeholder(batch, _):
        batch.user_ids[:] = ["anonymous"] * len(batch)

    ranker = installation.publish(make_fixed_model(1.0))
    installation.serve(ranker, 400, edit_batch=assign_placeholder)
    lift = installation.read_lift(ranker)
    assert ("ndcg" in index_by_metric(lift.model), lift.problems) == (True, [])


@pytest.mark.parametrize("value_bounds", [{}, {"money": (0.0, 200.0)}])
@pytest.mark.parametrize("margin", [999_999, 1e300])
def test_extreme_booked_margin_is_winsorized_and_named(installation, margin, value_bounds):
    def set_margin(batch, _):
        batch.items[4, 0] = margin

    def book_first_item(log):
        log.outcomes[1, 0] = True

    ranker = installation.publish(replace(make_fixed_model(1.0, definition=MONEY), value_bounds=value_bounds))
    log, _ = installation.serve(ranker, 800, edit_batch=set_margin, edit_log=book_first_item)
    lift = installation.read_lift(ranker)
    money, (problem,) = index_by_metric(lift.model)["money"], lift.problems
    assert -money.baseline < money.low < 0 < money.high < money.baseline
    assert problem.code == "outliers"
    assert f"{margin:g} for item {log.batch.item_ids[0]!r}" in problem.message


def test_real_amount_counts_in_live_lift(installation):
    ranker, batch = (
        installation.publish(make_fixed_model(1.0, definition=MONEY)),
        Marketplace(items=2).generate_searches(300).batch,
    )
    installation.journal.add_searches(
        make_served_records(batch, ranker, arms=np.resize([Arm.MODEL, Arm.HOLDBACK], 300))[0]
    )
    orders = zip(batch.search_ids, batch.item_ids[::2], np.resize([33.0, 30.0], 300), strict=True)
    installation.journal.add_outcomes(
        [Outcome(search_id, item_id, "booking", value=value) for search_id, item_id, value in orders], time.time()
    )
    finalize_journal(installation.store, installation.journal, definition=MONEY)
    assert index_by_metric(installation.read_lift(ranker).model)["money"].relative == pytest.approx(0.1)


def test_infinite_totals_of_format_1_are_repaired_and_continued(installation):
    ranker, generator = installation.publish(make_fixed_model(1.0, definition=MONEY)), np.random.default_rng(1)
    totals = np.stack([np.full((2, BUCKET_COUNT), 10.0), generator.normal(50, 10, (2, BUCKET_COUNT))], axis=1)
    totals[0, 1, :2] = np.inf, 1e300
    with installation.store.open_client() as client:
        data = b"JG\x01" + msgspec.msgpack.encode({"overall": {"money": totals.tobytes()}})
        client.set(installation.journal.build_key(f"lift:{MONEY.fingerprint}"), data)
    for search_count in (2560, 2660):
        lift = installation.read_lift(ranker).overall
        assert lift.searches + lift.holdback == search_count
        assert index_by_metric(lift)["money"].baseline == pytest.approx(5, rel=0.1)
        installation.serve(ranker, 100)


def test_lost_holdback_searches_are_a_sample_ratio_mismatch(installation):
    def move_to_model_arm(_, arms):
        arms[::3] = Arm.MODEL

    ranker = installation.publish(make_fixed_model(1.0))
    installation.serve(ranker, 1000, edit_batch=move_to_model_arm)
    assert list_problem_codes(installation.read_lift(ranker)) == ["sample_ratio_mismatch"]


def test_cost_of_exploration_is_measured_without_a_model(installation):
    def remove_explored_clicks(log):
        log.outcomes[:, (log.arms == Arm.EXPLORE)[log.batch.get_search_indices()]] = False

    assert read_exploration(installation.store, HOTELS).cost is None
    installation.registry.set_exploration(HOTELS, True)
    log, _ = installation.serve(
        Ranker(HOTELS), 1000, TrafficAllocation(1.0, 0.05, 0.2), edit_log=remove_explored_clicks
    )
    status = read_exploration(installation.store, HOTELS)
    assert (status.active, status.searches) == (True, np.count_nonzero(log.arms == Arm.EXPLORE))
    assert status.fraction == pytest.approx(0.2, abs=0.04)
    assert [(lift.metric, lift.relative) for lift in status.cost.metrics] == [("ndcg", -1)]


def test_policy_that_searches_name_becomes_a_served_policy(installation):
    installation.registry.register_definition(HOTELS)
    for policy in (HOTELS.policy, "III"):
        installation.serve(Ranker(HOTELS.with_options(policy=policy)), 5, worker_definition=HOTELS)
    assert [served.policy for served in installation.registry.read_index().get_served_policies(HOTELS)] == [
        HOTELS.policy,
        "III",
    ]
