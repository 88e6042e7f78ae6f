"""Gives each row the bounds of the fixed windows that hold it."""

from collections.abc import Sequence

import polars as pl

from rsqldb_engine.batch import ORIGIN, WEIGHT
from rsqldb_engine.operators.aggregates.groups import spread
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.arrays import gather
from rsqldb_engine.state.probing import project
from rsqldb_engine.step import Step
from rsqldb_engine.windows import Bounds, Windows

_END = "_end"


class AssignWindows(Operator):
    """Writes each row once for each window that holds it, the earliest first. It keeps nothing."""

    def __init__(
        self, *, time: str, windows: Windows, keep: Sequence[str], start: str | None, end: str | None, stamp: str | None
    ) -> None:
        self._time = time
        self._windows = windows
        self._keep = keep
        self._bounds = Bounds(start, end, stamp)

    def take(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        windows, times = self._windows, project(rows, [self._time])
        kept = project(rows, [*self._keep, *(name for name in (WEIGHT, ORIGIN) if name in rows)])
        local = windows.local(self._time)
        if windows.tumbling:
            ends = times.select(windows.first_end(local).alias(_END))
        else:
            first, last = times.select(first=windows.first_end(local), last=windows.last_end(local))
            counts = (last.to_numpy() - first.to_numpy()) // windows.step_us + 1
            source, nth = spread(counts)
            kept = gather(kept, source)
            ends = pl.Series(_END, first.to_numpy()[source] + nth * windows.step_us).to_frame()
        end = pl.col(_END)
        bounds = self._bounds.of_local(windows.start(end), end, windows.zone, times.dtypes[0])
        return kept.hstack(ends.select(bounds).get_columns()) if bounds else kept
