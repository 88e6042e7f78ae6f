"""A filter whose condition follows the clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.batch import WEIGHT
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.step import REASON, Step
from rsqldb_engine.operators.clock.schedule import NEVER, ClockSchedule
from rsqldb_engine.operators.common.frames import (
    integers,
    one_batch,
    uncancelled,
    weighted,
    weights_of,
    where,
    with_column,
)
from rsqldb_engine.operators.common.groups import GroupIndex
from rsqldb_engine.operators.distribution import Distribution
from rsqldb_engine.operators.operator import Operator
from rsqldb_engine.state.scope import StateScope

_DUE = "_due"
_COPIES = "_copies"


@dataclass(kw_only=True, eq=False)
class TemporalFilter(Operator):
    """Passes the rows for which a condition holds at the step's time, and updates them as the clock moves.

    It keeps only the rows that can still change, each under the instant at which it next does. A step reads the rows
    that are due, retracts what they were just before that instant, and adds what they are now.
    """

    schema: Mapping[str, pl.DataType]
    updating: bool
    condition: CompiledExpressions | None
    outputs: CompiledExpressions | None
    """Further columns that follow the clock."""
    schedule: ClockSchedule
    labels: Mapping[str, str]

    def open(self, state: StateScope) -> None:
        stored = {**self.schema, _DUE: pl.Int64(), _COPIES: pl.Int64()}
        self._timers = state.collection("timers", list(self.schema), SortKey(_DUE), order_first=True, schema=stored)

    def required_distribution(self) -> Distribution:
        return Distribution(keys=[list(self.schema)], made=() if self.outputs is None else self.outputs.names)

    def process_batch(self, batches: Sequence[pl.DataFrame | None], step: Step) -> pl.DataFrame | None:
        (rows,) = batches
        assert rows is not None
        # Timers fire first, so that a retraction meets its row as it is at this step's time.
        fired = self._fire(step)
        rows, weights = project(rows, list(self.schema)), weights_of(rows)
        self._set_timers(rows, weights, step)
        return self._judge([*fired, self.schedule.at(weighted(rows, weights), np.full(rows.height, step.now_us))], step)

    def on_watermark(self, watermark_us: int, step: Step) -> pl.DataFrame | None:
        return self._judge(self._fire(step), step)

    def wake_at_us(self) -> int | None:
        return self._timers.lowest()

    def _fire(self, step: Step) -> list[pl.DataFrame]:
        """The rows that are due, as changes that each have the instant at which to judge them."""
        due = self._timers.before(step.now_us + 1)
        if not len(due):
            return []
        self._timers.delete(due)
        rows, copies = project(due.rows, list(self.schema)), integers(due.rows, _COPIES)
        self._set_timers(rows, copies, step)
        each = np.arange(rows.height).repeat(copies)
        rows = gather(rows, each)
        return [
            self.schedule.at(weighted(rows, -1), integers(due.rows, _DUE)[each] - 1),
            self.schedule.at(weighted(rows, 1), np.full(rows.height, step.now_us)),
        ]

    def _set_timers(self, rows: pl.DataFrame, copies: Indices, step: Step) -> None:
        """A retracted row finds its timer by the same computation that set it."""
        due_us = self.schedule.next_change_us(rows, step)
        if not (waits := due_us < NEVER).any():
            return
        rows, copies = where(with_column(rows, _DUE, due_us), waits), copies[waits]
        if self.updating:
            groups = GroupIndex.by(rows, list(self.schema))
            rows, copies = gather(rows, groups.first), np.bincount(groups.ids, copies).astype(np.int64)
            stored = self._timers.find(rows)
            np.add.at(copies, stored.probe, integers(stored.rows, _COPIES))
            self._timers.delete(stored)
        self._timers.insert(where(with_column(rows, _COPIES, copies), copies > 0))

    def _judge(self, changes: Sequence[pl.DataFrame], step: Step) -> pl.DataFrame | None:
        if (rows := one_batch(changes)) is None:
            return None
        failures = []
        if self.condition is not None:
            result = evaluate(self.condition, rows, step)
            rows = where(rows, result.verdict().to_numpy())
            failures.append(result.failures)
        if self.outputs is not None:
            result = evaluate(self.outputs, rows, step, list(self.schema))
            rows = result.outputs.hstack([rows.get_column(WEIGHT)])
            rows = rows if result.failed is None else rows.filter(~result.failed)
            failures.append(result.failures)
        if (failed := one_batch(failures)) is not None:
            step.reject(_net(project(failed, [*self.schema, REASON, WEIGHT])), pl.col(REASON), self.labels)
        return _net(project(rows, [*self.schema, *(self.outputs.names if self.outputs else ()), WEIGHT]))


def _net(changes: pl.DataFrame) -> pl.DataFrame:
    """Without the changes that cancel out, and with the retractions first."""
    changes = where(changes, uncancelled(changes))
    added = weights_of(changes) > 0
    return changes if added.all() else gather(changes, added.argsort(kind="stable"))
