"""Computes window functions over sorted rows, which may be a stretch from the middle of each partition."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from rsqldb_engine.operators.aggregates.accumulators import Accumulators, Columns, concat, select_rows
from rsqldb_engine.operators.aggregates.functions import Answer
from rsqldb_engine.operators.aggregates.groups import Groups, spread, take_or_null
from rsqldb_engine.operators.aggregates.partials import Argument, Rows, as_array
from rsqldb_engine.operators.over.calls import OverCall
from rsqldb_engine.operators.over.layout import Layout
from rsqldb_engine.state.arrays import Indices, stable_order

_PAIRS_AT_ONCE = 1_000_000
"""Bounds the memory in which the members of frames are listed."""


class WindowFunction:
    """One call. If it `resumes`, it also makes the running values that each row is stored with."""

    def __init__(self, call: OverCall, schema: Mapping[str, pl.DataType], prefix: str) -> None:
        self.call = call
        self.running_schema: Mapping[str, pl.DataType] = {}
        self._accumulators = None
        self._distinct = False
        if (aggregate := call.aggregate) is not None:
            self._accumulators = Accumulators([aggregate], schema, updating=False, prefix=prefix)
            self._distinct = aggregate.once_each
            self._takes_nulls = aggregate.takes_nulls
        if call.resumes:
            self.running_schema = {prefix: pl.Int64()} if self._accumulators is None else self._accumulators.schema

    def compute(self, layout: Layout, seeds: pl.DataFrame, seeded: Indices) -> tuple[Answer, Columns]:
        """The answers and running values. The rows at `seeded` begin their stretch, and are stored as `seeds`."""
        accumulators = self._accumulators
        if accumulators is None:
            if self.call.resumes:
                return self._rank(layout, seeds, seeded)
            return Answer(WINDOW_FUNCTIONS[self.call.function](self.call, layout).cast(self.call.dtype)), {}
        running: Columns = {}
        if self._distinct:
            merged = self._merge_distinct(accumulators, layout)
        elif self.call.resumes:
            merged, running = self._merge_from_start(accumulators, layout, seeds, seeded)
        else:
            merged = accumulators.merge_ranges(accumulators.lift(Rows(layout.rows)), *layout.frames(self.call.frame))
        answers = accumulators.finish(merged)
        return Answer(answers.columns[0], answers.overflows.get(self.call.output)), running

    def _rank(self, layout: Layout, seeds: pl.DataFrame, seeded: Indices) -> tuple[Answer, Columns]:
        (name,) = self.running_schema
        first = layout.partition[0]
        counts = np.cumsum(layout.begins_peers) if self.call.function == "dense_rank" else layout.places
        initial = np.ones(len(first), np.int64)
        initial[seeded] = as_array(seeds[name])
        running = counts - counts[first] + initial[first]
        ranks = running[layout.peers[0]] if self.call.function == "rank" else running
        return Answer(pl.Series(ranks).cast(self.call.dtype)), {name: running}

    def _merge_from_start(
        self, accumulators: Accumulators, layout: Layout, seeds: pl.DataFrame, seeded: Indices
    ) -> tuple[Columns, Columns]:
        count = len(layout.places)
        sources = layout.places.copy()
        sources[seeded] = count + np.arange(len(seeded))
        lifted = select_rows(concat([accumulators.lift(Rows(layout.rows)), accumulators.read(seeds)]), sources)
        running = accumulators.accumulate(lifted, layout.partition[0])
        starts, ends = layout.frames(self.call.frame)
        if (ends > starts).all():
            return select_rows(running, ends - 1), running
        return accumulators.merge_ranges(running, np.maximum(ends - 1, starts), ends), running

    def _merge_distinct(self, accumulators: Accumulators, layout: Layout) -> Columns:
        """A row counts in a frame if no equal value stands before it there."""
        assert self.call.argument is not None
        values = layout.rows[self.call.argument]
        counted = Rows(layout.rows).weights(
            Argument(self.call.argument, values.dtype, self.call.filter, self._takes_nulls)
        )
        ids = Groups.of([values, counted], len(values)).ids
        order = stable_order(ids)
        previous = np.full(len(ids), -1)
        previous[order[1:]] = np.where(ids[order[1:]] == ids[order[:-1]], order[:-1], -1)
        starts, ends = layout.frames(self.call.frame)
        if self.call.frame.start is None or not len(starts):
            firsts = Rows(layout.rows, (previous < starts).astype(np.int64))
            return accumulators.merge_ranges(accumulators.lift(firsts), starts, ends)
        lifted, parts = accumulators.lift(Rows(layout.rows)), []
        for some in np.array_split(layout.places, (ends - starts).sum() // _PAIRS_AT_ONCE + 1):
            frames, nth = spread(ends[some] - starts[some])
            members = starts[some][frames] + nth
            first = previous[members] < members - nth
            parts.append(accumulators.merge(select_rows(lifted, members[first]), Groups(frames[first], len(some))))
        return concat(parts)


def _percent_rank(call: OverCall, layout: Layout) -> pl.Series:
    first, end = layout.partition
    return pl.Series((layout.peers[0] - first) / np.maximum(end - first - 1, 1))


def _cume_dist(call: OverCall, layout: Layout) -> pl.Series:
    first, end = layout.partition
    return pl.Series((layout.peers[1] - first) / (end - first))


def _ntile(call: OverCall, layout: Layout) -> pl.Series:
    first, end = layout.partition
    small, large_tiles = np.divmod(end - first, call.offset)
    place = layout.places - first
    in_large = place < large_tiles * (small + 1)
    return pl.Series(1 + np.where(in_large, place // (small + 1), (place - large_tiles) // np.maximum(small, 1)))


def _nth(call: OverCall, layout: Layout, starts: Indices, ends: Indices, nth: int) -> Indices:
    """Where each span's nth eligible row is, counting from 1, or back from -1; -1 where it has too few."""
    assert call.argument is not None
    argument = Argument(call.argument, layout.rows[call.argument].dtype, call.filter, not call.skip_nulls)
    eligible = Rows(layout.rows).weights(argument)
    before = np.append(0, np.cumsum(eligible))
    ranks = before[starts] + (nth - 1) if nth > 0 else before[ends] + nth
    inside = (ranks >= before[starts]) & (ranks < before[ends])
    return np.append(np.flatnonzero(eligible), -1)[np.where(inside, ranks, -1)]


def _nth_value(call: OverCall, layout: Layout) -> pl.Series:
    assert call.argument is not None
    return take_or_null(layout.rows[call.argument], _nth(call, layout, *layout.frames(call.frame), call.offset))


def _neighbour(call: OverCall, layout: Layout, *, direction: int) -> pl.Series:
    assert call.argument is not None
    shift, places, (first, end) = direction * call.offset, layout.places, layout.partition
    values = layout.rows[call.argument].cast(call.dtype)
    if shift == 0:
        return values
    sources = _nth(call, layout, places + 1, end, shift) if shift > 0 else _nth(call, layout, first, places, shift)
    if call.default is None:
        return take_or_null(values, sources)
    with_defaults = pl.concat([values, layout.rows[call.default].cast(call.dtype)])
    return with_defaults.gather(np.where(sources < 0, len(places) + places, sources))


WINDOW_FUNCTIONS: Mapping[str, Callable[[OverCall, Layout], pl.Series]] = {
    "percent_rank": _percent_rank,
    "cume_dist": _cume_dist,
    "ntile": _ntile,
    "nth_value": _nth_value,
    "lag": partial(_neighbour, direction=-1),
    "lead": partial(_neighbour, direction=1),
}
"""Those that are neither aggregates nor ranks."""
