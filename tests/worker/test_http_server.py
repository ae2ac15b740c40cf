"""The server's bounds, with the limits lowered."""

import asyncio

import pytest
import uvloop
from aiohttp import web

from stream_app.config.settings import Address
from stream_app.worker import http_server
from stream_app.worker.http_server import BodyReader, HttpError, listen


def run_with_server(scenario):
    """Run the coroutine function `scenario` with a function that connects to a server which echoes body sizes."""

    async def run_scenario():
        body_reader, writers = BodyReader(), []

        async def echo_size(request):
            try:
                return web.Response(text=str(len(await body_reader.read_body(request))))
            except HttpError as error:
                return web.Response(status=error.status)

        async def connect():
            reader, writer = await asyncio.open_connection(*address)
            writers.append(writer)
            return reader, writer

        async with asyncio.timeout(60), listen(Address("127.0.0.1", 0), echo_size) as address:
            await scenario(connect)
            for writer in writers:
                writer.close()

    uvloop.run(run_scenario())


def send_request(connection, declared_size, sent_size, extra_header=b""):
    head = b"POST / HTTP/1.1\r\nHost: x\r\n%sContent-Length: %d\r\n\r\n" % (extra_header, declared_size)
    connection[1].write(head + b"x" * sent_size)


async def read_status(connection):
    return int((await connection[0].readuntil(b"\r\n\r\n")).split(b"HTTP/1.1 ")[1][:3])


async def wait_closed(connection):
    try:
        await connection[0].read()
    except ConnectionResetError:
        return


@pytest.fixture
def set_limit(monkeypatch):
    return lambda name, value: monkeypatch.setattr(http_server, name, value)


def test_stalled_body_gets_408_and_silent_connections_are_closed(set_limit):
    set_limit("READ_TIMEOUT_SECONDS", 0.5)

    async def scenario(connect):
        stalled = await connect()
        send_request(stalled, 100, 10)
        silent, partial_headers = await connect(), await connect()
        partial_headers[1].write(b"GET / HTTP/1.1\r\nHo")
        assert await read_status(stalled) == 408
        await wait_closed(silent)
        await wait_closed(partial_headers)

    run_with_server(scenario)


def test_connection_limit_evicts_silent_connections_and_keeps_the_one_in_use(set_limit):
    set_limit("MAX_CONNECTIONS", 8)
    set_limit("READ_TIMEOUT_SECONDS", 600)

    async def scenario(connect):
        active = await connect()
        send_request(active, 1, 1)
        assert await read_status(active) == 200
        silent = [await connect() for _ in range(40)]
        for connection in (await connect(), active):
            send_request(connection, 1, 1)
            assert await read_status(connection) == 200
        for connection in silent[:30]:
            await wait_closed(connection)

    run_with_server(scenario)


def test_uploads_past_the_byte_budget_get_503_while_small_requests_pass(set_limit):
    set_limit("MAX_BUFFERED_BYTES", 1_000_000)

    async def scenario(connect):
        uploads = [await connect() for _ in range(2)]
        for connection in uploads:
            send_request(connection, 800_000, 799_999)
        statuses = [asyncio.create_task(read_status(connection)) for connection in uploads]
        [refused], [pending] = await asyncio.wait(statuses, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result() == 503
        small = await connect()
        send_request(small, 10, 10)
        assert await read_status(small) == 200
        uploads[statuses.index(pending)][1].write(b"x")
        assert await pending == 200
        send_request(small, 900_000, 900_000)  # the budget has been released
        assert await read_status(small) == 200

    run_with_server(scenario)


def test_expect_header_gets_100_continue():
    async def scenario(connect):
        connection = await connect()
        send_request(connection, 5, 0, b"Expect: 100-continue\r\n")
        assert await read_status(connection) == 100
        connection[1].write(b"12345")
        assert await read_status(connection) == 200

    run_with_server(scenario)
