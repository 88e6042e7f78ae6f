"""The operator for a top-N whose N is so large that a step must not read the top rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project, stack
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import (
    integers,
    one_batch,
    repeated,
    uncancelled,
    weighted,
    weights_of,
    where,
    with_column,
)
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.common.ranking import arrange, deciding
from rsqldb_engine.operators.common.sorted_multiset import SortedMultiset
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

_COUNT = "_count"
_MAX_ROWS = 2**62


@dataclass(kw_only=True, eq=False)
class LargeTopN(Operator):
    """Gives the first `limit` rows of each partition in a total order, without their ranks.

    It keeps the top rows worst first and, over an updating input, the others best first. A batch of n rows can move
    only the first n of either across the limit, so a step costs its batch, however large the limit.
    """

    schema: Mapping[str, pl.DataType]
    partition: Sequence[str]
    order: Sequence[SortKey]
    limit: int
    updating: bool

    def open(self, state: StateScope) -> None:
        self._limit = min(self.limit, _MAX_ROWS)
        self._key = list(dict.fromkeys(self.partition))
        self._order = deciding(self.order, self._key)
        backwards = [SortKey(key.column, not key.descending, not key.nulls_last) for key in self._order]
        self._top = SortedMultiset(state, self.schema, self._key, backwards, "row_number", None, "top_")
        if self.updating:
            self._rest = SortedMultiset(state, self.schema, self._key, self._order, "row_number", None, "rest_")
        self._counts = state.collection("counts", self._key)

    def required_distribution(self) -> Distribution:
        sorts_by = [key.column for key in self.order]
        return Distribution(keys=[list(dict.fromkeys(self.partition))], keeps_order=False, sorts_by=sorts_by)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        rows, is_added = project(batch, list(self.schema)), weights_of(batch) > 0
        gone = self._remove(where(rows, ~is_added))
        groups = GroupIndex.by(stack([rows, gone]), self._key)
        partitions, ids = gather(project(rows, self._key), groups.first), groups.ids[: rows.height]
        stored = self._counts.find(partitions)
        counts = -np.bincount(groups.ids[rows.height :], minlength=groups.count)
        if len(stored):
            counts[stored.probe] += integers(stored.rows, _COUNT)

        added = where(rows, is_added), ids[is_added]
        worst = self._leading(self._top, partitions, np.minimum(np.bincount(added[1], minlength=groups.count), counts))
        best = self._leading(self._rest, partitions, self._limit - counts) if self.updating else (rows.clear(), ids[:0])
        pool = stack([worst[0], best[0], added[0]])
        owners = np.concatenate([worst[1], best[1], added[1]])
        counts -= np.bincount(worst[1], minlength=groups.count)
        wins = np.zeros(pool.height, np.bool_)
        if pool.height:
            ranked = arrange(pool, owners, self._order, "row_number", self._limit)
            wins[ranked.positions[ranked.ranks() <= self._limit - counts[ranked.partitions]]] = True
        counts += np.bincount(owners[wins], minlength=groups.count)
        self._counts.delete(stored)
        self._counts.insert(where(with_column(partitions, _COUNT, counts), counts > 0))

        came_from = np.repeat(np.arange(3), [len(worst[1]), len(best[1]), len(added[1])])
        into_top = wins.astype(np.int64) - (came_from == 0)
        _move(self._top, pool, into_top)
        if self.updating:
            _move(self._rest, pool, (~wins).astype(np.int64) - (came_from == 1))
        changes = one_batch([weighted(gone, -1), repeated(pool, into_top, updating=True)])
        return None if changes is None else where(changes, uncancelled(changes))

    def _remove(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Apply retractions, and return the rows that have left the top."""
        if not rows.height:
            return rows
        change = self._top.apply(rows, np.full(rows.height, -1))
        gone = repeated(project(change.rows, rows.columns), change.before - change.after, updating=False)
        others = stack([weighted(rows, -1), weighted(gone, 1)])
        _move(self._rest, others, weights_of(others) * uncancelled(others))
        return gone

    def _leading(self, rows: SortedMultiset, partitions: pl.DataFrame, limits: Indices) -> tuple[pl.DataFrame, Indices]:
        (wanted,) = (limits > 0).nonzero()
        if not len(wanted):
            return pl.DataFrame(schema=self.schema), wanted
        found, owners = rows.leading(gather(partitions, wanted), limits[wanted])
        return project(found, list(self.schema)), wanted[owners]


def _move(into: SortedMultiset, rows: pl.DataFrame, weights: Indices) -> None:
    if weights.any():
        into.apply(where(rows, weights != 0), weights[weights != 0])
