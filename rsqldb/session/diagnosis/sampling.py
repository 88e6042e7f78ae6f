"""Reads a sample of a job's input again, and runs part of its plan on that, with no side effects."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import cached_property

import polars as pl

from rsqldb.connectors.factory import TableConnectorFactory
from rsqldb.sql import planner
from rsqldb.sql.connector_factory import ScanSpec, SinkSpec
from rsqldb.sql.ir.expressions import Expression
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan import nodes
from rsqldb.sql.plan.graph import new_column
from rsqldb.sql.plan.nodes import Node, Project, Scan
from rsqldb_engine.connectors.protocols import DecodedBatch, Position, RawBatch, Shard, Sink, Source
from rsqldb_engine.connectors.rows import RowsSource
from rsqldb_engine.connectors.topic.topics import TopicSource
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.errors import StepCancelledError
from rsqldb_engine.core.expressions import CompiledExpressions
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task import open_task
from rsqldb_engine.topology import EventTime
from rsqldb_storage.errors import Error
from rsqldb_storage.store import Store

SAMPLE_MESSAGES = 10_000
SAMPLE_BYTES = 16 << 20
_MAX_SHARDS = 64
_MAX_PIECES = 16
_TRIAL_STEP_ROWS = 1_000
"""Small steps let the limits below stop a join that multiplies its rows."""
_TRIAL_ROWS = 100_000
_TRIAL_SECONDS = 5.0


@dataclass(frozen=True)
class Sample:
    frame: pl.DataFrame
    rows: DecodedBatch | None = None
    whole: bool = False
    """It is all that the job has read."""

    @cached_property
    def messages(self) -> pl.DataFrame:
        """The `shard`, `offset` and `message` of each row."""
        if self.rows is None:
            return pl.DataFrame(schema={"shard": pl.String, "offset": pl.Int64, "message": pl.String})
        index = self.rows.index
        return self.rows.describe(pl.int_range(self.frame.height, eager=True) if index is None else index)


def take_sample(scan: Scan, source: Source, offsets: SourceOffsets) -> Sample:
    """A topic's latest messages that the job has read, or a file's first. Input that is gone gives none."""
    empty = Sample(pl.DataFrame(schema={column.name: column.type.dtype for column in scan.columns}))
    try:
        with closing(source):
            stretches = _stretches(source, offsets)
            shards = list(stretches)[:_MAX_SHARDS]
            taken = [_take(source, shard, *stretches[shard], len(shards)) for shard in shards]
            if not (pieces := [piece for pieces, _ in taken for piece in pieces if piece.count]):
                return empty
            rows = source.decode(pieces)
    except Error:
        return empty
    return Sample(rows.frame, rows, len(shards) == len(stretches) and all(whole for _, whole in taken))


def _stretches(source: Source, offsets: SourceOffsets) -> dict[Shard, tuple[Position, Position]]:
    """What the job has read of each shard or, if that is nothing, what it will."""
    if read := {shard: (at.origin, at.position) for shard, at in offsets.shards.items() if at.origin != at.position}:
        return read
    starts = source.start_offsets() | offsets.positions  # type: ignore[operator]
    return {shard: (starts[shard], end) for shard, end in source.end_offsets().items() if shard in starts}


def _take(source: Source, shard: Shard, start: Position, until: Position, sharing: int) -> tuple[list[RawBatch], bool]:
    rows, size_bytes, position = SAMPLE_MESSAGES // sharing, SAMPLE_BYTES // sharing, start
    if isinstance(source, TopicSource):
        position = source.locate(shard, offset=max(start[1], until[1] - rows))
    from_start, pieces = position == start, list[RawBatch]()
    while rows > 0 and size_bytes > 0 and len(pieces) < _MAX_PIECES:
        if (piece := source.read(shard, position, until, rows, size_bytes)) is None:
            return pieces, from_start
        pieces.append(piece)
        position, rows, size_bytes = piece.end, rows - piece.count, size_bytes - piece.size_bytes
    return pieces, from_start and position == until


def trial(
    plan: planner.Plan,
    node: Node,
    values: Sequence[Expression],
    samples: Mapping[Scan, pl.DataFrame],
    connectors: TableConnectorFactory,
) -> pl.DataFrame:
    """A column for each value. No row is late in a trial, and all windows close at its end."""
    columns = [new_column(value.type, "value") for value in values]
    names = tuple((f"v{number}", column) for number, column in enumerate(columns))
    output = nodes.Sink(Project(node, tuple(zip(columns, values, strict=True))), None, names)
    collected = _Collected(pl.DataFrame(schema={name: column.type.dtype for name, column in names}))
    frames = {(scan.table.name, *(column.name for column, _ in scan.fields)): rows for scan, rows in samples.items()}
    given = {field.name: getattr(connectors, field.name) for field in fields(connectors)}
    stand_ins = replace(_StandIns(**given, frames=frames), result=collected)
    options, deadline_s = JobOptions("drain", max_rows=_TRIAL_STEP_ROWS), time.monotonic() + _TRIAL_SECONDS
    try:
        topology = planner.lower(replace(plan, outputs=(output,)), stand_ins)
        with (
            Store(background=False) as nowhere,
            open_task("trial", topology, options, rejects=RejectsTopic(nowhere, "sys.rejects")) as run,
        ):
            run.cancel(_TRIAL_SECONDS)
            while not run.finished and collected.rows.height < _TRIAL_ROWS and time.monotonic() < deadline_s:
                run.step()
    except StepCancelledError:
        pass
    except Error:  # Such as a function that can no longer be loaded, which the job's own error tells of.
        return collected.rows.clear()
    return collected.rows


class _Collected(Sink):
    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        added = encoded.filter(encoded[WEIGHT] > 0).drop(WEIGHT) if WEIGHT in encoded.columns else encoded
        if self.rows.height < _TRIAL_ROWS:
            self.rows = pl.concat([self.rows, added], how="vertical_relaxed")


@dataclass(frozen=True, kw_only=True)
class _StandIns(TableConnectorFactory):
    frames: Mapping[tuple[str, ...], pl.DataFrame]

    def source(self, read: ScanSpec) -> Source:
        return RowsSource(self.frames[read.table.name, *read.columns])

    def event_time(self, table: Table, watermark: CompiledExpressions, time: CompiledExpressions) -> EventTime:
        return EventTime(CompiledExpressions((pl.lit(None, pl.Int64).alias("_time"),)), time, idle_timeout_us=None)

    def sink(self, write: SinkSpec) -> Sink:
        assert self.result is not None
        return self.result
