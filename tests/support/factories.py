"""Small definitions, searches and logs for tests."""

from functools import cache

import numpy as np
from hypothesis import strategies as st

from stream_app.batch import SearchLog
from stream_app.config.definition_loader import parse_definition, read_presets
from stream_app.evaluation.position_bias import estimate_position_bias
from stream_app.evaluation.robust import compute_value_bounds
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.relevance.fitting import fit_relevance_model
from stream_app.training.candidate_search import CandidateSearch
from stream_app.training.classifier import fit_classifier

SMALL_TOML = """
top_k = {top_k}
pinned = "paid"
[context]
city = "category"
day = "date"
guests = "number"
[items]
score = "number"
bonus = "number"
price = "number"
area = "category"
[outcomes]
click = 1
buy = 5
[adjustments]
score = {{ field = "score", range = [0, 2] }}
bonus = {{ field = "bonus", range = [-1, 2] }}
[metrics]
it = {metric}
[policies]
only.improve = ["it"]
"""


def make_small_definition(metric='{ kind = "ndcg" }', top_k=4, more=""):
    return parse_definition(SMALL_TOML.format(metric=metric, top_k=top_k) + more)


def make_batch(definition, *lists, context=None):
    """Return a batch with a search for each of `lists`. An item's id is its index in its list."""
    searches = [
        {"search_id": n, "context": context, "items": [{"id": i, **item} for i, item in enumerate(items)]}
        for n, items in enumerate(lists)
    ]
    return SearchDecoder(definition).convert(searches).batch


def make_log(definition, *lists):
    """Return `make_batch` as a log, shown in arrival order. An item's outcomes are its true fields."""
    batch = make_batch(definition, *lists)
    outcomes = [[item.get(kind, False) for items in lists for item in items] for kind in definition.outcomes]
    return SearchLog(batch, batch.get_positions(), np.array(outcomes, bool))


# Few distinct values, so that ties are common.
values = st.one_of(st.none(), st.integers(-3, 3).map(float), st.floats(-100, 100).map(lambda x: round(x, 2)))
item = st.fixed_dictionaries(
    {
        "score": values,
        "bonus": values,
        "price": values,
        "area": st.sampled_from([None, "a", "b", "c"]),
        "paid": st.sampled_from([False] * 5 + [True]),
        "click": st.booleans(),
        "buy": st.sampled_from([False] * 3 + [True]),
    }
)
item_lists = st.lists(st.lists(item, max_size=14), min_size=1, max_size=3)

_MONEY_TOML = """
conversion = { kind = "rate", outcome = "booking" }
money = { kind = "value", field = "margin", outcome = "booking" }
dear = { kind = "kendall", field = "price", best = "high" }
[policies]
money = { improve = ["money"], floors = { conversion = "0%" } }
"""


def make_hotels_definition(policy="VI", *, policies="", first=""):
    """Return the preset with money metrics, the policy `money`, more `policies`, and the top-level keys `first`."""
    text = read_presets()["hotels"].replace("[policies]\n", _MONEY_TOML + policies + "\n")
    return parse_definition(first + "\n" + text).with_options(policy=policy)


@cache
def get_simulated_dataset(fold=False):
    """Return a marketplace, a log that default weights served, its relevance model, and new searches."""
    definition = make_hotels_definition()
    marketplace = Marketplace(5, fold=fold, definition=definition)
    log = marketplace.generate_log(12_000)
    position_bias = estimate_position_bias(definition, log).curve
    relevance_model = fit_relevance_model(definition, log, position_bias=position_bias)
    return marketplace, log, relevance_model, marketplace.generate_searches(12_000)


def fit_model(definition, log, relevance_model):
    """Return a model fitted on all of `log`, without a gate result or an input profile."""
    if definition.method == "classifier":
        return fit_classifier(definition, log)
    return CandidateSearch(definition, log, relevance_model, compute_value_bounds(definition, log)).build_model()


@cache
def get_trained_model(policy="VI", method="simulation", fold=False):
    _, log, relevance_model, _ = get_simulated_dataset(fold)
    return fit_model(make_hotels_definition(policy).with_options(method=method), log, relevance_model)
