"""The rank role of a worker."""
