"""Fixed windows: tumbling, hopping and cumulating. The methods take and give arrays of microseconds."""

from dataclasses import dataclass
from math import gcd

import numpy as np
import polars as pl

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.core.zones import DAY_US, Times, last_instants, local_times

STAMP_BEFORE_END_US = 1000
"""A window's own time is its last millisecond."""
LONGEST_MONTH_US = 31 * DAY_US


@dataclass(frozen=True)
class Windows:
    """A window assigner. Each window holds the times from its start up to, but not including, its end.

    One of `size_us` starts every `step_us`; they tumble if the two are equal. If `cumulative`, windows start every
    `size_us`, and one ends after each `step_us` of that.
    """

    size_us: int
    step_us: int
    offset_us: int = 0
    cumulative: bool = False
    zone: str | None = None
    """Set where the times are instants. The bounds are then local times of this zone."""
    size_months: int = 0
    step_months: int = 0
    """Set for lengths in calendar months. Those in microseconds then count each month as `LONGEST_MONTH_US`.

    Only cumulating windows may have a size in months and a step that is not. That step divides a day.
    """

    @property
    def tumbling(self) -> bool:
        return self.size_us == self.step_us

    @property
    def max_per_row(self) -> int:
        return -(-self.size_us // self.step_us)

    @property
    def pane_us(self) -> int:
        """The length of the longest slices of time that no window's bound cuts."""
        return gcd(DAY_US if self.size_months else self.size_us, self.step_us)

    def local(self, times: pl.Series) -> Times:
        """A time column without NULLs, in the terms of the bounds. The methods below take this."""
        return local_times(times.cast(pl.Int64).to_numpy(), self.zone)

    def first_end(self, time: Times) -> Times:
        """The end of the earliest window that holds a time. It is above `last_end` where none does."""
        if self.step_months:
            return self._from_months(self._in_months.first_end(self._months(time)))
        if self.cumulative or self.size_us % self.step_us == 0:
            return self._floor(time, self.step_us) + self.step_us
        return self._floor(time - self.size_us, self.step_us) + (self.step_us + self.size_us)

    def last_end(self, time: Times) -> Times:
        """The end of the latest window that holds a time."""
        if self.size_months:
            return self._from_months(self._in_months.last_end(self._months(time)))
        return self._floor(time, self.size_us if self.cumulative else self.step_us) + self.size_us

    def start(self, end: Times) -> Times:
        """The start of the window with this end."""
        if self.size_months:
            return self._from_months(self._in_months.start(self._months(end - 1) + 1))
        return self._floor(end - 1, self.size_us) if self.cumulative else end - self.size_us

    def count(self, first_end: Times, last_end: Times) -> Times:
        """How many windows end from the one time through the other."""
        if self.step_months:
            return self._in_months.count(self._months(first_end), self._months(last_end))
        return (last_end - first_end) // self.step_us + 1

    def later_end(self, end: Times, steps: Times) -> Times:
        if self.step_months:
            return self._from_months(self._months(end) + steps * self.step_months)
        return end + steps * self.step_us

    @property
    def _in_months(self) -> "Windows":
        """These windows over times that are counted in months."""
        return Windows(self.size_months, self.step_months or 1, cumulative=self.cumulative)

    def _months(self, time: Times) -> Times:
        """Whole months since 1970."""
        return (time - self.offset_us).astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)

    def _from_months(self, months: Times) -> Times:
        return months.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64) + self.offset_us

    def _floor(self, time: Times, length_us: int) -> Times:
        offset_us = self.offset_us % length_us
        if offset_us == 0:
            return time // length_us * length_us
        return (time - offset_us) // length_us * length_us + offset_us


@dataclass(frozen=True)
class WindowBounds:
    """The names under which an operator writes a window's start, end and own time; None for those not wanted."""

    start: str | None
    end: str | None
    stamp: str | None

    def of_windows(self, ends: Times, windows: Windows, time_type: pl.DataType) -> list[pl.Series]:
        """The columns for the fixed windows with these ends."""
        closes = ends
        if windows.zone is not None and self.stamp is not None:
            closes = last_instants(ends - 1, windows.zone) + 1
        return self._columns(windows.start(ends), ends, closes, time_type)

    def of_sessions(self, starts: Times, ends: Times, zone: str | None, time_type: pl.DataType) -> list[pl.Series]:
        """The columns for bounds in the terms of the time column."""
        return self._columns(local_times(starts, zone), local_times(ends, zone), ends, time_type)

    def _columns(self, starts: Times, ends: Times, closes: Times, time_type: pl.DataType) -> list[pl.Series]:
        named = ((self.start, starts), (self.end, ends))
        columns = [pl.Series(name, times).cast(TIMESTAMP) for name, times in named if name is not None]
        if self.stamp is not None:
            columns.append(pl.Series(self.stamp, closes - STAMP_BEFORE_END_US).cast(time_type))
        return columns
