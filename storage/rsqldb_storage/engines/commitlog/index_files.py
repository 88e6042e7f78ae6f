"""An LSM index on disk: immutable files of sorted rows, with size-tiered compaction.

Both of the log's indexes use it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from rsqldb_storage.common.disk import Disk, write_file
from rsqldb_storage.errors import CorruptionError

Table: TypeAlias = NDArray[np.int64]  # Column by column. The last column holds positions in the log.

_MERGED_BYTES = 32 << 20  # Runs stop growing here, which bounds the time and memory of a merge.
_CHECK_BYTES = 8 << 20
_MAPPED_RUNS = 64


class LostIndexError(CorruptionError):
    """An index file is missing or damaged. The log has all that is needed to write it again."""


class IndexFile:
    """One immutable file of sorted rows."""

    def __init__(self, disk: Disk, folder: Path, name: str, shape: list[int], crc: int, positions: list[int]) -> None:
        self._disk, self.path = disk, folder / name
        self.description = (name, shape, crc, positions)
        self._shape, self._crc, self.positions = shape, crc, positions
        self.size_bytes = 8 * shape[0] * shape[1]
        self._table: Table | None = None
        self._is_checked = False

    @property
    def table(self) -> Table:
        if self._table is None:
            if not self._is_checked:  # At first use, so that opening the store does not depend on its size.
                self.check()
            self._table = np.frombuffer(self._disk.map(self.path), "<i8").reshape(self._shape)
        return self._table

    def release(self) -> None:
        self._table = None

    def check(self) -> None:
        crc = 0
        try:
            for start in range(0, self._disk.size(self.path), _CHECK_BYTES):
                crc = crc32(self._disk.map(self.path)[start : start + _CHECK_BYTES], crc)
        except FileNotFoundError:
            raise LostIndexError(f"the index file {self.path} is missing") from None
        if crc != self._crc:
            raise LostIndexError(f"the index file {self.path} is damaged: its CRC does not match")
        self._is_checked = True


class IndexFiles:
    """The files of one index, oldest first.

    An obsolete file stays until the next checkpoint, as the last still names it.
    """

    def __init__(
        self, disk: Disk, folder: Path, suffix: str, order: Callable[[Table], Table], merge: Callable[[Table], Table]
    ) -> None:
        """`merge` sorts a table that is a concatenation of sorted ones."""
        self._disk, self._folder, self._suffix, self._order, self._merge = disk, folder, suffix, order, merge
        self.runs: list[IndexFile] = []
        numbers = [name.removesuffix(suffix) for name in disk.names(folder)]
        self._last_number = max((int(number) for number in numbers if number.isdecimal()), default=0)

    def load(self, descriptions: list[tuple[str, list[int], int, list[int]]]) -> None:
        self.runs = [IndexFile(self._disk, self._folder, *description) for description in descriptions]

    def tables(self) -> Iterator[Table]:
        for number, run in enumerate(self.runs):
            yield run.table
            if number >= _MAPPED_RUNS:  # Each mapping takes a file descriptor.
                run.release()

    def add(self, table: Table) -> None:
        tables, size_bytes, kept = [self._order(table)], table.nbytes, len(self.runs)
        while kept and self.runs[kept - 1].size_bytes <= min(2 * size_bytes, _MERGED_BYTES - size_bytes):
            kept -= 1
            tables.insert(0, self.runs[kept].table)
            size_bytes += self.runs[kept].size_bytes
        merged = tables[0] if len(tables) == 1 else self._merge(np.concatenate(tables, axis=1))
        self.runs[kept:] = [self._write(merged)]

    def forget(self, ranges: list[list[int]]) -> None:
        """Drops the rows that point into these ranges of the log, which are in order and apart."""
        runs, edges = [], np.ravel(ranges)
        for run in self.runs:
            if all(run.positions[1] < start or end <= run.positions[0] for start, end in ranges):
                runs.append(run)
                continue
            table = run.table[:, edges.searchsorted(run.table[-1], "right") % 2 == 0]
            if table.size:
                runs.append(run if table.size == run.table.size else self._write(table))
        self.runs = runs

    def _write(self, table: Table) -> IndexFile:
        self._last_number += 1
        name = f"{self._last_number:012}{self._suffix}"
        data = np.ascontiguousarray(table, "<i8").reshape(-1).view(np.uint8).data
        write_file(self._disk, self._folder / name, [data])
        positions = [int(table[-1].min()), int(table[-1].max())]
        return IndexFile(self._disk, self._folder, name, list(table.shape), crc32(data), positions)
