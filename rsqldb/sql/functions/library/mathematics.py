"""Mathematics

Outside its domain a function gives NaN or an infinity, as in Flink.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from rsqldb.common import types
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType, TypeKind
from rsqldb.sql.functions.algorithms import decimals, floats
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.coercion import as_decimal
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, register, shorthand
from rsqldb.sql.ir.expressions import Expression, Literal

_EXACT_FLOATS = 2.0**52
_LARGEST_POWER = 308


def _rounded_type(given: SqlType, places: Expression) -> SqlType:
    if given.kind != TypeKind.DECIMAL:
        return given
    scale = min(max(int(places.value or 0), 0), given.scale) if isinstance(places, Literal) else given.scale
    return types.decimal(min(given.precision - given.scale + scale + 1, MAX_DECIMAL_DIGITS), scale)


def _rounding(request: TypeContext, value: Expression, places: Expression) -> Expression:
    return request.typed(_rounded_type(value.type, places), value, places)


def _at_places(context: KernelContext, value: pl.Expr, *, rounds: bool) -> pl.Expr:
    places, given = context.constant(1), as_decimal(context.types[0])
    if given.is_float:
        return _float_at_places(context, value, max(-_LARGEST_POWER, min(places, _LARGEST_POWER)), rounds)
    places = max(-MAX_DECIMAL_DIGITS - 1, min(places, given.scale))
    if context.type.is_integer and places == 0:
        return value
    digits = decimals.shortened(decimals.digits_of(value), given.scale - places, rounds=rounds)
    digits *= decimals.power(min(context.type.scale - places, MAX_DECIMAL_DIGITS))
    reason = ("overflow: ", value, f" rounded does not fit in {context.type}")
    if not context.type.is_integer:
        return decimals.as_result(context, digits, given.precision - given.scale + context.type.scale + rounds, *reason)
    whole = context.keep(digits.cast(context.type.dtype, strict=False))
    context.fail(whole.is_null() & value.is_not_null(), *reason)
    return whole


def _float_at_places(context: KernelContext, value: pl.Expr, places: int, rounds: bool) -> pl.Expr:
    """Goes by the number as it is written: 1.005 is a half, although the nearest float lies just below it."""
    size = context.keep(value.abs().cast(pl.Float64))
    factor = pl.lit(10.0 ** abs(places), pl.Float64)

    def unscaled(count: pl.Expr) -> pl.Expr:
        return (floats.quotient(count, factor) if places > 0 else count * factor).cast(context.type.dtype)

    scaled = context.keep(size * factor if places >= 0 else floats.quotient(size, factor))
    if rounds:
        count = scaled.floor() + (size >= unscaled(scaled.floor() + 0.5)).cast(pl.Float64)
    else:
        count = scaled.round() - (size < unscaled(scaled.round())).cast(pl.Float64)
    exact_below = _EXACT_FLOATS if context.type == types.DOUBLE else 2.0**23
    magnitude = context.keep(unscaled(count))
    rounded = pl.when(value < 0, magnitude > 0).then(-magnitude).otherwise(magnitude)
    return pl.when(scaled < exact_below).then(rounded).otherwise(value)


@function(
    "ROUND(x NUMBER, places INTEGER = 0) x",
    "Rounded to that many decimal places, halves away from zero.",
    rule=_rounding,
    per_value=("places",),
)
def _round(context: KernelContext, value: pl.Expr, _: pl.Expr) -> pl.Expr:
    return _at_places(context, value, rounds=True)


@function(
    "TRUNCATE(x NUMBER, places INTEGER = 0) x",
    "Cut off after that many decimal places.",
    rule=_rounding,
    per_value=("places",),
    aliases=("TRUNC",),
)
def _truncate(context: KernelContext, value: pl.Expr, _: pl.Expr) -> pl.Expr:
    return _at_places(context, value, rounds=False)


def _whole(request: TypeContext, value: Expression) -> Expression:
    return value if value.type.is_integer else request.typed(_rounded_type(value.type, Literal(0, types.INT)), value)


@function("FLOOR(x NUMBER) x", "The greatest whole number that is not above x.", rule=_whole)
def _floor(context: KernelContext, value: pl.Expr) -> pl.Expr:
    if context.type.is_float:
        return value.floor()
    return (value.to_physical() // decimals.power(context.types[0].scale)).reinterpret(dtype=context.type.dtype)


@function("CEIL(x NUMBER) x", "The least whole number that is not below x.", rule=_whole, aliases=("CEILING",))
def _ceil(context: KernelContext, value: pl.Expr) -> pl.Expr:
    return value.ceil() if context.type.is_float else -_floor(context, -value)


def _sign_type(request: TypeContext, value: Expression) -> Expression:
    return request.typed(types.INT if value.type.kind == TypeKind.DECIMAL else value.type, value)


@function("SIGN(x NUMBER) x", "-1, 0 or 1.", rule=_sign_type)
def _sign(context: KernelContext, value: pl.Expr) -> pl.Expr:
    return value.to_physical().sign().cast(context.type.dtype)


def _apply(method: Callable[[pl.Expr], pl.Expr], _: KernelContext, x: pl.Expr) -> pl.Expr:
    return method(x)


for _name, _method, _doc in (
    ("SQRT", pl.Expr.sqrt, "The square root."),
    ("CBRT", pl.Expr.cbrt, "The cube root."),
    ("EXP", pl.Expr.exp, "e to the power of x."),
    ("LN", pl.Expr.log, "The natural logarithm."),
    ("LOG10", partial(floats.by_numpy, np.log10), "The logarithm to base 10."),
    ("LOG2", partial(floats.by_numpy, np.log2), "The logarithm to base 2."),
    ("SIN", pl.Expr.sin, "The sine of an angle in radians."),
    ("COS", pl.Expr.cos, "The cosine."),
    ("TAN", pl.Expr.tan, "The tangent."),
    ("COT", pl.Expr.cot, "The cotangent."),
    ("ASIN", pl.Expr.arcsin, "The arc sine."),
    ("ACOS", pl.Expr.arccos, "The arc cosine."),
    ("ATAN", pl.Expr.arctan, "The arc tangent."),
    ("SINH", pl.Expr.sinh, "The hyperbolic sine."),
    ("COSH", pl.Expr.cosh, "The hyperbolic cosine."),
    ("TANH", pl.Expr.tanh, "The hyperbolic tangent."),
    ("DEGREES", pl.Expr.degrees, "Radians as degrees."),
    ("RADIANS", pl.Expr.radians, "Degrees as radians."),
):
    register(f"{_name}(x DOUBLE) DOUBLE", _doc, __name__, kernel=partial(_apply, _method))


@function("ATAN2(y DOUBLE, x DOUBLE) DOUBLE", "The angle of the point (x, y).")
def _atan2(_: KernelContext, y: pl.Expr, x: pl.Expr) -> pl.Expr:
    return pl.arctan2(y, x)


@function("POWER(x DOUBLE, y DOUBLE) DOUBLE", "x to the power of y.", aliases=("POW",))
def _power(_: KernelContext, x: pl.Expr, y: pl.Expr) -> pl.Expr:
    return floats.by_numpy(np.power, x, y)


@function("LOG(a DOUBLE, b DOUBLE?) DOUBLE", "The logarithm of b to base a; of one argument, the natural logarithm.")
def _log(_: KernelContext, a: pl.Expr, b: pl.Expr | None = None) -> pl.Expr:
    return a.log() if b is None else floats.quotient(b.log(), a.log())


@function("ISNAN(x DOUBLE) BOOLEAN", "Whether it is NaN.", aliases=("IS_NAN",))
def _is_nan(_: KernelContext, x: pl.Expr) -> pl.Expr:
    return x.is_nan()


@shorthand("PI() DOUBLE", "3.14159...")
def _pi(_: TypeContext) -> Expression:
    return Literal(math.pi, types.DOUBLE)


@shorthand("E() DOUBLE", "2.71828...")
def _e(_: TypeContext) -> Expression:
    return Literal(math.e, types.DOUBLE)


@function("RAND() DOUBLE", "A random number from 0 up to, but not including, 1.", volatile=True)
def _rand(context: KernelContext) -> pl.Expr:
    return (context.random_bits() // 2**11).cast(pl.Float64) * 2.0**-53


@function(
    "RAND_INTEGER(bound INTEGER) INT",
    "A random whole number from 0 up to, but not including, the bound.",
    volatile=True,
)
def _rand_integer(context: KernelContext, bound: pl.Expr) -> pl.Expr:
    if not 0 < (context.constant(0) or 0) <= 2**31:
        context.fail(~bound.is_between(1, 2**31), "the bound of RAND_INTEGER must be a positive INT, not ", bound)
    return (context.random_bits() % bound.clip(1, 2**31).cast(pl.UInt64)).cast(pl.Int32)
