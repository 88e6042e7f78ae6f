"""Deciding what each step takes, across a job's sources."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rsqldb_engine.connectors.protocols import DecodedBatch
from rsqldb_engine.core.step import Step
from rsqldb_engine.runtime.input.reject_replay import RejectReplayer
from rsqldb_engine.runtime.input.source_reader import SourceReader, SourceStatus
from rsqldb_engine.runtime.offsets import Progress
from rsqldb_engine.runtime.options import Mode
from rsqldb_engine.runtime.step_record import SourceDelta, StepRecord

MAX_LEAD_ROWS = 1_000_000
"""How far a following job reads a source beyond the watermark of another that it meets."""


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
    def __init__(
        self,
        feeds: Sequence[SourceReader],
        alignment_groups: Sequence[Sequence[int]],
        start: Progress,
        mode: Mode,
        seed: int,
        replayer: RejectReplayer | None,
    ) -> None:
        """`alignment_groups` are the sets of sources, by rank, that share the watermark of some operator."""
        self._feeds = feeds
        self._tables = [feed for feed in feeds if feed.node.backlog_first]
        self._streams = [feed for feed in feeds if not feed.node.backlog_first]
        self._alignment_groups = [
            [feeds[rank] for rank in ranks if feeds[rank].node.event_time] for ranks in alignment_groups
        ]
        self._peers = {
            feed: {peer for meeting in self._alignment_groups if feed in meeting for peer in meeting} - {feed}
            for feed in feeds
        }
        self._leads = {feed: WatermarkDrift() for feed in feeds}
        self._number, self._now_us = start.step, start.now_us
        self._mode = mode
        self._seed = seed
        self._replayer = replayer
        self._status: tuple[list[bool], list[SourceStatus]] | None = None
        self._looked_at_us = 0
        self.looked_at_ns = 0
        """On the monotonic clock, when the sources were last asked what they hold."""

    def replay(self, record: StepRecord) -> MicroBatch:
        self._number, self._now_us = record.number, record.now_us
        step = Step(record.number, record.now_us, self._seed)
        rows = [feed.replay(move, record, step) for feed, move in zip(self._feeds, record.moves, strict=True)]
        if record.redo and self._replayer and (redone := self._replayer.take_again(record.redo, step)):
            return MicroBatch(record, redone.rows, self._progress(), replayed=True, withdrawals=redone.withdrawals)
        return MicroBatch(record, rows, self._progress(), replayed=True)

    def next(self, now_us: int, due: bool = False) -> MicroBatch | None:
        """The next step, or None if it would change nothing. A run's first step always comes, as does a `due` one."""
        self._now_us = now_us = max(now_us, self._now_us)
        self._look(now_us)
        muted = any(feed.cursor.mute for feed in self._feeds)
        if self._replayer and self._replayer.waiting and not muted and not any(table.waiting for table in self._tables):
            return self._redo(self._replayer)
        redoes = self._replayer is not None and self._replayer.waiting
        rows = self._read(Step(self._number + 1, now_us, self._seed), muted, streams=muted or not redoes)
        unmutes = muted and not any(feed.waiting for feed in self._feeds if feed.cursor.mute)
        self._move_watermarks(muted, unmutes)
        moves = tuple(feed.finish_move() for feed in self._feeds)
        if muted or redoes:
            moves = tuple(move._replace(ended=False) for move in moves)
        sources = [feed.status for feed in self._feeds]
        status = [move.ended for move in moves], sources
        has_ended = all(feed.ended for feed in self._feeds) if self._mode == "follow" else self._is_caught_up()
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
        behind = muted or redoes or any(feed.waiting for feed in self._feeds)
        may_reopen = any(feed.writers_ended for feed in self._feeds)
        return MicroBatch(
            record, rows, self._progress(), behind=behind, last=last, sources=sources, may_reopen=may_reopen
        )

    def wake_at_us(self, windows_open: bool) -> int | None:
        times = (feed.wake_at_us(self._looked_at_us, windows_open) for feed in self._feeds)
        return min((at_us for at_us in times if at_us is not None), default=None)

    def _redo(self, replayer: RejectReplayer) -> MicroBatch:
        """It comes before new input, and closes nothing, so that no more of its rows are late than must be."""
        self._number += 1
        for feed in self._feeds:
            feed.skip()
        redone = replayer.take(Step(self._number, self._now_us, self._seed))
        moves = tuple(feed.finish_move()._replace(ended=False) for feed in self._feeds)
        self._status = None
        record = StepRecord(self._number, self._now_us, moves, redo=redone.redo)
        return MicroBatch(record, redone.rows, self._progress(), behind=True, withdrawals=redone.withdrawals)

    def _progress(self) -> Progress:
        cursors = tuple(feed.cursor.copy() for feed in self._feeds)
        return Progress(self._number, self._now_us, cursors, self._replayer.position if self._replayer else None)

    def _is_caught_up(self) -> bool:
        return not any(feed.waiting or feed.growing for feed in self._feeds)

    def _look(self, now_us: int) -> None:
        # A table that never stops growing must not hold the streams back for ever.
        if any(table.waiting for table in self._tables):
            return
        self.looked_at_ns, self._looked_at_us = time.monotonic_ns(), now_us
        # Tables come last, so that a stream's row finds all that was written to them before it.
        for feed in (*self._streams, *self._tables):
            feed.look(now_us)

    def _read(self, step: Step, muted: bool, *, streams: bool) -> list[DecodedBatch | None]:
        rows = {table: table.read(step) for table in self._tables}
        may_read = streams and not any(table.waiting for table in self._tables)
        for feed in sorted(self._streams, key=lambda feed: feed.cursor.watermark_us):
            if not may_read or (muted and not feed.cursor.mute) or self._is_too_far_ahead(feed, muted):
                feed.skip()
                continue
            before_us = feed.cursor.watermark_us
            rows[feed] = feed.read(step)
            if self._peers[feed] and feed.messages_in_hand:
                self._leads[feed].add(before_us, feed.messages_in_hand)
        return [rows.get(feed) for feed in self._feeds]

    def _is_too_far_ahead(self, feed: SourceReader, muted: bool) -> bool:
        """Only a source that another lags behind is ever held, so one of them always moves."""
        for peer in self._peers[feed]:
            if peer.cursor.watermark_us >= feed.cursor.watermark_us or peer.ended or peer.writers_ended:
                continue
            if peer.waiting and (peer.cursor.mute or not muted):
                return True
            awaited = self._mode == "follow" and not muted and _will_speak_or_idle(peer)
            if awaited and self._leads[feed].rows_beyond(peer.cursor.watermark_us) >= MAX_LEAD_ROWS:
                return True
        return False

    def _move_watermarks(self, muted: bool, unmutes: bool) -> None:
        for feed in self._feeds:
            feed.move_watermark(self._looked_at_us)
            if unmutes and feed.cursor.mute:
                feed.cursor.raise_watermark(feed.cursor.mute.watermark_us)
        for meeting in () if muted else self._alignment_groups:
            if idle := [feed for feed in meeting if feed.status.idle]:
                others = (feed for feed in meeting if feed not in idle and not (feed.ended or feed.writers_ended))
                active = (feed.cursor.watermark_us for feed in others)
                level_us = min(active, default=max(feed.cursor.watermark_us for feed in meeting))
                for feed in idle:
                    feed.cursor.raise_watermark(level_us)

    def _unmute(self) -> None:
        for feed in self._feeds:
            feed.cursor.mute = None
            feed.aim()


def _changes_anything(move: SourceDelta) -> bool:
    return bool(move.found or move.takes) or move.watermark_after_us != move.watermark_before_us


def _will_speak_or_idle(feed: SourceReader) -> bool:
    """Whether waiting for a source has an end: it gives more rows, or has soon been silent for its timeout."""
    event_time, watermark = feed.node.event_time, feed.watermark
    return bool(event_time and event_time.idle_timeout_us and watermark and watermark.advances and not watermark.silent)
