"""Copying one log to another, byte for byte, so that a position means the same in both."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from rsqldb_storage.common.disk import Buffer, Disk
from rsqldb_storage.engines.commitlog import segment_cleaner, unapplied
from rsqldb_storage.engines.commitlog.entries import EntryKind, Framed, group_end, read_range
from rsqldb_storage.engines.commitlog.index_files import LostIndexError
from rsqldb_storage.engines.commitlog.log import CommitLog
from rsqldb_storage.engines.commitlog.log_state import LogState
from rsqldb_storage.engines.commitlog.segments import cut_files
from rsqldb_storage.errors import CorruptionError


class LogRange(NamedTuple):
    """A range of the log's bytes: whole groups of entries, from one segment."""

    start: int
    segment_start: int
    data: Buffer

    def view(self, position: int, size_bytes: int) -> memoryview:
        return memoryview(self.data)[position - self.start :][:size_bytes]

    def place(self, position: int) -> str:
        return f"position {position} of the leader's log"


def range_from(log: CommitLog, position: int, max_bytes: int) -> LogRange:
    """The range from a position on.

    It has only flushed bytes, and starts later if clean-up has removed the position.
    """
    segments = log.segments
    for segment_start, segment_end in segments.ranges():
        start, end = max(position, segment_start), min(segment_end, segments.flushed)
        if start < end:
            end = end if end - start <= max_bytes else min(end, group_end(segments, start, start + max_bytes))
            return LogRange(start, segment_start, segments.view(start, end - start))
    return LogRange(position, 0, b"")


def entries_of(log_range: LogRange) -> list[Framed]:
    entries = []
    for group in read_range(log_range, log_range.start, log_range.start + len(log_range.data)):
        if isinstance(group, int):
            raise CorruptionError(f"damage at {log_range.place(group)}: an entry does not match its CRC")
        entries += group
    return entries


def append(log: CommitLog, log_range: LogRange, entries: list[Framed] | None) -> None:
    """Appends a range. Without its `entries`, it is stored but not applied: readers do not see it until a replay."""
    if log.log_state.is_checkpoint_due():
        log.checkpoint()
    if log_range.start == log_range.segment_start:
        log.segments.roll(log_range.start)
    log.segments.append([log_range.data], len(log_range.data))
    for framed in entries or ():
        log.log_state.apply(framed)


def release_removed(log: CommitLog) -> None:
    """Delete the segments that the other log's clean-up has removed."""
    removed, closed = log.log_state.removed, log.segments.ranges()[:-1]
    starts = [start for start, end in closed if any(low <= start and end <= high for low, high in removed)]
    segment_cleaner.release(log, starts)


class LogTail(NamedTuple):
    """What the log holds past a position. The offsets are each shard's first there, by shard number."""

    appended: dict[int, int]
    stored: dict[int, int]  # Also counting older messages that clean-up has copied there.
    can_cut: bool  # False once clean-up has removed a segment, as the tail may have the only copy of older messages.


def survey_tail(log: CommitLog, position: int) -> LogTail:
    appended: dict[int, int] = {}
    stored: dict[int, int] = {}
    can_cut = True
    for start, end in log.segments.ranges():
        for group in read_range(log.segments, max(start, position), min(end, log.log_state.position)):
            if isinstance(group, int):
                raise CorruptionError(f"damage at {log.segments.place(group)}: an entry does not match its CRC")
            for (kind, number, _, record), _, _ in group:
                can_cut &= kind != EntryKind.SNAPSHOT
                if record is not None:
                    stored[number] = min(stored.get(number, record.span.start), record.span.start)
                    if kind == EntryKind.APPEND:
                        appended.setdefault(number, record.span.start)
    return LogTail(appended, stored, can_cut)


def cut_back(disk: Disk, folder: Path, position: int) -> None:
    """Truncates a log that is not open. It is safe to repeat after a crash."""
    disk.make_folder(folder / "log")
    log_state = LogState(disk, folder / "index")
    try:
        log_state.load()
        is_stale = log_state.position > position
    except LostIndexError:
        is_stale = True
    if is_stale:
        disk.remove(folder / "index" / "checkpoint")
    disk.sync_folder(folder / "index")
    cut_files(disk, folder / "log", position)
    unapplied.save(disk, folder, None)
