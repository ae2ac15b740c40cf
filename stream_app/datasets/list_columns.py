"""Expanding a table with one row a search and list columns to one row an item."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.batch import Ints
from stream_app.datasets.cell_parsing import is_string, split_lists
from stream_app.datasets.files import LogError
from stream_app.datasets.tables import RawColumns, Table, decode_text


def has_id_lists(table: Table, columns: RawColumns, id_column: int, search_column: int | None) -> bool:
    """Return whether the item ids in `id_column` are lists, given the first rows of `table` in `columns`.

    Text is a list if most cells look like one, and no search id in `search_column` is repeated.
    """
    ids = decode_text(columns[id_column][:1000])
    if id_column in table.list_columns or not is_string(ids):
        return id_column in table.list_columns
    search_ids = None if search_column is None or search_column in table.list_columns else columns[search_column]
    if search_ids is not None and len(search_ids[:1000].unique()) < 0.9 * len(ids):
        return False
    separators = "|," if table.headers[id_column].lower().endswith("s") else "|"
    list_count = pc.match_substring_regex(ids, rf"[{separators}\x02]|^\[.*\]$|^\{{.*\}}$").true_count
    return bool(list_count > (len(ids) - ids.null_count) / 2) and "arrival" not in table.headers


def expand_lists(
    table: Table, columns: RawColumns, id_column: int, item_columns: Collection[int], list_fields: Collection[int] = ()
) -> tuple[RawColumns, Ints]:
    """Return `columns` with one row for each element of `id_column`, and [row]: the element's index in its list.

    Lists in `item_columns` must be parallel to the ids, or else be lists of ids, which become flags. Other columns
    are repeated. `list_fields` have a list for each item. Raises LogError.
    """
    columns = {index: decode_text(raw) for index, raw in columns.items()}
    id_lists = _split_parallel_lists(columns[id_column])
    lengths = pc.list_value_length(id_lists).fill_null(0).to_numpy()
    parents = np.repeat(np.arange(len(lengths)), lengths)
    ids = id_lists.flatten()
    if pa.types.is_nested(ids.type):
        raise LogError(f"{table.name}: {table.headers[id_column]!r} holds lists of lists, where item ids are expected")
    expanded = {id_column: ids}
    for index, raw in columns.items():
        if index == id_column:
            continue
        is_list = index in table.list_columns or (is_string(raw) and index not in list_fields)
        if index not in item_columns or not is_list:
            expanded[index] = raw.take(parents)
            continue
        lists = _split_parallel_lists(raw)
        own_lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        elements = lists.flatten()
        is_parallel = bool(((own_lengths == lengths) | np.asarray(lists.is_null())).all())
        if re.search(r"(?i)(ids|items|skus|products)$", table.headers[index]) or not is_parallel:
            pairs = set(zip(parents.tolist(), ids.cast(pa.string()).to_pylist(), strict=True))
            if len(elements) == 0 or pa.types.is_nested(elements.type):
                own_pairs = set()
            else:
                own_parents = pc.list_parent_indices(lists).to_pylist()
                own_pairs = set(zip(own_parents, elements.cast(pa.string()).to_pylist(), strict=True))
            if len(own_pairs & pairs) > 0.9 * len(own_pairs) or len(elements) == 0:
                rows = zip(parents.tolist(), ids.cast(pa.string()).to_pylist(), strict=True)
                expanded[index] = pa.array([int(row in own_pairs) for row in rows], pa.int8())
                continue
        if is_parallel:
            has_list = (own_lengths > 0)[parents]
            expanded[index] = elements.take(pa.array(np.cumsum(has_list) - 1, mask=~has_list))
        elif index not in table.list_columns and own_lengths.max() <= 1:
            expanded[index] = raw.take(parents)
        else:
            raise LogError(
                f"{table.name}: the lists in {table.headers[index]!r} are not as long as those in "
                f"{table.headers[id_column]!r}. A .sql file can reshape the table"
            )
    return expanded, np.arange(len(parents)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _split_parallel_lists(raw: pa.Array) -> pa.Array:
    """Return `raw` as lists. Text without brackets is split at "|", or else at commas."""
    if is_string(raw) and not pc.match_substring_regex(raw, r"[|\x02]|^\s*[\[{]").true_count:
        raw = pc.replace_substring_regex(raw, ", ?", "|")
    return split_lists(raw)
