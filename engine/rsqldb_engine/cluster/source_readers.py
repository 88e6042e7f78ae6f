"""A source whose shards the workers read. The leader decides as it would alone, from what they tell it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, Shard
from rsqldb_engine.core.step import Step
from rsqldb_engine.runtime.checkpoint.assignment import Assignment
from rsqldb_engine.runtime.input.source_reader import SourceReader
from rsqldb_engine.runtime.offsets import ShardOffset, SourceOffsets
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.step_record import OffsetRange
from rsqldb_engine.topology import SourceNode

if TYPE_CHECKING:
    from rsqldb_engine.cluster.worker_pool import WorkerSession


class ReadRequest(NamedTuple):
    """What one worker is to read of one source, for one step."""

    rank: int
    step: int
    now_us: int
    cursor: SourceOffsets
    """With that worker's shards only."""
    floor_us: int
    limits: Mapping[Shard, Position]
    takes: tuple[OffsetRange, ...]
    """In place of limits, what a logged step took."""


class ReadResult(NamedTuple):
    """All that the leader learns of it. The rows stay with the worker."""

    takes: list[OffsetRange]
    shards: dict[Shard, ShardOffset]
    reached: dict[Shard, Position]
    notes: list[str]


class WorkerSourceReader(SourceReader):
    def serve(self, errand: ReadRequest) -> tuple[DecodedBatch | None, ReadResult]:
        self.cursor, self._watermark_before_us = errand.cursor, errand.floor_us
        self._takes, self._reached, self.notes = [], {}, []
        step = Step(errand.step, errand.now_us)
        if errand.takes:
            rows = self._read_again(errand.takes, errand.floor_us, step, muted=False)
        else:
            rows = self._read_within(errand.limits, step)
        return rows, ReadResult(self._takes, self.cursor.shards, self._reached, self.notes)


class RemoteSourceReader(SourceReader):
    def __init__(
        self,
        node: SourceNode,
        rank: int,
        cursor: SourceOffsets,
        options: JobOptions,
        job: str,
        layout: Assignment,
        shift: "WorkerSession",
    ) -> None:
        super().__init__(node, rank, cursor, options, job)
        self._layout = layout
        self._shift = shift

    def _read_within(self, limits: Mapping[Shard, Position], step: Step) -> None:
        errands = {
            worker: self._errand(shards, self._watermark_before_us, step)._replace(
                limits={s: limits[s] for s in shards}
            )
            for worker, shards in self._by_reader(limits).items()
        }
        for take in self._send(errands):
            self._takes.append(take)
            self._count(take)
            if take.messages:
                self.cursor.heard_us = step.now_us

    def _read_again(self, takes: Iterable[OffsetRange], floor_us: int, step: Step, *, muted: bool) -> None:
        by_shard = {take.shard: take for take in takes}
        errands = {
            worker: self._errand(shards, floor_us, step)._replace(takes=tuple(by_shard[shard] for shard in shards))
            for worker, shards in self._by_reader(by_shard).items()
        }
        self._send(errands)
        for take in by_shard.values():
            self._count(take)

    def _by_reader(self, shards: Iterable[Shard]) -> dict[int, list[Shard]]:
        readers = defaultdict(list)
        for shard in shards:
            readers[self._layout.reader_of(self._rank, int(shard))].append(shard)
        return readers

    def _errand(self, shards: list[Shard], floor_us: int, step: Step) -> ReadRequest:
        cursor = replace(self.cursor, shards={shard: self.cursor.shards[shard] for shard in shards})
        return ReadRequest(self._rank, step.number, step.now_us, cursor, floor_us, {}, ())

    def _send(self, errands: Mapping[int, ReadRequest]) -> list[OffsetRange]:
        hauls: list[ReadResult] = list(
            self._shift.ask_each("read", {at: (it,) for at, it in errands.items()}).wait().values()
        )
        for haul in hauls:
            self.cursor.shards |= haul.shards
            self._reached |= haul.reached
            self.notes += haul.notes
        return [take for haul in hauls for take in haul.takes]
