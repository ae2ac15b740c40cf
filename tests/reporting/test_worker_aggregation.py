from hypothesis import given
from hypothesis import strategies as st

from stream_app.reporting.worker_aggregation import compute_throughput
from stream_app.reporting.worker_status import HistoryPoint
from tests.support.statuses import make_worker_status

NOW = 10_000.0


def make_history(rate, end_time, interval):
    times = [end_time - interval * age for age in reversed(range(60))]
    return [HistoryPoint(time=time, rate=rate, dead_letters=0, lag=1, p50=rate, p99=rate) for time in times]


@given(st.lists(st.tuples(st.integers(1, 100), st.floats(0, 2), st.floats(1, 1.2)), min_size=1, max_size=4))
def test_rates_add_up_whatever_the_phase_of_the_workers_timers(timers):
    workers = [
        make_worker_status(time=NOW, ready_at=NOW, lag=3, history=make_history(rate, NOW - age, interval))
        for rate, age, interval in timers
    ]
    throughput, rates = compute_throughput(workers, NOW), [rate for rate, _, _ in timers]
    assert {point.rate for point in throughput.history[-50:]} == {throughput.rate} == {sum(rates)}
    assert (throughput.p99, throughput.lag, throughput.is_lag_stale) == (max(rates), 3 * len(timers), False)


def test_lag_of_a_disconnected_worker_is_stale_and_a_stopped_worker_has_none():
    stopped = make_worker_status(time=NOW, ready_at=NOW, lag=100, stopped=True)
    disconnected = make_worker_status(time=NOW, ready=False, ready_at=NOW - 40, lag=7)
    throughput = compute_throughput([stopped, disconnected], NOW)
    assert (throughput.lag, throughput.lag_time, throughput.is_lag_stale) == (7, NOW - 40, True)
