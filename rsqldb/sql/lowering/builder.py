"""The builder that collects a topology's nodes during lowering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from rsqldb.common.types import BIGINT
from rsqldb.sql.functions import call, can_fail, compile_expressions
from rsqldb.sql.ir.expressions import Call, Column, Expression, conjuncts, rewrite
from rsqldb.sql.plan.describe import describe
from rsqldb.sql.plan.nodes import Columns, Node, Sort, TimeAttribute, WindowTrigger
from rsqldb.sql.plan.properties.changes import is_updating
from rsqldb.sql.plan.properties.lineage import watermarks_read
from rsqldb.sql.plan.state import state_of
from rsqldb_engine import topology
from rsqldb_engine.core.batch import SHARD_WATERMARK
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.time import Trigger
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.windows.drop_late import DropLate


@dataclass(frozen=True)
class LoweredNode:
    """The output of a node of the topology."""

    place: int
    columns: Columns
    updating: bool

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {column.name: column.type.dtype for column in self.columns}


class TopologyBuilder:
    def __init__(self, ttl_us: int | None) -> None:
        self.ttl_us = ttl_us
        self.nodes: list[topology.Node] = []

    def add(self, node: topology.Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def operator(
        self,
        node: Node,
        operator: Operator,
        *inputs: LoweredNode,
        columns: Columns | None = None,
        label: str | None = None,
    ) -> LoweredNode:
        state = state_of(node, self.ttl_us) or "nothing"
        made = topology.OperatorNode(label or describe(node), operator, tuple(stream.place for stream in inputs), state)
        return LoweredNode(self.add(made), node.columns if columns is None else columns, is_updating(node))

    def timely(
        self, stream: LoweredNode, time: Column, *, drops_late: bool, windows: Windows | None = None
    ) -> LoweredNode:
        """The stream less its rows without a time and, with `drops_late`, its late ones."""
        operator = DropLate(time=time.name, windows=windows, judge=drops_late, labels=labels(stream.columns))
        label = (
            f"Reject rows that are late or have no {time.label}"
            if drops_late
            else f"Reject rows that have no {time.label}"
        )
        return LoweredNode(
            self.add(topology.OperatorNode(label, operator, (stream.place,))), stream.columns, stream.updating
        )

    def judged(self, stream: LoweredNode, timing: TimeAttribute | None) -> LoweredNode:
        return self.timely(stream, timing.column, drops_late=True) if timing and timing.drops_late else stream


def names(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


def name_of(column: Column | None) -> str | None:
    return None if column is None else column.name


def labels(columns: Iterable[Column]) -> Mapping[str, str]:
    """The names under which a reject shows a row's values; no two are the same."""
    shown: dict[str, str] = {}
    for column in columns:
        taken = column.label in shown.values()
        shown[column.name] = f"{column.label}_{len(shown)}" if taken else column.label
    return shown


def sort_keys(order: Iterable[Sort]) -> tuple[SortKey, ...]:
    firsts: dict[Column, Sort] = {}
    for sort in order:
        firsts.setdefault(sort.column, sort)
    return tuple(SortKey(sort.column.name, sort.descending, sort.nulls_last) for sort in firsts.values())


def closing_of(closing: WindowTrigger | None) -> Trigger | None:
    return None if closing is None else Trigger(closing.column.name, closing.watermark_lag, closing.early)


class _ShardWatermark(Column):
    @property
    def name(self) -> str:
        return SHARD_WATERMARK


def _with_watermarks(value: Expression) -> Expression:
    """CURRENT_WATERMARK reads the hidden column that the row's source has attached."""

    def read(part: Expression) -> Expression:
        is_call = isinstance(part, Call) and part.function == "current_watermark"
        return Call("current_watermark", (_ShardWatermark(0, BIGINT),), part.type) if is_call else part

    return rewrite(value, read) if watermarks_read(value) else value


def formula(outputs: Iterable[tuple[Column, Expression]]) -> CompiledExpressions | None:
    values = {column.name: _with_watermarks(value) for column, value in outputs}
    return compile_expressions(values) if values else None


def condition_of(condition: Expression) -> CompiledExpressions | None:
    parts = conjuncts(condition)
    if len(parts) > 1 and can_fail(condition):
        # A row that one part leaves out by being NULL cannot fail in another.
        condition = call("and", *(call("is_true", part) for part in parts))
    return compile_expressions({"_holds": _with_watermarks(condition)}) if parts else None
