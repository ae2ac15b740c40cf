"""Item features: the inputs of the linear model and of the item-level trees."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition
from stream_app.enrichment.history import list_history_features
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.meta_features import MetaFeature, MetaFeatureExtractor, find_category_index
from stream_app.ranking.scoring import ScoredBatch, compute_nan_mean

_KINDS = ("adjustment", "number", "category", "value", "history")
_ADJUSTMENT, _NUMBER, _CATEGORY, _VALUE, _HISTORY = range(len(_KINDS))
_MAX_Z_SCORE = 8.0
_MAX_VALUE = 1e30  # within the range of float32
_BLOCK_VALUES = 24_000  # about 200 kB, so that a block stays in the L2 cache
_NO_VALUES = np.empty((0, 0))


class ItemFeature(Struct, frozen=True, omit_defaults=True):
    """A feature of an item. `name` is an adjustment, an item field or a history feature.

    adjustment   its distance from the search's mean, times `values[0]`
    number       its centered rank in the search, from −√3 to √3; 0 if it is missing
    category     `values[i + 1]` for the category `codes[i]`, and `values[0]` for any other
    value        the field itself, or the length of a list; NaN if it is missing
    history      the history feature times `values[0]`; 0 if it is missing
    """

    kind: str
    name: str
    values: tuple[float, ...] = ()
    codes: tuple[float, ...] = ()


class ItemFeatureExtractor:
    """Computes `features`, then `meta_features` repeated for each item, in training as in serving."""

    def __init__(
        self, definition: Definition, features: Sequence[ItemFeature], meta_features: Sequence[MetaFeature] = ()
    ) -> None:
        history_names = [feature.name for feature in list_history_features(definition)]
        names = {"adjustment": list(definition.adjustments), "history": history_names}
        table, value_offset = [], 0
        for feature in features:
            source = names.get(feature.kind, list(definition.items)).index(feature.name)
            if feature.kind not in ("number", "value") and len(feature.values) != len(feature.codes) + 1:
                raise ValueError(f"expected {len(feature.codes) + 1} values for the feature {feature.name}")
            table.append((_KINDS.index(feature.kind), source, value_offset, len(feature.codes)))
            value_offset += len(feature.codes) + len(feature.values)
        self.features, self.meta_features = features, meta_features
        self.ranked_fields = [feature.name for feature in features if feature.kind == "number"]
        self._table = np.array(table, np.int64).reshape(-1, 4)
        self._parameters = np.array([value for feature in features for value in feature.codes + feature.values], float)
        self._meta_extractor = MetaFeatureExtractor(definition, meta_features) if meta_features else None

    def compute(self, scored: ScoredBatch) -> Floats:
        """Return [feature, item]. `scored` needs the centered ranks of `ranked_fields`."""
        return next(self._iter_features(scored, [0, len(scored.batch)]))

    def iter_blocks(self, scored: ScoredBatch) -> Iterator[Floats]:
        """Yield the result of `compute` in at least one block of consecutive searches."""
        value_count = len(scored.scores) * (len(self.features) + len(self.meta_features))
        block_count, search_count = 1 + value_count // _BLOCK_VALUES, len(scored.batch)
        return self._iter_features(scored, [search_count * block // block_count for block in range(block_count + 1)])

    def _iter_features(self, scored: ScoredBatch, search_bounds: list[int]) -> Iterator[Floats]:
        batch = scored.batch
        history = _NO_VALUES if batch.history_features is None else np.ascontiguousarray(batch.history_features, float)
        meta_values = self._meta_extractor.compute(scored) if self._meta_extractor else _NO_VALUES
        columns = batch.items, scored.adjustments, scored.centered_ranks, history
        for start, stop in pairwise(search_bounds):
            offsets = batch.offsets[start : stop + 1]
            yield _compute_item_features(offsets, *columns, meta_values[start:stop], self._table, self._parameters)


@kernel
def _compute_item_features(
    offsets: Ints,
    items: Floats,
    adjustments: Floats,
    centered_ranks: Floats,
    history: Floats,
    meta_values: Floats,
    table: Ints,
    parameters: Floats,
) -> Floats:
    start, stop, offsets = offsets[0], offsets[-1], offsets - offsets[0]
    features = np.empty((len(table) + meta_values.shape[1], offsets[-1]))
    for row in range(len(table)):
        kind, source, own_parameters, output = table[row, 0], table[row, 1], parameters[table[row, 2] :], features[row]
        if kind == _ADJUSTMENT:
            _center_adjustment(offsets, adjustments[source, start:stop], own_parameters[0], output)
        elif kind == _NUMBER:
            _scale_ranks(offsets, centered_ranks[source, start:stop], output)
        elif kind == _CATEGORY:
            _map_categories(
                items[source, start:stop], own_parameters[: table[row, 3]], own_parameters[table[row, 3] :], output
            )
        elif kind == _VALUE:
            _clip_values(items[source, start:stop], output)
        elif source < len(history):
            _scale_values(history[source, start:stop], own_parameters[0], output)
        else:
            output[:] = 0
    for column in range(meta_values.shape[1]):
        for search in range(len(meta_values)):
            for item in range(np.uint64(offsets[search]), np.uint64(offsets[search + 1])):
                features[len(table) + column, item] = meta_values[search, column]
    return features


@kernel_helper
def _center_adjustment(offsets: Ints, values: Floats, scale: float, output: Floats) -> None:
    for search in range(len(offsets) - 1):
        mean = compute_nan_mean(values[offsets[search] : offsets[search + 1]])
        for item in range(np.uint64(offsets[search]), np.uint64(offsets[search + 1])):
            output[item] = min(max((values[item] - mean) * scale, -_MAX_Z_SCORE), _MAX_Z_SCORE)


@kernel_helper
def _scale_ranks(offsets: Ints, centered_ranks: Floats, output: Floats) -> None:
    for search in range(len(offsets) - 1):
        start, stop = offsets[search], offsets[search + 1]
        _scale_values(centered_ranks[start:stop], np.sqrt(3.0) / (stop - start), output[start:stop])


@kernel_helper
def _scale_values(values: Floats, scale: float, output: Floats) -> None:
    for item in range(len(values)):
        output[item] = values[item] * scale if values[item] == values[item] else 0.0


@kernel_helper
def _clip_values(values: Floats, output: Floats) -> None:
    for item in range(len(values)):
        value = values[item]
        output[item] = _MAX_VALUE if value > _MAX_VALUE else -_MAX_VALUE if value < -_MAX_VALUE else value


@kernel_helper
def _map_categories(column: Floats, codes: Floats, values: Floats, output: Floats) -> None:
    for item in range(len(column)):
        output[item] = values[find_category_index(codes, column[item])]
