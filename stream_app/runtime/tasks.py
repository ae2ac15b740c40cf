"""Running coroutines concurrently."""

import asyncio
from collections.abc import Awaitable


async def run_until_first_completed(*awaitables: Awaitable[object]) -> None:
    """Run `awaitables` until one completes, then cancel the others and wait for them.

    Raises what the first one raised, as it is and not in an ExceptionGroup.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
