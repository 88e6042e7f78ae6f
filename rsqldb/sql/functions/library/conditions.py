"""Logic and conditions

A failure counts only where its value is needed: `CASE WHEN b <> 0 THEN a / b END` and `b <> 0 AND a / b > 1` reject
no row.
"""

from collections.abc import Sequence

import polars as pl

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import literals
from rsqldb.sql.functions.calls import TypeContext
from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function, shorthand
from rsqldb.sql.ir.expressions import FALSE, TRUE, Call, Expression

_BRANCHES_PER_STAGE = 32
"""Polars recurses through the branches of a `when`, so a long CASE is cut up."""


def _flattened(request: TypeContext, *operands: Expression) -> Expression:
    parts: list[Expression] = []
    for operand in operands:
        is_alike = isinstance(operand, Call) and operand.function == request.function.name
        parts += operand.arguments if isinstance(operand, Call) and is_alike else [operand]
    return parts[0] if len(parts) == 1 else request.typed(types.BOOLEAN, *parts)


def _excuse_failures(context: KernelContext, settling: Sequence[pl.Expr]) -> None:
    """Where one operand settles the result, the failures of the others do not count."""
    if context.may_fail(*range(len(settling))):
        sound = (
            test & ~context.failed(index) if context.may_fail(index) else test for index, test in enumerate(settling)
        )
        unsettled = context.keep(~pl.any_horizontal(sound).fill_null(False))
        for index in range(len(settling)):
            context.evaluate_only(index, unsettled)


@function(
    "and(operand BOOLEAN, more BOOLEAN...) BOOLEAN",
    "FALSE if either is, or else NULL if either is, or else TRUE.",
    rule=_flattened,
    strict=False,
    syntax="a AND b",
)
def _and(context: KernelContext, *operands: pl.Expr) -> pl.Expr:
    _excuse_failures(context, [~operand for operand in operands])
    return pl.all_horizontal(operands)


@function(
    "or(operand BOOLEAN, more BOOLEAN...) BOOLEAN",
    "TRUE if either is, or else NULL if either is, or else FALSE.",
    rule=_flattened,
    strict=False,
    syntax="a OR b",
)
def _or(context: KernelContext, *operands: pl.Expr) -> pl.Expr:
    _excuse_failures(context, operands)
    return pl.any_horizontal(operands)


def _negation(request: TypeContext, operand: Expression) -> Expression:
    opposites = {"is_null": "is_not_null", "is_distinct_from": "is_not_distinct_from"}
    if isinstance(operand, Call) and operand.function in opposites:
        return Call(opposites[operand.function], operand.arguments, types.BOOLEAN)
    return request.typed(types.BOOLEAN, operand)


@function("not(operand BOOLEAN) BOOLEAN", "The opposite.", rule=_negation, syntax="NOT a")
def _not(_: KernelContext, operand: pl.Expr) -> pl.Expr:
    return ~operand


@shorthand("is_true(operand BOOLEAN) BOOLEAN", "Whether it is TRUE. Never NULL.", syntax="a IS [NOT] TRUE")
def _is_true(request: TypeContext, operand: Expression) -> Expression:
    return request.call("is_not_distinct_from", operand, TRUE)


@shorthand("is_false(operand BOOLEAN) BOOLEAN", "Whether it is FALSE. Never NULL.", syntax="a IS [NOT] FALSE")
def _is_false(request: TypeContext, operand: Expression) -> Expression:
    return request.call("is_not_distinct_from", operand, FALSE)


def _branches(request: TypeContext, *parts: Expression) -> Expression:
    parts = parts if len(parts) % 2 else (*parts, literals.NULL)
    *results, otherwise = request.unify(*parts[1::2], parts[-1])
    for test in parts[:-1:2]:
        if test.type not in (types.BOOLEAN, types.NULL):
            raise SqlError(f"a condition of CASE must be BOOLEAN, not {test.type}")
    tests = [request.cast(test, types.BOOLEAN) for test in parts[:-1:2]]
    return request.typed(
        otherwise.type, *(part for pair in zip(tests, results, strict=True) for part in pair), otherwise
    )


@function(
    "case(condition ANY, result ANY, more ANY...) T",
    "The result of the first condition that holds, or of the first value that equals the subject.",
    rule=_branches,
    strict=False,
    syntax="CASE [subject] WHEN a THEN result ... [ELSE result] END",
)
def _case(context: KernelContext, *parts: pl.Expr) -> pl.Expr:
    last = len(parts) - 1
    last_failing = max((index for index in range(1, len(parts)) if context.may_fail(index)), default=-1)
    reached = pl.lit(True)
    for index in range(0, last_failing + 1, 2):
        context.evaluate_only(index, reached)
        if index < last:
            context.evaluate_only(index + 1, reached & parts[index])
        if index + 1 < last_failing:
            reached = context.keep(reached & parts[index].ne_missing(True))
    result = parts[last]
    for count, index in enumerate(reversed(range(0, last, 2))):
        rest = context.keep(result) if count and count % _BRANCHES_PER_STAGE == 0 else result
        result = pl.when(parts[index]).then(parts[index + 1]).otherwise(rest)
    return result


@function("COALESCE(value T, more T...) T", "The first that is not NULL.", strict=False)
def _coalesce(context: KernelContext, *values: pl.Expr) -> pl.Expr:
    last_failing = max((index for index in range(len(values)) if context.may_fail(index)), default=0)
    reached = pl.lit(True)
    for index in range(1, last_failing + 1):
        reached = context.keep(reached & values[index - 1].is_null())
        context.evaluate_only(index, reached)
    return pl.coalesce(values)


@shorthand("IF(condition BOOLEAN, result T, otherwise T) T", "The result if the condition holds, or else the other.")
def _if(request: TypeContext, condition: Expression, result: Expression, otherwise: Expression) -> Expression:
    return request.call("case", condition, result, otherwise)


@shorthand("IFNULL(value T, fallback T) T", "The value, or the fallback where it is NULL.", aliases=("NVL",))
def _if_null(request: TypeContext, value: Expression, fallback: Expression) -> Expression:
    return request.call("coalesce", value, fallback)


def _nullable(request: TypeContext, value: Expression, other: Expression) -> Expression:
    test = request.call("=", value, other)
    if isinstance(test, Call) and test.function == "=" and test.arguments[0] == value:
        return request.typed(value.type, *test.arguments)
    return request.call("case", test, literals.NULL, value)


@function(
    "NULLIF(value ANY, other ANY) value", "NULL if they are equal, or else the value.", rule=_nullable, strict=False
)
def _null_if(_: KernelContext, value: pl.Expr, other: pl.Expr) -> pl.Expr:
    return pl.when(value.ne_missing(other)).then(value)
