"""Exact arithmetic on a DECIMAL's digits, as 128-bit integers. Polars's own raises on overflow, and rounds to even."""

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType
from rsqldb.sql.functions.kernel_context import KernelContext

LEAST_SCALE = 6
KEPT_PRODUCT_SCALE = 18
NARROW_WHOLE_DIGITS = 10

_HALF_DIGITS = MAX_DECIMAL_DIGITS // 2


def sum_type(a: SqlType, b: SqlType) -> SqlType:
    scale = max(a.scale, b.scale)
    return types.decimal(min(max(a.precision - a.scale, b.precision - b.scale) + scale + 1, MAX_DECIMAL_DIGITS), scale)


def product_type(a: SqlType, b: SqlType) -> SqlType:
    """Flink's type where both factors are wide. A narrow one seldom needs the room, so more of the fraction is kept."""
    are_wide = min(a.precision - a.scale, b.precision - b.scale) > NARROW_WHOLE_DIGITS
    return _capped(a.precision + b.precision + 1, a.scale + b.scale, LEAST_SCALE if are_wide else KEPT_PRODUCT_SCALE)


def quotient_type(a: SqlType, b: SqlType) -> SqlType:
    scale = max(LEAST_SCALE, a.scale + b.precision + 1)
    return _capped(a.precision - a.scale + b.scale + scale, scale, LEAST_SCALE)


def _capped(precision: int, scale: int, kept_scale: int) -> SqlType:
    """Past 38 digits, the fraction gives way to the whole part, but not below `kept_scale`."""
    if precision <= MAX_DECIMAL_DIGITS:
        return types.decimal(precision, scale)
    return types.decimal(MAX_DECIMAL_DIGITS, max(MAX_DECIMAL_DIGITS - (precision - scale), min(scale, kept_scale)))


def power(exponent: int) -> pl.Expr:
    return pl.lit(10**exponent, pl.Int128)


def digits_of(value: pl.Expr) -> pl.Expr:
    return value.to_physical().cast(pl.Int128)


def shortened(digits: pl.Expr, dropped: int, *, rounds: bool = True) -> pl.Expr:
    """Without the last few digits: rounded half away from zero, or else cut off."""
    if not 0 < dropped <= MAX_DECIMAL_DIGITS:
        return digits * 0 if dropped > 0 else digits
    if rounds:
        digits = digits + digits.sign() * pl.lit(10**dropped // 2, pl.Int128)
    return digits.truncdiv(power(dropped))


def bounded(context: KernelContext, digits: pl.Expr, most: int, *reason: str | pl.Expr) -> pl.Expr:
    """Fail the rows that have more than so many digits."""
    digits, limit = context.keep(digits), pl.lit(10**most - 1, pl.Int128)
    context.fail(~digits.is_between(-limit, limit), *reason)
    return digits.clip(-limit, limit)


def as_result(context: KernelContext, digits: pl.Expr, length: int, *reason: str | pl.Expr) -> pl.Expr:
    """The call's result from its digits, of which there are at most `length`."""
    if length > context.type.precision:
        digits = bounded(context, digits, context.type.precision, *reason)
    return digits.reinterpret(dtype=context.type.dtype)


def multiply(context: KernelContext, a: pl.Expr, b: pl.Expr, *reason: str | pl.Expr) -> pl.Expr:
    left, right = context.types
    a, b, length = digits_of(a), digits_of(b), left.precision + right.precision
    dropped = left.scale + right.scale - context.type.scale
    if length <= MAX_DECIMAL_DIGITS:
        return as_result(
            context, shortened(context.keep(a * b), dropped) if dropped else a * b, length - dropped, *reason
        )
    if dropped:
        return as_result(context, _wide_product(context, a, b, dropped, *reason) * a.sign() * b.sign(), length, *reason)
    context.fail((a.cast(pl.Float64) * b.cast(pl.Float64)).abs() > 1.5e38, *reason)  # Short of where 128 bits wrap.
    return as_result(context, a * b, length, *reason)


def _wide_product(context: KernelContext, a: pl.Expr, b: pl.Expr, dropped: int, *reason: str | pl.Expr) -> pl.Expr:
    """Long multiplication in base 10^19, which gives the product's upper and lower 38 digits."""
    base = power(_HALF_DIGITS)
    a_high, a_low, b_high, b_low = (context.keep(part) for x in (a, b) for part in (x.abs() // base, x.abs() % base))
    low, one, other = context.keep(a_low * b_low), context.keep(a_high * b_low), context.keep(a_low * b_high)
    middle = context.keep(low // base + one % base + other % base)
    upper = context.keep(a_high * b_high + one // base + other // base + middle // base)
    if dropped > MAX_DECIMAL_DIGITS:
        return shortened(upper, dropped - MAX_DECIMAL_DIGITS)
    lower = context.keep(middle % base * base + low % base)
    return bounded(context, upper, dropped, *reason) * power(MAX_DECIMAL_DIGITS - dropped) + shortened(lower, dropped)


def divide(context: KernelContext, a: pl.Expr, b: pl.Expr, *reason: str | pl.Expr) -> pl.Expr:
    left, right = context.types
    sign = digits_of(a).sign() * digits_of(b).sign()
    a, b = context.keep(digits_of(a).abs()), context.keep(digits_of(b).abs().clip(power(0)))
    shift = context.type.scale - left.scale + right.scale
    if left.precision + shift < MAX_DECIMAL_DIGITS:
        return as_result(context, (a * power(shift) + b // 2) // b * sign, left.precision + shift, *reason)
    too_large = context.keep(a.cast(pl.Float64) * 10.0**shift / b.cast(pl.Float64) > 0.99999999999999e38)
    if left.precision + shift > MAX_DECIMAL_DIGITS:
        context.fail(too_large, *reason)
        a = pl.when(too_large).then(a * 0).otherwise(a)
    scale = min(shift, MAX_DECIMAL_DIGITS)
    a, dtype = context.keep(a * power(shift - scale)), pl.Decimal(MAX_DECIMAL_DIGITS, scale)
    nearest = context.keep((a.reinterpret(dtype=dtype) / b.reinterpret(dtype=dtype)).to_physical())
    # The products may wrap, but their difference is small, and so comes out right.
    is_half_short = (a * power(scale) - nearest * b) * 2 == b
    return as_result(context, (nearest + is_half_short.cast(pl.Int128)) * sign, left.precision + shift, *reason)
