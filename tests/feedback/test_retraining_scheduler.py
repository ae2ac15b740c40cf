import dataclasses
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from stream_app.cli import main
from stream_app.config.definition import Route
from stream_app.errors import TrainingError
from stream_app.experiment.policy_experiment import build_experiment
from stream_app.feedback import trainer_process
from stream_app.feedback.publishing import load_active_model, publish_model
from stream_app.feedback.retraining_scheduler import RetrainingScheduler
from stream_app.storage import retraining_state
from stream_app.storage.journal import Journal
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.retraining_state import RetrainingProgress, RetrainingStore, RetrainingTimeoutError
from tests.support.journals import HOTELS, finalize_journal, make_fixed_model, make_search_records
from tests.support.services import wait_until


def train_fixed_models(settings, definitions, progress):
    """Fails for the policy I. Files in the state directory make it wait, or ask for exploration."""
    progress("Priority", os.getpriority(os.PRIO_PROCESS, 0))
    wait_until(lambda: not (settings.state_dir / "wait").exists())
    models = [make_fixed_model(0.5, definition=definition) for definition in definitions]
    if (settings.state_dir / "explore").exists():
        gate_result = replace(models[0].gate_result, status="inconclusive", needs_exploration=True)
        return [replace(model, gate_result=gate_result) for model in models]
    return [TrainingError("infeasible") if model.definition.policy == "I" else model for model in models]


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def sleep_forever(*_):
    time.sleep(600)


def spin_forever(*_):
    while True:
        pass


def get_last_result(store):
    return RetrainingStore(store).read_scheduler_state().runs[HOTELS.fingerprint]


def test_requests_during_a_retraining_become_one_more_by_one_worker(settings):
    store = RedisStore(settings)
    retraining_store, (first, second) = (
        RetrainingStore(store),
        [RetrainingScheduler(store, HOTELS, train_fixed_models) for _ in range(2)],
    )
    assert not first.run_if_due()
    (settings.state_dir / "wait").mkdir(parents=True)
    requested_at = retraining_store.request_retraining()
    with ThreadPoolExecutor() as pool:
        has_run = pool.submit(first.run_if_due)
        wait_until(
            lambda: (running := retraining_store.read_scheduler_state().running) and running.stage == "Priority", 90
        )
        assert retraining_store.read_scheduler_state().running.fraction > os.getpriority(os.PRIO_PROCESS, 0)
        later_requests = [retraining_store.request_retraining() for _ in range(3)]
        assert not second.run_if_due()
        (settings.state_dir / "wait").rmdir()
        assert has_run.result()
    assert retraining_store.wait_for_result(requested_at, 1).version == 1
    with pytest.raises(RetrainingTimeoutError, match=r"after 0\.1 s"):
        retraining_store.wait_for_result(later_requests[0], 0.1)
    assert [second.run_if_due(), second.run_if_due(), first.run_if_due()] == [True, False, False]
    assert retraining_store.read_scheduler_state().counts == {"promoted": 2}


@pytest.mark.parametrize(
    ("train", "cause"), [(kill_self, "killed"), (sleep_forever, "hung"), (spin_forever, "timeout")]
)
def test_failed_trainer_is_reported_with_its_cause_and_releases_the_lock(settings, monkeypatch, train, cause):
    monkeypatch.setattr(trainer_process, "HANG_TIMEOUT_SECONDS", 1 if train is sleep_forever else 60)
    store = RedisStore(dataclasses.replace(settings, retrain_timeout=1 if train is spin_forever else 0))
    RetrainingStore(store).request_retraining()
    assert RetrainingScheduler(store, HOTELS, train).run_if_due()
    assert (get_last_result(store).status, get_last_result(store).cause) == ("failed", cause)
    assert RetrainingStore(store).acquire_lock("next", RetrainingProgress(0), take=True)


def test_lock_of_a_dead_holder_expires_and_the_timer_runs(settings, monkeypatch):
    store = RedisStore(dataclasses.replace(settings, retrain_every=0.2))
    with monkeypatch.context() as patch:
        patch.setattr(retraining_state, "LOCK_SECONDS", 1)
        assert RetrainingStore(store).acquire_lock("dead", RetrainingProgress(0), take=True)
    finalize_journal(store, Journal(store))
    wait_until(RetrainingScheduler(store, HOTELS).run_if_due)
    assert not RetrainingStore(store).acquire_lock("dead", RetrainingProgress(0))
    assert get_last_result(store).cause == "insufficient_data"


def test_edited_definition_is_trained_at_once_and_the_old_one_keeps_its_model(settings):
    store, edited = RedisStore(settings), HOTELS.with_options(policy="III")
    publish_model(settings, make_fixed_model(0.4))
    Journal(store).add_searches(make_search_records())
    finalize_journal(store, Journal(store))
    old, new = (RetrainingScheduler(store, definition, train_fixed_models) for definition in (HOTELS, edited))
    wait_until(new.run_if_due, 10)
    assert not any(scheduler.run_if_due() for scheduler in (old, old, new))
    assert load_active_model(settings, HOTELS) == make_fixed_model(0.4)
    assert load_active_model(settings, edited) == make_fixed_model(0.5, definition=edited)


def test_one_retraining_covers_every_served_policy_and_a_new_experiment_starts_one(settings):
    store, definition = RedisStore(settings), replace(HOTELS, routes=[Route(when={"country": "DE"}, policy="II")])
    scheduler, registry = RetrainingScheduler(store, definition, train_fixed_models), ModelRegistry(store)
    RetrainingStore(store).request_retraining()
    assert [scheduler.run_if_due(), scheduler.run_if_due()] == [True, False]
    registry.roll_back_model()
    registry.start_experiment(build_experiment(definition, "spring", {"I": 0.5, "III": 0.5}, None, time.time()))
    assert [scheduler.run_if_due(), scheduler.run_if_due()] == [True, False]
    results = [get_last_result(store), *get_last_result(store).other_policies]
    assert all(0 < result.started < result.finished for result in results)
    assert {result.policy: (result.status, result.cause) for result in results} == {
        HOTELS.policy: ("waiting", "cooldown"),
        "I": ("failed", "error"),
        "II": ("promoted", None),
        "III": ("promoted", None),
    }


def test_exploration_runs_from_an_inconclusive_retraining_until_the_gate_needs_no_more(settings):
    store = RedisStore(settings)
    scheduler, states = RetrainingScheduler(store, HOTELS, train_fixed_models), []
    marker = settings.state_dir / "explore"
    for change_marker in (lambda: marker.mkdir(parents=True), marker.rmdir):
        change_marker()
        RetrainingStore(store).request_retraining()
        assert scheduler.run_if_due()
        states.append(
            (get_last_result(store).cause, ModelRegistry(store).read_index().get_deployment().needs_exploration)
        )
    assert states == [("position_bias", True), (None, False)]


def test_request_says_when_no_worker_will_take_it(settings):
    arguments = ["retrain", "--redis", settings.redis, "--prefix", settings.prefix]
    assert settings.prefix in CliRunner().invoke(main, arguments).stderr
    RetrainingStore(RedisStore(settings)).send_heartbeat(HOTELS.fingerprint, 3600)
    assert CliRunner().invoke(main, arguments).stderr == ""
