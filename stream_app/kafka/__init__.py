"""Kafka clients and the Faust app. Nothing here knows of ranking."""
