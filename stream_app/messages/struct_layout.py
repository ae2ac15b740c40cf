"""Struct types that are generated from a definition's paths."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import NODEFAULT, Meta
from msgspec.structs import astuple

from stream_app.errors import DefinitionError

type KeyPath = tuple[str, ...]

Id: Any = Annotated[str, Meta(min_length=1)] | int | float
_NON_OBJECT: Any = list[Any] | str | float | bool | None


class Leaf(NamedTuple):
    """A value to extract from a message. With `default=NODEFAULT` it is required."""

    path: KeyPath
    type: Any = Any
    default: Any = None


class StructLayout:
    """A struct type that holds only the given `leaves`. With `strict`, any other key fails validation."""

    def __init__(self, leaves: Mapping[str, Leaf], *, strict: bool = False) -> None:
        leaves_by_key: dict[str, dict[str, Leaf]] = {}
        for name, leaf in leaves.items():
            leaves_by_key.setdefault(leaf.path[0], {})[name] = leaf._replace(path=leaf.path[1:])
        self.keys = list(leaves_by_key)
        self.slots: list[StructLayout | list[str]] = []  # for each field: a nested layout, or its leaves' names
        fields: list[tuple[str, Any, Any]] = []
        for key, children in leaves_by_key.items():
            is_nested = [bool(leaf.path) for leaf in children.values()]
            if all(is_nested):
                layout = StructLayout(children, strict=strict)
                self.slots.append(layout)
                field_type = layout.type | _NON_OBJECT if layout.default else layout.type
                default = layout.default or NODEFAULT
            elif any(is_nested):
                raise DefinitionError(f"[paths]: {key} can't be both a value and an object ({', '.join(children)})")
            else:
                self.slots.append(list(children))
                _, field_type, default = next(iter(children.values()))
            fields.append((f"f{len(fields)}", field_type, default))
        keys = {field[0]: key for field, key in zip(fields, leaves_by_key, strict=True)}
        try:
            self.type: Any = msgspec.defstruct(
                "Part", fields, rename=keys, kw_only=True, frozen=True, gc=False, forbid_unknown_fields=strict
            )
        except ValueError as error:
            raise DefinitionError(f"a field's name is not a valid message key: {error}") from None
        self.default: Any = None if any(field[2] is NODEFAULT for field in fields) else self.type()

    def __contains__(self, name: str) -> bool:
        return any(name in slot for slot in self.slots)

    def extract_values(self, struct: Any) -> dict[str, Any]:
        """Return each leaf's value in `struct`, by name."""
        values: dict[str, Any] = {}
        for slot, value in zip(self.slots, astuple(struct), strict=True):
            if isinstance(slot, StructLayout):
                values.update(slot.extract_values(slot._get_struct_or_default(value)))
            else:
                for name in slot:
                    values[name] = value
        return values

    def create_getter(self, name: str) -> Callable[[Any], Any]:
        """Return a function from a struct to the value of its leaf `name`."""
        index, slot = next((index, slot) for index, slot in enumerate(self.slots) if name in slot)
        get_field = attrgetter(f"f{index}")
        if not isinstance(slot, StructLayout):
            return get_field
        get_nested = slot.create_getter(name)
        return lambda struct: get_nested(slot._get_struct_or_default(get_field(struct)))

    def _get_struct_or_default(self, value: Any) -> Any:
        return value if isinstance(value, self.type) else self.default


def get_path(paths: Mapping[str, str], name: str, *default: str) -> KeyPath:
    """Return the path of `name` in a message: its entry in `paths`, else `default`, else `name` itself."""
    return tuple(paths[name].split(".")) if name in paths else default or (name,)


def add_unclaimed_paths(paths: Mapping[str, KeyPath], optional_paths: Mapping[str, KeyPath]) -> dict[str, KeyPath]:
    """Return `paths`, plus each of `optional_paths` that is not equal to, above or below an earlier path."""
    merged = dict(paths)
    for name, path in optional_paths.items():
        if not any(path[: len(other)] == other[: len(path)] for other in merged.values()):
            merged[name] = path
    return merged
