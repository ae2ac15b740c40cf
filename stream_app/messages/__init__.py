"""Decoding and encoding of searches, outcomes and rankings."""
