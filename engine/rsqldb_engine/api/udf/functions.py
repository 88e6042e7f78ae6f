"""The three forms of user function: a Polars expression, a function of a batch, or a function of a record."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import iscoroutinefunction
from itertools import chain
from typing import Any

import polars as pl

from rsqldb_engine.api.errors import PipelineError, unknown
from rsqldb_engine.api.udf.calling import FAULTS, Called, call_batch, call_each, reason_for
from rsqldb_engine.api.udf.types import Fields, annotated_result, dtype_of, engine_type, name_of

Record = dict[str, Any]

_RESULT = "_result"
_RECORDS_AT_ONCE = 512


@dataclass(frozen=True)
class UserFunction:
    """A function with its result type, as `per_record` and `per_batch` make it."""

    call: Callable[..., Any]
    returns: Any = None
    batched: bool = False


Calculator = pl.Expr | UserFunction | Callable[[Record], Any]


def per_record(function: Callable[..., Any], returns: Any) -> UserFunction:
    """Give the type of a function's result, where it has no annotation for it, as a lambda has not."""
    return UserFunction(function, returns)


def per_batch(function: Callable[..., Any], returns: Any = None) -> UserFunction:
    """Have a function take many records at once, as a Polars frame. `returns` is the type of one record's result."""
    return UserFunction(function, returns, batched=True)


def as_function(given: object) -> UserFunction:
    function = given if isinstance(given, UserFunction) else UserFunction(given)  # type: ignore[arg-type]
    if not callable(function.call):
        raise PipelineError(f"a function is needed here, not a {type(function.call).__name__}")
    return function


def plain_function(given: object) -> UserFunction:
    """One that operators can call."""
    function = as_function(given)
    if iscoroutinefunction(function.call):
        raise PipelineError(f"{name_of(function.call)} is async, which only a function of for_each may be")
    return function


def result_type(function: UserFunction, *others: UserFunction) -> pl.DataType:
    """That of the first function which declares one."""
    for each in (function, *others):
        declared = annotated_result(each.call) if each.returns is None else each.returns
        if all(declared is not vague for vague in (None, pl.Series, pl.DataFrame)):
            return dtype_of(declared)
    remedy = "use per_batch" if function.batched else "annotate it, or use per_record"
    raise PipelineError(
        f"the type that {name_of(function.call)} returns is not known; {remedy}(function, returns=TYPE)"
    )


@dataclass(frozen=True)
class Calculation:
    """A value for each record of a frame whose columns have the user's names."""

    dtype: pl.DataType
    of: Callable[[pl.DataFrame], Called]
    given: object
    """What the user gave."""


def calculation(given: Calculator | str, fields: Fields) -> Calculation:
    """Text names a field."""
    if isinstance(given, str):
        if given not in fields:
            raise unknown("field", given, fields)
        return Calculation(fields[given], lambda frame: Called(frame.get_column(given), {}), given)
    if isinstance(given, pl.Expr):
        return _of_expression(given, fields)
    function = plain_function(given)
    return _of_function(function, result_type(function), function)


def condition(given: Calculator, fields: Fields) -> Calculation:
    if isinstance(given, str | pl.Expr):
        test = calculation(given, fields)
        if test.dtype != pl.Boolean:
            raise PipelineError(f"a condition must be true or false, but {given} is of type {test.dtype}")
        return test
    function = plain_function(given)
    call = function.call
    return _of_function(function if function.batched else UserFunction(lambda r: bool(call(r))), pl.Boolean(), function)


def records_of(frame: pl.DataFrame) -> Iterator[Record]:
    """A few at a time, so that they stay in the processor's cache. It is several times as fast as `iter_rows`."""
    structs, starts = frame.to_struct(), range(0, frame.height, _RECORDS_AT_ONCE)
    return chain.from_iterable(structs.slice(start, _RECORDS_AT_ONCE).to_list() for start in starts)


def shown(rows: pl.DataFrame, labels: Mapping[str, str]) -> pl.DataFrame:
    """A batch as the user's function sees it."""
    return pl.DataFrame([rows.get_column(column).alias(name) for column, name in labels.items()])


def _of_function(function: UserFunction, dtype: pl.DataType, given: UserFunction) -> Calculation:
    if function.batched:
        return Calculation(dtype, lambda frame: call_batch(function.call, frame, dtype), given)
    return Calculation(dtype, lambda frame: call_each(function.call, records_of(frame), dtype), given)


def _of_expression(expression: pl.Expr, fields: Fields) -> Calculation:
    if expression.meta.has_multiple_outputs():
        raise PipelineError(f"{expression} stands for several fields; give an expression for each")
    named = expression.alias(_RESULT)

    def compute(frame: pl.DataFrame) -> pl.Series:
        return frame.with_columns(named).get_column(_RESULT)

    try:
        dtype = engine_type(compute(pl.DataFrame(schema=fields)).dtype)
        is_row_by_row = _is_row_by_row(expression, fields)
    except pl.exceptions.ColumnNotFoundError:
        missing = (name for name in expression.meta.root_names() if name not in fields)
        raise unknown("field", next(missing, expression), fields) from None
    except PipelineError:
        raise
    except FAULTS as error:
        raise PipelineError(f"{expression} cannot be computed: {reason_for(error)}") from None
    if not is_row_by_row:
        raise PipelineError(
            f"{expression} does not work on one record at a time, so its result would depend on the batch; "
            "use key_by(...).aggregate(...) or process(...) to combine records, and a list for constants"
        )
    return Calculation(dtype, lambda frame: call_batch(compute, frame, dtype), expression)


def _is_row_by_row(expression: pl.Expr, fields: Fields) -> bool:
    """Polars counts a scalar as separable, which only a constant is."""
    meta = expression.meta
    if meta.is_scalar(schema=fields):
        return not meta.root_names() and '"Len"' not in meta.serialize(format="json")
    return meta.is_row_separable(schema=fields) and meta.is_length_preserving(schema=fields)
