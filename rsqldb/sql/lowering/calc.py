"""Lowers the stateless nodes, such as filters and projections."""

from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder, condition_of, formula, labels, name_of, names
from rsqldb.sql.lowering.change_events import event_completer, scan_beneath
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.describe import describe
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.change_events import EventUpsert
from rsqldb_engine.operators.changelog import Changelog
from rsqldb_engine.operators.nondeterministic import MaterializeNonDeterministic
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.union import Union
from rsqldb_engine.operators.unnest import Unnest
from rsqldb_engine.operators.upsert import Upsert


def lower_filter(node: nodes.Filter, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    shown = labels(stream.columns)
    operator = Calc(condition=condition_of(node.condition), outputs=None, keep=names(stream.columns), labels=shown)
    return builder.operator(node, operator, stream, columns=stream.columns)


def lower_project(
    node: nodes.Project, below: nodes.Filter | None, stream: LoweredNode, builder: TopologyBuilder
) -> LoweredNode:
    """A filter just below is done by the same operator."""
    kept = [column for column, value in node.outputs if column == value]
    if below is None and len(kept) == len(node.outputs) == len(stream.columns):
        return stream
    operator = Calc(
        condition=condition_of(below.condition) if below else None,
        outputs=formula((column, value) for column, value in node.outputs if column != value),
        keep=names(kept),
        labels=labels(stream.columns),
    )
    return builder.operator(node, operator, stream, label=f"{describe(below)}; {describe(node)}" if below else None)


def lower_changes(node: nodes.ChangelogNormalize, stream: LoweredNode, builder: TopologyBuilder) -> LoweredNode:
    rows = [column for column in stream.columns if column != node.deleted]
    schema = {column.name: column.type.dtype for column in rows}
    deleted, arrival = node.deleted.name, name_of(node.arrival)
    scan, key, ttl_us = scan_beneath(node), names(node.key), builder.ttl_us
    operator: Operator
    if completer := event_completer(scan, stream.columns):
        operator = EventUpsert(
            schema=schema, key=key, deleted=deleted, arrival=arrival, ttl_us=ttl_us, completer=completer
        )
    elif node.key:
        operator = Upsert(schema=schema, key=key, deleted=deleted, arrival=arrival, ttl_us=ttl_us)
    else:
        carried = [column.name for column, declared in scan.fields if declared.format_metadata and column in rows]
        operator = Changelog(schema=schema, deleted=deleted, arrival=arrival, labels=labels(rows), carried=carried)
    return builder.operator(node, operator, stream)


def lower_nondeterministic(
    node: nodes.MaterializeNonDeterministic, stream: LoweredNode, builder: TopologyBuilder
) -> LoweredNode:
    operator = MaterializeNonDeterministic(
        schema=stream.schema,
        updating=stream.updating,
        arrival=name_of(node.arrival),
        formula=formula(node.outputs),
        labels=labels(stream.columns),
    )
    return builder.operator(node, operator, stream)


def lower_union(node: nodes.Union, streams: list[LoweredNode], builder: TopologyBuilder) -> LoweredNode:
    return builder.operator(node, Union(columns=names(node.outputs), updating=is_updating(node)), *streams)


def lower_unnest(
    node: nodes.Unnest, stream: LoweredNode, needed: nodes.Columns, builder: TopologyBuilder
) -> LoweredNode:
    kept = [column for column in stream.columns if column in needed]
    operator = Unnest(
        array=node.array.name,
        keep=names(kept),
        elements=names(node.elements),
        ordinal=name_of(node.ordinal),
        outer=node.outer,
        fields=node.spread,
        condition=condition_of(node.condition),
        labels=labels((*stream.columns, *node.adds)),
    )
    return builder.operator(node, operator, stream, columns=(*kept, *node.adds))
