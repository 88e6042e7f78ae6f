"""The end of a step: encoding its output, recording its rejects, and writing both."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.core.arrays import frame_of
from rsqldb_engine.core.batch import SHARD_WATERMARK, WEIGHT
from rsqldb_engine.core.errors import RejectError
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.step import REASON, Rejected, Step
from rsqldb_engine.runtime.checkpoint.committer import Committer
from rsqldb_engine.runtime.dataflow import Dataflow, OperatorInstance, StepOutput
from rsqldb_engine.runtime.input.batch_scheduler import MicroBatch
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.rejects.reject_limit import RejectLimit
from rsqldb_engine.runtime.rejects.reject_records import RejectRecords, explain
from rsqldb_engine.runtime.rejects.rejects import RejectsSink
from rsqldb_engine.topology import SinkNode, topic_sinks

REASONS_REPORTED = 5
_PART_BITS = 24


class SinkWriter:
    """Writes each step's output to the sinks, and its rejects to their topic."""

    def __init__(
        self,
        job: str,
        dataflow: Dataflow,
        rejects: Sink,
        committer: Committer | None,
        options: JobOptions,
        staged: Mapping[int, Sink] | None = None,
    ) -> None:
        """`staged` has, by rank, what stands in for a sink for as long as it is listed there."""
        self._job = job = options.public_name or job
        self._staged = {} if staged is None else staged
        self._sources = dataflow.sources
        self._sinks = [(s, s.node.sink, SinkColumns(s.node)) for s in dataflow.sinks if isinstance(s.node, SinkNode)]
        for _, node, sink, rank in topic_sinks(instance.node for instance in dataflow.sinks):
            sink.label_rows(job, rank, {time.column: time.checks_lateness for time in node.times}, upserts=node.upserts)
            if committer is not None:
                sink.label_writer(job, rank)
        self._rejects = rejects
        self._committer = committer
        self._fail_on_reject = options.fail_on_reject
        self._limit = None if options.max_reject_ratio is None else RejectLimit(options.max_reject_ratio)
        self._is_in_step = False
        self.redone = 0
        self.reasons: tuple[str, ...] = ()

    def write(self, taken: MicroBatch, outcome: StepOutput, sequence: int) -> None:
        """Write one piece of a step. What concerns the step's input goes with the first."""
        record, is_first = taken.record, not self._is_in_step
        self._is_in_step = not outcome.is_last
        output: list[tuple[Sink, Any]] = []
        rejected = list(outcome.rejected)
        written = []
        for rank, ((instance, sink, columns), frame) in enumerate(zip(self._sinks, outcome.frames, strict=True)):
            if frame is None or (record.muted and rank not in self._staged):
                continue
            sink = self._staged.get(rank, sink)
            step = Step(record.number, record.now_us, counts=instance.counts)
            step.refuse = partial(self.refuse, sequence, instance)
            output.append((sink, sink.encode(columns.of(frame, step), step)))
            if rank not in self._staged:
                written.append((instance, frame.height - sum(each.rows.height for each in step.rejected)))
            if step.rejected:
                rejected.append((instance, step.rejected))
        rejects = [] if record.muted and not self._staged else self._reject(taken, rejected, is_first)
        if is_first and taken.withdrawals is not None and taken.withdrawals.height:
            rejects.insert(0, taken.withdrawals)
            self.redone += taken.withdrawals.height
        if rejects:
            output.append((self._rejects, pl.concat(rejects)))
        if self._committer is not None:
            self._committer.commit_step(record, output, sequence, logged=taken.replayed or not is_first)
        else:
            for sink, encoded in output:
                sink.write(encoded, sequence)
        for instance, rows in written:
            instance.rows_out += rows

    def _reject(
        self, taken: MicroBatch, rejected: Sequence[tuple[OperatorInstance, Sequence[Rejected]]], is_first: bool
    ) -> list[pl.DataFrame]:
        decoded = enumerate(taken.rows if is_first else ())
        errors = [(rank, rows.errors) for rank, rows in decoded if rows and rows.errors is not None]
        if is_first and self._limit and taken.withdrawals is None:
            self._limit.add_step(taken.judged_messages or taken.record.messages)
        if not errors and not rejected:
            return []
        records = RejectRecords(self._job, [offsets.name for offsets in taken.progress.source_offsets], taken.rows)
        parts = [(self._sources[rank], records.of_errors(rank, frame)) for rank, frame in errors if frame.height]
        parts += [(instance, records.of_node(each, instance.whole_messages)) for instance, each in rejected]
        if not any(part.height for _, part in parts):
            return []
        rejects = pl.concat(part for _, part in parts)
        new = rejects.filter(~pl.col("withdrawn"))
        # A step is logged once its first piece is accepted. A reject that is redone has been accepted too.
        is_accepted = taken.replayed and (is_first or not self._fail_on_reject)
        if new.height and not is_accepted and taken.withdrawals is None:
            self._enforce_error_policy(new)
        self.reasons += tuple(map(explain, new.head(REASONS_REPORTED - len(self.reasons)).iter_rows(named=True)))
        for instance, part in parts:
            instance.rejected += part.height - 2 * int(part["withdrawn"].sum())
        return [rejects]

    def refuse(self, sequence: int, instance: OperatorInstance, rows: pl.DataFrame, part: int) -> None:
        """Stores rejects at once, so that the sink may then record that it is done with their rows."""
        assert isinstance(self._rejects, RejectsSink)
        labels = {name: name for name in rows.columns if name != REASON}
        records = RejectRecords(self._job, (), ()).of_node([Rejected(rows, labels)], False)
        self._enforce_error_policy(records)
        refusals = self._rejects.for_refusals([each for each, _, _ in self._sinks].index(instance))
        refusals.write(records, sequence << _PART_BITS | part)
        refusals.flush()
        self.reasons += tuple(map(explain, records.head(REASONS_REPORTED - len(self.reasons)).iter_rows(named=True)))
        instance.rejected += records.height
        instance.rows_out -= records.height

    def _enforce_error_policy(self, new: pl.DataFrame) -> None:
        if not (self._fail_on_reject or self._limit):
            return
        first = explain(new.sort("source", "shard", "offset", maintain_order=True).row(0, named=True))
        if self._fail_on_reject:
            raise RejectError(f"{first}\nThe job stopped there because 'on-error' is 'fail'.")
        if self._limit:
            self._limit.add_rejects(new.height, first)


class SinkColumns:
    """What a sink gets of a batch, under the user's names. Most are only renamed, which needs no query."""

    def __init__(self, node: SinkNode) -> None:
        self._sources: dict[str, str] = {}
        computed = []
        for place, (name, column) in enumerate(node.columns.items()):
            if not column.meta.is_column():
                computed.append(column := column.alias(f"_sink{place}"))
            self._sources[name] = column.meta.output_name()
        self._formula = CompiledExpressions(tuple(computed)) if computed else None
        self._hidden = [WEIGHT, SHARD_WATERMARK] if any(time.checks_lateness for time in node.times) else [WEIGHT]

    def of(self, frame: pl.DataFrame, step: Step) -> pl.DataFrame:
        if self._formula is not None:
            frame = evaluate(self._formula, frame, step, keep=frame.columns).outputs
        columns = [frame.get_column(source).alias(name) for name, source in self._sources.items()]
        columns += [frame.get_column(name) for name in self._hidden if name in frame.columns]
        return frame_of(columns, frame.height)
