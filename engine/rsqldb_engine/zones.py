"""Local times of instants, in microseconds.

All offsets come from Polars, so that rows and watermarks go by one edition of the time zone rules.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from rsqldb_engine.batch import INSTANT, TIMESTAMP

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US

_LAST_DAY = 3_000_000
"""Past the year 9999, and within the dates that Polars can convert."""


@dataclass(frozen=True)
class _Offsets:
    """A zone's offsets over two days, within which its clocks change at most once."""

    before_us: int
    change_us: int
    after_us: int


def local_time(instant_us: pl.Expr, zone: str | None) -> pl.Expr:
    """What the zone's clocks show at each instant; with no zone, the value itself."""
    if zone is None:
        return instant_us
    return instant_us.cast(INSTANT).dt.convert_time_zone(zone).dt.replace_time_zone(None).to_physical()


def least_local_time(instant_us: int, zone: str) -> int:
    """The least time that the zone's clocks show from this instant on. It stands still before they are put back."""
    offsets = _offsets(zone, instant_us // DAY_US)
    if instant_us >= offsets.change_us:
        return instant_us + offsets.after_us
    return min(instant_us + offsets.before_us, offsets.change_us + offsets.after_us)


def least_local_times(instants_us: pl.Series, zone: str) -> pl.Series:
    """`least_local_time` of each of some instants, none of them null."""
    days = instants_us // DAY_US
    distinct = days.unique().sort()
    offsets = pl.DataFrame([_offsets(zone, day) for day in distinct])[distinct.search_sorted(days)]
    instant, before, change, after = pl.lit(instants_us), pl.col("before_us"), pl.col("change_us"), pl.col("after_us")
    ahead = pl.min_horizontal(instant + before, change + after)
    return offsets.select(pl.when(instant >= change).then(instant + after).otherwise(ahead)).to_series()


def last_instant(local_us: pl.Expr, zone: str) -> pl.Expr:
    """The last instant at which the zone's clocks show no more than each local time, which they may skip or repeat."""

    def convert(times: pl.Series) -> pl.Series:
        instants = times.cast(TIMESTAMP).dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        skipped = times.filter(instants.is_null()).drop_nulls().unique()
        before_change = {time: _change_near_us(zone, time) - 1 for time in skipped}
        return instants.to_physical().fill_null(
            times.replace_strict(before_change, default=None, return_dtype=pl.Int64)
        )

    return local_us.map_batches(convert, return_dtype=pl.Int64, is_elementwise=True)


def _change_near_us(zone: str, local_us: int) -> int:
    nearby = (_offsets(zone, local_us // DAY_US + days) for days in (-1, 0))
    return next(offsets.change_us for offsets in nearby if offsets.before_us != offsets.after_us)


@lru_cache(maxsize=4096)
def _offsets(zone: str, day: int) -> _Offsets:
    start_us = max(-_LAST_DAY, min(day, _LAST_DAY)) * DAY_US
    seconds = range(start_us, start_us + 2 * DAY_US + 1, SECOND_US)
    before_us, after_us = _offset_us(zone, seconds[0]), _offset_us(zone, seconds[-1])
    if before_us == after_us:
        return _Offsets(before_us, day * DAY_US, after_us)
    change = bisect_left(seconds, True, key=lambda instant_us: _offset_us(zone, instant_us) == after_us)
    return _Offsets(before_us, seconds[change], after_us)


def _offset_us(zone: str, instant_us: int) -> int:
    return int(pl.select(local_time(pl.lit(instant_us, pl.Int64), zone)).item()) - instant_us
