import pickle
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

from stream_app.batch import Batch, CategoryLists, SearchLog
from stream_app.config.definition_loader import parse_definition
from stream_app.enrichment.history import fill_history_features
from stream_app.ranking.relevance_model import PositionBias, RelevanceModel, RelevancePredictor
from stream_app.ranking.scoring import Scorer
from stream_app.relevance import effect_fitting
from stream_app.relevance.feature_selection import MAX_ITEM_FIELDS
from stream_app.relevance.fitting import fit_relevance_model
from stream_app.relevance.lambdamart import fit_lambdamart

BIAS = PositionBias.from_exponent(0.5)
ITEM_COUNT, LIST_LENGTH, TAG_COUNT = 400, 12, 8
NEW_ITEM_START = 340  # items from here on are absent from training logs


def make_definition(fields, more=""):
    kinds = "\n".join(f'{name} = "{kind}"' for name, kind in fields.items())
    return parse_definition(f"""
        [items]
        {kinds}
        [outcomes]
        click = 1
        [adjustments]
        engine = {{ field = "score", range = [0.5, 1.5] }}
        [metrics]
        ndcg = {{ kind = "ndcg" }}
        [policies]
        only.improve = ["ndcg"]
        {more}
    """)


RICH = make_definition(
    {"score": "number", "size": "number", "seller": "category", "tags": "categories"}, '[history]\nfields = ["tags"]'
)
SCORE_ONLY = make_definition({"score": "number"})


class Sample(NamedTuple):
    log: SearchLog
    items: np.ndarray  # [item]: the index in the catalog
    terms: dict[str, np.ndarray]  # the true terms of the utility


def generate_sample(definition, terms, search_count=3000, item_count=NEW_ITEM_START, seed=0):
    """Searches, sorted by score, whose users' utility is the score plus the named `terms`."""
    catalog, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    quality, size, sellers = catalog.normal(size=ITEM_COUNT), catalog.random(ITEM_COUNT), np.arange(ITEM_COUNT) % 40
    tags = np.argsort(catalog.random((ITEM_COUNT, TAG_COUNT)))[:, :2]
    items = np.argsort(random.random((search_count, item_count)))[:, :LIST_LENGTH].ravel()
    scores = -np.sort(random.normal(0, 0.4, (search_count, LIST_LENGTH))).ravel()
    users = np.arange(search_count) % (search_count // 10)
    true_terms = {
        "quality": 0.7 * quality[items],
        "size": 1.5 * (abs(size[items] - 0.5) < 0.15),
        "seller": 0.7 * catalog.normal(size=40)[sellers[items]],
        "tags": np.linspace(-0.7, 0.7, TAG_COUNT)[tags[items]].sum(axis=1),
        "history": 2.0 * (tags[items] == (users % TAG_COUNT).repeat(LIST_LENGTH)[:, None]).any(axis=1),
    }
    columns = {"score": scores, "size": size[items], "seller": sellers[items] + 2.0, "tags": np.full(len(items), 2.0)}
    lists = {"tags": CategoryLists(2 * np.arange(len(items) + 1), tags[items].ravel() + 2.0)}
    batch = Batch(
        list(map(str, range(search_count))),
        [f"user {user}" for user in users],
        np.arange(search_count),
        np.empty((0, search_count)),
        LIST_LENGTH * np.arange(search_count + 1),
        items.astype(str).astype(object),
        np.array([columns[name] if name in columns else random.random(len(items)) for name in definition.items]),
        {},
        {name: lists[name] for name in definition.items if name in lists},
    )
    odds = np.exp(scores + sum(true_terms[name] for name in terms)) * BIAS.get_examination(batch.get_positions())
    clicks = random.random(len(items)) < 0.12 * odds / odds.mean()
    log = SearchLog(batch, batch.get_positions(), clicks[None])
    fill_history_features(definition, log)
    return Sample(log, items, true_terms)


def fit_model(definition, log, **options):
    return fit_relevance_model(definition, log, position_bias=BIAS, **options)


@cache
def get_rich_model():
    return fit_model(RICH, generate_sample(RICH, ["quality", "size", "seller", "tags", "history"], 6000).log)


def predict_relevance(definition, model, batch):
    return RelevancePredictor(definition, model).predict_relevance(Scorer(definition).score(batch))[0]


def center_values(values):
    return (values.reshape(-1, LIST_LENGTH) - values.reshape(-1, LIST_LENGTH).mean(axis=1, keepdims=True)).ravel()


def compute_errors(definition, model, sample, terms):
    """Return [item]: the predicted utility less the true one."""
    utilities = sample.log.batch.items[0] + sum(sample.terms[name] for name in terms)
    return center_values(np.log(predict_relevance(definition, model, sample.log.batch)) - utilities)


def test_item_effects_learn_quality_from_ids_alone_and_do_not_penalize_new_items():
    model = fit_model(SCORE_ONLY, generate_sample(SCORE_ONLY, ["quality"]).log)
    sample = generate_sample(SCORE_ONLY, [], 1000, ITEM_COUNT, seed=1)
    is_new = sample.items >= NEW_ITEM_START
    assert compute_errors(SCORE_ONLY, model, sample, ["quality"])[~is_new].std() < 0.55 * sample.terms["quality"].std()
    assert abs(compute_errors(SCORE_ONLY, model, sample, [])[is_new].mean()) < 0.05


@pytest.mark.parametrize("term", ["size", "seller", "tags"])
def test_new_items_get_what_their_fields_predict(term):
    model = fit_model(RICH, generate_sample(RICH, [term]).log)
    sample = generate_sample(RICH, [term], 1000, ITEM_COUNT, seed=1)
    errors = compute_errors(RICH, model, sample, [term])
    assert errors[sample.items >= NEW_ITEM_START].std() < 0.45 * sample.terms[term].std()


def test_category_effects_that_memorize_items_do_not_displace_item_effects():
    definition = make_definition({"score": "number", "seller": "category"})
    sample, quality = generate_sample(definition, ["quality"]), np.zeros(ITEM_COUNT)
    quality[sample.items] = sample.terms["quality"]
    ranks = np.argsort(np.argsort(quality + np.random.default_rng(1).normal(0, 0.5, ITEM_COUNT)))
    sample.log.batch.items[1] = 2 + ranks[sample.items] // 4  # a seller has four items of similar quality
    model = fit_model(definition, sample.log)
    assert [effects.field for effects in model.effects] == ["seller", None]
    assert compute_errors(definition, model, sample, ["quality"]).std() < 0.265


def test_history_recovers_the_preferences_of_returning_users():
    sample = generate_sample(RICH, ["history"], 1000, seed=1)
    contributions = RelevancePredictor(RICH, get_rich_model()).compute_contributions(
        Scorer(RICH).score(sample.log.batch)
    )
    returning = slice(500 * LIST_LENGTH, None)
    correlation = np.corrcoef(
        contributions["history: tags"][returning], center_values(sample.terms["history"])[returning]
    )
    assert correlation[0, 1] > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_noise_adds_next_to_nothing_to_a_small_log(seed):
    model = fit_model(RICH, generate_sample(RICH, [], 1000, seed=seed).log)
    assert compute_errors(RICH, model, generate_sample(RICH, [], 300, seed=9), []).std() < 0.15


def test_contributions_sum_to_log_relevance():
    model, batch = get_rich_model(), generate_sample(RICH, ["history"], 100, ITEM_COUNT, seed=2).log.batch
    contributions = RelevancePredictor(RICH, model).compute_contributions(Scorer(RICH).score(batch))
    assert model.item_trees
    assert contributions.keys() >= {"score", "size", "tags", "item effect", "history: tags"}
    expected = center_values(np.log(predict_relevance(RICH, model, batch)))
    np.testing.assert_allclose(sum(contributions.values()), expected, atol=1e-5)


def test_stored_model_predicts_a_search_alone_as_in_a_batch():
    model, batch = get_rich_model(), generate_sample(RICH, ["history"], 400, ITEM_COUNT, seed=2).log.batch
    batch.items[1:3, ::5] = np.nan
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(model), type=RelevanceModel)
    alone = [predict_relevance(RICH, stored, batch.slice(search, search + 1)) for search in range(len(batch))]
    np.testing.assert_array_equal(np.concatenate(alone), predict_relevance(RICH, model, batch))


def test_predictor_can_be_pickled_and_accepts_an_empty_batch():
    batch = generate_sample(RICH, [], 20).log.batch
    predictor = pickle.loads(pickle.dumps(RelevancePredictor(RICH, get_rich_model())))
    expected = predict_relevance(RICH, get_rich_model(), batch)
    np.testing.assert_array_equal(predictor.predict_relevance(Scorer(RICH).score(batch))[0], expected)
    assert predictor.predict_relevance(Scorer(RICH).score(batch.slice(0, 0))).shape == (2, 0)


def test_absent_history_features_mean_no_history():
    batch, predictions = generate_sample(RICH, [], 20).log.batch, []
    for features in (np.zeros_like(batch.history_features), batch.history_features * np.nan, None):
        batch.history_features = features
        predictions.append(predict_relevance(RICH, get_rich_model(), batch))
    np.testing.assert_array_equal(predictions[1:], [predictions[0]] * 2)


def test_same_log_gives_same_model_and_effects_are_bounded(monkeypatch):
    monkeypatch.setattr(effect_fitting, "MAX_ITEM_EFFECTS", 30)
    sample = generate_sample(RICH, ["quality", "size"], 1500)
    model = fit_model(RICH, sample.log)
    assert model == fit_model(RICH, sample.log)
    kept = np.isin(sample.log.batch.item_ids, model.effects[-1].item_ids)
    assert len(model.effects[-1].values) == 30
    assert abs(sample.terms["quality"][kept]).mean() > 1.25 * abs(sample.terms["quality"]).mean()


def test_search_weights_decide_whose_preferences_are_learned():
    sample = generate_sample(SCORE_ONLY, ["quality"], 1500)
    log = SearchLog.concat([sample.log, generate_sample(SCORE_ONLY, ["seller"], 1500, seed=1).log])
    for weights, term, other in (([50, 1], "quality", "seller"), ([0.001, 0.05], "seller", "quality")):
        model = fit_model(SCORE_ONLY, log, search_weights=np.repeat(weights, 1500).astype(float))
        errors = [compute_errors(SCORE_ONLY, model, sample, [name]).std() for name in (term, other)]
        assert errors[0] < 0.6 * errors[1]


def test_wide_log_is_modeled_by_its_informative_fields():
    definition = make_definition({"score": "number", **{f"noise{n}": "number" for n in range(80)}, "size": "number"})
    sample = generate_sample(definition, ["size"], 1500)
    model = fit_model(definition, sample.log)
    assert len({feature.name for feature in model.item_trees.features}) <= MAX_ITEM_FIELDS + 1
    assert compute_errors(definition, model, sample, ["size"]).std() < 0.6 * sample.terms["size"].std()


@pytest.mark.parametrize("debias", [False, True])
def test_lambdamart_learns_from_numbers_and_lists(debias):
    log = generate_sample(RICH, ["size", "tags"], 1500).log
    log.positions[log.positions > 10] = 0
    sample = generate_sample(RICH, [], 200, ITEM_COUNT, seed=1)
    order = fit_lambdamart(RICH, log, debias=debias)(sample.log.batch).reshape(-1, LIST_LENGTH)
    assert (np.sort(order).ravel() == np.arange(order.size)).all()
    for term in ("size", "tags"):
        assert center_values(sample.terms[term])[order[:, :3]].mean() > 0.3 * sample.terms[term].std()
