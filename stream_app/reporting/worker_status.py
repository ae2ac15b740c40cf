"""What one worker reports about itself: the `worker` key of `GET /status`, and its record in Redis."""

from msgspec import Struct, field

from stream_app.runtime.problem import Problem


class HistoryPoint(Struct, kw_only=True):
    """One second of traffic. Latencies are in seconds, and None if no search was ranked."""

    time: float
    rate: float  # rankings per second
    dead_letters: int
    lag: int
    p50: float | None
    p99: float | None


class RepairCount(Struct):
    kind: str
    field: str
    count: int


class WeightUsage(Struct):
    """How many searches one candidate has ranked since its model was loaded."""

    weights: dict[str, float]
    searches: int


class ServedPolicy(Struct, kw_only=True):
    """What a worker has loaded for one policy."""

    fingerprint: str
    model: str | None = None  # the `model` of its rankings; None for default weights
    weights: list[WeightUsage] = []  # the model's candidates, then the default weights


class CatalogStatus(Struct, kw_only=True):
    item_count: int
    caught_up: bool
    byte_count: int = 0
    updated_at: float | None = None  # when the newest record was applied
    lookup_count: int = 0  # items looked up since the worker started
    miss_count: int = 0  # those that were not in the catalog


class UserHistoryStatus(Struct, kw_only=True):
    user_count: int
    byte_count: int = 0


class DriftStatus(Struct, kw_only=True):
    """Recent searches whose input was missing or far outside the training data, and so got default weights."""

    fraction: float = 0.0
    fields: dict[str, float] = {}  # the fraction of recent searches in which each field had drifted


class WorkerStatus(Struct, kw_only=True):
    """Counts run from `started`. `StatusService` fills `id`, `time`, `stopped`, `ready_at`, `redis_up`
    and `problems`.
    """

    id: str = ""
    time: float = 0.0  # when this was measured, in epoch seconds
    stopped: bool = False  # the worker's last report before a clean exit
    role: str
    started: float
    ready: bool
    ready_at: float | None = None  # when `ready` last held, which is when `lag` was last known
    healthy: bool
    redis_up: bool = True
    problems: list[str] = []  # the messages of `diagnostics`, and any Redis error
    diagnostics: list[Problem] = []
    definition: str
    policy: str  # the default policy, which `model` and `weights` describe
    model: str | None
    model_file: str | None = None  # the argument of `--model`
    policies: dict[str, ServedPolicy] = {}  # every served policy, the default one included
    traffic: str
    traffic_fraction: float = field(name="traffic_share")
    holdback: float
    explore_fraction: float = 0.0  # of re-ranked traffic; 0 unless exploration is running
    lag: int | None  # None for the role `learn`
    delivery_failures: int = 0
    searches: dict[str, int] = {}  # by arm
    dead_letters: dict[str, int] = {}  # by reason
    repairs: list[RepairCount] = []
    counters: dict[str, int] = {}  # each is exported as `juggler_NAME_total`
    weights: list[WeightUsage] = []
    history: list[HistoryPoint] = []
    catalog: CatalogStatus | None = None
    user_history: UserHistoryStatus | None = None
    drift: DriftStatus | None = None
