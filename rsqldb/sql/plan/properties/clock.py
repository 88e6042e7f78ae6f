"""Conditions on the clock in a plan."""

from collections.abc import Callable

from rsqldb.sql.functions.monotonicity import reads_clock
from rsqldb.sql.ir.expressions import Expression, all_of, columns_of, conjuncts
from rsqldb.sql.plan.graph import Sinks, compute, nodes_of, rebuild, where
from rsqldb.sql.plan.nodes import Binary, Filter, JoinKind, Node, Project, TemporalFilter


def uses_clock(output: Node) -> bool:
    return any(reads_clock(value) for node in nodes_of([output]) for value in _expressions(node))


def follows_clock(outputs: Sinks) -> bool:
    """Whether the result can change with no input."""
    return any(isinstance(node, TemporalFilter) for node in nodes_of(outputs))


def rebuild_moving(outputs: Sinks, rule: Callable[[Node, Node], Node]) -> Sinks:
    """`rebuild` for the outputs that follow the clock. The others keep the nodes that they share with those."""
    rebuilt = iter(rebuild(tuple(output for output in outputs if output.follows_clock), rule))
    return tuple(next(rebuilt) if output.follows_clock else output for output in outputs)


def clock_on_sides(left: Node, right: Node, kind: JoinKind, condition: Expression) -> tuple[Node, Node, Expression]:
    """A join's sides and condition, with each part that reads the clock and one side only computed on that side."""
    sides, rest = [left, right], []
    may_filter = kind in ("inner", "right", "semi"), kind not in ("right", "full")
    for part in conjuncts(condition):
        readers = [side for side in (1, 0) if columns_of(part) <= set(sides[side].columns)]
        if not readers or not reads_clock(part):
            rest.append(part)
        elif may_filter[side := readers[0]]:
            sides[side] = where(sides[side], [part])
        else:
            sides[side], (holds,) = compute(sides[side], [part], "holds")
            rest.append(holds)
    return sides[0], sides[1], all_of(rest)


def _expressions(node: Node) -> list[Expression]:
    if isinstance(node, Project):
        return [value for _, value in node.outputs]
    return [node.condition] if isinstance(node, Filter | Binary) else []
