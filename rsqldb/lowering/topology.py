"""Each node of a plan becomes its operator."""

from rsqldb.endpoints import Endpoints
from rsqldb.lowering import edges, groups, joins, rows
from rsqldb.lowering.builder import Builder, Stream
from rsqldb.optimizer.prune_columns import needed_columns
from rsqldb.plan import nodes
from rsqldb.plan.graph import Outputs, nodes_of, shared_nodes
from rsqldb_engine.topology import Topology


def lower_outputs(outputs: Outputs, endpoints: Endpoints, zone: str, ttl_us: int | None) -> Topology:
    builder, needed, every = Builder(ttl_us), needed_columns(outputs), nodes_of(outputs)
    beneath_projections = {node.input for node in every if isinstance(node, nodes.Project)} - shared_nodes(outputs)
    fused = {node for node in beneath_projections if isinstance(node, nodes.Filter)}
    streams: dict[nodes.Node, Stream] = {}
    for node in every:
        inputs = [streams[source] for source in node.inputs]
        if node in fused:
            streams[node] = inputs[0]
        elif isinstance(node, nodes.Scan):
            streams[node] = edges.lower_scan(node, builder, endpoints, zone)
        elif isinstance(node, nodes.Output):
            edges.lower_output(node, inputs[0], builder, endpoints, zone)
        elif isinstance(node, nodes.Project):
            below = node.input if isinstance(node.input, nodes.Filter) and node.input in fused else None
            streams[node] = rows.lower_project(node, below, inputs[0], builder)
        else:
            streams[node] = _operator(node, inputs, tuple(c for c in node.columns if c in needed[node]), builder)
    return Topology(tuple(builder.nodes))


def _operator(node: nodes.Node, inputs: list[Stream], needed: nodes.Columns, builder: Builder) -> Stream:
    match node:
        case nodes.Values():
            return edges.lower_values(node, builder)
        case nodes.Filter():
            return rows.lower_filter(node, inputs[0], builder)
        case nodes.Changes():
            return rows.lower_changes(node, inputs[0], builder)
        case nodes.Stamp():
            return rows.lower_stamp(node, inputs[0], builder)
        case nodes.Union():
            return rows.lower_union(node, inputs, builder)
        case nodes.Unnest():
            return rows.lower_unnest(node, inputs[0], needed, builder)
        case nodes.Window():
            return groups.lower_window(node, inputs[0], needed, builder)
        case nodes.Aggregate():
            return groups.lower_aggregate(node, inputs[0], builder)
        case nodes.Over():
            return groups.lower_over(node, inputs[0], builder)
        case nodes.TopN():
            return groups.lower_top_n(node, inputs[0], builder)
    assert isinstance(node, nodes.Binary)
    return joins.lower_join(node, inputs[0], inputs[1], needed, builder)
