"""The column type for a Python annotation, a schema or a Polars type."""

import dataclasses
import typing
from collections import abc
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from inspect import isroutine, unwrap
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

import polars as pl

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.core.batch import INSTANT, TIMESTAMP
from rsqldb_engine.formats.text.types import instance

Fields = Mapping[str, pl.DataType]

_PLAIN: dict[object, pl.DataType] = {
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    str: pl.String(),
    bytes: pl.Binary(),
    Decimal: pl.Decimal(38, 18),
    datetime: TIMESTAMP,
    date: pl.Date(),
    time: pl.Time(),
    timedelta: pl.Duration("us"),
}
_NESTED = (pl.List, pl.Array, pl.Struct, pl.Map)
_LISTS = (list, abc.Sequence, abc.Iterable, abc.Iterator, abc.Generator)


def dtype_of(declared: Any) -> pl.DataType:
    """A mapping of names to types, a TypedDict, a dataclass or a NamedTuple is a struct, and `[T]` is `list[T]`."""
    origin, members = typing.get_origin(declared), typing.get_args(declared)
    if _is_polars(declared):
        return engine_type(declared)
    if isinstance(declared, Mapping):
        return pl.Struct({name: dtype_of(member) for name, member in declared.items()})
    if isinstance(declared, list) and len(declared) == 1:
        return pl.List(dtype_of(declared[0]))
    if origin is typing.Annotated:
        return dtype_of(next(filter(_is_polars, members[1:]), members[0]))
    if origin in (typing.Union, UnionType) and len(members) == 2 and NoneType in members:
        return dtype_of(members[members[0] is NoneType])
    if origin in (typing.Required, typing.NotRequired):
        return dtype_of(members[0])
    if origin in _LISTS and members:
        return pl.List(dtype_of(members[0]))
    if origin in (dict, abc.Mapping) and len(members) == 2:
        return pl.Map(dtype_of(members[0]), dtype_of(members[1]))
    if isinstance(declared, type):
        if declared in _PLAIN:
            return _PLAIN[declared]
        if typing.is_typeddict(declared) or dataclasses.is_dataclass(declared) or hasattr(declared, "_fields"):
            return dtype_of(_hints(declared, declared.__name__))
    raise PipelineError(
        f"a field cannot have the type {declared!r}; use one such as int, str, datetime, list[str], "
        "a TypedDict, {'name': type, ...} or a Polars type"
    )


def annotated_result(function: Callable[..., Any]) -> Any:
    """None if it has no such annotation. Those of its parameters are not read, so they may name anything."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return function
    callee = unwrap(function if isroutine(function) or hasattr(function, "__wrapped__") else type(function).__call__)
    alone = SimpleNamespace(__annotations__={"return": getattr(callee, "__annotations__", {}).get("return")})
    result = _hints(alone, name_of(function), getattr(callee, "__globals__", {}))["return"]
    return None if result is NoneType else result


def _hints(owner: object, name: str, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner, namespace, include_extras=True)
    except (NameError, TypeError, SyntaxError) as error:
        raise PipelineError(f"the annotations of {name} cannot be read: {error}") from None


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def engine_type(dtype: Any) -> pl.DataType:
    """The nearest of the types that operators and formats know."""
    if dtype is pl.Decimal:
        return _PLAIN[Decimal]
    if dtype in (pl.Object, pl.Unknown, pl.Null) or any(dtype is bare for bare in _NESTED):
        raise PipelineError(f"a field cannot have the type {dtype}; give or cast to a definite one")
    match dtype := instance(dtype):
        case pl.Map():
            return pl.Map(engine_type(dtype.key), engine_type(dtype.value))
        case pl.List() | pl.Array():
            return pl.List(engine_type(dtype.inner))
        case pl.Struct():
            return pl.Struct({field.name: engine_type(field.dtype) for field in dtype.fields})
        case pl.Datetime():
            return TIMESTAMP if dtype.time_zone is None else INSTANT
        case pl.Duration():
            return _PLAIN[timedelta]
        case pl.Categorical() | pl.Enum():
            return pl.String()
    return pl.Int64() if dtype.is_unsigned_integer() or dtype == pl.Int128 else dtype


def fields_of(dtype: pl.DataType) -> dict[str, pl.DataType] | None:
    """None unless it is a struct."""
    return {field.name: instance(field.dtype) for field in dtype.fields} if isinstance(dtype, pl.Struct) else None


def _is_polars(declared: object) -> bool:
    return isinstance(declared, pl.DataType) or (isinstance(declared, type) and issubclass(declared, pl.DataType))
