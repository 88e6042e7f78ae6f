"""The `OVER` operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
import polars as pl

from rsqldb_engine.batch import WEIGHT
from rsqldb_engine.operators.aggregates.accumulators import reject_overflows, to_series
from rsqldb_engine.operators.aggregates.changes import apply_batch, unchanged, write_changes
from rsqldb_engine.operators.aggregates.groups import Groups, sort_indices
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.operators.over.calls import Context, Frame, OverCall
from rsqldb_engine.operators.over.functions import WindowFunction
from rsqldb_engine.operators.over.history import PLACE, History
from rsqldb_engine.operators.over.layout import Layout
from rsqldb_engine.ordering import SortKey
from rsqldb_engine.state.arrays import Indices, Mask, gather
from rsqldb_engine.state.probing import project
from rsqldb_engine.state.scope import StateScope
from rsqldb_engine.step import Step
from rsqldb_engine.time import END_OF_TIME, Horizon


@dataclass(frozen=True)
class _Stretches:
    """Stored rows and added ones, sorted together."""

    layout: Layout
    sources: Indices
    """Where each row is among the stored rows, followed by the added ones."""
    partitions: Indices


class Over(Operator):
    """Writes each row with the answers of window functions.

    With a horizon, a row waits until the threshold has passed it, and is written once. Of the rows that it has written
    it keeps those that later frames can reach; a frame that begins at the partition's start needs only a running value.

    Otherwise the output is updating. It keeps every row with its answers, until the row is removed or `ttl_us` after
    they last changed, and computes again only the rows that a change reaches.
    """

    def __init__(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        partition: Sequence[str],
        order: Sequence[SortKey],
        ties: Sequence[SortKey],
        calls: Sequence[OverCall],
        updating: bool,
        horizon: Horizon | None,
        ttl_us: int | None,
        labels: Mapping[str, str],
    ) -> None:
        self._schema = schema
        self._input = [*schema, WEIGHT] if updating else list(schema)
        self._partition = partition
        self._order = order
        self._total_order = [*order, *ties]
        self._horizon = horizon
        self._ttl_us = ttl_us
        self._labels = labels
        self._outputs = [call.output for call in calls]
        self._functions = [WindowFunction(call, schema, f"_running{place}_") for place, call in enumerate(calls)]
        self._context = reduce(or_, (call.context for call in calls), Context())
        # With no order, all rows are peers.
        by_ties = self._total_order and all(call.reach.unit == "rows" for call in calls)
        self._leading = self._total_order[0] if order or by_ties else None

    def open(self, state: StateScope) -> None:
        stored = {**self._schema, PLACE: pl.Float64()}
        for function in self._functions:
            stored |= function.running_schema
            if self._horizon is None:
                stored |= {function.call.output: function.call.dtype, _overflow(function.call.output): pl.Boolean()}
        self._history = History(state, stored, self._partition, self._leading, self._context, self._ttl_us)
        if self._horizon is not None:
            time = SortKey(self._order[0].column)
            self._waiting = state.collection("waiting", [], time, order_first=True, schema=self._schema)

    def take(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (batch,) = batches
        assert batch is not None
        batch = project(batch, self._input)
        if self._horizon is None:
            return self._update(batch, step)
        if self._horizon.processing_time:
            return self._append(batch, step)
        self._waiting.insert(batch)
        return None

    def advance(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        if self._horizon is None:
            return None
        threshold = self._horizon.threshold(watermark_us, step.now_us)
        due = self._waiting.before(threshold)
        self._waiting.delete(due)
        output = self._append(due.rows, step) if len(due) else None
        if not self._context.rows and not self._context.all_before and threshold < END_OF_TIME:
            self._history.rows.expire(self._order[0].column, threshold - int(self._context.distance))
        return output

    def open_until_us(self) -> int | None:
        return None if self._horizon is None else self._horizon.open_until_us(self._waiting.highest())

    def _append(self, rows: pl.DataFrame, step: Step) -> pl.DataFrame:
        """Write rows that follow all earlier ones of their partitions."""
        found = self._history.rows.find(gather(rows, Groups.by(rows, self._partition).first))
        sorted_rows = self._sort(found.rows, rows)
        layout, sources = sorted_rows.layout, sorted_rows.sources
        new = sources >= len(found)
        seeded = np.flatnonzero(layout.begins_partition & ~new)
        seeds = gather(found.rows, sources[seeded])
        needed = self._still_needed(layout)
        # The rows in their order of arrival, which is also by time.
        written = np.argsort(sources)[len(found) :]
        answers, overflows, kept = [], {}, [pl.Series(PLACE, self._history.places(layout.rows))]
        for function in self._functions:
            answer, running = function.compute(layout, seeds, seeded)
            answers.append(answer.values.alias(function.call.output))
            kept += to_series(running)
            if answer.overflowed is not None:
                overflows[function.call.output] = answer.overflowed[written]
        self._history.rows.delete(found.take(sources[~new & ~needed]))
        self._history.rows.insert(gather(layout.rows.hstack(kept), np.flatnonzero(new & needed)))
        return reject_overflows(rows.hstack(gather(pl.DataFrame(answers), written)), overflows, self._labels, step)

    def _still_needed(self, layout: Layout) -> Mask:
        """The rows that the frames of later rows can reach."""
        context, (_, end) = self._context, layout.partition
        if context.all_before:
            return np.ones(len(end), np.bool_)
        oldest = end
        if any(function.call.reach.unit == "range" for function in self._functions) and (
            context.distance or not context.rows
        ):
            oldest = layout.frames(Frame("range", -context.distance, 0))[0][end - 1]
        elif any(function.call.function in ("rank", "dense_rank") for function in self._functions):
            oldest = layout.peers[0][end - 1]
        return layout.places >= oldest - context.rows

    def _update(self, batch: pl.DataFrame, step: Step) -> pl.DataFrame:
        found = self._history.around(batch)
        removed, added = apply_batch(found.rows, batch)
        everyone = self._sort(found.rows, added)
        gone = np.append(removed, np.zeros(added.height, np.bool_))[everyone.sources]
        changed = gone | (everyone.sources >= len(found))
        staying = np.flatnonzero(~gone)
        layout, sources = everyone.layout, everyone.sources[staying]
        if gone.any():
            layout = Layout(gather(layout.rows, staying), everyone.partitions[staying], self._order)
        seeded = np.flatnonzero((everyone.layout.begins_partition & ~changed)[staying])
        seeds = gather(found.rows, sources[seeded])
        changes_before = np.append(0, np.cumsum(changed))
        columns, rewritten = [pl.Series(PLACE, self._history.places(layout.rows))], np.zeros(len(sources), np.bool_)
        for function in self._functions:
            starts, ends = everyone.layout.frames(function.call.reach)
            reached = (changes_before[ends] > changes_before[starts])[staying]
            rewritten |= reached
            # The others may lack their context here, and keep what they have.
            origins = np.where(reached, len(found) + layout.places, sources)
            computed = pl.DataFrame(_columns(function, layout, seeds, seeded))
            columns += gather(project(found.rows, computed.columns).vstack(computed), origins).get_columns()
        after, sources = gather(layout.rows.hstack(columns), np.flatnonzero(rewritten)), sources[rewritten]
        replaced = sources < len(found)
        self._history.rows.delete(found.take(np.append(np.flatnonzero(removed), sources[replaced])))
        self._history.rows.insert(after)
        both = found.rows.vstack(after)
        overflows = {output: both[_overflow(output)].to_numpy() for output in self._outputs}
        successors = np.flatnonzero(replaced)
        same = unchanged([both[name] for name in self._outputs], overflows, sources[replaced], len(found) + successors)
        removals = np.append(np.flatnonzero(removed), sources[replaced][~same])
        additions = len(found) + np.delete(np.arange(after.height), successors[same])
        rows = project(both, [*self._schema, *self._outputs])
        return write_changes(rows, overflows, removals, additions, self._labels, step)

    def _sort(self, stored: pl.DataFrame, added: pl.DataFrame) -> _Stretches:
        rows = project(stored, list(self._schema)).vstack(added)
        partitions = Groups.by(rows, self._partition).ids
        sources = sort_indices(rows, self._total_order, partitions)
        partitions = partitions[sources]
        return _Stretches(Layout(gather(rows, sources), partitions, self._order), sources, partitions)


def _columns(function: WindowFunction, layout: Layout, seeds: pl.DataFrame, seeded: Indices) -> list[pl.Series]:
    """What is stored of one function with each row."""
    answer, running = function.compute(layout, seeds, seeded)
    overflowed = np.zeros(len(layout.places), np.bool_) if answer.overflowed is None else answer.overflowed
    output = function.call.output
    return [*to_series(running), answer.values.alias(output), pl.Series(_overflow(output), overflowed)]


def _overflow(output: str) -> str:
    return f"_overflow_{output}"
