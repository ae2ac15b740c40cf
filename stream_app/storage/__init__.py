"""State in Redis and in the state directory."""
