import math
import pickle
import random

import numpy as np
import pytest

from stream_app.config.definition_loader import parse_definition
from stream_app.enrichment.catalog import Catalog
from stream_app.messages.catalog_decoder import CatalogDecoder
from stream_app.messages.search_decoder import SearchDecoder

DEFINITION = parse_definition("""
[items]
score = "number"
tags = "categories"
price = "number"
seller = "category"
[catalog]
fields = ["seller", "price", "tags"]
[outcomes]
click = 1
[adjustments]
score = { field = "score" }
[policies]
only.improve = ["ndcg"]
""")


def apply_messages(catalog, *messages):
    catalog.apply_update(CatalogDecoder(DEFINITION).convert(messages).update)


def fill_items(catalog, items):
    """Return the fields of `items` after `fill_batch`, as messages would have them, and the unknown count."""
    batch = SearchDecoder(DEFINITION).convert([{"search_id": 1, "items": items}]).batch
    unknown_count, lists, filled_items = catalog.fill_batch(batch), batch.item_lists["tags"], []
    for index, (score, tag_count, price, seller) in enumerate(batch.items.T.tolist()):
        tags = [batch.labels[code] for code in lists.codes[lists.offsets[index] : lists.offsets[index + 1]]]
        assert len(tags) == np.nan_to_num(tag_count)
        values = {"score": score, "price": price, "seller": batch.labels.get(seller, seller)}
        values["tags"] = tag_count if math.isnan(tag_count) else sorted(tags)
        filled_items.append({name: value for name, value in values.items() if value == value})
    return filled_items, unknown_count


def test_value_in_the_search_wins_and_unknown_items_are_counted():
    catalog, fields = Catalog(DEFINITION), {"seller": "north", "price": 5, "tags": ["garden", "hose"]}
    apply_messages(catalog, *({"id": item_id, **fields} for item_id in "abc"))
    items = ["a", {"id": "b", "price": 0, "tags": ["sale"], "score": 2}, {"id": "c", "tags": [], "seller": None}, "new"]
    expected = [fields, fields | {"price": 0, "tags": ["sale"], "score": 2}, fields | {"tags": []}, {}]
    assert fill_items(catalog, items) == (expected, 1)


def test_random_updates_agree_with_a_dict():
    rng, catalog, expected = random.Random(0), Catalog(DEFINITION), {}
    item_ids = ["", "ab", "\u6261", *map(str, range(2500))]
    for _ in range(25):
        messages = []
        for item_id in rng.choices(item_ids[1:], k=rng.choice([0, 1, 900])):
            tags = sorted(f"t{tag}" for tag in rng.sample(range(5000), rng.randint(0, 4)))
            fields = {"seller": f"s{rng.randrange(10**6)}", "price": rng.random(), "tags": tags}
            expected[item_id] = dict(rng.sample(list(fields.items()), rng.randint(0, 3)))
            messages.append({"id": item_id, **expected[item_id]})
        apply_messages(catalog, *messages)
        deleted_ids = rng.choices(item_ids, k=rng.choice([0, 400]))
        catalog.delete(deleted_ids)
        expected = {item_id: fields for item_id, fields in expected.items() if item_id not in deleted_ids}
        assert len(catalog) == len(expected)
        assert catalog.find_known(item_ids).tolist() == [item_id in expected for item_id in item_ids]
        sample = rng.sample(item_ids[1:], 200)
        assert fill_items(catalog, sample)[0] == [expected.get(item_id, {}) for item_id in sample]


def test_ids_with_the_same_bytes_in_memory_are_distinct():
    catalog = Catalog(DEFINITION)
    apply_messages(catalog, {"id": "ab"})
    catalog.warm_up()
    assert ("ab" in catalog, "\u6261" in catalog, "" in catalog) == (True, False, False)


def test_memory_is_bounded_under_churn():
    catalog, byte_counts = Catalog(DEFINITION), []
    for generation in range(60):
        item_ids = [f"{generation}-{index}" for index in range(300)]
        apply_messages(catalog, *({"id": item_id, "seller": item_id, "tags": [f"t{item_id}"]} for item_id in item_ids))
        catalog.delete(item_ids)
        byte_counts.append(catalog.byte_count)
    assert max(byte_counts[30:]) <= max(byte_counts[:30])
    assert len(catalog.labels) < 3000  # of 36,000 that were used


def test_pickling_is_refused():
    with pytest.raises(TypeError, match="each process"):
        pickle.dumps(Catalog(DEFINITION))
