"""Kafka clients for the command line: replaying a log and reading a topic."""
