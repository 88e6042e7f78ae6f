"""The log's segment files. Together they are one sequence of bytes, and each is named by its first position."""

from __future__ import annotations

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from rsqldb_storage.common.disk import Buffer, Disk, FileReader
from rsqldb_storage.errors import CorruptionError, StorageError
from rsqldb_storage.format import metadata

_NAME = re.compile(r"\d{20}\.log")
_MAPPED_BYTES = 16 << 20  # Mappings are released after this much reading, which bounds resident memory.
_READ_AROUND_BYTES = 16 << 10  # The kernel maps pages near the ones that are read.


class SegmentPosition(NamedTuple):
    """A position in the log, as a segment and an offset in it."""

    path: Path
    byte: int

    def __str__(self) -> str:
        return f"byte {self.byte} of {self.path}"


class Segments:
    """The segment files of one log. The owner serializes all calls but `flush`."""

    def __init__(self, disk: Disk, folder: Path, segment_bytes: int) -> None:
        self._disk, self._folder, self.segment_bytes = disk, folder, segment_bytes
        disk.make_folder(folder)
        self.starts = _starts_in(disk, folder) or [0]
        self._paths = {start: folder / f"{start:020}.log" for start in self.starts}
        self._file = disk.open(self._paths[self.starts[-1]])
        self._marker = disk.open(folder / "flushed")
        disk.sync_folder(folder)
        self._ends = {start: start + disk.size(path) for start, path in self._paths.items()}
        self.end = self._ends[self.starts[-1]]
        self.flushed = self._recorded_flush()
        self.on_flush: Callable[[], None] = lambda: None
        self._flush_lock = threading.RLock()
        self._failure: OSError | None = None
        self._maps: dict[int, memoryview] = {}
        self._mapped_bytes = 0
        self._readers: dict[int, FileReader] = {}

    def ranges(self) -> list[tuple[int, int]]:
        return [(start, self._ends[start]) for start in self.starts]

    def place(self, position: int) -> SegmentPosition:
        start = self._start_of(position)
        return SegmentPosition(self._paths[start], position - start)

    def view(self, position: int, size_bytes: int) -> memoryview:
        """A view of the log's bytes.

        It is shorter than asked if the segment ends first, and empty if there is no segment.
        """
        start = self._start_of(position)
        stop = min(position + size_bytes, self._ends[start])
        if not start <= position < stop:
            return memoryview(b"")
        self._mapped_bytes += stop - position + _READ_AROUND_BYTES
        if self._mapped_bytes > _MAPPED_BYTES or len(self._maps) > 16:
            self._maps, self._mapped_bytes = {}, 0
        mapped = self._maps.get(start)
        if mapped is None or len(mapped) < stop - start:
            mapped = self._maps[start] = self._disk.map(self._paths[start])
        return mapped[position - start : stop - start]

    def reader(self, position: int) -> tuple[FileReader, SegmentPosition]:
        start = self._start_of(position)
        if start not in self._readers:
            if len(self._readers) > 16:
                self._readers = {}
            self._readers[start] = self._disk.reader(self._paths[start])
        return self._readers[start], SegmentPosition(self._paths[start], position - start)

    def has_room(self, size_bytes: int) -> bool:
        return self.end - self.starts[-1] + size_bytes <= self.segment_bytes

    def make_room(self, size_bytes: int) -> None:
        if not self.has_room(size_bytes):
            self.roll()

    def append(self, buffers: Sequence[Buffer], size_bytes: int) -> None:
        self._check_sound()
        start = self.starts[-1]
        try:
            self._file.write(self.end - start, buffers)
        except OSError:
            try:
                self._file.truncate(self.end - start)
            except OSError as error:
                self._failure = error
            raise
        self.end = self._ends[start] = self.end + size_bytes

    def flush(self) -> None:
        """Flushes the log. Writers that wait here share the next flush."""
        wanted = self.end
        with self._flush_lock:
            if self.flushed < wanted:
                self._sync()

    def roll(self, start: int | None = None) -> None:
        """Start a new segment, by default at the end. Only the last can then have a torn tail."""
        start = self.end if start is None else start
        if start == self.starts[-1]:
            return
        with self._flush_lock:
            self._sync()
            path = self._folder / f"{start:020}.log"
            file = self._disk.open(path)
            self._file.close()
            self._file, self._paths[start], self._ends[start] = file, path, start
            self.starts.append(start)
            self.end = start
            try:
                self._disk.sync_folder(self._folder)
            except OSError as error:
                self._failure = error
                raise

    def cut(self, position: int) -> None:
        """Truncates the last segment at `position`, durably."""
        self._maps = {}
        self._file.truncate(position - self.starts[-1])
        self.end = self._ends[self.starts[-1]] = position
        self._sync()

    def remove(self, start: int) -> None:
        self._disk.remove(self._paths[start])
        self.starts.remove(start)
        del self._paths[start], self._ends[start]
        self._maps.pop(start, None)
        self._readers.pop(start, None)

    def sync_marker(self) -> None:
        with self._flush_lock:
            self._marker.sync()

    def close(self) -> None:
        self._maps, self._readers = {}, {}
        with self._flush_lock:
            self._file.close()
            self._marker.close()

    def _sync(self) -> None:
        self._check_sound()
        end = self.end
        try:
            self._file.sync()
        except OSError as error:
            # The kernel may have dropped the pages and would report success next time, so nothing more is promised.
            self._failure = error
            raise
        self.flushed = end
        with suppress(OSError):  # The marker may lag: it is a lower bound.
            self._marker.write(0, [metadata.pack(end.to_bytes(8, "little"))])
        self.on_flush()

    def _check_sound(self) -> None:
        if self._failure is not None:
            raise StorageError(f"the disk failed under {self._folder} ({self._failure}); restart to recover the log")

    def _recorded_flush(self) -> int:
        path = self._folder / "flushed"
        try:
            return int.from_bytes(metadata.unpack(self._disk.map(path), path), "little")
        except CorruptionError:  # New, or torn by a power cut.
            return 0

    def _start_of(self, position: int) -> int:
        return self.starts[max(0, bisect_right(self.starts, position) - 1)]


def cut_files(disk: Disk, folder: Path, position: int) -> None:
    """Truncates a log that is not open, durably. It is safe to repeat after a crash."""
    starts = _starts_in(disk, folder)
    for start in starts:
        if start > position:
            disk.remove(folder / f"{start:020}.log")
    last = max((start for start in starts if start <= position), default=0)
    for name, size_bytes in ((f"{last:020}.log", position - last), ("flushed", 0)):
        with closing(disk.open(folder / name)) as file:
            file.truncate(size_bytes)
            file.sync()
    disk.sync_folder(folder)


def _starts_in(disk: Disk, folder: Path) -> list[int]:
    return [int(name[:20]) for name in disk.names(folder) if _NAME.fullmatch(name)]
