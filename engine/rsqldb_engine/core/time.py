"""Watermarks, and what they say about a time column.

Times are microseconds since 1970. A watermark W promises that no row still to come, late ones aside, has an event
time below W. So a window has closed once W reaches its end.
"""

from bisect import bisect_right
from dataclasses import dataclass

from rsqldb_engine.core.zones import DAY_US, least_local_time

NO_WATERMARK = -(2**62)
END_OF_TIME = 2**62
"""The watermark of an input that has ended. It closes everything, in processing time too."""


@dataclass(frozen=True)
class WatermarkLag:
    """How far a time column trails the watermark: no row to come has a value below the watermark less `lag_us`.

    Operators that hold rows back do not delay the watermark; the planner gives their time columns a lag instead.
    """

    lag_us: int = 0
    processing_time: bool = False
    """The column follows the step's clock and not the watermark."""
    zone: str | None = None
    """The column holds local times of this zone, as the bounds of a window over instants do."""
    instant_lag_us: int = 0
    """With a zone: the lag that the instants had before they became local times. `lag_us` is in local time."""

    def threshold(self, watermark_us: int, now_us: int) -> int:
        """The value that no row to come is below. It never runs back while the watermark and the clock do not."""
        if watermark_us >= END_OF_TIME:
            return END_OF_TIME
        reached_us = now_us if self.processing_time else watermark_us
        if reached_us <= NO_WATERMARK:
            return NO_WATERMARK
        reached_us -= self.instant_lag_us
        if self.zone is not None:
            reached_us = least_local_time(reached_us, self.zone)
        return reached_us - self.lag_us

    def wake_at_us(self, value_us: int | None) -> int | None:
        """The first processing time at which `value_us` is below the threshold; None if the clock has no say."""
        return self._passes_at_us(value_us) if value_us is not None and self.processing_time else None

    def latest_timer_us(self, value_us: int | None) -> int | None:
        """The least watermark at which `value_us` is below the threshold, as `Operator.latest_timer_us` gives it."""
        if value_us is None:
            return None
        return NO_WATERMARK if self.processing_time else self._passes_at_us(value_us)

    def _passes_at_us(self, value_us: int) -> int:
        in_utc_us = value_us + self.lag_us + self.instant_lag_us + 1
        if self.zone is None:
            return in_utc_us
        times = range(in_utc_us - DAY_US, in_utc_us + DAY_US)
        return times[bisect_right(times, value_us, key=lambda time_us: self.threshold(time_us, time_us))]


@dataclass(frozen=True)
class Trigger:
    """Says when a group is complete: once `column`, one of its keys, is below the threshold of its `WatermarkLag`."""

    column: str
    watermark_lag: WatermarkLag
    early: bool = False
    """Write each change at once, as an updating output, and not the final result alone."""
