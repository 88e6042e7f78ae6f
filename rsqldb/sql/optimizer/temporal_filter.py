"""Where a result follows the clock, keep its conditions on the clock current with timers.

    Filter v > 0 AND ts > NOW() - INTERVAL '1' HOUR     =>     Temporal filter ts > NOW() - INTERVAL '1' HOUR
                                                                 Filter v > 0

A condition on one side of a join goes below it, so that the join too frees the rows that leave.
"""

from dataclasses import replace

from rsqldb.common.errors import SqlError
from rsqldb.sql.functions import can_fail, is_volatile, show
from rsqldb.sql.functions.monotonicity import JUDGE_ONCE, clock_comparisons, reads_clock, tests_clock
from rsqldb.sql.functions.registry import FUNCTIONS
from rsqldb.sql.ir.expressions import TRUE, Call, Column, Expression, all_of, columns_of, conjuncts, rewrite, substitute
from rsqldb.sql.plan.graph import Sinks, extend, new_column, shared_nodes, where
from rsqldb.sql.plan.nodes import Binary, Filter, Join, Node, Project, TemporalFilter
from rsqldb.sql.plan.properties.clock import clock_on_sides, rebuild_moving


def temporal_filter(outputs: Sinks) -> Sinks:
    return _with_timers(rebuild_moving(outputs, lambda _, node: _out_of_join(node)))


def _out_of_join(node: Node) -> Node:
    if not isinstance(node, Binary) or not reads_clock(node.condition):
        return node
    if isinstance(node, Join):
        left, right, condition = clock_on_sides(node.left, node.right, node.kind, node.condition)
        node = replace(node, left=left, right=right, condition=condition)
    moving = [part for part in conjuncts(node.condition) if reads_clock(part)]
    if moving and node.kind != "inner":
        raise SqlError(
            f"{show(moving[0])} cannot be kept current in this join or subquery. Compare the clock with the columns"
            f" of one table, in a WHERE; or, {JUDGE_ONCE}"
        )
    return where(replace(node, condition=all_of(p for p in conjuncts(node.condition) if p not in moving)), moving)


def _with_timers(outputs: Sinks) -> Sinks:
    shared = shared_nodes(outputs)

    def timed(before: Node, node: Node) -> Node:
        if isinstance(node, Filter):
            node = _of_filter(node, shared)
        elif isinstance(node, Project):
            node = _of_project(node)
        if before in shared:
            shared.add(node)
        return node

    return rebuild_moving(outputs, timed)


def _of_filter(node: Filter, shared: set[Node]) -> Node:
    parts = conjuncts(node.condition)
    if not (moving := [part for part in parts if clock_comparisons(part)]):
        return node
    # A part that can fail stays with the others, so that it fails no row which they leave out.
    fallible = [part for part in parts if part not in moving and can_fail(part)]
    source = where(node.input, (part for part in parts if part not in moving + fallible))
    above = []
    for part in moving:
        if pushed := _below_join(source, part, shared):
            source = pushed
        else:
            above.append(part)
    return _temporal(source, all_of(above + fallible)) if above else where(source, fallible)


def _of_project(node: Project) -> Node:
    moving = {
        value: new_column(value.type, column.label)
        for column, value in node.outputs
        if tests_clock(value) and clock_comparisons(value)
    }
    if not moving:
        return node
    source = _temporal(node.input, TRUE, {column: value for value, column in moving.items()})
    return Project(source, tuple((column, moving.get(value, value)) for column, value in node.outputs))


def _temporal(source: Node, condition: Expression, outputs: dict[Column, Expression] | None = None) -> Node:
    """A row is judged many times, so its processing time and its random numbers are computed before."""
    fixed: dict[Expression, Column] = {}

    def fix(part: Expression) -> Expression:
        if isinstance(part, Call) and FUNCTIONS[part.function].volatile and not reads_clock(part):
            return fixed.setdefault(part, new_column(part.type, part.function))
        return part

    condition = rewrite(condition, fix)
    values = tuple((column, rewrite(value, fix)) for column, value in (outputs or {}).items())
    for value, column in fixed.items():
        source = extend(source, [(column, value)])
    if isinstance(source, TemporalFilter) and not (values or source.outputs or fixed):
        return TemporalFilter(source.input, all_of([source.condition, condition]))
    return TemporalFilter(source, condition, values)


def _below_join(node: Node, condition: Expression, shared: set[Node], above: Expression = TRUE) -> Node | None:
    """The node with the condition on a side of its join, or None. `above` has the filters passed on the way."""
    if node in shared or not _is_safe_for_any_row(condition):
        return None
    match node:
        case Filter():
            source = _below_join(node.input, condition, shared, all_of([above, node.condition]))
            return source and replace(node, input=source)
        case Project() if all(isinstance(dict(node.outputs)[column], Column) for column in columns_of(condition)):
            source = _below_join(node.input, substitute(condition, dict(node.outputs)), shared, above)
            return source and replace(node, input=source)
        case Join() if not _compares_times(node, all_of([above, node.condition])):
            read = columns_of(condition)
            if read <= set(node.left.columns) and node.kind not in ("right", "full"):
                return replace(node, left=_below_join(node.left, condition, shared) or _temporal(node.left, condition))
            if read <= set(node.right.columns) and node.kind in ("inner", "right"):
                right = _below_join(node.right, condition, shared) or _temporal(node.right, condition)
                return replace(node, right=right)
    return None


def _is_safe_for_any_row(condition: Expression) -> bool:
    """The clock's side of a comparison fails for all rows or for none."""

    def opaque(part: Expression) -> Expression:
        if reads_clock(part) and not columns_of(part):
            return new_column(part.type, "clock")
        return replace(part, arguments=tuple(map(opaque, part.arguments))) if isinstance(part, Call) else part

    rest = opaque(condition)
    return not (can_fail(rest) or is_volatile(rest))


def _compares_times(node: Join, condition: Expression) -> bool:
    """Such a join may free its rows by their times, which it can do only while its inputs append."""
    times = [{column for column in columns_of(part) if column.type.is_timestamp} for part in conjuncts(condition)]
    return any(read & set(node.left.columns) and read & set(node.right.columns) for read in times)
