"""Keep state in order where a step would otherwise read all of it: in a very large top-N, and where rows are compared
with a value that changes.

Join on CAST(v AS DOUBLE) > avg(v)        =>     Join on value > avg(v), by ranges
  Scan t                                           Project value = CAST(v AS DOUBLE)
  Aggregate AVG(v)                                   Scan t
                                                   Aggregate AVG(v)
"""

from dataclasses import replace

from rsqldb.sql.functions import can_fail, is_volatile
from rsqldb.sql.ir.expressions import Call, columns_of
from rsqldb.sql.plan.graph import Sinks, compute, transform
from rsqldb.sql.plan.nodes import Aggregate, Join, Node, Project, TopN
from rsqldb.sql.plan.properties.changes import is_updating, unique_keys

LARGE_LIMIT = 10_000
"""Reading so many top rows costs about as much as the rest of a small step."""

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def order_state(outputs: Sinks) -> Sinks:
    return transform(outputs, _ordered)


def _ordered(node: Node) -> Node:
    match node:
        case TopN(ranking="row_number", rank=None, closing=None) if node.limit > LARGE_LIMIT and not node.first_wins:
            return replace(node, is_large=True)
        case Project(input=Join() as join) | Aggregate(input=Join() as join) if node.uses <= set(join.left.columns):
            return node if (ordered := _by_ranges(join)) is join else replace(node, input=ordered)
    return node


def _by_ranges(node: Join) -> Join:
    test = node.condition
    if node.kind != "inner" or node.keys or node.interval:
        return node
    if not isinstance(test, Call) or test.function not in _MIRRORED:
        return node
    if not is_updating(node.right) or all(unique_keys(node.right)) or can_fail(test) or is_volatile(test):
        return node
    function, (value, bound) = test.function, test.arguments
    if set(columns_of(value)) <= set(node.right.columns):
        function, value, bound = _MIRRORED[function], bound, value
    are_apart = set(columns_of(value)) <= set(node.left.columns) and set(columns_of(bound)) <= set(node.right.columns)
    if not are_apart or value.type.dtype != bound.type.dtype or value.type.members:
        return node
    (left, (value,)), (right, (bound,)) = compute(node.left, [value]), compute(node.right, [bound])
    condition = replace(test, function=function, arguments=(value, bound))
    return replace(node, left=left, right=right, condition=condition, by_ranges=True)
