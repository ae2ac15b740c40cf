"""Effects: terms of an item's utility that are looked up by its id, or by the values of a category field."""

from typing import Self

import numpy as np
from msgspec import Struct

from stream_app.batch import Batch, CategoryLists, Floats, Ints
from stream_app.config.definition import Definition
from stream_app.enrichment.history_features import find_hash_slot
from stream_app.enrichment.row_index import RowIndex
from stream_app.jit.kernel import kernel
from stream_app.messages.item_keys import get_item_keys, hash_ids


class Effects(Struct, frozen=True, omit_defaults=True):
    """`values[i]` is the effect of the item `item_ids[i]` or, with a `field`, of the category `codes[i]`.

    Any other item or category has the effect 0. The effects of the categories in a list add up.
    """

    values: list[float]
    item_ids: list[str] = []
    field: str | None = None
    codes: list[float] = []


def get_category_lists(definition: Definition, batch: Batch, field: str) -> CategoryLists:
    """Return the `category` or `categories` field `field` as lists. A missing category is a list of one NaN."""
    if definition.items[field] == "categories":
        return batch.item_lists[field]
    return CategoryLists(np.arange(len(batch.item_ids) + 1), batch.items[list(definition.items).index(field)])


class EffectTable:
    """Looks `effects` up for batches. Raises ValueError if its keys and values differ in number."""

    def __init__(self, definition: Definition, effects: Effects) -> None:
        self.field, self._definition, self._effects = effects.field, definition, effects
        key_count = len(effects.codes if effects.field else effects.item_ids)
        if key_count != len(effects.values) or effects.field not in (None, *definition.items):
            raise ValueError(f"expected {len(effects.values)} keys of the item field {effects.field or 'id'}")
        if effects.field is None:
            self._index, self._values = RowIndex(), np.array([0.0, *effects.values])  # row 0 is an unknown id's
            self._index.set_rows(hash_ids(effects.item_ids), np.arange(1, key_count + 1))
        else:
            slot_count = 1 << (4 * len(effects.codes)).bit_length()
            self._keys, self._values = np.full(slot_count, -1.0), np.zeros(slot_count)
            _insert_effects(np.array(effects.codes, float), np.array(effects.values, float), self._keys, self._values)

    def __reduce__(self) -> tuple[type[Self], tuple[Definition, Effects]]:
        return type(self), (self._definition, self._effects)  # the hashes of ids differ between processes

    def add_effects(self, batch: Batch, utilities: Floats) -> None:
        """Add each item's effect to `utilities` [item]."""
        if self.field is None:
            utilities += self._values[self._index.get_rows(get_item_keys(batch))]
        else:
            lists = get_category_lists(self._definition, batch, self.field)
            _add_category_effects(lists.offsets, lists.codes, self._keys, self._values, utilities)


@kernel
def _insert_effects(codes: Floats, effects: Floats, keys: Floats, values: Floats) -> None:
    for index in range(len(codes)):
        slot = find_hash_slot(keys, codes[index])
        keys[slot], values[slot] = codes[index], effects[index]


@kernel
def _add_category_effects(offsets: Ints, codes: Floats, keys: Floats, values: Floats, utilities: Floats) -> None:
    for item in range(len(offsets) - 1):
        total = 0.0
        for index in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
            if codes[index] == codes[index]:
                total += values[find_hash_slot(keys, codes[index])]
        utilities[item] += total
