"""Converts a Python function's results to their SQL type: decimals' digits, time zones, and rows as tuples."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import literals

Fit = Callable[[Any], Any]


def needs_fitting(type_: SqlType) -> bool:
    is_delicate = type_.is_timestamp or type_.kind in (TypeKind.DECIMAL, TypeKind.DATE, TypeKind.ROW)
    return is_delicate or any(map(needs_fitting, type_.members))


def fit_to(type_: SqlType) -> Fit:
    """It gives the value as a column takes it, or raises."""
    convert = _conversion(type_)

    def fit(value: Any) -> Any:
        if value is None:
            return None
        if (fitted := convert(value)) is None:
            raise ValueError(f"{value!r:.100} is not a value of type {type_}")
        return fitted

    return fit


def _conversion(type_: SqlType) -> Fit:
    """It gives None for a value that does not fit."""
    members = [fit_to(member) for member in type_.members]
    match type_.kind:
        case TypeKind.DECIMAL:
            return partial(_decimal, type_)
        case TypeKind.DATE:
            return lambda day: day if isinstance(day, date) and not isinstance(day, datetime) else None
        case TypeKind.TIMESTAMP | TypeKind.TIMESTAMP_LTZ:
            is_local = type_.kind == TypeKind.TIMESTAMP
            return lambda time: time if isinstance(time, datetime) and (time.tzinfo is None) == is_local else None
        case TypeKind.ARRAY:
            return lambda items: list(map(members[0], items)) if _is_array(items) else None
        case TypeKind.MAP:
            return lambda pairs: {members[0](key): members[1](value) for key, value in pairs.items()}
        case TypeKind.ROW:
            return partial(_row, dict(zip(type_.names, members, strict=True)))
    return lambda value: value


def _is_array(items: Any) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)


def _decimal(type_: SqlType, number: Any) -> Decimal | None:
    exact = Decimal(str(number)) if isinstance(number, Decimal | int | float) else Decimal("NaN")
    literal = literals.exact_as(exact, type_) if exact.is_finite() and exact.copy_abs() < 10**type_.precision else None
    return None if literal is None else Decimal(str(literal.value))


def _row(fields: Mapping[str, Fit], row: Any) -> dict[str, Any] | None:
    if isinstance(row, tuple | list):
        pairs = zip(fields.items(), row, strict=False)
        return {name: fit(value) for (name, fit), value in pairs} if len(row) == len(fields) else None
    if isinstance(row, Mapping):
        return {name: fit(row.get(name)) for name, fit in fields.items()} if row.keys() <= fields.keys() else None
    return {name: fit(getattr(row, name)) for name, fit in fields.items()}
