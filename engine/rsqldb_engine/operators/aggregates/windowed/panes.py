"""Hopping and cumulating windows. A row is aggregated once, into its pane, however many windows hold it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project, stable_order
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import NO_WATERMARK, WatermarkLag
from rsqldb_engine.core.windows import WindowBounds, Windows
from rsqldb_engine.operators.aggregates.accumulators import Accumulators, Columns, reject_overflows, to_series
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.partials import GroupedRows
from rsqldb_engine.operators.common.frames import starts_of_runs, where
from rsqldb_engine.operators.common.groups import GroupIndex, sort_indices, spread
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

_NEXT_END = "_next_end"
_LAST_END = "_last_end"


class PaneAggregate(Operator):
    """Writes the keys, the answers and the bounds of each group and window, once, when the window closes.

    A pane is the rows of a group that are in the same windows. It keeps each pane's partial results, with the ends of
    the next and the last window that it is in, and frees them when the last closes. Panes that have the same windows
    left become one, which makes a cumulating window's past a single row.
    """

    def __init__(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        keys: Sequence[str],
        calls: Sequence[AggregateCall],
        time: str,
        watermark_lag: WatermarkLag,
        windows: Windows,
        start: str | None,
        end: str | None,
        stamp: str | None,
        labels: Mapping[str, str],
    ) -> None:
        self._keys = list(keys)
        self._accumulators = Accumulators(calls, schema, updating=False)
        self._time = time
        self._time_type = schema[time]
        self._windows = windows
        self._calls = calls
        self._made = [*(call.output for call in calls), *filter(None, (start, end, stamp))]
        self._bounds = WindowBounds(start, end, stamp)
        self._labels = labels
        if windows.zone is not None:
            watermark_lag = replace(watermark_lag, lag_us=0, zone=windows.zone, instant_lag_us=watermark_lag.lag_us)
        self._ends = replace(watermark_lag, lag_us=watermark_lag.lag_us - 1)
        """The watermark lag of the windows' ends."""

    def open(self, state: StateScope) -> None:
        self._panes = state.collection("panes", [*self._keys, _LAST_END], SortKey(_NEXT_END), order_first=True)
        self._latest_end = state.value("latest_end", NO_WATERMARK)

    def required_distribution(self) -> Distribution:
        sorts_by = [key.column for call in self._calls for key in call.order]
        return Distribution(keys=[self._keys], made=self._made, sorts_by=sorts_by, local_aggregate=self._combine)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        times = self._windows.local(batch[self._time])
        next_end, last_end = self._windows.first_end(times), self._windows.last_end(times)
        batch = batch.hstack([pl.Series(_NEXT_END, next_end), pl.Series(_LAST_END, last_end)])
        batch = where(batch, next_end <= last_end)
        self._latest_end.set(int(batch[_LAST_END].to_numpy().max(initial=self._latest_end.get())))
        self._store(batch, self._accumulators.lift_unless_combined(GroupedRows(batch)))
        return None

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        threshold = self._ends.threshold(watermark_us, step.now_us)
        found = self._panes.before(threshold, first=step.piece_rows)
        if not len(found):
            return None
        if step.piece_rows and (stop := self._end_of_piece(found.rows, threshold, step.piece_rows)) is not None:
            threshold, step.has_more = stop, True
            found = self._panes.before(threshold)
        self._panes.delete(found)
        panes, step_us = found.rows, self._windows.step_us
        next_end, last_end = panes[_NEXT_END].to_numpy(), panes[_LAST_END].to_numpy()
        until = self._last_due_end(next_end, last_end, threshold)
        if len(unfinished := np.flatnonzero(until < last_end)):
            left = gather(panes, unfinished)
            left.replace_column(left.get_column_index(_NEXT_END), pl.Series(_NEXT_END, until[unfinished] + step_us))
            self._store(left, self._accumulators.read(left))
        return self._write(panes, next_end, until, step)

    def wake_at_us(self) -> int | None:
        return self._ends.wake_at_us(self._panes.lowest()) if self._ends.processing_time else None

    def latest_timer_us(self) -> int | None:
        return None if self._panes.lowest() is None else self._ends.latest_timer_us(self._latest_end.get())

    def _last_due_end(self, next_end: Indices, last_end: Indices, threshold: int) -> Indices:
        step_us = self._windows.step_us
        return next_end + (np.minimum(last_end, threshold - 1) - next_end) // step_us * step_us

    def _end_of_piece(self, panes: pl.DataFrame, threshold: int, max_rows: int) -> int | None:
        """A threshold that closes about `max_rows` windows, given the first panes that are due. None if all fit."""
        step_us, next_end = self._windows.step_us, panes[_NEXT_END].to_numpy()
        stop = int(next_end[-1]) + 1 if panes.height >= max_rows else None
        until = self._last_due_end(next_end, panes[_LAST_END].to_numpy(), threshold if stop is None else stop)
        if ((until - next_end) // step_us + 1).sum() <= max_rows:
            return stop
        _, _, until, brings_from = self._by_group(panes, next_end, until)

        def windows_until(end: int) -> int:
            return int(((np.minimum(until, end) - brings_from) // step_us + 1).clip(0).sum())

        ends = range(int(next_end[0]), int(until.max()) + 1, step_us)
        fitting = bisect_right(ends, max_rows, key=windows_until)
        return stop if fitting == len(ends) else ends[max(fitting - 1, 0)] + 1

    def _by_group(
        self, panes: pl.DataFrame, next_end: Indices, until: Indices
    ) -> tuple[pl.DataFrame, Indices, Indices, Indices]:
        """The arguments, sorted so that a window's panes stand together, and the first window that each pane begins."""
        ids = GroupIndex.by(panes, self._keys).ids
        order = sort_indices(panes, [SortKey(_NEXT_END), SortKey(_LAST_END)], ids)
        next_end, until = next_end[order], until[order]
        after_previous = np.maximum(next_end, np.roll(until, 1) + self._windows.step_us)
        return gather(panes, order), next_end, until, np.where(starts_of_runs(ids[order]), next_end, after_previous)

    def _combine(self, batch: pl.DataFrame) -> pl.DataFrame:
        """A row for each pane, with the time of its first."""
        times = self._windows.local(batch[self._time])
        ends = self._windows.first_end(times), self._windows.last_end(times)
        groups = GroupIndex.of([*project(batch, self._keys), *ends], batch.height)
        panes = gather(project(batch, list(dict.fromkeys([*self._keys, self._time]))), groups.first)
        return panes.hstack(self._accumulators.combined(GroupedRows(batch), groups))

    def _store(self, rows: pl.DataFrame, partials: Columns) -> None:
        names = [*self._keys, _LAST_END, _NEXT_END]
        groups = GroupIndex.by(rows, names)
        panes = gather(project(rows, names), groups.first)
        found = self._panes.find(panes)
        self._panes.delete(found)
        self._panes.insert(panes.hstack(to_series(self._accumulators.add(found.rows, found.probe, partials, groups))))

    def _write(self, panes: pl.DataFrame, next_end: Indices, until: Indices, step: Step) -> pl.DataFrame:
        """Write the windows from each pane's `next_end` to its `until`."""
        step_us = self._windows.step_us
        panes, next_end, until, brings_from = self._by_group(panes, next_end, until)
        # The first of a window's panes brings it in; `joins_at` finds the last.
        brought = (until - brings_from) // step_us + 1
        first_pane, nth = spread(brought)
        joins_at = np.cumsum(brought) - brought - (brings_from - next_end) // step_us
        after_last_pane = np.cumsum(np.bincount(joins_at, minlength=len(nth)))
        ends = brings_from[first_pane] + nth * step_us
        by_end = stable_order(ends)
        first_pane, after_last_pane = first_pane[by_end], after_last_pane[by_end]
        merged = self._accumulators.merge_ranges(self._accumulators.read(panes), first_pane, after_last_pane)
        answers = self._accumulators.finish(merged)
        columns = self._bounds.of_windows(ends[by_end], self._windows, self._time_type)
        rows = gather(project(panes, self._keys), first_pane).hstack([*answers.columns, *columns])
        return reject_overflows(rows, answers.overflows, self._labels, step)
