"""Binds whole queries: WITH, set operations and their operands."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.binder.clauses.ordering import bind_order, limited
from rsqldb.sql.binder.clauses.select import bind_select
from rsqldb.sql.binder.clauses.tables import bind_named_query
from rsqldb.sql.binder.clauses.values import bind_values, one_type
from rsqldb.sql.binder.context import NamedQuery, QueryContext
from rsqldb.sql.binder.exprs.aggregates import with_sorts
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.exprs.plain import ROW_BY_ROW
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call, cast
from rsqldb.sql.ir.expressions import FALSE, TRUE, Literal, all_of
from rsqldb.sql.plan.graph import compute, extend, new_column, rename
from rsqldb.sql.plan.nodes import Aggregate, AggregateCall, Columns, Join, Node, Project, Union, Unnest

MODIFIERS = ("with_", "order", "limit", "offset")


def bind_query(node: exp.Expr, context: QueryContext) -> Relation:
    with context.at(node):
        context = _with_named_queries(node, context)
        match node:
            case exp.Select():
                return limited(bind_select(node, context), node, context)
            case exp.Subquery():
                context.allow_only(node, "this", "alias", "joins", *MODIFIERS)
                relation = bind_query(node.this, context)
            case exp.Values():
                relation = bind_values(node, context)
            case exp.SetOperation():
                relation = _set_operation(node, context)
            case _:
                raise SqlError("expected a query: SELECT, WITH or VALUES")
        return limited(_ordered(relation, node, context), node, context)


def _with_named_queries(node: exp.Expr, context: QueryContext) -> QueryContext:
    if not (clause := node.args.get("with_")):
        return context
    context.allow_only(clause, "expressions")
    names = set()
    for written in clause.expressions:
        context.allow_only(written, "this", "alias")
        if (name := written.alias.casefold()) in names:
            raise context.error(f"WITH names {written.alias} twice", written)
        names.add(name)
        query = NamedQuery(written, context)
        bind_named_query(query, context.looked_up)  # So that an error shows even where nothing reads it.
        context = replace(context, named_queries={**context.named_queries, name: query})
    return context


def _ordered(relation: Relation, node: exp.Expr, context: QueryContext) -> Relation:
    binder = ExpressionBinder(context, Scope(relation.fields), ROW_BY_ROW)
    order = bind_order(node, [(field.name, field.column) for field in relation.fields], binder)
    ordered, sorts = with_sorts(relation.node, order)
    return Relation(ordered, relation.fields, sorts or relation.order)


def _set_operation(node: exp.SetOperation, context: QueryContext) -> Relation:
    operands = [bind_query(operand, context) for operand in _operands(node, context)]
    first = operands[0]
    for operand in operands:
        if len(operand.fields) != len(first.fields):
            counts = f"{len(first.fields)} and {len(operand.fields)}"
            raise SqlError(f"the sides of {node.key.upper()} must have as many columns, and have {counts}")
    columns = tuple(
        new_column(one_type([operand.columns[number].type for operand in operands], number), field.name)
        for number, field in enumerate(first.fields)
    )
    zone = context.job.zone
    branches = [
        Project(
            operand.node, tuple((c, cast(own, c.type, zone)) for c, own in zip(columns, operand.columns, strict=True))
        )
        for operand in operands
    ]
    distinct = bool(node.args.get("distinct"))
    result: Node
    if isinstance(node, exp.Union):
        result = Union(tuple(branches), columns)
        result = Aggregate(result, columns, ()) if distinct else result
    elif distinct:
        right, copies = rename(branches[1])
        same = all_of(call("is_not_distinct_from", column, copy) for column, copy in copies.items())
        left, right_rows = Aggregate(branches[0], columns, ()), Aggregate(right, right.columns, ())
        result = Join(left, right_rows, "semi" if isinstance(node, exp.Intersect) else "anti", same)
    else:
        result = _counted(branches, columns, intersect=isinstance(node, exp.Intersect))
    return Relation(result, tuple(ScopeColumn(field.name, c) for field, c in zip(first.fields, columns, strict=True)))


def _operands(node: exp.SetOperation, context: QueryContext) -> list[exp.Expr]:
    """A run of the same UNION is one operator."""
    context.allow_only(node, "this", "expression", "distinct", *MODIFIERS)
    operands, first = [node.expression], node.this
    while (
        isinstance(node, exp.Union) and isinstance(first, exp.Union) and first.args["distinct"] == node.args["distinct"]
    ):
        context.allow_only(first, "this", "expression", "distinct")
        operands.append(first.expression)
        first = first.this
    return [first, *reversed(operands)]


def _counted(branches: Sequence[Node], columns: Columns, *, intersect: bool) -> Node:
    """INTERSECT ALL and EXCEPT ALL: count each row on both sides, and repeat it."""
    sides = (new_column(types.BOOLEAN, "is_left"), new_column(types.BOOLEAN, "is_right"))
    marks = ((TRUE, FALSE), (FALSE, TRUE))
    marked = tuple(extend(branch, zip(sides, mark, strict=True)) for branch, mark in zip(branches, marks, strict=True))
    counts = tuple(AggregateCall("count", new_column(types.BIGINT, "rows"), filter=side) for side in sides)
    left, right = (count.output for count in counts)
    surplus = call("greatest", call("-", left, right), Literal(0, types.BIGINT))
    copies = call("copies", call("least", left, right) if intersect else surplus)
    counted, (array,) = compute(Aggregate(Union(marked, columns + sides), columns, counts), [copies], "copies")
    return Unnest(counted, array, (new_column(array.type.members[0], "copy"),), None, spread=False, outer=False)
