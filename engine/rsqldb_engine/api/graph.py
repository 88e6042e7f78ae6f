"""The logical graph that a pipeline's calls describe, from which each run builds a fresh topology.

A field `x` is the column `.x`, so that no name of the user's can collide with one of the engine's.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta

import polars as pl

from rsqldb_engine import topology
from rsqldb_engine.api.errors import PipelineError, unknown
from rsqldb_engine.api.udf.types import Fields
from rsqldb_engine.core.arrays import project
from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import Windows
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.windows.drop_late import DropLate
from rsqldb_storage.common.quantities import duration_us
from rsqldb_storage.protocol import JobStore

TIME = "time"
"""`TIMESTAMP`, in UTC: a record's event time. It travels beside the fields, so that no step can lose it."""

Duration = timedelta | str

_LONGEST = timedelta(days=10_000)


def column(name: str) -> str:
    return f".{name}"


def length_us(name: str, length: Duration, *, least_us: int = 0) -> int:
    if isinstance(length, str) and not length.strip().isdigit():
        try:
            length = timedelta(microseconds=duration_us(length))
        except ValueError as wanted:
            raise PipelineError(f"{name} must be {wanted}, not {length!r}") from None
    if not isinstance(length, timedelta):
        raise PipelineError(f"{name} must be a timedelta or a text such as '5 s' or '1 min', not {length!r}")
    if not timedelta(microseconds=least_us) <= length <= _LONGEST:
        raise PipelineError(f"{name} must be {'above zero' if least_us else 'zero or more'}, and at most 10,000 days")
    return length // timedelta(microseconds=1)


@dataclass
class PipelineBuilder:
    """A topology under construction."""

    store: JobStore
    opened: ExitStack | None = None
    """On a worker, it closes what the nodes open."""
    input_ends: bool = False
    """No later run goes on from this one, and it reads only what its topics hold."""
    nodes: list[topology.Node] = field(default_factory=list)

    def add(self, node: topology.Node) -> int:
        time = node.event_time if isinstance(node, topology.SourceNode) else None
        if self.input_ends and isinstance(node, topology.SourceNode) and time and time.strategy == "revisable":
            node = replace(node, event_time=replace(time, strategy="final"))
        self.nodes.append(node)
        return len(self.nodes) - 1


Build = Callable[[PipelineBuilder, tuple[int, ...]], int]


@dataclass(frozen=True, eq=False)
class StreamNode:
    """One node of the logical graph."""

    inputs: tuple["StreamNode", ...]
    build: Build
    """Given its inputs' indexes in the topology, adds its own nodes, and returns the index of its output."""
    shape: str | None = None
    """For a node whose state or position is stored: all that must stay as it is for that to be read again."""
    logic: tuple[object, ...] = ()
    """All else that decides its output."""
    looked_up: bool = False
    """Its last input is a table, whose backlog is read first."""
    for_workers: Callable[[], Build] | None = None
    """Gives what workers get in place of `build`, where that holds something that stays in the program."""


def nodes_of(ends: Iterable[StreamNode]) -> list[StreamNode]:
    """Every node that feeds the given ones, each after its inputs.

    The order decides under which rank state is stored.
    """
    ordered: dict[StreamNode, None] = {}
    pending = list(ends)[::-1]
    while pending:
        if waiting := [node for node in pending[-1].inputs if node not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def build_topology(
    ends: Sequence[StreamNode], store: JobStore, opened: ExitStack | None = None, *, input_ends: bool = False
) -> topology.Topology:
    nodes, builder = nodes_of(ends), PipelineBuilder(store, opened, input_ends)
    lookups = [node.inputs for node in nodes if node.looked_up]
    tables = {node for probes, table in lookups for node in {*nodes_of([table])} - {*nodes_of([probes])}}
    places: dict[StreamNode, int] = {}
    for node in nodes:
        first = len(builder.nodes)
        places[node] = node.build(builder, tuple(places[source] for source in node.inputs))
        for place, made in enumerate(builder.nodes[first:], first):
            if node in tables and isinstance(made, topology.SourceNode):
                builder.nodes[place] = replace(made, backlog_first=True)
    return topology.Topology(tuple(builder.nodes))


@dataclass(eq=False)
class DropWeights(Operator):
    """Passes on, as appends, an updating stream that is known to retract nothing."""

    keep: Sequence[str]

    def required_distribution(self) -> Distribution:
        return Distribution()

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        return project(rows, list(self.keep))


@dataclass(frozen=True)
class StreamTime:
    """What is known about a stream's event time, the column `TIME`."""

    dtype: pl.DataType
    """The type in which the user gave it, and gets it back."""
    lag_us: int = 0
    judged: bool = False
    """Late records have been rejected."""
    revisable: bool = False
    """Its source has no `delay`, so no record is late, and a straggler corrects its window."""
    fields: Mapping[str, int] = field(default_factory=dict)
    """The fields that still hold it, each with the microseconds by which it is ahead."""

    @property
    def watermark_lag(self) -> WatermarkLag:
        return WatermarkLag(self.lag_us)


@dataclass(frozen=True)
class StreamInfo:
    """Describes a node's output: its fields, its key, its time, and whether it updates."""

    node: StreamNode
    fields: Fields
    time: StreamTime | None = None
    updating: bool = False
    key: tuple[str, ...] | None = None
    """For an updating stream: fields that no two records share at a time."""
    revised: bool = False
    """It updates only where a straggler corrects a window."""

    @property
    def schema(self) -> dict[str, pl.DataType]:
        fields = {column(name): dtype for name, dtype in self.fields.items()}
        return fields | {TIME: TIMESTAMP} if self.time else fields

    @property
    def labels(self) -> dict[str, str]:
        return {column(name): name for name in self.fields}

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        for name in names:
            if not isinstance(name, str) or name not in self.fields:
                raise unknown("field", name, self.fields)
        return list(map(column, names))

    def then(
        self,
        label: str,
        operator: Callable[[], Operator],
        *others: "StreamInfo",
        keeps: object = None,
        logic: Iterable[object] = (),
    ) -> "StreamInfo":
        """Appends one operator. `keeps` describes the layout of its state, if it has any."""

        def build(builder: PipelineBuilder, inputs: tuple[int, ...]) -> int:
            return builder.add(topology.OperatorNode(label, operator(), inputs))

        inputs = tuple(info.node for info in (self, *others))
        return replace(
            self, node=StreamNode(inputs, build, None if keeps is None else f"{label} {keeps}", (label, *logic))
        )

    def derive(self, label: str, outputs: Mapping[str, pl.Expr], keep: Iterable[str] = ()) -> "StreamInfo":
        """Columns by expressions of the engine's own, which cannot fail."""
        formula = CompiledExpressions(tuple(value.alias(name) for name, value in outputs.items())) if outputs else None
        kept = [name for name in keep if name not in outputs]
        return self.then(label, lambda: Calc(condition=None, outputs=formula, keep=kept, labels={}))

    def timely(self, purpose: str, windows: Windows | None = None) -> tuple["StreamInfo", StreamTime]:
        """The stream without the records that are late or have no time."""
        if not self.revised:
            self.require_appending(purpose)
        if self.time is None:
            raise PipelineError(
                f"{purpose} needs event time: name its field with time= at the source. "
                "A join without within= does not pass it on"
            )
        if self.time.judged:
            return self, self.time
        time, labels = replace(self.time, judged=True), self.labels
        info = self.then("reject late records", lambda: DropLate(time=TIME, windows=windows, judge=True, labels=labels))
        return replace(info, time=time), time

    def final(self, purpose: str | None = None) -> "StreamInfo":
        """A stream whose windows may be revised, as one that only appends in a run whose input ends.

        Any other run is refused if `purpose` names what needs that.
        """
        if not self.revised:
            return self
        keep = list(self.schema)

        def build(builder: PipelineBuilder, inputs: tuple[int, ...]) -> int:
            if builder.input_ends:
                return builder.add(topology.OperatorNode("final results", DropWeights(keep), inputs))
            if purpose:
                raise PipelineError(
                    f"{purpose} cannot take a window's result again when an out-of-order record changes it; "
                    "give the source delay=, which says how far its records may be out of order"
                )
            return inputs[0]

        node = StreamNode((self.node,), build)
        return (
            replace(self, node=node, updating=False, key=None, revised=False) if purpose else replace(self, node=node)
        )

    def require_appending(self, purpose: str) -> None:
        if self.updating:
            raise PipelineError(
                f"{purpose} cannot follow a stream that takes records back, "
                "as an aggregate with no window or an outer join with no within= does"
            )
