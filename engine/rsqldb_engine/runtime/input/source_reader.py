"""One source as a job reads it: what there is, what to take next, and what that says about time."""

import threading
from collections.abc import Callable, Mapping, Sequence

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, RawBatch, Shard
from rsqldb_engine.core.errors import DataLossError
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.runtime.input.watermarks import marked
from rsqldb_engine.runtime.offsets import SourceOffsets
from rsqldb_engine.runtime.options import JobOptions
from rsqldb_engine.runtime.report import ShardReport, SourceReport
from rsqldb_engine.runtime.step_record import OffsetRange, SourceDelta, StepRecord
from rsqldb_engine.topology import SourceNode

LEAST_SHARE_ROWS = 1024
MAX_PIECES = 256
"""Of one shard in one step. It bounds the search through messages that a tag filter drops."""
QUIET_TICK_US = 250_000


class SourceReader:
    def __init__(
        self, node: SourceNode, rank: int, cursor: SourceOffsets, options: JobOptions, holder: str | None
    ) -> None:
        """`holder` is the job's name, if the job is kept and so may need its input again."""
        self.node = node
        self.source = node.source
        self.cursor = cursor
        self.notes: list[str] = []
        self._rank = rank
        self._options = options
        self._holder = holder
        self._held: dict[Shard, Position] = {}
        self._held_lock = threading.Lock()
        self._ends: Mapping[Shard, Position] | None = None
        self._targets: Mapping[Shard, Position] = {}
        self._reached: dict[Shard, Position] = {}
        self._grows_at_us: int | None = None
        self._idle: set[Shard] = set()
        self._found: list[tuple[Shard, Position]] = []
        self._takes: list[OffsetRange] = []
        self._watermark_before_us = cursor.watermark_us
        self._done = self._messages = 0
        self.waiting: list[Shard] = []
        """The shards with something left to read."""
        self.idle = False
        self.sift_rebuilt: Callable[[DecodedBatch], DecodedBatch] | None = None
        """Picks the rows that count, of input that only rebuilds state."""
        self.external_watermark_us = NO_WATERMARK
        """A watermark that was set from outside, as a test of a job does."""

    @property
    def growing(self) -> bool:
        """The source has an end, but has yet to get there."""
        return self.source.bounded and self._grows_at_us is not None

    @property
    def ended(self) -> bool:
        return self._closes and not self.waiting

    @property
    def _closes(self) -> bool:
        closes = self.source.bounded or self._options.mode == "drain"
        return closes and not self.growing and self.cursor.mute is None

    def look(self, now_us: int) -> None:
        """See what the source holds now."""
        first = self._ends is None
        if not first and self.source.bounded and not self.growing:
            return
        self._grows_at_us = self.source.wake_at_us()
        self._ends = self.source.end_offsets()
        if first or self.source.bounded or self._options.mode == "follow":
            self._targets = self._ends
            self._find_shards(now_us)
        self.aim()

    def aim(self) -> None:
        self.waiting = [shard for shard, end in self._limits.items() if not self._has_reached(shard, end)]

    def read(self, step: Step) -> DecodedBatch | None:
        """Take the source's share of a step."""
        self._watermark_before_us = self.cursor.watermark_us
        if not self.waiting:
            return None
        rows = self._read_within(self._limits_at_barrier(), step)
        self.aim()
        return rows

    @property
    def messages_in_hand(self) -> int:
        """Those that it has taken for the step that is being put together."""
        return sum(take.messages for take in self._takes)

    def skip(self) -> None:
        """Take no part in this step."""
        self._watermark_before_us = self.cursor.watermark_us

    def move_watermark(self, now_us: int) -> None:
        """Follow the lowest of the shards that may still give rows, or else the highest of all.

        Silence counts up to `now_us`, which must be the time of the last look.
        """
        event_time, cursor = self.node.event_time, self.cursor
        if event_time is None:
            return
        self._find_idle(event_time.idle_timeout_us, now_us)
        holding = self.waiting if self._closes else [shard for shard in cursor.shards if shard not in self._idle]
        highest_us = max((at.watermark_us for at in cursor.shards.values()), default=NO_WATERMARK)
        cursor.raise_watermark(min((cursor.shards[shard].watermark_us for shard in holding), default=highest_us))
        cursor.raise_watermark(self.external_watermark_us)
        quiet_us = self._quiet_us(now_us)
        if event_time.quiet_close_us is not None and quiet_us is not None and quiet_us >= event_time.quiet_close_us:
            cursor.raise_watermark(highest_us + quiet_us if highest_us > NO_WATERMARK else NO_WATERMARK)

    def finish_move(self) -> SourceDelta:
        move = SourceDelta(
            tuple(self._found), tuple(self._takes), self._watermark_before_us, self.cursor.watermark_us, self.ended
        )
        self._found, self._takes = [], []
        return move

    def replay(self, move: SourceDelta, record: StepRecord, step: Step) -> DecodedBatch | None:
        muted = self.cursor.mute is not None
        self.cursor.follow(move, record)
        self.hold(dict(move.found))
        return self._read_again(move.takes, move.watermark_before_us, step, muted=muted)

    def wake_at_us(self, now_us: int, windows_open: bool) -> int | None:
        """When the clock alone will next change something here."""
        times = [] if self._grows_at_us is None else [self._grows_at_us]
        event_time, heard_us = self.node.event_time, self.cursor.last_activity_us
        if event_time and heard_us is not None and not self.ended:
            if event_time.idle_timeout_us is not None and not self.idle:
                heard = (at.last_activity_us for shard, at in self.cursor.shards.items() if shard not in self._idle)
                idle_at = (at_us + event_time.idle_timeout_us for at_us in (*heard, heard_us))
                times += [at_us for at_us in idle_at if at_us > now_us]
            if event_time.quiet_close_us is not None and windows_open:
                times.append(max(heard_us + event_time.quiet_close_us, now_us + QUIET_TICK_US))
        return min(times, default=None)

    def hold(self, positions: Mapping[Shard, Position]) -> None:
        """Have the source keep what follows these places. Checkpoints call this from their own thread."""
        with self._held_lock:
            moved = {shard: at for shard, at in positions.items() if self._held.get(shard) != at}
            if self._holder is not None and moved:
                self.source.commit_offsets(self._holder, self._rank, moved)
                self._held |= moved

    def report(self) -> SourceReport:
        """Safe from any thread."""
        ends, source_us = self._ends or {}, self.cursor.watermark_us
        shards = []
        for shard, at in self.cursor.shards.copy().items():
            done = shard not in ends or self._has_reached(shard, ends[shard])
            backlog = 0 if done else max(self.source.backlog(shard, at.position, ends[shard]), 0)
            watermark_us = max(at.watermark_us, source_us)
            known_us = watermark_us if watermark_us > NO_WATERMARK else None
            shards.append(ShardReport(shard, backlog, known_us, shard in self._idle))
        backlog = sum(shard.backlog for shard in shards)
        return SourceReport(self.source.name, self.source.unit, self._done, backlog, self._messages, tuple(shards))

    @property
    def _limits(self) -> Mapping[Shard, Position]:
        return self._targets if self.cursor.mute is None else self.cursor.mute.positions

    def _read_within(self, limits: Mapping[Shard, Position], step: Step) -> DecodedBatch | None:
        rows_left, bytes_left = self._options.max_rows, self._options.max_bytes
        # Under event time, only the shards that lag are read, so that they keep close to one another.
        sharing = (len(limits) + 1) // 2 if self.node.event_time else 1
        share_rows, share_bytes = max(rows_left // sharing, LEAST_SHARE_ROWS), max(bytes_left // sharing, 1 << 16)
        pieces: list[RawBatch] = []
        for shard in self._reading_order(list(limits)):
            most_rows, most_bytes = min(share_rows, rows_left), min(share_bytes, bytes_left)
            taken = self._take(shard, limits[shard], most_rows, most_bytes, step.now_us)
            pieces += taken
            rows_left -= sum(piece.count for piece in taken)
            bytes_left -= sum(piece.size_bytes for piece in taken)
            if rows_left <= 0 or bytes_left <= self._options.max_bytes // 8:
                break
        return self._load(pieces, self._watermark_before_us, step, muted=self.cursor.mute is not None)

    def _read_again(
        self, takes: Sequence[OffsetRange], min_watermark_us: int, step: Step, *, muted: bool
    ) -> DecodedBatch | None:
        return self._load(
            [piece for take in takes for piece in self._take_again(take)], min_watermark_us, step, muted=muted
        )

    def _load(
        self, pieces: Sequence[RawBatch], min_watermark_us: int, step: Step, *, muted: bool
    ) -> DecodedBatch | None:
        if not (pieces := [piece for piece in pieces if piece.count]):
            return None
        rows = self.source.decode(pieces)
        if muted and self.sift_rebuilt and rows.frame.height:
            rows = self.sift_rebuilt(rows)
        return marked(self.node, self._rank, rows, pieces, self.cursor, min_watermark_us, step)

    def _has_reached(self, shard: Shard, end: Position) -> bool:
        return bool(self.cursor.shards[shard].position == end or self._reached.get(shard) == end)

    def _find_shards(self, now_us: int) -> None:
        cursor = self.cursor
        starts = self.source.start_offsets() if cursor.last_activity_us is None else {}
        new = [shard for shard in self._targets if shard not in cursor.shards]
        found = {shard: starts[shard] if shard in starts else self.source.earliest_offset(shard) for shard in new}
        for shard, position in found.items():
            cursor.add(shard, position, now_us)
        self._found += found.items()
        if found:
            self.hold(found)
        if cursor.last_activity_us is None:
            cursor.last_activity_us = now_us

    def _limits_at_barrier(self) -> dict[Shard, Position]:
        """How far each shard may be read in this step."""
        limits, backlog = {shard: self._limits[shard] for shard in self.waiting}, self.source.backlog
        for barrier in self.source.barriers():
            before = {
                shard: at if backlog(shard, at, limits[shard]) > 0 else limits[shard]
                for shard, at in barrier.items()
                if shard in limits and backlog(shard, self.cursor.shards[shard].position, at) > 0
            }
            if before := {shard: at for shard, at in before.items() if not self._has_reached(shard, at)}:
                return before
        return limits

    def _reading_order(self, waiting: list[Shard]) -> list[Shard]:
        shards = self.cursor.shards
        if self.node.event_time:
            return sorted(waiting, key=lambda shard: shards[shard].watermark_us)
        return waiting if self.source.bounded else sorted(waiting, key=lambda shard: shards[shard].last_activity_us)

    def _take(self, shard: Shard, until: Position, max_rows: int, max_bytes: int, now_us: int) -> list[RawBatch]:
        start = position = self.cursor.shards[shard].position
        pieces: list[RawBatch] = []
        rows = size_bytes = 0
        while position != until and rows < max_rows and size_bytes <= max_bytes * 3 // 4 and len(pieces) < MAX_PIECES:
            try:
                piece = self.source.read(shard, position, until, max_rows - rows, max(max_bytes - size_bytes, 1))
            except DataLossError as gap:
                if pieces:
                    break
                start = position = self._past(gap)
                continue
            if piece is None:
                self._reached[shard] = until
                break
            pieces.append(piece)
            position, rows, size_bytes = piece.end, rows + piece.count, size_bytes + piece.size_bytes
        if pieces or position != self.cursor.shards[shard].position:
            self._takes.append(OffsetRange(shard, start, position, rows))
            self._count(self._takes[-1])
            self.cursor.move_to(shard, position, rows, now_us)
        return pieces

    def _take_again(self, take: OffsetRange) -> list[RawBatch]:
        pieces, position = [], take.start
        while position != take.end:
            try:
                piece = self.source.read(take.shard, position, take.end, max(take.messages, 1), 1 << 30)
            except DataLossError as gap:
                position = self._past(gap)
                continue
            if piece is None:
                break
            pieces.append(piece)
            position = piece.end
        if (messages := sum(piece.count for piece in pieces)) != take.messages:
            text = f"{self.source.name} has changed: where the job read {take.messages} messages, there are {messages}"
            self._past(DataLossError(text, take.end))
        self._count(take)
        return pieces

    def _count(self, take: OffsetRange) -> None:
        self._messages += take.messages
        self._done += max(self.source.backlog(take.shard, take.start, take.end), 0)

    def _past(self, gap: DataLossError) -> Position:
        if not self._options.skip_expired:
            raise gap
        self.notes.append(f"Skipped input: {gap}")
        return gap.resume

    def _is_caught_up(self, shard: Shard) -> bool:
        ends = self._ends or {}
        return self.cursor.mute is None and (shard not in ends or self._has_reached(shard, ends[shard]))

    def _quiet_us(self, now_us: int) -> int | None:
        """For how long no shard has had a message."""
        heard_us = self.cursor.last_activity_us
        if heard_us is None or self.cursor.mute or not all(map(self._is_caught_up, self.cursor.shards)):
            return None
        return now_us - heard_us

    def _find_idle(self, timeout_us: int | None, now_us: int) -> None:
        if timeout_us is None:
            return
        quiet = (shard for shard, at in self.cursor.shards.items() if now_us - at.last_activity_us >= timeout_us)
        self._idle = set(filter(self._is_caught_up, quiet))
        quiet_us = self._quiet_us(now_us) if len(self._idle) == len(self.cursor.shards) else None
        self.idle = quiet_us is not None and quiet_us >= timeout_us
