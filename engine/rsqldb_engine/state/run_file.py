"""A run's rows on disk: blocks in Arrow's IPC format, and a directory of them that stays in memory."""

import io
import threading
from collections.abc import Iterable
from dataclasses import dataclass, fields

import msgpack
import numpy as np
import polars as pl

from rsqldb_engine.state import bloom
from rsqldb_engine.state.arrays import Indices, Keys, expand
from rsqldb_engine.state.block import Block
from rsqldb_engine.state.hashing import Hashes
from rsqldb_engine.state.index import Index, Ranges
from rsqldb_engine.state.shelf import Items, Shelf, new_id

BLOCK_BYTES = 256 << 10


@dataclass(frozen=True)
class Directory:
    """Each array of starts has a last entry for the end."""

    first_keys: Keys
    last_keys: Keys
    row_starts: Indices
    part_starts: Indices
    word_starts: Indices
    words: Hashes
    """The blocks' Bloom filters."""

    def blocks_for(self, ranges: Ranges) -> tuple[Indices, Indices]:
        """Each pair of a range and a block that may hold rows of it."""
        firsts = self.last_keys.searchsorted(ranges.low)
        stops = self.first_keys.searchsorted(ranges.high, "right")
        owners, blocks = expand(firsts, np.maximum(stops - firsts, 0))
        if ranges.hashes is None or not len(owners):
            return owners, blocks
        passed = bloom.passing(self.words, self.word_starts, blocks, ranges.hashes[owners])
        return owners[passed], blocks[passed]

    def encode(self) -> bytes:
        arrays = [getattr(self, field.name) for field in fields(self)]
        encoded: bytes = msgpack.packb([(array.dtype.str, array.tobytes()) for array in arrays])
        return encoded

    @staticmethod
    def decode(encoded: bytes) -> "Directory":
        return Directory(*(np.frombuffer(data, dtype) for dtype, data in msgpack.unpackb(encoded)))


class RunFile:
    """One item: the blocks, then the directory. Whichever needs it first, a checkpoint or a spill, writes it."""

    def __init__(self, shelf: Shelf, index: Index) -> None:
        self._shelf = shelf
        self.index = index
        self._lock = threading.Lock()
        self._directory: Directory | None = None
        self.id = b""
        self.parts = 0
        """Zero until it is written."""
        self._directory_part = 0
        self.checkpointed = False
        """A snapshot names it, so only a later checkpoint may delete it."""

    @property
    def items(self) -> Items:
        return {self.id: self.parts} if self.parts else {}

    @property
    def directory(self) -> Directory:
        if self._directory is None:
            self._directory = Directory.decode(self._shelf.read(self.id, self._directory_part, self.parts))
        return self._directory

    @property
    def directory_bytes(self) -> int:
        return 0 if self._directory is None else self._directory.words.nbytes

    def record(self) -> tuple[bytes, int, int]:
        return self.id, self._directory_part, self.parts

    def restore(self, record: tuple[bytes, int, int]) -> None:
        self.id, self._directory_part, self.parts = record
        self.checkpointed = True

    def write(self, chunks: Iterable[Block]) -> None:
        """Store the rows, which come in order, unless they are stored already."""
        with self._lock:
            if self.parts:
                return
            item, parts, rows, filters, edges = new_id(), [0], [0], [], []
            for block in (block for chunk in chunks for block in _cut(chunk)):
                parts.append(self._shelf.append(item, parts[-1], _encode(block)))
                rows.append(rows[-1] + len(block))
                filters.append(bloom.build(self.index.hashes_in(block.keys)))
                edges.append(block.keys[[0, -1]])
            if edges:
                keys, word_starts = np.concatenate(edges), np.cumsum([0, *map(len, filters)])
                words = np.concatenate(filters)
                directory = Directory(keys[::2], keys[1::2], np.array(rows), np.array(parts), word_starts, words)
                self.id, self._directory_part = item, parts[-1]
                self.parts = self._shelf.append(item, parts[-1], directory.encode())

    def read(self, number: int) -> Block:
        directory = self.directory
        data = self._shelf.read(self.id, *directory.part_starts[number : number + 2].tolist())
        rows, dtype = int(directory.row_starts[number + 1] - directory.row_starts[number]), directory.first_keys.dtype
        keys = np.frombuffer(data, dtype, offset=len(data) - rows * dtype.itemsize).copy()
        return Block(keys, pl.read_ipc_stream(data))

    def discard(self) -> None:
        """Its run is gone."""
        if self.parts and not self.checkpointed:
            self._shelf.delete(self.items)


def _cut(chunk: Block) -> list[Block]:
    if not len(chunk):
        return []
    count = min(len(chunk), -(-chunk.size_bytes // BLOCK_BYTES))
    return [chunk.slice(len(chunk) * i // count, len(chunk) * (i + 1) // count) for i in range(count)]


def _encode(block: Block) -> bytes:
    """The frame, and behind the stream's end mark the keys."""
    buffer = io.BytesIO()
    # The oldest level has strings with offsets in place of views, which is smaller and quicker both ways.
    block.frame.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
    buffer.write(block.keys.tobytes())
    return buffer.getvalue()
