"""Binds window functions: calls with OVER."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal as OneOf

from sqlglot import exp

from rsqldb.common import types
from rsqldb.common.errors import SqlError, near_miss
from rsqldb.common.types import TypeKind
from rsqldb.sql.binder.exprs.aggregates import (
    NO_AGGREGATES,
    BoundCall,
    SortValue,
    WrittenCall,
    compute_arguments,
    names_aggregate,
    sort_value,
    with_sorts,
    written_call,
)
from rsqldb.sql.binder.exprs.derived_aggregates import aggregate_value
from rsqldb.sql.binder.exprs.expressions import ExpressionBinder, Forbidden
from rsqldb.sql.functions import cast, common_type
from rsqldb.sql.ir.expressions import Column, Expression
from rsqldb.sql.plan.graph import compute, new_column
from rsqldb.sql.plan.nodes import Node, Over, OverCall

RANKS = {"row_number": types.BIGINT, "rank": types.BIGINT, "dense_rank": types.BIGINT}
RANKS |= {"percent_rank": types.DOUBLE, "cume_dist": types.DOUBLE}
ONLY_OVER = frozenset((*RANKS, "ntile", "lag", "lead", "nth_value"))
NO_OVER = Forbidden(ONLY_OVER, "needs an OVER clause")

Offset = int | float | None


@dataclass(frozen=True)
class _Partitioning:
    partition: tuple[Expression, ...]
    order: tuple[SortValue, ...]


@dataclass(frozen=True)
class _Call:
    bound: BoundCall
    unit: OneOf["rows", "range"] = "range"
    start: Offset = None
    end: Offset = 0
    offset: int = 1
    default: Expression | None = None


class Overs:
    """Collects a SELECT's window function calls, and plans an `Over` node for each partitioning and order."""

    def __init__(self, named: Sequence[exp.Window]) -> None:
        self._named = {window.name.casefold(): window for window in named}
        self._calls: dict[_Partitioning, dict[_Call, Column]] = {}
        self._within = False

    def collect(self, node: exp.Expr, binder: ExpressionBinder) -> Expression | None:
        if not isinstance(node, exp.Window) or self._within:
            return None
        written = written_call(node.this)
        if written is None or not (names_aggregate(written.name, binder.context.job) or written.name in ONLY_OVER):
            name = written.name if written else node.this.key
            raise SqlError(
                f"{name} is not a window function{near_miss(name, map(str.upper, NO_AGGREGATES.names | ONLY_OVER))}"
            )
        is_aggregate = names_aggregate(written.name, binder.context.job)

        def output(call: _Call) -> Column:
            if frame and (is_aggregate or written.name == "nth_value"):
                with binder.context.at(frame):
                    call = _framed(call, frame, partitioning.order, binder)
            return self._calls.setdefault(partitioning, {}).setdefault(call, new_column(call.bound.type, written.name))

        self._within = True
        try:
            partitioning, frame = self._window(node, binder)
            if written.order and not (is_aggregate and written.name.startswith("percentile")):
                raise SqlError(
                    "ORDER BY inside a window function's parentheses is not supported; order the window instead"
                )
            if is_aggregate:
                return aggregate_value(written, binder, lambda bound: output(_Call(bound)))
            return output(_bind_call(written, binder))
        finally:
            self._within = False

    def _window(self, node: exp.Window, binder: ExpressionBinder) -> tuple[_Partitioning, exp.Expr | None]:
        parts = dict(node.args)
        named = dict(self._named)
        while name := parts.pop("alias", None):
            binder.context.allow_only(node, "this", "partition_by", "order", "spec", "alias", "over")
            if name.name.casefold() not in named:
                raise binder.context.error(f"unknown window {name.name}{near_miss(name.name, named)}", name)
            base = named.pop(name.name.casefold())
            parts = base.args | {key: value for key, value in parts.items() if value}
        partition = tuple(binder.value(key) for key in parts.get("partition_by") or ())
        sorts = parts["order"].expressions if parts.get("order") else ()
        order = tuple(sort_value(sort, binder.value(sort.this)) for sort in sorts)
        return _Partitioning(partition, order), parts.get("spec")

    def planned(self, node: Node) -> Node:
        # Ranks come last and alone, so that a filter on one can make a top-N of it.
        for ranks in (False, True):
            for partitioning, calls in self._calls.items():
                chosen = [(call, column) for call, column in calls.items() if (call.bound.function in RANKS) == ranks]
                if chosen:
                    node = _over(node, partitioning, chosen)
        return node


def _over(node: Node, partitioning: _Partitioning, calls: Sequence[tuple[_Call, Column]]) -> Over:
    node, partition = compute(node, partitioning.partition, "partition")
    node, order = with_sorts(node, partitioning.order)
    planned = []
    node, known = compute_arguments(node, (call.bound for call, _ in calls))
    for call, output in calls:
        node, aggregate = call.bound.planned(node, output, known)
        node, default = compute(node, [call.default] if call.default else [], "default")
        shared = {field.name: getattr(aggregate, field.name) for field in fields(aggregate)}
        # With no order all rows are peers, so the default frame is the whole partition.
        end = None if not order and call.unit == "range" and call.bound.function not in RANKS else call.end
        start = None if not order and call.unit == "range" else call.start
        shared |= {"unit": call.unit, "start": start, "end": end, "offset": call.offset}
        planned.append(OverCall(**shared, default=default[0] if default else None))
    return Over(node, tuple(dict.fromkeys(partition)), order, tuple(planned))


def _bind_call(written: WrittenCall, binder: ExpressionBinder) -> _Call:
    name, arguments = written.name, written.arguments
    if written.distinct or written.filter or (written.ignore_nulls and name not in ("lag", "lead", "nth_value")):
        raise SqlError(f"{name.upper()} takes no DISTINCT, FILTER or IGNORE NULLS")
    if name in RANKS and not arguments:
        return _Call(BoundCall(name, RANKS[name]))
    if name == "ntile" and len(arguments) == 1:
        return _Call(BoundCall(name, types.BIGINT), offset=binder.whole_number(arguments[0], "the number of tiles", 1))
    if len(arguments) not in {"nth_value": (2,), "lag": (1, 2, 3), "lead": (1, 2, 3)}.get(name, ()):
        raise SqlError(f"{name.upper()} cannot take {len(arguments)} arguments")
    offset = binder.whole_number(arguments[1], "the offset", int(name == "nth_value")) if arguments[1:] else 1
    values = [binder.value(argument) for argument in (*arguments[:1], *arguments[2:])]
    if (type := common_type(*(value.type for value in values))) is None:
        raise SqlError(f"the default of {name.upper()} is {values[1].type}, which does not go with {values[0].type}")
    value, *default = (cast(value, type, binder.zone) for value in values)
    bound = BoundCall(name, type, value, skip_nulls=bool(written.ignore_nulls))
    return _Call(bound, offset=offset, default=default[0] if default else None)


def _framed(call: _Call, frame: exp.Expr, order: Sequence[SortValue], binder: ExpressionBinder) -> _Call:
    binder.context.allow_only(frame, "kind", "start", "start_side", "end", "end_side")
    if (kind := frame.text("kind").lower()) not in ("rows", "range"):
        raise SqlError(f"a frame of {kind.upper()} is not supported; use ROWS or RANGE")
    unit: OneOf["rows", "range"] = "rows" if kind == "rows" else "range"
    offsets: list[Offset] = []
    for edge, open_side in (("start", "PRECEDING"), ("end", "FOLLOWING")):
        bound, side = frame.args.get(edge) or "CURRENT ROW", frame.text(f"{edge}_side").upper()
        if isinstance(bound, exp.Expr) and side:
            distance = (
                binder.whole_number(bound, "a frame's bound") if unit == "rows" else _distance(bound, order, binder)
            )
            offsets.append(-distance if side == "PRECEDING" else distance)
        elif (bound, side) in (("CURRENT ROW", ""), ("UNBOUNDED", open_side)):
            offsets.append(None if side else 0)
        else:
            raise SqlError(f"a frame's {edge} is UNBOUNDED {open_side}, n PRECEDING, CURRENT ROW or n FOLLOWING")
    return replace(call, unit=unit, start=offsets[0], end=offsets[1])


def _distance(node: exp.Expr, order: Sequence[SortValue], binder: ExpressionBinder) -> int | float:
    if len(order) != 1:
        raise SqlError("a RANGE with an offset needs exactly one ORDER BY key")
    length, ordered = binder.constant(node, "a frame's bound"), order[0].value.type
    assert isinstance(length.value, int | float | str)
    distance: int | float
    if length.type.kind == TypeKind.INTERVAL and (ordered.is_timestamp or ordered.kind == TypeKind.DATE):
        distance = int(length.value)
    elif length.type.kind == TypeKind.INTERVAL and ordered.kind == TypeKind.BIGINT:
        distance = int(length.value) // 1000  # The key is epoch milliseconds.
    elif length.type.is_numeric and ordered.is_numeric:
        distance = int(length.value) if length.type.is_integer else float(length.value)
    else:
        raise binder.context.error(f"a RANGE over {ordered} cannot have an offset of type {length.type}", node)
    if distance < 0:
        raise binder.context.error("a frame's bound must not be negative", node)
    return distance
