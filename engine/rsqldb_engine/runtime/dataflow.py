"""Running one step through a topology's operators."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch
from rsqldb_engine.core.step import Rejected, Step
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.drop_late import DropLate
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.union import Union
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.runtime.step_record import StepRecord
from rsqldb_engine.state.scope import StateScope
from rsqldb_engine.topology import Node, OperatorNode, SinkNode, SourceNode, Topology

_ONE_FOR_ONE = (Calc, DropLate, Union)
"""These make at most one row of each, and keep nothing."""


@dataclass(eq=False)
class OperatorInstance:
    """A node, and what has gone through it in this run."""

    node: Node
    inputs: Sequence[int]
    clocks: Sequence["OperatorInstance"]
    """The inputs that its watermark follows."""
    sources: frozenset[int]
    """The sources, by rank, that its watermark follows."""
    scope: StateScope | None = None
    whole_messages: bool = False
    """Each row that it takes is all that has come of a message."""
    watermark_us: int = NO_WATERMARK
    """Once its input has ended: the watermark from which it would go on if more came."""
    ended: bool = False
    absent: bool = False
    """Its operator runs on other workers."""
    rows_in: int = 0
    rows_out: int = 0
    rejected: int = 0
    state_size: tuple[int, int] = (0, 0)
    counts: Counter[str] = field(default_factory=Counter)

    def report(self) -> NodeReport:
        node = self.node
        return NodeReport(
            node.label,
            "source" if isinstance(node, SourceNode) else "sink" if isinstance(node, SinkNode) else "operator",
            self.rows_in,
            self.rows_out,
            self.rejected,
            END_OF_TIME if self.ended else self.watermark_us if self.watermark_us > NO_WATERMARK else None,
            *self.state_size,
            dict.copy(self.counts),
        )


@dataclass(frozen=True)
class StepOutput:
    frames: Sequence[pl.DataFrame | None]
    """For each sink."""
    rejected: Sequence[tuple[OperatorInstance, Sequence[Rejected]]]


class Dataflow:
    def __init__(self, topology: Topology, scope: Callable[[int], StateScope], seed: int) -> None:
        """`scope` gives the state that is stored under a rank."""
        self.stations: list[OperatorInstance] = []
        self.sources: list[OperatorInstance] = []
        self.sinks: list[OperatorInstance] = []
        self._seed = seed
        self._stateful = 0
        for node in topology.nodes:
            self.stations.append(self._station(node, scope))
        self._operators = [s.node.operator for s in self.stations if isinstance(s.node, OperatorNode)]
        self._last_reader = {read: place for place, station in enumerate(self.stations) for read in station.inputs}
        self._find_whole_messages()
        self.floors_us = [NO_WATERMARK] * len(self.sources)
        """For each source that has ended, the watermark below which what it feeds has closed for good."""

    @property
    def meetings(self) -> list[list[int]]:
        shared = {s.sources for s in self.stations if len(s.sources) > 1}
        return sorted(map(sorted, shared))

    def wake_at_us(self) -> int | None:
        times = (operator.wake_at_us() for operator in self._operators)
        return min((at_us for at_us in times if at_us is not None), default=None)

    def holds_rows_back(self) -> bool:
        waiting = (s.node for s in self.stations if not s.ended)
        return any(isinstance(node, OperatorNode) and node.operator.open_until_us() is not None for node in waiting)

    def run(self, record: StepRecord, rows: Sequence[DecodedBatch | None]) -> StepOutput:
        frames: dict[int, pl.DataFrame | None] = {}
        read = iter(zip(record.moves, rows, strict=True))
        outputs: list[pl.DataFrame | None] = []
        rejected: list[tuple[OperatorInstance, Sequence[Rejected]]] = []
        for place, station in enumerate(self.stations):
            node = station.node
            if isinstance(node, SourceNode):
                move, loaded = next(read)
                station.watermark_us, station.ended = move.watermark_after_us, move.ended
                station.rows_in += sum(take.messages for take in move.takes)
                if record.redo and record.redo.messages:
                    station.rows_in += record.redo.messages[self.sources.index(station)]
                frames[place] = _counted(station, loaded.frame if loaded else None)
                continue
            batches = self._arrive(place, [frames[source] for source in station.inputs], record.number)
            for source in station.inputs:
                if self._last_reader[source] == place:
                    frames.pop(source, None)
            station.rows_in += sum(batch.height for batch in batches if batch is not None)
            _follow_clocks(station)
            if isinstance(node, SinkNode):
                outputs.append(batches[0])
                continue
            step = Step(record.number, record.now_us, self._seed + place, counts=station.counts)
            step.watermark_us = station.watermark_us
            frames[place] = None if station.absent else _counted(station, _operate(station, node, batches, step))
            if step.rejected:
                rejected.append((station, step.rejected))
        self._raise_floors()
        return StepOutput(outputs, rejected)

    def reports(self) -> Sequence[NodeReport]:
        return [station.report() for station in self.stations]

    def measure_state(self) -> None:
        for station in self.stations:
            if station.scope is not None:
                station.state_size = station.scope.rows, station.scope.size_bytes

    def _arrive(self, place: int, batches: list[pl.DataFrame | None], step: int) -> list[pl.DataFrame | None]:
        """What a node gets of its inputs' batches. On several workers, this is where they are shuffled."""
        return batches

    def _station(self, node: Node, scope: Callable[[int], StateScope]) -> OperatorInstance:
        if isinstance(node, SourceNode):
            self.sources.append(OperatorInstance(node, (), (), frozenset([len(self.sources)])))
            return self.sources[-1]
        if isinstance(node, SinkNode):
            before = self.stations[node.input]
            self.sinks.append(OperatorInstance(node, (node.input,), (before,), before.sources))
            return self.sinks[-1]
        followed = node.operator.watermark_inputs or range(len(node.inputs))
        clocks = [self.stations[node.inputs[place]] for place in followed]
        station = OperatorInstance(node, node.inputs, clocks, frozenset().union(*(clock.sources for clock in clocks)))
        if is_stateful(node):
            station.scope = scope(self._stateful)
            node.operator.open(station.scope)
            self._stateful += 1
        return station

    def _find_whole_messages(self) -> None:
        readers = Counter(read for station in self.stations for read in station.inputs)
        passes_them: list[bool] = []
        for station in self.stations:
            station.whole_messages = all(passes_them[read] and readers[read] == 1 for read in station.inputs)
            copies = isinstance(station.node, OperatorNode) and not isinstance(station.node.operator, _ONE_FOR_ONE)
            passes_them.append(station.whole_messages and not copies)

    def _raise_floors(self) -> None:
        for rank, source in enumerate(self.sources):
            if source.ended:
                reached_us = max(station.watermark_us for station in self.stations if rank in station.sources)
                self.floors_us[rank] = max(self.floors_us[rank], min(reached_us, END_OF_TIME - 1))


def is_stateful(node: OperatorNode) -> bool:
    return type(node.operator).open is not Operator.open


def _follow_clocks(station: OperatorInstance) -> None:
    running = [clock.watermark_us for clock in station.clocks if not clock.ended]
    station.ended = not running
    station.watermark_us = min(running) if running else max(clock.watermark_us for clock in station.clocks)


def _operate(
    station: OperatorInstance, node: OperatorNode, batches: Sequence[pl.DataFrame | None], step: Step
) -> pl.DataFrame | None:
    operator = node.operator
    taken = operator.take(batches, step) if any(batch is not None for batch in batches) else None
    if station.ended and (open_until_us := operator.open_until_us()) is not None:
        station.watermark_us = max(station.watermark_us, open_until_us)
    closed = operator.advance(END_OF_TIME if station.ended else station.watermark_us, step)
    if closed is None or not closed.height:
        return taken
    if taken is None or not taken.height:
        return closed
    return pl.concat([taken, closed], how="vertical" if taken.columns == closed.columns else "diagonal")


def _counted(station: OperatorInstance, frame: pl.DataFrame | None) -> pl.DataFrame | None:
    if frame is None or not frame.height:
        return None
    station.rows_out += frame.height
    return frame
