"""Constant folding: computes at planning time what does not depend on the rows."""

from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from rsqldb.sql.functions import literals
from rsqldb.sql.functions.compiler import CHAIN, PREVIOUS, REASON, VALUE, evaluate
from rsqldb.sql.functions.registry import FUNCTIONS
from rsqldb.sql.ir.expressions import FALSE, TRUE, Call, Expression, Literal, PythonCall
from rsqldb_engine.core.expressions import TooLarge
from rsqldb_engine.core.pieces import payload_bytes

_MAX_FOLDED_BYTES = 20 << 20
_ALWAYS_FOLDED_BYTES = 4 << 10
_ONE_ROW = pl.DataFrame({"_row": [0]})


@dataclass
class FoldBudget:
    """The room that is left for long constants, among the expressions that share it. The rest are left to run."""

    left_bytes: int = _MAX_FOLDED_BYTES


def fold(expression: Expression, budget: FoldBudget | None = None) -> Expression:
    """Replace constants by their values and drop dead branches. A constant that fails is left to fail its rows."""
    if not isinstance(expression, Call):
        return expression
    budget = budget or FoldBudget()
    if not expression.type.members and is_constant(expression):
        with suppress(TooLarge):
            outcome = evaluate(expression, _ONE_ROW, max(budget.left_bytes, _ALWAYS_FOLDED_BYTES))
            if outcome[REASON][0] is None:
                budget.left_bytes -= payload_bytes(outcome[VALUE])
                return literals.from_polars(outcome[VALUE], expression.type)[0]
    arguments = tuple(fold(part, budget) for part in expression.arguments)
    simpler = _simplified(replace(expression, arguments=arguments))
    became_constant = not is_constant(expression) and is_constant(simpler)
    return fold(simpler, budget) if became_constant else simpler


def is_constant(expression: Expression, in_chain: bool = False) -> bool:
    if not isinstance(expression, Call):
        return isinstance(expression, Literal)
    if isinstance(expression, PythonCall):
        return False  # Planning calls no user's code.
    if expression.function == PREVIOUS:
        return in_chain
    in_chain = in_chain or expression.function == CHAIN
    return not FUNCTIONS[expression.function].volatile and all(is_constant(a, in_chain) for a in expression.arguments)


def _is_null(expression: Expression) -> bool:
    return isinstance(expression, Literal) and expression.value is None


def _simplified(call: Call) -> Expression:
    match call.function:
        case "and":
            return _connective(call, settles=FALSE, neutral=TRUE)
        case "or":
            return _connective(call, settles=TRUE, neutral=FALSE)
        case "case":
            return _live_branches(call)
        case "coalesce":
            return _live_choices(call)
    is_null = FUNCTIONS[call.function].strict and any(map(_is_null, call.arguments))
    return Literal(None, call.type) if is_null else call


def _connective(call: Call, settles: Literal, neutral: Literal) -> Expression:
    parts: list[Expression] = []
    for part in call.arguments:
        parts += part.arguments if isinstance(part, Call) and part.function == call.function else [part]
    if settles in parts:
        return settles
    parts = [part for part in parts if part != neutral] or [neutral]
    return parts[0] if len(parts) == 1 else replace(call, arguments=tuple(parts))


def _live_branches(call: Call) -> Expression:
    live: list[Expression] = []
    otherwise = call.arguments[-1]
    for condition, result in zip(call.arguments[:-1:2], call.arguments[1::2], strict=True):
        if condition == TRUE:
            otherwise = result
            break
        if not isinstance(condition, Literal):
            live += [condition, result]
    return replace(call, arguments=(*live, otherwise)) if live else otherwise


def _live_choices(call: Call) -> Expression:
    live = [part for part in call.arguments if not _is_null(part)] or [call.arguments[0]]
    last = next((index for index, part in enumerate(live) if isinstance(part, Literal)), len(live) - 1)
    return replace(call, arguments=tuple(live[: last + 1])) if last else live[0]
