"""Running a BatchApp inside a test's event loop."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from stream_app.kafka import admin
from stream_app.kafka.faust_app import BatchApp


async def wait_until_async(check, seconds=60):
    """Poll `check`, which may return a coroutine, until it is true."""
    async with asyncio.timeout(seconds):
        while not (await result if asyncio.iscoroutine(result := check()) else result):
            await asyncio.sleep(0.02)


def list_records(fetch):
    return [record for records in fetch.records.values() for record in records]


def create_collector(values):
    """Return a handler that appends each record's value to `values`."""

    async def handle(fetch):
        values.extend(record.value for record in list_records(fetch))

    return handle


@asynccontextmanager
async def run_app(settings, handle, topics=None, **options):
    """Yield the consumer of a ready app in the rank group, which by default reads the searches topic."""
    app = BatchApp(settings, "rank", topics or [settings.topics.searches], handle, **options)
    task = asyncio.create_task(app.run())
    try:
        await wait_until_async(lambda: app.consumer.ready or (task.done() and task.result()))
        yield app.consumer
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def fetch_lag(settings):
    return await admin.fetch_group_lag(settings, "rank", [settings.topics.searches])


async def is_all_committed(settings):
    return await fetch_lag(settings) == 0
