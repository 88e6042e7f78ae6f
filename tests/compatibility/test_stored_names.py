"""The tags and field names that are written to disk. `stored_names.txt` only ever gains lines."""

import pkgutil
from dataclasses import MISSING, dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest

import rsqldb
import rsqldb_server
from rsqldb.common.serde import STORED_FORMS, from_plain, stored, stored_fields, to_plain

GOLDEN = Path(__file__).with_name("stored_names.txt")


def stored_names():
    """A default is part of the format, as a field that holds it is not written."""
    for package in (rsqldb, rsqldb_server):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    for kind, (tag, names) in STORED_FORMS.items():
        if issubclass(kind, Enum):
            yield from (f"{tag}.{name}" for name in names.values())
        elif not kind.__module__.startswith("tests"):
            yield tag
            for field in stored_fields(kind):
                default = "" if field.default is MISSING else f" = {to_plain(field.default)!r}"
                yield f"{tag}.{names[field.name]}{default}"


def test_stored_names_are_those_of_the_golden_file():
    assert sorted(stored_names()) == sorted(GOLDEN.read_text().splitlines())


def test_a_renamed_class_and_field_keep_their_stored_names():
    @stored("Old", new_name="old_name")
    @dataclass(frozen=True)
    class New:
        new_name: int

    assert to_plain(New(1)) == {"$": "Old", "old_name": 1}
    assert from_plain({"$": "Old", "old_name": 1}, [New]) == New(1)


def test_a_class_without_a_tag_cannot_be_stored():
    @dataclass(frozen=True)
    class Untagged:
        value: int

    with pytest.raises(KeyError):
        to_plain(Untagged(1))
