"""Conversions between instants and local times, in microseconds.

Every rule comes from the installed `tzdata` package. Polars has rules compiled in, which age and end with the year
2099, and the system's copy differs from machine to machine; neither is used.
"""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US

_EPOCH = datetime.fromtimestamp(0, UTC)
_FIRST_US = -62_091 * DAY_US
"""The year 1800. No zone changes its offset before then."""
_REGULAR_FROM_US = 84_006 * DAY_US
"""The year 2200. By then each zone follows one yearly rule, which repeats with the calendar."""
_CALENDAR_CYCLE_US = 146_097 * DAY_US
"""400 years."""
_BLOCK_US = 512 * DAY_US
"""Transitions are looked up and cached for blocks of this length."""
_NEVER_US = 2**62


class _Transitions(NamedTuple):
    """A zone's changes of offset within some range of time."""

    instants_us: Times
    """Ascending. The last is `_NEVER_US`, so that every time has a next transition."""
    before_us: Times
    after_us: Times


@cache
def zone_names() -> frozenset[str]:
    return frozenset(files("tzdata").joinpath("zones").read_text("ascii").split()) - {"Factory"}


@cache
def zone_info(zone: str) -> ZoneInfo:
    """The rules of one of `zone_names()`."""
    if zone not in zone_names():
        raise ValueError(f"unknown time zone '{zone}'")
    with files("tzdata.zoneinfo").joinpath(zone).open("rb") as file:
        return ZoneInfo.from_file(file, zone)


def local_times(instants_us: Times, zone: str | None) -> Times:
    """What the zone's clocks show at each instant; with no zone, the values themselves."""
    if zone is None or zone == "UTC":
        return instants_us
    times_us, transitions = _look_up(instants_us, zone)
    return instants_us + transitions.before_us[transitions.instants_us.searchsorted(times_us, "right")]


def first_instants(local_us: Times, zone: str) -> Times:
    """The instant of each local time. A repeated time is the earlier; a skipped one has the offset before the gap."""
    times_us, (instants_us, before_us, after_us) = _look_up(local_us, zone)
    return local_us - before_us[(instants_us + np.maximum(before_us, after_us)).searchsorted(times_us, "right")]


def later_instants(local_us: Times, zone: str) -> Times:
    """As `first_instants`, but a repeated time is the later."""
    times_us, (instants_us, before_us, after_us) = _look_up(local_us, zone)
    return local_us - before_us[(instants_us + after_us).searchsorted(times_us, "right")]


def last_instants(local_us: Times, zone: str) -> Times:
    """The last instant at which the zone's clocks show no more than each local time, which they may skip or repeat."""
    times_us, (instants_us, before_us, after_us) = _look_up(local_us, zone)
    upcoming = (instants_us + after_us).searchsorted(times_us, "right")
    last_us: Times = np.minimum(times_us - before_us[upcoming], instants_us[upcoming] - 1)
    return local_us - times_us + last_us


def least_local_times(instants_us: Times, zone: str) -> Times:
    """The least time that the zone's clocks show from each instant on. It stands still before they are put back."""
    times_us, (changes_us, before_us, after_us) = _look_up(instants_us, zone)
    upcoming = changes_us.searchsorted(times_us, "right")
    least_us: Times = np.minimum(times_us + before_us[upcoming], changes_us[upcoming] + after_us[upcoming])
    return instants_us - times_us + least_us


def least_local_time(instant_us: int, zone: str) -> int:
    return int(least_local_times(np.array([instant_us]), zone)[0])


def _look_up(times_us: Times, zone: str) -> tuple[Times, _Transitions]:
    """Times before the year 2600 that have the same offsets as these, and the transitions around them."""
    first_us, last_us = (int(times_us.min()), int(times_us.max())) if len(times_us) else (0, 0)
    if first_us < _FIRST_US or last_us >= _REGULAR_FROM_US + _CALENDAR_CYCLE_US:
        times_us = np.maximum(times_us, _FIRST_US)
        times_us = np.minimum(times_us, _REGULAR_FROM_US + (times_us - _REGULAR_FROM_US) % _CALENDAR_CYCLE_US)
        first_us, last_us = int(times_us.min()), int(times_us.max())
    return times_us, _transitions(zone, (first_us - 2 * DAY_US) // _BLOCK_US, (last_us + 2 * DAY_US) // _BLOCK_US)


@lru_cache(maxsize=1024)
def _transitions(zone: str, first_block: int, last_block: int) -> _Transitions:
    changes_us = [at_us for block in range(first_block, last_block + 1) for at_us in _changes_us(zone, block)]
    offsets_us = [_offset_us(zone, at_us) for at_us in (first_block * _BLOCK_US, *changes_us)]
    after_us = [*offsets_us[1:], offsets_us[-1]]
    return _Transitions(np.array([*changes_us, _NEVER_US]), np.array(offsets_us), np.array(after_us))


@lru_cache(maxsize=1 << 16)
def _changes_us(zone: str, block: int) -> tuple[int, ...]:
    """`zoneinfo` does not list transitions, so they are searched for. No zone has two within two days."""
    samples = range(block * _BLOCK_US, (block + 1) * _BLOCK_US + 1, 2 * DAY_US)
    return tuple(
        _first_with_offset(zone, range(start_us, end_us + 1, SECOND_US), after_us)
        for (start_us, before_us), (end_us, after_us) in pairwise((at_us, _offset_us(zone, at_us)) for at_us in samples)
        if before_us != after_us
    )


def _first_with_offset(zone: str, instants_us: range, offset_us: int) -> int:
    return instants_us[bisect_left(instants_us, True, key=lambda at_us: _offset_us(zone, at_us) == offset_us)]


def _offset_us(zone: str, instant_us: int) -> int:
    offset = (_EPOCH + timedelta(microseconds=instant_us)).astimezone(zone_info(zone)).utcoffset()
    assert offset is not None
    return offset // timedelta(microseconds=1)
