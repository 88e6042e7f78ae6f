"""Serializes frozen dataclasses and enums as plain msgpack values.

Each class is stored under an explicit tag, so that renaming it, or one of its fields, changes no stored byte. Reading
builds only the classes that the caller names.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

CLASS = "$"
TRANSIENT = {"stored": False}
"""The metadata of a field that is not stored."""
_MAPPING, _SET = "mapping", "set"


class StoredForm(NamedTuple):
    """The names under which a class is stored."""

    tag: str
    names: Mapping[str, str]
    """The stored name of each field or enum member, by its name in Python."""


STORED_FORMS: dict[type, StoredForm] = {}


def stored_fields(kind: Any) -> list[Field[Any]]:
    return [field for field in fields(kind) if field.metadata != TRANSIENT]


def stored(tag: str, /, **stored_names: str) -> Callable[[T], T]:
    """Gives a class its tag. The keywords name the fields or members that are stored under another name."""

    def register(kind: Any) -> Any:
        own = list(kind.__members__) if issubclass(kind, Enum) else [field.name for field in stored_fields(kind)]
        STORED_FORMS[kind] = StoredForm(tag, {name: name for name in own} | stored_names)
        return kind

    return register


def to_plain(value: Any) -> Any:
    """Fields that hold their default are left out, so a field added later reads as its default from older data."""
    if isinstance(value, Enum):
        tag, names = STORED_FORMS[type(value)]
        return {CLASS: tag, "name": names[value.name]}
    if is_dataclass(value):
        tag, names = STORED_FORMS[type(value)]
        given = [f.name for f in stored_fields(value) if f.default is MISSING or getattr(value, f.name) != f.default]
        return {CLASS: tag} | {names[name]: to_plain(getattr(value, name)) for name in given}
    if isinstance(value, Mapping):
        return {CLASS: _MAPPING, "items": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if isinstance(value, frozenset):
        return {CLASS: _SET, "items": [to_plain(item) for item in sorted(value)]}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return value


def from_plain(data: Any, classes: Iterable[type]) -> Any:
    known = {STORED_FORMS[kind].tag: kind for kind in classes}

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
        own = {stored_name: name for name, stored_name in STORED_FORMS[kind].names.items()}
        if issubclass(kind, Enum):
            return kind[own[part["name"]]]
        return kind(**{own[name]: build(item) for name, item in part.items() if name != CLASS})

    return build(data)
