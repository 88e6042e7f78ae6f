"""Aggregates over session windows."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, physical, project
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import WindowBounds
from rsqldb_engine.operators.aggregates.accumulators import Accumulators, AggResults, reject_overflows, to_series
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.changes import unchanged, write_changes
from rsqldb_engine.operators.aggregates.partials import GroupedRows
from rsqldb_engine.operators.aggregates.windowed.open_sessions import END, START, OpenSessions, bounds_of, merge_spans
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope


class SessionAggregate(Operator):
    """Writes the keys, the answers and the bounds of each session: once when it closes or, if `early`, each change.

    It keeps the partial results of each open session, and no rows, until the threshold passes the session's end.
    """

    def __init__(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        keys: Sequence[str],
        calls: Sequence[AggregateCall],
        time: str,
        gap_us: int,
        watermark_lag: WatermarkLag | None,
        early: bool,
        zone: str | None,
        start: str | None,
        end: str | None,
        stamp: str | None,
        labels: Mapping[str, str],
    ) -> None:
        self._keys = list(keys)
        self._accumulators = Accumulators(calls, schema, updating=False)
        self._schema = {**{key: schema[key] for key in keys}, **self._accumulators.schema}
        self._time = time
        self._gap_us = gap_us
        self._watermark_lag = watermark_lag
        self._early = early or watermark_lag is None
        self._calls = calls
        self._made = [*(call.output for call in calls), *filter(None, (start, end, stamp))]
        self._bounds = partial(bounds_of, bounds=WindowBounds(start, end, stamp), zone=zone, time_type=schema[time])
        self._labels = labels

    def open(self, state: StateScope) -> None:
        self._open = OpenSessions(state, self._keys, self._schema, self._watermark_lag)

    def required_distribution(self) -> Distribution:
        sorts_by = [key.column for call in self._calls for key in call.order]
        return Distribution(keys=[self._keys], made=self._made, keeps_order=not self._early, sorts_by=sorts_by)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        times = physical(batch[self._time])
        fresh = merge_spans(project(batch, self._keys), times, times + self._gap_us)
        before = self._open.remove_touching(fresh.sessions)
        spans = project(before, fresh.sessions.columns).vstack(fresh.sessions)
        merged = merge_spans(project(spans, self._keys), spans[START].to_numpy(), spans[END].to_numpy())
        successors, of_fresh = np.split(merged.groups.ids, [before.height])
        groups = GroupIndex(of_fresh[fresh.groups.ids], merged.groups.count)
        partials = self._accumulators.add(before, successors, self._accumulators.lift(GroupedRows(batch)), groups)
        after = merged.sessions.hstack(to_series(partials))
        self._open.insert(after)
        return self._write_changes(before, after, successors, step) if self._early else None

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        closed = self._open.remove_closed(watermark_us, step)
        if closed is None or self._early:
            return None
        answers = self._answers(closed)
        return reject_overflows(
            project(closed, self._keys).hstack(answers.columns), answers.overflows, self._labels, step
        )

    def wake_at_us(self) -> int | None:
        return self._open.wake_at_us()

    def latest_timer_us(self) -> int | None:
        return self._open.latest_timer_us()

    def _answers(self, sessions: pl.DataFrame) -> AggResults:
        answers = self._accumulators.finish(self._accumulators.read(sessions))
        return AggResults([*answers.columns, *self._bounds(sessions)], answers.overflows)

    def _write_changes(
        self, before: pl.DataFrame, after: pl.DataFrame, successors: Indices, step: Step
    ) -> pl.DataFrame:
        both = before.vstack(after)
        answers = self._answers(both)
        same = unchanged(
            [*answers.columns, both[START], both[END]],
            answers.overflows,
            np.arange(before.height),
            before.height + successors,
        )
        added = before.height + np.delete(np.arange(after.height), successors[same])
        rows = project(both, self._keys).hstack(answers.columns)
        return write_changes(rows, answers.overflows, np.flatnonzero(~same), added, self._labels, step)
