"""A condition that an operator should act on, as `juggler status`, the dashboard and Prometheus report it."""

from typing import Literal

from msgspec import Struct

type Severity = Literal["critical", "warning"]


class Problem(Struct, frozen=True):
    """`critical` means that searches are affected now. `warning` means that learning or measurement is."""

    code: str  # a stable snake_case name: the `code` label of `juggler_problem`
    message: str  # one sentence with the figures
    action: str = ""  # what to do; commands are in backticks
    severity: Severity = "warning"
