"""Where a result follows the clock, write a column that is computed from it into the conditions that read it.

    Filter age < INTERVAL '1' HOUR          Filter NOW() - ts < INTERVAL '1' HOUR
      Project age = NOW() - ts        =>      Project age = NOW() - ts, ts

The column itself keeps the value that it had when its row came.
"""

from collections.abc import Iterable
from dataclasses import replace

from rsqldb.common.errors import SqlError
from rsqldb.common.types import BOOLEAN
from rsqldb.sql.functions import call, is_volatile
from rsqldb.sql.functions.monotonicity import JUDGE_ONCE, reads_clock, tests_clock
from rsqldb.sql.ir.expressions import Call, Column, Expression, Literal, columns_of, substitute, walk
from rsqldb.sql.plan.graph import Sinks, copy_of, map_expressions
from rsqldb.sql.plan.nodes import Aggregate, Binary, Node, Over, Project, Union
from rsqldb.sql.plan.properties.clock import rebuild_moving

Definitions = dict[Column, Expression | None]
"""A node's columns that come from the clock, in terms of its other columns. None where that cannot be said."""

_PICK_ONE_VALUE = ("min", "max", "first_value", "last_value")


def inline_clock(outputs: Sinks) -> Sinks:
    known: dict[Node, Definitions] = {}

    def inlined(before: Node, node: Node) -> Node:
        below = {column: value for source in before.inputs for column, value in known[source].items()}
        if below:
            node = map_expressions(node, lambda value: _inlined(value, below))
        if isinstance(node, Project):
            node, known[before] = _of_project(node, below)
        else:
            known[before] = _passed_on(node, below)
        return node

    return rebuild_moving(outputs, inlined)


def _inlined(part: Expression, below: Definitions, in_condition: bool = False) -> Expression:
    if isinstance(part, Call) and part.function not in ("is_null", "is_not_null"):
        in_condition |= part.type == BOOLEAN
        return replace(part, arguments=tuple(_inlined(argument, below, in_condition) for argument in part.arguments))
    if not (in_condition and isinstance(part, Column) and part in below):
        return part
    if (definition := below[part]) is None:
        raise SqlError(
            f"{part.label} is computed from the clock before an aggregate or a UNION, so a condition on it cannot be"
            f" kept current. Write NOW() in the condition itself; or, {JUDGE_ONCE}"
        )
    return definition


def _of_project(node: Project, below: Definitions) -> tuple[Project, Definitions]:
    """The projection, with a copy of each column that the definitions need."""
    copies = {value: column for column, value in node.outputs if isinstance(value, Column)}
    added: list[tuple[Column, Expression]] = []
    definitions: Definitions = {}
    for column, value in node.outputs:
        read = {part: below[part] for part in columns_of(value) & below.keys()}
        if tests_clock(value) or value.type == BOOLEAN or not (read or reads_clock(value)):
            continue
        whole = substitute(value, {part: known for part, known in read.items() if known})
        if None in read.values() or any(_is_random(part) for part in walk(whole)):
            definitions[column] = None
            continue
        for needed in _in_order(columns_of(whole) - copies.keys()):
            copies[needed] = copy_of(needed)
            added.append((copies[needed], needed))
        definitions[column] = substitute(whole, copies)
    return (replace(node, outputs=(*node.outputs, *added)) if added else node), definitions


def _passed_on(node: Node, below: Definitions) -> Definitions:
    definitions: Definitions = dict.fromkeys(below) if isinstance(node, Union) else dict(below)
    if isinstance(node, Aggregate | Over):
        for each in node.calls:
            if each.argument in below and each.function != "count":
                value = below[each.argument]
                is_same_in_all_rows = value and not columns_of(value) and each.function in _PICK_ONE_VALUE
                definitions[each.output] = _unless_null(each.output, value) if is_same_in_all_rows else None
    if isinstance(node, Binary):
        padded = {"left": [node.right], "right": [node.left], "full": [node.left, node.right]}.get(node.kind, [])
        definitions |= {c: _unless_null(c, below[c]) for side in padded for c in side.columns if c in below}
    columns = set(node.columns)
    return {c: value if columns_of(value) <= columns else None for c, value in definitions.items() if c in columns}


def _unless_null(column: Column, value: Expression | None) -> Expression | None:
    return value and call("case", call("is_null", column), Literal(None, value.type), value)


def _is_random(part: Expression) -> bool:
    return isinstance(part, Call) and not reads_clock(part) and is_volatile(part) and part.function != "proctime"


def _in_order(columns: Iterable[Column]) -> list[Column]:
    return sorted(columns, key=lambda column: column.id)
