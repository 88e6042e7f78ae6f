"""State that remembers what was emitted for each input row, so that its retraction can emit the same."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.common.frames import with_column
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.state.probe_result import ProbeResult
from rsqldb_engine.state.scope import StateScope

SERIAL = "_serial"


class SequenceGenerator:
    """Numbers rows from 0, as they come."""

    def __init__(self, state: StateScope) -> None:
        self._next = state.value("next_serial", 0)

    def take(self, count: int) -> Indices:
        first = self._next.get()
        self._next.set(first + count)
        return np.arange(first, first + count)


class EmittedRows:
    """Holds each copy of a row with its `SERIAL` and any further columns. Of equal rows, the oldest leaves first."""

    def __init__(self, state: StateScope, columns: Sequence[str], ttl_us: int | None = None) -> None:
        self._columns = columns
        self.entries = state.collection("ledger", columns, SortKey(SERIAL), ttl_us=ttl_us)

    def add(self, rows: pl.DataFrame, serials: Indices) -> None:
        if rows.height:
            self.entries.insert(with_column(rows, SERIAL, serials))

    def withdraw(self, rows: pl.DataFrame) -> ProbeResult:
        """Take out an entry for each of the rows that has one."""
        groups = GroupIndex.by(rows, self._columns)
        found = self.entries.find(gather(rows, groups.first), first=np.bincount(groups.ids))
        self.entries.delete(found)
        return found
