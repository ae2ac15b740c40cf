"""Progress reporting for long operations."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, float], None]
"""Called with a stage's name and the completed fraction of that stage."""


def ignore_progress(stage: str, fraction: float) -> None:
    """The default `ProgressCallback`, which does nothing."""
