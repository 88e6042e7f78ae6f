"""A job's position in its sources: offsets and watermarks."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rsqldb_engine.connectors.protocols import Position, Shard
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.step_record import SourceDelta, StepRecord


class ShardOffset(NamedTuple):
    """One shard's offset and watermark."""

    origin: Position
    """Where the job first read it."""
    position: Position
    last_activity_us: int
    """When it last gave a message, or was found."""
    watermark_us: int = NO_WATERMARK
    """What its own rows allow. The source's watermark counts in its place where that is higher."""
    job_rows_us: int = NO_WATERMARK
    """The same for the rows that came with a job's watermark, which `watermark_us` leaves out."""
    other_rows_at_us: int = 0
    """When it last gave a row that came with none."""
    highest_us: int = NO_WATERMARK
    """Its highest event time, where the plan asks for that."""


class Backfill(NamedTuple):
    """A period in which the job reads its input again to rebuild its state, with its output suppressed."""

    positions: dict[Shard, Position]
    watermark_us: int


@dataclass
class SourceOffsets:
    """One source's progress."""

    name: str
    shards: dict[Shard, ShardOffset] = field(default_factory=dict)
    watermark_us: int = NO_WATERMARK
    last_activity_us: int | None = None
    """When any shard last gave a message, or the job began. None before its first step."""
    mute: Backfill | None = None
    drained_us: int = NO_WATERMARK
    """The watermark up to which a drain has closed windows for good."""

    @property
    def positions(self) -> dict[Shard, Position]:
        return {shard: at.position for shard, at in self.shards.items()}

    def raise_watermark(self, watermark_us: int) -> None:
        self.watermark_us = max(self.watermark_us, watermark_us)

    def add(self, shard: Shard, position: Position, now_us: int) -> None:
        self.shards[shard] = ShardOffset(position, position, now_us)

    def move_to(self, shard: Shard, position: Position, messages: int, now_us: int) -> None:
        at = self.shards[shard]
        self.shards[shard] = at._replace(
            position=position, last_activity_us=now_us if messages else at.last_activity_us
        )
        if messages:
            self.last_activity_us = now_us

    def follow(self, move: SourceDelta, record: StepRecord) -> None:
        """Go where a logged step went."""
        if self.last_activity_us is None:
            self.last_activity_us = record.now_us
        for shard, position in move.found:
            self.add(shard, position, record.now_us)
        for take in move.takes:
            self.move_to(take.shard, take.end, take.messages, record.now_us)
        self.raise_watermark(move.watermark_after_us)
        if record.unmutes:
            self.mute = None

    def copy(self) -> "SourceOffsets":
        return replace(self, shards=dict(self.shards))

    def to_plain(self) -> Any:
        return self.name, self.shards, self.watermark_us, self.last_activity_us, self.mute, self.drained_us

    @staticmethod
    def from_plain(plain: Any) -> "SourceOffsets":
        name, shards, watermark_us, active_us, backfill, *rest = plain
        shards = {shard: ShardOffset(*at) for shard, at in shards.items()}
        return SourceOffsets(name, shards, watermark_us, active_us, backfill and Backfill(*backfill), *rest)


class Progress(NamedTuple):
    """A job's position after one of its steps, without its operators' state."""

    step: int = 0
    now_us: int = 0
    source_offsets: tuple[SourceOffsets, ...] = ()
    redone: int | None = None
    """The offset in the rejects topic from which its rejects can be redone."""
    extra_pieces: int = 0
    """How many pieces its steps have written beyond one each. A write's sequence is its step's number plus this."""

    def needs_one_process(self, replay_until: int) -> bool:
        return any(offsets.mute for offsets in self.source_offsets) or (
            self.redone is not None and self.redone < replay_until
        )

    def to_plain(self) -> Any:
        return (
            self.step,
            self.now_us,
            [offsets.to_plain() for offsets in self.source_offsets],
            self.redone,
            self.extra_pieces,
        )

    @staticmethod
    def from_plain(plain: Any) -> "Progress":
        step, now_us, source_offsets, *others = plain
        return Progress(step, now_us, tuple(map(SourceOffsets.from_plain, source_offsets)), *others)
