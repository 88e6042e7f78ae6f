"""Staged output: how a changed or rewound job brings a sink to its new result, by writing only the difference.

The job computes its whole result into its staging topic. Once it has caught up, it takes a checkpoint, has each staged
sink reconcile itself with that result, and deletes the topic. A crash before the deletion repeats the reconciliation,
which then finds less to do. The checkpoint ensures that no staged step is replayed after it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl

from rsqldb_engine.connectors.protocols import Sink
from rsqldb_engine.connectors.topic.topics import Appender
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import uncancelled, where
from rsqldb_engine.runtime.dataflow import Dataflow, OperatorInstance
from rsqldb_engine.runtime.log import staged_rows
from rsqldb_engine.runtime.rejects import ledger
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task_context import TaskContext
from rsqldb_engine.topology import SinkNode
from rsqldb_storage.protocol import JobStore

_LEAST_ROWS_TO_CONSOLIDATE = 500_000


class StagingSink(Sink):
    """Stands in for one sink, and appends its rows to the staging topic."""

    def __init__(self, appender: Appender, rank: int, sink: Sink) -> None:
        self._appender = appender
        self._rank = rank
        self._sink = sink

    def encode(self, frame: pl.DataFrame, step: Step) -> Any:
        self._sink.encode(frame, step)  # Rows that the sink will refuse are rejected now, while their origin is known.
        return frame

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        self._appender.append(staged_rows.to_messages(self._rank, sequence, encoded), sequence)

    def durability_domain(self) -> object:
        return self._appender.durability_domain()

    def flush(self) -> None:
        self._appender.flush()


class StagedOutput:
    """The staged sinks of one task. Most tasks have none."""

    refuse: Callable[[int, OperatorInstance, pl.DataFrame, int], None]
    """That of the task's `SinkWriter`."""

    def __init__(self, context: TaskContext, dataflow: Dataflow, store: JobStore | None) -> None:
        self._context = context
        self._instances = dataflow.sinks
        self._store = store
        self.sinks: dict[int, StagingSink] = {}
        """By rank. It is empty once they are published."""
        if store is None or (log := context.log) is None:
            return
        for rank in staged_rows.staged_sinks(store, context.name, log.last_checkpoint.generation):
            appender = Appender(store, staged_rows.staging_topic(context.name))
            appender.writer = context.producer_id(rank, context.name)
            self.sinks[rank] = StagingSink(appender, rank, self._node(rank).sink)

    def supersede_rejects(self, rejects: RejectsTopic) -> None:
        """A staged job that is about to read its input again will reject anew what its result lacks.

        A rebuild leaves out the messages that can be replayed, so their rejects stay open.
        """
        context, start = self._context, self._context.start
        is_at_origin = all(
            at.origin == at.position for offsets in start.source_offsets for at in offsets.shards.values()
        )
        if (
            self.sinks
            and is_at_origin
            and not context.steps_to_replay
            and any(each.mute for each in start.source_offsets)
        ):
            unless = None if start.redone is None else pl.col("reader").is_not_null()
            ledger.supersede(rejects, context.options.public_name or context.name, unless)

    def flush(self) -> None:
        for sink in list(self.sinks.values()):
            sink.flush()

    def publish(self, step: Step) -> None:
        """Call it right after a checkpoint of this step, whose last sequence number the sinks have not seen."""
        store, job = self._store, self._context.name
        assert store is not None
        for rank in self.sinks:
            node, parts = self._node(rank), staged_rows.read(store, staged_rows.staging_topic(job), rank)
            previous = _result(part for _, part in staged_rows.read(store, staged_rows.previous_topic(job), rank))
            if (sink := node.sink).can_reconcile or previous is not None:
                rows, sequence = _result(part for _, part in parts), step.number + self._context.extra_pieces
                step.refuse = partial(self.refuse, sequence, self._instances[rank])
                encoded, count = (
                    sink.reconcile(rows, previous, step)
                    if sink.can_reconcile
                    else _overwrite(node, rows, previous, step)
                )
                if count:
                    sink.write(encoded, sequence)
                self._instances[rank].rows_out += count
            else:  # It gets each write under its own sequence number, and so none twice.
                for sequence, of_step in groupby(parts, itemgetter(0)):
                    rows = pl.concat(part for _, part in of_step)
                    step.refuse = partial(self.refuse, sequence, self._instances[rank])
                    sink.write(sink.encode(rows, step), sequence)
                    self._instances[rank].rows_out += rows.height
            sink.flush()
        staged_rows.discard(store, job)
        store.drop_topic(staged_rows.previous_topic(job), missing_ok=True)
        self.sinks.clear()

    def _node(self, rank: int) -> SinkNode:
        node = self._instances[rank].node
        assert isinstance(node, SinkNode)
        return node


def _overwrite(node: SinkNode, rows: pl.DataFrame | None, previous: pl.DataFrame | None, step: Step) -> tuple[Any, int]:
    """For a sink that cannot be read back: deletes for the previous keys that are gone, and every present row."""
    key, parts = list(node.key or ()), []
    if previous is not None:
        gone = (
            previous.unique(key)
            if rows is None
            else previous.unique(key).join(rows, on=key, how="anti", nulls_equal=True)
        )
        absent = (pl.lit(None).alias(name) for name in node.columns if name not in gone.columns)
        parts.append(gone.with_columns(absent).select(*node.columns, pl.lit(-1, pl.Int8).alias(WEIGHT)))
    if rows is not None:
        parts.insert(0, rows.select(*node.columns, pl.lit(1, pl.Int8).alias(WEIGHT)))
    changes = pl.concat(parts, how="vertical_relaxed")
    return node.sink.encode(changes, step), changes.height


def _result(parts: Iterable[pl.DataFrame]) -> pl.DataFrame | None:
    """The rows that are left once each retraction has cancelled its row. None if there never were any."""
    pending: list[pl.DataFrame] = []
    room = _LEAST_ROWS_TO_CONSOLIDATE
    for part in parts:
        pending.append(part)
        if (room := room - part.height) < 0:
            pending = [_consolidated(pending)]
            room = max(pending[0].height, _LEAST_ROWS_TO_CONSOLIDATE)
    return _consolidated(pending) if pending else None


def _consolidated(parts: list[pl.DataFrame]) -> pl.DataFrame:
    rows = pl.concat(parts, how="diagonal", rechunk=True)
    if WEIGHT not in rows.columns:
        return rows
    rows = rows.with_columns(rows[WEIGHT].fill_null(1))
    return where(rows, uncancelled(rows) & (rows[WEIGHT] > 0).to_numpy())
