import numpy as np
import pytest

from stream_app.client.replay import replay_log
from stream_app.kafka.clients import run_coroutine
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.serving.journal_sampler import BURST_SEARCHES, SEARCHES_PER_SECOND, JournalSampler
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.served_record import compute_sampling_hashes
from tests.support.journals import HOTELS
from tests.support.services import wait_until


def test_sampling_is_rate_limited_until_the_sample_rate_is_known():
    search_ids, now = [f"s-{number}" for number in range(BURST_SEARCHES)], [100.0]
    sampler, hashes = JournalSampler(clock=lambda: now[0]), compute_sampling_hashes(search_ids)

    def select_indices():
        return set(sampler.select_searches(search_ids))

    assert len(select_indices()) == BURST_SEARCHES
    assert select_indices() == set()
    now[0] += 1
    assert select_indices() == set(hashes.argsort()[:SEARCHES_PER_SECOND])
    sampler.sample_rate = 1.0
    assert len(select_indices()) == len(select_indices()) == BURST_SEARCHES
    sampler.sample_rate = 0.1
    assert select_indices() == set(np.flatnonzero(hashes < 0.1))


@pytest.mark.parametrize("role", ["all", "rank"])
def test_whole_backlog_reaches_a_journal_that_has_capacity(settings, start_worker, role):
    log, journal = Marketplace(items=2).generate_log(2 * BURST_SEARCHES), Journal(RedisStore(settings))
    run_coroutine(replay_log(settings, HOTELS, log, shown=False))
    if role == "rank":
        start_worker("hotels", "--role", "learn", outcome_wait="1s")
        wait_until(journal.get_sample_rate, 60)
    start_worker("hotels", "--role", role, outcome_wait="1s")
    wait_until(lambda: journal.get_state().searches == len(log), 60)
    assert journal.get_state().outcomes["joined"] == log.outcomes.sum()
