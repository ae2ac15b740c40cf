"""From a batch to its rankings. No service is involved."""
