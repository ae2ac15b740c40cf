"""The ranking message, and its arms."""

from enum import IntEnum

from msgspec import Struct


class Arm(IntEnum):
    """What ordered a search."""

    MODEL = 0
    HOLDBACK = 1  # default weights, as the control group
    DEFAULT = 2  # default weights, because no model is active
    FALLBACK = 3  # default weights, because the model failed or the search's input has drifted
    OFF = 4  # arrival order, because re-ranking is off for this search
    EXPLORE = 5  # a randomized order, which measures position bias
    SKIPPED = 6  # arrival order, because a route with `skip` matched


ARM_NAMES = [arm.name.lower() for arm in Arm]


class Ranking(Struct, gc=False):
    """The response to a search. `policy` is None in the arms `off` and `skipped`."""

    search_id: str
    items: list[str]
    scores: list[float]
    weights: dict[str, float]
    model: str | None
    arm: str
    policy: str | None = None
