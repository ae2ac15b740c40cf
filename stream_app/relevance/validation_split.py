"""Splits of the impressions into a training set and a validation set, by item or by user."""

import zlib
from collections.abc import Sequence

import numpy as np

from stream_app.batch import Bools, Floats, Ints

_FOLD_COUNT = 5
_MIN_GROUPS = 100
_MIN_Z_SCORE = 1.5
_MIN_REDUCTION = 3.0  # in log likelihood


class ValidationSplit:
    """Holds out a fifth of the groups. `groups` [impression] indexes `names`, and `counts` are the choices.

    With few groups, or a dominant one, it holds out a fifth of the searches, which start at `offsets`.
    """

    def __init__(self, names: Sequence[str], groups: Ints, offsets: Ints, counts: Floats) -> None:
        folds = (np.array([zlib.crc32(name.encode(errors="replace")) for name in names]) % _FOLD_COUNT)[groups]
        searches = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        if len(names) < _MIN_GROUPS or not 0.1 < np.mean(folds == 0) < 0.4:
            groups, folds = searches, (searches + 1) % _FOLD_COUNT
        self.is_training: Bools = folds != 0  # [impression]
        self._choice_sets = 2 * searches + self.is_training
        self._set_counts = np.bincount(self._choice_sets, counts)
        self._indices = np.flatnonzero(folds == 0)
        self._groups, self._counts = np.unique(groups[self._indices], return_inverse=True)[1], counts[self._indices]

    def separate_counts(self, expected_counts: Floats) -> Floats:
        """Rescale `expected_counts` [impression] to the observed total on each side of the split in each search.

        Otherwise, memorizing a training item's outcome would predict that the search's other items have none.
        """
        factors = self._set_counts / (np.bincount(self._choice_sets, expected_counts) + 1e-300)
        separated: Floats = expected_counts * factors[self._choice_sets]
        return separated

    def compute_losses(self, expected_counts: Floats) -> Floats:
        """Return [validation group]: the Poisson loss of `expected_counts` [impression], from `separate_counts`."""
        expected = expected_counts[self._indices]
        return np.bincount(self._groups, expected - self._counts * np.log(expected + 1e-300)).astype(np.float64)


def index_names(names: Sequence[str]) -> tuple[list[str], Ints]:
    """Return the distinct `names`, and the index of each of `names` among them."""
    indices: dict[str, int] = {}
    groups = np.array([indices.setdefault(name, len(indices)) for name in names], np.int64)
    return list(indices), groups


def is_significant_reduction(baseline_losses: Floats, losses: Floats) -> bool:
    """Return whether `losses` [group] are below `baseline_losses` by more than chance would explain."""
    reductions = baseline_losses - losses
    if len(losses) < 2:
        return False
    return bool(reductions.sum() > max(_MIN_REDUCTION, _MIN_Z_SCORE * reductions.std() * np.sqrt(len(losses))))
