"""The leader's run of a job that has workers.

It logs each step before any worker runs it. Its checkpoint closes once all of theirs of the same step have, and only
then are input, step log and shuffled rows let go. So after any fault all can go on from the leader's last checkpoint.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rsqldb_engine.cluster import LEADER
from rsqldb_engine.cluster.dataflow import ExchangeDataflow
from rsqldb_engine.cluster.exchange import TopicExchange, create_shuffle_topics
from rsqldb_engine.cluster.planning.assignments import placements_of
from rsqldb_engine.cluster.remote_fetcher import RemoteShardFetcher
from rsqldb_engine.cluster.reporting import added_up, worker_reports
from rsqldb_engine.cluster.task import ShuffleCommitter, TaskDescriptor, TaskStatus, for_member
from rsqldb_engine.cluster.worker_pool import PendingReplies, WorkerSession
from rsqldb_engine.connectors.protocols import DecodedBatch, ProducerId, Sink
from rsqldb_engine.runtime.checkpoint.assignment import Assignment
from rsqldb_engine.runtime.checkpoint.committer import Committer, Output
from rsqldb_engine.runtime.checkpoint.step_log import StepLog
from rsqldb_engine.runtime.dataflow import StepOutput
from rsqldb_engine.runtime.input.batch_scheduler import MicroBatch
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.offsets import Progress, SourceOffsets
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions
from rsqldb_engine.runtime.output.rejects import RejectsTopic
from rsqldb_engine.runtime.output.sink_writer import REASONS_REPORTED
from rsqldb_engine.runtime.report import JobReport, NodeReport
from rsqldb_engine.runtime.step_record import StepRecord
from rsqldb_engine.runtime.task import StreamTask
from rsqldb_engine.state.checkpoint.checkpoints import Snapshot
from rsqldb_engine.topology import SourceNode, Topology
from rsqldb_storage.store import Store


class _CoordinatorDataflow(ExchangeDataflow):
    standings: dict[int, TaskStatus]
    answers: PendingReplies
    """The workers' to the step that is under way."""

    def run(self, record: StepRecord, rows: Sequence[DecodedBatch | None]) -> StepOutput:
        outcome = super().run(record, rows)
        self.hear(self.answers)
        return outcome

    def hear(self, answers: PendingReplies) -> None:
        self.standings = answers.wait()
        theirs = (standing.floors_us for standing in self.standings.values())
        self.floors_us = list(map(max, self.floors_us, *theirs))

    def wake_at_us(self) -> int | None:
        return min((each.wake_at_us for each in self.standings.values() if each.wake_at_us is not None), default=None)

    def holds_rows_back(self) -> bool:
        return any(standing.holds_rows_back for standing in self.standings.values())

    def reports(self) -> Sequence[NodeReport]:
        return added_up(super().reports(), [standing.nodes for standing in self.standings.values()])


class _CoordinatorCommitter(ShuffleCommitter):
    def __init__(
        self, *arguments: Any, shift: WorkerSession, flow: _CoordinatorDataflow, is_replaying: Callable[[], bool]
    ) -> None:
        super().__init__(*arguments)
        self._shift = shift
        self._flow = flow
        self._is_replaying = is_replaying
        self._covered: list[int] = []

    def log_step(self, record: StepRecord) -> None:
        super().commit_step(record, (), logged=False)
        if self._log.durability_domain() is None:
            self._log.flush()

    def commit_step(self, record: StepRecord, output: Output, *, logged: bool) -> None:
        super().commit_step(record, output, logged=True)

    def snapshot(self, progress: Progress) -> Snapshot:
        self._flow.hear(self._shift.call_all("begin_checkpoint"))
        # During a replay, the topic already holds parcels of later steps.
        self._covered = [] if self._is_replaying() else self._shuffler.ends()
        return super().snapshot(progress)

    def commit_checkpoint(self, snapshot: Snapshot, progress: Progress, tally: Any) -> None:
        self._shift.call_all("end_checkpoint").wait()
        super().commit_checkpoint(snapshot, progress, tally)
        self._shuffler.trim(self._covered)


class Coordinator(StreamTask):
    def __init__(
        self,
        name: str,
        topology: Topology,
        options: JobOptions,
        layout: Assignment,
        shift: WorkerSession,
        *,
        rejects: RejectsTopic,
        home: CheckpointStorage,
        **others: Any,
    ) -> None:
        """It takes over the shift."""
        self._job = name
        self._store: Store = home.store
        self._layout = layout
        self._shift = shift
        self._placements = placements_of(layout, topology)
        self._unsettled = False
        own = for_member(topology, self._placements, LEADER, layout.workers)
        with ExitStack() as undo:
            undo.callback(shift.close)
            create_shuffle_topics(home.store, name, layout)
            super().__init__(name, own, options, rejects=rejects, home=home, **others)
            undo.callback(self.close)
            briefs = {
                member: (TaskDescriptor(name, member, layout, options, rejects.topic),) for member in layout.owners
            }
            self._flow.hear(shift.ask_each("open", briefs))
            undo.pop_all()

    def close(self) -> None:
        self._shift.close()
        super().close()

    def report(self) -> JobReport:
        report, standings = super().report(), self._flow.standings
        reasons = (*report.reject_reasons, *(reason for each in standings.values() for reason in each.reject_reasons))
        shared = {rank: report.sources[rank] for rank, node in enumerate(self._sources) if node.shared}
        workers = worker_reports(self._layout, standings, shared)
        return replace(report, reject_reasons=reasons[:REASONS_REPORTED], workers=workers)

    def _run(self, taken: MicroBatch) -> None:
        if not taken.replayed:
            self._committer.log_step(taken.record)
        self._flow.answers, self._unsettled = self._shift.call_all("run", taken.record, taken.behind), taken.behind
        # A step is logged before its rejects are known, so being logged does not mean that they were accepted.
        super()._run(replace(taken, replayed=False))
        if taken.replayed:
            self._raise_floors([feed.cursor for feed in self._feeds])

    def _finish_writing(self) -> None:
        super()._finish_writing()
        if self._unsettled:
            self._flow.hear(self._shift.call_all("settle"))
            self._unsettled = False

    def _make_dataflow(self, topology: Topology, log: StepLog | None, start: Progress, seed: int) -> ExchangeDataflow:
        assert log is not None
        writer = ProducerId(log.job_id, log.epoch)
        shuffler = TopicExchange(self._store, self._job, self._layout, LEADER, writer, self._check_workers)
        self._flow = _CoordinatorDataflow(topology, self._state.scope, seed, self._placements, shuffler)
        return self._flow

    def _check_workers(self) -> None:
        self._flow.answers.check()

    def _make_feed(self, node: SourceNode, rank: int, cursor: SourceOffsets, holder: str | None) -> SourceReader:
        if not node.shared:
            return super()._make_feed(node, rank, cursor, holder)
        return SourceReader(
            node, rank, cursor, self._options, self._job, RemoteShardFetcher(rank, self._layout, self._shift)
        )

    def _make_committer(self, log: StepLog, sinks: Sequence[Sink]) -> Committer:
        parts = log, [node.source for node in self._sources], sinks, self._state, self._flow.shuffler
        self._committer = _CoordinatorCommitter(
            *parts, shift=self._shift, flow=self._flow, is_replaying=lambda: self.replaying
        )
        return self._committer
