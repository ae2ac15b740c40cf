"""Juggler on one machine: Kafka and Redis, a simulated marketplace, the demo."""
