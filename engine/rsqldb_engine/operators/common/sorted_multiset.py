"""State that holds the current rows of an updating stream, sorted by several columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.common.frames import integers, places_within
from rsqldb_engine.operators.common.multiset import COPIES, MultisetChange, MultisetState
from rsqldb_engine.operators.common.ranking import Ranking
from rsqldb_engine.state.scope import StateScope


class SortedMultiset:
    """Finds a partition's first rows, and removes any row, however many rows tie in the leading columns.

    A collection is ordered by one column, so this is a tree with a level for each. A level counts the rows below each
    value of its column, under the key of all columns before it. The last level holds the rows themselves.
    """

    def __init__(
        self,
        state: StateScope,
        schema: Mapping[str, pl.DataType],
        partition: Sequence[str],
        order: Sequence[SortKey],
        ranking: Ranking,
        ttl_us: int | None,
        prefix: str = "",
    ) -> None:
        """`prefix` tells several in one scope apart."""
        self._ranking = ranking
        # The order of row numbers is total, so its last column leaves no ties to tell apart by a hash.
        branches, leaf = (order[:-1], order[-1]) if order and ranking == "row_number" else (order, None)
        key = list(partition)
        self._levels = []
        for depth, branch in enumerate(branches):
            columns = {name: schema[name] for name in (*key, branch.column)}
            self._levels.append(
                MultisetState(state, f"{prefix}level_{depth}", columns, key, order=branch, ttl_us=ttl_us)
            )
            key = [*key, branch.column]
        self._rows = MultisetState(state, f"{prefix}rows", schema, key, order=leaf, ttl_us=ttl_us)

    def apply(self, rows: pl.DataFrame, weights: Indices) -> MultisetChange:
        changes = []
        for multiset in (self._rows, *reversed(self._levels)):
            changes.append(change := multiset.plan(rows, weights))
            multiset.write(change)
            rows, weights = change.rows, change.after - change.before
        return changes[0]

    def leading(self, partitions: pl.DataFrame, limit: int | Indices) -> tuple[pl.DataFrame, Indices]:
        """All rows of rank up to `limit` and perhaps some more, with the partition that each is in."""
        frontier, owners = partitions, np.arange(partitions.height)
        wanted = np.full(partitions.height, limit, np.int64)
        for level in self._levels:
            found = level.entries.find(frontier, first=wanted)
            ahead = places_within(found.probe)
            if self._ranking != "dense_rank":
                copies = integers(found.rows, COPIES)
                sums = copies.cumsum() - copies
                ahead = sums - sums[np.arange(len(found)) - ahead]
            wanted = wanted[found.probe] - ahead
            (needed,) = (wanted > 0).nonzero()
            frontier, owners, wanted = gather(found.rows, needed), owners[found.probe[needed]], wanted[needed]
        ties_count = self._ranking != "row_number"
        found = self._rows.entries.find(frontier, first=None if ties_count else wanted)
        copies = integers(found.rows, COPIES)
        entries = np.repeat(np.arange(len(found)), copies if ties_count else np.minimum(copies, wanted[found.probe]))
        return gather(found.rows, entries), owners[found.probe[entries]]

    def expire(self, column: str, below: int) -> None:
        """Drop the partitions whose `column` is below a time."""
        for multiset in (self._rows, *self._levels):
            multiset.entries.expire(column, below)
