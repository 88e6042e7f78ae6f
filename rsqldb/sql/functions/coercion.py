"""Type coercion: which types have a common type, and which can be cast to which."""

from dataclasses import replace
from decimal import Decimal

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import MAX_DECIMAL_DIGITS, SqlType, TypeKind
from rsqldb.sql.functions import literals
from rsqldb.sql.ir.expressions import Call, Expression, Literal

_INTEGER_DIGITS = {TypeKind.TINYINT: 3, TypeKind.SMALLINT: 5, TypeKind.INT: 10, TypeKind.BIGINT: 19}
_USUAL_DIGITS = 3
"""The precision of a timestamp that no declaration gave one, such as that of a window's bound."""
_MOMENTS = (TypeKind.DATE, TypeKind.TIMESTAMP, TypeKind.TIMESTAMP_LTZ)


def as_decimal(type_: SqlType) -> SqlType:
    """The DECIMAL that holds every value of an exact type."""
    return types.decimal(_INTEGER_DIGITS[type_.kind], 0) if type_.is_integer else type_


def common_type(*given: SqlType) -> SqlType | None:
    """The type that values of all these types can be brought to, if there is one."""
    common = types.NULL
    for type_ in given:
        if (wider := _common_of_two(common, type_)) is None:
            return None
        common = wider
    return common


def _common_of_two(a: SqlType, b: SqlType) -> SqlType | None:
    if a.is_timestamp and b.is_timestamp:
        digits = max(_USUAL_DIGITS if side.second_digits is None else side.second_digits for side in (a, b))
        return (a if a == types.TIMESTAMP_LTZ else b).with_digits(None if digits == _USUAL_DIGITS else digits)
    if a == b or types.NULL in (a, b):
        return b if a == types.NULL else a
    if a.is_numeric and b.is_numeric:
        return _common_number(a, b)
    if a.kind in _MOMENTS and b.kind in _MOMENTS:
        return max(a, b, key=lambda type_: _MOMENTS.index(type_.kind))
    if a.kind != b.kind or len(a.members) != len(b.members):
        return None
    members = tuple(member for member in map(_common_of_two, a.members, b.members) if member is not None)
    return replace(a, members=members) if len(members) == len(a.members) else None


def _common_number(a: SqlType, b: SqlType) -> SqlType:
    if a.is_float or b.is_float:
        return types.FLOAT if {a.kind, b.kind}.isdisjoint({TypeKind.DOUBLE, TypeKind.DECIMAL}) else types.DOUBLE
    if a.is_integer and b.is_integer:
        return max(a, b, key=lambda type_: _INTEGER_DIGITS[type_.kind])
    a, b = as_decimal(a), as_decimal(b)
    # Where both cannot fit, a huge value fails its row: better than rounding all the others.
    scale = max(a.scale, b.scale)
    return types.decimal(min(max(a.precision - a.scale, b.precision - b.scale) + scale, MAX_DECIMAL_DIGITS), scale)


def can_cast(source: SqlType, to: SqlType) -> bool:
    if source in (to, types.NULL) or to == types.STRING:
        return True
    if source == types.STRING:
        return not (to.members or to.is_interval or to == types.NULL)
    if source.members:
        alike = source.kind == to.kind and len(source.members) == len(to.members)
        return alike and all(map(can_cast, source.members, to.members))
    if source.is_numeric or source == types.BOOLEAN:
        return to.is_numeric or to == types.BOOLEAN
    if source == types.TIME or to == types.TIME:
        return source.is_timestamp or to.is_timestamp
    return (source.kind in _MOMENTS and to.kind in _MOMENTS) or (source.is_interval and to.is_integer)


def cast(expression: Expression, to: SqlType, zone: str = "UTC", *, function: str = "cast") -> Expression:
    source = expression.type
    if source == to:
        return expression
    if not can_cast(source, to):
        raise SqlError(f"cannot cast {source} to {to}{_advice(source, to)}")
    if isinstance(expression, Literal) and (literal := _cast_literal(expression, to)) is not None:
        return literal
    if to == types.STRING and (digits := source.most_second_digits) not in (None, _USUAL_DIGITS):
        return Call(function, (expression, literals.string(zone), literals.integer(digits or 0)), to)
    zoned = _holds_instants(source) or _holds_instants(to) or (source == types.STRING and to.kind in _MOMENTS)
    return Call(function, (expression, literals.string(zone)) if zoned else (expression,), to)


def _cast_literal(literal: Literal, to: SqlType) -> Literal | None:
    if literal.value is None:
        return Literal(None, to)
    if literal.type == types.STRING and to in (types.DATE, types.TIMESTAMP):
        return literals.plain_time(str(literal.value), to)
    is_exact = literal.type.is_numeric and not literal.type.is_float
    return literals.exact_as(Decimal(str(literal.value)), to) if is_exact else None


def _holds_instants(type_: SqlType) -> bool:
    return type_ == types.TIMESTAMP_LTZ or any(map(_holds_instants, type_.members))


def _advice(source: SqlType, to: SqlType) -> str:
    if source.is_numeric and to.is_timestamp:
        return "; use TO_TIMESTAMP_LTZ(value, 3) for epoch milliseconds, or TO_TIMESTAMP_LTZ(value, 0) for seconds"
    if source.is_timestamp and to.is_numeric:
        return "; use UNIX_TIMESTAMP(value) for epoch seconds"
    return ""
