"""The learn role of a worker: the journal agent, the guardrail monitor and retraining."""
