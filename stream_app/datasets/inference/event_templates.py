"""Recognizing the events of well-known trackers, by the TOML files in `templates/`."""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from stream_app.messages.transform import Transform

_MIN_DISTINCT_ID_FRACTION = 0.5


class EventTemplate(Struct, forbid_unknown_fields=True):
    """Its jq `transforms` have the placeholders `$search_id`, `$user_id` and `$first_position`."""

    name: str
    detect: str  # true for a record of this tracker
    search_ids: list[dict[str, str]]  # alternatives, by transform name; the first with distinct ids is used
    transforms: dict[str, str]
    user_ids: list[str] = []  # alternatives; the one that links most outcomes to a user with a search is used
    prelude: str = ""  # the start of every expression
    column_prefix: str = ""  # of a column by which a flat table may hold such records
    position: str = "empty"  # a record's position, to tell whether positions count from 0


class MatchedTemplate(NamedTuple):
    name: str
    transforms: dict[str, str]


@cache
def load_templates() -> list[EventTemplate]:
    """Return the templates that ship with Juggler."""
    files = sorted(resources.files(__package__).joinpath("templates").iterdir(), key=lambda file: file.name)
    return [msgspec.convert(tomllib.loads(f.read_text()), EventTemplate) for f in files if f.name.endswith(".toml")]


def match_template(records: Sequence[bytes]) -> MatchedTemplate | None:
    """Return the transforms of the template that detects most of the JSON `records`, or None if none detects any."""
    templates = load_templates()
    detections = (f"(try ({t.prelude} select({t.detect})) | {index})" for index, t in enumerate(templates))
    indices = apply_expression(", ".join(detections), records)
    if not indices:
        return None
    template = templates[max(set(indices), key=indices.count)]
    positions = apply_expression(f"{template.prelude} {template.position} | scalars", records)

    def fill_transforms(search_id: dict[str, str], user_id: str) -> dict[str, str]:
        values = {"user_id": user_id, "first_position": 0 if {0, "0"} & set(positions) else 1}
        return {
            name: template.prelude + Template(text).safe_substitute(values, search_id=search_id.get(name))
            for name, text in template.transforms.items()
        }

    def list_values(transform: str, key: str) -> list[Any]:
        return apply_expression(f"{transform} | .{key} | scalars | values", records)

    def count_linked_outcomes(transforms: dict[str, str]) -> int:
        users = set(list_values(transforms["searches"], "user_id"))
        return sum(user in users for user in list_values(transforms["outcomes"], "user_id"))

    for search_id in template.search_ids:
        ids = list_values(fill_transforms(search_id, "null")["searches"], "search_id")
        if len(set(ids)) > _MIN_DISTINCT_ID_FRACTION * len(ids):
            break
    candidates = [fill_transforms(search_id, user_id) for user_id in template.user_ids or [""]]
    transforms = max(candidates, key=count_linked_outcomes) if template.user_ids else candidates[0]
    return MatchedTemplate(template.name, transforms)


def apply_expression(expression: str, records: Sequence[bytes]) -> list[Any]:
    """Return the outputs of the jq `expression` for the JSON `records`, less those of the records that it fails on."""
    results = Transform("searches", expression).apply(records)
    return [msgspec.json.decode(output) for outputs in results if isinstance(outputs, list) for output in outputs]
