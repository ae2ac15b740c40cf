"""Logs that are valid but degenerate either train a model that ranks, or are refused with a reason."""

import numpy as np
import pytest
from msgspec.structs import replace

from stream_app import Ranker
from stream_app.config.definition import Metric, Policy
from stream_app.errors import TrainingError
from stream_app.local.marketplace_simulator import Marketplace
from stream_app.ranking.model import Model
from stream_app.training.pipeline import train_model
from tests.support.factories import make_hotels_definition

HOTELS = make_hotels_definition()
DEFINITION = replace(
    HOTELS,
    top_k=5,
    metrics=HOTELS.metrics | {"cheap": Metric(kind="average", field="price", best="low"), "mrr": Metric(kind="mrr")},
    policies={"VI": Policy(improve=["mrr", "cheap", "money", "market"], floors={"conversion": "-5%"})},
)


def set_items(rows, value):
    return lambda log: log.batch.items.__setitem__(rows, value)


DEFECTS = {
    "no scores": (set_items(slice(0, 3), np.nan), None),
    "equal scores": (set_items(slice(0, 3), 0.1), None),
    "no prices or margins": (set_items(slice(3, 5), np.nan), None),
    "one extreme item": (set_items((slice(0, 8), 5), 1e300), None),
    "losses": (lambda log: np.subtract(log.batch.items[4], 25, out=log.batch.items[4]), None),
    "no context": (lambda log: (log.batch.context.fill(np.nan), log.batch.timestamps.fill(np.nan)), None),
    "everything clicked": (lambda log: log.outcomes[0].fill(True), None),
    "nothing booked": (lambda log: log.outcomes[1].fill(False), None),
    "only the first shown": (lambda log: np.copyto(log.positions, log.positions == 1), None),
    "only the first clicked": (lambda log: np.copyto(log.outcomes, log.positions == 1), None),
    "far pages": (lambda log: np.add(log.positions, 4000, out=log.positions), None),
    "one user": (lambda log: setattr(log.batch, "user_ids", ["u"] * len(log)), None),
    "no fields at all": (set_items(slice(None), np.nan), "no weights raise any objective"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_degenerate_log_trains_or_is_refused(defect):
    log = Marketplace(1, items=(0, 15)).generate_log(400)
    apply_defect, expected_error = DEFECTS[defect]
    apply_defect(log)
    if expected_error:
        with pytest.raises(TrainingError, match=expected_error):
            train_model(DEFINITION, log)
        return
    for method in ("simulation", "classifier"):
        model = Model.from_bytes(train_model(DEFINITION.with_options(method=method), log).to_bytes())
        assert not Ranker(model.definition, model).rank_batch(log.batch).arms.any()
        assert np.isfinite([(delta.change, delta.low, delta.high) for delta in model.gate_result.deltas]).all()
        assert all(delta.low < delta.high for delta in model.gate_result.deltas if delta.change)
