"""Rejects the rows that an operator on event time cannot place."""

from collections.abc import Mapping, Sequence

import polars as pl

from rsqldb_engine.batch import SHARD_WATERMARK, TIMESTAMP
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.step import Step
from rsqldb_engine.windows import Windows
from rsqldb_engine.zones import SECOND_US, least_local_times

LATE = "late"
"""The count of late rows."""
WORST_LATENESS_US = "worst_lateness_us"
"""How far the latest of the late rows was behind its watermark. So much more delay would have kept them all."""


class DropLate(Operator):
    """Rejects rows with no time and, with `judge`, those that are late by the watermark of their own shard.

    With `windows` a row is late if its earliest window has closed; without, if its time is below the watermark.
    It keeps nothing.
    """

    def __init__(self, *, time: str, windows: Windows | None, judge: bool, labels: Mapping[str, str]) -> None:
        self._time = time
        self._windows = windows
        self._judge = judge
        self._labels = labels

    def take(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        times = rows.get_column(self._time)
        if times.has_nulls():
            name = self._labels.get(self._time, "its time")
            step.reject(rows.filter(times.is_null()), f"the row has no event time: {name} is NULL", self._labels)
            rows = rows.filter(times.is_not_null())
        if SHARD_WATERMARK not in rows:
            return rows
        rows = (self._reject_late(rows, step) if self._judge else rows).clone()
        rows.drop_in_place(SHARD_WATERMARK)
        return rows

    def _reject_late(self, rows: pl.DataFrame, step: Step) -> pl.DataFrame:
        late = rows.get_column(self._time).cast(pl.Int64) < rows.get_column(SHARD_WATERMARK)
        if late.any() and self._windows is not None:
            behind = late.arg_true()
            late = late.scatter(behind, self._window_has_closed(rows[behind], self._windows))
        if not late.any():
            return rows
        late_rows = rows.filter(late)
        behind_us = pl.col(SHARD_WATERMARK) - pl.col(self._time).to_physical()
        step.counts[LATE] += late_rows.height
        step.counts[WORST_LATENESS_US] = max(step.counts[WORST_LATENESS_US], late_rows.select(behind_us.max()).item())
        step.reject(late_rows, self._reason(behind_us), self._labels)
        return rows.filter(~late.fill_null(False))

    def _window_has_closed(self, rows: pl.DataFrame, windows: Windows) -> pl.Series:
        reached = rows.get_column(SHARD_WATERMARK)
        if windows.zone is not None:
            reached = least_local_times(reached, windows.zone)
        time = windows.local(self._time)
        first_end = windows.first_end(time)
        return rows.select((first_end <= reached) & (first_end <= windows.last_end(time))).to_series()

    def _reason(self, behind_us: pl.Expr) -> pl.Expr:
        seconds = (behind_us / SECOND_US).round(6).cast(pl.String).str.strip_suffix(".0")
        watermark = pl.col(SHARD_WATERMARK).cast(TIMESTAMP).dt.to_string("%Y-%m-%d %H:%M:%S%.3f")
        closed = "" if self._windows is None else ", and its window has closed"
        return pl.format("late: its time is {} s behind the watermark {}" + closed, seconds, watermark)
