"""Write only the rows that an EXISTS or IN lets through, and not every row with its answer.

Filter NOT found               =>     Join anti
  Join mark -> found
"""

from dataclasses import replace

from rsqldb.common.types import BOOLEAN
from rsqldb.sql.ir.expressions import FALSE, TRUE, Call, conjuncts
from rsqldb.sql.plan.graph import Sinks, extend, transform, where
from rsqldb.sql.plan.nodes import Filter, Join, Node


def find_semi_joins(outputs: Sinks) -> Sinks:
    return transform(outputs, _semi_join)


def _semi_join(node: Node) -> Node:
    if not (isinstance(node, Filter) and isinstance(join := node.input, Join) and join.mark):
        return node
    predicates = conjuncts(node.condition)
    unmatched = Call("not", (join.mark,), BOOLEAN)
    if join.mark in predicates:
        joined = extend(replace(join, kind="semi", mark=None), [(join.mark, TRUE)])
        return where(joined, (predicate for predicate in predicates if predicate != join.mark))
    if unmatched in predicates:
        joined = extend(replace(join, kind="anti", mark=None), [(join.mark, FALSE)])
        return where(joined, (predicate for predicate in predicates if predicate != unmatched))
    return node
