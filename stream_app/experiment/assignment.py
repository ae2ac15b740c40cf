"""Assignment of searches to arms and to an experiment's policies, by hashes of their randomization units. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Batch, Floats, Ints
from stream_app.config.settings import parse_fraction
from stream_app.errors import JugglerError
from stream_app.messages.rankings import Arm
from stream_app.messages.user_ids import get_randomization_units

_HASH_RANGE = 2.0**32


@dataclass(frozen=True)
class TrafficLevel:
    """`fraction` of the randomization units are re-ranked. The others get the arrival order.

    Under `shadow` none is re-ranked, but searches are journaled with the model's order.
    """

    fraction: float = 1.0
    shadow: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `off`, `shadow` or a percentage. Raises JugglerError for any other `text`."""
        if text in ("off", "shadow"):
            return cls(0.0, text == "shadow")
        try:
            return cls(parse_fraction(text if text.endswith("%") else ""))
        except ValueError:
            raise JugglerError(f"Expected off, shadow or 0% to 100%, got {text!r}.") from None

    @property
    def is_off(self) -> bool:
        """Whether searches are neither re-ranked nor journaled."""
        return not self.fraction and not self.shadow

    def __str__(self) -> str:
        return "shadow" if self.shadow else f"{round(100 * self.fraction, 4):g}%" if self.fraction else "off"


def assign_arms(
    batch: Batch, traffic: TrafficLevel, holdback_fraction: float, explore_fraction: float = 0.0
) -> NDArray[np.uint8]:
    """Return [search]: the arm of each search of `batch`, which is OFF, HOLDBACK, EXPLORE or MODEL.

    `holdback_fraction` and `explore_fraction` are fractions of the re-ranked traffic. The ramp and the holdback use
    independent hashes of the randomization unit, so raising `traffic` moves no unit that was already re-ranked.
    Exploration takes single searches of the model's arm, so that no user gets a randomized order every time.
    """
    digests = b"".join([blake2b(unit.encode(), digest_size=8).digest() for unit in get_randomization_units(batch)])
    hashes = np.frombuffer(digests, "<u4")
    arms = np.full(len(batch), Arm.MODEL.value, np.uint8)
    if explore_fraction:
        fractions = _hash_to_fractions(batch.search_ids, b"explore")
        arms[fractions * (1 - holdback_fraction) < explore_fraction] = Arm.EXPLORE.value
    arms[hashes[::2] < holdback_fraction * _HASH_RANGE] = Arm.HOLDBACK.value
    if traffic.fraction < 1:
        arms[hashes[1::2] >= traffic.fraction * _HASH_RANGE] = Arm.OFF.value
    return arms


def assign_variants(batch: Batch, experiment_name: str, shares: Iterable[float]) -> Ints:
    """Return [search]: an index into `shares`, which sum to 1, by the search's randomization unit.

    The hash is salted with `experiment_name`, so it is independent of the arm and of other experiments.
    """
    salt = blake2b(experiment_name.encode(), digest_size=blake2b.SALT_SIZE).digest()
    upper_bounds = np.cumsum(list(shares))[:-1]
    return upper_bounds.searchsorted(_hash_to_fractions(get_randomization_units(batch), salt), "right")


def _hash_to_fractions(keys: Sequence[str], salt: bytes) -> Floats:
    """Return a uniform number in [0, 1) for each of `keys`."""
    digests = b"".join([blake2b(key.encode(), digest_size=4, salt=salt).digest() for key in keys])
    return np.frombuffer(digests, "<u4").astype(np.float64) / _HASH_RANGE
