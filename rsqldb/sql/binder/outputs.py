"""Binds a query's destination: the user, or the table of an INSERT."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.common.names import match_name
from rsqldb.sql.binder.clauses.tables import as_stored, required
from rsqldb.sql.binder.clauses.values import bind_values
from rsqldb.sql.binder.context import QueryContext
from rsqldb.sql.binder.scope import Relation
from rsqldb.sql.functions import call, cast
from rsqldb.sql.ir.expressions import Expression, Literal
from rsqldb.sql.ir.relations import Table, TableColumn
from rsqldb.sql.ir.table_options import is_writable
from rsqldb.sql.parser.queries import parse_query
from rsqldb.sql.plan.graph import compute
from rsqldb.sql.plan.nodes import Sink, TimeSort


def bind_result(context: QueryContext) -> Sink:
    relation = context.query(parse_query(context.text))
    return Sink(relation.node, None, tuple(zip(_unique_names(relation), relation.columns, strict=True)), relation.order)


def _unique_names(relation: Relation) -> list[str]:
    """As in Flink, a name that comes again gets a number."""
    taken = {field.name.casefold() for field in relation.fields}
    names: dict[str, None] = {}
    for field in relation.fields:
        name = field.name
        if name in names:
            name = next(new for n in count() if (new := f"{field.name}{n}").casefold() not in taken)
            taken.add(name.casefold())
        names[name] = None
    return list(names)


def bind_insert(table: Table, named: Sequence[SqlText], context: QueryContext) -> Sink:
    query, zone = parse_query(context.text), context.job.zone
    with context.at(query):
        if not is_writable(table):
            raise SqlError(f"{table.name} can only be read")
        writable = [column for column in table.columns if column.type and not column.virtual]
        targets = _named_targets(named, writable, table) or writable
        if isinstance(query, exp.Values) and not query.args.get("limit"):
            relation = bind_values(query, context, [partial(_assigned, target=target, zone=zone) for target in targets])
        else:
            relation = context.query(query)
        if query.args.get("order") and not query.args.get("limit"):
            if table.view_key is not None:
                reason = "a materialized view has no order, so it takes no ORDER BY without LIMIT"
                raise context.error(reason, query.args["order"])
            relation = replace(relation, node=TimeSort(relation.node, (), relation.order, ()))
        if len(relation.fields) != len(targets):
            targets = _targets_by_name(relation, targets, table, query, context)
        given = dict(zip(targets, relation.columns, strict=True))
        values = [required(_assigned(given.get(c, Literal(None, types.NULL)), c, zone), c) for c in writable]
    node = relation.node
    names = []
    for column, value in zip(writable, values, strict=True):
        node, (written,) = compute(node, [value], column.name)
        names.append((column.name, written))
    if missing := [name for name in table.primary_key if name not in dict(names)]:
        raise context.error(f"{table.name} cannot be written, as its key column {missing[0]} is not stored", query)
    return Sink(node, as_stored(table), tuple(names))


def _named_targets(named: Sequence[SqlText], writable: Sequence[TableColumn], table: Table) -> list[TableColumn]:
    columns = {column.name: column for column in writable}
    targets = []
    for name in named:
        column = columns.get(match_name(name.text, columns) or "")
        if column is None:
            hint = near_miss(name.text, (column.name for column in writable))
            raise SqlError(f"{table.name} has no column {name.text} that can be written{hint}", name.place())
        if column in targets:
            raise SqlError(f"{name.text} is named twice", name.place())
        targets.append(column)
    return targets


def _targets_by_name(
    relation: Relation, targets: Sequence[TableColumn], table: Table, query: exp.Expr, context: QueryContext
) -> list[TableColumn]:
    """The Java RSQLDB writes fields by name, and calls an aggregate by the column that it aggregates."""
    names = [field.name for field in relation.fields]
    if isinstance(query, exp.Select) and not query.is_star:
        for number, item in enumerate(query.expressions):
            if isinstance(item, exp.Anonymous) and [type(part) for part in item.expressions] == [exp.Column]:
                names[number] = item.expressions[0].name
    columns = {column.name: column for column in targets}
    found = list(dict.fromkeys(columns[known] for name in names if (known := match_name(name, columns))))
    counts = f"the query gives {len(names)} columns, and {table.name} takes {len(targets)}"
    if len(found) != len(names):
        raise SqlError(f"{counts}: {', '.join(column.name for column in targets)}")
    listed = ", ".join(column.name for column in found)
    context.warn(f"{counts}, so they are matched by name; write INSERT INTO {table.name} ({listed}) to say so", query)
    return found


def _assigned(value: Expression, target: TableColumn, zone: str) -> Expression:
    assert target.type is not None
    if value.type.is_timestamp and target.type == types.BIGINT:
        return call("epoch_millis", value if zone == "UTC" else cast(value, types.TIMESTAMP_LTZ, zone))
    if value.type.is_integer and target.type.is_timestamp:
        value = cast(call("from_epoch_millis", cast(value, types.BIGINT, zone)), types.TIMESTAMP_LTZ, "UTC")
    try:
        return cast(value, target.type, zone)
    except SqlError:
        raise SqlError(
            f"a value of type {value.type} cannot be written to {target.name}, which is {target.type}"
        ) from None
