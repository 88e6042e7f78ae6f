"""Lowers a whole plan: each node becomes its operator."""

from rsqldb.sql.connector_factory import ConnectorFactory
from rsqldb.sql.lowering import calc, connectors
from rsqldb.sql.lowering.builder import LoweredNode, TopologyBuilder
from rsqldb.sql.lowering.external_lookups import external_lookups
from rsqldb.sql.lowering.operators import aggregates, joins
from rsqldb.sql.lowering.operators.match_recognize import lower_match_recognize
from rsqldb.sql.lowering.operators.temporal_filter import lower_temporal_filter
from rsqldb.sql.optimizer.prune_columns import needed_columns
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.graph import Sinks, nodes_of, shared_nodes
from rsqldb_engine.topology import Topology


def lower_outputs(outputs: Sinks, connector_factory: ConnectorFactory, zone: str, ttl_us: int | None) -> Topology:
    builder, needed, every = TopologyBuilder(ttl_us), needed_columns(outputs), nodes_of(outputs)
    beneath_projections = {node.input for node in every if isinstance(node, nodes.Project)} - shared_nodes(outputs)
    fused = {node for node in beneath_projections if isinstance(node, nodes.Filter)}
    unshared = set(every) - shared_nodes(outputs)
    conditions = {n.input: n.condition for n in every if isinstance(n, nodes.Filter) and n.input in unshared}
    versioned = set(nodes_of(node.right for node in every if isinstance(node, nodes.TemporalJoin)))
    lookups = external_lookups(outputs)
    looked_up = {lookup.scan for lookup in lookups.values()}
    streams: dict[nodes.Node, LoweredNode] = {}
    for node in every:
        inputs = [streams[source] for source in node.inputs]
        if node in fused:
            streams[node] = inputs[0]
        elif isinstance(node, nodes.Scan):
            streams[node] = connectors.lower_scan(
                node,
                conditions.get(node),
                builder,
                connector_factory,
                zone,
                is_versioned=node in versioned,
                is_lookup=node in looked_up,
            )
        elif isinstance(node, nodes.Sink):
            connectors.lower_output(node, inputs[0], builder, connector_factory, zone)
        elif isinstance(node, nodes.Project):
            below = node.input if isinstance(node.input, nodes.Filter) and node.input in fused else None
            streams[node] = calc.lower_project(node, below, inputs[0], builder)
        elif isinstance(node, nodes.Binary):
            given = tuple(column for column in node.columns if column in needed[node])
            streams[node] = joins.lower_join(node, inputs[0], inputs[1], given, builder, lookups.get(node))
        else:
            streams[node] = _operator(node, inputs, tuple(c for c in node.columns if c in needed[node]), builder)
    return Topology(tuple(builder.nodes))


def _operator(
    node: nodes.Node, inputs: list[LoweredNode], needed: nodes.Columns, builder: TopologyBuilder
) -> LoweredNode:
    match node:
        case nodes.ConstantRows():
            return connectors.lower_values(node, builder)
        case nodes.Filter():
            return calc.lower_filter(node, inputs[0], builder)
        case nodes.TemporalFilter():
            return lower_temporal_filter(node, inputs[0], builder)
        case nodes.ChangelogNormalize():
            return calc.lower_changes(node, inputs[0], builder)
        case nodes.MaterializeNonDeterministic():
            return calc.lower_nondeterministic(node, inputs[0], builder)
        case nodes.Union():
            return calc.lower_union(node, inputs, builder)
        case nodes.Unnest():
            return calc.lower_unnest(node, inputs[0], needed, builder)
        case nodes.Window():
            return aggregates.lower_window(node, inputs[0], needed, builder)
        case nodes.EmitOnWatermark():
            return aggregates.lower_emit(node, inputs[0], builder)
        case nodes.Aggregate():
            return aggregates.lower_aggregate(node, inputs[0], builder)
        case nodes.Over():
            return aggregates.lower_over(node, inputs[0], builder)
        case nodes.MatchRecognize():
            return lower_match_recognize(node, inputs[0], builder)
        case nodes.TopN():
            return aggregates.lower_top_n(node, inputs[0], builder)
    raise AssertionError(node)
