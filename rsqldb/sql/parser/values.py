"""Writes Python values as SQL literals, for parameters and variables."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from uuid import UUID

from rsqldb.common.errors import SqlError

_MAX_NESTING = 32


class SqlLiteral(str):
    """A value that is written as SQL already."""

    __slots__ = ()


def literal_of(value: object, depth: int = 0) -> str:
    """A literal of the value's own type. Whatever the value holds, the literal is one operand."""
    if depth > _MAX_NESTING:
        raise SqlError(f"a value may be nested at most {_MAX_NESTING} deep")
    match value:
        case None:
            return "NULL"
        case SqlLiteral():
            return str(value)
        case str():
            return "'" + value.replace("'", "''") + "'"
        case bool():
            return str(value).upper()
        case Integral():
            return str(int(value))
        case Decimal() if value.is_finite() and abs(value.adjusted()) < 100:
            return f"{value:f}"
        case Real() | Decimal():
            return _double(float(value))
        case bytes() | bytearray() | memoryview():
            return f"X'{value.hex()}'"
        case date() | time() | timedelta():
            return _time(value)
        case UUID() | os.PathLike():
            return literal_of(str(value))
        case list() | tuple():
            return f"ARRAY[{', '.join(literal_of(item, depth + 1) for item in value)}]"
        case Mapping():
            return f"MAP[{', '.join(literal_of(part, depth + 1) for pair in value.items() for part in pair)}]"
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and hasattr(value, "tolist"):
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(value.dtype.kind)  # Finer ones would become ints.
        return literal_of((value.astype(unit) if unit else value).tolist(), depth + 1)  # type: ignore[attr-defined]
    raise SqlError(f"SQL has no type for a {type(value).__name__}")


def spelled_variables(variables: Mapping[str, object]) -> tuple[dict[str, str], dict[str, str]]:
    """The text of each variable, and the literals of those that are not a `str`."""
    literals = {}
    for name, value in variables.items():
        if not isinstance(value, str):
            literals[name] = literal_of(str(value))
            with suppress(SqlError):
                literals[name] = literal_of(value)
    return {name: str(value) for name, value in variables.items()}, literals


def _double(value: float) -> str:
    if math.isfinite(value):
        return repr(value) if "e" in repr(value) else f"{value!r}E0"
    return f"CAST('{'NaN' if math.isnan(value) else 'Infinity' if value > 0 else '-Infinity'}' AS DOUBLE)"


def _time(value: date | time | timedelta) -> str:
    if value != value:  # pandas's NaT.
        return "NULL"
    match value:
        case datetime() if value.utcoffset() is not None:
            return f"TIMESTAMP_LTZ '{datetime.isoformat(value.astimezone(UTC), ' ')}'"
        case datetime():
            return f"TIMESTAMP '{datetime.isoformat(value, ' ')}'"
        case date():
            return f"DATE '{value.isoformat()}'"
        case time():
            if value.tzinfo:
                raise SqlError("SQL has no type for a time of day with a zone")
            return f"TIME '{value.isoformat()}'"
    return f"INTERVAL '{Decimal(value // timedelta(microseconds=1)).scaleb(-6):f}' SECOND"
