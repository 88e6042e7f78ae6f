"""Binds ORDER BY, LIMIT and OFFSET."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.exprs.aggregates import SortValue, sort_value
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call
from rsqldb.sql.ir.expressions import Expression, Literal
from rsqldb.sql.plan.graph import new_column, where
from rsqldb.sql.plan.nodes import Over, OverCall

NO_LIMIT = 1 << 40


def bind_order(
    query: exp.Expr, items: Sequence[tuple[str, Expression]], binder: ExpressionBinder
) -> tuple[SortValue, ...]:
    """A number or a bare name means an item of the select list; anything else is computed."""
    sorts = []
    for sort in query.args["order"].expressions if query.args.get("order") else ():
        binder.context.allow_only(sort, "this", "desc", "nulls_first")
        key = sort.this
        with binder.context.at(key):
            is_name = isinstance(key, exp.Column) and not key.table
            named = {value for name, value in items if is_name and name == key.name}
            if is_name and not named and all(field.name != key.name for field in _twins(binder, key.name)):
                named = {value for name, value in items if name.casefold() == key.name.casefold()}
            if isinstance(key, exp.Literal) and key.is_int:
                if not 1 <= int(key.name) <= len(items):
                    raise SqlError(f"the select list has no item {key.name}")
                named = {items[int(key.name) - 1][1]}
            sorts.append(sort_value(sort, named.pop() if len(named) == 1 else binder.value(key)))
    return tuple(sorts)


def limited(relation: Relation, query: exp.Expr, context: QueryContext) -> Relation:
    limit, offset = query.args.get("limit"), query.args.get("offset")
    if not (limit or offset):
        return relation
    binder = ExpressionBinder(context, Scope())
    skipped, most = 0, NO_LIMIT
    if offset:
        context.allow_only(offset, "expression")
        skipped = binder.whole_number(offset.expression, "OFFSET")
    if limit:
        if options := limit.args.get("limit_options"):
            context.allow_only(options, "rows")
        context.allow_only(limit, "expression", "count", "direction", "limit_options")
        count = limit.args.get("count") or limit.expression
        most = binder.whole_number(count, "LIMIT") if count else 1
    rank = new_column(types.BIGINT, "place")
    ranked = Over(relation.node, (), relation.order, (OverCall("row_number", rank),))
    bounds = [call("<=", rank, Literal(min(skipped + most, NO_LIMIT), types.BIGINT))]
    bounds += [call(">", rank, Literal(skipped, types.BIGINT))] if skipped else []
    return replace(relation, node=where(ranked, bounds))


def _twins(binder: ExpressionBinder, name: str) -> list[ScopeColumn]:
    """The input's columns of this name in any case, if one table has it in several cases."""
    found = [field for field in binder.scope.fields if field.name.casefold() == name.casefold()]
    return found if len({field.name for field in found}) > len({field.table for field in found}) else []
