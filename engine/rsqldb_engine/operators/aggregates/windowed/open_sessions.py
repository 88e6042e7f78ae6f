"""The state of the session windows that have not closed, indexed by key and by end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.time import WatermarkLag
from rsqldb_engine.core.windows import WindowBounds
from rsqldb_engine.operators.common.frames import starts_of_runs
from rsqldb_engine.operators.common.groups import GroupIndex, order_by
from rsqldb_engine.state.scope import StateScope

START = "_start"
END = "_end"
"""Int64: a session's first time, and its last time plus the gap. Sessions that touch are one."""


@dataclass(frozen=True)
class MergedSessions:
    """Spans of time, merged where they touch."""

    groups: GroupIndex
    """The session that each span is in."""
    sessions: pl.DataFrame
    """The keys, `START` and `END` of each."""


def merge_spans(keys: pl.DataFrame, starts: Indices, ends: Indices) -> MergedSessions:
    owners = GroupIndex.by(keys, keys.columns).ids
    order = order_by([owners, starts])
    # With its ends sorted too, an owner's spans part exactly where a start is after the end before it.
    same_lengths = (ends - starts == ends[:1] - starts[:1]).all()
    sorted_ends = ends[order] if same_lengths else ends[order_by([owners, ends])]
    begins = starts_of_runs(owners[order])
    begins[1:] |= starts[order[1:]] > sorted_ends[:-1]
    ids = np.empty(len(order), np.int64)
    ids[order] = np.cumsum(begins) - 1
    first, last = order[begins], np.roll(begins, -1)
    sessions = gather(keys, first).hstack([pl.Series(START, starts[first]), pl.Series(END, sorted_ends[last])])
    return MergedSessions(GroupIndex(ids, len(first)), sessions)


def bounds_of(
    sessions: pl.DataFrame, bounds: WindowBounds, zone: str | None, time_type: pl.DataType
) -> list[pl.Series]:
    return bounds.of_sessions(sessions[START].to_numpy(), sessions[END].to_numpy(), zone, time_type)


class OpenSessions:
    """Keeps a row for each session, with any further columns, and a timer for its end if it can close."""

    def __init__(
        self,
        state: StateScope,
        keys: Sequence[str],
        schema: Mapping[str, pl.DataType],
        watermark_lag: WatermarkLag | None,
    ) -> None:
        """`schema` has the keys, then the further columns."""
        self._keys = list(keys)
        self._watermark_lag = watermark_lag
        bounded = {**{key: schema[key] for key in keys}, START: pl.Int64(), END: pl.Int64()}
        self._sessions = state.collection("sessions", keys, SortKey(END), schema={**bounded, **schema})
        self._timers = state.collection("timers", keys, SortKey(END), order_first=True)

    def remove_touching(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Take out the sessions that touch any of some spans, which do not touch each other."""
        within = self._sessions.find(spans, low=spans[START], high=spans[END])
        beyond = self._sessions.find(spans, low=spans[END] + 1, first=1)
        beyond = beyond.filter(beyond.rows[START].to_numpy() <= spans[END].to_numpy()[beyond.probe])
        addresses = np.concatenate([within.addresses, beyond.addresses])
        sessions = gather(within.rows.vstack(beyond.rows), GroupIndex.of([addresses], len(addresses)).first)
        self._sessions.delete(within)
        self._sessions.delete(beyond)
        if self._watermark_lag is not None:
            self._timers.delete(self._timers.find(sessions))
        return sessions

    def insert(self, sessions: pl.DataFrame) -> None:
        self._sessions.insert(sessions)
        if self._watermark_lag is not None:
            self._timers.insert(project(sessions, [*self._keys, END]))

    def remove_closed(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        """Take out the sessions that no row can join any more, the earliest end first."""
        if self._watermark_lag is None:
            return None
        due = self._timers.before(self._watermark_lag.threshold(watermark_us, step.now_us), first=step.piece_rows)
        step.note_closed(len(due))
        if not len(due):
            return None
        closed = self._sessions.find(due.rows, at=due.rows[END])
        self._timers.delete(due)
        self._sessions.delete(closed)
        return closed.rows

    def wake_at_us(self) -> int | None:
        if self._watermark_lag is None or not self._watermark_lag.processing_time:
            return None
        return self._watermark_lag.wake_at_us(self._timers.lowest())

    def latest_timer_us(self) -> int | None:
        return None if self._watermark_lag is None else self._watermark_lag.latest_timer_us(self._timers.highest())
