"""A sorted stretch of a collection."""

from collections.abc import Iterator

import numpy as np

from rsqldb_engine.state.arrays import Indices
from rsqldb_engine.state.block import Block
from rsqldb_engine.state.index import Ranges


class Run:
    def __init__(self, block: Block) -> None:
        self.resident = block
        self.alive = np.ones(len(block), np.bool_)
        self.live_count = len(block)
        self.floors: dict[str, int] = {}

    def blocks(self) -> Iterator[tuple[int, Block]]:
        yield 0, self.resident

    def search(self, ranges: Ranges) -> Iterator[tuple[int, Block, Indices, Indices]]:
        owners, rows = self.resident.search(ranges, self.alive, self.floors)
        if len(rows):
            yield 0, self.resident, owners, rows

    def delete(self, rows: Indices) -> None:
        rows = np.unique(rows[self.alive[rows]])
        self.alive[rows] = False
        self.live_count -= len(rows)
