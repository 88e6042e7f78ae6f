"""Fixed windows: tumbling, hopping and cumulating. The expressions take and give Int64 microseconds."""

from dataclasses import dataclass
from math import gcd

import polars as pl

from rsqldb_engine.batch import TIMESTAMP
from rsqldb_engine.zones import last_instant, local_time

STAMP_BEFORE_END_US = 1000
"""A window's own time is its last millisecond."""


@dataclass(frozen=True)
class Windows:
    """Windows that each hold the times from their start up to, but not with, their end.

    One of `size_us` starts every `step_us`; they tumble if the two are equal. If `cumulative`, windows start every
    `size_us`, and one ends after each `step_us` of that.
    """

    size_us: int
    step_us: int
    offset_us: int = 0
    cumulative: bool = False
    zone: str | None = None
    """Set where the times are instants. The bounds are then local times of this zone."""

    @property
    def tumbling(self) -> bool:
        return self.size_us == self.step_us

    @property
    def most_per_row(self) -> int:
        return -(-self.size_us // self.step_us)

    @property
    def pane_us(self) -> int:
        """The length of the longest slices of time that no window's bound cuts."""
        return gcd(self.size_us, self.step_us)

    def local(self, time: str) -> pl.Expr:
        """A time column in the terms of the bounds. The methods below take this."""
        return local_time(pl.col(time).to_physical(), self.zone)

    def pane_start(self, time: pl.Expr) -> pl.Expr:
        return self._floor(time, self.pane_us)

    def first_end(self, time: pl.Expr) -> pl.Expr:
        """The end of the earliest window that holds a time. It is above `last_end` where none does."""
        if self.cumulative or self.size_us % self.step_us == 0:
            return self._floor(time, self.step_us) + self.step_us
        return self._floor(time - self.size_us, self.step_us) + (self.step_us + self.size_us)

    def last_end(self, time: pl.Expr) -> pl.Expr:
        """The end of the latest window that holds a time."""
        return self._floor(time, self.size_us if self.cumulative else self.step_us) + self.size_us

    def start(self, end: pl.Expr) -> pl.Expr:
        """The start of the window with this end."""
        return self._floor(end - 1, self.size_us) if self.cumulative else end - self.size_us

    def _floor(self, time: pl.Expr, length_us: int) -> pl.Expr:
        offset_us = self.offset_us % length_us
        if offset_us == 0:
            return time // length_us * length_us
        return (time - offset_us) // length_us * length_us + offset_us


@dataclass(frozen=True)
class Bounds:
    """The names under which an operator writes a window's start, end and own time; None for those not wanted."""

    start: str | None
    end: str | None
    stamp: str | None

    def of_local(self, start: pl.Expr, end: pl.Expr, zone: str | None, time_type: pl.DataType) -> list[pl.Expr]:
        """The columns, for bounds that are local times of `zone`."""
        closes = end if zone is None else last_instant(end - 1, zone) + 1
        return self._columns(start, end, (closes - STAMP_BEFORE_END_US).cast(time_type))

    def of_times(self, start: pl.Expr, end: pl.Expr, zone: str | None, time_type: pl.DataType) -> list[pl.Expr]:
        """The columns, for bounds in the terms of the time column."""
        stamp = (end - STAMP_BEFORE_END_US).cast(time_type)
        return self._columns(local_time(start, zone), local_time(end, zone), stamp)

    def _columns(self, start: pl.Expr, end: pl.Expr, stamp: pl.Expr) -> list[pl.Expr]:
        named = ((self.start, start.cast(TIMESTAMP)), (self.end, end.cast(TIMESTAMP)), (self.stamp, stamp))
        return [column.alias(name) for name, column in named if name is not None]
