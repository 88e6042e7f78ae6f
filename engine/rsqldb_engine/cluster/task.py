"""A worker's run of a job. It has its own step log, state and epoch, and takes the steps that the leader names."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rsqldb_engine.cluster.dataflow import ExchangeDataflow
from rsqldb_engine.cluster.exchange import TopicExchange
from rsqldb_engine.cluster.planning.assignments import placements_of
from rsqldb_engine.cluster.planning.stages import Placement
from rsqldb_engine.connectors.protocols import DecodedBatch, ProducerId, Sink, Source
from rsqldb_engine.connectors.stubs import RemoteSinkStub
from rsqldb_engine.runtime.checkpoint.assignment import Assignment
from rsqldb_engine.runtime.checkpoint.committer import Committer
from rsqldb_engine.runtime.checkpoint.step_log import StepLog
from rsqldb_engine.runtime.input.batch_scheduler import MicroBatch
from rsqldb_engine.runtime.input.shard_fetcher import LocalShardFetcher, ReadRequest, ReadResult
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.offsets import Progress, SourceOffsets
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions
from rsqldb_engine.runtime.output.rejects import RejectsTopic
from rsqldb_engine.runtime.report import NodeReport
from rsqldb_engine.runtime.step_record import StepRecord
from rsqldb_engine.runtime.task import StreamTask
from rsqldb_engine.state.job import JobState
from rsqldb_engine.topology import SinkNode, SourceNode, Topology


class TaskDescriptor(NamedTuple):
    job: str
    member: int
    layout: Assignment
    options: JobOptions
    rejects_topic: str


class TaskStatus(NamedTuple):
    """How a task stands, as each of its answers tells."""

    place: str
    nodes: Sequence[NodeReport]
    reject_reasons: tuple[str, ...]
    floors_us: Sequence[int]
    wake_at_us: int | None
    holds_rows_back: bool
    received_rows: int
    sent_bytes: int
    processor_s: float


def for_member(topology: Topology, placements: Sequence[Placement], member: int, workers: int) -> Topology:
    """Without the sinks that are written elsewhere."""
    nodes = (
        replace(node, sink=RemoteSinkStub())
        if isinstance(node, SinkNode) and member not in placement.where.members(workers)
        else node
        for node, placement in zip(topology.nodes, placements, strict=True)
    )
    return Topology(tuple(nodes))


class ShuffleCommitter(Committer):
    """Others may replay a step that this member's checkpoint covers, and then need what it sent."""

    def __init__(
        self, log: StepLog, sources: Sequence[Source], sinks: Sequence[Sink], state: JobState, shuffler: TopicExchange
    ) -> None:
        super().__init__(log, sources, sinks, state)
        self._shuffler = shuffler

    def flush_steps(self) -> None:
        super().flush_steps()
        self._shuffler.flush()


class WorkerTask(StreamTask):
    def __init__(
        self, brief: TaskDescriptor, topology: Topology, rejects: RejectsTopic, home: CheckpointStorage, where: str
    ) -> None:
        self._where = where
        self._brief = brief
        self._home = home
        self._began_s = time.process_time()
        self._placements = placements_of(brief.layout, topology)
        self._staged: dict[tuple[int, int], DecodedBatch | None] = {}
        super().__init__(
            brief.layout.task(brief.job, brief.member),
            for_member(topology, self._placements, brief.member, brief.layout.workers),
            replace(brief.options, checkpoint_interval_s=math.inf),
            rejects=rejects,
            home=home,
            threaded=True,
        )
        self._last_logged = max((record.number for record in self._logged), default=0)
        self._left_open = self._dataflow.holds_rows_back()

    def read(self, rank: int, request: ReadRequest) -> ReadResult:
        """It may come while the step before runs."""
        fetcher = LocalShardFetcher(self._sources[rank], rank, self._options)
        self._staged[request.step.number, rank], result = fetcher.fetch(request)
        return result

    def run(self, record: StepRecord, behind: bool) -> TaskStatus:
        rows = [self._staged.pop((record.number, rank), None) for rank in range(len(self._feeds))]
        if record.number > self._start.step:  # Its checkpoint may be a later one than the leader's.
            own, names = self._own_part(record), (cursor.name for cursor in self._start.cursors)
            progress = Progress(record.number, record.now_us, tuple(map(SourceOffsets, names)))
            messages = own.messages or record.messages
            self._run(
                MicroBatch(own, rows, progress, record.number <= self._last_logged, behind, judged_messages=messages)
            )
        return self.standing()

    def settle(self) -> TaskStatus:
        """Finish writing."""
        self._writer.wait()
        self._left_open = self._dataflow.holds_rows_back()
        return self.standing()

    def begin_checkpoint(self) -> TaskStatus:
        standing = self.settle()
        assert self._checkpointer is not None
        self._checkpointer.start(self._clock())
        return standing

    def end_checkpoint(self) -> None:
        """It may come while later steps run."""
        self._saver.wait()

    def standing(self) -> TaskStatus:
        floors = zip(self._flow.floors_us, self._start.cursors, strict=True)
        return TaskStatus(
            self._where,
            [instance.report() for instance in self._flow.instances],
            self._sink_writer.reasons,
            [max(min_watermark_us, cursor.watermark_us) for min_watermark_us, cursor in floors],
            self._flow.wake_at_us(),
            self._left_open,
            self._flow.shuffler.received_rows,
            self._flow.shuffler.sent_bytes,
            time.process_time() - self._began_s,
        )

    def _own_part(self, record: StepRecord) -> StepRecord:
        layout, member = self._brief.layout, self._brief.member
        moves = (
            move._replace(
                found=(),
                takes=tuple(t for t in move.takes if node.shared and layout.reader_of(rank, int(t.shard)) == member),
            )
            for rank, (node, move) in enumerate(zip(self._sources, record.moves, strict=True))
        )
        return record._replace(moves=tuple(moves), redo=None)

    def _make_dataflow(self, topology: Topology, log: StepLog | None, start: Progress, seed: int) -> ExchangeDataflow:
        assert log is not None
        job, member, layout, *_ = self._brief
        shuffler = TopicExchange(self._home.store, job, layout, member, ProducerId(log.job_id, log.epoch), lambda: None)
        self._start = start._replace(cursors=tuple(cursor.copy() for cursor in start.cursors))
        self._flow = ExchangeDataflow(topology, self._state.scope, seed, self._placements, shuffler)
        return self._flow

    def _make_feed(self, node: SourceNode, rank: int, cursor: SourceOffsets, holder: str | None) -> SourceReader:
        return SourceReader(node, rank, cursor, self._options, None)

    def _make_committer(self, log: StepLog, sinks: Sequence[Sink]) -> Committer:
        return ShuffleCommitter(log, [node.source for node in self._sources], sinks, self._state, self._flow.shuffler)

    def _writing_as(self, job: str) -> str:
        """A broker may admit one process under a job's name, and would take the other workers for copies of the job."""
        return job if self._brief.member <= 1 else f"{job} #{self._brief.member}"

    def _open_outlet(self, name: str, sinks: Sequence[Sink], log: StepLog | None) -> None:
        super()._open_outlet(self._brief.job, sinks, log)
