"""A worker: the components of its role, and its status."""

from collections.abc import Awaitable

from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.feedback.learner_process import LearnerProcess
from stream_app.kafka.admin import ensure_topics
from stream_app.ranking.model import Model
from stream_app.reporting.worker_status import RepairCount, ServedPolicy, WorkerStatus
from stream_app.runtime.tasks import run_until_first_completed
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.model_watcher import ModelWatcher
from stream_app.serving.prefix_claim import PrefixClaim
from stream_app.serving.rank_role import RankRole
from stream_app.serving.stats import WorkerStats
from stream_app.serving.traffic_switch import TrafficSwitch
from stream_app.worker.status_service import StatusService


class Worker:
    """`role` is `rank`, `learn` or `all`. Call `start`, then `run`.

    `model_file` is served in place of the registry's models. `rename` takes over a prefix of another definition.
    """

    def __init__(
        self,
        settings: Settings,
        definition: Definition,
        role: str = "all",
        model_file: str | None = None,
        *,
        rename: bool = False,
    ) -> None:
        file_model = Model.load(model_file) if model_file else None
        if file_model and file_model.definition.policy in definition.policies:
            definition = definition.with_options(policy=file_model.definition.policy)
        self.settings, self.definition, self.role = settings, definition, role
        self.stats = WorkerStats()
        self.status = StatusService(settings, definition, self.build_status)
        self._model_file, self._rename = model_file, rename
        self._model_watcher = ModelWatcher(settings, definition, file_model, role)
        self._control = ControlFollower(settings, confirms_commands=role != "learn")
        self._switch, self._claim = TrafficSwitch(settings, self._control), PrefixClaim(settings, self._control)
        self.rank_role = None
        if role != "learn":
            self.rank_role = RankRole(settings, definition, self._model_watcher, self._switch, self.stats)
        self._learner = None if role == "rank" else LearnerProcess(settings, definition)

    @property
    def ready(self) -> bool:
        return self.rank_role.agent.app.consumer.ready if self.rank_role else self._control.connected

    @property
    def healthy(self) -> bool:
        """In a worker that ranks, only ranking counts: a restart for the journal's sake would stop ranking too."""
        component = self.rank_role.agent.app.consumer if self.rank_role else self._learner
        return not (component and component.stalled)

    async def start(self) -> None:
        """Prepare for the first search: topics, the traffic level, the prefix, the models and their kernels."""
        await ensure_topics(self.settings)
        if self.rank_role:
            await self.rank_role.start(self._control)
        await self._control.read_to_end()
        await self._claim.acquire(self.definition, rename=self._rename)
        await self._switch.restore_backup()
        await self._model_watcher.start()

    async def run(self) -> None:
        """Work until cancelled."""
        components = self._control, self._switch, self._model_watcher, self.status, self.rank_role, self._learner
        jobs: list[Awaitable[None]] = [component.run() for component in components if component]
        await run_until_first_completed(*jobs)

    def build_status(self) -> WorkerStatus:
        """Return this worker's own state. Does no I/O."""
        stats, traffic, policies = self.stats, self._switch.traffic, self._describe_served_policies()
        status = WorkerStatus(
            role=self.role,
            started=stats.started,
            ready=self.ready,
            healthy=self.healthy,
            diagnostics=[*stats.problems, *self._model_watcher.problems],
            definition=self.definition.name,
            policy=self.definition.policy,
            model=policies[self.definition.policy].model,
            model_file=self._model_file,
            policies=policies,
            traffic=str(traffic),
            traffic_fraction=traffic.fraction,
            holdback=self.settings.holdback,
            lag=None,
            searches=stats.searches,
            dead_letters=dict(stats.dead_letters),
            repairs=[RepairCount(kind, field, count) for (kind, field), count in stats.repairs.items()],
            counters=dict(stats.counters),
            weights=policies[self.definition.policy].weights,
            history=list(stats.history),
        )
        if self.rank_role:
            self.rank_role.complete_status(status)
        return status

    def _describe_served_policies(self) -> dict[str, ServedPolicy]:
        """Describe the default policy, those of routes and of the experiment, and any that a search has named."""
        experiment = self._model_watcher.experiment
        names = {self.definition.policy, *(route.policy for route in self.definition.routes)}
        names |= {*self.stats.ranked_policies, *(experiment.shares if experiment else ())}
        return {
            name: ServedPolicy(
                fingerprint=state.ranker.definition.fingerprint,
                model=state.ranker.name,
                weights=self.stats.get_weight_usage(state.ranker),
            )
            for name, state in self._model_watcher.policies.items()
            if name in names
        }
