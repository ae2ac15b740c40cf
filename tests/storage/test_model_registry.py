import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from stream_app.config.definition import Route
from stream_app.experiment.policy_experiment import build_experiment
from stream_app.feedback.publishing import load_active_model, publish_model
from stream_app.ranking.model import Model
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.records import NewerFormatError
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import MAX_MODELS, RegistryError, RegistrySnapshot
from tests.support.journals import HOTELS, make_fixed_model


@pytest.fixture
def registry(settings):
    return ModelRegistry(RedisStore(settings))


def get_active_version(registry, definition=HOTELS):
    return registry.read_index().get_deployment(definition).active_version


def publish_models(settings, *weights):
    return [publish_model(settings, make_fixed_model(weight)) for weight in weights]


def test_only_a_model_that_passed_the_gate_is_promoted(settings, registry):
    statuses = ["promoted", "rejected", "inconclusive"]
    results = [publish_model(settings, make_fixed_model(0.5, status)) for status in statuses]
    assert [(result.version, result.status) for result in results] == list(enumerate(statuses, 1))
    assert load_active_model(settings, HOTELS) == make_fixed_model(0.5)
    assert registry.read_index().get_entry(2).gate_result.status == "rejected"


def test_manual_promotion_leaves_the_model_waiting(settings, registry):
    result = publish_model(dataclasses.replace(settings, promote="manual"), make_fixed_model(0.5))
    assert (result.status, result.cause, get_active_version(registry)) == ("waiting", "manual", None)
    assert "juggler models promote 1" in result.reason
    registry.promote_model(1)
    assert get_active_version(registry) == 1
    with pytest.raises(RegistryError, match=r"no model 7\. It has: 1"):
        registry.promote_model(7)


def test_publishing_a_policy_that_no_worker_serves_says_so(settings, registry):
    registry.register_definition(replace(HOTELS, routes=[Route(when={"country": "DE"}, policy="II")]))
    results = {
        policy: publish_model(settings, make_fixed_model(0.5, definition=HOTELS.with_options(policy=policy)))
        for policy in (HOTELS.policy, "II", "III")
    }
    assert [result.cause for result in results.values()] == [None, None, "unserved"]
    assert "nothing serves it" in str(results["III"])
    assert "is promoted" in str(results["II"])


def test_timed_retraining_does_not_undo_a_rollback(settings, registry):
    publish_models(settings, 0.4, 0.5)
    assert registry.roll_back_model().version == 1
    assert publish_model(settings, make_fixed_model(0.6), timed=True).cause == "cooldown"
    assert registry.roll_back_model().version is None
    with pytest.raises(RegistryError, match="nothing to roll back"):
        registry.roll_back_model()
    assert publish_model(settings, make_fixed_model(0.7)).status == "promoted"  # this one was requested
    assert publish_model(settings, make_fixed_model(0.8), timed=True).status == "promoted"


def test_pinned_model_blocks_automatic_promotion_and_rollback(settings, registry):
    publish_models(settings, 0.4, 0.5)
    registry.pin_model(1)
    assert publish_model(settings, make_fixed_model(0.6)).cause == "pinned"
    assert registry.roll_back_if_unchanged(registry.read_index().get_deployment(), 1, 60, "a floor") is None
    assert get_active_version(registry) == 1
    registry.unpin_model()
    assert publish_model(settings, make_fixed_model(0.7), timed=True).status == "promoted"


def test_two_monitors_roll_back_one_model(settings, registry):
    publish_models(settings, 0.4, 0.5)
    deployment = registry.read_index().get_deployment()
    assert [bool(registry.roll_back_if_unchanged(deployment, 1, 60, "a floor")) for _ in range(2)] == [True, False]
    assert get_active_version(registry) == 1


def test_rollback_applies_to_a_served_model_file_and_survives_a_restart(settings, registry):
    model = make_fixed_model(0.9)
    publish_models(settings, 0.4)
    registry.register_model_file(HOTELS, model)
    assert registry.roll_back_model().version is None
    for served_model in (None, model):
        registry.register_model_file(HOTELS, served_model)
    assert registry.read_index().get_deployment().is_file_rolled_back(model.digest)
    assert get_active_version(registry) == 1
    registry.unpin_model()
    assert not registry.read_index().get_deployment().is_file_rolled_back(model.digest)


def test_pruning_keeps_the_active_model_of_each_deployment(settings, registry):
    other = HOTELS.with_options(policy="III")
    publish_model(settings, make_fixed_model(0.4, definition=other))
    publish_models(settings, 0.5)
    for _ in range(MAX_MODELS + 5):
        publish_model(settings, make_fixed_model(0.6, "rejected"))
    assert (get_active_version(registry, other), get_active_version(registry)) == (1, 2)
    assert sorted(registry.read_index().entries) == [1, 2, *range(8, MAX_MODELS + 8)]
    with pytest.raises(RegistryError):
        registry.get_model_bytes(7)
    registry.register_definition(other)
    assert registry.read_index().get_deployment().definition == other


def test_concurrent_publishers_get_distinct_versions(settings, registry):
    models = [make_fixed_model(0.3 + n / 100) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        versions = [result.version for result in pool.map(lambda model: publish_model(settings, model), models)]
    assert sorted(versions) == list(range(1, 17))
    assert [Model.from_bytes(registry.get_model_bytes(version)) for version in versions] == models


def test_snapshot_restores_a_lost_experiment_but_not_a_stopped_one(registry):
    registry.register_definition(HOTELS)
    experiment = build_experiment(HOTELS, "spring", {"I": 0.5, "II": 0.5}, None, time.time())
    snapshot = RegistrySnapshot(0, registry.read_index().get_deployment(), experiment=experiment)
    assert snapshot.is_ahead_of(registry.read_index())
    registry.restore_snapshot(snapshot)
    assert [served.policy for served in registry.read_index().get_served_policies(HOTELS)] == [HOTELS.policy, "I", "II"]
    with pytest.raises(RegistryError, match="spring is running"):
        registry.start_experiment(experiment)
    registry.stop_experiment()
    assert not snapshot.is_ahead_of(registry.read_index())
    assert registry.read_index().get_served_policies(HOTELS) == [HOTELS]


def test_registry_keeps_format_1_until_a_change_needs_format_2(settings, registry):
    """Workers of the previous release follow pins and rollbacks during a rolling upgrade."""
    publish_models(settings, 0.4, 0.5)
    store = RedisStore(settings)
    key = store.build_key("registry", "models")
    with store.open_client() as client:
        client.hset(key, "catalog", b"JG\x01" + client.hget(key, "catalog")[3:])
        registry.register_definition(HOTELS)
        registry.register_model_file(HOTELS, None)
        registry.set_exploration(HOTELS, False)
        for change in (registry.roll_back_model, registry.pin_model, registry.unpin_model):
            change()
        assert client.hget(key, "catalog")[2] == 1
        registry.set_exploration(HOTELS, True)
        assert client.hget(key, "catalog")[2] == 2
        client.hset(key, "catalog", b"JG\x03anything")
    with pytest.raises(NewerFormatError, match="The registry has format 3"):
        publish_models(settings, 0.5)
