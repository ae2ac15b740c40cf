"""Juggler, a streaming re-ranker for marketplaces."""

from stream_app.errors import JugglerError

# Lazy, so that the command line starts without numba and LightGBM.
lazy from stream_app.api import Ranker, evaluate, train

__all__ = ["JugglerError", "Ranker", "evaluate", "train"]
