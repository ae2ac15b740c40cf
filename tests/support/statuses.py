"""Factories of workers' reports."""

import time

from stream_app.reporting.worker_status import WorkerStatus


def make_worker_status(**fields):
    """Return the report of a healthy worker with default weights, with `fields` replaced."""
    now = time.time()
    defaults = {"id": "w", "time": now, "role": "all", "started": now - 60, "ready": True, "ready_at": now}
    defaults |= {"healthy": True, "definition": "shop", "policy": "margin", "model": None, "lag": 0}
    defaults |= {"traffic": "100%", "traffic_fraction": 1.0, "holdback": 0.05}
    return WorkerStatus(**defaults | fields)
