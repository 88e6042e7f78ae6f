"""What the operators over a table of change events need to know of it."""

from dataclasses import replace

import polars as pl

from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder, labels, names
from rsqldb.sql.plan.graph import nodes_of
from rsqldb.sql.plan.nodes import ChangelogNormalize, Columns, Scan
from rsqldb_engine.formats import registry
from rsqldb_engine.formats.cdc.unavailable import is_unavailable, may_be_unavailable
from rsqldb_engine.operators.change_events import CompleteEvents, EventCompleter
from rsqldb_engine.topology import OperatorNode


def scan_beneath(node: ChangelogNormalize) -> Scan:
    return next(each for each in nodes_of([node]) if isinstance(each, Scan))


def event_completer(scan: Scan, columns: Columns) -> EventCompleter | None:
    """For those of a scan's columns that are in use. None unless it reads change events under a primary key."""
    table = scan.table
    if not (table.changelog and table.primary_key and scan.deleted):
        return None
    physical = {column: declared.name for column, declared in scan.fields if not declared.metadata}
    key = tuple(column for column, name in physical.items() if name in table.primary_key)
    unavailable = {
        column.name: is_unavailable(pl.col(column.name), column.type.dtype)
        for column in columns
        if column in physical and column not in key and may_be_unavailable(column.type.dtype)
    }
    shown = labels([column for column in columns if column != scan.deleted])
    return EventCompleter(names(key), scan.deleted.name, unavailable if _is_debezium(scan) else {}, shown)


def complete_events(scan: Scan, rows: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    if (completer := event_completer(scan, rows.columns)) is None:
        return rows
    operator = CompleteEvents(schema=rows.schema, completer=completer)
    state = "each key, with its latest long values; freed when retracted"
    return replace(rows, place=builder.add(OperatorNode("Complete change events", operator, (rows.place,), state)))


def _is_debezium(scan: Scan) -> bool:
    return registry.format_name(scan.table.options) == "debezium-json"
