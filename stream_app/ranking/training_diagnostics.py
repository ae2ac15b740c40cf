"""What training found. It is stored with the model; serving does not read it."""

from msgspec import Struct, field


class TrainingDiagnostics(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The first four fields belong to the `simulation` method, and the last two to `classifier`."""

    expected_deltas: dict[str, float] = field(default_factory=dict, name="expected")  # by policy metric, as simulated
    binding_floors: list[str] = field(default_factory=list, name="binding")  # metrics whose floor limits the objectives
    unimprovable_objectives: list[str] = field(default_factory=list, name="set_aside")  # no candidate raises them
    gate_margins: dict[str, float] = {}  # by how much each floor was raised to pass the gate, over the metric's mean
    section_names: list[str] = field(default_factory=list, name="sections")
    label_counts: list[int] = field(default_factory=list, name="labels")  # [section]: training searches with that label
