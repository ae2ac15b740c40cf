"""A reference implementation of ranking, and trained rankers, for the tests of the ranking package."""

from stream_app.messages.message_builder import build_search_messages
from stream_app.ranking.ranker import Ranker
from tests.support.factories import get_simulated_dataset, get_trained_model, make_hotels_definition


def compute_reference_scores(items, weights):
    """Return each item's score under the small definition, for `weights` of `score` and `bonus`."""

    def compute_term(item, name, weight):
        products = [weight * other[name] for other in items if other[name] is not None]
        return min(products, default=0.0) if item[name] is None else weight * item[name]

    return [compute_term(item, "score", weights[0]) + compute_term(item, "bonus", weights[1]) for item in items]


def rank_by_reference(items, weights):
    """Return `items` in ranked order under the small definition, whose only rule is `pinned = "paid"`."""
    pairs = sorted(zip(compute_reference_scores(items, weights), items, strict=True), key=lambda pair: -pair[0])
    free_items = (item for _, item in pairs if not item["paid"])
    return [item if item["paid"] else next(free_items) for item in items]


def build_trained_ranker(method="simulation"):
    model = get_trained_model("VI" if method == "simulation" else "II", method)
    return Ranker(model.definition, model)


def build_hotel_searches(count):
    return list(build_search_messages(make_hotels_definition(), get_simulated_dataset()[3].batch.slice(0, count)))
