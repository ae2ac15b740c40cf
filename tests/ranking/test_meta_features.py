import warnings
from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.stats import kendalltau, pearsonr

from stream_app.messages.coercion import encode_category
from stream_app.ranking.meta_features import MetaFeature, MetaFeatureExtractor
from stream_app.ranking.scoring import Scorer
from tests.support.factories import item_lists, make_batch, make_small_definition

DEFINITION = make_small_definition(top_k=6)


def compute_meta_features(batch, *features):
    return MetaFeatureExtractor(DEFINITION, features).compute(Scorer(DEFINITION).score(batch))


@given(item_lists)
def test_comparisons_agree_with_scipy_on_the_top_k(lists):
    batch = make_batch(DEFINITION, *lists)
    kinds = "kendall", "pearson", "cosine"
    actual = compute_meta_features(batch, *(MetaFeature(kind, "", ("score",), ("score", "bonus")) for kind in kinds))
    scored = Scorer(DEFINITION).score(batch)
    for search, top in enumerate(np.split(scored.order, batch.offsets[1:-1])):
        x, y = scored.adjustments[0, top[:6]], scored.scores[top[:6]]
        with warnings.catch_warnings(action="ignore"):
            expected = [kendalltau(x, y)[0], pearsonr(x, y)[0]] if len(x) > 1 else [np.nan, np.nan]
            expected.append(1 - cosine(x, y) if x.any() and y.any() else np.nan)
        np.testing.assert_allclose(actual[search], expected, atol=1e-6)


@given(st.dates(date(1900, 1, 1), date(2400, 1, 1)))
def test_dates_follow_the_calendar(day):
    batch = make_batch(DEFINITION, [], context={"day": f"{day}T23:00:00"})
    batch.timestamps[0] = 3600
    parts = (MetaFeature(kind, "", ("day",)) for kind in ("weekday", "week", "month"))
    actual = compute_meta_features(batch, *parts, MetaFeature("days", "", ("day",), ("timestamp",)))
    assert actual[0].tolist() == [day.weekday(), day.isocalendar().week, day.month, (day - date(1970, 1, 1)).days]


def test_histograms_count_the_top_k_under_default_weights():
    batch = make_batch(DEFINITION, [{"score": n, "price": n if n != 9 else None} for n in range(10)])
    share, size = compute_meta_features(
        batch, MetaFeature("share", "", ("price",), values=(7, np.inf)), MetaFeature("size", "")
    )[0]
    assert (share, size) == (pytest.approx(2 / 6), 10)


def test_rare_and_unseen_categories_share_a_code():
    feature = MetaFeature("category", "", ("city",), values=tuple(sorted(map(encode_category, ["Rome", "Oslo"]))))
    codes = [
        compute_meta_features(make_batch(DEFINITION, [], context={"city": c}), feature).item()
        for c in ("Rome", "Oslo", "x", "y")
    ]
    assert sorted(codes[:2]) == [1, 2]
    assert codes[2:] == [0, 0]
