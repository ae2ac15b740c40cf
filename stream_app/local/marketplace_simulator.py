"""A simulated hotel marketplace with the fields of the `hotels` preset, for the demo, tests and benchmarks."""

from typing import Any

import numpy as np

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import load_definition
from stream_app.local.search_simulator import SearchSimulator, SimulatedSearches, TrafficOptions
from stream_app.ranking.scoring import Scorer

CATALOG_FIELDS = (
    *("penalty", "distance", "guest_rating", "reviews"),
    *("market", "property_type", "recency", "production", "branded"),
)
HISTORY_FIELDS = ("property_type",)

_DESTINATION_COUNT = 60
_DAY_SECONDS = 86400
_CATALOG_SEED = 2021  # the hotels are the same under every seed
_DESTINATION_TYPES = ("city", "beach", "business", "countryside")
_PROPERTY_TYPES = ("hotel", "apartment", "guest house", "resort", "hostel", "villa")
# Utility coefficients of a hotel's standardized (price, distance, guest rating, reviews).
_COMMON_COEFFICIENTS = np.array([-0.45, -0.3, 0.35, 0.15])
_TYPE_COEFFICIENTS = np.array([[-0.3, -0.4, 0, 0], [0, 0.3, 0.45, 0], [0.6, -0.45, -0.1, 0], [-0.3, 0.5, -0.3, 0.3]])
_SHORT_NOTICE_COEFFICIENTS = np.array([0.3, -0.25, 0, -0.1])  # for a check-in within a week
_LONG_STAY_COEFFICIENTS = np.array([-0.35, 0, 0.15, 0])  # for a stay of over four nights


class Marketplace(SearchSimulator):
    """The search engine knows the common preferences and a noisy effect of each hotel, but nothing of the context.

    `items` is a list's length, or its minimum and maximum. `hidden_quality_std` adds a term to each hotel's utility
    that neither the engine nor a field shows. Each of `user_count` users prefers one property type, whose utility
    rises by `user_preference`. `definition` may be any variation of `hotels` that keeps its outcomes; it may add the
    number field `is_new`, which is 1 where `recency` is `new`.
    `options` are those of `TrafficOptions`.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        items: int | tuple[int, int] = (35, 60),
        hidden_quality_std: float = 0.0,
        user_count: int = 200_000,
        user_preference: float = 0.0,
        definition: Definition | None = None,
        **options: Any,
    ) -> None:
        super().__init__(definition or load_definition("hotels"), seed, TrafficOptions(**options))
        self._size_range = (items, items) if isinstance(items, int) else items
        self._user_count = user_count
        self._user_preference = user_preference
        self._type_coefficients = _TYPE_COEFFICIENTS
        self._hotels_per_destination = max(150, 2 * self._size_range[1])
        random = np.random.default_rng(_CATALOG_SEED)
        self._generate_hotels(random)
        self._hidden_quality = hidden_quality_std * random.standard_normal(len(self._item_ids))

    def shift_preferences(self) -> None:
        """From now on, give each type of destination the utility coefficients of another."""
        self._type_coefficients = np.roll(self._type_coefficients, 1, axis=0)

    def get_catalog(self) -> list[dict[str, Any]]:
        """Return a catalog message for each hotel: its `id` and the CATALOG_FIELDS that it has."""
        messages: list[dict[str, Any]] = [{"id": item_id} for item_id in self._item_ids]
        for name in CATALOG_FIELDS:
            is_category = self.definition.items.get(name) == "category"
            for message, value in zip(messages, self._fields[name].tolist(), strict=True):
                if value == value:
                    message[name] = self._labels[value] if is_category else value
        return messages

    def _generate_hotels(self, random: np.random.Generator) -> None:
        count, encode = _DESTINATION_COUNT * self._hotels_per_destination, self._encode_categories
        quality, distance, popularity, luxury = random.standard_normal((4, count))
        price = 0.45 * quality - 0.3 * distance + 0.84 * luxury
        types = random.choice(len(_PROPERTY_TYPES), count, p=[0.5, 0.2, 0.12, 0.08, 0.05, 0.05])
        age = np.digitize(0.7 * popularity + 0.7 * random.standard_normal(count), [-1.2, -0.5, 0.3])
        sales = np.digitize(0.6 * popularity + 0.3 * quality + 0.7 * random.standard_normal(count), [-0.9, 0, 0.9])
        self._features = np.array([price, distance, quality, popularity])
        self._property_types = types
        self._item_effects = 0.45 * random.standard_normal(count)
        self._commissions = random.uniform(0.1, 0.25, count)
        self._log_price_levels = random.normal(4.8, 0.25, _DESTINATION_COUNT)
        self._item_ids = np.array([f"h-{number}" for number in range(count)], object)
        self._fields: dict[str, Floats] = {
            "penalty": np.where(random.random(count) < 0.06, -0.5, 0.0),
            "distance": np.exp(0.9 + 0.7 * distance).round(2),
            "guest_rating": np.where(popularity < -1.9, np.nan, np.clip(8 + 0.8 * quality, 2, 10).round(1)),
            "reviews": np.exp(5 + 1.1 * popularity).round(),
            "market": encode([f"area {n}" for n in range(1, 9)])[np.minimum(random.geometric(0.3, count), 8) - 1],
            "property_type": encode(_PROPERTY_TYPES)[types],
            "recency": encode(["new", "1-2 years", "3-5 years", "older"])[age],
            "is_new": (age == 0).astype(float),
            "production": encode(["none", "low", "medium", "high"])[sales],
            "branded": encode(["false", "true"])[(popularity + (types == 0) + random.standard_normal(count) > 0.6) * 1],
        }
        destinations = range(_DESTINATION_COUNT)
        self._destination_fields = {
            "destination": encode([f"d-{n}" for n in destinations]),
            "country": encode([f"c-{n % 9}" for n in destinations]),
            "destination_type": encode([_DESTINATION_TYPES[n % len(_DESTINATION_TYPES)] for n in destinations]),
        }

    def _generate_chunk(self, search_numbers: Ints) -> SimulatedSearches:
        random, count, pool_size = self._random, len(search_numbers), self._hotels_per_destination
        demand = 1 / np.arange(4, _DESTINATION_COUNT + 4)
        destinations = random.choice(_DESTINATION_COUNT, count, p=demand / demand.sum())
        lead_days, nights = random.geometric(1 / 25, count), random.geometric(1 / 3, count)
        check_in = (self._get_timestamps(search_numbers) // _DAY_SECONDS + lead_days) * _DAY_SECONDS
        context = {name: codes[destinations] for name, codes in self._destination_fields.items()}
        context |= {"check_in": check_in, "check_out": check_in + nights * _DAY_SECONDS}

        sizes = random.integers(self._size_range[0], self._size_range[1] + 1, count)
        shuffled = random.random((count, pool_size)).argsort(axis=1)
        hotels = (shuffled + pool_size * destinations[:, None])[np.arange(pool_size) < sizes[:, None]]
        search_indices = np.repeat(np.arange(count), sizes)
        features = self._features[:, hotels]
        features[0] += 0.2 * random.standard_normal(len(hotels))  # prices vary by date
        price = np.exp(self._log_price_levels[destinations][search_indices] + 0.45 * features[0])
        margin = price * self._commissions[hotels]
        mean_log_margin = np.bincount(search_indices, np.log(margin), count) / np.maximum(sizes, 1)

        common_utility = _COMMON_COEFFICIENTS @ features + self._item_effects[hotels]
        coefficients = self._type_coefficients[destinations % len(_DESTINATION_TYPES)]
        coefficients += 0.1 * random.standard_normal((count, 4))
        coefficients += np.outer(lead_days <= 7, _SHORT_NOTICE_COEFFICIENTS)
        coefficients += np.outer(nights > 4, _LONG_STAY_COEFFICIENTS)
        items = {name: values[hotels] for name, values in self._fields.items()} | {
            "utility": (common_utility + 0.3 * random.standard_normal(len(hotels))).round(4),
            "compensation": np.minimum(0.5 * (np.log(margin) - mean_log_margin[search_indices]), 0.15).round(4),
            "price": price.round(2),
            "margin": margin.round(2),
        }
        users = random.integers(0, self._user_count, count)
        is_preferred = self._property_types[hotels] == users[search_indices] % len(_PROPERTY_TYPES)
        utility = common_utility + (coefficients[search_indices].T * features).sum(axis=0) + items["penalty"]
        odds = np.exp(utility + self._hidden_quality[hotels] + self._user_preference * is_preferred)
        clicks = 1 - np.exp(-4 * odds / np.bincount(search_indices, odds, count)[search_indices])
        bookings = clicks / (1 + np.exp(1.2 + 0.25 * features[0] - 0.2 * features[2]))

        batch = self._build_batch(search_numbers, users, context, sizes, self._item_ids[hotels], items)
        order = np.lexsort((-Scorer(self.definition, ()).score(batch).scores, search_indices))
        batch.item_ids, batch.items = batch.item_ids[order], batch.items.take(order, axis=1)
        return SimulatedSearches(batch, np.array([clicks[order], bookings[order]]))
