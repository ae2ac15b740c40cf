"""The worker process and its HTTP API."""
