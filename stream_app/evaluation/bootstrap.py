"""The cluster bootstrap: confidence intervals for weighted means, resampling whole randomization units."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stream_app.batch import Floats, Ints

Z_95 = 1.959964
_MAX_CLUSTERS = 2000  # units are hashed into this many
_MIN_CLUSTERS = 20  # with fewer units, as when a log has one user id, searches are resampled instead
_RESAMPLE_COUNT = 1000


def assign_clusters(unit_ids: Sequence[str]) -> Ints:
    """Return [search]: a cluster index, from 0 without gaps, that is the same for equal `unit_ids`."""
    hashes = np.array([zlib.crc32(unit_id.encode(errors="replace")) for unit_id in unit_ids], np.int64)
    distinct, clusters = np.unique(hashes % _MAX_CLUSTERS, return_inverse=True)
    return clusters if len(distinct) >= _MIN_CLUSTERS else np.arange(len(hashes)) % _MAX_CLUSTERS


def compute_weighted_means(values: Floats, weights: Floats) -> Floats:
    """Return the means of `values` [search, ...] under `weights` [search], without NaN. 0 where all are NaN."""
    totals = np.tensordot(weights, np.nan_to_num(values), 1)
    means: Floats = totals / np.maximum(np.tensordot(weights, ~np.isnan(values), 1), 1e-300)
    return means


def compute_bootstrap_intervals(values: Floats, weights: Floats, clusters: Ints) -> Floats:
    """Return [2, column]: 95% percentile intervals for the weighted means of `values` [search, column]."""
    cluster_count = int(clusters.max(initial=0)) + 1
    sums, sizes = (
        np.array([np.bincount(clusters, weights * column, cluster_count) for column in matrix.T]).T
        for matrix in (np.nan_to_num(values), ~np.isnan(values))
    )
    resamples = _draw_resamples(cluster_count)
    return np.quantile(resamples @ sums / np.maximum(resamples @ sizes, 1e-300), [0.025, 0.975], axis=0)


@lru_cache(maxsize=1)
def _draw_resamples(cluster_count: int) -> Floats:
    """Return [resample, cluster]: how often each cluster is drawn."""
    probabilities = np.full(cluster_count, 1 / cluster_count)
    return np.random.default_rng(0).multinomial(cluster_count, probabilities, _RESAMPLE_COUNT).astype(float)
