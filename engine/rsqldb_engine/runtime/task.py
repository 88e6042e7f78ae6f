"""One run of a job, from its last checkpoint, a step at a time."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from rsqldb_engine.connectors.protocols import ProducerId, Sink
from rsqldb_engine.core.serial_executor import SerialExecutor
from rsqldb_engine.runtime import metrics
from rsqldb_engine.runtime.checkpoint.checkpointer import Checkpointer
from rsqldb_engine.runtime.checkpoint.committer import Committer
from rsqldb_engine.runtime.checkpoint.recovery import restore
from rsqldb_engine.runtime.checkpoint.step_log import StepLog
from rsqldb_engine.runtime.dataflow import Dataflow
from rsqldb_engine.runtime.input.batch_scheduler import BatchScheduler, MicroBatch
from rsqldb_engine.runtime.input.reject_replay import RejectReplayer
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.offsets import Progress, SourceOffsets
from rsqldb_engine.runtime.options import CheckpointStorage, JobOptions
from rsqldb_engine.runtime.output.rejects import RejectsSink, RejectsTopic
from rsqldb_engine.runtime.output.sink_writer import SinkWriter
from rsqldb_engine.runtime.report import JobReport, NodeReport
from rsqldb_engine.state.job import JobState
from rsqldb_engine.topology import SinkNode, SourceNode, Topology

Clock = Callable[[], int]
"""Microseconds since 1970."""


def system_clock() -> int:
    return time.time_ns() // 1000


class StreamTask:
    """It never waits for input. After an exception, or to act as a crash, close it with no checkpoint.

    With `threaded` off, everything happens inside its calls, in an order that depends on nothing else.
    """

    def __init__(
        self,
        name: str,
        topology: Topology,
        options: JobOptions,
        *,
        rejects: RejectsTopic,
        home: CheckpointStorage | None = None,
        clock: Clock = system_clock,
        threaded: bool = False,
        wake: Callable[[], None] | None = None,
    ) -> None:
        """`wake` is called, from any thread, when `step` may have something to do."""
        self.finished = False
        self.caught_up_ns = 0
        """On the monotonic clock: all the input that was there at this time has been handled."""
        self._options = options
        self._clock = clock
        self._wake = wake
        self._steps = 0
        self._left_open = False
        self._checkpointer: Checkpointer | None = None
        self._sources = [node for node in topology.nodes if isinstance(node, SourceNode)]
        self._closes_by_clock = any(n.event_time and n.event_time.quiet_close_us is not None for n in self._sources)
        self._reader: SerialExecutor[MicroBatch | None] = SerialExecutor(f"{name} reader", threaded=threaded)
        self._writer: SerialExecutor[None] = SerialExecutor(f"{name} writer", threaded=threaded)
        self._saver: SerialExecutor[None] = SerialExecutor(f"{name} checkpoint", threaded=threaded)
        with ExitStack() as self._opened:
            self._open(name, topology, rejects, home)
            self._opened = self._opened.pop_all()

    def __enter__(self) -> "StreamTask":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def step(self) -> bool:
        """Run the next step, logged or new. False if there is none for now."""
        taken = self._next()
        if taken is None:
            self._finish_writing()
            self.caught_up_ns = self._scheduler.looked_at_ns
        else:
            self._run(taken)
        if self._checkpointer is not None:
            self._checkpointer.start_if_due(self._clock())
        return taken is not None

    @property
    def replaying(self) -> bool:
        return bool(self._logged)

    @property
    def needs_one_process(self) -> bool:
        """It has yet to rebuild its state or to take its rejects again, which workers do not do."""
        return self._progress.needs_one_process(self._options.replay_until)

    def finish_replay(self) -> None:
        while self.replaying:
            self.step()
        self.checkpoint()

    def raise_watermark(self, source_rank: int, watermark_us: int) -> None:
        """It takes effect in the next step."""
        self._feeds[source_rank].external_watermark_us = watermark_us

    def wait_s(self) -> float | None:
        """After a `step` that found nothing: how long until the clock alone gives it something to do."""
        times = [self._dataflow.wake_at_us(), self._scheduler.wake_at_us(self._left_open)]
        if self._checkpointer is not None:
            times.append(self._checkpointer.due_us())
        first_us = min((at_us for at_us in times if at_us is not None), default=None)
        return None if first_us is None else min(max(first_us - self._clock(), 0) / 1e6, 3600)

    def checkpoint(self) -> None:
        """Finish writing, and make the job's state after its last step durable."""
        self._writer.wait()
        if self._checkpointer is not None:
            self._checkpointer.finish(self._clock())
        self._left_open = self._dataflow.holds_rows_back()

    def report(self) -> JobReport:
        """Safe from any thread."""
        return JobReport(
            "running",
            self._steps,
            tuple(self._dataflow.reports()),
            tuple(feed.report() for feed in self._feeds),
            self._left_open,
            self._sink_writer.reasons,
            tuple(note for feed in self._feeds for note in feed.notes),
            earlier=self._earlier,
            cursors=tuple(feed.cursor.copy() for feed in self._feeds),
            redone=self._sink_writer.redone,
            checkpoints=self._checkpointer.taken if self._checkpointer else (0, 0.0),
        )

    def close(self) -> None:
        self._opened.close()

    def _open(self, name: str, topology: Topology, rejects: RejectsTopic, home: CheckpointStorage | None) -> None:
        for node in self._sources:
            self._opened.callback(node.source.close)
        log, start = self._open_state(name, home)
        seed = secrets.randbits(62) if log is None else int(log.job_id, 16) >> 2
        self._logged = deque(record for record in (log.steps if log else ()) if record.number > start.step)
        self._progress = start._replace(cursors=tuple(cursor.copy() for cursor in start.cursors))
        self._dataflow = self._make_dataflow(topology, log, start, seed)
        self._earlier = metrics.from_plain(log.mark.tally, topology.nodes) if log else ()
        self._open_intake(start, seed, name if log else None, rejects)
        sinks = [node.sink for node in topology.nodes if isinstance(node, SinkNode)]
        self._open_outlet(name, [RejectsSink(rejects), *sinks], log)
        for lane in (self._saver, self._writer, self._reader):
            self._opened.callback(lane.close)

    def _open_state(self, name: str, home: CheckpointStorage | None) -> tuple[StepLog | None, Progress]:
        names = [node.source.name for node in self._sources]
        limit_bytes = self._options.memory_limit_bytes
        if home is None:
            log, start = None, Progress(cursors=tuple(map(SourceOffsets, names)))
            self._state = JobState(name, memory_limit_bytes=limit_bytes)
        else:
            log = StepLog(home.store, name)
            self._state, start = restore(name, home, log, names, limit_bytes)
        self._opened.callback(self._state.close)
        return log, start

    def _open_intake(self, start: Progress, seed: int, holder: str | None, rejects: RejectsTopic) -> None:
        sources = enumerate(zip(self._sources, start.cursors, strict=True))
        self._feeds = [self._make_feed(node, rank, cursor, holder) for rank, (node, cursor) in sources]
        replayer = None if holder is None else RejectReplayer(holder, rejects, self._feeds, self._options, start.redone)
        self._scheduler = BatchScheduler(
            self._feeds, self._dataflow.alignment_groups, start, self._options.mode, seed, replayer
        )
        for feed in self._feeds:
            feed.hold(feed.cursor.positions)
            if self._wake is not None and self._options.mode == "follow" and not feed.source.bounded:
                self._opened.callback(feed.source.watch(self._wake))

    def _open_outlet(self, name: str, sinks: Sequence[Sink], log: StepLog | None) -> None:
        """The first sink takes the rejects."""
        job = self._writing_as(name)
        for rank, sink in enumerate(sinks):
            self._opened.callback(sink.close)
            sink.open(None if log is None else ProducerId(f"{log.job_id}-{log.mark.generation}-{rank}", log.epoch, job))
        committer, interval_s = None, self._options.checkpoint_interval_s
        if log is not None:
            committer = self._make_committer(log, sinks)
            self._checkpointer = Checkpointer(
                committer, self._feeds, self._writer, self._saver, interval_s, self._clock(), self._wake, self._counted
            )
        self._sink_writer = SinkWriter(name, self._dataflow, sinks[0], committer, self._options)

    def _writing_as(self, job: str) -> str:
        return job

    def _make_dataflow(self, topology: Topology, log: StepLog | None, start: Progress, seed: int) -> Dataflow:
        return Dataflow(topology, self._state.scope, seed)

    def _make_feed(self, node: SourceNode, rank: int, cursor: SourceOffsets, holder: str | None) -> SourceReader:
        return SourceReader(node, rank, cursor, self._options, holder)

    def _make_committer(self, log: StepLog, sinks: Sequence[Sink]) -> Committer:
        return Committer(log, [node.source for node in self._sources], sinks, self._state)

    def _finish_writing(self) -> None:
        self._writer.wait()

    def _counted(self) -> Sequence[NodeReport]:
        return metrics.added_up(self._earlier, self._dataflow.reports())

    def _next(self) -> MicroBatch | None:
        if self._logged:
            return self._scheduler.replay(self._logged.popleft())
        taken = self._reader.wait()
        if taken is None:
            now_us, due_us = self._clock(), self._dataflow.wake_at_us()
            taken = self._scheduler.next(now_us, due=due_us is not None and due_us <= now_us)
        if taken is not None and taken.behind and self._reader.threaded:
            self._reader.start(lambda: self._scheduler.next(self._clock()))
        return taken

    def _run(self, taken: MicroBatch) -> None:
        self._state.begin_step(taken.record.now_us)
        outcome = self._dataflow.run(taken.record, taken.rows)
        self._dataflow.measure_state()
        if taken.replayed:
            self._raise_floors([feed.cursor for feed in self._feeds])
        if self._closes_by_clock:
            self._left_open = self._dataflow.holds_rows_back()
        if taken.behind:
            self._writer.start(partial(self._sink_writer.write, taken, outcome))
        else:  # A trickle is not worth the hop to another thread.
            self._writer.wait()
            self._sink_writer.write(taken, outcome)
            self.caught_up_ns = self._scheduler.looked_at_ns
        self._steps += 1
        self._progress = taken.progress
        if self._checkpointer is not None:
            self._raise_floors(taken.progress.cursors)
            self._checkpointer.unsaved = taken.progress
        self.finished = taken.last

    def _raise_floors(self, cursors: Sequence[SourceOffsets]) -> None:
        """Keep closed what the end of a source has closed, should it get more input in a later run."""
        for cursor, min_watermark_us in zip(cursors, self._dataflow.floors_us, strict=True):
            cursor.raise_watermark(min_watermark_us)
