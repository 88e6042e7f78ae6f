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
    min_watermark_us: int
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
    def serve(self, read_request: ReadRequest) -> tuple[DecodedBatch | None, ReadResult]:
        self.cursor, self._watermark_before_us = read_request.cursor, read_request.min_watermark_us
        self._takes, self._reached, self.notes = [], {}, []
        step = Step(read_request.step, read_request.now_us)
        if read_request.takes:
            rows = self._read_again(read_request.takes, read_request.min_watermark_us, step, muted=False)
        else:
            rows = self._read_within(read_request.limits, step)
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
        read_requests = {
            worker: self._read_request(shards, self._watermark_before_us, step)._replace(
                limits={s: limits[s] for s in shards}
            )
            for worker, shards in self._by_reader(limits).items()
        }
        for take in self._send(read_requests):
            self._takes.append(take)
            self._count(take)
            if take.messages:
                self.cursor.last_activity_us = step.now_us

    def _read_again(self, takes: Iterable[OffsetRange], min_watermark_us: int, step: Step, *, muted: bool) -> None:
        by_shard = {take.shard: take for take in takes}
        read_requests = {
            worker: self._read_request(shards, min_watermark_us, step)._replace(
                takes=tuple(by_shard[shard] for shard in shards)
            )
            for worker, shards in self._by_reader(by_shard).items()
        }
        self._send(read_requests)
        for take in by_shard.values():
            self._count(take)

    def _by_reader(self, shards: Iterable[Shard]) -> dict[int, list[Shard]]:
        readers = defaultdict(list)
        for shard in shards:
            readers[self._layout.reader_of(self._rank, int(shard))].append(shard)
        return readers

    def _read_request(self, shards: list[Shard], min_watermark_us: int, step: Step) -> ReadRequest:
        cursor = replace(self.cursor, shards={shard: self.cursor.shards[shard] for shard in shards})
        return ReadRequest(self._rank, step.number, step.now_us, cursor, min_watermark_us, {}, ())

    def _send(self, read_requests: Mapping[int, ReadRequest]) -> list[OffsetRange]:
        read_results: list[ReadResult] = list(
            self._shift.ask_each("read", {at: (it,) for at, it in read_requests.items()}).wait().values()
        )
        for read_result in read_results:
            self.cursor.shards |= read_result.shards
            self._reached |= read_result.reached
            self.notes += read_result.notes
        return [take for read_result in read_results for take in read_result.takes]
