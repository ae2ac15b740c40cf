"""The status of an installation: the JSON of `GET /status` and `juggler status --json`. Times are epoch seconds."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field

from stream_app.config.definition import Route
from stream_app.experiment.lift import Lift
from stream_app.reporting.lift_rows import LiftRow
from stream_app.reporting.worker_status import (
    CatalogStatus,
    DriftStatus,
    HistoryPoint,
    RepairCount,
    UserHistoryStatus,
    WeightUsage,
    WorkerStatus,
)
from stream_app.runtime.problem import Problem
from stream_app.storage.journal_health import JournalState
from stream_app.storage.registry_index import DeploymentEvent, ModelEntry
from stream_app.storage.retraining_state import RetrainingProgress

#: A worker whose last report is older than this is not counted as running.
REPORT_TIMEOUT_SECONDS = 10

type Health = Literal["healthy", "waiting", "warning", "critical"]
type ModelState = Literal[
    "active", "passed, waiting", "passed", "replaced", "rolled back", "rejected", "inconclusive", "not evaluated"
]


class TrafficSlice(Struct):
    """A fraction of the users whose searches match no route, and the order that they get."""

    arm: str
    fraction: float
    description: str


class RouteDescription(Struct):
    condition: str
    description: str


class Summary(Struct, kw_only=True):
    """Whether the installation is healthy, who is served what, and what to do next. Commands are in backticks."""

    health: Health = "healthy"
    headline: str = ""
    problems: list[Problem] = []  # the critical ones first
    banner: str | None = None  # set while no search is re-ranked
    slices: list[TrafficSlice] = []
    routes: list[RouteDescription] = []
    next_step: str = ""


class Lag(Struct):
    rank: int  # searches that wait to be ranked
    journal: int  # messages that wait to be journaled


class KafkaStatus(Struct):
    traffic: str
    lag: Lag
    rates: dict[str, float]  # messages per second, by topic


class Throughput(Struct, kw_only=True):
    """The sum over the rank workers. Latencies are those of the slowest one, in seconds."""

    rate: float = 0.0  # rankings per second, over the last few seconds
    p50: float | None = None
    p99: float | None = None
    lag: int | None = None
    lag_time: float | None = None  # when the oldest part of `lag` was measured
    is_lag_stale: bool = False
    history: list[HistoryPoint] = []


class Totals(Struct, kw_only=True):
    """The counts of all workers, past and present, from `since`."""

    since: float | None = None
    searches: dict[str, int] = {}  # by arm
    dead_letters: dict[str, int] = {}  # by reason
    last_dead_letter_at: float | None = None
    repairs: list[RepairCount] = []
    counters: dict[str, int] = {}


class InputStatus(Struct, kw_only=True):
    """The rank workers' view of their input. Each is None where no worker has that feature."""

    catalog: CatalogStatus | None = None  # the smallest catalog, with the lookups of all workers
    user_history: UserHistoryStatus | None = None
    drift: DriftStatus | None = None  # that of the worker with the most


class Status(Struct, kw_only=True):
    """What is known even without Redis. The workers and totals are then only those of the worker that answers."""

    time: float
    summary: Summary = field(default_factory=Summary)
    error: str | UnsetType = UNSET  # why Redis could not be read
    traffic: str | UnsetType = UNSET
    lag: Lag | UnsetType = UNSET  # only from `juggler status`, as is `rates`
    rates: dict[str, float] | UnsetType = UNSET
    worker: WorkerStatus | UnsetType = UNSET  # only from `GET /status`
    workers: list[WorkerStatus] = []  # those that have not stopped cleanly, without `history` and `weights`
    silent_workers: list[str] = []  # the ids of those whose report is older than `REPORT_TIMEOUT_SECONDS`
    input: InputStatus = field(default_factory=InputStatus)
    throughput: Throughput = field(default_factory=Throughput)
    totals: Totals = field(default_factory=Totals)

    @property
    def running_workers(self) -> list[WorkerStatus]:
        return [worker for worker in self.workers if worker.id not in self.silent_workers]


class DefinitionSummary(Struct):
    name: str
    policy: str
    fingerprint: str


class RetrainingSummary(Struct, kw_only=True):
    status: str
    reason: str
    cause: str | None = None
    version: int | None = field(name="number")
    started: float
    finished: float
    seconds: float


class RetrainingStatus(Struct, kw_only=True):
    running: RetrainingProgress | None
    last: RetrainingSummary | None
    next_run_time: float | None = field(name="next")
    counts: dict[str, int]  # of finished retrainings, by status


class Scoped[T](Struct):
    """A value for the model that is served, and one for all models so far."""

    model: T
    overall: T


class SeriesPoint(Struct):
    """One period's change in a metric, with its 95% interval."""

    start: float
    end: float
    change: float
    low: float
    high: float


class LiftSeries(Struct):
    metric: str
    label: str
    unit: str  # as in `LiftRow`
    points: list[SeriesPoint]


class ExplorationSummary(Struct, kw_only=True):
    active: bool
    since: float | None
    searches: int
    description: str
    cost: str
    cost_rows: list[LiftRow]  # explored searches against their control


class ExperimentComparison(Struct):
    policy: str
    baseline: str  # another policy, or the holdback
    lift: Lift
    lift_rows: list[LiftRow] = field(name="readings")


class ExperimentSummary(Struct, kw_only=True):
    name: str
    started: float
    fractions: dict[str, float]  # of the re-ranked traffic that matches no route, by policy
    metric: str  # the one that decides
    winner: str | None
    conclusion: str
    comparisons: list[ExperimentComparison]
    problems: list[Problem]


class PolicyStatus(Struct, kw_only=True):
    fingerprint: str
    serving: str  # `model 3`, `the file best.model` or `default weights`
    model_name: str | None  # the `model` of its rankings
    model_file: str | None
    model: ModelEntry | None  # the registry's active model
    pinned: bool
    in_cooldown: bool = field(name="held")
    history: list[DeploymentEvent]  # newest first
    last_retraining: RetrainingSummary | None
    lift: Scoped[Lift | None]
    lift_rows: Scoped[list[LiftRow]] = field(name="readings")
    lift_series: list[LiftSeries]
    position_bias: str | None  # how the newest model's evaluation obtained it
    weights: list[WeightUsage]  # summed over the workers that serve `model_name`
    problems: list[Problem] = []


class InstallationStatus(Status, kw_only=True):
    """The status with what Redis holds. The keys from `model` to `readings` repeat those of the default policy."""

    definition: DefinitionSummary | None
    routes: list[Route]
    policies: dict[str, PolicyStatus]  # the served ones, the default first
    models: list[ModelEntry]  # newest first
    model_states: dict[int, ModelState]  # by version; a model of another definition has none
    journal: JournalState
    retraining: RetrainingStatus
    exploration: ExplorationSummary | None = None
    experiment: ExperimentSummary | None = None
    model: ModelEntry | None
    pinned: bool
    in_cooldown: bool = field(name="held")
    history: list[DeploymentEvent]
    lift: Scoped[Lift | None]
    lift_rows: Scoped[list[LiftRow]] = field(name="readings")

    @property
    def default_policy(self) -> PolicyStatus | None:
        return next(iter(self.policies.values()), None)
