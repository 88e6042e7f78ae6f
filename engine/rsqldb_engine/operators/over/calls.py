"""One call of a window function, and the rows on which its result depends."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.operators.aggregates.calls import AggregateCall
from rsqldb_engine.operators.aggregates.functions import FUNCTIONS
from rsqldb_engine.operators.aggregates.partials import Merge


@dataclass(frozen=True)
class Frame:
    """A window frame, as offsets from the row: negative before it, None for unbounded. Times are in microseconds."""

    unit: Literal["rows", "range"]
    start: int | float | None
    end: int | float | None

    @property
    def hull(self) -> "Frame":
        """The frame, stretched to take in the row itself."""
        start, end = self.start, self.end
        return Frame(self.unit, None if start is None else min(start, 0), None if end is None else max(end, 0))


ALL_ROWS = 2**40
"""More than any partition holds."""

UP_TO_PEERS = Frame("range", None, 0)
WHOLE_PARTITION = Frame("rows", None, None)


@dataclass(frozen=True)
class FrameReach:
    """Which stored rows are needed around a change: those within a distance by value, and some more beyond them."""

    distance: float = 0
    rows: int = 0
    all_before: bool = False
    all_after: bool = False

    def __or__(self, other: "FrameReach") -> "FrameReach":
        return FrameReach(
            max(self.distance, other.distance),
            max(self.rows, other.rows),
            self.all_before or other.all_before,
            self.all_after or other.all_after,
        )


@dataclass(frozen=True, kw_only=True)
class OverCall:
    function: str
    """An aggregate function, a rank, or one in `functions.WINDOW_FUNCTIONS`."""
    argument: str | None
    output: str
    dtype: pl.DataType
    frame: Frame = UP_TO_PEERS
    """Read by aggregates and `nth_value` alone."""
    distinct: bool = False
    filter: str | None = None
    separator: str = ","
    skip_nulls: bool = False
    """`IGNORE NULLS`, for the first, last, nth, lagging and leading values, and for `array_agg`."""
    offset: int = 1
    """The n of `lag`, `lead`, `nth_value` and `ntile`."""
    default: str | None = None
    """The column that `lag` and `lead` give where there is no such row."""
    merge: Merge | None = None
    fraction: float = 0.0
    order: tuple[SortKey, ...] = ()
    """Which of a frame's rows `first_value` takes for its first, as for ARG_MIN."""

    @property
    def aggregate(self) -> AggregateCall | None:
        if self.function not in FUNCTIONS:
            return None
        return AggregateCall(
            function=self.function,
            argument=self.argument,
            output=self.output,
            dtype=self.dtype,
            distinct=self.distinct,
            filter=self.filter,
            separator=self.separator,
            skip_nulls=self.skip_nulls,
            merge=self.merge,
            fraction=self.fraction,
            order=self.order,
        )

    @property
    def framed(self) -> bool:
        return self.function in FUNCTIONS or self.function == "nth_value"

    @property
    def reach(self) -> Frame:
        """The rows whose changes can change a row's answer."""
        match self.function:
            case "row_number":
                return Frame("rows", None, 0)
            case "rank" | "dense_rank":
                return UP_TO_PEERS
            case "percent_rank" | "cume_dist" | "ntile":
                return WHOLE_PARTITION
            case "lag" | "lead":
                shift = self.offset if self.function == "lead" else -self.offset
                far = None if self.skip_nulls and shift else shift
                return Frame("rows", far, 0) if shift < 0 else Frame("rows", 0, far)
            case _:
                return self.frame.hull

    @property
    def reads_frames(self) -> bool:
        """Whether it is computed from each frame's rows, as a running value would be as large as they are."""
        return self.function in FUNCTIONS and FUNCTIONS[self.function].reads in ("ranks", "frequencies")

    @property
    def resumes(self) -> bool:
        """Whether it goes on from a running value that is stored with each row, and so needs no rows before one."""
        if (aggregate := self.aggregate) is not None:
            return self.frame.start is None and not (aggregate.once_each or self.reads_frames)
        return self.function in ("row_number", "rank", "dense_rank")

    @property
    def context(self) -> FrameReach:
        """Enough to compute again every row that a change reaches."""
        reach = self.reach
        nearest = self.frame.end if self.frame.end is not None and self.framed else 0
        behind = -min(nearest, 0) if reach.start is None else -reach.start
        width = behind + (reach.end or 0)
        return FrameReach(
            distance=width if reach.unit == "range" else 0,
            rows=int(min(width, ALL_ROWS) if reach.unit == "rows" else 0) + self.resumes,
            all_before=reach.end is None or (reach.start is None and not self.resumes),
            all_after=reach.start is None or reach.end is None,
        )
