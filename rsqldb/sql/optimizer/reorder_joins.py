"""Join a table only once a condition ties it to those before it, so that no cross product is kept needlessly.

Join a.k = c.k AND b.k = c.k          Join b.k = c.k
  Join                                  Join a.k = c.k
    Scan a                       =>       Scan a
    Scan b                                Scan c
  Scan c                                Scan b
"""

from rsqldb.sql.functions import can_fail
from rsqldb.sql.ir.expressions import Expression, all_of, columns_of, conjuncts
from rsqldb.sql.plan.graph import Sinks, transform
from rsqldb.sql.plan.nodes import Join, Node


def reorder_joins(outputs: Sinks) -> Sinks:
    return transform(outputs, _reordered)


def _reordered(node: Node) -> Node:
    joins = _chain(node)
    if len(joins) < 2 or not _products(node) or any(join.ttls_us != (None, None) for join in joins):
        return node
    joined, waiting = joins[0].left, [join.right for join in joins]
    predicates = [part for join in joins for part in conjuncts(join.condition)]
    # What can fail stays with the last join, where it sees no more rows than it did.
    movable = [part for part in predicates if not can_fail(part)]
    while waiting:
        table = next((table for table in waiting if _ties(movable, joined, table)), waiting[0])
        waiting.remove(table)
        known = {*joined.columns, *table.columns}
        due = [part for part in predicates if not waiting or (part in movable and columns_of(part) <= known)]
        predicates = [part for part in predicates if part not in due]
        joined = Join(joined, table, "inner", all_of(due))
    return joined if _products(joined) < _products(node) else node


def _chain(node: Node) -> list[Join]:
    """The inner joins that each add a table to the one before, from the first."""
    return [*_chain(node.left), node] if isinstance(node, Join) and node.kind == "inner" else []


def _products(node: Node) -> int:
    return sum(not _ties(conjuncts(join.condition), join.left, join.right) for join in _chain(node))


def _ties(predicates: list[Expression], one: Node, other: Node) -> bool:
    left, right = set(one.columns), set(other.columns)
    return any(read & left and read & right and read <= left | right for read in map(columns_of, predicates))
