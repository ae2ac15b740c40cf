"""Exponential backoff for operations that are retried."""

import asyncio


class Backoff:
    """Delays that start at `initial_delay` seconds and double up to `max_delay`.

    `attempt_count` is the number of delays taken since the last `reset`, so 0 marks the first failure of a series.
    """

    def __init__(self, initial_delay: float = 0.1, max_delay: float = 2.0) -> None:
        self.attempt_count = 0
        self._initial_delay = self._delay = initial_delay
        self._max_delay = max_delay

    def get_next_delay(self) -> float:
        """Count one failed attempt, and return the seconds to wait before the next."""
        self.attempt_count += 1
        delay, self._delay = self._delay, min(2 * self._delay, self._max_delay)
        return delay

    async def sleep(self) -> None:
        """Count one failed attempt, and sleep until the next is due."""
        await asyncio.sleep(self.get_next_delay())

    def reset(self) -> None:
        """Return to `initial_delay`, after a success."""
        self.attempt_count, self._delay = 0, self._initial_delay
