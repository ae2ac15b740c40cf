from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_app.batch import UNKNOWN_ARM, Batch, CategoryLists, SearchLog


def make_single_search_log(index, tag_lists, has_optional_columns):
    """Every value is derived from `index`, so that a misplaced one is noticed."""
    item_count = len(tag_lists)
    values = 100.0 * index + np.arange(item_count)
    tags = CategoryLists(np.cumsum([0, *map(len, tag_lists)]), np.array([c for tags in tag_lists for c in tags], float))
    batch = Batch(
        [f"s{index}"],
        [None],
        np.array([index]),
        np.array([[index]]),
        np.array([0, item_count]),
        values.astype(object),
        np.array([values, -values]),
        {},
        {"tags": tags},
    )
    log = SearchLog(batch, batch.get_positions(), np.array([values % 2 == 0]))
    if has_optional_columns:
        batch.history_features, batch.policies, log.arms = values[None], [f"p{index}"], np.array([index], np.uint8)
    return log


def to_rows(log):
    batch, tags = log.batch, log.batch.item_lists["tags"]
    history = np.full_like(batch.items[:1], np.nan) if batch.history_features is None else batch.history_features
    return [
        (
            batch.search_ids[search],
            batch.policies and batch.policies[search],
            UNKNOWN_ARM if log.arms is None else log.arms[search],
            np.vstack([batch.items, np.nan_to_num(history, nan=-1), log.positions, log.outcomes])[:, a:b].tolist(),
            [tags.codes[tags.offsets[item] : tags.offsets[item + 1]].tolist() for item in range(a, b)],
        )
        for search, (a, b) in enumerate(pairwise(batch.offsets))
    ]


searches = st.tuples(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4), st.booleans())


@given(st.lists(searches, min_size=1, max_size=5), st.data())
def test_concat_take_and_slice_keep_each_search_intact(search_specs, data):
    logs = [make_single_search_log(index, *spec) for index, spec in enumerate(search_specs)]
    log, expected = SearchLog.concat(logs), [to_rows(log)[0] for log in logs]
    any_index = st.integers(0, len(logs) - 1)
    indices, start, length = data.draw(st.tuples(st.lists(any_index), any_index, st.integers(0, 6)))
    assert to_rows(log) == expected
    assert to_rows(log.take(indices)) == [expected[index] for index in indices]
    assert to_rows(log.slice(start, start + length)) == expected[start : start + length]
