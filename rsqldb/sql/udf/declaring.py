"""Derives the SQL declaration of a Python function or class: its kind, its parameters and its result."""

import inspect
from decimal import Decimal
from typing import Any

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.sql.ir.expressions import PythonFunction, PythonKind, PythonParameter
from rsqldb.sql.udf import annotations as hints
from rsqldb.sql.udf.decorators import is_deterministic

ANY_DECIMAL = types.decimal(0, 0)
"""A parameter that takes each exact number with the digits that it has."""

_AGGREGATE_METHODS = ("add", "merge", "result")
_EMPTY = inspect.Signature.empty


def declare(name: str, code: Any) -> PythonFunction:
    try:
        kind, parameters, result = _aggregate(code) if inspect.isclass(code) else _function(code)
    except SqlError as error:
        raise SqlError(f"{name} cannot be a SQL function: {error.reason}") from None
    return PythonFunction(name, kind, parameters, result, is_deterministic(code), code=code)


def usage(function: PythonFunction) -> str:
    def shown(parameter: PythonParameter) -> str:
        type_ = "DECIMAL" if parameter.type == ANY_DECIMAL else parameter.type or "ANY"
        text = f"{parameter.name} {type_}"
        return f"{text}, ..." if parameter.repeats else f"[{text}]" if parameter.optional else text

    result = f"TABLE<{function.result.members[0]}>" if function.kind == "table" else function.result
    return f"{function.name.upper()}({', '.join(map(shown, function.parameters))}) {result}"


def _function(code: Any) -> tuple[PythonKind, tuple[PythonParameter, ...], SqlType]:
    signature = _signature(code)
    returned, given = signature.return_annotation, list(signature.parameters.values())
    parameters, by_batch = _parameters(given), [hints.is_series(each.annotation) for each in _positional(given)]
    if hints.is_series(returned) or any(by_batch):
        if not (hints.is_series(returned) and by_batch and all(by_batch) and not parameters[0].optional):
            raise SqlError("a function over batches takes a Series for each argument, and gives one")
        return "batch", parameters, _result(returned)
    if (element := hints.yielded(returned)) is not None:
        return "table", parameters, types.array_of(_result(element))
    return "row", parameters, _result(returned)


def _aggregate(code: Any) -> tuple[PythonKind, tuple[PythonParameter, ...], SqlType]:
    if missing := [name for name in _AGGREGATE_METHODS if not callable(getattr(code, name, None))]:
        raise SqlError(f"a class is an aggregate, and needs the methods add, merge and result; it lacks {missing[0]}")
    try:
        inspect.signature(code).bind()
    except TypeError:
        raise SqlError("an aggregate is made with no arguments, so its fields need defaults") from None
    _, *given = _signature(code.add).parameters.values()
    return "aggregate", _parameters(given), _result(_signature(code.result).return_annotation)


def _signature(code: Any) -> inspect.Signature:
    if not callable(code):
        raise SqlError(f"it is a {type(code).__name__}, which cannot be called")
    if inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code):
        raise SqlError("it is async")
    try:
        return inspect.signature(code, eval_str=True)
    except Exception as error:
        raise SqlError(f"its annotations cannot be read: {error}") from None


def _positional(given: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [each for each in given if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]


def _parameters(given: list[inspect.Parameter]) -> tuple[PythonParameter, ...]:
    for each in given:
        if each.kind == each.KEYWORD_ONLY and each.default is _EMPTY:
            raise SqlError(f"SQL passes arguments by place, so {each.name} needs a default")
    return tuple(map(_parameter, _positional(given)))


def _parameter(given: inspect.Parameter) -> PythonParameter:
    hint, repeats = given.annotation, given.kind == given.VAR_POSITIONAL
    type_: SqlType | None = None
    if hints.without_none(hint) is Decimal:
        type_ = ANY_DECIMAL
    elif hints.without_none(hint) not in (_EMPTY, Any, object, pl.Series):
        type_ = _type_of(f"its parameter {given.name}", hint, is_argument=True)
    takes_null = hints.allows_none(hint) or hints.is_series(hint)
    return PythonParameter(given.name, type_, takes_null, repeats or given.default is not _EMPTY, repeats)


def _result(hint: Any) -> SqlType:
    if hint is _EMPTY:
        raise SqlError("its result needs an annotation, such as -> str")
    return _type_of("its result", hint, is_argument=False)


def _type_of(what: str, hint: Any, *, is_argument: bool) -> SqlType:
    try:
        return hints.sql_type(hint, is_argument=is_argument)
    except (SqlError, NameError) as error:
        raise SqlError(f"for {what}, {getattr(error, 'reason', error)}") from None
