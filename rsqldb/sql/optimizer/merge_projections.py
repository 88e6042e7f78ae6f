"""Compute in one go what is written as projections on top of each other.

Project c = b + 1          =>     Project c = a * 2 + 1
  Project b = a * 2
"""

from collections import Counter

from rsqldb.sql.functions import is_volatile
from rsqldb.sql.ir.expressions import Call, substitute, walk
from rsqldb.sql.plan.graph import Sinks, rebuild, shared_nodes
from rsqldb.sql.plan.nodes import Node, Project


def merge_projections(outputs: Sinks) -> Sinks:
    shared_before = shared_nodes(outputs)
    shared: set[Node] = set()

    def merge(before: Node, node: Node) -> Node:
        if isinstance(node, Project):
            node = _merged(node, node.input) if isinstance(node.input, Project) and node.input not in shared else node
            if dict(node.outputs) == {column: column for column in node.input.columns}:
                node = node.input
        if before in shared_before:
            shared.add(node)
        return node

    return rebuild(outputs, merge)


def _merged(outer: Project, inner: Project) -> Project:
    reads = Counter(part for _, value in outer.outputs for part in walk(value) if not isinstance(part, Call))
    for column, value in inner.outputs:
        if isinstance(value, Call) and (reads[column] > 1 or is_volatile(value)):
            return outer
    values = dict(inner.outputs)
    return Project(inner.input, tuple((column, substitute(value, values)) for column, value in outer.outputs))
