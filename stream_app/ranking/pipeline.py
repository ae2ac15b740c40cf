"""A worker's stages around the ranker, in process: decoding, the catalog, user history and routes."""

import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import batched
from typing import Any

import msgspec
import numpy as np

from stream_app.batch import Batch
from stream_app.enrichment.catalog import Catalog
from stream_app.enrichment.history import UserHistory
from stream_app.errors import InvalidMessageError
from stream_app.messages.outcome_decoder import Outcome, OutcomeDecoder
from stream_app.messages.rankings import Arm, Ranking
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.model import Model
from stream_app.ranking.routing import SKIP, Router
lazy from stream_app.ranking.ranker import Ranker

BATCH_SIZE = 250  # columns stay in the CPU cache, and level floors are updated often enough


def to_dict(ranking: Ranking) -> dict[str, Any]:
    """Return `ranking` as a dict that shares nothing with other rankings."""
    message = msgspec.structs.asdict(ranking)
    message["weights"] = ranking.weights.copy()
    return message


class RankingPipeline:
    """Ranks each search by the ranker of its policy: `ranker`, one of `other_rankers`, or else default weights."""

    def __init__(self, ranker: Ranker, other_rankers: Iterable[Ranker] = ()) -> None:
        self.catalog: Catalog | None = None  # set it before the first search or outcome
        self._ranker, self._definition = ranker, ranker.definition
        self._rankers = {other.definition.policy: other for other in (*other_rankers, ranker)}
        self._router = Router(ranker.definition)

    @cached_property
    def _search_decoder(self) -> SearchDecoder:
        return SearchDecoder(self._definition)

    @cached_property
    def _outcome_decoder(self) -> OutcomeDecoder:
        return OutcomeDecoder(self._definition)

    @cached_property
    def _history(self) -> UserHistory | None:
        return UserHistory(self._definition, self.catalog) if self._definition.history.fields else None

    @property
    def has_enrichment_data(self) -> bool:
        """Whether there is a catalog, or any user's history."""
        return self.catalog is not None or bool(self._history)

    def get_models(self) -> list[Model]:
        """Return the model of each policy that has one."""
        return [ranker.model for ranker in self._rankers.values() if ranker.model]

    def add_outcomes(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Add the outcomes in `messages` to user history. Raises InvalidMessageError."""
        for message in [messages] if isinstance(messages, Mapping) else messages:
            for event in self._outcome_decoder.convert_events(message):
                if self._history is not None and isinstance(event, Outcome):
                    timestamp = time.time() if event.timestamp is None else event.timestamp
                    self._history.add_outcome(
                        event.user_id, event.item_id, event.type, timestamp, event.timestamp is None
                    )

    def rank_messages(self, searches: Iterable[Any], explain: bool) -> list[dict[str, Any]]:
        """Return the ranking of each of `searches`, which are dicts. Raises InvalidMessageError."""
        rankings: list[dict[str, Any]] = []
        for batch_index, messages in enumerate(batched(searches, BATCH_SIZE, strict=False)):
            batch, _, rejected, _ = self._search_decoder.convert(messages)
            for index, reason in rejected:
                raise InvalidMessageError(f"search {batch_index * BATCH_SIZE + index}: {reason}")
            if self.catalog is not None:
                self.catalog.fill_batch(batch)
            if self._history is not None:
                self._history.fill_batch(batch)
            routed = self._rank_routed(batch, explain)
            rankings += routed if explain else map(to_dict, routed)
        return rankings

    def rank_filled(self, batch: Batch, explain: bool = False) -> list[Any]:
        """Return a `Ranking`, or with `explain` a dict, for each search of `batch`, as the log readers fill it."""
        chunks = (batch.slice(start, start + BATCH_SIZE) for start in range(0, len(batch), BATCH_SIZE))
        return [ranking for chunk in chunks for ranking in self._rank_routed(chunk, explain)]

    def _rank_routed(self, batch: Batch, explain: bool) -> list[Any]:
        if not self._router.is_active(batch):
            return _rank_searches(self._ranker, batch, None, explain)
        targets, rankings = self._router.route(batch), [None] * len(batch)
        for target in np.unique(targets).tolist():
            searches = np.flatnonzero(targets == target)
            ranker = self._ranker if target < 0 else self._get_ranker(self._router.policies[target])
            part = batch if len(searches) == len(batch) else batch.take(searches)
            part_rankings = _rank_searches(ranker, part, Arm.SKIPPED if target == SKIP else None, explain)
            for search, ranking in zip(searches.tolist(), part_rankings, strict=True):
                rankings[search] = ranking
        return rankings

    def _get_ranker(self, policy: str) -> Ranker:
        if policy not in self._rankers:
            self._rankers[policy] = Ranker(self._definition.with_options(policy=policy))
        return self._rankers[policy]


def _rank_searches(ranker: Ranker, batch: Batch, arm: Arm | None, explain: bool) -> list[Any]:
    ranked = ranker.rank_batch(batch, None if arm is None else np.full(len(batch), arm, np.uint8))
    return ranker.explain(batch, ranked) if explain else ranker.build_rankings(batch, ranked)
