"""Running totals of live lift, in the form in which they are stored."""

import hashlib
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.experiment.lift import TOTALS_SHAPE, Lift, compute_metric_lifts

ALLOCATION_KEY = "allocation"  # paired totals: whether a search was in the holdback, and the probability of that
_VALUE = np.dtype("<f8")


def get_metric_key(definition: Definition, name: str) -> str:
    """Return the key of the totals of the metric `name`. It changes with everything that changes the metric's value."""
    metric = replace(definition.metrics[name], stakeholder=None)
    if not metric.needs_outcomes:
        dependencies: object = metric.top_k or definition.top_k
    else:
        dependencies = None if metric.outcome else definition.outcomes
    content = msgspec.json.encode((metric, dependencies), order="sorted")
    return f"{name}:{hashlib.blake2b(content, digest_size=4).hexdigest()}"


def encode_totals(totals: Floats) -> bytes:
    return totals.astype(_VALUE, copy=False).tobytes()


def decode_totals(data: bytes, excluded_buckets: Sequence[int] = ()) -> Floats:
    """Return one metric's totals from `data`, with zeros in `excluded_buckets`."""
    totals = np.frombuffer(data, _VALUE).reshape(TOTALS_SHAPE).astype(np.float64)
    totals[..., list(excluded_buckets)] = 0
    return totals


def select_totals(
    definition: Definition, encoded_totals: Mapping[str, bytes], excluded_buckets: Sequence[int] = ()
) -> dict[str, Floats]:
    """Return those of `encoded_totals` that belong to the metrics of `definition`, by metric name."""
    keys = {name: get_metric_key(definition, name) for name in definition.metrics}
    return {
        name: decode_totals(encoded_totals[key], excluded_buckets)
        for name, key in keys.items()
        if key in encoded_totals
    }


class LiftAccumulator(Struct, kw_only=True):
    """The totals of one scope, such as a model or a variant of an experiment."""

    totals: dict[str, bytes] = {}  # by metric key, the most recently updated last
    search_count: int = 0  # in the treatment arm
    control_count: int = 0
    default_count: int = 0  # searches of an experiment's variant that no model served
    started_at: float | None = None  # the times of receipt of the oldest and the newest search
    updated_at: float | None = None
    model_name: str | None = None  # for a period of the series: the model of the searches that were added last

    def add(self, other: LiftAccumulator) -> None:
        """Add `other` to this accumulator, and drop the totals of metrics that were edited or removed long ago."""
        for key, data in other.totals.items():
            stored = self.totals.pop(key, None)
            self.totals[key] = encode_totals(decode_totals(stored) + decode_totals(data)) if stored else data
        self.totals = dict(list(self.totals.items())[-2 * len(other.totals) :])
        self.search_count += other.search_count
        self.control_count += other.control_count
        self.default_count += other.default_count
        self.started_at = min(filter(None, (self.started_at, other.started_at)), default=None)
        self.updated_at = max(filter(None, (self.updated_at, other.updated_at)), default=None)

    def compute_lift(self, definition: Definition, excluded_buckets: Sequence[int] = ()) -> Lift:
        """Return the lift of the metrics of `definition`, without the users in `excluded_buckets`."""
        metric_lifts = compute_metric_lifts(definition, select_totals(definition, self.totals, excluded_buckets))
        return Lift(self.search_count, self.control_count, metric_lifts, self.updated_at)
