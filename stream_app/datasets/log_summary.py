"""Summarizing a log of any size in bounded memory: exact totals, and a systematic sample of its searches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stream_app.batch import Floats, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.repair_report import RepairReport
from stream_app.evaluation.robust import Bounds, compute_winsorizing_bounds, find_outliers

MAX_SAMPLE_ITEMS = 500_000


@dataclass
class FieldTotals:
    """Exact totals of one field. Outliers of a number are counted against `bounds`, which the first chunk sets."""

    value_count: int = 0
    missing_count: int = 0
    minimum: float = math.nan
    maximum: float = math.nan
    bounds: Bounds | None = None
    outlier_count: int = 0

    def add_values(self, values: Floats, *, count_outliers: bool) -> None:
        """Include `values`, in which NaN is missing."""
        missing_count = int(np.count_nonzero(np.isnan(values)))
        self.value_count, self.missing_count = self.value_count + len(values), self.missing_count + missing_count
        self.minimum, self.maximum = (
            np.fmin.reduce(values, initial=self.minimum),
            np.fmax.reduce(values, initial=self.maximum),
        )
        if count_outliers and missing_count < len(values):
            self.bounds = self.bounds or compute_winsorizing_bounds(values)
            self.outlier_count += int(np.count_nonzero(find_outliers(values, self.bounds)))


@dataclass
class LogSummary:
    """`sample` is the whole log if it has at most `MAX_SAMPLE_ITEMS` items. All else covers the whole log."""

    sample: SearchLog = field(init=False)
    search_count: int = 0
    item_count: int = 0
    median_size: float = 0
    outcome_counts: dict[str, int] = field(default_factory=dict)
    searches_with_outcome: int = 0
    unshown_outcome_count: int = 0  # items with an outcome and no impression
    user_ids: list[str | None] = field(default_factory=list)  # [search]
    timestamps: FieldTotals = field(default_factory=FieldTotals)
    fields: dict[str, FieldTotals] = field(default_factory=dict)


def summarize_log(definition: Definition, chunks: Iterable[SearchLog], report: RepairReport) -> LogSummary:
    """Summarize the `chunks` of `iter_log_chunks`, which fills `report`."""
    kinds = definition.context | definition.items
    summary = LogSummary(
        outcome_counts=dict.fromkeys(definition.outcomes, 0), fields={name: FieldTotals() for name in kinds}
    )
    samples, sizes, stride = [], [], 0
    for chunk in chunks:
        batch, has_outcome = chunk.batch, chunk.outcomes.any(axis=0)
        stride = stride or max(1, math.ceil(report.search_count * batch.sizes.mean() / MAX_SAMPLE_ITEMS))
        samples.append(chunk if stride == 1 else chunk.take(np.arange(0, len(chunk), stride)))
        sizes.append(batch.sizes)
        summary.search_count += len(chunk)
        summary.item_count += len(has_outcome)
        summary.searches_with_outcome += len(
            np.unique(np.searchsorted(batch.offsets, np.flatnonzero(has_outcome), "right"))
        )
        summary.unshown_outcome_count += int(np.count_nonzero(has_outcome & (chunk.positions == 0)))
        summary.user_ids += batch.user_ids
        summary.timestamps.add_values(batch.timestamps, count_outliers=False)
        for name, flags in zip(definition.outcomes, chunk.outcomes, strict=True):
            summary.outcome_counts[name] += int(np.count_nonzero(flags))
        for (name, kind), values in zip(kinds.items(), (*batch.context, *batch.items), strict=True):
            summary.fields[name].add_values(values, count_outliers=kind == "number" and name in definition.items)
    summary.sample = samples[0] if len(samples) == 1 else SearchLog.concat(samples)
    summary.median_size = float(np.median(np.concatenate(sizes)))
    return summary
