"""Schedules micro-batches: decides what each step reads from each source, and aligns their watermarks."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch, Position, Shard
from rsqldb_engine.core.step import Step
from rsqldb_engine.runtime.input.input_cut import InputCut
from rsqldb_engine.runtime.input.reject_replay import RejectReplayer
from rsqldb_engine.runtime.input.source_reader import SourceReader, SourceStatus
from rsqldb_engine.runtime.input.transaction_groups import transaction_groups
from rsqldb_engine.runtime.offsets import Progress
from rsqldb_engine.runtime.options import Mode
from rsqldb_engine.runtime.step_record import SourceDelta, StepRecord

MAX_LEAD_ROWS = 1_000_000
"""How far a following job reads a source beyond the watermark of another that it meets."""

MIN_OVERLAPPED_MESSAGES = 500
_MIN_OVERLAPPED_BYTES = 128 << 10


@dataclass(frozen=True)
class MicroBatch:
    """A step that is ready to run."""

    record: StepRecord
    rows: Sequence[DecodedBatch | None]
    progress: Progress
    """The job once it has run."""
    replayed: bool = False
    behind: bool = False
    """More input is waiting."""
    last: bool = False
    withdrawals: pl.DataFrame | None = None
    """The rejects whose messages it takes again."""
    judged_messages: int | None = None
    """What its rejects are a share of, if not of the messages that it takes."""
    sources: Sequence[SourceStatus] = ()
    """Unknown for a step that is replayed."""
    may_reopen: bool = False
    """A source has ended that may get more input in this run. The next step must wait until this one has run."""

    @property
    def is_worth_overlapping(self) -> bool:
        """Whether other threads should read the next step and write this one. A small step costs less than the hops."""
        if not self.behind or self.record.messages >= MIN_OVERLAPPED_MESSAGES:
            return self.behind
        return sum(rows.frame.estimated_size() for rows in self.rows if rows) >= _MIN_OVERLAPPED_BYTES


class WatermarkDrift:
    """How many rows a source has given from each of its watermarks on."""

    def __init__(self) -> None:
        self._stretches: deque[list[int]] = deque(maxlen=200)

    def add(self, watermark_us: int, rows: int) -> None:
        if self._stretches and self._stretches[-1][1] < MAX_LEAD_ROWS // 100:
            self._stretches[-1][1] += rows
        else:
            self._stretches.append([watermark_us, rows])

    def rows_beyond(self, watermark_us: int) -> int:
        return sum(rows for start_us, rows in self._stretches if start_us > watermark_us)


class BatchScheduler:
    """Picks the next micro-batch from a job's source readers."""

    def __init__(
        self,
        readers: Sequence[SourceReader],
        alignment_groups: Sequence[Sequence[int]],
        start: Progress,
        mode: Mode,
        seed: int,
        replayer: RejectReplayer | None,
    ) -> None:
        """`alignment_groups` are the sets of sources, by rank, that share the watermark of some operator."""
        self._readers = readers
        self._tables = [reader for reader in readers if reader.node.backlog_first]
        self._streams = [reader for reader in readers if not reader.node.backlog_first]
        self._transaction_groups = [*transaction_groups(self._streams), *transaction_groups(self._tables)]
        self._alignment_groups = [
            [readers[rank] for rank in ranks if readers[rank].node.event_time] for ranks in alignment_groups
        ]
        self._peers = {
            reader: {peer for meeting in self._alignment_groups if reader in meeting for peer in meeting} - {reader}
            for reader in readers
        }
        self._leads = {reader: WatermarkDrift() for reader in readers}
        self._number, self._now_us = start.step, start.now_us
        self._mode = mode
        self._seed = seed
        self._replayer = replayer
        self._status: tuple[list[bool], list[SourceStatus]] | None = None
        self._looked_at_us = 0
        self.current_cut: Callable[[], InputCut | None] = lambda: None
        self.looked_at_ns = 0
        """On the monotonic clock, when the sources were last asked what they hold."""

    def replay(self, record: StepRecord) -> MicroBatch:
        self._number, self._now_us = record.number, record.now_us
        step = Step(record.number, record.now_us, self._seed)
        rows = [reader.replay(move, record, step) for reader, move in zip(self._readers, record.moves, strict=True)]
        if record.redo and self._replayer and (redone := self._replayer.take_again(record.redo, step)):
            return MicroBatch(record, redone.rows, self._progress(), replayed=True, withdrawals=redone.withdrawals)
        return MicroBatch(record, rows, self._progress(), replayed=True)

    def next(self, now_us: int, due: bool = False) -> MicroBatch | None:
        """The next step, or None if it would change nothing. A run's first step always comes, as does a `due` one."""
        self._now_us = now_us = max(now_us, self._now_us)
        self._look(now_us)
        muted = any(reader.offsets.mute for reader in self._readers)
        if self._replayer and self._replayer.waiting and not muted and not any(table.waiting for table in self._tables):
            return self._redo(self._replayer)
        redoes = self._replayer is not None and self._replayer.waiting
        rows = self._read(Step(self._number + 1, now_us, self._seed), muted, streams=muted or not redoes)
        unmutes = muted and not any(reader.waiting for reader in self._readers if reader.offsets.mute)
        self._move_watermarks(muted, unmutes)
        moves = tuple(reader.finish_move() for reader in self._readers)
        if muted or redoes:
            moves = tuple(move._replace(ended=False) for move in moves)
        sources = [reader.status for reader in self._readers]
        status = [move.ended for move in moves], sources
        has_ended = all(reader.ended for reader in self._readers) if self._mode == "follow" else self._is_caught_up()
        last = has_ended and not (muted or redoes)
        if not (due or muted or redoes or last or status != self._status or any(map(_changes_anything, moves))):
            return None
        self._status = status
        self._number += 1
        if unmutes:
            self._unmute()
        record = StepRecord(
            self._number, now_us, moves, muted, unmutes, self._replayer.begin() if self._replayer else None
        )
        behind = muted or redoes or any(reader.waiting for reader in self._readers)
        may_reopen = any(reader.writers_ended for reader in self._readers)
        return MicroBatch(
            record, rows, self._progress(), behind=behind, last=last, sources=sources, may_reopen=may_reopen
        )

    def wake_at_us(self, windows_open: bool) -> int | None:
        times = (reader.wake_at_us(self._looked_at_us, windows_open) for reader in self._readers)
        return min((at_us for at_us in times if at_us is not None), default=None)

    def _redo(self, replayer: RejectReplayer) -> MicroBatch:
        """It comes before new input, and closes nothing, so that no more of its rows are late than must be."""
        self._number += 1
        for reader in self._readers:
            reader.skip()
        redone = replayer.take(Step(self._number, self._now_us, self._seed))
        moves = tuple(reader.finish_move()._replace(ended=False) for reader in self._readers)
        self._status = None
        record = StepRecord(self._number, self._now_us, moves, redo=redone.redo)
        return MicroBatch(record, redone.rows, self._progress(), behind=True, withdrawals=redone.withdrawals)

    def _progress(self) -> Progress:
        source_offsets = tuple(reader.offsets.copy() for reader in self._readers)
        return Progress(self._number, self._now_us, source_offsets, self._replayer.position if self._replayer else None)

    def _is_caught_up(self) -> bool:
        return not any(reader.waiting or reader.growing for reader in self._readers)

    def _look(self, now_us: int) -> None:
        # A table that never stops growing must not hold the streams back for ever.
        if any(table.waiting for table in self._tables):
            return
        self.looked_at_ns, self._looked_at_us = time.monotonic_ns(), now_us
        # Tables come last, so that a stream's row finds all that was written to them before it.
        for reader in (*self._streams, *self._tables):
            reader.look(now_us)
        for group in self._transaction_groups:
            group.share_ends()
        # Asked only now, so that a job which finds no cut has looked before any that is set later.
        if cut := self.current_cut():
            cut.apply(self._readers)

    def _read(self, step: Step, muted: bool, *, streams: bool) -> list[DecodedBatch | None]:
        limits, held = self._transaction_limits(muted)
        rows = {table: table.read(step, limits.get(table)) for table in self._tables}
        may_read = streams and not any(table.waiting for table in self._tables)
        for reader in sorted(self._streams, key=lambda reader: reader.offsets.watermark_us):
            is_held = reader in held if reader in limits else self._is_too_far_ahead(reader, muted)
            if not may_read or (muted and not reader.offsets.mute) or is_held:
                reader.skip()
                continue
            before_us = reader.offsets.watermark_us
            rows[reader] = reader.read(step, limits.get(reader))
            if self._peers[reader] and reader.messages_taken:
                self._leads[reader].add(before_us, reader.messages_taken)
        return [rows.get(reader) for reader in self._readers]

    def _transaction_limits(
        self, muted: bool
    ) -> tuple[dict[SourceReader, Mapping[Shard, Position]], set[SourceReader]]:
        """How far the readers of transaction logs go in this step, and those that sit it out. A group moves as one."""
        limits: dict[SourceReader, Mapping[Shard, Position]] = {}
        held: set[SourceReader] = set()
        for group in () if muted else self._transaction_groups:
            if shared := group.step_limits():
                limits |= dict.fromkeys(group.readers, shared)
                if all(self._is_too_far_ahead(reader, muted) for reader in group.readers):
                    held.update(group.readers)
        return limits, held

    def _is_too_far_ahead(self, reader: SourceReader, muted: bool) -> bool:
        """Only a source that another lags behind is ever held, so one of them always moves."""
        for peer in self._peers[reader]:
            if peer.offsets.watermark_us >= reader.offsets.watermark_us or peer.ended or peer.writers_ended:
                continue
            if peer.waiting and (peer.offsets.mute or not muted):
                return True
            awaited = self._mode == "follow" and not muted and _will_speak_or_idle(peer)
            if awaited and self._leads[reader].rows_beyond(peer.offsets.watermark_us) >= MAX_LEAD_ROWS:
                return True
        return False

    def _move_watermarks(self, muted: bool, unmutes: bool) -> None:
        for reader in self._readers:
            reader.move_watermark(self._looked_at_us)
            if unmutes and reader.offsets.mute:
                reader.offsets.raise_watermark(reader.offsets.mute.watermark_us)
        for meeting in () if muted else self._alignment_groups:
            if idle := [reader for reader in meeting if reader.status.idle]:
                others = (
                    reader for reader in meeting if reader not in idle and not (reader.ended or reader.writers_ended)
                )
                active = (reader.offsets.watermark_us for reader in others)
                level_us = min(active, default=max(reader.offsets.watermark_us for reader in meeting))
                for reader in idle:
                    reader.offsets.raise_watermark(level_us)

    def _unmute(self) -> None:
        for reader in self._readers:
            reader.offsets.mute = None
            reader.aim()


def _changes_anything(move: SourceDelta) -> bool:
    return bool(move.found or move.takes) or move.watermark_after_us != move.watermark_before_us


def _will_speak_or_idle(reader: SourceReader) -> bool:
    """Whether waiting for a source has an end: it gives more rows, or has soon been silent for its timeout."""
    event_time, watermark = reader.node.event_time, reader.watermark
    return bool(event_time and event_time.idle_timeout_us and watermark and watermark.advances and not watermark.silent)
