"""Watermarks, and what they say about a time column.

Times are microseconds since 1970. A watermark W promises that no row still to come, late ones aside, has an event
time below W. So a window has closed once W reaches its end.
"""

from dataclasses import dataclass

NO_WATERMARK = -(2**62)
END_OF_TIME = 2**62
"""The watermark of an input that has ended. It closes everything, in processing time too."""


@dataclass(frozen=True)
class Horizon:
    """The promise that goes with a time column: no row to come has a value below the watermark less `lag_us`.

    Operators that hold rows back do not delay the watermark; the planner gives their time columns a lag instead.
    """

    lag_us: int = 0
    processing_time: bool = False
    """The column follows the step's clock and not the watermark."""
    zone: str | None = None
    """The column holds local times of this zone, as the bounds of a window over instants do."""
