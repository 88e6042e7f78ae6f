"""Running one step through a topology's operators."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch
from rsqldb_engine.core.step import Rejected, Step
from rsqldb_engine.core.time import END_OF_TIME, NO_WATERMARK
from rsqldb_engine.operators.calc import Calc
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.union import Union
from rsqldb_engine.operators.windows.drop_late import DropLate
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.runtime.step_record import StepRecord
from rsqldb_engine.state.scope import StateScope
from rsqldb_engine.topology import Node, OperatorNode, SinkNode, SourceNode, Topology

_ONE_FOR_ONE = (Calc, DropLate, Union)
"""These make at most one row of each, and keep nothing."""


@dataclass(eq=False)
class OperatorInstance:
    """A topology node at run time, with its watermark and its counters."""

    node: Node
    inputs: Sequence[int]
    watermark_inputs: Sequence["OperatorInstance"]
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
    """What one step gives to the sinks and to the rejects."""

    frames: Sequence[pl.DataFrame | None]
    """For each sink."""
    rejected: Sequence[tuple[OperatorInstance, Sequence[Rejected]]]


class Shuffler(Protocol):
    """Moves rows between the tasks of a job that runs on workers. A node goes by its index in the topology."""

    def runs_here(self, node: int) -> bool: ...

    def shuffle(
        self, node: int, side: int, upstream: OperatorInstance, rows: pl.DataFrame | None, step: int
    ) -> pl.DataFrame | None:
        """Trade this task's rows of one input for those that it owns. It may raise the watermark of `upstream`."""


class Dataflow:
    """A topology's operators with their state, which process each step in the topology's order."""

    def __init__(
        self, topology: Topology, scope: Callable[[int], StateScope], seed: int, shuffler: Shuffler | None = None
    ) -> None:
        """`scope` gives the state that is stored under a rank."""
        self._shuffler = shuffler
        self.instances: list[OperatorInstance] = []
        self.sources: list[OperatorInstance] = []
        self.sinks: list[OperatorInstance] = []
        self._seed = seed
        self._stateful = 0
        for node in topology.nodes:
            self.instances.append(self._instance(node, scope))
        for index, instance in enumerate(self.instances):
            instance.absent = shuffler is not None and not shuffler.runs_here(index)
        self._operators = [s.node.operator for s in self.instances if isinstance(s.node, OperatorNode)]
        self._last_reader = {read: index for index, instance in enumerate(self.instances) for read in instance.inputs}
        self._find_whole_messages()
        self.end_watermarks_us = [NO_WATERMARK] * len(self.sources)
        """For each source that has ended, the watermark below which what it feeds has closed for good."""

    @property
    def alignment_groups(self) -> list[list[int]]:
        shared = {s.sources for s in self.instances if len(s.sources) > 1}
        return sorted(map(sorted, shared))

    def wake_at_us(self) -> int | None:
        times = (operator.wake_at_us() for operator in self._operators)
        return min((at_us for at_us in times if at_us is not None), default=None)

    def holds_rows_back(self) -> bool:
        waiting = (s.node for s in self.instances if not s.ended)
        return any(isinstance(node, OperatorNode) and node.operator.latest_timer_us() is not None for node in waiting)

    def run(self, record: StepRecord, rows: Sequence[DecodedBatch | None]) -> StepOutput:
        frames: dict[int, pl.DataFrame | None] = {}
        read = iter(zip(record.moves, rows, strict=True))
        outputs: list[pl.DataFrame | None] = []
        rejected: list[tuple[OperatorInstance, Sequence[Rejected]]] = []
        for index, instance in enumerate(self.instances):
            node = instance.node
            if isinstance(node, SourceNode):
                delta, decoded = next(read)
                instance.watermark_us, instance.ended = delta.watermark_after_us, delta.ended
                instance.rows_in += sum(take.messages for take in delta.takes)
                if record.redo and record.redo.messages:
                    instance.rows_in += record.redo.messages[self.sources.index(instance)]
                frames[index] = _counted(instance, decoded.frame if decoded else None)
                continue
            batches = self._input_batches(index, frames, record.number)
            for source in instance.inputs:
                if self._last_reader[source] == index:
                    frames.pop(source, None)
            instance.rows_in += sum(batch.height for batch in batches if batch is not None)
            _follow_watermarks(instance)
            if isinstance(node, SinkNode):
                outputs.append(batches[0])
                continue
            step = Step(record.number, record.now_us, self._seed + index, counts=instance.counts)
            step.watermark_us = instance.watermark_us
            frames[index] = None if instance.absent else _counted(instance, _operate(instance, node, batches, step))
            if step.rejected:
                rejected.append((instance, step.rejected))
        self._raise_end_watermarks()
        return StepOutput(outputs, rejected)

    def reports(self) -> Sequence[NodeReport]:
        return [instance.report() for instance in self.instances]

    def measure_state(self) -> None:
        for instance in self.instances:
            if instance.scope is not None:
                instance.state_size = instance.scope.rows, instance.scope.size_bytes

    def _input_batches(
        self, index: int, frames: Mapping[int, pl.DataFrame | None], step: int
    ) -> list[pl.DataFrame | None]:
        inputs, shuffler = self.instances[index].inputs, self._shuffler
        if shuffler is None:
            return [frames[at] for at in inputs]
        return [shuffler.shuffle(index, side, self.instances[at], frames[at], step) for side, at in enumerate(inputs)]

    def _instance(self, node: Node, scope: Callable[[int], StateScope]) -> OperatorInstance:
        if isinstance(node, SourceNode):
            self.sources.append(OperatorInstance(node, (), (), frozenset([len(self.sources)])))
            return self.sources[-1]
        if isinstance(node, SinkNode):
            before = self.instances[node.input]
            self.sinks.append(OperatorInstance(node, (node.input,), (before,), before.sources))
            return self.sinks[-1]
        followed = node.operator.watermark_inputs or range(len(node.inputs))
        watermark_inputs = [self.instances[node.inputs[index]] for index in followed]
        instance = OperatorInstance(
            node, node.inputs, watermark_inputs, frozenset().union(*(upstream.sources for upstream in watermark_inputs))
        )
        if is_stateful(node):
            instance.scope = scope(self._stateful)
            node.operator.open(instance.scope)
            self._stateful += 1
        return instance

    def _find_whole_messages(self) -> None:
        readers = Counter(read for instance in self.instances for read in instance.inputs)
        passes_them: list[bool] = []
        for instance in self.instances:
            instance.whole_messages = all(passes_them[read] and readers[read] == 1 for read in instance.inputs)
            copies = isinstance(instance.node, OperatorNode) and not isinstance(instance.node.operator, _ONE_FOR_ONE)
            passes_them.append(instance.whole_messages and not copies)

    def _raise_end_watermarks(self) -> None:
        for rank, source in enumerate(self.sources):
            if source.ended:
                reached_us = max(instance.watermark_us for instance in self.instances if rank in instance.sources)
                self.end_watermarks_us[rank] = max(self.end_watermarks_us[rank], min(reached_us, END_OF_TIME - 1))


def is_stateful(node: OperatorNode) -> bool:
    return type(node.operator).open is not Operator.open


def _follow_watermarks(instance: OperatorInstance) -> None:
    running = [upstream.watermark_us for upstream in instance.watermark_inputs if not upstream.ended]
    instance.ended = not running
    instance.watermark_us = (
        min(running) if running else max(upstream.watermark_us for upstream in instance.watermark_inputs)
    )


def _operate(
    instance: OperatorInstance, node: OperatorNode, batches: Sequence[pl.DataFrame | None], step: Step
) -> pl.DataFrame | None:
    operator = node.operator
    processed = operator.process_batch(batches, step) if any(batch is not None for batch in batches) else None
    if instance.ended and (latest_timer_us := operator.latest_timer_us()) is not None:
        instance.watermark_us = max(instance.watermark_us, latest_timer_us)
    closed = operator.on_watermark(END_OF_TIME if instance.ended else instance.watermark_us, step)
    if closed is None or not closed.height:
        return processed
    if processed is None or not processed.height:
        return closed
    return pl.concat([processed, closed], how="vertical" if processed.columns == closed.columns else "diagonal")


def _counted(instance: OperatorInstance, frame: pl.DataFrame | None) -> pl.DataFrame | None:
    if frame is None or not frame.height:
        return None
    instance.rows_out += frame.height
    return frame
