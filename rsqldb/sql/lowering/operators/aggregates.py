"""Lowers windows, aggregates, window functions and top-N."""

from typing import Any

from rsqldb.sql.functions.python.accumulators import Accumulator
from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder, closing_of, labels, name_of, names, sort_keys
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.state import chosen_ttl_us
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.operators.aggregates.windowed.panes import PaneAggregate
from rsqldb_engine.operators.aggregates.windowed.sessions import SessionAggregate
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.over.calls import Frame, OverCall
from rsqldb_engine.operators.over.over import Over
from rsqldb_engine.operators.ranking.large_top_n import LargeTopN
from rsqldb_engine.operators.ranking.top_n import TopN
from rsqldb_engine.operators.windows.assign_sessions import AssignSessions
from rsqldb_engine.operators.windows.assign_windows import AssignWindows
from rsqldb_engine.operators.windows.emit_on_watermark import EmitOnWatermark
from rsqldb_engine.operators.windows.sort_by_time import SortByTime
from rsqldb_engine.operators.windows.updating_sessions import UpdatingSessionAggregate


def _timely(windowing: nodes.Windowing, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    if windowing.timing and not windowing.timing.drops_late:
        return stream
    windows = None if isinstance(windowing.shape, nodes.SessionWindows) else windowing.shape
    drops_late = windowing.timing is not None or windowing.revisable
    return builder.timely(stream, windowing.time, drops_late=drops_late, windows=windows)


def _window_columns(windowing: nodes.Windowing) -> dict[str, Any]:
    bounds = {"start": windowing.start, "end": windowing.end, "stamp": windowing.stamp}
    return {"time": windowing.time.name} | {role: name_of(column) for role, column in bounds.items()}


def _session_arguments(windowing: nodes.Windowing, sessions: nodes.SessionWindows) -> dict[str, Any]:
    watermark_lag = windowing.timing and windowing.timing.watermark_lag
    return {"gap_us": sessions.gap_us, "zone": sessions.zone, "watermark_lag": watermark_lag, "early": windowing.early}


def lower_window(
    node: nodes.Window, stream: LoweredNode, needed: nodes.Columns, builder: TopologyBuilder
) -> LoweredNode:
    windowing, shape = node.windowing, node.windowing.shape
    stream = _timely(windowing, stream, builder)
    if isinstance(shape, nodes.SessionWindows):
        arguments = _window_columns(windowing) | _session_arguments(windowing, shape)
        sessions = AssignSessions(schema=stream.schema, keys=names(shape.keys), updating=stream.updating, **arguments)
        return builder.operator(node, sessions, stream)
    kept = [column for column in stream.columns if column in needed]
    operator = AssignWindows(windows=shape, keep=names(kept), **_window_columns(windowing))
    return builder.operator(node, operator, stream, columns=(*kept, *node.adds))


def lower_emit(node: nodes.EmitOnWatermark, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    time, watermark_lag = node.trigger.column.name, node.trigger.watermark_lag
    operator = EmitOnWatermark(schema=stream.schema, time=time, watermark_lag=watermark_lag, updating=stream.updating)
    return builder.operator(node, operator, stream, columns=stream.columns)


def call_arguments(call: nodes.AggregateCall) -> dict[str, Any]:
    return {
        "function": call.function,
        "argument": name_of(call.argument),
        "output": call.output.name,
        "dtype": call.output.type.dtype,
        "distinct": call.distinct,
        "filter": name_of(call.filter),
        "separator": call.separator,
        "skip_nulls": call.skip_nulls,
        "merge": Accumulator(call.python.code).merge if call.python else None,
        "fraction": call.fraction,
        "order": sort_keys(call.order),
    }


def lower_aggregate(node: nodes.Aggregate, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    shared: dict[str, Any] = {
        "schema": {column.name: column.type.dtype for column in stream.columns if column in node.uses},
        "keys": names(node.keys),
        "calls": [AggregateCall(**call_arguments(call)) for call in node.calls],
        "labels": labels(node.columns),
    }
    windowing = node.windowing
    if windowing is None:
        ttl_us = chosen_ttl_us(node.ttl_us, builder.ttl_us)
        operator = Aggregate(**shared, updating=stream.updating, closing=closing_of(node.closing), ttl_us=ttl_us)
        return builder.operator(node, operator, stream)
    fused: Operator
    if isinstance(shape := windowing.shape, nodes.SessionWindows) and stream.updating:
        fused = UpdatingSessionAggregate(**shared, **_window_columns(windowing), gap_us=shape.gap_us, zone=shape.zone)
    elif isinstance(windowing.shape, nodes.SessionWindows):
        fused = SessionAggregate(
            **shared, **_window_columns(windowing), **_session_arguments(windowing, windowing.shape)
        )
    else:
        assert windowing.timing is not None
        watermark_lag = windowing.timing.watermark_lag
        fused = PaneAggregate(
            **shared, **_window_columns(windowing), watermark_lag=watermark_lag, windows=windowing.shape
        )
    return builder.operator(node, fused, _timely(windowing, stream, builder))


def lower_over(node: nodes.Over, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    stream = builder.judged(stream, node.timing)
    if isinstance(node, nodes.TimeSort) and node.timing:
        order = sort_keys(node.order + node.ties)
        sort = SortByTime(schema=stream.schema, order=order, watermark_lag=node.timing.watermark_lag)
        return builder.operator(node, sort, stream)
    if not node.calls:
        return stream
    calls = [
        OverCall(
            **call_arguments(call),
            frame=Frame(call.unit, call.start, call.end),
            offset=call.offset,
            default=name_of(call.default),
        )
        for call in node.calls
    ]
    operator = Over(
        schema=stream.schema,
        partition=names(node.partition),
        order=sort_keys(node.order),
        ties=sort_keys(node.order + node.ties)[len(node.order) :],
        calls=calls,
        updating=stream.updating,
        watermark_lag=node.timing.watermark_lag if node.timing and not is_updating(node) else None,
        ttl_us=builder.ttl_us,
        labels=labels(node.columns),
    )
    return builder.operator(node, operator, stream)


def lower_top_n(node: nodes.TopN, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    if node.is_large and builder.ttl_us is None:
        large = LargeTopN(
            schema=stream.schema,
            partition=names(node.partition),
            order=sort_keys(node.order + node.ties),
            limit=node.limit,
            updating=stream.updating,
        )
        return builder.operator(node, large, stream)
    operator = TopN(
        schema=stream.schema,
        partition=names(node.partition),
        order=sort_keys(node.order + node.ties),
        ranking=node.ranking,
        limit=node.limit,
        rank=name_of(node.rank),
        updating=stream.updating,
        closing=closing_of(node.closing),
        first_wins=node.first_wins,
        ttl_us=builder.ttl_us,
    )
    return builder.operator(node, operator, stream)
