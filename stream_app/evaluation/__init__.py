"""Offline evaluation: position bias, the IPS estimator, confidence intervals and the promotion gate. No I/O."""
