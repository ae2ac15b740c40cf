"""Building a model's input profile: its important fields, and their limits in the training set."""

import math
from dataclasses import replace

import numpy as np

from stream_app.batch import Batch, CategoryLists, Floats, Ints
from stream_app.ranking.drift import MIN_VALUES_FOR_RANGE, FieldProfile
from stream_app.ranking.model import Model
from stream_app.ranking.ordering import sort_by_score
from stream_app.ranking.relevance_model import RelevancePredictor
from stream_app.ranking.scoring import MAX_MAGNITUDE, Scorer

_TAIL_PROBABILITY = 0.001
_RANGE_MARGIN = 5  # the factor by which a search's range may be narrower than the tail of the training set's
_MIN_RANGE_SAMPLES = 100
_MIN_RELEVANCE_LOSS = 0.02  # of predicted DCG when a field is missing, for the field to be important
_MAX_PROFILE_ITEMS = 600_000
_MAX_ABLATION_ITEMS = 6_000


def build_input_profile(model: Model, batch: Batch) -> list[FieldProfile]:
    """Return the profile of each important field of `model`, from its training set `batch`."""
    definition, batch = model.definition, _sample_searches(batch, _MAX_PROFILE_ITEMS)
    if not len(batch):
        return []
    important_fields = find_important_fields(model, _sample_searches(batch, _MAX_ABLATION_ITEMS))
    sections = (definition.context, batch.context, np.arange(len(batch) + 1)), (definition.items, batch.items, None)
    return [
        _build_field_profile(name, kind, values, batch.offsets if offsets is None else offsets)
        for fields, columns, offsets in sections
        for (name, kind), values in zip(fields.items(), columns, strict=True)
        if name in important_fields
    ]


def find_important_fields(model: Model, batch: Batch) -> set[str]:
    """Return the fields of the adjustments and the policy's metrics, and those that relevance in `batch` depends on."""
    definition = model.definition
    fields = {adjustment.field for adjustment in definition.adjustments.values() if adjustment.field}
    fields |= {field for name in definition.policy_metrics if (field := definition.metrics[name].field)}
    if model.relevance_model is None or model.classifier:
        return fields
    predictor, scorer = RelevancePredictor(definition, model.relevance_model, 1), Scorer(definition)
    scored = scorer.score(batch)
    relevance, discounts = predictor.predict_relevance(scored)[0], 1 / np.log2(1 + batch.get_positions())
    best_dcg, losses = relevance[sort_by_score(batch.offsets, relevance)] @ discounts, {}
    for name in [name for name in (*definition.context, *definition.items) if name not in fields]:
        ablated = replace(scored, batch=replace(scored.batch))
        if name in definition.context:
            ablated.batch.context = _clear_row(batch.context, list(definition.context).index(name))
        else:
            row = list(definition.items).index(name)
            ablated.batch.items = _clear_row(batch.items, row)
            ablated.centered_ranks = _clear_row(scored.centered_ranks, row)
        if name in batch.item_lists:
            empty_lists = CategoryLists(np.zeros(len(batch.item_ids) + 1, np.int64), np.zeros(0))
            ablated.batch.item_lists = batch.item_lists | {name: empty_lists}
        ablated_order = sort_by_score(batch.offsets, predictor.predict_relevance(ablated)[0])
        losses[name] = best_dcg - relevance[ablated_order] @ discounts
    fields |= {name for name, loss in losses.items() if loss > _MIN_RELEVANCE_LOSS * best_dcg}
    if not fields & {*definition.items} and any(losses[name] > 0 for name in definition.items):
        fields.add(max(definition.items, key=losses.__getitem__))  # redundant fields can all be lost at once
    return fields


def _clear_row(matrix: Floats, row: int) -> Floats:
    cleared = matrix.copy()
    cleared[row] = np.nan
    return cleared


def _sample_searches(batch: Batch, max_item_count: int) -> Batch:
    """Return evenly spaced searches of at least 2 items, with about `max_item_count` items in all."""
    searches = np.flatnonzero(batch.sizes > 1)
    return batch.take(searches[:: 1 + len(batch.item_ids) // max_item_count])


def _build_field_profile(name: str, kind: str, values: Floats, offsets: Ints) -> FieldProfile:
    missing, starts, sizes = np.isnan(values), offsets[:-1], np.diff(offsets)
    missing_counts = np.add.reduceat(missing, starts, dtype=np.int64)
    highest_fraction = float(np.quantile(missing_counts / sizes, 1 - _TAIL_PROBABILITY, method="higher"))
    missing_rate = float(np.clip(missing.mean(), 1e-9, 0.99))
    low, high, min_range, may_be_constant = None, None, 0.0, False
    if kind == "number" and not missing.all():
        values = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        low = float(np.quantile(values[~missing], _TAIL_PROBABILITY, method="lower"))
        high = float(np.quantile(values[~missing], 1 - _TAIL_PROBABILITY, method="higher"))
        margin = high - low or abs(high) or 1.0
        low, high = low - margin, high + margin
        ranges = np.fmax.reduceat(values, starts) - np.fmin.reduceat(values, starts)
        ranges = ranges[sizes - missing_counts >= MIN_VALUES_FOR_RANGE]
        may_be_constant = bool(np.count_nonzero(ranges == 0) > _TAIL_PROBABILITY * len(ranges))
        if len(ranges := ranges[ranges > 0]) >= _MIN_RANGE_SAMPLES:
            min_range = float(np.quantile(ranges, _TAIL_PROBABILITY, method="lower")) / _RANGE_MARGIN
    return FieldProfile(
        name=name,
        max_missing_fraction=(1 + highest_fraction) / 2,
        min_missing_count=math.ceil(math.log(_TAIL_PROBABILITY) / math.log(missing_rate)),
        low=low,
        high=high,
        min_range=min_range,
        may_be_constant=may_be_constant,
    )
