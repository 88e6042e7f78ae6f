"""Keys that need attention once a time has passed."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.operators.frames import group_rows
from rsqldb_engine.ordering import SortKey
from rsqldb_engine.state.arrays import gather
from rsqldb_engine.state.probing import project
from rsqldb_engine.state.scope import StateScope


class Timers:
    def __init__(
        self, state: StateScope, name: str, schema: Mapping[str, pl.DataType], key: Sequence[str], time: str
    ) -> None:
        self._key = key
        self._schema = {column: schema[column] for column in (*key, time)}
        self._times = state.collection(name, (), SortKey(time), order_first=True, schema=self._schema)

    def set(self, rows: pl.DataFrame) -> None:
        self._times.insert(project(rows, list(self._schema)))

    def fire(self, below_us: int) -> pl.DataFrame | None:
        """Drop the timers below a time, and return the latest of each key. None if there are none."""
        due = self._times.before(below_us)
        if not len(due):
            return None
        self._times.delete(due)
        return gather(due.rows, group_rows(due.rows, self._key).lasts())

    def earliest_us(self) -> int | None:
        return self._times.lowest()
