"""Local times of instants, in microseconds.

All offsets come from Polars, so that rows and watermarks go by one edition of the time zone rules.
"""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.batch import INSTANT, TIMESTAMP

Times = NDArray[np.int64]

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US

_LAST_DAY = 3_000_000
"""Past the year 9999, and within the dates that Polars can convert."""


class _Offsets(NamedTuple):
    """A zone's offsets over two days, within which its clocks change at most once."""

    before_us: int
    change_us: int
    after_us: int


def local_times(instants_us: Times, zone: str | None) -> Times:
    """What the zone's clocks show at each instant; with no zone, the values themselves."""
    if zone is None:
        return instants_us
    local = pl.first().cast(INSTANT).dt.convert_time_zone(zone).dt.replace_time_zone(None).to_physical()
    return pl.Series(instants_us).to_frame().select(local).to_series().to_numpy()


def least_local_time(instant_us: int, zone: str) -> int:
    """The least time that the zone's clocks show from this instant on. It stands still before they are put back."""
    offsets = _offsets(zone, instant_us // DAY_US)
    if instant_us >= offsets.change_us:
        return instant_us + offsets.after_us
    return min(instant_us + offsets.before_us, offsets.change_us + offsets.after_us)


def least_local_times(instants_us: Times, zone: str) -> Times:
    """`least_local_time` of each of some instants."""
    days, of_instant = np.unique(instants_us // DAY_US, return_inverse=True)
    before, change, after = np.array([_offsets(zone, int(day)) for day in days])[of_instant].T
    ahead = np.minimum(instants_us + before, change + after)
    least: Times = np.where(instants_us >= change, instants_us + after, ahead)
    return least


def last_instants(local_us: Times, zone: str) -> Times:
    """The last instant at which the zone's clocks show no more than each local time, which they may skip or repeat."""
    zoned = pl.Series(local_us).cast(TIMESTAMP).dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
    instants: Times = zoned.cast(pl.Int64).fill_null(0).to_numpy(writable=True)
    if zoned.has_nulls():
        skipped = zoned.is_null().to_numpy()
        days, of_time = np.unique(local_us[skipped] // DAY_US, return_inverse=True)
        instants[skipped] = np.array([_change_near_us(zone, int(day)) - 1 for day in days])[of_time]
    return instants


def _change_near_us(zone: str, day: int) -> int:
    nearby = (_offsets(zone, day + days) for days in (-1, 0))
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
    return int(local_times(np.array([instant_us]), zone)[0]) - instant_us
