"""The result of inference."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rsqldb.common.types import SqlType
from rsqldb_engine.core.batch import WEIGHT

_T = TypeVar("_T")


@dataclass(frozen=True)
class Inferred:
    columns: Mapping[str, SqlType]
    options: Mapping[str, str] = field(default_factory=dict)
    """Further options with which the columns must be read."""
    remarks: tuple[str, ...] = ()
    """What the user should know, such as fields that were left out."""
    primary_key: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What may make a result wrong."""


def can_be_named(name: str) -> bool:
    """Whether a field can be declared as a column."""
    return name.isprintable() and name.strip().lower() not in ("", WEIGHT) and not re.search(r"\.|\$\{", name)


def can_be_row(names: Collection[str]) -> bool:
    """Whether these can be declared as the fields of a ROW."""
    return 0 < len(names) == len(set(map(str.casefold, names))) and all(map(can_be_named, names))


def by_field(records: Sequence[Mapping[str, _T]]) -> dict[str, list[_T]]:
    """Each field's values. Names that differ only in letter case are one field, unless some record has both."""
    shapes = dict.fromkeys(map(tuple, records))
    distinct = {name for shape in shapes for name, count in Counter(map(str.casefold, shape)).items() if count > 1}
    firsts: dict[str, str] = {}
    columns = {
        name: name if name.casefold() in distinct else firsts.setdefault(name.casefold(), name)
        for shape in shapes
        for name in shape
    }
    fields: dict[str, list[_T]] = {column: [] for column in columns.values()}
    for record in records:
        for name, value in record.items():
            fields[columns[name]].append(value)
    return fields


def left_out(names: list[str]) -> tuple[str, ...]:
    """A remark on fields that did not become columns."""
    return (f"Fields left out: {', '.join(map(ascii, names[:10]))}{', ...' * (len(names) > 10)}",) if names else ()
