"""Rows in the order of their sort keys, and the search among them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.state.arrays import Indices, Keys, Mask, expand, gather, physical, stable_order, stack
from rsqldb_engine.state.index import Ranges

Floors = Mapping[str, int]
"""Rows with a value below its column's floor have expired."""

_NEVER = np.iinfo(np.int64).max


class Block:
    """Immutable. Which of its rows are deleted is its run's business."""

    def __init__(self, keys: Keys, frame: pl.DataFrame) -> None:
        self.keys = keys
        self.frame = frame
        self._times: dict[str, Indices] = {}

    def __len__(self) -> int:
        return len(self.keys)

    def slice(self, start: int, stop: int) -> "Block":
        return Block(self.keys[start:stop], self.frame.slice(start, stop - start))

    def take(self, rows: Indices) -> "Block":
        return Block(self.keys[rows], gather(self.frame, rows))

    def times(self, column: str) -> Indices:
        """A column by which rows expire. NULL never does."""
        if column not in self._times:
            self._times[column] = physical(self.frame.get_column(column).cast(pl.Int64)).copy()
            if self.frame.get_column(column).has_nulls():
                self._times[column][self.frame.get_column(column).is_null().to_numpy()] = _NEVER
        return self._times[column]

    def live(self, alive: Mask, floors: Floors) -> Mask:
        for column, floor in floors.items():
            alive = alive & (self.times(column) >= floor)
        return alive

    def search(self, ranges: Ranges, alive: Mask, floors: Floors) -> tuple[Indices, Indices]:
        """The live rows in the ranges: for each, which range it is in and its position."""

        def live_rows(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
            owners, rows = expand(starts, stops - starts)
            live = alive[rows]
            for column, floor in floors.items():
                live &= self.times(column)[rows] >= floor
            return owners[live], rows[live]

        starts = self.keys.searchsorted(ranges.low)
        (hits,) = (self.keys.take(starts, mode="clip") <= ranges.high).nonzero()
        if not len(hits):
            return hits, hits
        starts, stops = starts[hits], self.keys.searchsorted(ranges.high[hits], "right")
        if ranges.limit is not None:
            _narrow(self.keys, starts, stops, ranges.limit[hits], ranges.from_end, live_rows)
        owners, rows = live_rows(starts, stops)
        return hits[owners], rows


def _narrow(
    keys: Keys,
    starts: Indices,
    stops: Indices,
    limits: Indices,
    from_end: bool,
    live_rows: Callable[[Indices, Indices], tuple[Indices, Indices]],
) -> None:
    """Cut each range down to its first (or last) so many live rows and their ties, looking through growing windows."""
    (long,) = (stops - starts > limits).nonzero()
    reach = 2
    while len(long):
        start, stop, limit = starts[long], stops[long], np.maximum(limits[long], 1)
        width = np.minimum(limit * reach, stop - start)
        owners, rows = live_rows(stop - width, stop) if from_end else live_rows(start, start + width)
        counts = np.bincount(owners, minlength=len(long))
        enough = counts >= limit
        ends = counts.cumsum()
        if from_end:
            starts[long[enough]] = keys.searchsorted(keys[rows[(ends - limit)[enough]]])
        else:
            stops[long[enough]] = keys.searchsorted(keys[rows[(ends - counts + limit - 1)[enough]]], "right")
        long = long[~enough & (width < stop - start)]
        reach *= 8


def sorted_block(keys: Keys, frame: pl.DataFrame) -> Block:
    order = stable_order(keys)
    return Block(keys[order], gather(frame, order))


def merged_block(blocks: Sequence[Block], live: Sequence[Mask]) -> Block:
    """The live rows of all the blocks. Among equal keys, an earlier block's come first."""
    (rows,) = np.concatenate(live).nonzero()
    keys = np.concatenate([block.keys for block in blocks])
    if len(rows) < len(keys):
        keys = keys[rows]
    order = keys.argsort(kind="stable")
    return Block(keys[order], gather(stack([block.frame for block in blocks]), rows[order]))
