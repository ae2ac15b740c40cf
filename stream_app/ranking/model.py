"""A trained model, and its file.

The file is a MessagePack map: `juggler` is "model", `format` the version, `body` the model as MessagePack,
and `sha256` the body's digest. It holds data only; loading one runs no code from it.
"""

import hashlib
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import msgpack
import msgspec
from msgspec import Meta, Struct, field

from stream_app.config.definition import Definition
from stream_app.config.definition_loader import build_definition
from stream_app.errors import DefinitionError, ModelError
from stream_app.ranking.boosted_trees import BoostedTrees
from stream_app.ranking.drift import FieldProfile
from stream_app.ranking.gate_result import GateResult
from stream_app.ranking.relevance_model import RelevanceModel
from stream_app.ranking.steering import STEERING_PREFIX
from stream_app.ranking.training_diagnostics import TrainingDiagnostics
from stream_app.runtime.atomic_write import write_atomically

FORMAT = 2
_FORMAT_1_VALUES = {"missing_as_lowest": True}  # what format 1 implies, where that is not a field's default


class Model(Struct, frozen=True, kw_only=True, dict=True):
    """A few candidate weight vectors, and a method that selects one of them for each search.

    A classifier predicts the candidate. Without one, all are simulated on predicted relevance, and the one with the
    highest utility under `metric_weights` is selected; candidate 0 is then the default weights.
    """

    definition: Definition
    candidates: list[list[float]]  # [candidate, term]
    classifier: BoostedTrees | None = None
    relevance_model: RelevanceModel | None = field(default=None, name="taste")
    metric_weights: list[float] = field(default_factory=list, name="prices")  # [metric of the policy]
    score_std: float = field(default=0.0, name="spread")  # the scale of the steering terms; 0 if there are none
    fairness_iterations: Annotated[int, Meta(ge=0, le=100)] = 0  # of the steering terms of fairness metrics
    value_bounds: dict[str, tuple[float, float]] = {}  # by metric name: the winsorizing bounds of its values
    input_profile: list[FieldProfile] = []  # the fields that are checked for drift
    missing_as_lowest: bool = False  # whether a missing adjustment takes the lowest value under a negative weight too
    search_count: int = field(default=0, name="searches")  # the size of the training set
    diagnostics: TrainingDiagnostics = field(default_factory=TrainingDiagnostics, name="figures")
    notes: list[str] = []
    gate_result: GateResult | None = field(default=None, name="verdict")

    @property
    def method(self) -> str:
        return self.definition.method

    @property
    def verdict(self) -> GateResult | None:
        """`gate_result`, by the name that the Python API and the JSON output give it."""
        return self.gate_result

    @property
    def terms(self) -> list[str]:
        """The names of a candidate's weights."""
        steered_metrics = self.definition.policy_metrics if self.score_std else []
        return [*self.definition.adjustments, *(STEERING_PREFIX + metric for metric in steered_metrics)]

    @cached_property
    def digest(self) -> str:
        """A short name that depends only on the content."""
        return bytes(self._envelope["sha256"]).hex()[:12]

    @cached_property
    def _envelope(self) -> dict[str, Any]:
        """The file's top-level map. A loaded model keeps the stored one, so that new keys do not change its digest."""
        body = msgpack.packb(msgspec.to_builtins(self))
        return {"juggler": "model", "format": FORMAT, "sha256": hashlib.sha256(body).digest(), "body": body}

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        return bytes(msgpack.packb(self._envelope))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode `data`. Raises ModelError if it is not a model, is damaged, or has a newer format."""
        if not data[1:].startswith(msgpack.packb("juggler") + msgpack.packb("model")):
            raise ModelError("not a Juggler model; `juggler train` creates one")
        try:
            envelope = msgpack.unpackb(data)
            version = envelope["format"]
            if type(version) is not int or version < 1:
                raise ValueError(f"expected a format from 1 to {FORMAT}, got {version!r:.20}")
            if version > FORMAT:
                raise ModelError(f"a model of format {version}, newer than {FORMAT}: upgrade Juggler")
            if hashlib.sha256(envelope["body"]).digest() != envelope["sha256"]:
                raise ValueError("its checksum differs")
            body = (_FORMAT_1_VALUES if version == 1 else {}) | msgpack.unpackb(envelope["body"])
            model = msgspec.convert(body | {"definition": build_definition(body["definition"])}, cls)
        except (ValueError, KeyError, TypeError, msgpack.UnpackException, DefinitionError) as error:
            raise ModelError(f"a damaged model ({error}): copy or train it again") from None
        model.__dict__["_envelope"] = envelope
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path` atomically. Raises WriteError."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the model at `path`. Raises ModelError."""
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        except ModelError as error:
            raise ModelError(f"{path} is {error}") from None
