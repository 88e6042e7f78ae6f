"""Kernels that find ranges of sort keys among sorted ones.

They take keys as words: one float, the two floats of a complex number, or the words of a text key.
"""

import numpy as np

from rsqldb_engine.core.arrays import Indices, Keys, Mask
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import swap_bytes

_SIGN = -(2**63)
_MOST_FLOAT_WORDS = 2


def find_ranges(keys: Keys, lows: Keys, highs: Keys, first: int = 0) -> tuple[Indices, Indices, Indices]:
    """The inclusive ranges that hold some of the keys from `first` on: which they are, their starts and their stops."""
    found, count = np.empty(3 * len(lows), np.int64), len(lows)
    hits = _find_ranges(
        keys.view(np.int64), lows.view(np.int64), highs.view(np.int64), keys.itemsize >> 3, first, found
    )
    return found[:hits], found[count : count + hits], found[2 * count : 2 * count + hits]


def live_positions(owners: Indices, starts: Indices, stops: Indices, alive: Mask, room: int) -> tuple[Indices, Indices]:
    """The live positions of some ranges, each with its range's owner. `room` is the sum of the ranges' lengths."""
    of_range, positions = np.empty(room, np.int64), np.empty(room, np.int64)
    count = _list_live(owners, starts, stops, alive, of_range, positions)
    return of_range[:count], positions[:count]


@subroutine
def _rank(word: int, width: int) -> int:
    """An integer that orders as a key's word does."""
    if width > _MOST_FLOAT_WORDS:
        return swap_bytes(word) ^ _SIGN
    return _SIGN - word if word < 0 else word


@subroutine
def _precedes(keys: Indices, row: int, others: Indices, other: int, width: int, or_equals: bool) -> bool:
    for word in range(width):
        ours = _rank(keys[np.uint64(row * width + word)], width)
        theirs = _rank(others[np.uint64(other * width + word)], width)
        if ours != theirs:
            return ours < theirs
    return or_equals


@subroutine
def _skip(keys: Indices, low: int, high: int, stride: int, bounds: Indices, bound: int, width: int, past: bool) -> int:
    """The first row from `low` on that is not below a bound, or is `past` it. Strides double, and then halve."""
    while low < high:
        row = min(low + stride - 1, (low + high) >> 1)
        if _precedes(keys, row, bounds, bound, width, past):
            low, stride = row + 1, min(2 * stride, high)
        else:
            high = row
    return low


@kernel
def _find_ranges(keys: Indices, lows: Indices, highs: Indices, width: int, first: int, found: Out[Indices]) -> int:
    """A range that begins no lower than the one before it is looked for from there on."""
    rows, count, hits, start = len(keys) // width, len(lows) // width, 0, first
    usual_stride = max((rows - first) // max(count, 1), 1)
    for probe in range(count):
        if probe and _precedes(lows, probe, lows, probe - 1, width, False):
            start, usual_stride = first, max(rows, 1)
        start = _skip(keys, start, rows, usual_stride, lows, probe, width, False)
        stop = _skip(keys, start, rows, 1, highs, probe, width, True)
        found[hits], found[count + hits], found[2 * count + hits] = probe, start, stop
        hits += stop > start
    return hits


@kernel
def _list_live(
    owners: Indices, starts: Indices, stops: Indices, alive: Mask, of_range: Out[Indices], positions: Out[Indices]
) -> int:
    count = 0
    for place in range(len(starts)):
        for position in range(starts[place], stops[place]):
            of_range[count], positions[count] = owners[place], position
            count += alive[position]
    return count
