"""Building the candidate meta-features of a log, and selecting the informative meta-features and item fields."""

from collections.abc import Collection
from itertools import combinations

import numpy as np

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import Definition
from stream_app.ranking.meta_features import SEARCH_TIME, MetaFeature

MAX_ITEM_FIELDS = 32
_HISTOGRAM_BINS = 4
_MAX_ITEM_CATEGORIES = 4
_MAX_CONTEXT_CATEGORIES = 200
_MIN_CATEGORY_SEARCHES = 20  # rarer context categories share one code
_MAX_SAMPLE_ITEMS = 200_000
_MIN_COVERAGE = 0.75
_MIN_Z_SCORE = 4.0  # in standard deviations under the null hypothesis
_MAX_CORRELATION = 0.9
_MAX_SELECTED = 16


def find_frequent_categories(codes: Floats, max_count: int, min_frequency: int = 1) -> Floats:
    """Return the `max_count` most frequent `codes` that occur at least `min_frequency` times, sorted."""
    distinct, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    top = np.argsort(-counts, kind="stable")[:max_count]
    return np.sort(distinct[top[counts[top] >= min_frequency]])


def find_dominant_categories(column: Floats, max_count: int) -> tuple[float, ...]:
    """Return the `max_count` most frequent codes of `column`, sorted, or none if they leave many of its values out."""
    sample = column[-_MAX_SAMPLE_ITEMS:]
    codes = find_frequent_categories(sample, max_count)
    is_covered = np.isin(sample, codes).sum() >= _MIN_COVERAGE * np.count_nonzero(~np.isnan(sample))
    return tuple(codes.tolist()) if is_covered else ()


def select_item_fields(definition: Definition, log: SearchLog, counts: Floats, expected_counts: Floats) -> list[str]:
    """Return the `MAX_ITEM_FIELDS` item fields that best explain `counts` − `expected_counts` [impression].

    The score is a chi-squared statistic over a field's categories or octiles. `categories` fields come first.
    """
    sample = np.flatnonzero(log.positions > 0)[-_MAX_SAMPLE_ITEMS:]
    z_scores = {}
    for (name, kind), column in zip(definition.items.items(), log.batch.items, strict=True):
        groups = _assign_groups(column[sample], kind == "category")
        observed, expected = (np.bincount(groups, values[-len(sample) :]) for values in (counts, expected_counts))
        statistic = ((observed - expected) ** 2 / (expected + 1)).sum() - (expected / (expected + 1)).sum()
        z_scores[name] = np.inf if kind == "categories" else statistic / np.sqrt(2 * len(expected))
    selected = sorted(z_scores, key=lambda name: -z_scores[name])[:MAX_ITEM_FIELDS]
    return [name for name in definition.items if name in selected]


def build_meta_features(
    definition: Definition, batch: Batch, item_fields: Collection[str] | None = None
) -> list[MetaFeature]:
    """Return the meta-features of the paper's three classes, with bins and categories taken from `batch`.

    Histograms are of `item_fields`, by default of all.
    """
    return [
        *build_search_features(definition, batch),
        *_build_histogram_features(definition, batch, definition.items if item_fields is None else item_fields),
        *_build_comparison_features(definition),
    ]


def build_search_features(definition: Definition, batch: Batch) -> list[MetaFeature]:
    """Return the meta-features of the search class: the item count, the context, and the parts of dates."""
    features = [MetaFeature("size", "number of items")]
    for (name, kind), column in zip(definition.context.items(), batch.context, strict=True):
        if kind != "date":
            codes = []
            if kind == "category":
                codes = find_frequent_categories(column, _MAX_CONTEXT_CATEGORIES, _MIN_CATEGORY_SEARCHES).tolist()
            features.append(MetaFeature(kind, name, (name,), values=tuple(codes)))
    dates = [SEARCH_TIME, *(name for name, kind in definition.context.items() if kind == "date")]
    for date in dates:
        features += [MetaFeature(part, f"{part} of {date}", (date,)) for part in ("weekday", "week", "month")]
    for early, late in combinations(dates, 2):
        features.append(MetaFeature("days", f"days from {early} to {late}", (late,), (early,)))
    return features


def _build_histogram_features(definition: Definition, batch: Batch, fields: Collection[str]) -> list[MetaFeature]:
    features = []
    for (name, kind), column in zip(definition.items.items(), batch.items[:, -_MAX_SAMPLE_ITEMS:], strict=True):
        if name not in fields:
            continue
        present = column[~np.isnan(column)]
        if kind == "category":
            codes = find_frequent_categories(present, _MAX_ITEM_CATEGORIES).tolist()
            bins = [(f"= {batch.labels.get(code)}", code, code) for code in codes]
        elif len(present):
            edges = np.unique(
                np.quantile(present, np.arange(1, _HISTOGRAM_BINS) / _HISTOGRAM_BINS, method="lower")
            ).tolist()
            bounds = zip([-np.inf, *edges], [*edges, np.inf], strict=True)
            bins = [(f"in ({low:g}, {high:g}]", float(np.nextafter(low, np.inf)), high) for low, high in bounds]
        else:
            bins = []
        features += [MetaFeature("share", f"share of {name} {text}", (name,), values=(a, b)) for text, a, b in bins]
    return features


def _build_comparison_features(definition: Definition) -> list[MetaFeature]:
    all_adjustments = tuple(definition.adjustments)
    single_adjustments = [(name,) for name in all_adjustments] if len(all_adjustments) > 1 else []
    pairs = [*combinations(single_adjustments[:6], 2), *((one, all_adjustments) for one in single_adjustments)]
    return [
        MetaFeature(kind, f"{kind} of {' + '.join(one)} with {' + '.join(other)}", one, other)
        for one, other in pairs
        for kind in ("kendall", "pearson", "cosine")
    ]


def select_meta_features(features: list[MetaFeature], values: Floats, targets: Floats, min_count: int = 0) -> list[int]:
    """Return the indices of the columns of `values` [search, feature] that best predict `targets` [search, target].

    A meta-feature is selected if its correlation ratio with some target is significant and it does not correlate
    with a better one. The best `min_count` are selected even if they are not significant.
    """
    targets = (targets - targets.mean(axis=0)) / np.maximum(targets.std(axis=0), 1e-12)
    z_scores, profiles = [], []
    for feature, column in zip(features, values.T, strict=True):
        groups = _assign_groups(column, feature.kind == "category")
        counts = np.bincount(groups)
        means = np.array([np.bincount(groups, target) / counts for target in targets.T])
        explained, degrees_of_freedom = means**2 @ counts, len(counts) - 1
        z_scores.append(
            (explained.max() - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom) if degrees_of_freedom else -np.inf
        )
        profile = means[explained.argmax()][groups] if feature.kind == "category" else groups - groups.mean()
        profiles.append(profile / max(np.linalg.norm(profile), 1e-12))
    selected: list[int] = []
    for index in np.argsort(-np.array(z_scores), kind="stable").tolist():
        is_significant = z_scores[index] > (_MIN_Z_SCORE if len(selected) >= min_count else -np.inf)
        if is_significant and all(abs(profiles[index] @ profiles[other]) < _MAX_CORRELATION for other in selected):
            selected.append(index)
    return sorted(selected[:_MAX_SELECTED])


def _assign_groups(column: Floats, is_category: bool) -> Ints:
    """Return the index of each value's category, or else octile. Missing values form one group."""
    missing = np.isnan(column)
    if not is_category and not missing.all():
        column = np.searchsorted(np.quantile(column[~missing], np.arange(1, 8) / 8), column).astype(float)
    return np.unique(np.where(missing, -1, column), return_inverse=True)[1]
