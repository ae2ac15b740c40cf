"""What the simulated marketplace and shop share: the click model, bots, outliers and the true metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import MAX_TOP_K, Definition
from stream_app.messages.coercion import encode_category, normalize_category
from stream_app.messages.rankings import Arm
from stream_app.ranking.metrics import MetricSet
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.ranking.scoring import Scorer
from stream_app.ranking.simulator import compute_order_metrics

BOT_USER_ID = "bot"
OUTLIER_MARGIN = 999_999.0
START_TIMESTAMP = 1_798_761_600.0  # 2027-01-01
_CHUNK_SEARCHES = 2000
_FOLD_POSITION, _FOLD_FACTOR = 10, 0.25
_CASCADE_STOP_PROBABILITY = 0.6
_BOT_CLICK_COUNT = 3


@dataclass(slots=True)
class SimulatedSearches:
    """Searches, with the ground truth that training never sees."""

    batch: Batch
    probabilities: Floats  # [type, item]: of each outcome, if the item is examined. A later type implies the earlier


@dataclass(frozen=True, slots=True, kw_only=True)
class TrafficOptions:
    """The click model, and the defects of the data."""

    exponent: float = 0.65  # the examination probability is position^−exponent
    fold: bool = False  # and a quarter of that after position 10
    cascade: bool = False  # users read from the top, and stop after a click with probability 0.6
    bot_fraction: float = 0.0  # of searches; one user id makes them, and has every outcome on the 3 weakest items
    outlier_fraction: float = 0.0  # of items; their margin is OUTLIER_MARGIN
    interval_seconds: float = 1.0  # between searches


class SearchSimulator(ABC):
    """Generates searches and outcomes. The same `seed` and the same calls give the same results."""

    def __init__(self, definition: Definition, seed: int, options: TrafficOptions) -> None:
        self.definition = definition
        self.options = options
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self._search_count = 0
        self._labels: dict[float, str] = {}

    @abstractmethod
    def _generate_chunk(self, search_numbers: Ints) -> SimulatedSearches:
        """Return the searches with these `search_numbers`."""

    def generate_searches(self, count: int) -> SimulatedSearches:
        """Return the next `count` searches. Their items arrive in the search engine's order."""
        numbers = np.arange(self._search_count, self._search_count + count)
        self._search_count += count
        starts = range(0, max(count, 1), _CHUNK_SEARCHES)
        chunks = [self._generate_chunk(numbers[start : start + _CHUNK_SEARCHES]) for start in starts]
        batch = Batch.concat([chunk.batch for chunk in chunks])
        if self.options.bot_fraction:
            for index in np.flatnonzero(self._random.random(count) < self.options.bot_fraction):
                batch.user_ids[index] = BOT_USER_ID
        if self.options.outlier_fraction:
            margins = batch.items[list(self.definition.items).index("margin")]
            margins[self._random.random(len(margins)) < self.options.outlier_fraction] = OUTLIER_MARGIN
        return SimulatedSearches(batch, np.concatenate([chunk.probabilities for chunk in chunks], axis=1))

    def get_examination(self, positions: Ints) -> Floats:
        """Return the probability that a user examines each of `positions`, unless a cascade has stopped."""
        examination: Floats = positions.astype(float) ** -self.options.exponent
        return np.where(self.options.fold & (positions > _FOLD_POSITION), _FOLD_FACTOR * examination, examination)

    def simulate_outcomes(
        self, searches: SimulatedSearches, order: Ints | None = None, *, page: int | None = None
    ) -> SearchLog:
        """Return the log of `searches` shown in `order` (item indices; by default as they arrive), up to `page`."""
        batch, positions = searches.batch, searches.batch.get_positions(order)
        examination = self.get_examination(positions.astype(np.int64))
        uniform_values = self._random.random(len(positions))
        if self.options.cascade:
            examined = self._random.random(len(batch)).repeat(batch.sizes) < examination
            outcomes = (uniform_values < searches.probabilities) & examined
            stops = outcomes[0] & (self._random.random(len(positions)) < _CASCADE_STOP_PROBABILITY)
            outcomes &= _sum_items_above(batch, order, stops.astype(float)) == 0
        else:
            outcomes = uniform_values / examination < searches.probabilities
        if self.options.bot_fraction:
            by_bot = np.array([user_id == BOT_USER_ID for user_id in batch.user_ids], bool).repeat(batch.sizes)
            weakest_first = np.lexsort((searches.probabilities[0], batch.get_search_indices()))
            outcomes[:, by_bot] = (batch.get_positions(weakest_first) <= _BOT_CLICK_COUNT)[by_bot]
        if page:
            positions[positions > page] = 0
        return SearchLog(batch, positions, outcomes & (positions > 0))

    def generate_log(self, count: int, *, randomized_fraction: float = 0.0) -> SearchLog:
        """Return the next `count` searches, shown as they arrive; `randomized_fraction` are shuffled and flagged."""
        searches = self.generate_searches(count)
        if not randomized_fraction:
            return self.simulate_outcomes(searches)
        batch, randomized = searches.batch, self._random.random(count) < randomized_fraction
        keys = np.where(randomized.repeat(batch.sizes), self._random.random(len(batch.item_ids)), 0)
        log = self.simulate_outcomes(searches, np.lexsort((keys, batch.get_search_indices())))
        log.randomized = randomized
        return log

    def generate_live_log(self, count: int, model: Model | None, arm_fractions: Mapping[Arm, float]) -> SearchLog:
        """Return the next `count` searches as a worker journals them. What `arm_fractions` leave is the model arm."""
        searches = self.generate_searches(count)
        fractions = [*arm_fractions.values(), 1 - sum(arm_fractions.values())]
        arms = self._random.choice(np.array([*arm_fractions, Arm.MODEL], np.uint8), count, p=fractions)
        ranker, orders, model_orders = Ranker(self.definition, model), [], []
        for start, stop in searches.batch.iter_chunk_bounds():
            ranked = ranker.rank_batch(searches.batch.slice(start, stop), arms[start:stop])
            arms[start:stop] = ranked.arms
            orders.append(ranked.order + searches.batch.offsets[start])
            if ranked.model_order is not None:
                model_orders.append(ranked.model_order + searches.batch.offsets[start])
        log = self.simulate_outcomes(searches, np.concatenate(orders))
        log.arms = arms
        if model_orders:
            log.model_positions = searches.batch.get_positions(np.concatenate(model_orders))
        return log

    def compute_true_metrics(
        self, searches: SimulatedSearches, order: Ints, definition: Definition | None = None
    ) -> dict[str, Floats]:
        """Return each metric's expected value [search, 2] for human users: under default weights, and in `order`.

        NDCG is the DCG of the expected gains, divided by that of the ideal order.
        """
        definition = definition or self.definition
        gains = np.diff([0, *definition.outcomes.values()]) @ searches.probabilities
        metrics = MetricSet(definition, list(definition.metrics), self.get_examination(np.arange(1, MAX_TOP_K + 1)))
        scored = Scorer(definition).score(searches.batch)
        ideal_order = np.lexsort((-gains, searches.batch.get_search_indices()))
        columns = []
        for column_order in (scored.order, order, ideal_order):
            probabilities = searches.probabilities
            if self.options.cascade:
                log_continuation = np.log1p(-_CASCADE_STOP_PROBABILITY * probabilities[0])
                probabilities = probabilities * np.exp(_sum_items_above(scored.batch, column_order, log_continuation))
            values = metrics.compute_item_values(scored, np.vstack([gains, probabilities]))
            columns.append(compute_order_metrics(metrics, scored, values, [column_order]))
        results = np.concatenate(columns, axis=2)
        return {
            name: results[:, row, :2] / (results[:, row, 2:] if metric.spec.normalized else 1)
            for row, (name, metric) in enumerate(definition.metrics.items())
        }

    def compute_true_changes(
        self, searches: SimulatedSearches, order: Ints, definition: Definition | None = None
    ) -> dict[str, float]:
        """Return each metric's true change in `order`, in % of its mean under default weights."""
        metrics = self.compute_true_metrics(searches, order, definition)
        means = {name: np.nanmean(values, axis=0).tolist() for name, values in metrics.items()}
        return {name: 100 * (new - default) / (abs(default) or 1) for name, (default, new) in means.items()}

    def evaluate_model(self, model: Model, searches: SimulatedSearches) -> dict[str, float]:
        """Return the `compute_true_changes` of ranking `searches` by `model`."""
        order = Ranker(model.definition, model).rank_batch(searches.batch).order
        return self.compute_true_changes(searches, order, model.definition)

    def _encode_categories(self, labels: Sequence[str]) -> Floats:
        self._labels.update({encode_category(label): str(normalize_category(label)) for label in labels})
        return np.array([encode_category(label) for label in labels])

    def _get_timestamps(self, search_numbers: Ints) -> Floats:
        return START_TIMESTAMP + self.options.interval_seconds * search_numbers.astype(np.float64)

    def _build_batch(
        self,
        search_numbers: Ints,
        user_numbers: Ints,
        context: dict[str, Floats],
        sizes: Ints,
        item_ids: np.typing.NDArray[np.object_],
        items: dict[str, Floats],
    ) -> Batch:
        """Return a batch with those fields of `context` [search] and `items` [item] that the definition declares."""
        context_rows = [context[name] for name in self.definition.context]
        return Batch(
            [f"s{self._seed}-{number}" for number in search_numbers.tolist()],
            [f"u-{number}" for number in user_numbers.tolist()],
            self._get_timestamps(search_numbers),
            np.array(context_rows).reshape(len(context_rows), len(search_numbers)),
            np.append(0, np.cumsum(sizes)),
            item_ids,
            np.array([items[name] for name in self.definition.items]),
            self._labels,
        )


def _sum_items_above(batch: Batch, order: Ints | None, values: Floats) -> Floats:
    """Return [item]: the sum of `values` over the items that precede each item of a search in `order`."""
    order = np.arange(len(values)) if order is None else order
    running_sums, sums = np.append(0, np.cumsum(values[order])), np.empty(len(values))
    sums[order] = running_sums[:-1] - running_sums[batch.offsets[:-1]].repeat(batch.sizes)
    return sums
