"""Gives each row the bounds of its session."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import gather, physical, project
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import WindowBounds
from rsqldb_engine.operators.aggregates.changes import apply_batch, as_changes
from rsqldb_engine.operators.aggregates.windowed.open_sessions import (
    END,
    START,
    MergedSessions,
    OpenSessions,
    bounds_of,
    merge_spans,
)
from rsqldb_engine.operators.common.groups import differs
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.probe_result import ProbeResult
from rsqldb_engine.state.scope import StateScope


class AssignSessions(Operator):
    """Writes each row with its session's bounds. Rows that are at most `gap_us` apart share a session.

    With a watermark lag and not `early`, a session's rows are written once, when it closes; otherwise the output is
    updating. It keeps the rows and the bounds of the open sessions, and frees them when the threshold passes a
    session's end. With no watermark lag, only removals free them.
    """

    def __init__(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        keys: Sequence[str],
        time: str,
        gap_us: int,
        watermark_lag: WatermarkLag | None,
        early: bool,
        updating: bool,
        zone: str | None,
        start: str | None,
        end: str | None,
        stamp: str | None,
    ) -> None:
        self._schema = schema
        self._keys = list(keys)
        self._time = time
        self._gap_us = gap_us
        self._watermark_lag = watermark_lag
        self._writes_at_once = early or watermark_lag is None
        self._input = [*schema, WEIGHT] if updating else list(schema)
        self._made = [name for name in (start, end, stamp) if name]
        self._bounds = partial(bounds_of, bounds=WindowBounds(start, end, stamp), zone=zone, time_type=schema[time])

    def open(self, state: StateScope) -> None:
        self._open = OpenSessions(
            state, self._keys, {key: self._schema[key] for key in self._keys}, self._watermark_lag
        )
        self._rows = state.collection("rows", self._keys, SortKey(self._time), schema=self._schema)

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[self._keys], made=self._made, keeps_order=not self._writes_at_once)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        batch = project(batch, self._input)
        fresh = self._sessions_of(batch).sessions
        before = self._open.remove_touching(fresh)
        if self._writes_at_once:
            return self._redraw(before, batch)
        spans = before.vstack(fresh)
        self._open.insert(
            merge_spans(project(spans, self._keys), spans[START].to_numpy(), spans[END].to_numpy()).sessions
        )
        self._rows.insert(batch)
        return None

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        closed = self._open.remove_closed(watermark_us, step)
        if closed is None:
            return None
        found = self._rows_in(closed)
        self._rows.delete(found)
        return None if self._writes_at_once else found.rows.hstack(self._bounds(gather(closed, found.probe)))

    def wake_at_us(self) -> int | None:
        return self._open.wake_at_us()

    def latest_timer_us(self) -> int | None:
        return self._open.latest_timer_us()

    def _redraw(self, before: pl.DataFrame, batch: pl.DataFrame) -> pl.DataFrame:
        """Divide the rows of the touched sessions afresh, since a removal may split one."""
        found = self._rows_in(before)
        removed, added = apply_batch(found.rows, batch)
        staying = np.flatnonzero(~removed)
        rows = gather(found.rows, staying).vstack(added)
        after = self._sessions_of(rows)
        self._rows.delete(found.filter(removed))
        self._rows.insert(added)
        self._open.insert(after.sessions)
        old = gather(project(before, [START, END]), found.probe)
        new = gather(project(after.sessions, [START, END]), after.groups.ids)
        (same,) = np.nonzero(~differs(gather(old, staying), new.head(len(staying)), len(staying)))
        both = found.rows.vstack(rows).hstack(self._bounds(old.vstack(new)))
        removals, additions = np.delete(np.arange(len(found)), staying[same]), np.delete(np.arange(rows.height), same)
        return as_changes(both, removals, len(found) + additions)

    def _sessions_of(self, rows: pl.DataFrame) -> MergedSessions:
        times = physical(rows[self._time])
        return merge_spans(project(rows, self._keys), times, times + self._gap_us)

    def _rows_in(self, sessions: pl.DataFrame) -> ProbeResult:
        return self._rows.find(sessions, low=sessions[START], high=sessions[END])
