"""A simulated shop whose search engine knows more than its log shows: the hard case for position bias.

An item's utility is a hidden normal term plus terms in log price and rating. The engine sorts by utility plus noise.
An examined item is clicked with probability 0.06 · exp(utility). The log shows price, margin and rating.
"""

from typing import Any

import numpy as np

from stream_app.batch import Ints
from stream_app.config.definition import Definition
from stream_app.config.definition_loader import parse_definition
from stream_app.local.search_simulator import SearchSimulator, SimulatedSearches, TrafficOptions

_BASE_CLICK_PROBABILITY = 0.06
_ENGINE_NOISE_STD = 0.25
_LOG_PRICE_STD = 0.5
_PRICE_COEFFICIENT, _RATING_COEFFICIENT = -0.3, 0.2  # for one standard deviation
_ITEM_ID_COUNT = 50_000
_USER_COUNT = 200_000
_DEFINITION = """
name = "simulated-shop"
top_k = 30
policy = "{policy}"

[items]
price = "number"
margin = "number"
rating = "number"
{score_field}

[outcomes]
click = 1

[adjustments]
engine = {{ {engine}, range = [0.5, 1.5] }}

[metrics]
ndcg = {{ kind = "ndcg" }}
conversion = {{ kind = "rate", outcome = "click" }}
margin = {{ kind = "value", field = "margin", outcome = "click" }}
price = {{ kind = "kendall", field = "price", best = "low" }}
rating = {{ kind = "kendall", field = "rating" }}

[policies]
margin = {{ improve = ["margin"], floors = {{ conversion = "{floor}" }} }}
customers.improve = ["ndcg", "price", "rating"]
relevance.improve = ["ndcg"]
"""


def build_shop_toml(policy: str = "margin", *, floor: str = "-5%", with_score: bool = False) -> str:
    """Return the shop's definition. `floor` is on conversion; `with_score` logs the score that the engine sorts by."""
    score_field, engine = ('score = "number"', 'field = "score"') if with_score else ("", 'kind = "position"')
    return _DEFINITION.format(policy=policy, floor=floor, score_field=score_field, engine=engine)


def build_shop_definition(policy: str = "margin", *, floor: str = "-5%", with_score: bool = False) -> Definition:
    """Return the parsed `build_shop_toml`."""
    return parse_definition(build_shop_toml(policy, floor=floor, with_score=with_score))


class Shop(SearchSimulator):
    """`hidden_std` is the standard deviation of the hidden term. `options` are those of `TrafficOptions`."""

    def __init__(
        self,
        seed: int = 0,
        *,
        exponent: float = 0.35,
        hidden_std: float = 0.3,
        item_count: int = 30,
        definition: Definition | None = None,
        **options: Any,
    ) -> None:
        super().__init__(definition or build_shop_definition(), seed, TrafficOptions(exponent=exponent, **options))
        self._hidden_std = hidden_std
        self._item_count = item_count
        self._item_ids = np.array([f"p-{number}" for number in range(_ITEM_ID_COUNT)], object)

    def _generate_chunk(self, search_numbers: Ints) -> SimulatedSearches:
        random, shape = self._random, (len(search_numbers), self._item_count)
        hidden, log_price, rating, noise = random.standard_normal((4, *shape))
        utility = self._hidden_std * hidden + _PRICE_COEFFICIENT * log_price + _RATING_COEFFICIENT * rating
        price = 40 * np.exp(_LOG_PRICE_STD * log_price)
        columns = {
            "price": price.round(2),
            "margin": (price * random.uniform(0.1, 0.4, shape)).round(2),
            "rating": (4 + 0.4 * rating).round(2),
            "score": (utility + _ENGINE_NOISE_STD * noise).round(6),
            "probability": np.minimum(_BASE_CLICK_PROBABILITY * np.exp(utility), 1),
        }
        engine_order = np.argsort(-columns["score"], axis=1, kind="stable")
        items = {name: np.take_along_axis(column, engine_order, 1).ravel() for name, column in columns.items()}
        id_indices = (random.integers(0, _ITEM_ID_COUNT, (shape[0], 1)) + engine_order) % _ITEM_ID_COUNT
        users, sizes = random.integers(0, _USER_COUNT, shape[0]), np.full(shape[0], shape[1])
        batch = self._build_batch(search_numbers, users, {}, sizes, self._item_ids[id_indices.ravel()], items)
        return SimulatedSearches(batch, items["probability"][None])
