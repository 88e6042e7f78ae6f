"""Functions that only the planner calls."""

import polars as pl

from rsqldb.common import types
from rsqldb.sql.functions.algorithms import times
from rsqldb.sql.functions.compiler import CHAIN, PREVIOUS, PYTHON, VOLATILE_PYTHON
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, register

register(f"{CHAIN}(pieces ANY...) T", "The last piece's value.", __name__, strict=False, internal=True)
register(f"{PREVIOUS}() T", "The value of the piece before, in a chain.", __name__, strict=False, internal=True)
register(f"{PYTHON}() T", "A user's function.", __name__, strict=False, internal=True)
register(
    f"{VOLATILE_PYTHON}() T", "One that is not deterministic.", __name__, strict=False, volatile=True, internal=True
)


@function("try(value ANY) value", "NULL where the value fails.", internal=True)
def _try(context: KernelContext, value: pl.Expr) -> pl.Expr:
    return context.absorb_failures(0, value)


@function("from_epoch_millis(millis INTEGER) TIMESTAMP", "A time from milliseconds since 1970.", internal=True)
def _from_epoch_millis(context: KernelContext, millis: pl.Expr) -> pl.Expr:
    return times.from_micros(times.in_range(context, millis, tick_us=1000), types.TIMESTAMP)


@function("epoch_millis(time TIMEPOINT) BIGINT", "Milliseconds since 1970.", internal=True)
def _epoch_millis(context: KernelContext, time: pl.Expr) -> pl.Expr:
    return times.micros(time, context.types[0]) // 1000


@function("epoch_micros(time TIMEPOINT) BIGINT", "Microseconds since 1970.", internal=True)
def _epoch_micros(context: KernelContext, time: pl.Expr) -> pl.Expr:
    return times.micros(time, context.types[0])


@function("single_row(count INTEGER, value ANY) value", "A scalar subquery's value.", strict=False, internal=True)
def _single_row(context: KernelContext, count: pl.Expr, value: pl.Expr) -> pl.Expr:
    context.fail(count > 1, "a scalar subquery gave more than one row")
    return value


@function("copies(count INTEGER) ARRAY<BIGINT>", "An array of that many elements.", internal=True)
def _copies(_: KernelContext, count: pl.Expr) -> pl.Expr:
    return pl.int_ranges(0, count.clip(0), dtype=pl.Int64)


@function("require(value ANY, message STRING) value", "Fails where the value is NULL.", strict=False, internal=True)
def _require(context: KernelContext, value: pl.Expr, message: pl.Expr) -> pl.Expr:
    context.fail(value.is_null(), message)
    return value
