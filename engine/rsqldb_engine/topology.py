"""A job as the engine sees it: sources, operators and sinks, each after the nodes that it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.connectors.protocols import Sink, Source
from rsqldb_engine.connectors.topics import TopicSink, TopicSource
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.operators.operator import Operator


@dataclass(frozen=True)
class EventTime:
    """How a source's watermark follows its rows."""

    watermark: CompiledExpressions
    """One Int64 output: the watermark that a row allows its shard. Null, or a failed row, allows none."""
    time: CompiledExpressions
    """One Int64 output: the row's event time."""
    mark_rows: bool = True
    """Attach `SHARD_WATERMARK`."""
    idle_timeout_us: int | None = 60_000_000
    quiet_close_us: int | None = None
    """After this long with no message on any shard, the watermark goes on by the clock."""
    max_ahead_us: int | None = None
    """A row whose time is further ahead of the clock is rejected, and leaves the watermark alone."""


@dataclass(frozen=True, eq=False)
class SourceNode:
    label: str
    source: Source
    event_time: EventTime | None = None
    mark_origin: bool = True
    """Attach `ORIGIN`."""
    backlog_first: bool = False
    """A table that is looked up: all that it holds is read before the other sources' next rows."""
    key: tuple[str, ...] = ()
    """For upserts, the columns by which a row replaces an earlier one."""

    @property
    def shared(self) -> bool:
        """Any worker can read it, and not only the job's own process."""
        return isinstance(self.source, TopicSource)


@dataclass(frozen=True, eq=False)
class OperatorNode:
    label: str
    operator: Operator
    inputs: tuple[int, ...]
    """Places in `Topology.nodes`."""
    state: str = "nothing"
    """What it keeps and what frees it, in words."""


@dataclass(frozen=True, eq=False)
class SinkNode:
    label: str
    sink: Sink
    input: int
    columns: Mapping[str, pl.Expr] = field(default_factory=dict)
    """Each column that the sink gets, under the user's name. `WEIGHT` goes along where the input has it."""
    key: tuple[str, ...] | None = None
    """Of those columns, the ones whose rows must reach it in order."""

    @property
    def shared(self) -> bool:
        return isinstance(self.sink, TopicSink | BlackholeSink)


Node = SourceNode | OperatorNode | SinkNode


def inputs_of(node: Node) -> tuple[int, ...]:
    return node.inputs if isinstance(node, OperatorNode) else (node.input,) if isinstance(node, SinkNode) else ()


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    """State is stored under an operator's rank among those with an `open` hook. Sources and sinks go by rank too."""
