"""Fitting the relevance model to a search log. No I/O."""
