"""One worker's counters, latency histograms and input problems. They are updated once for each batch."""

import asyncio
import logging
import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.messages.rankings import ARM_NAMES, Arm
from stream_app.ranking.ranker import RankedBatch, Ranker
from stream_app.reporting.worker_status import DriftStatus, HistoryPoint, WeightUsage
from stream_app.runtime.problem import Problem

logger = logging.getLogger(__name__)

#: Upper bounds of the latency buckets, in seconds. One more bucket holds the rest.
LATENCY_BUCKETS = np.array([0.5, 1, 2, 3, 4, 5, 7.5, 10, 15, 25, 50, 100, 250, 500, 1e3, 2500, 1e4, 6e4, 6e5]) / 1000
HISTORY_SECONDS = 300
DRIFT_PROBLEM_FRACTION = 0.05
_MODEL_FAILURE_PROBLEM_SECONDS = 900
_MAX_DEAD_LETTER_KINDS = 30
_ALARM_THRESHOLD = 20  # dead letters in excess of rankings
_MIN_ALARM_SECONDS = 2  # keeps the alarm from flapping on a stream that is half invalid


class LatencyHistogram:
    """`counts` has one entry for each of `LATENCY_BUCKETS` and one for the rest. `seconds` is the sum."""

    def __init__(self) -> None:
        self.counts: Ints = np.zeros(len(LATENCY_BUCKETS) + 1, np.int64)
        self.seconds = 0.0

    def add_latencies(self, seconds: Floats) -> None:
        seconds = np.maximum(seconds, 0)  # the broker's clock may be ahead of this machine's
        self.counts += np.bincount(LATENCY_BUCKETS.searchsorted(seconds), minlength=len(self.counts))
        self.seconds += float(seconds.sum())


class RecentFraction:
    """The fraction of recent observations that were faulty, in all and by cause.

    Observations decay exponentially over `window_count` later observations, and over `HISTORY_SECONDS`.
    """

    def __init__(
        self, window_count: int, min_fault_count: int = 10, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._window_count, self._min_fault_count, self._clock = window_count, min_fault_count, clock
        self._updated_at = clock()
        self._count = self._fault_count = 0.0
        self._cause_counts: dict[str, float] = {}

    @property
    def fraction(self) -> float:
        return self._fault_count / self._count if self._count else 0.0

    @property
    def cause_fractions(self) -> dict[str, float]:
        """The fraction for each cause, largest first."""
        counts = sorted(self._cause_counts.items(), key=lambda pair: -pair[1])
        return {cause: count / self._count for cause, count in counts}

    def add_observations(self, count: int, fault_count: int, cause_counts: Mapping[str, int] | None = None) -> None:
        now = self._clock()
        decay = math.exp(-count / self._window_count - (now - self._updated_at) / HISTORY_SECONDS)
        self._updated_at = now
        self._count, self._fault_count = self._count * decay + count, self._fault_count * decay + fault_count
        self._cause_counts = {cause: old * decay for cause, old in self._cause_counts.items() if old * decay > 0.5}
        for cause, cause_count in (cause_counts or {}).items():
            self._cause_counts[cause] = self._cause_counts.get(cause, 0) + cause_count

    def exceeds(self, threshold: float) -> bool:
        """Return whether `fraction` is above `threshold`, and rests on at least `min_fault_count` recent faults."""
        self.add_observations(0, 0)
        return self._fault_count >= self._min_fault_count and self.fraction > threshold


class WorkerStats:
    """Counts run from `started`."""

    def __init__(self) -> None:
        self.started = time.time()
        self.repairs: Counter[tuple[str, str]] = Counter()  # by kind and field
        self.dead_letters: Counter[str] = Counter()  # by kind of reason
        #: Each is exported as `juggler_NAME_total`. Prometheus misses the first increment of a series without a 0.
        self.counters = Counter(dict.fromkeys(("feed_dropped", "drifted_searches", "model_failures", "unmet_caps"), 0))
        self.latency = {"stream": LatencyHistogram(), "http": LatencyHistogram()}
        self.history: deque[HistoryPoint] = deque(maxlen=HISTORY_SECONDS)
        self._arm_counts: Ints = np.zeros(len(ARM_NAMES), np.int64)
        self._weight_counts: dict[str, tuple[Ranker, Ints]] = {}  # by policy
        self._drift = RecentFraction(window_count=500)
        self._model_failure_until = 0.0
        self._alarm: Problem | None = None
        self._excess_dead_letters, self._alarm_until = 0, 0.0
        self._last_dead_letter_kind = ""

    @property
    def searches(self) -> dict[str, int]:
        """The number of rankings of each arm."""
        return dict(zip(ARM_NAMES, self._arm_counts.tolist(), strict=True))

    @property
    def ranked_policies(self) -> list[str]:
        return list(self._weight_counts)

    @property
    def drift(self) -> DriftStatus:
        return DriftStatus(fraction=self._drift.fraction, fields=self._drift.cause_fractions)

    @property
    def problems(self) -> list[Problem]:
        problems = [self._alarm] if self._alarm else []
        if self._drift.exceeds(DRIFT_PROBLEM_FRACTION):
            message = (
                f"Input has drifted in {self._drift.fraction:.0%} of recent searches, which get default weights: "
                f"{', '.join(self._drift.cause_fractions)} missing or far outside the training data."
            )
            action = "Check what the producer sends for these fields. If the change is intended, run `juggler retrain`."
            problems.append(Problem("drift", message, action, "critical"))
        if time.monotonic() < self._model_failure_until:
            message = (
                f"The model has failed on {self.counters['model_failures']:,} searches, which got default weights."
            )
            action = "The worker's log has the error. `juggler models rollback` serves the previous model."
            problems.append(Problem("model_failures", message, action))
        return problems

    def get_weight_usage(self, ranker: Ranker) -> list[WeightUsage]:
        """Return how many searches each of `ranker`'s weight sets has ranked."""
        pairs = zip(ranker.weights, self._get_weight_counts(ranker).tolist(), strict=True)
        return [WeightUsage(weights, count) for weights, count in pairs if weights]

    def count_rankings(self, ranker: Ranker, ranked: RankedBatch) -> None:
        """Count the arms, weights, drift and unmet caps of `ranked`, which `ranker` produced."""
        arm_counts = np.bincount(ranked.arms, minlength=len(self._arm_counts))
        self._arm_counts += arm_counts
        if (failure_count := int(arm_counts[Arm.FALLBACK]) - ranked.drifted_count) > 0:
            self.counters["model_failures"] += failure_count
            self._model_failure_until = time.monotonic() + _MODEL_FAILURE_PROBLEM_SECONDS
        weight_counts = self._get_weight_counts(ranker)
        weight_counts += np.bincount(ranked.weight_indices, minlength=len(weight_counts))
        self._drift.add_observations(len(ranked.arms), ranked.drifted_count, ranked.drift_counts)
        self.counters["drifted_searches"] += ranked.drifted_count
        self.counters["unmet_caps"] += sum(ranked.unmet_cap_counts.values())

    def count_dead_letter(self, reason: str, location: str) -> None:
        """Count a dead letter by the kind of its `reason`, and log the first of each kind with its `location`."""
        kind = re.sub(r"(?<=\[)\d+|(?<=byte )\d+|^[\d,]+", "N", reason)[:200]
        if kind not in self.dead_letters and len(self.dead_letters) >= _MAX_DEAD_LETTER_KINDS:
            kind = "other"
        if kind not in self.dead_letters:
            logger.warning("A new kind of dead letter, at %s: %s", location, reason)
        self.dead_letters[kind] += 1
        self._last_dead_letter_kind = kind

    def update_input_alarm(self, ranking_count: int, dead_letter_count: int) -> None:
        """Raise `bad_input` once dead letters outnumber rankings by `_ALARM_THRESHOLD`, and clear it likewise."""
        excess = self._excess_dead_letters + dead_letter_count - ranking_count
        self._excess_dead_letters = min(max(excess, 0), _ALARM_THRESHOLD)
        if self._excess_dead_letters == _ALARM_THRESHOLD:
            self._alarm_until = time.monotonic() + _MIN_ALARM_SECONDS
            if not self._alarm:
                message = f"Most searches are going to the dead letters: {self._last_dead_letter_kind}"
                action = "Check the producer's last deployment. `juggler tail dead-letters` prints the messages."
                self._alarm = Problem("bad_input", message, action, "critical")
                logger.critical("%s. %s", message, action)
        elif self._alarm and not self._excess_dead_letters and time.monotonic() > self._alarm_until:
            self._alarm = None
            logger.warning("Searches can be decoded again.")

    async def record_history(self, get_lag: Callable[[], int]) -> None:
        """Append a point to `history` every second, until cancelled."""
        previous = self._get_totals()
        while True:
            await asyncio.sleep(1)
            self.update_input_alarm(0, 0)
            current = self._get_totals()
            bucket_counts = current[3] - previous[3]
            point = HistoryPoint(
                time=time.time(),
                rate=(current[1] - previous[1]) / (current[0] - previous[0]),
                dead_letters=current[2] - previous[2],
                lag=get_lag(),
                p50=_estimate_quantile(bucket_counts, 0.5),
                p99=_estimate_quantile(bucket_counts, 0.99),
            )
            self.history.append(point)
            previous = current

    def _get_totals(self) -> tuple[float, int, int, Ints]:
        """Return the time, the ranking count, the dead letter count and the counts of the latency buckets."""
        bucket_counts = self.latency["stream"].counts + self.latency["http"].counts
        return time.monotonic(), int(self._arm_counts.sum()), self.dead_letters.total(), bucket_counts

    def _get_weight_counts(self, ranker: Ranker) -> Ints:
        """Return the counts of `ranker`'s policy, which restart at 0 when its ranker has been swapped."""
        entry = self._weight_counts.get(ranker.definition.policy)
        if entry is None or entry[0] is not ranker:
            entry = self._weight_counts[ranker.definition.policy] = ranker, np.zeros(len(ranker.weights), np.int64)
        return entry[1]


def _estimate_quantile(bucket_counts: Ints, quantile: float) -> float | None:
    """Interpolate within the bucket, as Prometheus does. Return None for an empty histogram."""
    cumulative = np.append(0, bucket_counts.cumsum())
    if not cumulative[-1]:
        return None
    return float(np.interp(quantile * cumulative[-1], cumulative[:-1], [0, *LATENCY_BUCKETS]))
