"""Frozen dataclasses as plain msgpack values, and back. Only the classes that the caller names are ever built."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from typing import Any

CLASS = "$"
_MAPPING, _SET = "mapping", "set"


def to_plain(value: Any) -> Any:
    """Fields that hold their default are left out, so a field added later reads as its default from older data."""
    if isinstance(value, Enum):
        return {CLASS: type(value).__name__, "name": value.name}
    if is_dataclass(value):
        given = [f.name for f in fields(value) if f.default is MISSING or getattr(value, f.name) != f.default]
        return {CLASS: type(value).__name__} | {name: to_plain(getattr(value, name)) for name in given}
    if isinstance(value, Mapping):
        return {CLASS: _MAPPING, "items": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if isinstance(value, frozenset):
        return {CLASS: _SET, "items": [to_plain(item) for item in sorted(value)]}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return value


def from_plain(data: Any, classes: Iterable[type]) -> Any:
    known = {kind.__name__: kind for kind in classes}

    def build(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return tuple(map(build, part))
        if not isinstance(part, dict):
            return part
        if part[CLASS] == _MAPPING:
            return dict(build(part["items"]))
        if part[CLASS] == _SET:
            return frozenset(build(part["items"]))
        kind = known[part[CLASS]]
        if issubclass(kind, Enum):
            return kind[part["name"]]
        return kind(**{name: build(item) for name, item in part.items() if name != CLASS})

    return build(data)
