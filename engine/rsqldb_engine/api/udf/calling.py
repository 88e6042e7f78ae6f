"""Calling a user's function on a batch, so that a record for which it raises fails alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine.api.udf.columns import column_of
from rsqldb_engine.api.udf.types import engine_type
from rsqldb_engine.core.arrays import Mask

FAULTS = (Exception, pl.exceptions.PanicException)


@dataclass(frozen=True)
class Called:
    """A function's results for a batch, and the rows for which it failed."""

    values: pl.Series
    """One for each row; null where it failed."""
    errors: dict[int, str]
    """The reason for each row that failed, by its index."""

    @property
    def failed(self) -> Mask:
        failed = np.zeros(len(self.values), np.bool_)
        failed[list(self.errors)] = True
        return failed

    @property
    def reasons(self) -> pl.Series:
        """For the failed rows, in their order."""
        return pl.Series([self.errors[place] for place in sorted(self.errors)], dtype=pl.String)


def reason_for(fault: BaseException) -> str:
    """Polars adds the failed expression after a blank line."""
    text = str(fault).split("\n\n")[0].strip().encode(errors="backslashreplace").decode()
    return f"{type(fault).__name__}: {text}" if text else type(fault).__name__


def call_each(function: Callable[[Any], Any], arguments: Iterable[Any], dtype: pl.DataType) -> Called:
    """Call it once with each argument. Where the type is a list, it may be a generator."""
    values: list[Any] = []
    errors = {}
    gives_lists = isinstance(dtype, pl.List)
    for argument in arguments:
        try:
            values.append(listed(function(argument)) if gives_lists else function(argument))
        except FAULTS as error:
            errors[len(values)] = reason_for(error)
            values.append(None)
    converted = convert(values, dtype)
    return Called(converted.values, errors | converted.errors)


def listed(result: Any) -> Any:
    """Run a generator. Text and records can be iterated too, but are no lists."""
    is_lazy = type(result) is not list and isinstance(result, Iterable) and not isinstance(result, str | bytes | dict)
    return list(result) if is_lazy else result


def call_batch(function: Callable[[pl.DataFrame], Any], frame: pl.DataFrame, dtype: pl.DataType) -> Called:
    """Call it with the frame, for a value a row. Where it raises, call it with each half, down to single rows."""

    def attempt(start: int, count: int) -> pl.Series:
        values = _as_column(function(frame.slice(start, count)), dtype)
        if len(values) != count:
            raise ValueError(f"the function gave {len(values)} values for {count} records")
        return values

    return _gathered(attempt, frame.height, dtype)


def convert(values: Sequence[Any], dtype: pl.DataType) -> Called:
    """A value that does not fit the type fails."""
    return _gathered(lambda start, count: column_of(values[start : start + count], dtype), len(values), dtype)


def bisect(attempt: Callable[[int, int], object], count: int, start: int = 0) -> dict[int, str]:
    """Try `attempt(start, count)`, and where it raises, each half in order. Gives the places that raise alone."""
    try:
        attempt(start, count)
        return {}
    except FAULTS as error:
        if count <= 1:
            return {start: reason_for(error)}
    half = count // 2
    return bisect(attempt, half, start) | bisect(attempt, count - half, start + half)


def _gathered(attempt: Callable[[int, int], pl.Series], count: int, dtype: pl.DataType) -> Called:
    if not count:
        return Called(pl.Series(dtype=dtype), {})
    parts: dict[int, pl.Series] = {}
    errors = bisect(lambda start, length: parts.setdefault(start, attempt(start, length)), count)
    if len(parts) == 1 and not errors:
        return Called(parts[0], {})
    parts |= dict.fromkeys(errors, pl.Series(dtype=dtype).extend_constant(None, 1))
    return Called(pl.concat([parts[start] for start in sorted(parts)], rechunk=True), errors)


def _as_column(result: Any, dtype: pl.DataType) -> pl.Series:
    if isinstance(result, list | tuple):
        return column_of(result, dtype)
    if isinstance(dtype, pl.Struct) and not isinstance(result, pl.Series):
        frame = result if isinstance(result, pl.DataFrame) else pl.DataFrame(result)
        return pl.DataFrame(
            [_as_column(frame[f.name], engine_type(f.dtype)).alias(f.name) for f in dtype.fields]
        ).to_struct()
    if not hasattr(result, "__len__") or isinstance(result, str | pl.DataFrame):
        raise TypeError(f"the function gave {type(result).__name__}, not a column with a value for each record")
    column = result if isinstance(result, pl.Series) else pl.Series(result)
    if column.dtype == dtype:
        return column
    exact = (
        column.dtype == pl.Null
        or engine_type(column.dtype) == dtype
        or (column.dtype.is_integer() and dtype.is_numeric())
    )
    return column.cast(dtype) if exact else column_of(column.to_list(), dtype)
