"""A Faust app whose agent gets one event for each fetch, and acks it only after delivery.

Stock Faust starts four tasks for each record, and acks a record even if the agent raises. Here
the consumer is replaced, along with the parts of Faust that need it: tables, replies and the web.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import faust
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, ConsumerMessage

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.kafka.consumer import Fetch, GroupConsumer, ReadyCounter
from stream_app.runtime.retry import Backoff
from stream_app.runtime.tasks import run_until_first_completed

logger = logging.getLogger(__name__)

type Delivery = Callable[[], Awaitable[None]]
type Handler = Callable[[Fetch], Awaitable[Delivery | None]]


class BatchApp:
    """Calls `handle` with each fetch from `topics`, one at a time, at least once.

    A handler may return a delivery: the rest of its work, which then overlaps the handling of the
    next fetch. Deliveries run one at a time, in order. A fetch's offsets are committed only after
    its handler and its delivery have returned. A handler that raises is called again, with backoff,
    until it succeeds or a rebalance revokes the fetch. A delivery that raises ends `run`. See GroupConsumer
    for `count_ready`.
    """

    def __init__(
        self,
        settings: Settings,
        role: str,
        topics: Sequence[str],
        handle: Handler,
        count_ready: ReadyCounter | None = None,
    ) -> None:
        self.consumer = GroupConsumer(settings, role, topics, count_ready)
        self._name = settings.get_group_id(role)
        self._handle = handle

    async def run(self) -> None:
        """Consume until cancelled."""
        app = _App(self._name, self.consumer)
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def run_agent(stream: Any) -> None:
            try:
                await self._consume(stream)
            except Exception as error:  # Faust would restart the agent, and skip the event
                failure.set_exception(error)

        app.agent(app.topic(*self.consumer.topics), name=self._name)(run_agent)
        try:
            await app.start()
            await run_until_first_completed(self.consumer.run(app.consumer.publish_fetch), failure)
        finally:
            await app.stop()

    async def _consume(self, stream: Any) -> None:
        deliveries: asyncio.Queue[tuple[Delivery | None, Any]] = asyncio.Queue()

        async def handle_events() -> None:
            async for event in stream.noack().events():
                delivery = await self._handle_with_retries(event.value)
                await deliveries.join()
                deliveries.put_nowait((delivery, event))

        async def deliver_and_ack() -> None:
            while True:
                delivery, event = await deliveries.get()
                if delivery:
                    await delivery()
                event.ack()
                deliveries.task_done()

        await run_until_first_completed(handle_events(), deliver_and_ack())

    async def _handle_with_retries(self, fetch: Any) -> Delivery | None:
        backoff = Backoff()
        while self.consumer.owns(fetch):
            try:
                return await self._handle(fetch)
            except Exception as error:
                if not backoff.attempt_count:
                    logger.error("%s will retry: %s", self._name, error, exc_info=not isinstance(error, JugglerError))
                await backoff.sleep()
        return None


class _Consumer(driver.Consumer):
    """Passes a GroupConsumer's fetches to Faust's streams, and their acks back, on Faust's own loop."""

    app: _App

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._virtual_partition = TP(self.app.group_consumer.topics[0], 0)
        self._subscribed = asyncio.Event()

    async def subscribe(self, topics: Iterable[str]) -> None:
        await self.app.topics.on_partitions_assigned({self._virtual_partition})
        self.app.flow_control.resume()
        self._subscribed.set()

    async def publish_fetch(self, fetch: Any) -> None:
        await self._subscribed.wait()
        tp, generation = self._virtual_partition, self.app.consumer_generation_id
        await self.callback(
            ConsumerMessage(*tp, 0, 0.0, 0, None, None, fetch, None, 0, 0, tp, generation_id=generation)
        )

    def ack(self, message: Any) -> bool:
        self.app.group_consumer.finish_fetch(message.value)
        self._unacked_messages.discard(message)
        return True

    def on_buffer_full(self, tp: TP) -> None:
        """A full stream already blocks `publish_fetch`."""

    def _new_consumer_thread(self) -> Any:
        return faust.Service()


class _Topic(faust.Topic):
    async def decode(self, message: Any, *, propagate: bool = False) -> Any:
        return self._create_event(None, message.value, None, message)

    def _compile_decode(self) -> Any:
        return self.decode


class _App(faust.App):
    consumer: _Consumer
    logger = logging.getLogger("faust.app")

    def __init__(self, name: str, group_consumer: GroupConsumer) -> None:
        self.group_consumer = group_consumer
        loop = asyncio.get_running_loop()
        super().__init__(name, loop=loop, broker="kafka://", Topic=_Topic, stream_buffer_maxsize=1, web_enabled=False)
        self.finalize()
        self.transport.Consumer = _Consumer  # type: ignore[misc]
        self.tables._tables_registered.set()  # type: ignore[attr-defined]

    def on_init_dependencies(self) -> Any:
        return [self.agents, self.topics]

    async def on_first_start(self) -> None:
        """Faust would create directories for its tables."""

    async def on_stop(self) -> None:
        """The GroupConsumer has already committed and left."""
