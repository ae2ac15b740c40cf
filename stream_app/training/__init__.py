"""Training a model for a policy. No I/O."""
