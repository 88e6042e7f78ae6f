"""Binds VALUES."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.types import SqlType
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.exprs.plain import ROW_BY_ROW
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call, cast, common_type, fold
from rsqldb.sql.functions.folding import FoldBudget
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal
from rsqldb.sql.plan.graph import extend, new_column
from rsqldb.sql.plan.nodes import ConstantRows

Convert = Callable[[Expression], Expression]
Stored = dict[Column, Sequence[Literal]]
Slots = dict[tuple[int, SqlType], Column]


def bind_values(node: exp.Values, context: QueryContext, converters: Sequence[Convert] = ()) -> Relation:
    """`converters` give each column the type of its target, so that its values need no common type."""
    context.allow_only(node, "expressions", "alias", "order", "limit", "offset", "joins")
    binder = ExpressionBinder(context, Scope((), context.outer), ROW_BY_ROW)
    rows = [_cells(row) for row in node.expressions]
    for written, row in zip(node.expressions, rows, strict=True):
        if len(row) != len(rows[0]):
            raise context.error(f"this row has {len(row)} values, and the first has {len(rows[0])}", written)
    columns, budget = [], FoldBudget()
    for number, cells in enumerate(zip(*rows, strict=True)):
        values = []
        for cell in cells:
            with context.at(cell):
                value = binder.value_or_text(cell)
                values.append(converters[number](value) if len(converters) == len(rows[0]) else value)
        with context.at(cells[0]):
            type = one_type([value.type for value in values], number)
        columns.append([fold(cast(value, type, context.job.zone), budget) for value in values])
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
    stored: Stored = {}
    values = {new_column(cells[0].type, f"EXPR${n}"): cells for n, cells in enumerate(columns)}
    computed = [(column, _stored_value(column, cells, stored)) for column, cells in values.items()]
    rows = ConstantRows(tuple(stored), tuple(zip(*stored.values(), strict=True)))
    return Relation(extend(rows, computed), tuple(ScopeColumn(column.label, column) for column in values))


def _stored_value(column: Column, cells: Sequence[Expression], stored: Stored) -> Expression:
    """Only literals can be stored. Arrays, maps and rows are put together afterwards, once for each shape."""
    literals = [cell for cell in cells if isinstance(cell, Literal)]
    if len(literals) == len(cells):
        stored[column] = literals
        return column
    slots: Slots = {}
    shapes: dict[Expression, int] = {}
    rows: list[dict[Column, Literal]] = [{} for _ in cells]
    numbers = [shapes.setdefault(_shape(cell, slots, row), len(shapes)) for cell, row in zip(cells, rows, strict=True)]
    for slot in slots.values():
        stored[slot] = [row.get(slot, Literal(None, slot.type)) for row in rows]
    chosen = new_column(types.INT, "shape")
    stored[chosen] = [Literal(number, types.INT) for number in numbers]
    branches = [part for shape, n in shapes.items() for part in (call("=", chosen, Literal(n, types.INT)), shape)]
    return call("case", *branches, Literal(None, column.type))


def _shape(cell: Expression, slots: Slots, row: dict[Column, Literal]) -> Expression:
    """The cell with a column in place of each literal, which goes into `row`."""
    if isinstance(cell, Literal):
        slot = slots.setdefault((len(row), cell.type), new_column(cell.type, "part"))
        row[slot] = cell
        return slot
    if not (isinstance(cell, Call) and cell.type.members and cell.function in ("array", "map", "row", "cast")):
        return cell
    varying = 1 if cell.function == "cast" else len(cell.arguments)
    parts = [_shape(part, slots, row) for part in cell.arguments[:varying]]
    return replace(cell, arguments=(*parts, *cell.arguments[varying:]))
