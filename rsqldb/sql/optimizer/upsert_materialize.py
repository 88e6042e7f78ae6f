"""Where a key must name one row and several rows may have it, the latest counts.

    Output to a table with PRIMARY KEY (k)         Output
      an updating result, not unique by k     =>     TopN 1 for each k, newest first

The same goes for a table without a key that is looked up by the join's key.
"""

from dataclasses import replace

from rsqldb.sql.ir.connector_descriptor import descriptor_of
from rsqldb.sql.plan.graph import Sinks, nodes_of, transform
from rsqldb.sql.plan.nodes import Columns, LookupJoin, Node, Scan, Sink, TopN
from rsqldb.sql.plan.properties.changes import is_updating, unique_keys


def upsert_materialize(outputs: Sinks) -> Sinks:
    return transform(outputs, _with_latest)


def _with_latest(node: Node) -> Node:
    if isinstance(node, Sink) and node.primary_key and is_updating(node.input):
        if not any(key <= set(node.primary_key) for key in unique_keys(node.input)):
            return replace(node, input=_latest(node.input, node.primary_key))
    elif isinstance(node, LookupJoin) and _is_outside(node.right):  # All its rows that match count.
        joined = {key.right for key in node.keys}
        return replace(node, latest_only=any(key <= joined for key in unique_keys(node.right)))
    elif isinstance(node, LookupJoin) and not unique_keys(node.right):
        if not is_updating(node.right):
            return replace(node, latest_only=True)
        return replace(node, right=_latest(node.right, tuple(key.right for key in node.keys)))
    return node


def _is_outside(node: Node) -> bool:
    scans = [each for each in nodes_of([node]) if isinstance(each, Scan)]
    return bool(scans) and not is_updating(node) and all(descriptor_of(scan.table).looks_up for scan in scans)


def _latest(node: Node, key: Columns) -> TopN:
    return TopN(node, tuple(dict.fromkeys(key)), (), "row_number", 1, None, newest_first=True)
