"""The end of a step: encoding its output, recording its rejects, and writing both."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from rsqldb_engine.batch import WEIGHT
from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.errors import RejectError
from rsqldb_engine.formula import Formula, evaluate
from rsqldb_engine.runtime.commit import Committer
from rsqldb_engine.runtime.dataflow import Dataflow, Outcome, Station
from rsqldb_engine.runtime.intake import Input
from rsqldb_engine.runtime.reject_records import RejectRecords, explain
from rsqldb_engine.step import Rejected, Step
from rsqldb_engine.topology import SinkNode

REASONS_REPORTED = 5


class Outlet:
    def __init__(
        self, job: str, dataflow: Dataflow, rejects: Sink, committer: Committer | None, fail_on_reject: bool
    ) -> None:
        self._job = job
        self._sources = dataflow.sources
        self._sinks = [(s, s.node.sink, _Columns(s.node)) for s in dataflow.sinks if isinstance(s.node, SinkNode)]
        self._rejects = rejects
        self._committer = committer
        self._fail_on_reject = fail_on_reject
        self.reasons: tuple[str, ...] = ()

    def deliver(self, taken: Input, outcome: Outcome) -> None:
        record = taken.record
        output: list[tuple[Sink, Any]] = []
        rejected = list(outcome.rejected)
        written = []
        for (station, sink, columns), frame in zip(self._sinks, outcome.frames, strict=True):
            if frame is None or record.muted:
                continue
            step = Step(record.number, record.now_us, counts=station.counts)
            output.append((sink, sink.encode(columns.of(frame, step), step)))
            written.append((station, frame.height - sum(each.rows.height for each in step.rejected)))
            if step.rejected:
                rejected.append((station, step.rejected))
        if not record.muted and (rejects := self._reject(taken, rejected)) is not None:
            output.append((self._rejects, rejects))
        if self._committer is not None:
            self._committer.commit_step(record, output, logged=taken.replayed)
        else:
            for sink, encoded in output:
                sink.write(encoded, record.number)
        for station, rows in written:
            station.rows_out += rows

    def _reject(self, taken: Input, rejected: Sequence[tuple[Station, Sequence[Rejected]]]) -> pl.DataFrame | None:
        faults = [(rank, rows.faults) for rank, rows in enumerate(taken.rows) if rows and rows.faults is not None]
        if not faults and not rejected:
            return None
        records = RejectRecords(self._job, [cursor.name for cursor in taken.progress.cursors], taken.rows)
        parts = [(self._sources[rank], records.of_faults(rank, frame)) for rank, frame in faults if frame.height]
        parts += [(station, records.of_node(each)) for station, each in rejected]
        if not any(part.height for _, part in parts):
            return None
        rejects = pl.concat(part for _, part in parts)
        new = rejects.filter(~pl.col("withdrawn"))
        # A logged step has been accepted already, and some of its output may be out.
        if self._fail_on_reject and new.height and not taken.replayed:
            first = new.sort("source", "shard", "offset", maintain_order=True).row(0, named=True)
            raise RejectError(f"{explain(first)}\nThe job stopped there because 'on-error' is 'fail'.")
        self.reasons += tuple(map(explain, new.head(REASONS_REPORTED - len(self.reasons)).iter_rows(named=True)))
        for station, part in parts:
            station.rejected += part.height - 2 * int(part["withdrawn"].sum())
        return rejects


class _Columns:
    """What a sink gets of a batch, under the user's names. Most are only renamed, which needs no query."""

    def __init__(self, node: SinkNode) -> None:
        self._sources: dict[str, str] = {}
        computed = []
        for place, (name, column) in enumerate(node.columns.items()):
            if not column.meta.is_column():
                computed.append(column := column.alias(f"_sink{place}"))
            self._sources[name] = column.meta.output_name()
        self._formula = Formula(tuple(computed)) if computed else None

    def of(self, frame: pl.DataFrame, step: Step) -> pl.DataFrame:
        if self._formula is not None:
            frame = evaluate(self._formula, frame, step, keep=frame.columns).outputs
        columns = [frame.get_column(source).alias(name) for name, source in self._sources.items()]
        if WEIGHT in frame.columns:
            columns.append(frame.get_column(WEIGHT))
        return pl.DataFrame(columns) if columns else pl.DataFrame(height=frame.height)
