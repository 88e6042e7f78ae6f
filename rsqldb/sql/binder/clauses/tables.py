"""Binds the names of tables, views and WITH queries."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText, near_miss
from rsqldb.sql.binder.context import NamedQuery, QueryContext
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder
from rsqldb.sql.binder.exprs.plain import ROW_BY_ROW
from rsqldb.sql.binder.exprs.windows import as_time
from rsqldb.sql.binder.scope import Relation, Scope, ScopeColumn
from rsqldb.sql.functions import call, cast, is_volatile
from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.ir.expressions import Column, Expression, Literal, rewrite, substitute
from rsqldb.sql.ir.relations import Table, TableColumn, View, Watermark, without_precisions
from rsqldb.sql.ir.table_options import is_readable, with_options
from rsqldb.sql.parser.queries import parse_expression, parse_query
from rsqldb.sql.parser.scalar_parser import place_of
from rsqldb.sql.plan.graph import copy_of, extend, new_column
from rsqldb.sql.plan.nodes import ChangelogNormalize, EventTime, Node, Scan
from rsqldb.sql.plan.properties.lineage import without_time_casts
from rsqldb_engine.connectors.topic.metadata import UPSERT_KEY
from rsqldb_engine.formats.registry import uses_precision

MAX_NESTED_VIEWS = 32
_UPSERT_KEY = TableColumn("", types.STRING, metadata=UPSERT_KEY, virtual=True)
"""The key of a table without one into which a job writes upserts. No declared column has its name."""


def bind_name(node: exp.Table, context: QueryContext) -> Relation:
    name, options, job = node.name, node.meta.get("options"), context.job
    if node.meta.get("is_file"):
        return _bind_file(node, context)
    found = context.named_queries.get(name.casefold()) or job.relations.find(name)
    if found is None:
        raise SqlError(f"unknown table {name}{near_miss(name, [*job.relations.names(), *context.named_queries])}")
    if options and not isinstance(found, Table):
        raise SqlError(f"OPTIONS are for tables, and {name} is a query")
    if isinstance(found, NamedQuery):
        return bind_named_query(found, context.looked_up).named(name)
    job.used[found.name] = found
    if isinstance(found, View):
        key = (found.name, context.looked_up, context.emit_changes)
        return job.once(key, lambda: _bind_view(found, context)).named(found.name)
    table = with_options(found, options, place_of(node, context.text)) if options else found
    if not is_readable(table):
        raise SqlError(f"{table.name} can only be written, as its connector has nothing to read")
    table_key = (table.name, context.looked_up, tuple(sorted(table.options.items())))
    return job.once(table_key, lambda: bind_table(table, context)).named(table.name)


def _bind_file(node: exp.Table, context: QueryContext) -> Relation:
    """Its inferred columns are no part of the plan's fingerprint, so a stored job outlasts changes to its files."""
    table = context.job.relations.file_table(node.name, node.meta["options"], place_of(node, context.text))
    key = (table.name, context.looked_up, tuple(sorted(table.options.items())))
    name = PurePosixPath(node.name).name.partition(".")[0]
    return context.job.once(key, lambda: bind_table(table, context)).named(name or None)


def bind_named_query(query: NamedQuery, looked_up: bool) -> Relation:
    def bind() -> Relation:
        with query.context.at(query.node):
            relation = replace(query.context, looked_up=looked_up).query(query.node.this)
            return relation.named(query.node.alias, query.node.alias_column_names)

    return query.context.job.once((query, looked_up), bind)


def _bind_view(view: View, context: QueryContext) -> Relation:
    if view.name in context.views:
        raise SqlError(f"the view {view.name} reads itself")
    if len(context.views) >= MAX_NESTED_VIEWS:
        raise SqlError(f"views may be nested at most {MAX_NESTED_VIEWS} deep")
    within = replace(context, text=view.query, named_queries={}, outer=None, views=(*context.views, view.name))
    return within.query(parse_query(view.query)).named(view.name, view.column_names)


def bind_table(table: Table, context: QueryContext) -> Relation:
    declared = {each.name: each.declared_type for each in table.columns if each.type}
    stored = {each.name: (new_column(declared[each.name], each.name), each) for each in as_stored(table).columns}
    fields, computed = _computed_columns(table, stored, context)
    connector = descriptor_of(table)
    key_names = table.primary_key if connector.reads_upserts else ()
    if not (key_names or table.changelog) and (
        (times := table.time_columns if connector.has_own_key else context.job.upserts_in(table)) is not None
    ):
        table = replace(table, time_columns=table.time_columns or times)
        key_names = (_UPSERT_KEY.name,)
        stored[_UPSERT_KEY.name] = new_column(types.STRING, "the writer's key"), _UPSERT_KEY
    deleted = new_column(types.BOOLEAN, "deleted") if key_names or table.changelog else None
    event_time = _event_time(table.watermark, fields, computed, context) if table.watermark else None
    node: Node = Scan(as_stored(table), tuple(stored.values()), deleted, context.looked_up, event_time)
    if deleted:
        if missing := [name for name in table.primary_key if name not in stored]:
            raise SqlError(f"a primary key cannot hold the computed column {missing[0]}")
        key = tuple(stored[name][0] for name in key_names)
        node = ChangelogNormalize(node, key, deleted, new_column(types.BIGINT, "arrival"))
    return Relation(extend(node, computed.items()), fields)


def as_stored(table: Table) -> Table:
    """The table without its SQL texts, and without precisions that its format ignores: a plan has no use for them."""
    columns = (table if uses_precision(table.options) else without_precisions(table)).columns
    return replace(table, columns=tuple(column for column in columns if column.type), watermark=None)


def required(value: Expression, column: TableColumn) -> Expression:
    reason = Literal(f"{column.name} is NULL, and is declared NOT NULL", types.STRING)
    return call("require", value, reason) if column.not_null else value


def _computed_columns(
    table: Table, stored: Mapping[str, tuple[Column, TableColumn]], context: QueryContext
) -> tuple[tuple[ScopeColumn, ...], dict[Column, Expression]]:
    """The table's fields, and the values of those that are not just read, in terms of those that are."""
    computed: dict[Column, Expression] = {}
    fields: dict[str, ScopeColumn] = {}
    for name, (column, declared) in stored.items():
        fields[name] = ScopeColumn(name, copy_of(column) if declared.not_null else column)
        computed[fields[name].column] = required(column, declared)
    for declared in table.columns:
        if declared.computed:
            value = substitute(_bind_text(declared.computed, tuple(fields.values()), context), computed)
            fields[declared.name] = ScopeColumn(declared.name, new_column(value.type, declared.name))
            computed[fields[declared.name].column] = value
    return tuple(fields[declared.name] for declared in table.columns), computed


def _event_time(
    watermark: Watermark, fields: tuple[ScopeColumn, ...], computed: dict[Column, Expression], context: QueryContext
) -> EventTime | None:
    """A time that follows the clock needs no watermark: it becomes processing time, in `computed`."""
    text, zone = watermark.expression, context.job.zone
    try:
        scope = Scope(fields)
        if (found := scope.find([watermark.column])) is None:
            raise scope.unknown([watermark.column])
        column = found[0]
        time = as_time(computed[column], zone)
        if is_volatile(time):
            _bind_text(text, fields, context)
            computed[column] = _as_processing_time(column, computed[column], text, context)
            return None
        # Epoch milliseconds may be set back by an interval, as well as by a number.
        if column.type.is_integer and parse_expression(text).find(exp.Interval):
            as_timestamp = new_column(time.type, column.label)
            fields = tuple(replace(f, column=as_timestamp) if f.column == column else f for f in fields)
            computed = {**computed, as_timestamp: time}
        allowed = as_time(substitute(_bind_text(text, fields, context), computed), zone)
        if allowed.type != time.type:
            raise SqlError(f"the watermark is {allowed.type}, and must be {time.type} as {column.label} is")
    except SqlError as error:
        error.place = error.place or text.place()
        raise
    return EventTime(time, allowed)


def _as_processing_time(column: Column, value: Expression, watermark: SqlText, context: QueryContext) -> Expression:
    now = call("current_timestamp")
    if without_time_casts(value) not in (now, call("proctime"), cast(now, types.TIMESTAMP, context.job.zone)):
        advice = "so its WATERMARK has no effect: windows over it keep updating, and never close"
        context.job.warn(f"{column.label} is computed from the clock or at random, {advice}", watermark.place())
    return rewrite(value, lambda part: call("proctime") if part == now else part)


def _bind_text(text: SqlText, fields: tuple[ScopeColumn, ...], context: QueryContext) -> Expression:
    return ExpressionBinder(replace(context, text=text), Scope(fields), ROW_BY_ROW).value(parse_expression(text))
