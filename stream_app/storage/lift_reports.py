"""Live lift, the cost of exploration and the results of experiments, read from Redis.

Every function blocks, and raises RedisUnavailableError.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from stream_app.batch import Bools, Floats
from stream_app.config.definition import Definition, require_choice
from stream_app.evaluation.robust import compute_user_weights
from stream_app.experiment.accumulator import ALLOCATION_KEY, LiftAccumulator, decode_totals
from stream_app.experiment.guardrails import has_sample_ratio_mismatch
from stream_app.experiment.lift import WEIGHT, WEIGHTED_SUM, Lift
from stream_app.experiment.observations import Observations, sum_model_lift, sum_variant
from stream_app.experiment.policy_experiment import ALPHA, HOLDBACK_VARIANT, ExperimentResult, analyze_experiment
from stream_app.messages.user_ids import get_randomization_units
from stream_app.progress import ProgressCallback, ignore_progress
from stream_app.runtime.problem import Problem, Severity
from stream_app.storage.journal import Journal
from stream_app.storage.journal_log import build_batch
from stream_app.storage.journal_observations import collect_value_bounds, get_variant, observe_searches
from stream_app.storage.lift_store import (
    EXPLORATION_FIELD,
    OVERALL_SCOPE,
    PERIOD_SCOPE,
    LiftPoint,
    LiftStore,
    LiftSummary,
    get_model_scope,
    get_scope_field,
    get_since_rollback_scope,
    get_variant_field,
)
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import DeploymentHistory, RegistryIndex
from stream_app.storage.served_record import ServedRecord

MAX_SEGMENTS = 20
_PROBLEM_SECONDS = 86400  # a heavy user or an outlier is reported for this long
_MAX_DISTINCT_NUMBERS = 10


class PolicyLift(Struct):
    """The live lift of one policy."""

    model: Lift | None  # of the model that was asked for
    overall: Lift | None  # of all its models
    series: list[LiftPoint]  # consecutive periods, oldest first
    problems: list[Problem]


class ExplorationStatus(Struct):
    active: bool
    since: float | None
    searches: int  # explored and finalized so far
    fraction: float  # of the re-ranked searches outside the holdback, while it ran
    cost: Lift | None  # an explored search against the others; times `fraction`, it is the cost to all traffic


def read_policy_lift(
    store: RedisStore, definition: Definition, model_name: str | None, index: RegistryIndex | None = None
) -> PolicyLift:
    """Return the lift of the policy of `definition`. `model_name` is a version, or the digest of a model file."""
    lift_store, deployment = LiftStore(store), (index or ModelRegistry(store).read_index()).get_deployment(definition)
    summary = lift_store.get_summary()
    accumulators = [lift_store.get_scope(definition, scope) for scope in (get_model_scope(model_name), OVERALL_SCOPE)]
    model, overall = (
        accumulator.compute_lift(definition, summary.excluded_buckets) if accumulator.totals else None
        for accumulator in accumulators
    )
    series = list(lift_store.get_series(definition))
    period = lift_store.get_accumulator(get_scope_field(definition, PERIOD_SCOPE))
    if (lift := period.compute_lift(definition, summary.excluded_buckets)).metrics:
        series.append(LiftPoint(period.started_at or 0, period.updated_at or 0, lift))
    mismatches = filter(None, (_check_holdback_ratio(accumulator, summary) for accumulator in accumulators))
    problems = [
        *_find_floor_problems(definition, deployment, model_name, summary),
        *list(mismatches)[:1],
        *_find_data_problems(summary),
    ]
    return PolicyLift(model, overall, series, problems)


def _find_floor_problems(
    definition: Definition, deployment: DeploymentHistory, model_name: str | None, summary: LiftSummary
) -> Iterator[Problem]:
    subject, model_file = f"Policy {definition.policy}", deployment.served_file
    if model_file and model_file.violated_floor:
        message = f"{subject}: model file {model_file.digest} was rolled back: {model_file.rollback_reason}."
        yield Problem(
            "floor_broken", message, "Start workers with another model, or serve it anyway with `juggler models pin`."
        )
        return
    if deployment.guardrail_reason and deployment.in_cooldown:
        action = "The timer promotes nothing for a day; `juggler models unpin` ends that."
        yield Problem("floor_broken", f"{subject}: {deployment.guardrail_reason}.", action)
    scopes = [get_model_scope(model_name)]
    scopes += [get_since_rollback_scope(deployment)] if model_name == str(deployment.active_version) else []
    for scope in scopes if model_name else ():
        state = summary.guardrails.get(get_scope_field(definition, scope))
        if violation := state and (state.violation or state.window_violation):
            if not violation.needs_rollback:
                action = "Default weights would do no better, so the model stays. Check that enough items qualify."
            else:
                action = "A pin blocks the rollback: `juggler models unpin`." if deployment.pinned else ""
            severity: Severity = "critical" if violation.needs_rollback else "warning"
            yield Problem("floor_broken", f"{subject}, model {model_name}: {violation.reason}.", action, severity)
            return


def _check_holdback_ratio(accumulator: LiftAccumulator, summary: LiftSummary) -> Problem | None:
    if ALLOCATION_KEY not in accumulator.totals:
        return None
    totals = decode_totals(accumulator.totals[ALLOCATION_KEY], summary.excluded_buckets)
    (observed, expected), total = totals[:, WEIGHTED_SUM], totals[0, WEIGHT]
    if not has_sample_ratio_mismatch(observed, expected, total):
        return None
    return Problem(
        "sample_ratio_mismatch",
        f"The holdback has {observed.sum() / total.sum():.1%} of the counted searches instead of "
        f"{expected.sum() / total.sum():.1%}, so live lift may be biased.",
        "Check that searches, and `shown` messages, are sent alike for every arm.",
    )


def _find_data_problems(summary: LiftSummary) -> Iterator[Problem]:
    min_time = time.time() - _PROBLEM_SECONDS
    if users := [user for user in summary.heavy_users if user.seen_at > min_time and user.user_id is not None]:
        described = ", ".join(f"{(user.user_id or '')[:80]!r} ({user.fraction:.0%})" for user in users)
        message = f"Live lift leaves out users with a large fraction of all searches: {described}."
        yield Problem("heavy_user", message, "Filter out bots upstream, and send no `user_id` for logged-out users.")
    if outliers := [outlier for outlier in summary.outliers.values() if outlier.seen_at > min_time]:
        described = "; ".join(
            f"{outlier.metric} is {outlier.value:g} for item {outlier.item_id[:80]!r} "
            f"in search {outlier.search_id[:80]!r}, and counts as {outlier.bound:.4g}"
            for outlier in outliers
        )
        yield Problem("outliers", f"Live lift winsorizes extreme values: {described}.", "Correct them at their source.")


def read_exploration(
    store: RedisStore, definition: Definition, index: RegistryIndex | None = None
) -> ExplorationStatus:
    """Return the state of exploration for all policies of `definition`, and what it has cost."""
    index, lift_store = index or ModelRegistry(store).read_index(), LiftStore(store)
    start_times = (index.get_deployment(served).exploring_since for served in index.get_served_policies(definition))
    since = min(filter(None, start_times), default=None)
    accumulator = lift_store.get_accumulator(EXPLORATION_FIELD)
    explored_count = accumulator.search_count
    cost = accumulator.compute_lift(definition, lift_store.get_summary().excluded_buckets) if explored_count else None
    fraction = explored_count / max(explored_count + accumulator.control_count, 1)
    return ExplorationStatus(since is not None, since, explored_count, fraction, cost)


def read_experiment(
    store: RedisStore, definition: Definition, index: RegistryIndex | None = None
) -> ExperimentResult | None:
    """Return the result of the running experiment, or else of the last one. None if none was ever started."""
    if not (experiment := (index or ModelRegistry(store).read_index()).experiment):
        return None
    lift_store = LiftStore(store)
    accumulators = {
        variant: lift_store.get_accumulator(get_variant_field(experiment, variant))
        for variant in (*experiment.shares, HOLDBACK_VARIANT)
    }
    return analyze_experiment(definition, experiment, accumulators, lift_store.get_summary().excluded_buckets)


def read_segment_lift(
    store: RedisStore, definition: Definition, field: str, progress: ProgressCallback = ignore_progress
) -> dict[str, Lift]:
    """Return the lift of all models of the policy of `definition`, for each value of the context `field`.

    It reads the whole journal, and so covers the journal's sample. Raises DefinitionError for an unknown `field`.
    """

    def get_group(record: ServedRecord) -> str:
        return "model" if record.model and record.fingerprint == definition.fingerprint else ""

    sample = _read_segments(store, ModelRegistry(store).read_index(), definition, field, get_group, progress)
    return (
        {
            label: sum_model_lift(definition, sample.observations.select(mask)).compute_lift(definition)
            for label, mask in sample.segments.items()
        }
        if sample
        else {}
    )


def read_segment_experiment(
    store: RedisStore, definition: Definition, field: str, progress: ProgressCallback = ignore_progress
) -> dict[str, ExperimentResult]:
    """Return the latest experiment's result for each value of the context `field`, as `read_segment_lift` does.

    The error rate is divided among the segments.
    """
    index = ModelRegistry(store).read_index()
    sample = _read_segments(
        store, index, definition, field, lambda record: get_variant(record, index.experiment), progress
    )
    if not (sample and index.experiment):
        return {}
    results = {}
    for label, mask in sample.segments.items():
        accumulators = {
            variant: sum_variant(definition, sample.observations.select(mask & (sample.groups == variant)))
            for variant in (*index.experiment.shares, HOLDBACK_VARIANT)
        }
        results[label] = analyze_experiment(
            definition, index.experiment, accumulators, alpha=ALPHA / len(sample.segments)
        )
    return results


@dataclass(slots=True)
class _SegmentedSample:
    observations: Observations
    groups: np.ndarray  # [search]
    segments: dict[str, Bools]


def _read_segments(
    store: RedisStore,
    index: RegistryIndex,
    definition: Definition,
    field: str,
    get_group: Callable[[ServedRecord], str],
    progress: ProgressCallback,
) -> _SegmentedSample | None:
    """Observe the journal's searches for which `get_group` is not empty, and split them by the context `field`."""
    require_choice("--by", field, [name for name, kind in definition.context.items() if kind != "date"])
    row, value_bounds = list(definition.context).index(field), collect_value_bounds(index)
    chunk_observations, unit_ids, field_values = [], [], []
    groups: list[str] = []
    labels: dict[float, str] = {}
    for chunk in Journal(store).iter_finalized_searches(progress):
        if searches := [search for search in chunk if search.is_usable and get_group(search.first_record)]:
            weights, records = np.ones(len(searches)), [search.first_record for search in searches]
            observed = observe_searches(definition, searches, weights, value_bounds, store.settings.holdback)
            chunk_observations.append(observed[0])
            batch = build_batch(definition, records)
            groups += map(get_group, records)
            unit_ids += get_randomization_units(batch)
            field_values.append(batch.context[row])
            labels |= {code: batch.labels[code] for code in set(batch.context[row].tolist()) if code in batch.labels}
    if not chunk_observations:
        return None
    observations = Observations.concat(chunk_observations)
    observations.user_weights = compute_user_weights(unit_ids)
    is_category = definition.context[field] != "number"
    segments = _split_values(np.concatenate(field_values), labels if is_category else None)
    return _SegmentedSample(observations, np.array(groups), segments)


def _split_values(values: Floats, labels: dict[float, str] | None) -> dict[str, Bools]:
    """Return a mask for each segment: the commonest categories by their `labels`, or numbers, or their quartiles."""
    is_present = ~np.isnan(values)
    counts = Counter(values[is_present].tolist())
    segments: dict[str, Bools] = defaultdict(lambda: np.zeros(len(values), bool))
    if labels is not None:
        for code, _ in counts.most_common(MAX_SEGMENTS):
            segments[labels.get(code, f"{code:g}")] |= values == code
        if len(counts) > MAX_SEGMENTS:
            segments["(other)"] |= is_present & ~np.any(list(segments.values()), axis=0)
    elif len(counts) <= _MAX_DISTINCT_NUMBERS:
        segments.update({f"{value:g}": values == value for value in sorted(counts)})
    else:
        quartiles = np.searchsorted(np.quantile(values[is_present], [0.25, 0.5, 0.75]), values)
        for mask in filter(np.any, (is_present & (quartiles == quartile) for quartile in range(4))):
            segments[f"{values[mask].min():g} to {values[mask].max():g}"] |= mask
    if not is_present.all():
        segments["(missing)"] |= ~is_present
    return dict(segments)
