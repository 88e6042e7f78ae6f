"""Store the clock and random values of rows that may be retracted, so that the same row is retracted.

Project k, seen = NOW()      =>     Project k, seen = value
  an updating input                   Stamp value = NOW()
"""

from rsqldb.sql.functions import call, is_volatile
from rsqldb.sql.ir.expressions import Call, Column, Expression, PythonCall, all_of, conjuncts, rewrite, walk
from rsqldb.sql.plan.graph import Sinks, map_expressions, new_column, transform, with_inputs
from rsqldb.sql.plan.nodes import Filter, MaterializeNonDeterministic, Node, Project
from rsqldb.sql.plan.properties.changes import is_updating


def materialize_nondeterminism(outputs: Sinks) -> Sinks:
    return transform(outputs, _remembered)


def _remembered(node: Node) -> Node:
    if not (isinstance(node, Project | Filter) and is_updating(node.input)):
        return node
    stored: dict[Expression, Column] = {}

    def store(part: Expression) -> Expression:
        if isinstance(part, Call) and is_volatile(part):
            return stored.setdefault(part, new_column(part.type, part.function))
        return part

    def remembered(value: Expression) -> Expression:
        if not any(isinstance(part, PythonCall) and is_volatile(part) for part in walk(value)):
            return rewrite(value, store)
        # Stored whole, since a call to Python must stay under the conditions that guard it.
        return store(all_of(call("is_true", part) for part in conjuncts(value)) if isinstance(node, Filter) else value)

    changed = map_expressions(node, remembered)
    if not stored:
        return node
    return with_inputs(
        changed,
        [MaterializeNonDeterministic(node.input, None, tuple((column, value) for value, column in stored.items()))],
    )
