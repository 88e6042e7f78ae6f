"""Builds literals from text and Python values, and converts them to Polars expressions."""

import math
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType, TypeKind
from rsqldb.sql.ir.expressions import Literal

INTEGER_BITS = {TypeKind.TINYINT: 8, TypeKind.SMALLINT: 16, TypeKind.INT: 32, TypeKind.BIGINT: 64}
EPOCH = datetime(1970, 1, 1)
NULL = Literal(None, types.NULL)

_NUMBER = re.compile(
    r"[+-]?(?=\.?[0-9])0*(?P<whole>[0-9]*)(?P<point>\.(?P<fraction>[0-9]*))?(?P<power>[eE][+-]?[0-9]+)?"
)
_PLAIN_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?)?")
_EXACT = Context(prec=2 * MAX_DECIMAL_DIGITS, rounding=ROUND_HALF_UP)


def integer_range(type_: SqlType) -> range:
    limit = 1 << (INTEGER_BITS[type_.kind] - 1)
    return range(-limit, limit)


def string(value: str) -> Literal:
    return Literal(value, types.STRING)


def integer(value: int) -> Literal:
    return Literal(value, types.INT if value in integer_range(types.INT) else types.BIGINT)


def number(text: str) -> Literal | None:
    """The literal that a number's text stands for, if it is a number that some type holds."""
    parts = _NUMBER.fullmatch(text)
    if parts is None:
        return None
    scale = len(parts["fraction"] or "")
    if parts["power"] or len(parts["whole"]) + scale > MAX_DECIMAL_DIGITS:
        return Literal(float(text), types.DOUBLE) if math.isfinite(float(text)) else None
    value = Decimal(text)
    if not parts["point"] and int(value) in integer_range(types.BIGINT):
        return integer(int(value))
    precision = min(max(len(parts["whole"]), 1) + scale, MAX_DECIMAL_DIGITS)
    return exact_as(value, types.decimal(precision, scale))


def exact_as(value: Decimal, to: SqlType) -> Literal | None:
    """An exact number as a literal of an integer type, DECIMAL or DOUBLE, if it fits."""
    if to == types.DOUBLE:
        return Literal(float(value), to)
    if to.is_integer:
        return Literal(int(value), to) if int(value) in integer_range(to) else None
    if to.kind != TypeKind.DECIMAL:
        return None
    rounded = _EXACT.plus(_EXACT.quantize(value, Decimal(1).scaleb(-to.scale)))
    return Literal(f"{rounded:f}", to) if rounded.copy_abs() < 10 ** (to.precision - to.scale) else None


def plain_time(text: str, to: SqlType) -> Literal | None:
    """A DATE or TIMESTAMP in the standard form. Long VALUES lists hold many, too many to run a kernel for each."""
    try:
        elapsed = datetime.fromisoformat(text if _PLAIN_TIME.fullmatch(text) else "") - EPOCH
    except ValueError:
        return None
    return Literal(elapsed.days if to == types.DATE else elapsed // timedelta(microseconds=1), to)


def to_polars(literal: Literal) -> pl.Expr:
    value, dtype = literal.value, literal.type.dtype
    if value is not None and literal.type.kind == TypeKind.DECIMAL:
        return pl.lit(Decimal(str(value)), dtype)
    if value is not None and literal.type.kind == TypeKind.TIME:
        return pl.lit(int(value) * 1000, dtype)
    return pl.lit(value, dtype)


def to_series(values: list[Any], type_: SqlType) -> pl.Series:
    """A column from the values of literals."""
    if type_.kind == TypeKind.DECIMAL:
        values = [None if value is None else Decimal(str(value)) for value in values]
    if type_.kind == TypeKind.TIME:
        return (pl.Series(values, dtype=pl.Int64) * 1000).cast(pl.Time)
    return pl.Series(values, dtype=type_.dtype)


def from_polars(values: pl.Series, type_: SqlType) -> list[Literal]:
    if type_.kind == TypeKind.DECIMAL:
        return [Literal(None if value is None else f"{value:f}", type_) for value in values]
    physical = values.to_physical()
    return [Literal(value, type_) for value in (physical // 1000 if type_.kind == TypeKind.TIME else physical)]
