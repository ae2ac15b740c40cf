"""The components that only a ranking worker runs."""

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.kafka.admin import ensure_topics
from stream_app.ranking.warm_up import build_sample_batch
from stream_app.reporting.worker_status import WorkerStatus
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.model_watcher import ModelWatcher
from stream_app.serving.rank_agent import RankAgent
from stream_app.serving.ranking_pipeline import RankingPipeline
from stream_app.serving.served_record_buffer import ServedRecordBuffer
from stream_app.serving.stats import WorkerStats
from stream_app.serving.traffic_switch import TrafficSwitch


class RankRole:
    """Call `start`, then `run`."""

    def __init__(
        self,
        settings: Settings,
        definition: Definition,
        model_watcher: ModelWatcher,
        switch: TrafficSwitch,
        stats: WorkerStats,
    ) -> None:
        self.pipeline = RankingPipeline(settings, definition, model_watcher, switch, stats)
        self.agent = RankAgent(settings, self.pipeline, stats)
        self.served_buffer = ServedRecordBuffer(settings, stats)
        self._settings, self._stats = settings, stats

    async def start(self, control: ControlFollower) -> None:
        """Create the catalog topic and load the user history. Call it before `control` is read."""
        if catalog_follower := self.pipeline.catalog_follower:
            await ensure_topics(self._settings, [self._settings.topics.catalog])
            catalog_follower.catalog.warm_up()
        if history_follower := self.pipeline.history_follower:
            await history_follower.start(control)
            history_follower.history.fill_batch(build_sample_batch(self.pipeline.definition))  # compiles its kernels

    async def run(self) -> None:
        """Work until cancelled."""
        await run_until_first_completed(
            self.agent.run(),
            self.served_buffer.run(),
            self._stats.record_history(lambda: self.agent.app.consumer.lag),
            *(follower.run() for follower in self.pipeline.followers),
        )

    def complete_status(self, status: WorkerStatus) -> None:
        """Set the fields of `status` that concern ranking."""
        pipeline, consumer, producer = self.pipeline, self.agent.app.consumer, self.agent.producer
        status.lag, status.delivery_failures, status.drift = consumer.lag, producer.failures, self._stats.drift
        status.explore_fraction = max(map(pipeline.get_explore_fraction, status.policies))
        status.catalog = pipeline.catalog_follower.status if pipeline.catalog_follower else None
        status.user_history = pipeline.history_follower.status if pipeline.history_follower else None
        status.counters |= consumer.counters
        for component in (consumer, producer, *pipeline.followers):
            status.diagnostics += component.problems
