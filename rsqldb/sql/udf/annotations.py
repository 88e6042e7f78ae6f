"""Maps Python's annotations to SQL types."""

from collections import abc
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints, is_typeddict

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.common.types import SqlType
from rsqldb.sql.parser.type_names import parse_type

_PLAIN: dict[Any, SqlType] = {
    bool: types.BOOLEAN,
    int: types.BIGINT,
    float: types.DOUBLE,
    str: types.STRING,
    bytes: types.BYTES,
    date: types.DATE,
    time: types.TIME,
    datetime: types.TIMESTAMP,
    timedelta: types.INTERVAL,
}
_MAX_DEPTH = 16


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def without_none(hint: Any) -> Any:
    others = [each for each in alternatives(hint) if each is not NoneType]
    return others[0] if len(others) == 1 else hint


def bare(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def allows_none(hint: Any) -> bool:
    return NoneType in alternatives(bare(hint))


def is_series(hint: Any) -> bool:
    return bare(without_none(hint)) is pl.Series


def yielded(hint: Any) -> Any:
    """What an iterator gives, or None for any other annotation."""
    iterates = get_origin(hint) in (abc.Iterator, abc.Iterable, abc.Generator)
    return next(iter(get_args(hint)), None) if iterates else None


def sql_type(hint: Any, *, is_argument: bool, depth: int = 0) -> SqlType:
    def member(inner: Any) -> SqlType:
        return sql_type(inner, is_argument=is_argument, depth=depth + 1)

    if depth > _MAX_DEPTH:
        raise SqlError(f"a type may be nested at most {_MAX_DEPTH} deep")
    hint = without_none(hint)
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if written := [note for note in parts[1:] if isinstance(note, str)]:
            return parse_type(SqlText.of(written[0]))
        return member(parts[1] if parts[0] is pl.Series else parts[0])
    if isinstance(hint, type) and hint in _PLAIN:
        return _PLAIN[hint]
    if origin in (list, abc.Sequence) and parts:
        return types.array_of(member(parts[0]))
    if origin in (dict, abc.Mapping) and parts:
        return types.map_of(member(parts[0]), member(parts[1]))
    if members := _fields(hint):
        if is_argument and not is_typeddict(hint):
            raise SqlError("a ROW arrives as a dict, so annotate it with a TypedDict")
        return types.row_of({name: member(inner) for name, inner in members.items()})
    raise SqlError(_advice(hint))


def _fields(hint: Any) -> dict[str, Any]:
    if get_origin(hint) is tuple and ... not in get_args(hint):
        return {f"f{place}": inner for place, inner in enumerate(get_args(hint))}
    if not (is_typeddict(hint) or is_dataclass(hint) or hasattr(hint, "_fields")):
        return {}
    hints = get_type_hints(hint, include_extras=True)
    return {field.name: hints[field.name] for field in fields(hint)} if is_dataclass(hint) else hints


def _advice(hint: Any) -> str:
    if hint is Decimal:
        return 'a Decimal needs its digits, as in Annotated[Decimal, "DECIMAL(12, 2)"]'
    if hint is pl.Series:
        return "a Series needs the type of its values, as in Annotated[pl.Series, float]"
    shown = hint.__name__ if isinstance(hint, type) else hint
    return f"{shown} stands for no SQL type; use one such as int, float, str, datetime, list[str] or a NamedTuple"
