"""Links the code of Python functions into a plan, just before it runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from rsqldb.sql.ir.expressions import Expression, PythonCall, PythonFunction, rewrite
from rsqldb.sql.plan.graph import Sinks, map_expressions, transform
from rsqldb.sql.plan.nodes import Aggregate, AggregateCall, MatchRecognize, MaterializeNonDeterministic, Node, Over


def link(outputs: Sinks, code_of: Callable[[PythonFunction], Any]) -> Sinks:
    @cache
    def linked(function: PythonFunction) -> PythonFunction:
        return replace(function, code=code_of(function))

    def in_part(part: Expression) -> Expression:
        return replace(part, python=linked(part.python)) if isinstance(part, PythonCall) else part

    def in_call(call: AggregateCall) -> AggregateCall:
        return replace(call, python=call.python and linked(call.python))

    def in_node(node: Node) -> Node:
        if isinstance(node, MaterializeNonDeterministic):
            return replace(node, outputs=tuple((column, rewrite(value, in_part)) for column, value in node.outputs))
        if isinstance(node, Aggregate | Over):
            calls: Any = tuple(map(in_call, node.calls))
            return replace(node, calls=calls)
        if isinstance(node, MatchRecognize):
            node = replace(
                node, terms=tuple(replace(t, aggregate=t.aggregate and in_call(t.aggregate)) for t in node.terms)
            )
        return map_expressions(node, lambda value: rewrite(value, in_part))

    return transform(outputs, in_node)


def functions_of(outputs: Sinks) -> list[PythonFunction]:
    found: list[PythonFunction] = []
    link(outputs, found.append)
    return found
