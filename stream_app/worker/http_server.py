"""An aiohttp server with bounds on connections, read times and buffered request bytes."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.web_protocol import RequestHandler

from stream_app.config.settings import Address
from stream_app.errors import JugglerError
from stream_app.messages.limits import MAX_MESSAGE_BYTES

READ_TIMEOUT_SECONDS = 10  # for a new connection's first headers, and for any request's body
IDLE_TIMEOUT_SECONDS = 75  # between requests; longer than the 60 s for which load balancers reuse a connection
MAX_CONNECTIONS = 1024
MAX_BUFFERED_BYTES = 64_000_000  # of all request bodies that are being read
_SMALL_BODY_BYTES = 2**16  # exempt from `MAX_BUFFERED_BYTES`, so that stalled uploads do not block ordinary searches

type Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class HttpError(Exception):
    """Ends a request with `status` and a JSON object whose key `error` is `message`."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers or {}


class BodyReader:
    """Reads request bodies within `MAX_MESSAGE_BYTES` each, `MAX_BUFFERED_BYTES` in all and the read timeout."""

    def __init__(self) -> None:
        self._buffered_bytes = 0

    async def read_body(self, request: web.BaseRequest) -> bytes:
        """Return the decompressed body of `request`. Raises HttpError with the status 408, 413 or 503."""
        content = request.content
        if content.is_eof() and content.total_bytes <= _SMALL_BODY_BYTES:
            return content.read_nowait()
        _check_body_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # aiohttp takes any output for the start of the response
        chunks: list[bytes] = []
        byte_count = 0
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                while chunk := await content.readany():
                    chunks.append(chunk)
                    byte_count += len(chunk)
                    self._buffered_bytes += len(chunk)
                    _check_body_size(byte_count)
                    if self._buffered_bytes > MAX_BUFFERED_BYTES and byte_count > _SMALL_BODY_BYTES:
                        message = f"Uploads in progress exceed {MAX_BUFFERED_BYTES:,} bytes. Retry the request."
                        raise HttpError(503, message, {"Retry-After": "1"})
            return b"".join(chunks)
        except TimeoutError:
            raise HttpError(408, f"The request body did not arrive within {READ_TIMEOUT_SECONDS} s.") from None
        finally:
            self._buffered_bytes -= byte_count
            chunks.clear()  # an exception's traceback would keep them until the next garbage collection


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_MESSAGE_BYTES:
        raise HttpError(413, f"The request is over the limit of {MAX_MESSAGE_BYTES:,} bytes.")


class _BoundedServer(web.Server):
    """Closes connections that time out. At `max_connections`, a new connection evicts the least recently used one."""

    def __init__(self, handler: Handler, max_connections: int) -> None:
        super().__init__(self._handle_request, access_log=None, lingering_time=2, read_bufsize=_SMALL_BODY_BYTES)
        self._handler, self._max_connections = handler, max_connections
        # Each maps a connection to its deadline, in ascending order of deadlines.
        self._new_connections: dict[RequestHandler, float] = {}
        self._used_connections: dict[RequestHandler, float] = {}

    def connection_made(self, handler: RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        new, used = self._new_connections, self._used_connections
        if len(new) + len(used) >= self._max_connections:
            self._abort_connection(next(iter(new if len(new) > self._max_connections // 4 else used)))
        new[handler] = time.monotonic() + READ_TIMEOUT_SECONDS

    def connection_lost(self, handler: RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._remove_deadline(handler)

    async def close_expired_connections(self) -> None:
        """Check the deadlines every second, until cancelled."""
        while True:
            await asyncio.sleep(1)
            for connections in (self._new_connections, self._used_connections):
                while connections and next(iter(connections.values())) < time.monotonic():
                    self._abort_connection(next(iter(connections)))

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._remove_deadline(request.protocol):
            self._used_connections[request.protocol] = time.monotonic() + IDLE_TIMEOUT_SECONDS
        return await self._handler(request)

    def _remove_deadline(self, connection: RequestHandler) -> float | None:
        return self._used_connections.pop(connection, None) or self._new_connections.pop(connection, None)

    def _abort_connection(self, connection: RequestHandler) -> None:
        self._remove_deadline(connection)
        if connection.transport:
            connection.transport.abort()


@asynccontextmanager
async def listen(address: Address, handler: Handler) -> AsyncIterator[Address]:
    """Serve `handler` on `address` while the block runs. Yields the address, with the actual port if it was 0."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # half is reserved for Kafka, Redis and files
    is_unlimited = descriptor_limit == resource.RLIM_INFINITY
    server = _BoundedServer(handler, MAX_CONNECTIONS if is_unlimited else min(MAX_CONNECTIONS, descriptor_limit // 2))
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    expiry_task = asyncio.create_task(server.close_expired_connections())
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            raise JugglerError(
                f"Cannot serve HTTP on {address}: {error.strerror}. "
                "Give each worker its own JUGGLER_HTTP; port 0 takes any free one."
            ) from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        expiry_task.cancel()
        await runner.cleanup()
