"""The learner process: a stall is reported and recovered from, and an unavailable Redis is no stall."""

import time

import psutil

from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore
from tests.support.services import Worker, is_alive, produce_messages, wait_until

SHORT_TIMEOUTS_PROGRAM = """
from stream_app.feedback import learner_process
learner_process.STALL_SECONDS, learner_process.RESTART_SECONDS, learner_process.STOP_TIMEOUT_SECONDS = 5, 8, 0
from stream_app.cli import main
main()
"""
INVALID_OUTCOME = {"search_id": "s", "item_id": "a", "type": "undeclared"}


def start_learn_worker(group, variables):
    return Worker(group, "hotels", "--role", "learn", program=("-c", SHORT_TIMEOUTS_PROGRAM), **variables).wait_ready()


def test_frozen_journal_agent_fails_the_health_check_and_is_restarted(settings, group, variables):
    worker, journal = start_learn_worker(group, variables), Journal(RedisStore(settings))
    wait_until(journal.get_watermark, 90)
    learner = max(psutil.Process(worker.process.pid).children(), key=lambda child: child.memory_info().rss)
    learner.suspend()
    produce_messages(settings, settings.topics.outcomes, [INVALID_OUTCOME])
    wait_until(lambda: worker.request("/health")[0] == 503)
    wait_until(lambda: journal.get_state().outcomes["invalid"] == 1, 90)
    assert not is_alive(learner)
    assert worker.request("/health")[0] == 200
    assert "no progress for 8 s" in worker.log_path.read_text()


def test_worker_stays_healthy_while_the_journal_waits_for_redis(settings, group, variables, own_redis):
    worker = start_learn_worker(group, variables | {"redis": own_redis.url})
    wait_until(lambda: worker.get_status().get("journal", {}).get("read_until"), 90)
    child_pids = {child.pid for child in psutil.Process(worker.process.pid).children()}
    own_redis.kill()
    produce_messages(settings, settings.topics.outcomes, [INVALID_OUTCOME])
    for _ in range(10):
        time.sleep(1)
        assert worker.request("/health")[0] == 200
    assert {child.pid for child in psutil.Process(worker.process.pid).children()} == child_pids
