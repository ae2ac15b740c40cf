"""The journal under memory pressure and in a changing cluster, each test on a Redis of its own."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import redis
from msgspec.structs import replace

from stream_app.local.marketplace_simulator import Marketplace
from stream_app.local.processes import find_free_port
from stream_app.local.services import Redis
from stream_app.messages.outcome_decoder import Impressions, Outcome
from stream_app.storage.journal import Journal
from stream_app.storage.journal_health import find_journal_problems
from stream_app.storage.journal_sample import read_sample
from stream_app.storage.redis_store import RedisStore, RedisUnavailableError
from stream_app.storage.served_record import compute_sampling_hashes
from tests.support.journals import HOTELS, finalize_journal, list_journal_keys, make_served_records
from tests.support.services import wait_until

WINDOW = 1800


@pytest.fixture
def client(own_redis):
    with redis.Redis(port=own_redis.port) as client:
        yield client


@pytest.fixture(scope="module")
def template():
    return make_served_records(Marketplace(items=10).generate_searches(1).batch)[0][0]


def open_journal(settings, url, **overrides):
    return Journal(RedisStore(dataclasses.replace(settings, redis=url, **overrides)))


def add_clicked_searches(journal, template, search_ids, now=None, **attributes):
    """Add a search for each of `search_ids` that workers would sample, and a click for each."""
    now, sample_rate = now or time.time(), journal.get_sample_rate() or 1
    sampled_ids = np.array(search_ids)[compute_sampling_hashes(search_ids) < sample_rate].tolist()
    journal.add_outcomes([Outcome(search_id, template.get_item_ids()[0], "click") for search_id in search_ids], now)
    journal.add_searches(
        [replace(template, search_id=search_id, received_at=now, **attributes) for search_id in sampled_ids]
    )


def list_problem_codes(journal):
    return [problem.code for problem in find_journal_problems(journal.get_state())]


@pytest.mark.parametrize("searches_per_step", [60, 1500])
def test_capacity_holds_a_uniform_sample_of_the_whole_window(settings, own_redis, client, template, searches_per_step):
    capacity, start = 1_500_000, time.time()  # a step is one attribution window, and the journal's is 30 of them
    journal = open_journal(settings, own_redis.url, journal_bytes=capacity, journal_window=30 * WINDOW)
    for step in range(1, 41):
        search_ids = [f"{step}-{n}" for n in range(searches_per_step)]
        add_clicked_searches(journal, template, search_ids, start + step * WINDOW, timestamp=step)
        assert journal.get_state().bytes <= capacity
        finalize_journal(journal.store, journal, start + step * WINDOW + 1)
    assert 0.6 * capacity < sum(client.memory_usage(key, samples=0) for key in list_journal_keys(journal)) <= capacity
    log = read_sample(journal, HOTELS).log
    thirds = np.histogram(log.batch.timestamps, [10.5, 20.2, 29.8, 39.5])[0]
    assert thirds.sum() == len(log) > 350
    assert thirds.min() > 0.7 * thirds.max()
    assert log.outcomes.sum() == len(log)  # no search is kept without its outcome


def test_journal_fits_itself_to_a_redis_that_evicts(settings, own_redis, client, template):
    client.config_set("maxmemory", 8_000_000, "maxmemory-policy", "volatile-lru")
    journal = open_journal(settings, own_redis.url)
    for step in range(20):
        add_clicked_searches(journal, template, [f"{step}-{n}" for n in range(300)])
    finalize_journal(journal.store, journal)
    log = read_sample(journal, HOTELS).log
    assert client.info("stats")["evicted_keys"] == 0
    assert 800 < log.outcomes.sum() == len(log) == journal.get_state().searches < 6000
    assert list_problem_codes(journal) == ["journal_memory_limited"]


def test_evictions_are_detected_and_reported_without_the_info_command(settings, own_redis, client, template):
    client.execute_command("ACL", "SETUSER", "limited", "on", ">secret", "~*", "+@all", "-@dangerous")
    journal = open_journal(settings, f"redis://limited:secret@127.0.0.1:{own_redis.port}")
    add_clicked_searches(journal, template, list(map(str, range(2000))))
    finalize_journal(journal.store, journal)
    client.delete(*[key for key in list_journal_keys(journal) if b":search:" in key][:1000])  # as an eviction does
    wait_until(lambda: finalize_journal(journal.store, journal) or journal.get_state().evicted_at)
    finalize_journal(journal.store, journal)
    state = journal.get_state()
    assert state.counters["searches_evicted"] == 1000
    assert 500 < state.searches == len(read_sample(journal, HOTELS).log) < 1000
    assert list_problem_codes(journal) == ["journal_evictions"]


def test_lowering_the_capacity_frees_a_full_redis_in_bounded_steps(settings, own_redis, client, template):
    journal = open_journal(settings, own_redis.url)
    add_clicked_searches(journal, template, list(map(str, range(4000))))
    finalize_journal(journal.store, journal)
    client.config_set("maxmemory", client.info("memory")["used_memory"] // 2)
    with pytest.raises(RedisUnavailableError, match="is full"):
        add_clicked_searches(journal, template, ["new"])
    client.config_resetstat()
    journal = open_journal(settings, own_redis.url, journal_bytes=1_000_000)
    add_clicked_searches(journal, template, ["new"])
    assert journal.find_search("new").outcomes
    assert journal.get_state().bytes <= 1_000_000
    assert client.info("commandstats")["cmdstat_evalsha"]["calls"] > (4000 - journal.get_state().searches) / 250


def test_one_search_cannot_displace_the_journal(settings, own_redis, template):
    journal = open_journal(settings, own_redis.url, journal_bytes=8_000_000)
    add_clicked_searches(journal, template, list(map(str, range(2500))))
    pages = [Impressions("0", [f"{page}-{n:040}" for n in range(5000)], 0) for page in range(30)]
    journal.add_outcomes([*pages, Outcome("0", template.get_item_ids()[1], "booking")], time.time())
    state = journal.get_state()
    assert (state.waiting, state.sample_rate) == (2500, 1)
    assert state.counters["pages_oversized"] >= 29
    assert len(journal.find_search("0").outcomes) == 2


def test_slot_migration_loses_nothing(settings, group, template):
    bus_ports = [find_free_port() for _ in range(2)]
    nodes = [Redis(group, "--cluster-enabled", "yes", "--cluster-port", str(port)) for port in bus_ports]
    source, target = clients = [redis.Redis(port=node.port, protocol=2) for node in nodes]
    for node in nodes:
        node.start()
    source.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)  # the target is a new node
    target.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
    wait_until(lambda: all(client.cluster("info")["cluster_state"] == "ok" for client in clients))
    journal = open_journal(settings, nodes[0].url)
    add_clicked_searches(journal, template, [f"before-{n}" for n in range(100)])

    def add_with_retries():
        try:
            add_clicked_searches(journal, template, [f"during-{n}" for n in range(100)])
        except RedisUnavailableError:
            return False
        return True

    def migrate_keys(count):
        keys = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, count)
        source.execute_command("MIGRATE", "127.0.0.1", nodes[1].port, "", 0, 10_000, "KEYS", *keys)

    slot = source.execute_command("CLUSTER", "KEYSLOT", journal.build_key("state"))
    source_id, target_id = (client.execute_command("CLUSTER", "MYID") for client in clients)
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    migrate_keys(50)
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(wait_until, add_with_retries, 60)
        time.sleep(0.5)
        migrate_keys(1000)
        for client in (target, source):
            client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        writer.result()
    finalize_journal(journal.store, journal)
    log = read_sample(journal, HOTELS).log
    assert len(log) == log.outcomes.sum() == journal.get_state().outcomes["joined"] == 200
