"""A query that names whole keys of a materialized view reads just their messages, through the key index.

Filter id = 7            =>     Filter id = 7
  Upsert by id                    Upsert by id
    Scan totals                     Scan totals, looks up 1 key
"""

from dataclasses import replace
from decimal import Decimal
from itertools import product
from math import prod

from rsqldb.common.types import SqlType, TypeKind
from rsqldb.sql.functions import can_fail
from rsqldb.sql.functions.literals import exact_as
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, conjuncts
from rsqldb.sql.plan.graph import Sinks, nodes_of, rebuild, shared_nodes
from rsqldb.sql.plan.nodes import ChangelogNormalize, Filter, Node, Project, Scan

MAX_KEYS = 1_000

Keys = tuple[tuple[Literal, ...], ...]


def point_lookup(outputs: Sinks) -> Sinks:
    if any(output.table for output in outputs):  # A job reads each message once anyway.
        return outputs
    shared = shared_nodes(outputs)
    found: dict[Node, Keys] = {}
    for node in nodes_of(outputs):
        if isinstance(node, Filter) and (scan := _scan_beneath(node, shared)) and (keys := _keys(scan, node.condition)):
            found[scan] = keys

    def with_keys(before: Node, node: Node) -> Node:
        return replace(node, keys=found[before]) if isinstance(node, Scan) and before in found else node

    return rebuild(outputs, with_keys)


def _scan_beneath(above: Filter, shared: set[Node]) -> Scan | None:
    node = above.input
    while isinstance(node, ChangelogNormalize | Project) and node not in shared:
        node = node.input
    if not isinstance(node, Scan) or node in shared or not node.table.view_key:
        return None
    # A watermark needs every row, and so may an option from a hint.
    return None if node.event_time or node.table.options else node


def _keys(scan: Scan, condition: Expression) -> Keys:
    columns = {declared.name: column for column, declared in scan.fields}
    choices = [
        min(filter(None, (_values(columns[name], part) for part in conjuncts(condition))), key=len, default=[])
        for name in scan.table.view_key or ()
    ]
    return tuple(product(*choices)) if prod(map(len, choices)) <= MAX_KEYS else ()


def _values(column: Column, test: Expression) -> list[Literal]:
    """The values of which the column has one wherever the test is true. Empty if it says no such thing."""
    match test:
        case Call("or", parts):
            found = [_values(column, part) for part in parts]
            return list(dict.fromkeys(value for values in found for value in values)) if all(found) else []
        case Call("=" | "in", (first, *others)) if is_value_of(first, column):
            return _constants(column, others)
        case Call("=", (first, second)) if is_value_of(second, column):
            return _constants(column, [first])
    return []


def is_value_of(value: Expression, column: Expression) -> bool:
    """A comparison may widen an exact number."""
    match value:
        case Call("cast", (inner, *_), to) if inner == column and _is_exact(to) and _is_exact(column.type):
            return (to.scale or 0) >= (column.type.scale or 0) and not can_fail(value)
    return value == column


def _is_exact(type_: SqlType) -> bool:
    return type_.is_integer or type_.kind == TypeKind.DECIMAL


def _constants(column: Column, values: list[Expression]) -> list[Literal]:
    """In the column's type, as its keys are spelled."""
    keys: list[Literal | None] = []
    for value in values:
        if not isinstance(value, Literal):
            return []
        if value.value is None:
            continue
        if value.type.dtype == column.type.dtype:
            keys.append(value)
        elif _is_exact(value.type) and _is_exact(column.type):
            keys.append(exact_as(Decimal(str(value.value)), column.type))
        else:
            return []
    return list(dict.fromkeys(filter(None, keys)))
