"""The order of the `explore` arm: the default order with uniform noise on each item's log position.

Information about position bias grows with the squared change of an item's log position, and so does the loss of
outcomes. Many moderate moves give more information for a given loss than a shuffle or a swap of one distant pair.
The constants keep the loss of an explored search under 20%, so under 1% at 5% of traffic, up to a position bias
exponent of 1.3. The estimator recomputes this order for searches of other arms, so it is part of the journal's format.
"""

import zlib

import numpy as np

from stream_app.batch import Batch, Floats, Ints

_POSITION_OFFSET = 2.0  # moves part of the noise from the end of a list to its start, where the outcomes are
_NOISE_HALF_WIDTH = 0.95


def compute_exploration_scores(batch: Batch, default_order: Ints) -> Floats:
    """Return [item]: scores that perturb `default_order` (item indices), seeded by each search's id."""
    positions = batch.get_positions(default_order)
    seeds = np.array([zlib.crc32(search_id.encode(errors="replace")) for search_id in batch.search_ids], np.uint64)
    noise = _hash_to_unit_interval(seeds.repeat(batch.sizes) << np.uint64(32) | positions.astype(np.uint64))
    return _NOISE_HALF_WIDTH * (2 * noise - 1) - np.log(positions + _POSITION_OFFSET)


def _hash_to_unit_interval(keys: np.typing.NDArray[np.uint64]) -> Floats:
    """Map `keys` to [0, 1) by the SplitMix64 finalizer."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(multiplier)
    return (keys ^ keys >> np.uint64(31)).astype(np.float64) / 2.0**64
