import dataclasses
import time

import pytest
from msgspec.structs import replace

from stream_app.reporting.worker_status import HistoryPoint, RepairCount
from stream_app.storage.redis_store import RedisStore, RedisUnavailableError
from stream_app.worker import status_store
from stream_app.worker.status_store import WorkerStatusStore
from tests.support.statuses import make_worker_status


def test_totals_cover_past_and_present_workers(settings):
    store = RedisStore(settings)
    first, second = WorkerStatusStore(store), WorkerStatusStore(store)
    worker = make_worker_status(id="a", started=1000, searches={"model": 5}, dead_letters={"bad: x": 2})
    first.write_report(worker)
    first.write_report(replace(worker, searches={"model": 7}, stopped=True))
    repairs = [RepairCount("missing", "a:b", 4)]
    second.write_report(make_worker_status(id="b", searches={"model": 1, "off": 3}, repairs=repairs))

    workers, totals = WorkerStatusStore(store).read_reports()
    assert [(worker.id, worker.stopped) for worker in workers] == [("a", True), ("b", False)]
    assert (totals.since, totals.searches, totals.dead_letters) == (1000, {"model": 8, "off": 3}, {"bad: x": 2})
    assert totals.repairs == repairs
    assert totals.last_dead_letter_at == pytest.approx(time.time(), abs=30)


@pytest.mark.parametrize("takes_effect", [True, False])
def test_failed_write_is_counted_once(settings, monkeypatch, takes_effect):
    store = RedisStore(settings)
    reports, run_script = WorkerStatusStore(store), store.run_script

    def fail_script(*arguments):
        if takes_effect:
            run_script(*arguments)
        raise RedisUnavailableError("timeout")

    reports.write_report(make_worker_status(searches={"model": 1}))
    with monkeypatch.context() as patch:
        patch.setattr(store, "run_script", fail_script)
        for count in (10, 100):
            with pytest.raises(RedisUnavailableError):
                reports.write_report(make_worker_status(searches={"model": count}))
    reports.write_report(make_worker_status(searches={"model": 1000}))
    assert reports.read_reports()[1].searches == {"model": 1000}


def test_history_is_whole_and_on_the_readers_clock(settings):
    reports, worker_time = WorkerStatusStore(RedisStore(settings)), time.time() - 3600
    points = [HistoryPoint(time=worker_time + n, rate=n, dead_letters=0, lag=0, p50=None, p99=None) for n in range(65)]
    for count in range(60, 66):
        reports.write_report(make_worker_status(time=points[count - 1].time, history=points[:count]))
    (worker,), _ = reports.read_reports()
    assert [point.rate for point in worker.history] == list(range(65))
    assert worker.history[-1].time == worker.time == pytest.approx(time.time(), abs=30)


def test_old_reports_are_deleted_and_their_counts_kept(settings):
    store = RedisStore(settings)
    WorkerStatusStore(store).write_report(make_worker_status(id="old", searches={"model": 2}))
    key = store.build_key("status", "workers")
    with store.open_client() as client:
        client.hset(key, "time:old", time.time() - status_store.REPORT_RETENTION_SECONDS - 1)
        WorkerStatusStore(store).write_report(make_worker_status(id="new"))
        assert not [name for name in client.hkeys(key) if name.endswith(b":old")]
    workers, totals = WorkerStatusStore(store).read_reports()
    assert ([worker.id for worker in workers], totals.searches) == (["new"], {"model": 2})


def test_full_redis_still_takes_reports(settings, own_redis):
    store = RedisStore(dataclasses.replace(settings, redis=own_redis.url))
    reports = WorkerStatusStore(store)
    reports.read_reports()
    with store.open_client() as client:
        client.config_set("maxmemory", 1)
    reports.write_report(make_worker_status())
    assert len(reports.read_reports()[0]) == 1
