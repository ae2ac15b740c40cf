"""From journal entries to the observations that live lift and experiments sum."""

from collections.abc import Mapping, Sequence

import numpy as np

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.evaluation.robust import Bounds, compute_value_bounds
from stream_app.experiment.accumulator import get_metric_key
from stream_app.experiment.lift import assign_buckets
from stream_app.experiment.observations import Observations, Outlier, compute_observed_metric, find_extreme_values
from stream_app.experiment.policy_experiment import HOLDBACK_VARIANT, Experiment
from stream_app.messages.user_ids import get_randomization_units
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import compute_exact_metrics
from stream_app.storage.journal_log import JoinedSearch, build_batch, build_search_log
from stream_app.storage.registry_index import RegistryIndex
from stream_app.storage.served_record import ServedRecord, TrafficAllocation, concat_orders

_MIN_ITEMS_FOR_BOUNDS = 200


def collect_value_bounds(index: RegistryIndex) -> dict[str, Bounds]:
    """Return the most recently trained winsorizing bounds, by metric key. All arms and policies share them."""
    value_bounds: dict[str, Bounds] = {}
    for deployment in index.deployments.values():
        for model_file in deployment.model_files.values():
            value_bounds |= model_file.value_bounds
    for version in sorted(index.entries):
        value_bounds |= index.entries[version].value_bounds
    return value_bounds


def get_variant(record: ServedRecord, experiment: Experiment | None) -> str:
    """Return the variant of `experiment` that `record` was assigned to, or "" if it is not part of that run."""
    if not experiment or record.experiment != experiment.name or (record.ranked_at or 0) < experiment.started_at:
        return ""
    return HOLDBACK_VARIANT if record.assigned_holdback else record.policy or ""


def observe_searches(
    definition: Definition,
    searches: Sequence[JoinedSearch],
    user_weights: Floats,
    trained_bounds: Mapping[str, Bounds],
    default_holdback: float,
) -> tuple[Observations, list[Outlier]]:
    """Return the observations of one or more `searches` that `definition` served, and their extreme values.

    Outcome metrics cover all pages of a search, and exact metrics its first. A metric without `trained_bounds` is
    winsorized at bounds from `searches`. `default_holdback` is assumed for records that have no allocation.
    """
    records = [search.first_record for search in searches]
    log = build_search_log(definition, searches)
    is_paginated = any(search.records[-1].page_offset for search in searches)
    batch = build_batch(definition, records) if is_paginated else log.batch

    keys = {
        name: get_metric_key(definition, name) for name, metric in definition.metrics.items() if metric.spec.winsorized
    }
    value_bounds = {name: trained_bounds[key] for name, key in keys.items() if key in trained_bounds}
    if len(value_bounds) < len(keys) and len(log.positions) >= _MIN_ITEMS_FOR_BOUNDS:
        value_bounds = compute_value_bounds(definition, log) | value_bounds

    allocations = [record.allocation or TrafficAllocation(1.0, default_holdback) for record in records]
    is_shadow = [
        record.arm == "off" and record.model_order is not None and not (record.allocation and record.allocation.traffic)
        for record in records
    ]
    orders = [
        (shadow and record.model_order) or record.order for record, shadow in zip(records, is_shadow, strict=True)
    ]
    default_order = Scorer(definition, ()).score(batch).order
    exact_values = compute_exact_metrics(definition, batch, [concat_orders(batch, orders), default_order], value_bounds)
    values, default_values = exact_values.transpose(2, 1, 0).copy()
    for row, (name, metric) in enumerate(definition.metrics.items()):
        if metric.needs_outcomes:
            values[row] = compute_observed_metric(definition, metric, log, value_bounds.get(name))

    is_moved = default_order != np.arange(len(default_order))
    received_at = np.array([record.received_at for record in records])
    observations = Observations(
        values,
        default_values,
        assign_buckets(get_randomization_units(batch)),
        user_weights,
        received_at,
        np.asarray(log.arms, np.uint8),
        np.array([record.assigned_holdback or record.arm == "holdback" for record in records]),
        np.array(is_shadow),
        np.bincount(batch.get_search_indices(), is_moved, len(batch)) == 0,
        np.array([allocation.traffic for allocation in allocations]),
        np.array([allocation.holdback for allocation in allocations]),
        np.array([allocation.explore for allocation in allocations]),
        np.array([record.allocation is not None for record in records]),
    )
    return observations, find_extreme_values(definition, log, value_bounds, float(received_at.max()))
