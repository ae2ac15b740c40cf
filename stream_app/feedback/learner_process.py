"""The learn role of a worker. It has a process of its own, so that ranking never waits for it."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable
from ctypes import c_double
from multiprocessing.sharedctypes import RawValue

import uvloop

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.consumer import STALL_SECONDS
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.runtime.subprocesses import spawn_process, stop_process
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.storage.redis_store import RedisStore
lazy from stream_app.feedback.finalizer import Finalizer
lazy from stream_app.feedback.journal_agent import JournalAgent
lazy from stream_app.feedback.retraining_scheduler import RetrainingScheduler

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
STOP_TIMEOUT_SECONDS = 8
RESTART_SECONDS = 2 * STALL_SECONDS  # without progress
_NICENESS = 5


class LearnerProcess:
    """Runs the journal agent, the finalizer and the retraining scheduler in a child process."""

    def __init__(self, settings: Settings, definition: Definition) -> None:
        self._arguments = settings, definition
        self._last_progress_time = RawValue(c_double, math.inf)  # by `time.monotonic`, which all processes share

    @property
    def stalled(self) -> bool:
        """Whether the journal's input waits and none is stored, although Kafka and Redis answer."""
        return time.monotonic() - self._last_progress_time.value > STALL_SECONDS

    async def run(self) -> None:
        """Keep the child running until cancelled, and restart it when it exits or stalls."""
        while True:
            self._last_progress_time.value = math.inf
            process = spawn_process("learner", _NICENESS, _run_learner, *self._arguments, self._last_progress_time)
            try:
                while process.is_alive():
                    if time.monotonic() - self._last_progress_time.value > RESTART_SECONDS:
                        logger.error("The journal agent has made no progress for %d s.", RESTART_SECONDS)
                        break
                    await asyncio.sleep(POLL_SECONDS)
            finally:
                await asyncio.to_thread(stop_process, process, STOP_TIMEOUT_SECONDS)
            logger.error("The learner process exited with code %s, and is restarted.", process.exitcode)
            await asyncio.sleep(1)


def _run_learner(settings: Settings, definition: Definition, last_progress_time: c_double) -> None:
    uvloop.run(_run_tasks(RedisStore(settings), definition, last_progress_time))


async def _run_tasks(store: RedisStore, definition: Definition, last_progress_time: c_double) -> None:
    agent, scheduler = JournalAgent(store, definition), RetrainingScheduler(store, definition)
    stop_requested = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_requested.set)

    async def report_progress() -> None:
        while not stop_requested.is_set():
            last_progress_time.value = agent.last_progress_time
            await asyncio.sleep(POLL_SECONDS)

    steps = Finalizer(store, definition).finalize_due_searches, scheduler.run_if_due
    try:
        await run_until_first_completed(report_progress(), agent.run(), *map(_repeat_step, steps))
    finally:
        scheduler.stopping.set()


async def _repeat_step(step: Callable[[], bool]) -> None:
    """Call `step` in a thread until cancelled, with a pause whenever it returns False or fails."""
    while True:
        try:
            if not await asyncio.to_thread(step):
                await asyncio.sleep(POLL_SECONDS)
        except Exception as error:
            logger.error(
                "Learning is paused: %s", error if isinstance(error, JugglerError) else format_redacted_error(error)
            )
            await asyncio.sleep(1)
