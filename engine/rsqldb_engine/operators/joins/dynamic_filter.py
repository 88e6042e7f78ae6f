"""The dynamic filter: a comparison of each row with one value that changes, such as a scalar subquery's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, project
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import Step
from rsqldb_engine.operators.common.frames import integers, one_batch, repeated, uncancelled, weights_of, where
from rsqldb_engine.operators.common.multiset import COPIES, MultisetState
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope


@dataclass(kw_only=True, eq=False)
class DynamicFilter(Operator):
    """Gives the rows of its first input whose `column` lies above or below the `bound` in its second input's one row.

    It keeps all the rows, ordered by that column. When the bound moves, it reads only those that it has passed.
    """

    schema: Mapping[str, pl.DataType]
    column: str
    bound: str
    passes_above: bool
    condition: CompiledExpressions
    """The comparison of the two columns, which cannot fail."""
    outputs: Sequence[str]

    def open(self, state: StateScope) -> None:
        dtype = self.schema[self.column]
        self._rows = MultisetState(state, "rows", self.schema, [self.column])
        self._values = MultisetState(state, "values", {self.column: dtype}, (), order=SortKey(self.column))
        self._bound = state.collection("bound", (), schema={self.bound: dtype})

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[(), ()], inputs=[self.schema, [self.bound]], keeps_order=False)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        rows, bounds = batches
        rows = pl.DataFrame(schema=self.schema) if rows is None else rows
        if rows.get_column(self.column).has_nulls():
            rows = rows.filter(rows.get_column(self.column).is_not_null())
        stored = self._bound.find(pl.DataFrame(height=1))
        old = new = stored.rows.get_column(self.bound)
        if bounds is not None:
            new = where(bounds, weights_of(bounds) > 0).get_column(self.bound).drop_nulls()
            self._bound.delete(stored)
            self._bound.insert(new.to_frame())
        is_added = weights_of(rows) > 0
        removed = self._apply(where(rows, ~is_added), -1, old, step)
        passed = None if old.equals(new) else self._passed(old, new, step)
        changes = one_batch([removed, passed, self._apply(where(rows, is_added), 1, new, step)])
        return None if changes is None else where(changes, uncancelled(changes))

    def _apply(self, rows: pl.DataFrame, weight: int, bound: pl.Series, step: Step) -> pl.DataFrame | None:
        if not rows.height:
            return None
        change = self._rows.plan(rows, np.full(rows.height, weight))
        self._rows.write(change)
        copies = change.after - change.before
        self._values.write(self._values.plan(change.rows, copies))
        return self._output(change.rows, copies * self._holds(change.rows, bound, step))

    def _passed(self, old: pl.Series, new: pl.Series, step: Step) -> pl.DataFrame:
        """The changes from moving the bound. With no bound, no row passes."""
        ends = pl.concat([old, new]).sort()
        low = ends.head(1) if len(ends) == 2 or self.passes_above else None
        high = ends.tail(1) if len(ends) == 2 or not self.passes_above else None
        found = self._rows.entries.find(self._values.entries.find(pl.DataFrame(height=1), low=low, high=high).rows).rows
        signs = self._holds(found, new, step).astype(np.int64) - self._holds(found, old, step)
        return self._output(found, signs * integers(found, COPIES))

    def _holds(self, rows: pl.DataFrame, bound: pl.Series, step: Step) -> Mask:
        if not len(bound) or not rows.height:
            return np.zeros(rows.height, np.bool_)
        pairs = project(rows, [self.column]).hstack([bound.new_from_index(0, rows.height)])
        return evaluate(self.condition, pairs, step).verdict().to_numpy()

    def _output(self, rows: pl.DataFrame, copies: Indices) -> pl.DataFrame:
        return repeated(project(rows, self.outputs), copies, updating=True)
