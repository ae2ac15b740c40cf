"""Ranking the searches of concurrent HTTP requests as one batch."""

import asyncio
import time
from typing import Any, NamedTuple

import numpy as np

from stream_app.messages.codecs import Codec
from stream_app.serving.ranking_pipeline import RankingPipeline
from stream_app.serving.served_record_buffer import ServedRecordBuffer
from stream_app.serving.stats import WorkerStats

MAX_LINGER_SECONDS = 0.001
_IDLE_SECONDS = 0.005  # without a batch for this long, the next request does not linger
_MAX_BATCH_BYTES = 2**21

#: For each record of a request: its rankings (a transform may give none or several), or why it is invalid.
type RecordResults = list[list[Any] | str]


class RankOptions(NamedTuple):
    """Requests are batched only with others that have the same options."""

    codec: Codec
    journal: bool
    explain: bool


class _Request(NamedTuple):
    values: list[bytes]
    received: float
    future: asyncio.Future[RecordResults]


class RequestBatcher:
    """Ranks the requests that arrive in one iteration of the event loop together.

    Under load, a batch also waits up to `MAX_LINGER_SECONDS` until it has as many requests as the previous one. A
    single caller, or the first one after an idle period, never waits.
    """

    def __init__(self, pipeline: RankingPipeline, served_buffer: ServedRecordBuffer, stats: WorkerStats) -> None:
        self._pipeline, self._served_buffer, self._stats = pipeline, served_buffer, stats
        self._pending: dict[RankOptions, list[_Request]] = {}
        self._pending_count = self._pending_bytes = self._expected_count = 0
        self._flushed_at = 0.0
        self._timer: asyncio.Handle | None = None
        self._is_flush_due = False

    def rank_records(self, values: list[bytes], options: RankOptions) -> asyncio.Future[RecordResults]:
        """Queue the encoded records `values` of one request, and return the future of their results."""
        loop, now = asyncio.get_running_loop(), time.time()
        request = _Request(values, now, loop.create_future())
        self._pending.setdefault(options, []).append(request)
        self._pending_count += 1
        self._pending_bytes += sum(map(len, values))
        if self._pending_bytes > _MAX_BATCH_BYTES:
            self._flush()
        elif self._pending_count >= self._expected_count or now > self._flushed_at + _IDLE_SECONDS:
            if not self._is_flush_due:
                self._cancel_timer()
                self._timer, self._is_flush_due = loop.call_soon(self._flush), True
        elif self._timer is None:
            self._timer = loop.call_later(MAX_LINGER_SECONDS, self._flush)
        return request.future

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._is_flush_due = None, False

    def _flush(self) -> None:
        self._cancel_timer()
        pending, self._expected_count = self._pending, self._pending_count
        self._pending, self._pending_count, self._pending_bytes = {}, 0, 0
        for options, requests in pending.items():
            self._complete_requests(requests, options)
        self._flushed_at = time.time()

    def _complete_requests(self, requests: list[_Request], options: RankOptions) -> None:
        try:
            results = self._rank_requests(requests, options)
        except Exception as error:  # bisect the batch, so that the error fails one request
            if half := len(requests) // 2:
                self._complete_requests(requests[:half], options)
                self._complete_requests(requests[half:], options)
            elif not requests[0].future.done():
                requests[0].future.set_exception(error)
            return
        start = 0
        for values, _, future in requests:
            if not future.done():  # a handler is cancelled on shutdown
                future.set_result(results[start : start + len(values)])
            start += len(values)

    def _rank_requests(self, requests: list[_Request], options: RankOptions) -> RecordResults:
        values = [value for request in requests for value in request.values]
        decoded = self._pipeline.get_decoder(options.codec).decode(values)
        record_times = [request.received for request in requests for _ in request.values]
        received = np.array([record_times[index] for index in decoded.accepted_indices])
        rankings, served_records = self._pipeline.rank_searches(
            decoded, received, journal=options.journal, explain=options.explain
        )
        self._served_buffer.add_records(served_records)
        self._stats.latency["http"].add_latencies(time.time() - received)
        results: list[Any] = [[] for _ in values]
        for index, ranking in zip(decoded.accepted_indices, rankings, strict=True):
            results[index].append(ranking)
        for index, reason in decoded.rejected:
            results[index] = reason
        return results
