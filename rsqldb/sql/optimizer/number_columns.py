"""Number the columns from 1, so that the same query always gives the same plan.

State is stored under these numbers. The columns of stateful operators come first, so that a change elsewhere in the
query leaves them theirs.
"""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from rsqldb.sql.ir.expressions import Column, Literal
from rsqldb.sql.plan.graph import Sinks, nodes_of, transform
from rsqldb.sql.plan.nodes import MatchRecognize, Node
from rsqldb.sql.plan.state import state_of


def number_columns(outputs: Sinks) -> Sinks:
    nodes = nodes_of(outputs)
    stateful = [part for node in nodes if state_of(node) for part in (*node.inputs, node)]
    columns = dict.fromkeys(column for node in stateful + nodes for column in node.columns)
    columns |= dict.fromkeys(term.output for node in nodes if isinstance(node, MatchRecognize) for term in node.terms)
    numbered = {column: replace(column, id=number) for number, column in enumerate(columns, 1)}

    def renumbered(value: Any) -> Any:
        if isinstance(value, Column):
            return numbered[value]
        if isinstance(value, tuple):
            return tuple(map(renumbered, value))
        return parts_renumbered(value) if is_dataclass(value) and not isinstance(value, Node | Literal) else value

    def parts_renumbered(value: Any) -> Any:
        return replace(value, **{field.name: renumbered(getattr(value, field.name)) for field in fields(value)})

    return transform(outputs, parts_renumbered)
