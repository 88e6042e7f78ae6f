"""VALUES."""

from collections.abc import Callable, Sequence

from sqlglot import exp

from rsqldb import types
from rsqldb.binder.context import Context
from rsqldb.binder.expressions import ExpressionBinder
from rsqldb.binder.plain import ROW_BY_ROW
from rsqldb.binder.scope import Field, Relation, Scope
from rsqldb.errors import SqlError
from rsqldb.expressions import Column, Expression, Literal
from rsqldb.functions import call, cast, common_type, fold
from rsqldb.plan.graph import copy_of, extend, new_column
from rsqldb.plan.nodes import Values
from rsqldb.types import SqlType

Convert = Callable[[Expression], Expression]


def bind_values(node: exp.Values, context: Context, converters: Sequence[Convert] = ()) -> Relation:
    """`converters` give each column the type of its target, so that its values need no common type."""
    context.allow_only(node, "expressions", "alias", "order", "limit", "offset", "joins")
    binder = ExpressionBinder(context, Scope((), context.outer), ROW_BY_ROW)
    rows = [_cells(row) for row in node.expressions]
    for written, row in zip(node.expressions, rows, strict=True):
        if len(row) != len(rows[0]):
            raise context.error(f"this row has {len(row)} values, and the first has {len(rows[0])}", written)
    columns = []
    for number, cells in enumerate(zip(*rows, strict=True)):
        values = []
        for cell in cells:
            with context.at(cell):
                value = binder.value_or_text(cell)
                values.append(converters[number](value) if len(converters) == len(rows[0]) else value)
        with context.at(cells[0]):
            type = one_type([value.type for value in values], number)
        columns.append([fold(cast(value, type, context.job.zone)) for value in values])
    return _rows(columns)


def one_type(given: Sequence[SqlType], number: int) -> SqlType:
    distinct = dict.fromkeys(given)
    if (type := common_type(*distinct)) is None:
        raise SqlError(f"column {number + 1} has values that do not go together: {' and '.join(map(str, distinct))}")
    return type


def _cells(row: exp.Expr) -> list[exp.Expr]:
    cells: list[exp.Expr] = row.expressions
    is_row_call = len(cells) == 1 and isinstance(cells[0], exp.Anonymous) and cells[0].name.upper() == "ROW"
    return cells[0].expressions if is_row_call else cells


def _rows(columns: Sequence[Sequence[Expression]]) -> Relation:
    """A cell that is no plain literal, such as an array, is computed afterwards, by its row's number."""
    number = new_column(types.INT, "row")
    numbers = [Literal(row, types.INT) for row in range(len(columns[0]))]
    stored: dict[Column, Sequence[Literal]] = {number: numbers}
    computed, fields = [], []
    for place, cells in enumerate(columns):
        column = new_column(cells[0].type, f"EXPR${place}")
        stored[column] = [cell if isinstance(cell, Literal) else Literal(None, cell.type) for cell in cells]
        others = [(row, cell) for row, cell in zip(numbers, cells, strict=True) if not isinstance(cell, Literal)]
        if others:
            branches = [part for row, cell in others for part in (call("=", number, row), cell)]
            computed.append((copy_of(column), call("case", *branches, column)))
        fields.append(Field(column.label, computed[-1][0] if others else column))
    return Relation(extend(Values(tuple(stored), tuple(zip(*stored.values(), strict=True))), computed), tuple(fields))
