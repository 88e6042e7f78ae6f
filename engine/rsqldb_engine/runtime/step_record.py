"""The step record: all that is needed to run a step again exactly."""

from typing import Any, NamedTuple

from rsqldb_engine.connectors.protocols import Position, Shard


class OffsetRange(NamedTuple):
    shard: Shard
    start: Position
    end: Position
    messages: int


class SourceDelta(NamedTuple):
    """One source's part in a step. What idleness and the clock decided is in its watermarks."""

    found: tuple[tuple[Shard, Position], ...]
    """Shards that the job had not seen, each with the place where it starts to read."""
    takes: tuple[OffsetRange, ...]
    watermark_before_us: int
    watermark_after_us: int
    ended: bool


class RejectReplay(NamedTuple):
    """A range of the rejects topic, whose messages a step reads in place of new input."""

    start: int
    end: int
    messages: tuple[int, ...] = ()
    """How many each source gave. A job's first step has none, and only says where its rejects begin."""


class StepRecord(NamedTuple):
    number: int
    now_us: int
    moves: tuple[SourceDelta, ...]
    muted: bool = False
    """The step only rebuilds state: its output was written in an earlier life of the job."""
    unmutes: bool = False
    """It is the last such step."""
    redo: RejectReplay | None = None
    piece_bytes: int = 0
    """The size of the pieces in which its output is made. With 0, as in the log's first version, it is one piece."""

    @property
    def messages(self) -> int:
        return sum(take.messages for move in self.moves for take in move.takes)

    @staticmethod
    def from_plain(plain: Any) -> "StepRecord":
        number, now_us, moves, muted, unmutes, redo, *added = plain
        moves = (
            SourceDelta(found, tuple(OffsetRange(*take) for take in takes), *rest) for found, takes, *rest in moves
        )
        return StepRecord(number, now_us, tuple(moves), muted, unmutes, redo and RejectReplay(*redo), *added)
