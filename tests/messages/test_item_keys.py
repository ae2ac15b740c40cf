from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_app.messages.item_keys import hash_ids
from stream_app.messages.search_decoder import SearchDecoder
from tests.support.factories import make_small_definition


def test_similar_ids_have_distinct_keys():
    item_ids = [f"{prefix}{number}" for prefix in ("", "\0", "sku-000000-", "ü" * 200) for number in range(50_000)]
    keys = hash_ids([*item_ids, "", "\0", "x" * 70_000])
    assert len(np.unique(keys)) == len(keys) == len(item_ids) + 3
    assert np.array_equal(hash_ids(tuple(item_ids[::-7])), keys[: len(item_ids)][::-7])


@given(st.lists(st.lists(st.integers(0, 40), max_size=60), max_size=6))
def test_decoder_keeps_the_first_item_of_each_id_in_each_search(id_lists):
    searches = [
        {"search_id": "s", "items": [{"id": item_id, "score": index} for index, item_id in enumerate(item_ids)]}
        for item_ids in id_lists
    ]
    batch, _, _, repairs = SearchDecoder(make_small_definition()).convert(searches)
    first_indices = [[item_ids.index(item_id) for item_id in dict.fromkeys(item_ids)] for item_ids in id_lists]
    assert batch.sizes.tolist() == list(map(len, first_indices))
    assert batch.items[0].tolist() == list(chain.from_iterable(first_indices))
    assert np.array_equal(batch.item_keys, hash_ids(batch.item_ids))
    assert repairs["duplicate", "id"] == sum(map(len, id_lists)) - len(batch.item_ids)
