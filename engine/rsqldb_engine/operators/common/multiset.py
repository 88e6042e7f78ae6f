"""State that holds the current rows of an updating stream, as a multiset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.common.frames import integers, same_rows, where, with_column
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.state.hashing import hash_rows
from rsqldb_engine.state.probe_result import ProbeResult
from rsqldb_engine.state.scope import StateScope

COPIES = "_copies"
_ROW_HASH = "_row_hash"


@dataclass(frozen=True)
class MultisetChange:
    """What a batch does to each of its distinct rows."""

    rows: pl.DataFrame
    before: Indices
    """How many copies there were."""
    after: Indices
    stored: ProbeResult | None = None
    """The entries of those that were there."""


class MultisetState:
    """Holds each distinct row once, with its number of `COPIES`, so that a removal is cheap under any key.

    A key's rows are in the given order, or else in that of their hashes.
    """

    def __init__(
        self,
        state: StateScope,
        name: str,
        schema: Mapping[str, pl.DataType],
        key: Sequence[str],
        *,
        order: SortKey | None = None,
        notes: Sequence[str] = (),
        ttl_us: int | None = None,
    ) -> None:
        """`notes` name Int64 columns that are stored with a row but do not tell rows apart."""
        self._columns = list(schema)
        self._unindexed = [name for name in schema if name not in key and (order is None or name != order.column)]
        self._hashed = order is None and bool(self._unindexed)
        self._order = SortKey(_ROW_HASH) if self._hashed else order
        own = [*([_ROW_HASH] if self._hashed else []), *notes, COPIES]
        stored = {**schema, **dict.fromkeys(own, pl.Int64())}
        self.entries = state.collection(name, key, self._order, schema=stored, ttl_us=ttl_us)

    def plan(self, rows: pl.DataFrame, weights: Indices) -> MultisetChange:
        """Work out a batch's effect. Removing a row that is not there, as after its time to live, has none."""
        groups = GroupIndex.by(rows, self._columns)
        rows = project(rows, self._columns)
        if groups.count < rows.height:
            rows = gather(rows, groups.first)
        if self._hashed:
            rows = with_column(rows, _ROW_HASH, (hash_rows(rows, self._unindexed) >> np.uint64(11)).view(np.int64))
        place = None if self._order is None else rows.get_column(self._order.column)
        stored = self.entries.find(rows, at=place)
        if self._unindexed and len(stored):
            stored = stored.filter(same_rows(stored.rows, gather(rows, stored.probe), self._unindexed))
        before = np.zeros(rows.height, np.int64)
        before[stored.probe] = integers(stored.rows, COPIES)
        added = np.bincount(groups.ids, np.maximum(weights, 0)).astype(np.int64)
        removed = np.bincount(groups.ids, np.maximum(-weights, 0)).astype(np.int64)
        return MultisetChange(rows, before, np.maximum(before - removed, 0) + added, stored)

    def write(self, change: MultisetChange, notes: Sequence[pl.Series] = ()) -> None:
        if change.stored is not None:
            self.entries.delete(change.stored)
        self.entries.insert(where(change.rows.hstack([*notes, pl.Series(COPIES, change.after)]), change.after > 0))
