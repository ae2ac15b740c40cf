"""How much each input of a relevance model contributes to its predictions."""

import numpy as np

from stream_app.batch import SearchLog
from stream_app.config.definition import Definition
from stream_app.ranking.relevance_model import RelevanceModel, RelevancePredictor
from stream_app.ranking.scoring import Scorer

_MAX_ITEMS = 20_000


def compute_input_importance(definition: Definition, model: RelevanceModel, log: SearchLog) -> dict[str, float]:
    """Return each input's fraction of the mean absolute contributions on the newest searches of `log`, largest first.

    The keys are those of `RelevancePredictor.compute_contributions`. An input that contributes nothing is left out.
    """
    offsets = log.batch.offsets
    start = min(int(np.searchsorted(offsets, offsets[-1] - _MAX_ITEMS)), len(log) - 1)
    scored = Scorer(definition, model.fields).score(log.batch.slice(start, len(log)))
    contributions = RelevancePredictor(definition, model).compute_contributions(scored)
    sizes = {name: float(np.abs(values).sum()) for name, values in contributions.items()}
    total = sum(sizes.values())
    return {
        name: size / total for name, size in sorted(sizes.items(), key=lambda item: -item[1]) if size > 1e-6 * total
    }
