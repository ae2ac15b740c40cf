"""Validating a log against a definition: its content, its repairs, and advice."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, SearchLog
from stream_app.config.definition import Definition
from stream_app.datasets.leakage import find_leaking_fields
from stream_app.datasets.log_summary import LogSummary
from stream_app.datasets.repair_report import REPAIR_DESCRIPTIONS, RepairReport
from stream_app.errors import TrainingError
from stream_app.evaluation.robust import find_heavy_users
from stream_app.messages.message_builder import to_python_values
from stream_app.ranking.gate_result import PositionBiasSummary
from stream_app.ranking.ranker import Ranker
lazy from stream_app.evaluation.position_bias import estimate_position_bias
lazy from stream_app.training.training_setup import check_log_size

_SMALL_LOG_SEARCHES = 5000
_PLAIN_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")


class FieldSummary(Struct):
    """`values` has the minimum, median and maximum, or the most frequent categories."""

    name: str
    kind: str
    missing_fraction: float = msgspec.field(name="missing")
    distinct_count: int = msgspec.field(name="distinct")
    values: list[float | str] = []
    outlier_count: int = msgspec.field(default=0, name="outliers")


class Repair(Struct):
    kind: str
    field: str
    count: int
    description: str = msgspec.field(name="meaning")
    example: str | None = None


class HeavyUser(Struct):
    user_id: str
    fraction: float  # of all searches


class ValidationReport(Struct, kw_only=True):
    """Medians, distinct counts, reordering, leakage and position bias are from `sampled_search_count` searches."""

    search_count: int = msgspec.field(name="searches")
    sampled_search_count: int = msgspec.field(name="sampled_searches")
    item_count: int = msgspec.field(name="items")
    median_items: float
    period: list[str]  # the first and the last timestamp, if there are any
    outcomes: dict[str, int]
    searches_with_outcome: int
    reordered: float  # the fraction of searches whose order default weights change
    reordered_top: float  # the same within the top k
    position_bias: PositionBiasSummary | None  # None if the log is too small to train on
    heavy_users: list[HeavyUser]
    fields: list[FieldSummary]
    repairs: list[Repair]
    advice: list[str]


def validate_log(definition: Definition, summary: LogSummary, repairs: RepairReport) -> ValidationReport:
    """Return the report on the log that `summary` and `repairs` describe."""
    reordered, reordered_top = _measure_reordering(definition, summary.sample)
    period = np.array([summary.timestamps.minimum, summary.timestamps.maximum])
    report = ValidationReport(
        search_count=summary.search_count,
        sampled_search_count=len(summary.sample),
        item_count=summary.item_count,
        median_items=summary.median_size,
        period=to_python_values("date", period[np.isfinite(period)], {}),
        outcomes=summary.outcome_counts,
        searches_with_outcome=summary.searches_with_outcome,
        reordered=reordered,
        reordered_top=reordered_top,
        position_bias=None,
        heavy_users=[HeavyUser(*user) for user in find_heavy_users(summary.user_ids)],
        fields=list(_summarize_fields(definition, summary)),
        repairs=[
            Repair(kind, name, count, REPAIR_DESCRIPTIONS[kind], repairs.examples.get((kind, name)))
            for (kind, name), count in repairs.counts.most_common()
        ],
        advice=[],
    )
    try:
        check_log_size(summary.sample)
    except TrainingError as error:
        report.advice.append(f"It cannot be trained on: {error}.")
    else:
        report.position_bias = estimate_position_bias(definition, summary.sample).summary
        if summary.searches_with_outcome < _SMALL_LOG_SEARCHES:
            count = summary.searches_with_outcome
            report.advice.append(f"{count:,} searches have an outcome. That trains, but expect wide intervals.")
    report.advice += _advise_on_outcomes(definition, summary, report)
    report.advice += _advise_on_order(definition, summary, report, repairs)
    report.advice += _advise_on_fields(definition, summary, report)
    return report


def _measure_reordering(definition: Definition, log: SearchLog) -> tuple[float, float]:
    ranker = Ranker(definition)
    reordered_count: Any = 0
    reordered_top_count: Any = 0
    for chunk in log.iter_chunks():
        batch = chunk.batch
        is_moved = ranker.rank_batch(batch).order != np.arange(len(batch.item_ids))
        searches = batch.get_search_indices()
        reordered_count += np.count_nonzero(np.bincount(searches[is_moved]))
        reordered_top_count += np.count_nonzero(
            np.bincount(searches[is_moved & (batch.get_positions() <= definition.top_k)])
        )
    return float(reordered_count / len(log)), float(reordered_top_count / len(log))


def _summarize_fields(definition: Definition, summary: LogSummary) -> Iterator[FieldSummary]:
    batch = summary.sample.batch
    for (name, kind), column in zip(
        (definition.context | definition.items).items(), (*batch.context, *batch.items), strict=True
    ):
        totals = summary.fields[name]
        values = batch.item_lists[name].codes if kind == "categories" else column[np.isfinite(column)]
        distinct, counts = np.unique(values, return_counts=True)
        if kind in ("category", "categories"):
            typical = to_python_values("category", distinct[np.argsort(-counts, kind="stable")[:3]], batch.labels)
        elif len(distinct):
            median = distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
            typical = to_python_values(kind, np.array([totals.minimum, median, totals.maximum]), {})
        else:
            typical = []
        missing_fraction = totals.missing_count / max(totals.value_count, 1)
        yield FieldSummary(name, kind, missing_fraction, len(distinct), typical, totals.outlier_count)


def _advise_on_outcomes(definition: Definition, summary: LogSummary, report: ValidationReport) -> Iterator[str]:
    for name, count in summary.outcome_counts.items():
        if not count:
            yield f"No item has the outcome {name}. Check its column, or its type in the messages."
    has_rate_metric = any(metric.outcome for metric in definition.metrics.values())
    if summary.searches_with_outcome == summary.search_count and has_rate_metric:
        yield "Every search has an outcome. If those without were left out, rates will read too high."
    if summary.unshown_outcome_count:
        yield f"{summary.unshown_outcome_count:,} items have an outcome but were not shown. Check their positions."
    for user in report.heavy_users:
        yield (
            f"The user {user.user_id[:60]!r} makes {user.fraction:.1%} of the searches, so training bounds its weight. "
            "If it is a bot, remove it; if it stands for logged-out users, send no user_id."
        )


def _advise_on_order(
    definition: Definition, summary: LogSummary, report: ValidationReport, repairs: RepairReport
) -> Iterator[str]:
    if report.reordered > 0.05:
        yield (
            f"Default weights change the incoming order of {report.reordered:.1%} of searches, and lift is "
            "measured against default weights. To measure it against the incoming order, use one adjustment "
            'with kind = "position".'
        )
    if not repairs.has_positions:
        yield (
            "The log has no positions, so items count as shown in the order in which they arrived. "
            "Add a position column, or shown messages, if that is wrong."
        )
    if report.position_bias and report.position_bias.source == "bounded":
        yield (
            "Nothing in the log measures position bias, so intervals cover every bias within the bounds. To narrow "
            "them, name a column of randomized searches under [position_bias], or declare the engine's score as an "
            "adjustment. A worker measures it by exploration."
        )
    if not report.period:
        yield "No search has a timestamp, so those with the highest ids count as the newest."
    for name, metric in definition.metrics.items():
        top_k = metric.top_k or definition.top_k
        if metric.spec.groups_items and summary.median_size <= top_k:
            yield f"Most searches have no more than {top_k} items, so no order changes {name}. Lower top_k."


def _advise_on_fields(definition: Definition, summary: LogSummary, report: ValidationReport) -> Iterator[str]:
    amount_fields = {metric.field for metric in definition.metrics.values() if metric.spec.winsorized}
    for described in report.fields:
        name, totals = described.name, summary.fields[described.name]
        if totals.missing_count == totals.value_count:
            yield f"{name} has no values. Check its name under [columns] or [paths]; a list needs [transforms]."
        elif described.missing_fraction > 0.5:
            yield f"{name} is missing {described.missing_fraction:.0%} of the time."
        elif described.distinct_count == 1 and summary.search_count > 1:
            yield f"{name} has one value only, so nothing can be learned from it."
        if totals.outlier_count and totals.bounds:
            low, high = totals.bounds
            extreme = totals.maximum if totals.maximum - high > low - totals.minimum else totals.minimum
            treatment = "Metrics winsorize them" if name in amount_fields else "Check their unit"
            yield (
                f"{name} has outliers: {totals.outlier_count:,} outside {low:.4g} to {high:.4g}, "
                f"such as {extreme:.12g}. {treatment}."
            )
    for name, first, second in _find_similar_categories(definition, summary.sample.batch):
        yield f"{name} has the categories {first[:60]!r} and {second[:60]!r}. If they are one, spell them alike."
    for name in find_leaking_fields(definition, summary.sample):
        yield f"{name} gives the outcome away (target leakage). Remove it unless it is known before ranking."


def _find_similar_categories(definition: Definition, batch: Batch) -> Iterator[tuple[str, str, str]]:
    """Yield each field that has two categories which differ only in case or typographic punctuation, with both."""
    for (name, kind), row in zip(
        (definition.context | definition.items).items(), (*batch.context, *batch.items), strict=True
    ):
        if kind in ("category", "categories"):
            codes = np.unique(batch.item_lists[name].codes if kind == "categories" else row)
            spellings: dict[str, str] = {}
            for label in sorted(filter(None, to_python_values("category", codes, batch.labels))):
                if (first := spellings.setdefault(label.casefold().translate(_PLAIN_PUNCTUATION), label)) != label:
                    yield name, first, label
                    break
