"""Detection of target leakage: fields whose values are known only after an outcome."""

import numpy as np

from stream_app.batch import Bools, Floats, SearchLog
from stream_app.config.definition import Definition

_MAX_ITEMS = 300_000


def find_leaking_fields(definition: Definition, log: SearchLog) -> list[str]:
    """Return the context and item fields of `definition` whose values in `log` reveal an outcome."""
    log = log.slice(0, min(len(log), int(np.searchsorted(log.batch.offsets, _MAX_ITEMS))))
    search_indices = log.batch.get_search_indices()
    item_outcomes = [*log.outcomes, log.outcomes.any(axis=0)]
    search_outcomes = [np.bincount(search_indices, flags, len(log)) > 0 for flags in item_outcomes]
    fields = zip((*definition.context, *definition.items), (*log.batch.context, *log.batch.items), strict=True)
    return [
        name
        for name, values in fields
        if any(
            has_target_leakage(values, flags)
            for flags in (search_outcomes if name in definition.context else item_outcomes)
        )
    ]


def has_target_leakage(values: Floats, has_outcome: Bools) -> bool:
    """Return whether `values` are at their mode wherever `has_outcome` is false, and differ where it is true."""
    if has_outcome.all() or has_outcome.sum() < 5:
        return False
    distinct, counts = np.unique(values[~has_outcome][:20_000], return_counts=True)
    mode = distinct[counts.argmax()]
    if counts.sum() < 20 and not (np.isnan(mode) or mode == 0):
        return False
    differs = ~np.isnan(values) if np.isnan(mode) else values != mode
    implies_outcome = differs.sum() >= 20 and has_outcome[differs].mean() > 0.95 and has_outcome.mean() < 0.5
    return bool(implies_outcome or (differs[~has_outcome].mean() < 0.01 and differs[has_outcome].mean() > 0.5))
