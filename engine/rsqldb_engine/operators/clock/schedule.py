"""Finds the instant at which a row's comparisons with the clock next change.

It searches by evaluating the comparisons themselves at chosen instants. So no function needs an inverse, and a timer
cannot disagree with its condition by a rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, gather, project
from rsqldb_engine.core.batch import INSTANT
from rsqldb_engine.core.expressions import CompiledExpressions, evaluate
from rsqldb_engine.core.step import Step
from rsqldb_engine.core.zones import DAY_US, SECOND_US
from rsqldb_engine.operators.common.groups import GroupIndex

NEVER = 2**53 - 1
"""In the year 2255. No timer is set for then or later."""

_PROBES_PER_ROUND = 8192
"""An evaluation has a fixed cost, so a search for few rows tries many instants at once."""
_SETBACK_GRID_US = 900 * SECOND_US
"""Zones change their offsets, and days begin, on a quarter of an hour."""
_SETBACK_HORIZON_US = 400 * DAY_US


@dataclass(frozen=True)
class ClockComparison:
    """An inequality between a row and the clock. Between two setbacks, its value changes at most once."""

    holds: CompiledExpressions
    sides: CompiledExpressions | None
    """Both sides, if they are in microseconds. Their distance is nearly always the time that is left."""


class ClockSchedule:
    def __init__(
        self, clock: str, comparisons: Sequence[ClockComparison], irregular: CompiledExpressions | None
    ) -> None:
        """The formulas read the instant from the column `clock`. `irregular` has the parts that can be set back."""
        self._clock = clock
        self._comparisons = comparisons
        self._irregular = irregular
        self._setback_us = NEVER
        self._setback_known = range(0)

    def at(self, rows: pl.DataFrame, instants_us: Indices) -> pl.DataFrame:
        return pl.DataFrame([*rows, pl.Series(self._clock, instants_us).cast(INSTANT)])

    def next_change_us(self, rows: pl.DataFrame, step: Step) -> Indices:
        """For each row, the first instant after the step's at which it must be judged again, or `NEVER`."""
        setback_us = self._next_setback_us(step)
        changes_us = np.full(rows.height, NEVER)
        for comparison in self._comparisons:
            read = project(rows, [name for name in rows.columns if name in comparison.holds.reads] or rows.columns[:1])
            changes_us = np.minimum(changes_us, self._change_us(comparison, read, setback_us, step))
        return changes_us

    def _change_us(self, comparison: ClockComparison, rows: pl.DataFrame, setback_us: int, step: Step) -> Indices:
        now_us = np.full(rows.height, step.now_us)
        guesses_us = []
        if comparison.sides is not None:
            left, right = _integers(evaluate(comparison.sides, self.at(rows, now_us), step).outputs)
            guesses_us = [np.clip(now_us + np.abs(left - right) + by, now_us, setback_us - 1) for by in (-1, 0, 1)]
        ends_us = [setback_us - 1] if setback_us == NEVER else [setback_us - 1, setback_us, NEVER]
        instants_us = np.column_stack([now_us, *guesses_us, *(np.full(rows.height, end_us) for end_us in ends_us)])
        low_us, high_us = self._narrowed(comparison, rows, instants_us, step)
        # A change beyond the setback is looked for once the setback has come.
        high_us = np.where(high_us > 0, np.minimum(high_us, setback_us), NEVER)
        (vague,) = np.nonzero((high_us < setback_us) & (high_us - low_us > 1))
        if len(vague):
            groups = GroupIndex.by(gather(rows, vague), rows.columns)
            firsts = vague[groups.first]
            found_us = self._search(comparison, gather(rows, firsts), low_us[firsts], high_us[firsts], step)
            high_us[vague] = found_us[groups.ids]
        return high_us

    def _search(
        self, comparison: ClockComparison, rows: pl.DataFrame, low_us: Indices, high_us: Indices, step: Step
    ) -> Indices:
        parts = max(_PROBES_PER_ROUND // rows.height, 4)
        while (high_us - low_us).max() > 1:
            strides_us = -((low_us - high_us) // parts)
            instants_us = np.minimum(low_us[:, None] + strides_us[:, None] * np.arange(parts + 1), high_us[:, None])
            low_us, high_us = self._narrowed(comparison, rows, instants_us, step)
        return high_us

    def _narrowed(
        self, comparison: ClockComparison, rows: pl.DataFrame, instants_us: Indices, step: Step
    ) -> tuple[Indices, Indices]:
        """Of each row's rising instants, the two between which its value first changes. Zeros if it does not."""
        places = np.arange(rows.height)
        probes = self.at(gather(rows, places.repeat(instants_us.shape[1])), instants_us.ravel())
        holds = evaluate(comparison.holds, probes, step).outputs.to_series()
        values = holds.cast(pl.Int8).fill_null(-1).to_numpy().reshape(instants_us.shape)
        first = (values != values[:, :1]).argmax(axis=1)
        return instants_us[places, first - 1] * (first > 0), instants_us[places, first] * (first > 0)

    def _next_setback_us(self, step: Step) -> int:
        if self._irregular is not None and step.now_us not in self._setback_known:
            start_us = (step.now_us // _SETBACK_GRID_US + 1) * _SETBACK_GRID_US
            grid_us = np.arange(start_us, start_us + _SETBACK_HORIZON_US, _SETBACK_GRID_US)
            before, after = (
                np.array(_integers(evaluate(self._irregular, self.at(pl.DataFrame(), at_us), step).outputs))
                for at_us in (grid_us - 1, grid_us)
            )
            self._setback_us = int(grid_us[(after < before).any(axis=0)].min(initial=NEVER))
            self._setback_known = range(step.now_us, min(self._setback_us, step.now_us + DAY_US))
        return self._setback_us


def _integers(times: pl.DataFrame) -> list[Indices]:
    return [column.cast(pl.Int64).fill_null(0).to_numpy() for column in times]
