"""A rank worker's user history, which it builds from all partitions of the outcome topics."""

import asyncio
import itertools
import logging
import math
import time
from contextlib import aclosing, suppress
from typing import override

from aiokafka import ConsumerRecord, TopicPartition

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history import MAX_AGE, SHARD_COUNT, UserHistory
from stream_app.errors import JugglerError
from stream_app.kafka.admin import ensure_topics
from stream_app.kafka.control_messages import ControlMessage
from stream_app.kafka.producer import BatchProducer
from stream_app.messages.codecs import get_codec
from stream_app.messages.outcome_decoder import Outcome, OutcomeDecoder
from stream_app.messages.user_ids import hash_user_id
from stream_app.reporting.worker_status import UserHistoryStatus
from stream_app.runtime.problem import Problem
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.history_snapshot import SnapshotHeader, get_snapshot_path, load_history, save_history
from stream_app.serving.stats import RecentFraction
from stream_app.serving.topic_follower import TopicFollower
from stream_app.storage.journal import Journal
from stream_app.storage.redis_store import RedisStore

logger = logging.getLogger(__name__)

CATCH_UP_TIMEOUT_SECONDS = 60  # after which the worker ranks with the history that it has
SNAPSHOT_SECONDS = 300
_MAINTENANCE_SECONDS = 0.25
_EXPIRY_SECONDS = 10  # for each shard
_ANONYMOUS_PROBLEM_FRACTION = 0.99


class HistoryFollower(TopicFollower):
    """Keeps `history` current while `run` runs. Call `start` first.

    Items whose history fields come in searches, not from the catalog, are shared with the other workers through the
    history-items topic, since the worker that ranks a user's next search may never have seen them.
    """

    def __init__(self, settings: Settings, definition: Definition, catalog: Catalog | None) -> None:
        codec = get_codec(settings)
        topics = [*settings.outcome_sources, settings.topics.history_items]
        super().__init__(settings, topics, self._update_history, codec=codec, start_time=time.time() - MAX_AGE)
        self.history = UserHistory(definition, catalog)
        self._decoder = OutcomeDecoder(definition, codec)
        self._snapshot_path = get_snapshot_path(settings)
        self._tombstones: dict[str, float] = {}
        # The newest outcome's timestamp, and how long before its arrival that was: years, for a replayed log.
        self._newest_event_time, self._event_clock_lag = -math.inf, 0.0
        self._snapshot_due_at = time.monotonic() + SNAPSHOT_SECONDS
        self._anonymous_outcomes = RecentFraction(window_count=1000, min_fault_count=200)
        self._is_incomplete = False

    @property
    def status(self) -> UserHistoryStatus:
        return UserHistoryStatus(user_count=len(self.history), byte_count=self.history.byte_count)

    @property
    def problems(self) -> list[Problem]:
        problems = []
        if self._is_incomplete:
            message = "The user history is incomplete: this worker has not read the outcome topics to their end."
            problems.append(Problem("history_behind", message, "Keep JUGGLER_STATE_DIR across restarts."))
        if self._anonymous_outcomes.exceeds(_ANONYMOUS_PROBLEM_FRACTION):
            message = "Recent outcomes have no user_id, so they do not feed the user history."
            problems.append(Problem("history_no_users", message, "Add `user_id` to each outcome message."))
        return problems

    async def start(self, control: ControlFollower) -> None:
        """Load the snapshot, and apply the tombstones of Redis and of `control`, which must not have been read yet."""
        await ensure_topics(self._settings, [self._settings.topics.history_items])
        header = load_history(self._snapshot_path, self.history)
        self.next_offsets = {TopicPartition(topic, number): offset for topic, number, offset in header.offsets}
        self._tombstones, self._event_clock_lag = header.tombstones, header.event_clock_lag
        control.add_handler("forget", self._handle_forget_message)
        with suppress(JugglerError):  # a second copy, for a control topic whose records expire
            tombstones = await asyncio.to_thread(Journal(RedisStore(self._settings)).get_forgotten_users)
            for user_hash, timestamp in tombstones.items():
                self._forget_user(user_hash, timestamp)

    @override
    async def run(self) -> None:
        """Follow the topics until cancelled, and then save a snapshot."""
        try:
            await run_until_first_completed(super().run(), self._maintain_history(), self._share_new_items())
        finally:
            await self._save_snapshot()

    @override
    def _mark_caught_up(self) -> None:
        super()._mark_caught_up()
        self._is_incomplete = False

    async def _maintain_history(self) -> None:
        """Bound the wait for the catch-up; then expire events a shard at a time, and save snapshots."""
        try:
            await asyncio.wait_for(self.caught_up.wait(), CATCH_UP_TIMEOUT_SECONDS)
        except TimeoutError:
            self._is_incomplete = True
            self.caught_up.set()
        ticks_per_shard = round(_EXPIRY_SECONDS / _MAINTENANCE_SECONDS)
        for tick in itertools.count(1):
            await asyncio.sleep(_MAINTENANCE_SECONDS)
            if not tick % ticks_per_shard:
                self.history.expire_events(time.time() - self._event_clock_lag, [tick // ticks_per_shard % SHARD_COUNT])
            if time.monotonic() >= self._snapshot_due_at:
                await self._save_snapshot()

    async def _share_new_items(self) -> None:
        async with aclosing(BatchProducer(self._settings, lambda *_: {})) as producer:
            while True:
                while chunk := self.history.take_new_items():
                    await producer.deliver({(self._settings.topics.history_items, 0): [(None, chunk, (), None)]})
                await asyncio.sleep(_MAINTENANCE_SECONDS)

    async def _save_snapshot(self) -> None:
        self._snapshot_due_at = time.monotonic() + SNAPSHOT_SECONDS
        header = SnapshotHeader(
            offsets=[(topic, number, offset) for (topic, number), offset in self.next_offsets.items()],
            tombstones=dict(self._tombstones),
            event_clock_lag=self._event_clock_lag,
        )
        await save_history(self._snapshot_path, header, self.history)

    def _handle_forget_message(self, message: ControlMessage, timestamp: float) -> None:
        if message.user_hash:
            self._forget_user(message.user_hash, max(timestamp, message.timestamp or 0))

    def _forget_user(self, user_hash: str, timestamp: float) -> None:
        """Erase the user, unless a tombstone at `timestamp` or later has done so, and schedule a snapshot."""
        if timestamp > self._tombstones.get(user_hash, -math.inf):
            try:
                self.history.forget_user(user_hash)
            except ValueError:
                raise JugglerError("Expected a hexadecimal user_hash") from None
            self._tombstones[user_hash] = timestamp
            self._snapshot_due_at = min(self._snapshot_due_at, time.monotonic() + 1)

    def _update_history(self, records: list[ConsumerRecord]) -> None:
        topic = records[0].topic
        if topic == self._settings.topics.history_items:
            for record in records:
                try:
                    self.history.load_snapshot(record.value or b"")
                except ValueError as error:
                    logger.error("Skipped %s[%d]@%d: %s", topic, record.partition, record.offset, error)
            return
        # The journal agent counts and logs invalid outcomes.
        events = self._decoder.read_records([record.value for record in records], self._settings.outcome_sources[topic])
        outcomes = [(records[index].timestamp / 1000, event) for index, event in events if isinstance(event, Outcome)]
        self._anonymous_outcomes.add_observations(len(outcomes), sum(not outcome.user_id for _, outcome in outcomes))
        for arrival_time, outcome in outcomes:
            self._add_outcome(outcome, arrival_time if arrival_time > 0 else time.time())

    def _add_outcome(self, outcome: Outcome, arrival_time: float) -> None:
        user_id = outcome.user_id
        if not user_id or (self._tombstones and arrival_time <= self._tombstones.get(hash_user_id(user_id), 0)):
            return
        event_time = arrival_time if outcome.timestamp is None else outcome.timestamp
        self.history.add_outcome(user_id, outcome.item_id, outcome.type, event_time, outcome.timestamp is None)
        if (capped_time := min(event_time, arrival_time)) > self._newest_event_time:
            self._newest_event_time, self._event_clock_lag = capped_time, arrival_time - capped_time
