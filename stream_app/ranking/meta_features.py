"""Meta-features: the features of a whole search, computed on its top k under default weights."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stream_app.batch import Floats, Ints
from stream_app.config.definition import Definition
from stream_app.jit.kernel import kernel, kernel_helper
from stream_app.ranking.scoring import ScoredBatch, standardize_values

KINDS = (
    "number",
    "category",
    "weekday",
    "week",
    "month",
    "days",
    "size",
    "share",
    "kendall",
    "pearson",
    "cosine",
)
_NUMBER, _CATEGORY, _WEEKDAY, _WEEK, _MONTH, _DAYS, _SIZE, _SHARE, _KENDALL, _PEARSON, _COSINE = range(len(KINDS))
SEARCH_TIME = "timestamp"
_SECONDS_PER_DAY = 86400.0


class MetaFeature(Struct, frozen=True, omit_defaults=True):
    """One meta-feature. What `of`, `against` and `values` hold depends on its kind.

    number, weekday, week, month   a context field, or the search's time
    category                       a context field; the sorted codes that it distinguishes (all others are 0)
    days                           the later date; the earlier one
    share                          an item field; the inclusive bounds of the bin
    kendall, pearson, cosine       the adjustments of one scoring; those of the other
    """

    kind: str
    name: str
    of: tuple[str, ...] = ()
    against: tuple[str, ...] = ()
    values: tuple[float, ...] = ()

    @property
    def family(self) -> str:
        """The paper's class of meta-feature: `search`, `histogram` or `comparison`."""
        kind = KINDS.index(self.kind)
        return "search" if kind < _SHARE else "histogram" if kind == _SHARE else "comparison"


class MetaFeatureExtractor:
    """Computes a list of meta-features, in training as in serving."""

    def __init__(self, definition: Definition, features: Sequence[MetaFeature]) -> None:
        self._top_k = definition.top_k
        rows = {name: row for fields in (definition.context, definition.items) for row, name in enumerate(fields)}
        rows[SEARCH_TIME] = -1
        self._values = np.array([value for feature in features for value in feature.values], np.float64)
        self._table = np.zeros((len(features), 5), np.int64)
        self._weights = np.zeros((len(features), 2, len(definition.adjustments)))
        value_offset = 0
        for index, feature in enumerate(features):
            sources = [0, 0]
            for side, names in enumerate((feature.of, feature.against)):
                if feature.family == "comparison":
                    weights = [term.weight * (name in names) for name, term in definition.adjustments.items()]
                    self._weights[index, side] = weights
                elif names:
                    sources[side] = rows[names[0]]
            self._table[index] = KINDS.index(feature.kind), *sources, value_offset, value_offset + len(feature.values)
            value_offset += len(feature.values)

    def compute(self, scored: ScoredBatch) -> Floats:
        """Return [search, meta-feature], with NaN where one is undefined."""
        batch = scored.batch
        columns = (batch.offsets, batch.timestamps, batch.context, batch.items, scored.adjustments, scored.order)
        return _compute_meta_features(*columns, self._top_k, self._table, self._values, self._weights)


@kernel
def _compute_meta_features(
    offsets: Ints,
    timestamps: Floats,
    context: Floats,
    items: Floats,
    adjustments: Floats,
    order: Ints,
    top_k: int,
    table: Ints,
    values: Floats,
    weights: Floats,
) -> Floats:
    result, scorings = np.empty((len(timestamps), len(table))), np.empty((2, top_k))
    for feature in range(len(table)):
        kind, first, second = table[feature, 0], table[feature, 1], table[feature, 2]
        parameters, out = values[table[feature, 3] : table[feature, 4]], result[:, feature]
        if kind < _SIZE:
            other = context[second] if kind == _DAYS and second >= 0 else timestamps
            _compute_context_feature(kind, context[first] if first >= 0 else timestamps, other, parameters, out)
        elif kind == _SIZE:
            for search in range(len(timestamps)):
                out[search] = offsets[search + 1] - offsets[search]
        elif kind == _SHARE:
            _compute_bin_fractions(offsets, order, top_k, items[first], parameters[0], parameters[1], out)
        else:
            _compare_scorings(kind, offsets, order, adjustments, weights[feature], scorings, out)
    return result


@kernel_helper
def _compute_context_feature(kind: int, values: Floats, earlier: Floats, codes: Floats, out: Floats) -> None:
    for search in range(len(values)):
        value = values[search]
        if kind == _NUMBER or value != value:
            out[search] = value
        elif kind == _CATEGORY:
            out[search] = find_category_index(codes, value)
        elif kind == _DAYS:
            out[search] = np.floor(value / _SECONDS_PER_DAY) - np.floor(earlier[search] / _SECONDS_PER_DAY)
        else:
            out[search] = _get_date_part(kind, int(np.floor(value / _SECONDS_PER_DAY)))


@kernel_helper
def find_category_index(codes: Floats, code: float) -> int:
    """Return the 1-based index of `code` in the sorted `codes`, or 0 if it is absent."""
    low, high = 0, len(codes)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if codes[middle] < code else (low, middle)
    return low + 1 if low < len(codes) and codes[low] == code else 0


@kernel_helper
def _get_year_start(year: int) -> int:
    """Return January 1 of `year`, in days since 1970."""
    before = year - 1
    return 365 * before + before // 4 - before // 100 + before // 400 - 719162


@kernel_helper
def _get_date_part(kind: int, day: int) -> int:
    """Return the weekday (Monday is 0), ISO week or month of `day`, in days since 1970."""
    weekday = (day + 3) % 7
    if kind == _WEEKDAY:
        return weekday
    if kind == _WEEK:
        day += 3 - weekday  # a week belongs to the year of its Thursday
    year = 1969 + int(np.floor(day / 365.2425))
    while _get_year_start(year + 1) <= day:
        year += 1
    if kind == _WEEK:
        return (day - _get_year_start(year)) // 7 + 1
    since_march = day - (_get_year_start(year + 1) - 306)
    return (5 * since_march + 2) // 153 + 3 if since_march >= 0 else 1 + (day - _get_year_start(year) >= 31)


@kernel_helper
def _compute_bin_fractions(
    offsets: Ints, order: Ints, top_k: int, field: Floats, low: float, high: float, out: Floats
) -> None:
    for search in range(len(out)):
        top = order[offsets[search] : min(offsets[search] + top_k, offsets[search + 1])]
        count = 0.0
        for item in top:
            count += (low <= field[item]) & (field[item] <= high)
        out[search] = count / len(top)


@kernel_helper
def _compare_scorings(
    kind: int, offsets: Ints, order: Ints, adjustments: Floats, weights: Floats, scorings: Floats, out: Floats
) -> None:
    for search in range(len(out)):
        top = order[offsets[search] : min(offsets[search] + scorings.shape[1], offsets[search + 1])]
        for side in range(2):
            for position in range(len(top)):
                score = 0.0
                for row in range(len(adjustments)):
                    score += weights[side, row] * adjustments[row, top[position]]
                scorings[side, position] = score
        x, y = scorings[0, : len(top)], scorings[1, : len(top)]
        if kind == _PEARSON:
            standardize_values(x)
            standardize_values(y)
        out[search] = _compute_kendall_tau(x, y) if kind == _KENDALL else _compute_cosine(x, y)


@kernel_helper
def _compute_kendall_tau(x: Floats, y: Floats) -> float:
    """Return Kendall's τ-b: the cosine between the signs of all pairs' differences."""
    product, x_squares, y_squares = 0, 0, 0
    for i in range(len(x)):
        for j in range(i):
            a, b = int(x[i] > x[j]) - int(x[i] < x[j]), int(y[i] > y[j]) - int(y[i] < y[j])
            product, x_squares, y_squares = product + a * b, x_squares + a * a, y_squares + b * b
    return float(product / np.sqrt(x_squares * y_squares))


@kernel_helper
def _compute_cosine(x: Floats, y: Floats) -> float:
    product, x_squares, y_squares = 0.0, 0.0, 0.0
    for i in range(len(x)):
        product, x_squares, y_squares = product + x[i] * y[i], x_squares + x[i] * x[i], y_squares + y[i] * y[i]
    return float(product / (np.sqrt(x_squares) * np.sqrt(y_squares)))
