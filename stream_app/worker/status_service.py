"""A worker's part in the installation's status: it publishes its own report, and answers `GET /status`."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.reporting.status import Status
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.storage.redis_store import RedisStore
from stream_app.worker.status import build_status_without_redis, read_installation_status
from stream_app.worker.status_store import WorkerStatusStore

REPORT_INTERVAL_SECONDS = 1
_READ_TIMEOUT_SECONDS = 1.5
_CACHE_SECONDS = 0.5


class StatusService:
    """`build_worker_status` is called on the event loop. Redis is only ever used from other threads."""

    def __init__(
        self, settings: Settings, definition: Definition, build_worker_status: Callable[[], WorkerStatus]
    ) -> None:
        self._settings, self._definition, self._build_worker_status = settings, definition, build_worker_status
        self._store = WorkerStatusStore(RedisStore(settings))
        # A restarted container has the same host name and process id.
        self._worker_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._ready_at: float | None = None
        self._read_task: asyncio.Task[Status] | None = None
        self._cache_expiry = 0.0

    async def run(self) -> None:
        """Publish a report every `REPORT_INTERVAL_SECONDS` until cancelled, and a last one then."""
        write: asyncio.Task[None] | None = None
        try:
            while True:
                worker = self._measure_worker()
                if write is None or write.done():
                    write = asyncio.create_task(asyncio.to_thread(self._write_report, worker))
                await asyncio.sleep(REPORT_INTERVAL_SECONDS)
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                    if write:
                        await write
                    await asyncio.to_thread(self._write_report, replace(self._measure_worker(), stopped=True))

    async def get_status(self) -> Status:
        """Return an `InstallationStatus`, or a plain `Status` if Redis fails or is slow. `worker` is never cached."""
        if self._read_task is None or (self._read_task.done() and time.monotonic() > self._cache_expiry):
            self._read_task = asyncio.create_task(asyncio.to_thread(self._read_status, self._measure_worker()))
        done, _ = await asyncio.wait([self._read_task], timeout=_READ_TIMEOUT_SECONDS)
        worker = self._measure_worker()
        if done:
            status = done.pop().result()
        else:
            error = f"Redis at {self._settings.redis_address} did not answer in {_READ_TIMEOUT_SECONDS} s."
            status = build_status_without_redis(self._settings, error, worker=worker)
        if status.error:
            worker.redis_up, worker.problems = False, list(dict.fromkeys([*worker.problems, status.error]))
        return replace(status, worker=worker)

    def _measure_worker(self) -> WorkerStatus:
        worker, now = self._build_worker_status(), time.time()
        if worker.ready:
            self._ready_at = now
        problems = list(dict.fromkeys(problem.message for problem in worker.diagnostics))
        return replace(worker, id=self._worker_id, time=now, ready_at=self._ready_at, problems=problems)

    def _write_report(self, worker: WorkerStatus) -> None:
        with suppress(JugglerError):  # `get_status` reports an unavailable Redis
            self._store.write_report(worker)

    def _read_status(self, worker: WorkerStatus) -> Status:
        try:
            return read_installation_status(self._settings, self._definition, worker=worker)
        except JugglerError as error:
            return build_status_without_redis(self._settings, str(error), worker=worker)
        finally:
            self._cache_expiry = time.monotonic() + _CACHE_SECONDS
