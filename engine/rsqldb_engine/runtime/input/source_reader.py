"""Reads one source for a job: it tracks the shards' offsets, picks what to read next, and derives the watermark."""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, Shard
from rsqldb_engine.core.memory import BUDGET
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.input.shard_fetcher import LocalShardFetcher, ReadRequest, ShardFetcher
from rsqldb_engine.runtime.input.source_watermark import SourceWatermark
from rsqldb_engine.runtime.input.watermarks import allowed_by
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.report import ShardReport, SourceReport
from rsqldb_engine.runtime.step_record import OffsetRange, SourceDelta, StepRecord
from rsqldb_engine.topology import SourceNode


class SourceStatus(NamedTuple):
    """What a job passes on about a source, beside its watermark."""

    idle: bool = False
    upstream: frozenset[str] = frozenset()
    """The jobs that it waits for."""
    silent: bool = False


class SourceReader:
    def __init__(
        self,
        node: SourceNode,
        rank: int,
        offsets: SourceOffsets,
        options: JobOptions,
        holder: str | None,
        fetcher: ShardFetcher | None = None,
        job: str = "",
    ) -> None:
        """`holder` is the job's name, if the job is kept and so may need its input again."""
        self.node = node
        self.source = node.source
        self.offsets = offsets
        self.batches_per_step: Callable[[], float] = lambda: 1
        self.notes: list[str] = []
        self._rank = rank
        self._options = options
        self._holder = holder
        self._fetcher = fetcher or LocalShardFetcher(node, rank, options)
        self._held: dict[Shard, Position] = {}
        self._held_lock = threading.Lock()
        self._ends: Mapping[Shard, Position] | None = None
        self._targets: Mapping[Shard, Position] = {}
        self._reached: dict[Shard, Position] = {}
        self._grows_at_us: int | None = None
        self._found: list[tuple[Shard, Position]] = []
        self._takes: list[OffsetRange] = []
        self._watermark_before_us = offsets.watermark_us
        self._done = self._messages = 0
        self.waiting: list[Shard] = []
        """The shards with something left to read."""
        self.watermark: SourceWatermark | None = None
        if node.event_time:
            self.watermark = SourceWatermark(job, node.event_time, node.source, self._is_caught_up)
        self.sift_rebuilt: Callable[[DecodedBatch], DecodedBatch] | None = None
        """Picks the rows that count, of input that only rebuilds state."""
        self.external_watermark_us = NO_WATERMARK
        """A watermark that was set from outside, as a test of a job does."""

    @property
    def growing(self) -> bool:
        """The source has an end, but has yet to get there."""
        return self.source.bounded and self._grows_at_us is not None

    @property
    def status(self) -> SourceStatus:
        watermark = self.watermark
        return SourceStatus(watermark.idle, watermark.upstream, watermark.silent) if watermark else SourceStatus()

    @property
    def writers_ended(self) -> bool:
        """The jobs whose result it is have ended. That closes windows as an end does, but they may run again."""
        return bool(self.watermark and self.watermark.writers_ended and not self.waiting and not self.offsets.mute)

    @property
    def ended(self) -> bool:
        return self._closes and not self.waiting

    @property
    def _closes(self) -> bool:
        closes = self.source.bounded or self._options.mode == "drain"
        return closes and not self.growing and self.offsets.mute is None

    def look(self, now_us: int) -> None:
        """See what the source holds now."""
        first = self._ends is None
        if not first and self.source.bounded and not self.growing:
            return
        self._grows_at_us = self.source.wake_at_us()
        self._ends = self.source.end_offsets()
        if self.watermark:
            self.watermark.poll()
        if first or self.source.bounded or self._options.mode == "follow":
            self._targets = self._ends
            self._find_shards(now_us)
        self.aim()

    def aim(self) -> None:
        self.waiting = [shard for shard, end in self._limits.items() if not self._has_reached(shard, end)]

    @property
    def targets(self) -> Mapping[Shard, Position]:
        """How far this run is to read, as far as it knows."""
        return self._targets

    def extend_to(self, targets: Mapping[Shard, Position]) -> None:
        if targets != self._targets:
            self._ends = self._targets = targets
            self.aim()

    def read(self, step: Step, limits: Mapping[Shard, Position] | None = None) -> DecodedBatch | None:
        """Take the source's share of a step, or with `limits`, all that comes before them."""
        self._watermark_before_us = self.offsets.watermark_us
        if not self.waiting:
            return None
        request = ReadRequest(
            step, self.offsets, self._watermark_before_us, self._limits_at_barrier(), batches=self.batches_per_step()
        )
        if limits is not None:
            at = self.offsets.positions
            ahead = {shard: end for shard, end in limits.items() if self.source.backlog(shard, at[shard], end) > 0}
            request = request._replace(limits=ahead, whole=True)
        elif len(request.limits) > 1:
            max_bytes = min(self._options.max_bytes, BUDGET.batch_bytes)
            sizes = int(self._options.max_rows * request.batches), int(max_bytes * request.batches)
            if ordered := self.source.ordered_limits(self.offsets.positions, request.limits, *sizes):
                request = request._replace(limits=ordered, whole=True)
        rows, takes = self._fetch(request, muted=self.offsets.mute is not None)
        self._takes += takes
        if any(take.messages for take in takes):
            self.offsets.last_activity_us = step.now_us
        self.aim()
        return rows

    @property
    def messages_taken(self) -> int:
        """Those that it has taken for the step that is being put together."""
        return sum(take.messages for take in self._takes)

    def skip(self) -> None:
        """Take no part in this step."""
        self._watermark_before_us = self.offsets.watermark_us

    def move_watermark(self, now_us: int) -> None:
        """Advance the source's watermark. `now_us` must be the time of the last look."""
        if self.watermark is None:
            return
        offsets = self.offsets
        positions = {shard: self._position(shard) for shard in offsets.shards}
        open_shards = self.waiting if self._closes else offsets.shards
        watermark_us = self.watermark.advance(offsets, positions, open_shards, now_us, has_ended=self.ended)
        # A table's versions come in any order, so none of them counts before all of its backlog does.
        if not (self.node.backlog_first and self.waiting):
            offsets.raise_watermark(watermark_us)
        offsets.raise_watermark(self.external_watermark_us)
        if self.node.event_time and self.watermark.advances and (row := self.source.heartbeat(positions)) is not None:
            offsets.raise_watermark(allowed_by(row, self.node.event_time, now_us))

    def finish_move(self) -> SourceDelta:
        watermarks = self._watermark_before_us, self.offsets.watermark_us
        move = SourceDelta(tuple(self._found), tuple(self._takes), *watermarks, self.ended or self.writers_ended)
        self._found, self._takes = [], []
        return move

    def replay(self, move: SourceDelta, record: StepRecord, step: Step) -> DecodedBatch | None:
        muted = self.offsets.mute is not None
        self.offsets.follow(move, record)
        self.hold(dict(move.found))
        if not move.takes:
            return None
        return self._fetch(ReadRequest(step, self.offsets, move.watermark_before_us, {}, move.takes), muted=muted)[0]

    def wake_at_us(self, now_us: int, windows_open: bool) -> int | None:
        """When the clock alone will next change something here."""
        if self.watermark is None or self.ended:
            return self._grows_at_us
        by_silence = self.watermark.wake_at_us(self.offsets, now_us, windows_open)
        return min(filter(None, (self._grows_at_us, by_silence)), default=None)

    def hold(self, positions: Mapping[Shard, Position]) -> None:
        """Have the source keep what follows these places. Checkpoints call this from their own thread."""
        with self._held_lock:
            moved = {shard: at for shard, at in positions.items() if self._held.get(shard) != at}
            if self._holder is not None and moved:
                self.source.commit_offsets(self._holder, self._rank, moved)
                self._held |= moved

    def report(self) -> SourceReport:
        """Safe from any thread."""
        ends, source_us = self._ends or {}, self.offsets.watermark_us
        shards = []
        for shard, at in self.offsets.shards.copy().items():
            done = shard not in ends or self._has_reached(shard, ends[shard])
            backlog = 0 if done else max(self.source.backlog(shard, at.position, ends[shard]), 0)
            watermark_us = max(at.watermark_us, source_us)
            known_us = watermark_us if watermark_us > NO_WATERMARK else None
            shards.append(
                ShardReport(shard, backlog, known_us, bool(self.watermark and shard in self.watermark.idle_shards))
            )
        backlog = sum(shard.backlog for shard in shards)
        return SourceReport(self.source.name, self.source.unit, self._done, backlog, self._messages, tuple(shards))

    @property
    def _limits(self) -> Mapping[Shard, Position]:
        return self._targets if self.offsets.mute is None else self.offsets.mute.positions

    def _fetch(self, request: ReadRequest, *, muted: bool) -> tuple[DecodedBatch | None, list[OffsetRange]]:
        rows, result = self._fetcher.fetch(request._replace(sift=self.sift_rebuilt) if muted else request)
        self.offsets.shards |= result.shards
        self._reached |= result.reached
        self.notes += result.notes
        for take in result.takes:
            self._messages += take.messages
            self._done += max(self.source.backlog(take.shard, take.start, take.end), 0)
        return rows, result.takes

    def _position(self, shard: Shard) -> Position:
        """How far a shard is read. A broker's offsets may have gaps, such as the markers of Kafka's transactions."""
        target = self._limits.get(shard)
        return (
            target if target is not None and self._reached.get(shard) == target else self.offsets.shards[shard].position
        )

    def _has_reached(self, shard: Shard, end: Position) -> bool:
        return bool(self.offsets.shards[shard].position == end or self._reached.get(shard) == end)

    def _find_shards(self, now_us: int) -> None:
        offsets = self.offsets
        starts = self.source.start_offsets() if offsets.last_activity_us is None else {}
        new = [shard for shard in self._targets if shard not in offsets.shards]
        found = {shard: starts[shard] if shard in starts else self.source.earliest_offset(shard) for shard in new}
        for shard, position in found.items():
            offsets.add(shard, position, now_us)
        self._found += found.items()
        if found:
            self.hold(found)
        if offsets.last_activity_us is None:
            offsets.last_activity_us = now_us

    def _limits_at_barrier(self) -> dict[Shard, Position]:
        """How far each shard may be read in this step."""
        limits, backlog = {shard: self._limits[shard] for shard in self.waiting}, self.source.backlog
        for barrier in self.source.barriers():
            before = {
                shard: at if backlog(shard, at, limits[shard]) > 0 else limits[shard]
                for shard, at in barrier.items()
                if shard in limits and backlog(shard, self.offsets.shards[shard].position, at) > 0
            }
            if before := {shard: at for shard, at in before.items() if not self._has_reached(shard, at)}:
                return before
        return limits

    def _is_caught_up(self, shard: Shard) -> bool:
        ends = self._ends or {}
        return self.offsets.mute is None and (shard not in ends or self._has_reached(shard, ends[shard]))
