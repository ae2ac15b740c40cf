"""The online test: arm assignment, lift and guardrails. No I/O."""
