"""Drafting a definition: infer a schema, read the log with it, and correct it by what the log shows."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

import numpy as np

from stream_app.batch import SearchLog
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import parse_definition
from stream_app.datasets.files import LogError
from stream_app.datasets.inference import name_patterns as names
from stream_app.datasets.inference.definition_writer import DefinitionWriter, LogStatistics
from stream_app.datasets.inference.sampling import Column
from stream_app.datasets.inference.schema_inference import TARGET_LEAKAGE, infer_schema
from stream_app.datasets.leakage import find_leaking_fields
from stream_app.datasets.log_reader import iter_log_chunks
from stream_app.datasets.log_summary import LogSummary, summarize_log
from stream_app.datasets.repair_report import RepairReport

_MIN_ORDERED_PAIR_FRACTION = 0.995
_MAX_PAIR_GAP = 30
_MIN_CORRELATION = 0.7
# A randomized search that is logged only as shown lacks the engine's order, so even a rough score is a fairer baseline.
_MIN_CORRELATION_WITHOUT_ARRIVAL = 0.2


def infer_definition(
    paths: Sequence[Path],
    role_headers: dict[str, str],
    outcome_headers: Sequence[str] = (),
    *,
    catalog: Path | None = None,
    outcome_tables: Sequence[tuple[str, Path]] = (),
) -> str:
    """Return a definition for the log `paths` as TOML, after reading the log with it. Raises LogError.

    `role_headers` (by role) and `outcome_headers` name the columns that are not to be inferred.
    """
    schema = infer_schema(paths, role_headers, outcome_headers, catalog, [name for name, _ in outcome_tables])
    writer = DefinitionWriter(schema, paths[0].name)
    definition = parse_definition(writer.format_definition(LogStatistics()))
    report = RepairReport()
    chunks = iter_log_chunks(definition, paths, catalog=catalog, outcome_tables=outcome_tables, report=report)
    summary = summarize_log(definition, chunks, report)
    _check_draft(summary, report, required_outcomes=[name for name, _ in outcome_tables])
    columns = {name: column for column, name in writer.field_names.items()}
    leaking_fields = find_leaking_fields(definition, summary.sample)
    for name in leaking_fields:
        (schema.context if name in definition.context else schema.items).pop(columns[name])
        schema.excluded[columns[name]] = TARGET_LEAKAGE
    statistics = LogStatistics(
        {name: count / summary.item_count for name, count in summary.outcome_counts.items()}, int(summary.median_size)
    )
    statistics.max_position = int(np.quantile(summary.sample.positions, 0.99, method="higher"))
    if schema.has_order:
        numbers = {name: c for name, c in columns.items() if schema.items.get(c) == "number"}
        statistics.order_score, statistics.order_correlation = _find_order_score(definition, summary.sample, numbers)
    for name, count in summary.outcome_counts.items():
        if not count:
            writer.outcome_names.remove(name)
            statistics.notes.append(f"  the outcome {name!r} is left out: it is on no item of any search")
    if repairs := report.format_summary():
        statistics.notes.append(f"Repaired or skipped in the log: {' '.join(repairs.split())}")
    text = writer.format_definition(statistics)
    parse_definition(text)
    return text


def _check_draft(summary: LogSummary, report: RepairReport, required_outcomes: Sequence[str]) -> None:
    """Raise LogError unless the draft's searches have several items, and outcomes join them."""
    cause = f" ({repairs})" if (repairs := report.format_summary()) else ""
    advice = "Name the ids with --search-id and --item-id"
    unjoined = [name for name in required_outcomes if not summary.outcome_counts[name]]
    if unjoined or not any(summary.outcome_counts.values()):
        raise LogError(f"no {next(iter(unjoined), 'outcome')} joins an item of a search{cause}. {advice}")
    if summary.item_count <= summary.search_count:
        raise LogError(f"the searches have one item each, so there is nothing to rank{cause}. {advice}")
    duplicate_count = report.counts["duplicate", "item_id"] + report.counts["duplicate", "id"]
    if duplicate_count > summary.item_count / 2:
        raise LogError(f"the search id does not identify a search: {duplicate_count:,} items repeat in one. {advice}")


def _find_order_score(definition: Definition, log: SearchLog, fields: dict[str, Column]) -> tuple[Column | None, float]:
    """Return the one of the number `fields` that explains the arrival order, and its Kendall correlation with it.

    Any field may reproduce the order, which gives 1. One that only correlates with it must be named as a score.
    """
    searches = log.batch.get_search_indices()
    is_random = np.zeros(len(searches), np.bool_) if log.randomized is None else log.randomized[searches]
    pairs = {gap: (searches[gap:] == searches[:-gap]) & ~is_random[gap:] for gap in range(1, _MAX_PAIR_GAP)}
    if pairs[1].sum() < 20:
        return None, 0
    correlations: dict[Column | None, float] = {None: _MIN_CORRELATION}
    if is_random.any() and (np.diff(log.positions)[is_random[1:] & (np.diff(searches) == 0)] > 0).mean() > 0.9:
        correlations[None] = _MIN_CORRELATION_WITHOUT_ARRIVAL
    for name, values in zip(definition.items, log.batch.items, strict=True):
        if column := fields.get(name):
            steps = np.diff(values)[pairs[1]]
            if (steps <= 0).mean() >= _MIN_ORDERED_PAIR_FRACTION and (steps < 0).mean() > 0.5:
                return column, 1
            if column.is_named(names.SCORE) and not column.is_named(names.HIGH_IS_BEST):
                signs = sum(np.nansum(np.sign(values[:-gap] - values[gap:])[is_pair]) for gap, is_pair in pairs.items())
                correlations[column] = float(signs / sum(map(np.count_nonzero, pairs.values())))
    return max(correlations.items(), key=itemgetter(1))
