"""Sums and products of floats with no rounding at all.

A number is a few signed digits in base 2**28, each at its own power. Only the digits that are not zero are held, so
1e300 + 1 takes little more room than 1.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from rsqldb_engine.core.arrays import Indices
from rsqldb_engine.operators.common.groups import Array, GroupIndex, spread

_BITS = 28
_HALF = 2 ** (_BITS - 1)
_CARRY_PLACES = 2
"""How many more digits an Int64 can have than one."""
_POWER_BITS = 8
_POWER_BIAS = 2 ** (_POWER_BITS - 1)


@dataclass(frozen=True)
class Digits:
    """`count` numbers. Number `owners[i]` has the term `values[i] * base ** powers[i]`; `owners` ascends."""

    owners: Indices
    powers: Indices
    values: Indices
    count: int

    @classmethod
    def of_floats(cls, floats: Array) -> Self:
        """The 53 bits of a finite float lie within three digits."""
        top = (np.frexp(floats)[1].astype(np.int64) - 1) // _BITS
        rest = np.ldexp(floats, -_BITS * top)
        values = np.empty((len(floats), 3), np.int64)
        for place in range(3):
            values[:, place] = rest
            rest = (rest - values[:, place]) * 2**_BITS
        owners, places = np.nonzero(values)
        return cls(owners, top[owners] - places, values[owners, places], len(floats))

    @classmethod
    def unpack(cls, lists: pl.Series) -> Self:
        array = lists.to_arrow()
        packed = array.flatten().to_numpy()
        owners = np.repeat(np.arange(len(lists)), np.diff(array.offsets.to_numpy()))
        return cls(owners, (packed & (2**_POWER_BITS - 1)) - _POWER_BIAS, packed >> _POWER_BITS, len(lists))

    def pack(self) -> pl.Series:
        """A list of Int64 for each number."""
        packed = (self.values << _POWER_BITS) | (self.powers + _POWER_BIAS)
        return pl.Series(pa.LargeListArray.from_arrays(self._offsets(), packed))

    def sum(self, groups: GroupIndex) -> "Digits":
        """Each group's sum, in the one form that its value has."""
        return _normal(groups.ids[self.owners], self.powers, self.values, groups.count)

    def minus(self, other: "Digits") -> "Digits":
        owners, powers = np.append(self.owners, other.owners), np.append(self.powers, other.powers)
        return _normal(owners, powers, np.append(self.values, -other.values), self.count)

    def times(self, other: "Digits") -> "Digits":
        offsets = other._offsets()
        mine, nth = spread(np.diff(offsets)[self.owners])
        owners = self.owners[mine]
        theirs = offsets[owners] + nth
        powers, values = self.powers[mine] + other.powers[theirs], self.values[mine] * other.values[theirs]
        return _normal(owners, powers, values, self.count)

    def divided_by(self, divisors: Array) -> Array:
        """The quotients as floats, which may be finite where the numbers themselves are too large."""
        groups = GroupIndex(self.owners, self.count)
        top = groups.reduce(np.maximum, self.powers, -_POWER_BIAS)
        with np.errstate(all="ignore"):
            scaled = groups.sum(np.ldexp(self.values.astype(np.float64), _BITS * (self.powers - top[self.owners])))
            quotients: Array = np.ldexp(scaled / divisors, _BITS * top)
        return quotients

    def _offsets(self) -> Indices:
        return np.append(0, np.cumsum(np.bincount(self.owners, minlength=self.count)))


def _normal(owners: Indices, powers: Indices, values: Indices, count: int) -> Digits:
    """Add up terms, and carry so that each digit is within half the base of zero."""
    if not len(owners):
        return Digits(owners, powers, values, count)
    lowest = GroupIndex(owners, count).reduce(np.minimum, powers, _POWER_BIAS)
    places = powers - lowest[owners]
    table = np.zeros((int(places.max()) + 1 + _CARRY_PLACES, count), np.int64)
    np.add.at(table.reshape(-1), places * count + owners, values)
    for place in range(len(table) - 1):
        carried = (table[place] + _HALF) >> _BITS
        table[place] -= carried << _BITS
        table[place + 1] += carried
    owners, places = np.nonzero(table.T)
    return Digits(owners, lowest[owners] + places, table[places, owners], count)
