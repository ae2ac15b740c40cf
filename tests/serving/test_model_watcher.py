import asyncio
import dataclasses

import pytest

from stream_app.feedback.publishing import publish_model
from stream_app.serving.model_watcher import ModelWatcher
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from tests.support.journals import HOTELS, make_fixed_model


@pytest.fixture
def settings(settings, own_redis):
    return dataclasses.replace(settings, redis=own_redis.url)


def start_watcher(settings, definition=HOTELS, file_model=None):
    watcher = ModelWatcher(settings, definition, file_model)
    asyncio.run(watcher.start())
    return watcher


def poll_model_name(watcher):
    asyncio.run(watcher.poll_registry())
    return watcher.ranker.name


def run_redis_command(settings, *arguments):
    with RedisStore(settings).open_client() as client:
        return client.execute_command(*arguments)


def test_watcher_follows_promotions_and_rollbacks(settings):
    watcher = start_watcher(settings)
    assert watcher.ranker.name is None
    publish_model(settings, make_fixed_model(0.5))
    assert (poll_model_name(watcher), watcher.ranker.model) == ("1", make_fixed_model(0.5))
    publish_model(settings, make_fixed_model(0.6, definition=HOTELS.with_options(policy="III")))
    assert poll_model_name(watcher) == "1"
    ModelRegistry(RedisStore(settings)).roll_back_model(HOTELS)
    assert poll_model_name(watcher) is None
    assert start_watcher(settings).ranker.name is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (make_fixed_model(0.6).to_bytes()[:-9], "model"),
        (make_fixed_model(0.6, definition=HOTELS.with_options(policy="III")).to_bytes(), "another definition"),
        (make_fixed_model(float("nan")).to_bytes(), "fails on a trial search"),
    ],
    ids=["damaged", "foreign", "failing"],
)
def test_previous_model_keeps_serving_when_new_one_is_refused(settings, data, reason):
    publish_model(settings, make_fixed_model(0.5))
    watcher = start_watcher(settings)
    publish_model(settings, make_fixed_model(0.6))
    run_redis_command(settings, "HSET", RedisStore(settings).build_key("registry", "models"), "model:2", data)
    assert poll_model_name(watcher) == start_watcher(settings).ranker.name == "1"
    assert [(problem.code, reason in problem.message) for problem in watcher.problems] == [("model_refused", True)]
    publish_model(settings, make_fixed_model(0.7))
    assert (poll_model_name(watcher), watcher.problems) == ("3", [])


def test_restart_without_redis_serves_the_last_model(settings, own_redis):
    publish_model(settings, make_fixed_model(0.5))
    watcher = start_watcher(settings)
    own_redis.kill()
    restarted = start_watcher(settings)
    assert poll_model_name(watcher) == restarted.ranker.name == "1"
    assert [problem.code for problem in restarted.problems] == ["registry_unavailable"]
    assert start_watcher(settings, HOTELS.with_options(policy="III")).ranker.name is None


@pytest.mark.parametrize("first", ["worker", "publisher"])
def test_flushed_redis_changes_no_model_and_reuses_no_version(settings, first):
    publish_model(settings, make_fixed_model(0.5))
    publish_model(settings, make_fixed_model(0.6, "rejected"))
    ModelRegistry(RedisStore(settings)).pin_model()
    watcher = start_watcher(settings)
    run_redis_command(settings, "FLUSHALL")
    if first == "worker":
        assert poll_model_name(watcher) == "1"
    result = publish_model(settings, make_fixed_model(0.7))
    assert (result.version, result.status, poll_model_name(watcher)) == (3, "waiting", "1")
    new_worker = start_watcher(dataclasses.replace(settings, state_dir=settings.state_dir / "elsewhere"))
    assert new_worker.ranker.model == make_fixed_model(0.5)


def test_restored_redis_dump_does_not_reactivate_an_old_model(settings):
    key = RedisStore(settings).build_key("registry", "models")
    publish_model(settings, make_fixed_model(0.5))
    snapshot = run_redis_command(settings, "DUMP", key)
    publish_model(settings, make_fixed_model(0.6))
    watcher = start_watcher(settings)
    run_redis_command(settings, "RESTORE", key, 0, snapshot, "REPLACE")
    assert poll_model_name(watcher) == "2"
    assert ModelRegistry(RedisStore(settings)).read_index().get_deployment().model_versions == [1, 2]


def test_full_redis_is_still_followed(settings):
    publish_model(settings, make_fixed_model(0.5))
    run_redis_command(settings, "CONFIG", "SET", "maxmemory", 1)
    assert start_watcher(settings).ranker.name == "1"


def test_each_policy_follows_its_own_deployment(settings, own_redis):
    other = HOTELS.with_options(policy="III")
    watcher = start_watcher(settings)
    publish_model(settings, make_fixed_model(0.5))
    publish_model(settings, make_fixed_model(0.6, definition=other))
    assert (poll_model_name(watcher), watcher.policies["III"].ranker.name) == ("1", "2")
    ModelRegistry(RedisStore(settings)).roll_back_model(HOTELS)
    assert (poll_model_name(watcher), watcher.policies["III"].ranker.name) == (None, "2")
    own_redis.kill()
    assert start_watcher(settings).policies["III"].ranker.name == "2"


def test_model_file_ignores_promotions_and_stays_rolled_back_until_unpinned(settings, own_redis):
    file_model, registry = make_fixed_model(0.4), ModelRegistry(RedisStore(settings))
    watcher = start_watcher(settings, file_model=file_model)
    publish_model(settings, make_fixed_model(0.5))
    assert poll_model_name(watcher) == file_model.digest
    registry.roll_back_model(HOTELS)
    assert poll_model_name(watcher) is None
    assert [problem.code for problem in watcher.problems] == ["model_file_rolled_back"]
    assert start_watcher(settings, file_model=file_model).ranker.name is None
    registry.unpin_model(HOTELS)
    assert (poll_model_name(watcher), watcher.problems) == (file_model.digest, [])
    registry.roll_back_model(HOTELS)
    assert poll_model_name(watcher) is None
    own_redis.kill()
    assert start_watcher(settings, file_model=file_model).ranker.name is None
