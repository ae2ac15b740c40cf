from stream_app.runtime.retry import Backoff


def test_delay_doubles_up_to_maximum_until_reset():
    backoff = Backoff(1, 5)
    assert ([backoff.get_next_delay() for _ in range(5)], backoff.attempt_count) == ([1, 2, 4, 5, 5], 5)
    backoff.reset()
    assert (backoff.attempt_count, backoff.get_next_delay()) == (0, 1)
