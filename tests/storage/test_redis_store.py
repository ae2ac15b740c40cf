import dataclasses
import re
import time
from contextlib import suppress
from pathlib import Path

import pytest
import redis

import stream_app
from stream_app.client.preflight import REDIS_COMMANDS, check_redis
from stream_app.feedback.publishing import load_active_model, publish_model
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.processes import find_free_port
from stream_app.local.services import Redis
from stream_app.messages.outcome_decoder import Outcome
from stream_app.runtime.subprocesses import spawn_process
from stream_app.storage.journal import Journal
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.redis_store import RedisStore, RedisUnavailableError
from stream_app.storage.retraining_state import RetrainingProgress, RetrainingStore
from stream_app.worker.status import read_installation_status
from tests.support.certificates import make_certificates
from tests.support.journals import (
    HOTELS,
    assert_same_log,
    extract_outcomes,
    finalize_journal,
    make_fixed_model,
    make_served_records,
)
from tests.support.redis_topologies import (
    PRIMARY_NAME,
    RedisCluster,
    connect,
    is_replica_in_sync,
    migrate_slot,
    start_sentinel,
)
from tests.support.services import wait_until

SECRET = "hunter-2"


def exercise_stores(settings, url):
    settings = dataclasses.replace(settings, redis=url)
    store, log = RedisStore(settings), Marketplace(items=5).generate_log(50)
    journal = Journal(store)
    journal.add_outcomes(extract_outcomes(log), time.time())
    journal.add_searches(make_served_records(log.batch)[0])
    finalize_journal(store, journal)
    assert_same_log(read_sample(journal, HOTELS).log, log)
    publish_model(settings, make_fixed_model(0.5))
    assert load_active_model(settings, HOTELS) == make_fixed_model(0.5)
    assert RetrainingStore(store).acquire_lock(
        "me", RetrainingProgress(RetrainingStore(store).request_retraining()), take=True
    )
    assert read_installation_status(settings).retraining.running.stage == "Starting"


def get_connection_error(settings, url):
    with pytest.raises(RedisUnavailableError) as raised:
        read_installation_status(dataclasses.replace(settings, redis=url))
    assert SECRET not in str(raised.value)
    return str(raised.value)


def test_password_is_used_and_never_printed(settings, own_redis):
    with redis.Redis(port=own_redis.port) as client:
        client.config_set("requirepass", f"{SECRET}@")
    address = f"127.0.0.1:{own_redis.port}"
    exercise_stores(settings, f"redis://:{SECRET}%40@{address}")
    for login in ("", f":{SECRET}@", f"nobody:{SECRET}@"):
        assert "refused the login" in get_connection_error(settings, f"redis://{login}{address}")
    assert "wrong option" in get_connection_error(settings, f"redis://{address}?pasword={SECRET}")
    own_redis.kill()
    assert f"Cannot reach Redis at redis://{address}" in get_connection_error(
        settings, f"redis://:{SECRET}%40@{address}"
    )


def test_tls_verifies_certificate(settings, group, tmp_path):
    port, certificates = find_free_port(), make_certificates(tmp_path)
    options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    Redis(group, *options, "--tls-cert-file", certificates.cert, "--tls-key-file", certificates.key).start()
    exercise_stores(settings, f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificates.ca}")
    assert "certificate verify failed" in get_connection_error(settings, f"rediss://127.0.0.1:{port}")
    assert "TLS needs rediss://" in get_connection_error(settings, f"redis://127.0.0.1:{port}")


def try_script(store, key):
    """Return the incremented counter `key`, or None while Redis is unavailable."""
    with suppress(RedisUnavailableError):
        return store.run_script("return redis.call('HINCRBY', KEYS[1], 'count', 1)", key)


def test_user_needs_only_documented_commands(settings, own_redis):
    docs = (Path(__file__).parents[2] / "docs/settings.md").read_text().replace("\\\n", " ")
    rules = (
        re.search(r"ACL SETUSER juggler (.*)", docs)[1]
        .replace("'", "")
        .replace("juggler:", f"{settings.prefix}:")
        .split()
    )
    assert {rule[1:].upper() for rule in rules} >= REDIS_COMMANDS.keys()
    connect(own_redis).execute_command("ACL", "SETUSER", "juggler", *rules, "-@dangerous")
    url = own_redis.url.replace("//", "//juggler:PASSWORD@")
    exercise_stores(settings, url)
    assert "error" not in [result.level for result in check_redis(dataclasses.replace(settings, redis=url))]


def test_every_command_of_scripts_is_checked():
    sources = [
        path.read_text() for path in Path(stream_app.__file__).parent.rglob("*") if path.suffix in (".py", ".lua")
    ]
    commands = {name.upper() for text in sources for name in re.findall(r"""\bp?call\(['"](\w+)['"]""", text)}
    assert {"HSET"} < commands <= {*REDIS_COMMANDS, "TIME"}


def test_cluster_works_through_slot_migration_and_failover_of_node_in_url(settings, group):
    cluster = RedisCluster(group)
    exercise_stores(settings, cluster.nodes[1].url)
    assert sum(bool(connect(node).dbsize()) for node in cluster.nodes[:3]) > 1

    journal = Journal(RedisStore(dataclasses.replace(settings, prefix="migrated", redis=cluster.nodes[0].url)))
    served_records = make_served_records(Marketplace(items=5).generate_log(30).batch)[0]
    journal.add_searches(served_records[:10])
    source = cluster.find_primary("{journal}")
    target = next(node for node in cluster.nodes[:3] if node is not source)
    with migrate_slot("{journal}", source, target), suppress(RedisUnavailableError):
        journal.add_searches(served_records[10:])
    journal.add_searches(served_records[10:])  # as the journal agent retries
    finalize_journal(journal.store, journal)
    assert len(read_sample(journal, HOTELS).log) == 30

    store = RedisStore(dataclasses.replace(settings, redis=target.url))
    assert try_script(store, "{journal}:counter") == 1
    wait_until(lambda: connect(target).wait(1, 1000))
    target.kill()
    assert wait_until(lambda: try_script(store, "{journal}:counter")) == 2
    child = spawn_process("child", 0, try_script, store, "{journal}:counter")
    child.join()
    seeds = f"{target.url},127.0.0.1:{source.port}"
    assert (
        wait_until(lambda: try_script(RedisStore(dataclasses.replace(settings, redis=seeds)), "{journal}:counter")) == 4
    )


def test_migration_to_node_without_slots_is_unavailability(settings, group):
    cluster = RedisCluster(group, has_replicas=False, primary_count=2)
    store = RedisStore(dataclasses.replace(settings, redis=cluster.nodes[0].url))
    keys = [f"{{journal}}:{number}" for number in range(4)]
    assert [try_script(store, key) for key in keys] == [1] * 4
    with migrate_slot("{journal}", cluster.find_primary("{journal}"), cluster.nodes[2]):
        counts = [try_script(store, key) for key in keys]
    assert [wait_until(lambda key=key: try_script(store, key)) for key in keys] == [
        3 if count else 2 for count in counts
    ]


def test_sentinel_failover_is_followed(settings, group):
    passwords = "--requirepass", SECRET, "--masterauth", SECRET, "--repl-diskless-sync-delay", "0"
    primary = Redis(group, *passwords)
    replica = Redis(group, *passwords, "--replicaof", "127.0.0.1", str(primary.port))
    for server in (primary, replica):
        server.start()
    wait_until(lambda: is_replica_in_sync(replica, password=SECRET))
    sentinel = start_sentinel(group, primary, SECRET, "sentinel-secret")
    url = f"redis://:{SECRET}@127.0.0.1:{find_free_port()},127.0.0.1:{sentinel.port}/2"
    settings = dataclasses.replace(settings, redis_sentinel=PRIMARY_NAME, redis_sentinel_password="sentinel-secret")
    exercise_stores(settings, url)
    assert "'other'" in get_connection_error(dataclasses.replace(settings, redis_sentinel="other"), url)
    servers = f"redis://:{SECRET}@127.0.0.1:{primary.port},127.0.0.1:{replica.port}"
    assert "not a cluster" in get_connection_error(dataclasses.replace(settings, redis_sentinel=None), servers)

    store = RedisStore(dataclasses.replace(settings, redis=url))
    assert try_script(store, "counter") == 1
    wait_until(lambda: connect(replica, password=SECRET, db=2).exists("counter"))
    primary.kill()
    assert wait_until(lambda: try_script(store, "counter")) == 2


def test_write_to_full_redis_is_atomic(settings, own_redis):
    journal = Journal(RedisStore(dataclasses.replace(settings, redis=own_redis.url)))
    clicks = [Outcome(str(n), "a", "click") for n in range(1000)]
    with redis.Redis(port=own_redis.port) as client:
        client.config_set("maxmemory", 1)
        with pytest.raises(RedisUnavailableError, match="is full"):
            journal.add_outcomes(clicks, time.time())
        assert client.dbsize() == 0
        client.config_set("maxmemory", 0)
    journal.add_outcomes(clicks, time.time())
    assert journal.get_state().waiting == 1000
