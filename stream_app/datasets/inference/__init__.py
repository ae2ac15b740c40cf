"""Inferring a definition from a log, for `juggler init`."""
