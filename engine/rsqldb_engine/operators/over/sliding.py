"""Aggregates over a frame that slides along rows as they are appended, at a cost that does not follow its length.

A partition's stored rows are a queue made of two stacks. Each row has its own partial result and a *link*: in the
front stack, the merge from the row to that stack's end; in the back stack, the merge from that stack's start to the
row. So two links stand for all the rows that stay in the frame during a step. Once the front stack has left the frame,
all rows are read and become the front, which happens to a row once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, physical, project, stack
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.time import NO_WATERMARK
from rsqldb_engine.operators.aggregates.accumulators import (
    Accumulators,
    AggResults,
    Columns,
    concat,
    select_rows,
    to_series,
)
from rsqldb_engine.operators.aggregates.partials import GroupedRows
from rsqldb_engine.operators.common.frames import places_within, starts_of_runs
from rsqldb_engine.operators.common.groups import GroupIndex, order_by, sort_indices
from rsqldb_engine.operators.over.calls import ALL_ROWS, Frame, OverCall
from rsqldb_engine.operators.over.layout import FrameLayout
from rsqldb_engine.operators.over.sorted_ranges import Arrangement
from rsqldb_engine.state.probe_result import ProbeResult
from rsqldb_engine.state.scope import StateScope

_AT = "_at"
"""Int64: a row's time or, for a frame of rows, its number in the partition."""
_FRONT = "_front"
_LINK = "_link"

_FEW_ROWS = 64
"""A frame of no more rows than these is cheaper to read whole."""


@dataclass(frozen=True)
class _Queues:
    """What a step sees of its partitions, one after another: rows, links in place of many rows, and new rows."""

    values: Columns
    owners: Indices
    at: Indices
    added: Mask
    in_back: Mask
    staying: Mask
    """It is in the frame of its partition's last row."""
    turning: Mask
    """Its partition has been read whole, and gets a new front."""


def slides(call: OverCall) -> bool:
    frame, aggregate = call.frame, call.aggregate
    if aggregate is None or not aggregate.combinable or frame.start is None or frame.end != 0:
        return False
    return frame.start < (-_FEW_ROWS if frame.unit == "rows" else 0)


class Sliding:
    """Computes the calls that `slides` accepts and that share one frame."""

    def __init__(
        self,
        state: StateScope,
        name: str,
        schema: Mapping[str, pl.DataType],
        arrangement: Arrangement,
        calls: Sequence[OverCall],
        ttl_us: int | None,
    ) -> None:
        frame = calls[0].frame
        assert frame.start is not None
        self._by_time = frame.unit == "range"
        self._length = int(min(-frame.start, 2**61 if self._by_time else ALL_ROWS))
        self._arrangement = arrangement
        aggregates = [call.aggregate for call in calls if call.aggregate is not None]
        self._own = Accumulators(aggregates, schema, updating=False)
        self._links = Accumulators(aggregates, schema, updating=False, prefix=_LINK)
        keys = {key: schema[key] for key in arrangement.partition}
        stored = {**keys, _AT: pl.Int64(), _FRONT: pl.Boolean(), **self._own.schema, **self._links.schema}
        self._rows = state.collection(name, arrangement.partition, SortKey(_AT), schema=stored, ttl_us=ttl_us)

    def take(self, rows: pl.DataFrame) -> AggResults:
        """The answers, in the order of `rows`."""
        partitions = GroupIndex.by(rows, self._arrangement.partition)
        keys = gather(project(rows, self._arrangement.partition), partitions.first)
        order = sort_indices(rows, self._arrangement.total_order, partitions.ids)
        queues = self._queues(keys, gather(rows, order), partitions.ids[order])
        self._store(keys, queues)
        layout = FrameLayout(pl.Series(_AT, queues.at).to_frame(), queues.owners, [SortKey(_AT)])
        starts, ends = layout.frames(Frame("range", -self._length, 0))
        wanted = np.empty_like(order)
        wanted[order] = np.flatnonzero(queues.added)
        return self._own.finish(self._own.merge_ranges(queues.values, starts[wanted], ends[wanted]))

    def advance(self, threshold: int) -> None:
        """Free the partitions that have gone quiet."""
        if self._by_time:
            self._rows.expire(_AT, threshold - self._length)

    def _queues(self, keys: pl.DataFrame, rows: pl.DataFrame, ids: Indices) -> _Queues:
        """Line up sorted new rows behind the stored ones. Those that leave or will be stored anew are deleted."""
        newest = _one_each(self._rows.find(keys, last=1), last=True)
        at = self._positions(rows, ids, newest, keys.height)
        stays_from = GroupIndex(ids, keys.height).reduce(np.maximum, at, NO_WATERMARK) - self._length
        whole, linked, turning = self._read(keys, stays_from, newest)
        for found in whole:
            self._rows.delete(found)
        singles, links = (stack([found.rows for found in some]) for some in (whole, linked))
        as_own = dict(zip(self._own.schema, self._links.read(links).values(), strict=True))
        values = concat([self._own.read(singles), as_own, self._own.lift(GroupedRows(rows))])
        owners = np.concatenate([*(found.probe for found in (*whole, *linked)), ids])
        at = np.concatenate([singles[_AT].to_numpy(), links[_AT].to_numpy(), at])
        sources, stored = order_by([owners]), singles.height + links.height
        owners, at = owners[sources], at[sources]
        in_back = sources >= stored - len(linked[-1])
        staying = at >= stays_from[owners]
        return _Queues(select_rows(values, sources), owners, at, sources >= stored, in_back, staying, turning[owners])

    def _store(self, keys: pl.DataFrame, queues: _Queues) -> None:
        (kept,) = np.where(queues.turning, queues.staying, queues.added).nonzero()
        owners, front = queues.owners[kept], queues.turning[kept]
        ends = np.cumsum(np.bincount(queues.owners))[owners]
        back_starts = ends - np.bincount(queues.owners[queues.in_back])[owners]
        links = self._own.merge_ranges(
            queues.values, np.where(front, kept, back_starts), np.where(front, ends, kept + 1)
        )
        columns: Columns = {_AT: queues.at[kept], _FRONT: front, **select_rows(queues.values, kept)}
        columns.update(zip(self._links.schema, links.values(), strict=True))
        self._rows.insert(gather(keys, owners).hstack(to_series(columns)))

    def _positions(self, rows: pl.DataFrame, ids: Indices, newest: ProbeResult, count: int) -> Indices:
        if self._by_time:
            return physical(rows[self._arrangement.order[0].column])
        following = np.zeros(count, np.int64)
        following[newest.probe] = newest.rows[_AT].to_numpy() + 1
        return following[ids] + places_within(ids)

    def _read(
        self, keys: pl.DataFrame, stays_from: Indices, newest: ProbeResult
    ) -> tuple[list[ProbeResult], list[ProbeResult], Mask]:
        """The rows that count for themselves, those whose links count, and the partitions that get a new front."""
        leaving = self._rows.find(keys, high=pl.Series(stays_from - 1))
        oldest = _one_each(self._rows.find(keys, low=pl.Series(stays_from), first=1), last=False)
        in_front = oldest.rows[_FRONT].to_numpy()
        turning = np.ones(keys.height, np.bool_)
        turning[oldest.probe[in_front]] = False
        unlinked = oldest.probe[~in_front]
        staying = self._rows.find(gather(keys, unlinked), low=pl.Series(stays_from[unlinked]))
        back = newest.filter(~turning[newest.probe] & ~newest.rows[_FRONT].to_numpy())
        return [leaving, replace(staying, probe=unlinked[staying.probe])], [oldest.filter(in_front), back], turning


def _one_each(found: ProbeResult, *, last: bool) -> ProbeResult:
    """The first or last of the rows that tie for a probe."""
    firsts = starts_of_runs(found.probe)
    return found.filter(np.roll(firsts, -1) if last else firsts)
