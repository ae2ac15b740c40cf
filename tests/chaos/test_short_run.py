import pytest

from tests.chaos import faults
from tests.chaos.harness import ChaosHarness
from tests.support.services import wait_until


@pytest.mark.timeout(600)
def test_faults_lose_and_double_count_nothing(group):
    harness = ChaosHarness(group, seed=0, rate=400)
    harness.inject_faults([faults.fill_redis, faults.refuse_rankings, faults.kill_worker], 1)
    harness.inject_faults(
        [faults.wipe_redis, faults.recreate_topic, faults.send_transactions, faults.raise_in_ranker], 0
    )
    harness.inject_faults(
        [faults.kill_redis, faults.refuse_large_rankings, faults.kill_brokers, faults.terminate_worker], 0
    )
    harness.inject_faults([faults.exceed_request_limit, faults.send_invalid_header_names], 0)
    assert harness.finish() == {}
    assert harness.counts["searches checked in the journal"] > 1000


def test_checker_detects_loss_when_ack_precedes_delivery(group):
    def wait_for_commit(harness):
        wait_until(lambda: harness.workers[0].get_status()["worker"]["delivery_failures"])
        harness.wait_until_committed("rank", [harness.settings.topics.searches])
        yield

    harness = ChaosHarness(group, seed=0, workers=1, rate=400, role="rank", ack_early=True)
    harness.inject_faults([faults.refuse_rankings, wait_for_commit, faults.terminate_worker], 0)
    assert harness.finish()["lost"] > 0
