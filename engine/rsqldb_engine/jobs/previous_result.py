"""Computes what a job has written to a keyed sink that cannot tell, by running its plan over the input it has read.

Such a sink is a table of another database, or a topic whose messages name no job, as those of release 0.1.0 do not.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import polars as pl

from rsqldb_engine.connectors.blackhole import BlackholeSink
from rsqldb_engine.connectors.protocols import Position, Shard, Sink, Source
from rsqldb_engine.runtime.log import job_reset, staged_rows
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.runtime.task import open_task
from rsqldb_engine.topology import Node, SinkNode, SourceNode, Topology
from rsqldb_storage.protocol import JobStore
from rsqldb_storage.store import Store


class _ReadSoFar:
    """The part of a source that a job has read."""

    def __init__(self, source: Source, offsets: SourceOffsets) -> None:
        self._source = source
        self._shards = {shard: at for shard, at in offsets.shards.items() if shard in source.end_offsets()}
        self._ends = offsets.mute.positions if offsets.mute else offsets.positions

    def start_offsets(self) -> Mapping[Shard, Position]:
        return {shard: at.origin for shard, at in self._shards.items()}

    def end_offsets(self) -> Mapping[Shard, Position]:
        return {shard: self._ends.get(shard, at.origin) for shard, at in self._shards.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class _PreviousSink(Sink):
    def __init__(self, store: JobStore, topic: str, rank: int) -> None:
        self._store, self._topic, self._rank = store, topic, rank

    def write(self, encoded: pl.DataFrame, sequence: int) -> None:
        self._store.write(self._topic, staged_rows.to_messages(self._rank, sequence, encoded), flush=False)


def record_previous(
    job: str, topology: Topology, options: JobOptions, store: JobStore, sinks: Mapping[int, int]
) -> None:
    """For a job that is not running. `sinks` gives, by rank, each sink's rank in the job that will follow it."""
    topic = staged_rows.create_previous(store, job)
    source_offsets, ranks = iter(job_reset.standing(store, job, topology)[1]), iter(range(len(topology.nodes)))

    def bounded(node: Node) -> Node:
        if isinstance(node, SourceNode):
            return replace(node, source=cast(Source, _ReadSoFar(node.source, next(source_offsets))))
        if isinstance(node, SinkNode):
            rank = sinks.get(next(ranks))
            sink = BlackholeSink() if rank is None else _PreviousSink(store, topic, rank)
            return replace(node, sink=sink, times=(), upserts=False)
        return node

    options = replace(options, mode="catch-up", skip_expired=True, fail_on_reject=False, max_reject_ratio=None)
    with Store(background=False) as apart:
        rejects = RejectsTopic(apart, "sys.rejects")
        with open_task(job, Topology(tuple(map(bounded, topology.nodes))), options, rejects=rejects) as task:
            while not task.finished and task.step():
                pass
            task.checkpoint()
    store.flush([topic])
