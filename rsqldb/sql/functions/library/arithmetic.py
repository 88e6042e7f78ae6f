"""Arithmetic

Overflow and division by zero fail the row. Text in arithmetic is read as DOUBLE. DECIMAL results have Flink's types,
except that a sum keeps its whole fraction, and a product keeps up to 18 digits of it if one factor has at most 10
whole digits. A product of two wider factors gives up all but 6, as in Flink.
"""

import operator
from collections.abc import Callable

import numpy as np
import polars as pl

from rsqldb.common import types
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType, TypeKind
from rsqldb.sql.functions.algorithms import decimals, floats, times
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.coercion import as_decimal, common_type
from rsqldb.sql.functions.folding import fold
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.literals import INTEGER_BITS, integer_range
from rsqldb.sql.functions.registry import function
from rsqldb.sql.ir.expressions import Call, Expression, Literal
from rsqldb_engine.core.zones import DAY_US

_POINTS = (TypeKind.DATE, TypeKind.TIME, TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)


def _numbers(request: TypeContext, a: Expression, b: Expression) -> Expression:
    given = [types.DOUBLE if side.type == types.STRING else side.type for side in (a, b)]
    common = common_type(*given)
    if common is None or not (common.is_numeric or common == types.NULL):
        raise request.mismatch(a.type, b.type)
    common = types.INT if common == types.NULL else common
    name = request.function.name
    if common.kind != TypeKind.DECIMAL or name == "mod" or types.NULL in given:
        return request.typed(common, request.cast(a, common), request.cast(b, common))
    left, right = map(as_decimal, given)
    if name in ("+", "-"):
        result = decimals.sum_type(left, right)
        left, right = (_at_scale(side, result.scale) for side in (left, right))
    else:
        result = decimals.product_type(left, right) if name == "*" else decimals.quotient_type(left, right)
    return request.typed(result, request.cast(a, left), request.cast(b, right))


def _at_scale(type_: SqlType, scale: int) -> SqlType:
    return types.decimal(min(type_.precision - type_.scale + scale, MAX_DECIMAL_DIGITS), scale)


def _addition(request: TypeContext, a: Expression, b: Expression) -> Expression:
    subtracts = request.function.name == "-"
    if not subtracts and a.type.kind not in _POINTS and (b.type.kind in _POINTS or a.type.is_interval):
        a, b = b, a
    if a.type.is_interval or b.type.is_interval:
        if (common := common_type(a.type, b.type)) is not None:
            return request.typed(common, request.cast(a, common), request.cast(b, common))
        return _shift(request, request.cast(a, types.TIMESTAMP) if a.type == types.STRING else a, fold(b))
    if a.type == types.DATE and b.type.is_integer:
        return _shift(request, a, fold(request.call("*", Literal(DAY_US, types.INTERVAL), b)))
    if subtracts and a.type.kind in _POINTS:
        a, b = request.unify(a, b)
        return request.typed(types.BIGINT if a.type == types.DATE else types.INTERVAL, a, b)
    return _numbers(request, a, b)


def _shift(request: TypeContext, time: Expression, interval: Expression) -> Expression:
    if time.type.kind not in _POINTS or (time.type, interval.type) == (types.TIME, types.MONTHS):
        raise request.mismatch(time.type, interval.type)
    if (time.type, interval.type) == (types.TIMESTAMP_LTZ, types.MONTHS):
        return request.cast(_shift(request, request.cast(time, types.TIMESTAMP), interval), time.type)
    if time.type == types.DATE and interval.type == types.INTERVAL and not _is_whole_days(interval):
        time = request.cast(time, types.TIMESTAMP)
    return request.typed(time.type, time, interval)


def _is_whole_days(interval: Expression) -> bool:
    if isinstance(interval, Call) and interval.function == "*":
        return _is_whole_days(interval.arguments[0]) and interval.arguments[1].type.is_integer
    return isinstance(interval, Literal) and int(interval.value or 0) % DAY_US == 0


def _scaling(request: TypeContext, a: Expression, b: Expression) -> Expression:
    if request.function.name == "*" and b.type.is_interval:
        a, b = b, a
    if a.type.is_interval and (b.type.is_numeric or b.type == types.NULL):
        return request.typed(a.type, a, request.cast(b, types.BIGINT if b.type.is_integer else types.DOUBLE))
    return _numbers(request, a, b)


def _overflow(context: KernelContext, a: pl.Expr, b: pl.Expr) -> tuple[str | pl.Expr, ...]:
    if context.type.is_interval:
        return ("overflow: the interval is too long",)
    return "overflow: ", a, f" {context.call.function} ", b, f" does not fit in {context.type}"


def _storage(type_: SqlType) -> SqlType:
    """The integer type that holds an interval; any other type itself."""
    return {types.INTERVAL: types.BIGINT, types.MONTHS: types.INT}.get(type_, type_)


def _sum(context: KernelContext, a: pl.Expr, b: pl.Expr, sign: int) -> pl.Expr:
    combine: Callable[[pl.Expr, pl.Expr], pl.Expr] = operator.add if sign > 0 else operator.sub
    left, right = context.types
    if context.type.is_float:
        return combine(a, b)
    if context.type.kind == TypeKind.DECIMAL:
        length = max(left.precision, right.precision) + 1
        return decimals.as_result(context, combine(a.to_physical(), b.to_physical()), length, *_overflow(context, a, b))
    if left.kind in _POINTS:
        return _shifted(context, a, b, sign) if right.is_interval else _difference(context, a, b)
    a, b = a.to_physical(), b.to_physical()
    result, limits = combine(a, b), integer_range(_storage(context.type))
    if (constant := context.constant(1)) is None:
        context.fail(((a ^ result) & (b ^ (result if sign > 0 else a))) < 0, *_overflow(context, a, b))
    elif step := constant * sign:
        context.fail(a > limits[-1] - step if step > 0 else a < limits[0] - step, *_overflow(context, a, b))
    return result.cast(context.type.dtype)


def _shifted(context: KernelContext, time: pl.Expr, interval: pl.Expr, sign: int) -> pl.Expr:
    time_us, amount = times.micros(time, context.type), interval.to_physical().cast(pl.Int64)
    if context.type == types.TIME:
        return times.from_micros(time_us + amount % DAY_US * sign, context.type)
    if context.types[1] == types.MONTHS:
        moved_us = times.add_months(time_us, sign * (amount if context.constant(1) is None else context.constant(1)))
    else:
        moved_us = time_us + amount.clip(-(2**62), 2**62) * sign
    return times.from_micros(times.in_range(context, moved_us), context.type)


def _difference(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    length_us = times.micros(a, context.types[0]) - times.micros(b, context.types[1])
    return length_us // DAY_US if context.type == types.BIGINT else length_us.cast(context.type.dtype)


@function(
    "+(a ANY, b ANY) T",
    "The sum of numbers or intervals; a time moved on by an interval, or a date by days.",
    rule=_addition,
    syntax="a + b",
)
def _add(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return _sum(context, a, b, 1)


@function(
    "-(a ANY, b ANY) T",
    "The difference. That of two timestamps is an interval; that of two dates, a number of days.",
    rule=_addition,
    syntax="a - b",
)
def _subtract(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return _sum(context, a, b, -1)


def _as_interval(context: KernelContext, amount: pl.Expr) -> pl.Expr:
    whole = amount.cast(_storage(context.type).dtype, strict=False)
    context.fail(whole.is_null() & amount.is_not_null(), *_overflow(context, amount, amount))
    return whole.cast(context.type.dtype)


@function("*(a ANY, b ANY) T", "The product of numbers, or of an interval and a number.", rule=_scaling, syntax="a * b")
def _multiply(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    if context.type.is_float:
        return a * b
    if context.type.kind == TypeKind.DECIMAL:
        return decimals.multiply(context, a, b, *_overflow(context, a, b))
    if context.type.is_interval:
        exact = context.types[1].is_integer
        return _as_interval(context, decimals.digits_of(a) * b if exact else (a.to_physical() * b).round())
    limits = integer_range(context.type)
    value, factor = (a, context.constant(1)) if context.constant(0) is None else (b, context.constant(0))
    if factor is None or factor < 0:
        # A product that wraps is off by at least 2^bits, which dwarfs the error of the estimate.
        error = a.cast(pl.Float64) * b.cast(pl.Float64) - (a * b).cast(pl.Float64)
        context.fail(error.abs() > 2.0 ** (INTEGER_BITS[context.type.kind] - 1), *_overflow(context, a, b))
    elif factor > 1:
        context.fail(~value.is_between(-(-limits[0] // factor), limits[-1] // factor), *_overflow(context, a, b))
    return a * b


def _refuse_zero(context: KernelContext, a: pl.Expr, b: pl.Expr) -> None:
    if context.constant(1) is None or float(context.constant(1)) == 0:
        context.fail((b.to_physical() == 0) & a.is_not_null(), "division by zero")


@function("/(a ANY, b ANY) T", "The quotient. That of integers is rounded toward zero.", rule=_scaling, syntax="a / b")
def _divide(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    _refuse_zero(context, a, b)
    if context.type.is_float:
        return floats.quotient(a, b, context.type.dtype)
    if context.type.kind == TypeKind.DECIMAL:
        return decimals.divide(context, a, b, *_overflow(context, a, b))
    if context.type.is_interval:
        exact = context.types[1].is_integer
        return _as_interval(
            context, decimals.digits_of(a).truncdiv(b) if exact else floats.quotient(a.to_physical(), b).round()
        )
    if context.constant(1) in (None, -1):
        context.fail((a == integer_range(context.type)[0]) & (b == -1), *_overflow(context, a, b))
    return a.truncdiv(b)


@function("MOD(a ANY, b ANY) T", "The remainder, with the sign of a. Also written `a % b`.", rule=_numbers)
def _modulo(context: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    _refuse_zero(context, a, b)
    if context.type.is_float:
        return floats.by_numpy(np.fmod, a, b, dtype=context.type.dtype)
    remainder = a.to_physical() - a.to_physical().truncdiv(b.to_physical()) * b.to_physical()
    return remainder if context.type.is_integer else remainder.reinterpret(dtype=context.type.dtype)


def _signed(request: TypeContext, value: Expression) -> Expression:
    if not (value.type.is_numeric or value.type.is_interval):
        if value.type not in (types.STRING, types.NULL):
            raise request.mismatch(value.type)
        value = request.cast(value, types.DOUBLE)
    return request.typed(value.type, value)


def _refuse_lowest(context: KernelContext, value: pl.Expr) -> None:
    if (storage := _storage(context.type)).is_integer:
        lowest = integer_range(storage)[0]
        context.fail(value.to_physical() == lowest, f"overflow: {-lowest} does not fit in {context.type}")


@function("negate(a ANY) a", "A number or an interval with the other sign.", rule=_signed, syntax="-a")
def _negate(context: KernelContext, value: pl.Expr) -> pl.Expr:
    _refuse_lowest(context, value)
    return -value


@function("ABS(a ANY) a", "A number or an interval without its sign.", rule=_signed)
def _abs(context: KernelContext, value: pl.Expr) -> pl.Expr:
    _refuse_lowest(context, value)
    return value.abs()
