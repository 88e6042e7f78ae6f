"""Give an event time to the tables that declare no WATERMARK.

A stored result inherits the time columns of its query, and the one that this query uses is chosen. In any other table,
the column that a window or a row pattern names is the event time.

    Window by ts       =>     Window by ts
      Scan t                    Scan t, windows triggered by ts
"""

from collections.abc import Iterator
from dataclasses import replace

from rsqldb.sql.ir.expressions import Column, Expression, columns_of
from rsqldb.sql.ir.relations import StoredTime
from rsqldb.sql.plan.graph import Sinks, nodes_of, rebuild
from rsqldb.sql.plan.nodes import (
    Aggregate,
    Binary,
    EventTime,
    MatchRecognize,
    Node,
    Over,
    Scan,
    Sink,
    TemporalJoin,
    TopN,
    Window,
    WindowBound,
)
from rsqldb.sql.plan.properties.lineage import at_sources, underlying_time, watermarks_read_by
from rsqldb.sql.plan.properties.times import as_time_of


def infer_event_time(outputs: Sinks) -> Sinks:
    mode, every = outputs[0].runtime_mode, nodes_of(outputs)
    chosen: dict[Node, EventTime] = {}
    for node in sorted(every, key=lambda node: not isinstance(node, Window | MatchRecognize)):
        for scan, time in _times_used(node):
            is_declared = scan.event_time and not any(each.revisable for each in scan.table.time_columns)
            if scan not in chosen and (event_time := scan.event_time if is_declared else _event_time(scan, time, node)):
                chosen[scan] = event_time

    def with_event_time(before: Node, node: Node) -> Node:
        if not isinstance(node, Scan) or not (event_time := chosen.get(before, node.event_time)):
            return node
        if mode == "batch" or (mode == "bounded" and event_time.strategy == "revisable"):
            event_time = replace(event_time, strategy="batch" if mode == "batch" else "final")
        return replace(node, event_time=event_time)

    return rebuild(outputs, with_event_time)


def _times_used(node: Node) -> Iterator[tuple[Scan, Expression]]:
    """The values that a node could close or order its work by, at their sources."""
    columns: list[Column] = []
    match node:
        case Window():
            columns = [node.windowing.time]
        case Aggregate(keys=keys) | TopN(partition=keys):
            columns = list(keys)
        case Over(order=(first, *_)) | MatchRecognize(order=(first, *_)):
            columns = [first.column]
        case TemporalJoin():
            columns = [node.as_of]
        case Binary():
            columns = [column for side in node.inputs for column in side.columns if column in node.uses]
        case Sink(times=()):
            columns = [column for _, column in node.names]
    for side in node.inputs:
        for column in (*columns, *watermarks_read_by(node)):
            yield from at_sources(side, column, through_revisions=True) or ()
    if isinstance(node, TemporalJoin):
        for scan in (below for below in nodes_of([node.right]) if isinstance(below, Scan)):
            yield from ((scan, column) for column, _ in scan.fields)


def _event_time(scan: Scan, time: Expression, user: Node) -> EventTime | None:
    columns = {declared.name: column for column, declared in scan.fields}
    stored = {
        columns[each.column]: each
        for each in scan.table.time_columns
        if each.anchor in columns and each.column in columns
    }
    found = stored.get(made) if isinstance(made := underlying_time(time), Column) else None
    if found is None:
        names_time = isinstance(user, Window) or (isinstance(user, MatchRecognize) and time.type.is_timestamp)
        return EventTime(time, time, "revisable") if names_time and columns_of(time) else None
    if isinstance(user, Aggregate | TopN) and not found.is_window_bound:
        return None
    anchor = as_time_of(columns[found.anchor])
    bounds = tuple(
        _bound(column, each) for column, each in stored.items() if each.anchor == found.anchor and each.is_window_bound
    )
    return EventTime(anchor, anchor, "revisable" if found.revisable else "inherited", bounds)


def _bound(column: Column, stored: StoredTime) -> WindowBound:
    return WindowBound(column, stored.lag_us, stored.grain_us)
