"""Timers: keys that an operator must look at again once a time has passed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.common.frames import last_rows
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.state.scope import StateScope


@dataclass(frozen=True)
class Due:
    """The keys whose timers have fired. The times and counts let a search skip what a busy key has long left behind."""

    keys: pl.DataFrame
    earliest: pl.Series
    latest: pl.Series
    counts: Indices


class Timers:
    """An operator's timers, kept in its state in the order of their times."""

    def __init__(
        self, state: StateScope, name: str, schema: Mapping[str, pl.DataType], key: Sequence[str], time: str
    ) -> None:
        self._key = key
        self._time = time
        self._schema = {column: schema[column] for column in (*key, time)}
        self._times = state.collection(name, (), SortKey(time), order_first=True, schema=self._schema)

    def set(self, rows: pl.DataFrame) -> None:
        self._times.insert(project(rows, list(self._schema)))

    def fire(self, below_us: int) -> Due | None:
        """Drop the timers below a time. None if there are none."""
        due = self._times.before(below_us)
        if not len(due):
            return None
        self._times.delete(due)
        groups = GroupIndex.by(due.rows, self._key)
        firsts, lasts = gather(due.rows, groups.first), gather(due.rows, last_rows(groups))
        return Due(firsts, firsts.get_column(self._time), lasts.get_column(self._time), np.bincount(groups.ids))

    def earliest_us(self) -> int | None:
        return self._times.lowest()
