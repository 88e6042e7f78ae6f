"""A digest of what a pipeline does, the same in every process that runs the same program."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import polars as pl

from rsqldb_engine.api.udf.functions import UserFunction

_CONSTANTS = (type(None), bool, int, float, str, bytes, Decimal, date, time, timedelta, Enum, pl.DataType, type(...))

_first_contents: dict[int, tuple[object, str]] = {}
"""By id, each container with the digest that it first had, as a function may use it for a cache or a tally."""


def digest(described: object) -> str:
    """It covers a function's code and defaults, and the data and the functions of its module that it names.

    Comments and line numbers do not count. Nor do the attributes of objects other than dataclasses.
    """
    return hashlib.sha256("\0".join(_parts(described, set())).encode(errors="backslashreplace")).hexdigest()


def _parts(value: object, seen: set[FunctionType]) -> Iterator[str]:
    match value:
        case pl.Expr():
            yield _expression(value)
        case UserFunction():
            yield from _parts((value.call, value.batched), seen)
        case partial():
            arguments = (*value.args, *value.keywords.values())
            yield from _parts((value.func, list(value.keywords), *map(_as_found, arguments)), seen)
        case MethodType():
            yield from _parts((value.__func__, _as_found(value.__self__)), seen)
        case FunctionType():
            if value not in seen:
                seen.add(value)
                yield from _parts((value.__code__, _surroundings(value)), seen)
        case CodeType():
            yield from _parts((value.co_code, value.co_consts, value.co_names, value.co_exceptiontable), seen)
        case dict():
            yield from _parts(list(value.items()), seen)
        case frozenset():
            yield from sorted(map(digest, value))
        case list() | tuple():
            yield f"({len(value)}"
            for member in value:
                yield from _parts(member, seen)
        case _ if isinstance(value, _CONSTANTS):
            yield repr(value)
        case _:
            yield getattr(value, "__qualname__", type(value).__qualname__)
            if callable(value) and isinstance(type(value).__call__, FunctionType):
                yield from _parts((type(value).__call__, _as_found(value)), seen)


def _expression(expression: pl.Expr) -> str:
    """Its text leaves out some arguments, but one that holds a Python function has no other stable form."""
    text = str(expression)
    return text if "python_udf" in text else expression.meta.serialize(format="json")


def _surroundings(function: FunctionType) -> list[object]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            cells.append(cell.cell_contents)
    named = [function.__globals__.get(name) for name in _names(function.__code__)]
    own = [each for each in named if not isinstance(each, FunctionType) or each.__module__ == function.__module__]
    return list(map(_as_found, (*defaults, *cells, *own)))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _as_found(value: object) -> object:
    """What counts of a value that a function names."""
    if isinstance(value, tuple):
        return tuple(map(_as_found, value))
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, list | set | dict) or (is_dataclass(value) and not isinstance(value, type)):
        if id(value) not in _first_contents:
            _first_contents[id(value)] = value, ""  # It may hold itself.
            _first_contents[id(value)] = value, digest(_contents(value))
        return _first_contents[id(value)][1]
    return value if isinstance(value, (*_CONSTANTS, frozenset, FunctionType, partial, pl.Expr)) else None


def _contents(value: Any) -> object:
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, dict):
        return sorted(digest((key, _as_found(member))) for key, member in list(value.items()))
    members = value if isinstance(value, list) else [getattr(value, field.name, None) for field in fields(value)]
    return list(map(_as_found, members))
