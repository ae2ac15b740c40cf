"""Finalization: when a search's attribution window ends, it is added to live lift and opened to training."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.experiment.accumulator import LiftAccumulator
from stream_app.experiment.heavy_users import merge_heavy_users
from stream_app.experiment.observations import Observations, sum_exploration_cost, sum_model_lift, sum_variant
from stream_app.feedback.guardrail_monitor import GuardrailMonitor
from stream_app.messages.user_ids import get_randomization_unit
from stream_app.storage.attribution import OutcomeAttributor
from stream_app.storage.journal import Journal
from stream_app.storage.journal_log import JoinedSearch
from stream_app.storage.journal_observations import collect_value_bounds, get_variant, observe_searches
from stream_app.storage.lift_store import (
    EXPLORATION_FIELD,
    OVERALL_SCOPE,
    PERIOD_SCOPE,
    LiftPoint,
    LiftStore,
    get_model_scope,
    get_scope_field,
    get_since_rollback_scope,
    get_variant_field,
)
from stream_app.storage.model_registry import ModelRegistry
from stream_app.storage.redis_store import RedisStore
from stream_app.storage.registry_index import RegistryIndex
from stream_app.storage.served_record import ServedRecord

MIN_PERIOD_SEARCHES = 2000
MAX_PERIODS = 59  # closed ones
_PERIOD_FRACTION = 0.02  # of all searches so far, so that the series covers most of them at any traffic
_MIN_FILL_AT_SWAP = 0.25  # a shorter period spans the swap, since its interval would say nothing
_POLICY_REQUEST_SECONDS = 86400
_ROLLING_EDIT_SECONDS = 600


class Finalizer:
    """Any number of workers may run one, with any definition: each search is counted once, under its own."""

    def __init__(self, store: RedisStore, definition: Definition) -> None:
        self._store, self._definition = store, definition
        self._journal, self._registry = Journal(store), ModelRegistry(store)
        self._attributor = OutcomeAttributor(self._journal, definition.attribution_days)

    def finalize_due_searches(self) -> bool:
        """Attribute or finalize one batch, and apply the guardrail. Return False if nothing was due. Blocks."""
        if self._attributor.attribute_due_outcomes():
            return True
        batch = self._journal.fetch_finalization_batch()
        if not batch.entry_ids:
            return False
        index, lift_store = self._registry.read_index(), LiftStore(self._store)
        monitor = GuardrailMonitor(self._registry, index, lift_store)
        searches = [search for search in batch.searches if search.is_usable]
        user_weights = self._weigh_users(lift_store, searches)
        indices_by_fingerprint = defaultdict(list)
        for search_index, search in enumerate(searches):
            indices_by_fingerprint[search.first_record.fingerprint].append(search_index)
        for fingerprint, indices in indices_by_fingerprint.items():
            if definition := self._find_definition(index, fingerprint):
                own_searches = [searches[search_index] for search_index in indices]
                self._add_searches(index, lift_store, definition, own_searches, user_weights[indices])
                records = [search.first_record for search in own_searches]
                monitor.check_models(definition, {record.model for record in records if record.model})
                self._record_policy_request(index, definition, records)
        if self._journal.finalize_batch(batch, *lift_store.encode_changes(index.experiment)):
            monitor.apply_rollbacks()
        return True

    def _find_definition(self, index: RegistryIndex, fingerprint: str) -> Definition | None:
        """The registry's definition comes first, so that all workers measure alike during a rolling edit."""
        own_definitions = (self._definition.with_options(policy=name) for name in self._definition.policies)
        return index.find_definition(fingerprint) or next(
            (candidate for candidate in own_definitions if candidate.fingerprint == fingerprint), None
        )

    def _weigh_users(self, lift_store: LiftStore, searches: Sequence[JoinedSearch]) -> Floats:
        """Return [search]: weights that bound each user's influence. Heavy users are added to the summary."""
        if not searches:
            return np.empty(0)
        records, now, summary = [search.first_record for search in searches], time.time(), lift_store.get_summary()
        unit_ids = [get_randomization_unit(record.user_id, record.search_id) for record in records]
        weights, heavy_users = lift_store.get_user_counter().count_searches(unit_ids, now)
        summary.heavy_users = merge_heavy_users(
            summary.heavy_users, heavy_users, now - self._store.settings.journal_window
        )
        return weights

    def _add_searches(
        self,
        index: RegistryIndex,
        lift_store: LiftStore,
        definition: Definition,
        searches: Sequence[JoinedSearch],
        user_weights: Floats,
    ) -> None:
        """Add `searches`, which `definition` served, to the scopes of their models, variants and exploration."""
        records = [search.first_record for search in searches]
        models = np.array([record.model or "" for record in records])
        variants = np.array([get_variant(record, index.experiment) for record in records])
        is_exploring = any(record.allocation and record.allocation.explore for record in records)
        if not (is_exploring or any(models) or any(variants)):
            return
        value_bounds, holdback = collect_value_bounds(index), self._store.settings.holdback
        observations, outliers = observe_searches(definition, searches, user_weights, value_bounds, holdback)
        lift_store.get_summary().outliers.update({outlier.metric: outlier for outlier in outliers})
        for model_name in filter(None, dict.fromkeys(models.tolist())):
            _add_model_lift(index, lift_store, definition, model_name, observations.select(models == model_name))
        if index.experiment:
            for variant in filter(None, set(variants.tolist())):
                accumulator = lift_store.get_accumulator(get_variant_field(index.experiment, variant), for_update=True)
                accumulator.add(sum_variant(definition, observations.select(variants == variant)))
        if is_exploring:
            lift_store.get_accumulator(EXPLORATION_FIELD, for_update=True).add(
                sum_exploration_cost(definition, observations)
            )

    def _record_policy_request(
        self, index: RegistryIndex, definition: Definition, records: Sequence[ServedRecord]
    ) -> None:
        """Have a policy retrained if it served without a route or an experiment, that is, if searches named it."""
        deployment = index.get_deployment(definition)
        if deployment.requested_at > time.time() - _POLICY_REQUEST_SECONDS or not index.deployments:
            return
        current, edited_at = index.get_deployment().definition, index.get_deployment().registered_at
        if deployment.registered_at and (records[-1].ranked_at or 0) < edited_at + _ROLLING_EDIT_SECONDS:
            return  # it is, or just was, the default policy
        configured_policies = {None, current.policy, *(route.policy for route in current.routes)}
        is_current = (
            definition.policy in current.policies
            and current.with_options(policy=definition.policy).fingerprint == definition.fingerprint
        )
        if is_current and any(not record.experiment and record.policy not in configured_policies for record in records):
            self._registry.record_policy_request(definition)


def _add_model_lift(
    index: RegistryIndex, lift_store: LiftStore, definition: Definition, model_name: str, observations: Observations
) -> None:
    deployment, totals = index.get_deployment(definition), sum_model_lift(definition, observations)
    scopes = [OVERALL_SCOPE, get_model_scope(model_name)]
    if model_name in map(str, deployment.model_versions):
        scopes.append(get_since_rollback_scope(deployment))
    for scope in scopes:
        lift_store.get_scope(definition, scope, for_update=True).add(totals)
    _extend_series(lift_store, definition, model_name, totals)


def _extend_series(lift_store: LiftStore, definition: Definition, model_name: str, totals: LiftAccumulator) -> None:
    """Add `totals` of `model_name` to the open period, and close a period that is full or has reached a model swap."""
    field = get_scope_field(definition, PERIOD_SCOPE)
    overall_count = lift_store.get_scope(definition, OVERALL_SCOPE).search_count
    period_size = max(MIN_PERIOD_SEARCHES, _PERIOD_FRACTION * overall_count)
    period = lift_store.get_accumulator(field)
    is_swap = period.model_name != model_name
    if period.search_count >= period_size * (_MIN_FILL_AT_SWAP if is_swap else 1):
        series = lift_store.get_series(definition, for_update=True)
        lift = period.compute_lift(definition, lift_store.get_summary().excluded_buckets)
        series[:] = [*series, LiftPoint(period.started_at or 0, period.updated_at or 0, lift)][-MAX_PERIODS:]
        lift_store.reset_scope(definition, PERIOD_SCOPE)
    period = lift_store.get_accumulator(field, for_update=True)
    period.add(totals)
    period.model_name = model_name
