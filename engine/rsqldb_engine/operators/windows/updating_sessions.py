"""Aggregates over the session windows of an updating input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, physical, project, stack
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.windows import WindowBounds
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.grouped import Aggregate
from rsqldb_engine.operators.aggregates.windowed.open_sessions import (
    END,
    START,
    MergedSessions,
    OpenSessions,
    merge_spans,
)
from rsqldb_engine.operators.common.frames import (
    integers,
    one_batch,
    repeated,
    starts_of_runs,
    uncancelled,
    weighted,
    weights_of,
    where,
    with_column,
)
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.common.multiset import COPIES, MultisetState
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

_ID = "_session"
_FIRST, _LAST = "_first_time", "_last_time"


class UpdatingSessionAggregate(Operator):
    """Writes each change to the keys, the answers and the bounds of a session. Sessions never close.

    Rows are grouped by a session's id, which stays as its bounds move. Only where sessions merge or split do rows move
    to another id: those of the shorter side. It keeps every row until it is retracted.
    """

    def __init__(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        keys: Sequence[str],
        calls: Sequence[AggregateCall],
        time: str,
        gap_us: int,
        zone: str | None,
        start: str | None,
        end: str | None,
        stamp: str | None,
        labels: Mapping[str, str],
    ) -> None:
        self._schema = schema
        self._keys = list(keys)
        self._time = time
        self._gap_us = gap_us
        self._answers = [call.output for call in calls]
        self._made = [*self._answers, *filter(None, (start, end, stamp))]
        self._bounds = partial(WindowBounds(start, end, stamp).of_sessions, zone=zone, time_type=schema[time])
        edges = [
            AggregateCall(function=function, argument=time, output=output, dtype=schema[time])
            for function, output in (("min", _FIRST), ("max", _LAST))
        ]
        self._aggregate = Aggregate(
            schema={**schema, _ID: pl.Int64()},
            keys=[*keys, _ID],
            calls=[*calls, *edges],
            updating=True,
            closing=None,
            ttl_us=None,
            labels=labels,
        )

    def open(self, state: StateScope) -> None:
        self._aggregate.open(state)
        self._rows = MultisetState(state, "rows", self._schema, self._keys, order=SortKey(self._time))
        stored = {**{key: self._schema[key] for key in self._keys}, _ID: pl.Int64()}
        self._sessions = OpenSessions(state, self._keys, stored, None)
        self._next_id = state.value("next_session", 0)

    def required_distribution(self) -> Distribution:
        return replace(self._aggregate.required_distribution(), keys=[self._keys], made=self._made)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        rows, is_added = project(batch, list(self._schema)), weights_of(batch) > 0
        added = where(rows, is_added)
        before = self._sessions.remove_touching(_merged(self._spans(rows)).sessions)
        removed = self._store(where(rows, ~is_added), -1)
        removed_from = self._sessions_holding(removed, before)
        fragments = self._fragments(before, removed_from, physical(removed.get_column(self._time)))
        after = _merged(stack([project(fragments, [*self._keys, START, END]), self._spans(added)]))
        of_fragments, of_added = np.split(after.groups.ids, [fragments.height])
        ids = self._ids(fragments, of_fragments, after.groups.count)
        self._sessions.insert(with_column(after.sessions, _ID, ids))

        moves = integers(fragments, _ID) != ids[of_fragments]
        moved, owners = self._rows_of(where(fragments, moves))
        self._store(added, 1)
        changes = one_batch(
            weighted(with_column(part, _ID, part_ids), weight)
            for part, part_ids, weight in (
                (removed, integers(before, _ID)[removed_from], -1),
                (moved, integers(fragments, _ID)[moves][owners], -1),
                (moved, ids[of_fragments][moves][owners], 1),
                (added, ids[of_added], 1),
            )
        )
        groups = None if changes is None else self._aggregate.process_batch([changes], step)
        if groups is None or not groups.height:
            return None
        bounds = self._bounds(integers(groups, _FIRST), integers(groups, _LAST) + self._gap_us)
        output = project(groups, [*self._keys, *self._answers]).hstack([*bounds, groups.get_column(WEIGHT)])
        return where(output, uncancelled(output))

    def _spans(self, rows: pl.DataFrame) -> pl.DataFrame:
        times = physical(rows.get_column(self._time))
        return project(rows, self._keys).hstack([pl.Series(START, times), pl.Series(END, times + self._gap_us)])

    def _store(self, rows: pl.DataFrame, weight: int) -> pl.DataFrame:
        """Add or remove rows, and return those that this was done for."""
        if not rows.height:
            return rows
        self._rows.write(change := self._rows.plan(rows, np.full(rows.height, weight)))
        return repeated(project(change.rows, rows.columns), change.after - change.before, updating=False)

    def _sessions_holding(self, rows: pl.DataFrame, sessions: pl.DataFrame) -> Indices:
        """For rows that were stored, the place of each one's session."""
        ids = _merged(stack([project(sessions, [*self._keys, START, END]), self._spans(rows)])).groups.ids
        places: Indices = ids[: sessions.height].argsort()[ids[sessions.height :]]
        return places

    def _fragments(self, sessions: pl.DataFrame, removed_from: Indices, removed_us: Indices) -> pl.DataFrame:
        """Cut sessions at each removed time. Between two cuts, the rows that are left still hang together."""
        if not len(removed_from):
            return sessions
        owners = np.concatenate([np.arange(sessions.height), removed_from])
        lows = np.concatenate([integers(sessions, START), removed_us])
        order = np.lexsort((lows, owners))
        owners, lows = owners[order], lows[order]
        is_last = np.roll(starts_of_runs(owners), -1)
        highs = np.where(is_last, integers(sessions, END)[owners] - self._gap_us, np.roll(lows, -1) - 1)
        is_real = lows <= highs
        stretches, low, high = gather(sessions, owners[is_real]), pl.Series(lows[is_real]), pl.Series(highs[is_real])
        edges = []
        for first, last in ((1, None), (None, 1)):
            found = self._rows.entries.find(stretches, columns=[self._time], low=low, high=high, first=first, last=last)
            found = found.filter(starts_of_runs(found.probe))
            edges.append(integers(found.rows, self._time))
        bounds = [pl.Series(START, edges[0]), pl.Series(END, edges[1] + self._gap_us)]
        return gather(project(stretches, [*self._keys, _ID]), found.probe).hstack(bounds)

    def _ids(self, fragments: pl.DataFrame, sessions: Indices, count: int) -> Indices:
        """An id is offered to the session with its longest fragment, and a session takes its longest offer."""
        first_id = self._next_id.get()
        self._next_id.set(first_id + count)
        ids, old = np.arange(first_id, first_id + count), integers(fragments, _ID)
        offers = (integers(fragments, START) - integers(fragments, END)).argsort(kind="stable")
        for chooser in (GroupIndex.by(fragments, [*self._keys, _ID]).ids, sessions):
            offers = offers[np.sort(np.unique(chooser[offers], return_index=True)[1])]
        ids[sessions[offers]] = old[offers]
        return ids

    def _rows_of(self, spans: pl.DataFrame) -> tuple[pl.DataFrame, Indices]:
        """The stored rows, each with the place of its span."""
        found = self._rows.entries.find(spans, low=spans[START], high=spans[END] - self._gap_us)
        each = np.arange(len(found)).repeat(integers(found.rows, COPIES))
        return gather(project(found.rows, list(self._schema)), each), found.probe[each]


def _merged(spans: pl.DataFrame) -> MergedSessions:
    keys = project(spans, [name for name in spans.columns if name not in (START, END)])
    return merge_spans(keys, integers(spans, START), integers(spans, END))
