"""Process utilities that are independent of ranking: subprocesses, logging, retries and atomic writes."""
