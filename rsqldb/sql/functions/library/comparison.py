"""Comparison

A comparison with NULL is NULL. Text beside a number, a time or a truth value is read as one, and fails its row if it
is none. Rows, as in `(a, b) < (c, d)`, compare field by field.
"""

import operator
from collections.abc import Callable
from functools import partial

import polars as pl

from rsqldb.common import types
from rsqldb.common.types import TypeKind
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.folding import fold
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, register, shorthand
from rsqldb.sql.ir.expressions import Call, Expression, Literal

_NUMBER_FROM_TEXT = types.decimal(38, 18)
"""Unlike DOUBLE, it tells all BIGINT values apart."""

_ORDERINGS = ("<", "<=", ">", ">=", "greatest", "least")


def comparable(request: TypeContext, *values: Expression) -> list[Expression]:
    """The values in one type."""
    given = {value.type for value in values}
    if any(type_.is_numeric for type_ in given) and not all(type_.is_numeric for type_ in given):
        inexact = any(type_.is_float for type_ in given)
        values = tuple(_as_number(request, value, inexact) for value in values)
    to = request.shared_type([value.type for value in values])
    if to.members and request.function.name in _ORDERINGS:
        raise request.mismatch(to)
    return [request.cast(value, types.BOOLEAN if to == types.NULL else to) for value in values]


def _as_number(request: TypeContext, value: Expression, inexact: bool) -> Expression:
    if value.type == types.BOOLEAN:
        return request.cast(value, types.TINYINT)
    if value.type != types.STRING:
        return value
    written = literals.number(str(value.value).strip()) if isinstance(value, Literal) else None
    return written or request.cast(value, types.DOUBLE if inexact else _NUMBER_FROM_TEXT)


def _fields(request: TypeContext, row: Expression) -> list[Expression]:
    if isinstance(row, Call) and row.function == "row":
        return list(row.arguments)
    return [request.call("field", row, literals.string(name)) for name in row.type.names]


def _comparison(request: TypeContext, a: Expression, b: Expression) -> Expression:
    name = request.function.name
    is_written_row = any(isinstance(side, Call) and side.function == "row" for side in (a, b))
    if not (a.type.kind == b.type.kind == TypeKind.ROW and (is_written_row or name in _ORDERINGS)):
        return request.typed(types.BOOLEAN, *comparable(request, a, b))
    if len(a.type.members) != len(b.type.members):
        raise request.mismatch(a.type, b.type)
    pairs = list(zip(_fields(request, a), _fields(request, b), strict=True))
    if name not in _ORDERINGS:
        connective = "or" if name in ("<>", "is_distinct_from") else "and"
        return request.call(connective, *(request.call(name, *pair) for pair in pairs))
    result = request.call(name, *pairs[-1])
    for pair in reversed(pairs[:-1]):
        result = request.call("or", request.call(name[0], *pair), request.call("and", request.call("=", *pair), result))
    return result


def _compare(test: Callable[[pl.Expr, pl.Expr], pl.Expr], _: KernelContext, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return test(a, b)


for _name, _test, _doc in (
    ("=", operator.eq, "Whether they are equal."),
    ("<>", operator.ne, "Whether they differ. Also written `!=`."),
    ("<", operator.lt, "Whether a is less."),
    ("<=", operator.le, "Whether a is less or equal."),
    (">", operator.gt, "Whether a is greater."),
    (">=", operator.ge, "Whether a is greater or equal."),
    ("is_distinct_from", pl.Expr.ne_missing, "Whether they differ, where NULL equals only NULL."),
    ("is_not_distinct_from", pl.Expr.eq_missing, "Whether they are equal or both NULL. Also written `<=>`."),
):
    register(
        f"{_name}(a ANY, b ANY) BOOLEAN",
        _doc,
        __name__,
        kernel=partial(_compare, _test),
        rule=_comparison,
        strict="distinct" not in _name,
        syntax=f"a {_name.upper().replace('_', ' ')} b",
    )


@function("is_null(value ANY) BOOLEAN", "Whether it is NULL.", strict=False, syntax="value IS NULL")
def _is_null(_: KernelContext, value: pl.Expr) -> pl.Expr:
    return value.is_null()


@function("is_not_null(value ANY) BOOLEAN", "Whether it has a value.", strict=False, syntax="value IS NOT NULL")
def _is_not_null(_: KernelContext, value: pl.Expr) -> pl.Expr:
    return value.is_not_null()


@shorthand(
    "between(value ANY, low ANY, high ANY) BOOLEAN",
    "Whether it lies from low to high, both included.",
    syntax="value [NOT] BETWEEN low AND high",
)
def _between(request: TypeContext, value: Expression, low: Expression, high: Expression) -> Expression:
    return request.call("and", request.call(">=", value, low), request.call("<=", value, high))


@shorthand(
    "between_symmetric(value ANY, a ANY, b ANY) BOOLEAN",
    "The same, with the bounds in either order.",
    syntax="value [NOT] BETWEEN SYMMETRIC a AND b",
)
def _between_symmetric(request: TypeContext, value: Expression, a: Expression, b: Expression) -> Expression:
    return request.call("or", request.call("between", value, a, b), request.call("between", value, b, a))


def _is_text_and_no_number(value: Expression) -> bool:
    return isinstance(value, Literal) and value.type == types.STRING and not literals.number(str(value.value).strip())


def _membership(request: TypeContext, value: Expression, *choices: Expression) -> Expression:
    if value.type == types.STRING and any(map(_is_text_and_no_number, choices)):
        choices = tuple(request.cast(c, types.STRING) if c.type.is_numeric else c for c in choices)
    if len(choices) == 1 or value.type.members:
        return request.call("or", *(request.call("=", value, choice) for choice in choices))
    return request.typed(types.BOOLEAN, *comparable(request, value, *map(fold, choices)))


@function(
    "in(value ANY, choice ANY, more ANY...) BOOLEAN",
    "Whether it equals any of them. Where it equals none and one is NULL, NULL.",
    rule=_membership,
    strict=False,
    syntax="value [NOT] IN (a, b, ...)",
)
def _in(context: KernelContext, value: pl.Expr, *choices: pl.Expr) -> pl.Expr:
    constants = [context.constant(index + 1) for index in range(len(choices))]
    tests = [value == choice for choice, constant in zip(choices, constants, strict=True) if constant is None]
    if known := [constant for constant in constants if constant is not None]:
        tests.append(value.is_in(pl.lit(literals.to_series(known, context.types[0]).implode())))
    return pl.any_horizontal(tests)


def _extreme(request: TypeContext, *values: Expression) -> Expression:
    alike = comparable(request, *values)
    return request.typed(alike[0].type, *alike)


@function("GREATEST(value ANY, more ANY...) T", "The greatest, or NULL if any is NULL.", rule=_extreme)
def _greatest(_: KernelContext, *values: pl.Expr) -> pl.Expr:
    return pl.when(*(value.is_not_null() for value in values)).then(pl.max_horizontal(values))


@function("LEAST(value ANY, more ANY...) T", "The least, or NULL if any is NULL.", rule=_extreme)
def _least(_: KernelContext, *values: pl.Expr) -> pl.Expr:
    return pl.when(*(value.is_not_null() for value in values)).then(pl.min_horizontal(values))
