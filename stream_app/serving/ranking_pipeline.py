"""The path of a decoded batch through a rank worker: enrichment, routing, arm assignment, ranking and sampling."""

import logging
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Batch, Bools, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.config.settings import Settings
from stream_app.experiment.assignment import assign_arms, assign_variants
from stream_app.messages.codecs import Codec
from stream_app.messages.rankings import Arm
from stream_app.messages.search_decoder import DecodedSearches, SearchDecoder
from stream_app.ranking.ranker import RankedBatch
from stream_app.ranking.routing import SKIP, UNROUTED, Router
from stream_app.runtime.logging_setup import format_redacted_error
from stream_app.serving.catalog_follower import CatalogFollower
from stream_app.serving.history_follower import HistoryFollower
from stream_app.serving.model_watcher import ModelWatcher
from stream_app.serving.stats import WorkerStats
from stream_app.serving.traffic_switch import TrafficSwitch
from stream_app.storage.served_record import ServedRecordEncoder, TrafficAllocation

logger = logging.getLogger(__name__)

SYNCHRONIZE_TIMEOUT_SECONDS = 10


class PipelineResult(NamedTuple):
    rankings: list[Any]  # [search]: a `Ranking`, or a dict if explained
    served_records: list[tuple[bytes, bytes]]  # the key and value of each search that is sampled for the journal


class RankingPipeline:
    """Shared by the rank agent and the HTTP API, on one event loop. Ranking does no I/O and never awaits."""

    def __init__(
        self,
        settings: Settings,
        definition: Definition,
        model_watcher: ModelWatcher,
        switch: TrafficSwitch,
        stats: WorkerStats,
    ) -> None:
        self.definition = definition
        self.catalog_follower = CatalogFollower(settings, definition, stats) if definition.catalog.fields else None
        catalog = self.catalog_follower.catalog if self.catalog_follower else None
        self.history_follower = HistoryFollower(settings, definition, catalog) if definition.history.fields else None
        self.followers = [follower for follower in (self.catalog_follower, self.history_follower) if follower]
        self._settings, self._model_watcher, self._switch, self._stats = settings, model_watcher, switch, stats
        self._router = Router(definition)
        self._default_policy_index = self._router.policies.index(definition.policy)
        self._record_encoders = {
            policy: ServedRecordEncoder(definition.with_options(policy=policy), settings.max_age)
            for policy in definition.policies
        }
        self._decoders: dict[Codec, SearchDecoder] = {}

    @property
    def caught_up(self) -> bool:
        """Whether the catalog and the user history are loaded."""
        return all(follower.caught_up.is_set() for follower in self.followers)

    def get_decoder(self, codec: Codec) -> SearchDecoder:
        if codec not in self._decoders:
            self._decoders[codec] = SearchDecoder(self.definition, codec)
        return self._decoders[codec]

    def get_explore_fraction(self, policy: str) -> float:
        """Return the fraction of `policy`'s re-ranked traffic that gets the arm `explore` now."""
        is_exploring = self._switch.traffic.fraction and self._model_watcher.policies[policy].needs_exploration
        return min(self._settings.explore, 1 - self._settings.holdback) if is_exploring else 0.0

    async def synchronize(self) -> None:
        """Wait until the catalog and the user history have every record that Kafka acknowledged before the call."""
        for follower in self.followers:
            await follower.synchronize(SYNCHRONIZE_TIMEOUT_SECONDS)

    def rank_searches(
        self, decoded: DecodedSearches, received: Floats, *, journal: bool = True, explain: bool = False
    ) -> PipelineResult:
        """Rank `decoded.batch`, whose searches reached Kafka or HTTP at the epoch seconds `received`."""
        batch = decoded.batch
        if decoded.repairs:
            self._stats.repairs.update(decoded.repairs)
        if not len(batch):
            return PipelineResult([], [])
        if self.catalog_follower:
            self.catalog_follower.fill_batch(batch)
        if self.history_follower:
            self.history_follower.history.fill_batch(batch, received)
        if not self._router.is_active(batch) and not self._model_watcher.experiment:
            return self._rank_policy(self.definition.policy, batch, received, None, None, journal, explain)

        policy_indices, skipped, in_experiment = self._assign_policies(batch)
        rankings: list[Any] = [None] * len(batch)
        served_records = []
        for policy_index in np.flatnonzero(np.bincount(policy_indices)).tolist():
            indices = np.flatnonzero(policy_indices == policy_index)
            result = self._rank_policy(
                self._router.policies[policy_index],
                batch if len(indices) == len(batch) else batch.take(indices),
                received[indices],
                skipped[indices],
                in_experiment[indices],
                journal,
                explain,
            )
            for index, ranking in zip(indices.tolist(), result.rankings, strict=True):
                rankings[index] = ranking
            served_records += result.served_records
        return PipelineResult(rankings, served_records)

    def _assign_policies(self, batch: Batch) -> tuple[Ints, Bools, Bools]:
        """Return, for each search, its policy's index, whether it is skipped, and whether an experiment assigned it."""
        routes = self._router.route(batch)
        if unknown_count := self._router.count_unknown_policies(batch):
            self._stats.repairs["unreadable", "policy"] += unknown_count
        policy_indices = np.where(routes >= 0, routes, self._default_policy_index)
        in_experiment = np.zeros(len(batch), bool)
        if experiment := self._model_watcher.experiment:
            policies = self._router.policies
            variant_policies = np.array(
                [policies.index(name) if name in policies else -1 for name in experiment.shares]
            )
            assigned = variant_policies[assign_variants(batch, experiment.name, experiment.shares.values())]
            in_experiment = (routes == UNROUTED) & (assigned >= 0)
            policy_indices[in_experiment] = assigned[in_experiment]
        return policy_indices, routes == SKIP, in_experiment

    def _rank_policy(
        self,
        policy: str,
        batch: Batch,
        received: Floats,
        skipped: Bools | None,
        in_experiment: Bools | None,
        journal: bool,
        explain: bool,
    ) -> PipelineResult:
        ranker, traffic = self._model_watcher.policies[policy].ranker, self._switch.traffic
        arms = assign_arms(batch, traffic, self._settings.holdback, self.get_explore_fraction(policy))
        if skipped is not None:
            arms[skipped] = Arm.SKIPPED.value
        ranked = ranker.rank_batch(batch, arms)
        rankings = ranker.explain(batch, ranked) if explain else ranker.build_rankings(batch, ranked)
        served_records = []
        if journal and not traffic.is_off:
            try:
                served_records = self._build_served_records(policy, batch, ranked, arms, received, in_experiment)
            except Exception as error:  # the search still gets its ranking
                self._stats.counters["feed_dropped"] += len(batch)
                logger.error("Cannot build served records: %s", format_redacted_error(error))
        self._stats.count_rankings(ranker, ranked)
        return PipelineResult(rankings, served_records)

    def _build_served_records(
        self,
        policy: str,
        batch: Batch,
        ranked: RankedBatch,
        assigned_arms: NDArray[np.uint8],
        received: Floats,
        in_experiment: Bools | None,
    ) -> list[tuple[bytes, bytes]]:
        watcher = self._model_watcher
        sampled = watcher.sampler.select_searches(batch.search_ids)
        groups: list[tuple[Ints, str | None]] = [(sampled, None)]
        if watcher.experiment and in_experiment is not None:
            groups = [
                (sampled[~in_experiment[sampled]], None),
                (sampled[in_experiment[sampled]], watcher.experiment.name),
            ]
        holdback, explore = self._settings.holdback, self.get_explore_fraction(policy)
        allocation = TrafficAllocation(self._switch.traffic.fraction, holdback, explore and explore / (1 - holdback))
        records = []
        for search_indices, experiment_name in groups:
            if len(search_indices):
                records += self._record_encoders[policy].encode(
                    batch,
                    search_indices,
                    order=ranked.order,
                    arms=ranked.arms,
                    received=received,
                    now=time.time(),
                    model=watcher.policies[policy].ranker.name,
                    model_order=ranked.model_order,
                    experiment=experiment_name,
                    allocation=allocation,
                    assigned_arms=assigned_arms,
                )
        return records
