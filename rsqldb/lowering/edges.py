"""Sources and sinks."""

import polars as pl

from rsqldb import broker_options
from rsqldb.endpoints import Endpoints, Read, Write
from rsqldb.expressions import Expression, Literal
from rsqldb.functions import call, compile_formula, literals
from rsqldb.lowering.builder import Builder, Stream, name_of
from rsqldb.plan.changes import is_updating, unique_keys
from rsqldb.plan.describe import describe
from rsqldb.plan.nodes import Output, Scan, Values
from rsqldb.types import SqlType
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.topology import SinkNode, SourceNode


def lower_scan(node: Scan, builder: Builder, endpoints: Endpoints, zone: str) -> Stream:
    columns = {column.name: declared for column, declared in node.fields}
    read = Read(node.table, columns, name_of(node.deleted), zone, _keys(node))
    key = tuple(name for name, declared in columns.items() if declared.name in node.table.primary_key)
    event_time = None
    if times := node.event_time:
        event_time = endpoints.event_time(node.table, _microseconds(times.watermark), _microseconds(times.time))
    source = SourceNode(describe(node), endpoints.source(read), event_time, backlog_first=node.looked_up, key=key)
    return Stream(builder.add(source), node.columns, updating=False)


def _keys(node: Scan) -> pl.DataFrame | None:
    if not node.keys:
        return None
    columns = zip(node.table.view_key or (), zip(*node.keys, strict=True), strict=True)
    return pl.DataFrame({name: _series(values, values[0].type) for name, values in columns})


def _microseconds(time: Expression) -> CompiledExpressions:
    return compile_formula({"_time": call("epoch_micros", call("try", time))})


def lower_values(node: Values, builder: Builder) -> Stream:
    cells = zip(*node.rows, strict=True)
    columns = {column.name: _series(values, column.type) for column, values in zip(node.outputs, cells, strict=True)}
    rows = RowsSource(pl.DataFrame(columns or {"row": [True] * len(node.rows)}))
    return Stream(builder.add(SourceNode(describe(node), rows, mark_origin=False)), node.columns, updating=False)


def _series(cells: tuple[Literal, ...], type: SqlType) -> pl.Series:
    return literals.to_series([cell.value for cell in cells], type)


def write_of(output: Output, zone: str) -> Write:
    columns = {name: column.type for name, column in output.names}
    order = tuple(SortKey(_sort_name(n), sort.descending, sort.nulls_last) for n, sort in enumerate(output.order))
    return Write(output.table, columns, is_updating(output), _key(output), zone, order)


def _key(output: Output) -> tuple[str, ...] | None:
    if output.table and output.table.primary_key:
        return output.table.primary_key
    names = {column: name for name, column in reversed(output.names)}
    key = next((key for key in unique_keys(output) if key <= names.keys()), None)
    return (
        None if key is None else tuple(name for name, column in output.names if column in key and names[column] == name)
    )


def _sort_name(number: int) -> str:
    return f"_sort{number}"


def lower_output(node: Output, stream: Stream, builder: Builder, endpoints: Endpoints, zone: str) -> None:
    named = [*node.names, *((_sort_name(number), sort.column) for number, sort in enumerate(node.order))]
    columns = {name: pl.col(column.name) for name, column in named}
    write = write_of(node, zone)
    builder.add(SinkNode(describe(node), endpoints.sink(write), stream.place, columns, _message_key(write)))


def _message_key(write: Write) -> tuple[str, ...] | None:
    """The columns that a message's key is made of."""
    if (table := write.table) is None:
        return None
    given = tuple(column.name for column in table.columns if column.metadata == "key" and column.name in write.columns)
    is_keyed = table.primary_key or write.updating
    return given or broker_options.key_columns(table) or (write.key if is_keyed else None)
