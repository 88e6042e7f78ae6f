"""The accumulators of several aggregate calls, side by side in named columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, expand, require_room_for_copies
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.partials import Column, GroupedRows, State, as_array, as_series
from rsqldb_engine.operators.common.frames import starts_of_runs
from rsqldb_engine.operators.common.groups import GroupIndex, take_or_null

Columns = dict[str, Column]

COMBINED = "_combined"
"""A column that marks a batch of partial results."""

_NUMPY_TYPES = (pl.Int64, pl.Float64, pl.Boolean)
_MANY_ROWS = 4096
"""Copying more than these costs more than a further merge."""
_FEW_PER_RANGE = 6
"""Ranges no longer than this on average are merged member by member."""


@dataclass(frozen=True)
class AggResults:
    """The results of the calls for some groups."""

    columns: list[pl.Series]
    """One for each call. An answer that overflows is NULL."""
    overflows: dict[str, Mask]
    """Where they do, for each output that can."""


class Accumulators:
    """Computes calls from their partial results. It ignores `distinct`, and holds no data."""

    def __init__(
        self, calls: Sequence[AggregateCall], schema: Mapping[str, pl.DataType], *, updating: bool, prefix: str = "_a"
    ) -> None:
        self._calls = calls
        self._definitions = [
            call.define(pl.Null() if call.argument is None else schema[call.argument], updating=updating)
            for call in calls
        ]
        no_rows = GroupedRows(pl.DataFrame(schema=schema))
        partials = dict.fromkeys(partial for define in self._definitions for partial in define.partials)
        self._names = {
            partial: [f"{prefix}{place}_{part}" for part in range(len(partial.lift(no_rows)))]
            for place, partial in enumerate(partials)
        }
        self.schema = {name: as_series(column).dtype for name, column in self.lift(no_rows).items()}

    def lift(self, rows: GroupedRows) -> Columns:
        """The partial results of each row by itself."""
        return self._named(partial.lift(rows) for partial in self._names)

    def lift_unless_combined(self, rows: GroupedRows) -> Columns:
        """Rows that were combined before a shuffle are partial results already."""
        return self.read(rows.frame) if COMBINED in rows.frame else self.lift(rows)

    def combined(self, rows: GroupedRows, groups: GroupIndex) -> list[pl.Series]:
        marks = pl.Series(COMBINED, np.ones(groups.count, np.bool_))
        return [*to_series(self.merge(self.lift(rows), groups)), marks]

    def read(self, frame: pl.DataFrame) -> Columns:
        return {name: frame.get_column(name) for name in self.schema}

    def merge(self, columns: Columns, groups: GroupIndex) -> Columns:
        return self._named(partial.merge(_state(columns, names), groups) for partial, names in self._names.items())

    def add(self, stored: pl.DataFrame, stored_ids: Indices, columns: Columns, groups: GroupIndex) -> Columns:
        """Merge stored partial results, which belong to the groups `stored_ids`, with later ones."""
        if not len(stored_ids):
            return self.merge(columns, groups)
        if len(groups.ids) > _MANY_ROWS:
            columns, groups = self.merge(columns, groups), GroupIndex(np.arange(groups.count), groups.count)
        everyone = GroupIndex(np.concatenate([stored_ids, groups.ids]), groups.count)
        return self.merge(concat([self.read(stored), columns]), everyone)

    def merge_ranges(self, columns: Columns, starts: Indices, ends: Indices) -> Columns:
        """For each i, the merge of the partial results from `starts[i]` up to `ends[i]`."""
        distinct = starts_of_runs(starts) | starts_of_runs(ends)
        if not distinct.all():
            return select_rows(self.merge_ranges(columns, starts[distinct], ends[distinct]), np.cumsum(distinct) - 1)
        sizes = np.maximum(ends - starts, 0)
        if sizes.sum() > _FEW_PER_RANGE * len(sizes) + int(ends.max(initial=0)) + 1024:
            return self._merge_by_halves(columns, starts, starts + sizes)
        ranges, members = expand(starts, sizes)
        return self.merge(select_rows(columns, members), GroupIndex(ranges, len(starts)))

    def accumulate(self, columns: Columns, begins: Mask) -> Columns:
        """For each row, the merge from the start of its run through itself."""
        rows = np.arange(len(begins))
        starts = np.maximum.accumulate(rows * begins)
        if (rows - starts).sum() <= 2 * len(rows) + _MANY_ROWS:
            return self.merge_ranges(columns, starts, rows + 1)
        # Accumulate pairs. That serves the second of each pair; the first adds itself to the pair before.
        leads = (rows - starts) & 1 == 0
        pairs = np.cumsum(leads) - 1
        by_pair = self.accumulate(self.merge(columns, GroupIndex(pairs, int(pairs[-1]) + 1)), begins[leads])
        (later,), (leaders,) = (~begins).nonzero(), leads.nonzero()
        parts = concat([select_rows(by_pair, (pairs - leads)[later]), select_rows(columns, leaders)])
        return self.merge(parts, GroupIndex(np.concatenate([later, leaders]), len(rows)))

    def finish(self, columns: Columns) -> AggResults:
        outputs, overflows = [], {}
        for call, define in zip(self._calls, self._definitions, strict=True):
            answer = define.finish(*(_state(columns, self._names[partial]) for partial in define.partials))
            outputs.append(answer.values.cast(call.dtype).alias(call.output))
            if answer.overflowed is not None:
                overflows[call.output] = answer.overflowed
        return AggResults(outputs, overflows)

    def _merge_by_halves(self, columns: Columns, starts: Indices, ends: Indices) -> Columns:
        """A segment tree: a range takes at most one node from each end of each level. Nothing is ever subtracted."""
        left: list[tuple[Columns, Indices]] = []
        right: list[tuple[Columns, Indices]] = []
        height, count = len(next(iter(columns.values()), ())), len(starts)
        ranges = np.arange(count)
        for column in columns.values():
            if not _is_plain(column):  # Each range may take a copy of its first row, on one level or another.
                require_room_for_copies(as_series(column), starts[starts < ends])
        while (unfinished := starts < ends).any():
            ranges, starts, ends = ranges[unfinished], starts[unfinished], ends[unfinished]
            odd_start, odd_end = np.flatnonzero(starts & 1), np.flatnonzero(ends & 1)
            left.append((select_rows(columns, starts[odd_start]), ranges[odd_start]))
            right.append((select_rows(columns, ends[odd_end] - 1), ranges[odd_end]))
            columns = self.merge(columns, GroupIndex(np.arange(height) >> 1, (height + 1) >> 1))
            starts, ends, height = (starts + 1) >> 1, ends >> 1, (height + 1) >> 1
        nodes, owners = zip(*left, *reversed(right), strict=True)
        return self.merge(concat(nodes), GroupIndex(np.concatenate(owners), count))

    def _named(self, states: Iterator[State]) -> Columns:
        return {
            name: column
            for names, state in zip(self._names.values(), states, strict=True)
            for name, column in zip(names, state, strict=True)
        }


def select_rows(columns: Columns, indices: Indices) -> Columns:
    return {
        name: as_array(column).take(indices) if _is_plain(column) else take_or_null(as_series(column), indices)
        for name, column in columns.items()
    }


def concat(parts: Sequence[Columns]) -> Columns:
    def join(columns: list[Column]) -> Column:
        if all(map(_is_plain, columns)):
            return np.concatenate([as_array(column) for column in columns])
        return pl.concat([as_series(column) for column in columns], rechunk=True)

    return {name: join([part[name] for part in parts]) for name in parts[0]}


def to_series(columns: Columns) -> list[pl.Series]:
    return [as_series(column, name) for name, column in columns.items()]


def reject_overflows(
    rows: pl.DataFrame, overflows: Mapping[str, Mask], labels: Mapping[str, str], step: Step
) -> pl.DataFrame:
    """Reject the rows in which an answer overflowed, and return the others."""
    rejected = np.zeros(rows.height, np.bool_)
    for output, overflowed in overflows.items():
        if overflowed.any():
            shown = {name: label for name, label in labels.items() if name in rows}
            reason = f"overflow: {labels.get(output, 'a sum')} is too large for its type"
            step.reject(rows.filter(overflowed & ~rejected), reason, shown)
            rejected |= overflowed
    return rows.filter(~rejected) if rejected.any() else rows


def _is_plain(column: Column) -> bool:
    return isinstance(column, np.ndarray) or (type(column.dtype) in _NUMPY_TYPES and not column.has_nulls())


def _state(columns: Columns, names: Sequence[str]) -> State:
    return tuple(columns[name] for name in names)
