"""A sorted run of indexed state. It is either resident, as one block in memory, or cold, with its blocks on disk."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rsqldb_engine.core.arrays import Indices, Keys
from rsqldb_engine.state import bloom
from rsqldb_engine.state.backend.local_store import LocalStateStore
from rsqldb_engine.state.hashing import Hashes
from rsqldb_engine.state.index import Index, Ranges
from rsqldb_engine.state.runs.block import Block, joined_block
from rsqldb_engine.state.runs.deletion_vector import BitmapPage, DeletionVector
from rsqldb_engine.state.runs.disk.cache import BlockCache
from rsqldb_engine.state.runs.disk.row_file import RowFile, can_hold
from rsqldb_engine.state.runs.disk.run_file import RunFile

_SAMPLES_PER_BLOCK = 64
_MANY_PROBES = 256
_PROBES_PER_BLOCK = 50_000
"""The cost of reading one."""
_READS_PER_ROW_FILE = 2
_ROWS_PER_SEARCH = 30
"""Filtering so many rows costs about as much as one search in a large run."""


@dataclass
class SpillContext:
    """Where a job's runs go when they leave memory."""

    local_store: LocalStateStore
    cache: BlockCache
    memory_limit_bytes: int | None
    """The job's allowance, which follows the state of the process's other jobs."""


@dataclass(frozen=True)
class RunSnapshot:
    file: RunFile
    unwritten: Block | None
    pages: dict[int, BitmapPage]
    facts: dict[str, Any]

    def record(self) -> dict[str, Any]:
        """Once the file is written."""
        pages = {number: page.id for number, page in self.pages.items()}
        return {**self.facts, "file": self.file.record(), "pages": pages}


class SortedRun:
    """An immutable run of sorted rows. Its rows can only be marked as deleted, or expire."""

    def __init__(self, spill_context: SpillContext, file: RunFile, rows: int, size_bytes: int) -> None:
        self._spill = spill_context
        self.file = file
        self.size_bytes = size_bytes
        self.resident: Block | None = None
        self.live = DeletionVector(rows)
        self.floors: dict[str, int] = {}
        self.heat = 0.0
        """How many of its rows were written or found lately."""
        self.effort = 0
        """What searching it has cost, in probes. One takes about as long as merging a byte and writing it again."""
        self.block_reads = 0
        """Since it went cold."""
        self._row_file: RowFile | None = None
        self._reads_at_last_try = 0
        self._probes = 0
        self._filter: Hashes | None = None
        self._spans: dict[str, tuple[int, int]] = {}

    @staticmethod
    def in_memory(spill_context: SpillContext, index: Index, block: Block) -> "SortedRun":
        run = SortedRun(spill_context, RunFile(spill_context.local_store, index), len(block), block.size_bytes)
        run.resident, run.heat = block, len(block)
        return run

    @staticmethod
    def on_disk(
        spill_context: SpillContext, index: Index, chunks: Iterable[Block], max_rows: int, max_bytes: int
    ) -> "SortedRun":
        sizes = []

        def measured() -> Iterator[Block]:
            for chunk in chunks:
                sizes.append((len(chunk), chunk.size_bytes))
                yield chunk

        file = RunFile(spill_context.local_store, index)
        file.write(measured(), max_rows, max_bytes)
        return SortedRun(spill_context, file, sum(rows for rows, _ in sizes), sum(size for _, size in sizes))

    @staticmethod
    def restore(spill_context: SpillContext, index: Index, record: dict[str, Any]) -> "SortedRun":
        run = SortedRun(spill_context, RunFile(spill_context.local_store, index), record["rows"], record["bytes"])
        run.file.restore(record["file"])
        run.live.restore(spill_context.local_store, record["pages"])
        run.floors, run._spans = record["floors"], record["spans"]
        return run

    def snapshot(self) -> RunSnapshot:
        self.file.checkpointed = True
        facts = {"rows": len(self), "bytes": self.size_bytes, "floors": dict(self.floors), "spans": dict(self._spans)}
        return RunSnapshot(self.file, None if self.file.parts else self.resident, self.live.pages(), facts)

    def __len__(self) -> int:
        return len(self.live.mask)

    def spill(self) -> None:
        assert self.resident is not None
        self.file.write_block(self.resident)
        self.resident = self._filter = None
        self.block_reads = self._probes = self._reads_at_last_try = 0

    def load(self) -> None:
        self.resident = joined_block([block for _, block in self.blocks()])
        self._row_file = None
        self._spill.cache.forget(self.file)

    def discard(self) -> None:
        if self.resident is None:
            self._spill.cache.forget(self.file)
        self._row_file = None
        self.file.discard()

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """All its rows, deleted ones too, each block with where it begins."""
        if self.resident is not None:
            yield 0, self.resident
        else:
            for number, start in enumerate(self.file.directory.row_starts[:-1].tolist()):
                yield start, self.file.read(number)

    def live_rows(self, start: int, block: Block) -> Indices:
        return np.flatnonzero(block.live(self.live.mask[start : start + len(block)], self.floors))

    def span(self, column: str) -> tuple[int, int]:
        """About the median of a column by which rows expire, and exactly its greatest value."""
        if column not in self._spans:
            samples, greatest = [], []
            for _, block in self.blocks():
                times = block.times(column)
                samples.append(times[:: len(times) // _SAMPLES_PER_BLOCK + 1].copy())
                greatest.append(int(times.max()))
            sample = np.sort(np.concatenate(samples))
            self._spans[column] = int(sample[len(sample) // 2]), max(greatest)
        return self._spans[column]

    def skip_below(self, key: Keys) -> None:
        """Note that all rows with a lower sort key have expired."""
        if self.resident is not None:
            self.live.skip_to(int(self.resident.keys.searchsorted(key)[0]))
        else:
            directory = self.file.directory
            self.live.skip_to(int(directory.row_starts[directory.last_keys.searchsorted(key)[0]]))

    def cold_block(self, number: int) -> Block:
        self.block_reads += 1
        self.effort += _PROBES_PER_BLOCK
        return self._spill.cache.get(self.file, number)

    @property
    def may_have_row_file(self) -> bool:
        """A cold run gets one once reading its blocks has cost as much as writing the file would."""
        reads = self.block_reads - self._reads_at_last_try
        return self._row_file is not None or reads >= _READS_PER_ROW_FILE * len(self.file.directory.first_keys)

    def row_file(self) -> RowFile | None:
        if self._row_file is None:
            self._reads_at_last_try = self.block_reads
            with suppress(OSError):  # With no room on the disk, look-ups go on by blocks.
                if can_hold(self.cold_block(0).frame.schema):
                    self._row_file = RowFile(self._spill.local_store.open_scratch_file(), self.blocks(), len(self))
        return self._row_file

    def sift(self, ranges: Ranges) -> Indices | None:
        """Which of the ranges a resident run may have rows in, once enough probes have come to pay for a filter."""
        if ranges.hashes is None or len(ranges.low) < _MANY_PROBES or self.resident is None:
            return None
        if self._filter is None:
            self._probes += len(ranges.low)
            if self._probes * _ROWS_PER_SEARCH < len(self):
                return None
            self._filter = bloom.empty(len(self), 0)
            bloom.add(self._filter, self.file.index.hashes_in(self.resident.keys))
        return bloom.might_contain(self._filter, ranges.hashes)
