"""A sorted stretch of a collection, which is either resident, as one block, or cold, with its blocks on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rsqldb_engine.state.arrays import Indices, Keys, stable_order
from rsqldb_engine.state.block import Block, joined_block
from rsqldb_engine.state.cache import BlockCache
from rsqldb_engine.state.index import Index, Ranges
from rsqldb_engine.state.liveness import Liveness, Page
from rsqldb_engine.state.presence import Presence
from rsqldb_engine.state.run_file import RunFile
from rsqldb_engine.state.shelf import Shelf

_SAMPLES_PER_BLOCK = 64
_MANY_PROBES = 256
_ROWS_PER_SEARCH = 100
"""Filtering so many rows costs about as much as one search in a large run."""


@dataclass(frozen=True)
class Home:
    """Where a job's runs go when they leave memory."""

    shelf: Shelf
    cache: BlockCache
    memory_limit_bytes: int | None


class Hits(NamedTuple):
    block: Block
    start: int
    """Where the block begins in its run."""
    owners: Indices
    """Which range each row is in."""
    rows: Indices
    """Positions in the block."""


@dataclass(frozen=True)
class RunSnapshot:
    file: RunFile
    unwritten: Block | None
    pages: dict[int, Page]
    facts: dict[str, Any]

    def record(self) -> dict[str, Any]:
        """Once the file is written."""
        pages = {number: page.id for number, page in self.pages.items()}
        return {**self.facts, "file": self.file.record(), "pages": pages}


class Run:
    """Its rows never change or move. They can only be marked as deleted, or expire."""

    def __init__(self, home: Home, file: RunFile, rows: int, size_bytes: int) -> None:
        self._home = home
        self.file = file
        self.size_bytes = size_bytes
        self.resident: Block | None = None
        self.live = Liveness(rows)
        self.floors: dict[str, int] = {}
        self.heat = 0.0
        """How many of its rows were written or found lately."""
        self.block_reads = 0
        """Since it went cold."""
        self._probes = 0
        self._presence: Presence | None = None
        self._spans: dict[str, tuple[int, int]] = {}

    @staticmethod
    def in_memory(home: Home, index: Index, block: Block) -> "Run":
        run = Run(home, RunFile(home.shelf, index), len(block), block.size_bytes)
        run.resident, run.heat = block, len(block)
        return run

    @staticmethod
    def on_disk(home: Home, index: Index, chunks: Iterable[Block]) -> "Run":
        sizes = []

        def measured() -> Iterator[Block]:
            for chunk in chunks:
                sizes.append((len(chunk), chunk.size_bytes))
                yield chunk

        file = RunFile(home.shelf, index)
        file.write(measured())
        return Run(home, file, sum(rows for rows, _ in sizes), sum(size for _, size in sizes))

    @staticmethod
    def restore(home: Home, index: Index, record: dict[str, Any]) -> "Run":
        run = Run(home, RunFile(home.shelf, index), record["rows"], record["bytes"])
        run.file.restore(record["file"])
        run.live.restore(home.shelf, record["pages"])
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
        self.file.write([self.resident])
        self.resident = self._presence = None
        self.block_reads = self._probes = 0

    def load(self) -> None:
        self.resident = joined_block([block for _, block in self.blocks()])
        self._home.cache.forget(self.file)

    def discard(self) -> None:
        if self.resident is None:
            self._home.cache.forget(self.file)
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

    def count(self, ranges: Ranges) -> Indices:
        """At least as many as the rows in each range."""
        counts = np.zeros(len(ranges.low), np.int64)
        for _, block, owners in self._visits(ranges):
            keys = block.keys
            counts[owners] += keys.searchsorted(ranges.high[owners], "right") - keys.searchsorted(ranges.low[owners])
        return np.maximum(counts, 0)

    def search(self, ranges: Ranges) -> Iterator[Hits]:
        """The live rows in the ranges, block by block in the run's order; with a limit, perhaps more than needed."""
        if self.resident is None:
            yield from self._search_cold(ranges)
            return
        wanted = self._sift(self.resident, ranges)
        ranges = ranges if wanted is None else ranges.take(wanted)
        owners, rows = self.resident.search(ranges, self.live.mask, self.floors, self.live.first)
        if len(rows):
            self.heat += len(rows)
            yield Hits(self.resident, 0, owners if wanted is None else wanted[owners], rows)

    def _sift(self, block: Block, ranges: Ranges) -> Indices | None:
        """The ranges that may have rows, once enough probes have come to pay for a filter."""
        if ranges.hashes is None or len(ranges.hashes) < _MANY_PROBES:
            return None
        self._probes += len(ranges.hashes)
        if self._presence is None and self._probes * _ROWS_PER_SEARCH > len(self):
            self._presence = Presence(self.file.index.hashes_in(block.keys))
        return None if self._presence is None else self._presence.passing(ranges.hashes)

    def _search_cold(self, ranges: Ranges) -> Iterator[Hits]:
        if ranges.limit is not None:
            ranges = replace(ranges, low=ranges.low.copy(), high=ranges.high.copy())
        backwards = []
        for start, block, wanted in self._visits(ranges):
            alive = self.live.mask[start : start + len(block)]
            owners, rows = block.search(ranges.take(wanted), alive, self.floors, 0)
            if len(rows):
                self.heat += len(rows)
                hits = Hits(block, start, wanted[owners], rows)
                if ranges.limit is not None:
                    _close_satisfied(ranges, hits)
                if ranges.from_end:
                    backwards.append(hits)
                else:
                    yield hits
        yield from reversed(backwards)

    def _visits(self, ranges: Ranges) -> Iterator[tuple[int, Block, Indices]]:
        """The blocks that the ranges meet, each with those ranges, which the caller may shrink meanwhile."""
        if self.resident is not None:
            yield 0, self.resident, np.arange(len(ranges.low))
            return
        directory = self.file.directory
        owners, blocks = directory.blocks_for(ranges)
        (open_,) = (directory.row_starts[blocks + 1] > self.live.first).nonzero()
        if not len(open_):
            return
        order = open_[stable_order(blocks[open_])]
        owners, blocks = owners[order], blocks[order]
        edges = [0, *(np.flatnonzero(blocks[1:] != blocks[:-1]) + 1).tolist(), len(blocks)]
        for group in range(len(edges) - 1)[:: -1 if ranges.from_end else 1]:
            number, wanted = int(blocks[edges[group]]), owners[edges[group] : edges[group + 1]]
            if ranges.limit is not None:
                reaches = ranges.high[wanted] >= directory.first_keys[number]
                wanted = wanted[reaches & (ranges.low[wanted] <= directory.last_keys[number])]
            start, stop = directory.row_starts[number : number + 2].tolist()
            if len(wanted) and self.live.mask[start:stop].any():
                self.block_reads += 1
                yield start, self._home.cache.get(self.file, number), wanted


def _close_satisfied(ranges: Ranges, hits: Hits) -> None:
    """End each range that one block has given enough rows at the furthest of them, so that only ties follow."""
    assert ranges.limit is not None
    owners, firsts, counts = np.unique(hits.owners, return_index=True, return_counts=True)
    enough = counts >= ranges.limit[owners]
    furthest = firsts if ranges.from_end else firsts + counts - 1
    (ranges.low if ranges.from_end else ranges.high)[owners[enough]] = hits.block.keys[hits.rows[furthest[enough]]]
