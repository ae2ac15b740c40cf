"""What the demo reports to its view."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from stream_app.reporting.lift_rows import LiftRow
from stream_app.reporting.status import InstallationStatus


class DemoEvent(StrEnum):
    """The values are the headings that are printed."""

    SERVICES = "Services"
    DASHBOARD = "Dashboard"
    WORKER = "Worker"
    CATALOG = "Catalog"
    OUTCOMES = "Outcomes"
    RETRAINING = "Retraining"
    GATE = "Gate"
    NO_MODEL = "No model"
    RELEVANCE = "Relevance"
    SWAP = "Swap"
    SUMMARY = "Summary"


@dataclass
class DemoState:
    """`report_event` is called with each event and its text."""

    report_event: Callable[[DemoEvent, str], None]
    stage: str = "Starting"
    stage_fraction: float | None = None  # None if the stage's progress is unknown
    dashboard_url: str = ""
    status: InstallationStatus | None = None  # the worker's latest
    table_title: str = ""
    table_rows: list[LiftRow] = field(default_factory=list)

    def report_progress(self, stage: str, fraction: float | None = None) -> None:
        self.stage, self.stage_fraction = stage, fraction
