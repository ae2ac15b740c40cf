"""Ways to fill a journal and a registry without Kafka."""

import time

import numpy as np

from stream_app.config.definition_loader import load_definition
from stream_app.feedback.finalizer import Finalizer
from stream_app.messages.outcome_decoder import Outcome
from stream_app.messages.search_decoder import SearchDecoder
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.gate_result import GateResult
from stream_app.ranking.model import Model
from stream_app.ranking.ranker import Ranker
from stream_app.storage.served_record import ServedRecordEncoder, decode_served_record

HOTELS = load_definition("hotels")


def make_fixed_model(compensation, status="promoted", definition=HOTELS, utility=1.0):
    """Return a model that always selects the same weights."""
    return Model(
        definition=definition,
        candidates=[[utility, compensation, 1.0]],
        classifier=BoostedTrees([0.0]),
        gate_result=GateResult(status=status, reason="made for a test", search_count=0),
    )


def make_served_records(batch, ranker=None, *, received=None, delay=0, arms=None, **options):
    """Return the record of each search, ranked `delay` seconds after it was `received`, and the served order.

    `options` are those of `ServedRecordEncoder.encode`.
    """
    ranker, received = ranker or Ranker(HOTELS), received or time.time()
    arms = None if arms is None else np.asarray(arms, np.uint8)
    ranked = ranker.rank_batch(batch, arms)
    encoded = ServedRecordEncoder(ranker.definition, 60).encode(
        batch,
        np.arange(len(batch)),
        order=ranked.order,
        arms=ranked.arms,
        received=np.full(len(batch), received),
        now=received + delay,
        model=ranker.name,
        model_order=ranked.model_order,
        assigned_arms=arms,
        **options,
    )
    return [decode_served_record(value) for _, value in encoded], ranked.order


def make_search_records(search_id="s", item_ids="abc", *, user_id=None, timestamp=None, previous_items=None, **options):
    """Return the record of one search whose default order is that of `item_ids`, in a list."""
    items = [{"id": item_id, "utility": -index} for index, item_id in enumerate(item_ids)]
    message = {"search_id": search_id, "user_id": user_id, "timestamp": timestamp, "items": items}
    batch = SearchDecoder(HOTELS).convert([message | {"previous_items": previous_items}]).batch
    return make_served_records(batch, **options)[0]


def list_journal_keys(journal):
    """Return the TTL in milliseconds of each of the journal's keys."""
    with journal.store.open_client() as client:
        return {key: client.pttl(key) for key in client.scan_iter(journal.build_key("*"), count=5000)}


def extract_outcomes(log, definition=HOTELS):
    search_indices, outcome_types = log.batch.get_search_indices(), list(definition.outcomes)
    return [
        Outcome(log.batch.search_ids[search_indices[item]], log.batch.item_ids[item], outcome_types[row])
        for row, item in zip(*log.outcomes.nonzero(), strict=True)
    ]


def finalize_journal(store, journal, now=None, definition=HOTELS):
    """Finalize the journal as if Kafka had been read up to `now`; by default, just past the attribution window."""
    now = now or time.time() + store.settings.outcome_wait
    journal.advance_watermark(now, {"only": now})
    finalizer = Finalizer(store, definition)
    while finalizer.finalize_due_searches():
        pass


def assert_same_log(actual, expected):
    assert actual.batch.search_ids == expected.batch.search_ids
    assert actual.batch.user_ids == expected.batch.user_ids
    for name in ("timestamps", "context", "offsets", "item_ids", "items"):
        np.testing.assert_array_equal(getattr(actual.batch, name), getattr(expected.batch, name), name)
    np.testing.assert_array_equal(actual.positions, expected.positions)
    np.testing.assert_array_equal(actual.outcomes, expected.outcomes)
