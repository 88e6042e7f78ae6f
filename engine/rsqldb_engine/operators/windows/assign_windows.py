"""Gives each row the bounds of the fixed windows that hold it."""

from collections.abc import Sequence

import polars as pl

from rsqldb_engine.core.arrays import gather, project
from rsqldb_engine.core.batch import ORIGIN, WEIGHT
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.windows import WindowBounds, Windows
from rsqldb_engine.operators.common.groups import spread
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator


class AssignWindows(Operator):
    """Writes each row once for each window that holds it, the earliest first. It keeps nothing."""

    def __init__(
        self, *, time: str, windows: Windows, keep: Sequence[str], start: str | None, end: str | None, stamp: str | None
    ) -> None:
        self._time = time
        self._windows = windows
        self._keep = keep
        self._made = [name for name in (start, end, stamp) if name]
        self._bounds = WindowBounds(start, end, stamp)

    def required_distribution(self) -> Distribution:
        return Distribution(made=self._made)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        windows, times = self._windows, rows.get_column(self._time)
        kept = project(rows, [*self._keep, *(name for name in (WEIGHT, ORIGIN) if name in rows)])
        local = windows.local(times)
        ends = windows.first_end(local)
        if not windows.tumbling:
            copies = windows.count(ends, windows.last_end(local))
            if step.defer_copies(rows, kept, copies):
                return None
            source, nth = spread(copies)
            kept, ends = gather(kept, source), windows.later_end(ends[source], nth)
        return kept.hstack(self._bounds.of_windows(ends, windows, times.dtype))
