"""A worker as a process: logging, runtime tuning, signals and shutdown."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading

from stream_app.kafka.clients import run_coroutine
from stream_app.runtime.logging_setup import set_up_logging
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.worker.http_api import HttpApi
from stream_app.worker.http_server import listen
from stream_app.worker.worker import Worker

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 12


def run_worker(worker: Worker) -> None:
    """Run `worker` until SIGTERM or SIGINT, then exit within `SHUTDOWN_TIMEOUT_SECONDS`. For the main thread only."""
    set_up_logging()
    run_coroutine(_serve_until_signal(worker))


async def _serve_until_signal(worker: Worker) -> None:
    await worker.start()
    api = HttpApi(worker)
    bytes(30 << 20)  # freeing a block this large raises glibc's mmap threshold, so batches reuse their memory
    gc.freeze()  # a full collection of numba's objects would stall ranking for 0.1 s
    gc.set_threshold(50_000)  # a batch makes thousands of short-lived containers, and no cycles
    sys.setswitchinterval(0.0005)  # bounds how long a thread that loads a model holds the GIL
    logging.getLogger("aiokafka").setLevel(logging.WARNING)
    async with listen(worker.settings.http, api.handle_request) as address:
        logger.info("Serving %s, policy %s, on http://%s", worker.definition.name, worker.definition.policy, address)
        try:
            await run_until_first_completed(worker.run(), _wait_for_signal())
        finally:
            _schedule_forced_exit(1)


async def _wait_for_signal() -> None:
    signal_received = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, signal_received.set)
    await signal_received.wait()
    logger.info("Stopping.")
    _schedule_forced_exit(0)


def _schedule_forced_exit(exit_code: int) -> None:
    """Exit after the timeout. That loses nothing, since no offset is committed before its output is delivered."""
    timer = threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()
