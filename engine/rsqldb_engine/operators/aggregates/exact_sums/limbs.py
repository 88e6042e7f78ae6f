"""Exact sums of integers and decimals, as Int64 arrays that each stand for 32 bits, the lowest first.

Every limb but the last lies in [0, 2**32). The last has the sign, and room for billions of the largest values.
"""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, physical

_BITS = 32
_LOW = 2**_BITS - 1
_INT64_DIGITS = 18


def split(values: pl.Series) -> list[Indices]:
    """The limbs of integers, or of decimals without their point. NULL is zero."""
    wide = isinstance(values.dtype, pl.Decimal) and (values.dtype.precision or 38) > _INT64_DIGITS
    whole = values.to_physical() if values.dtype.is_decimal() else values
    if not wide:
        numbers = physical(whole.cast(pl.Int64))
        return [numbers & _LOW, numbers >> _BITS]
    whole = whole.fill_null(0)
    low = whole.cast(pl.UInt64, wrap_numerical=True).to_numpy().view(np.int64)
    high = (whole // _int128(2**64)).cast(pl.Int64).to_numpy()
    return [low & _LOW, (low >> _BITS) & _LOW, high & _LOW, high >> _BITS]


def carry(limbs: list[Indices]) -> list[Indices]:
    """Bring limbs that have been added up back into their ranges, in place."""
    for place in range(len(limbs) - 1):
        limbs[place + 1] += limbs[place] >> _BITS
        limbs[place] &= _LOW
    return limbs


def join(limbs: Sequence[Indices]) -> tuple[pl.Series, Mask]:
    """The numbers as Int64 or Int128, and where they are too large for 128 bits."""
    top = limbs[-1]
    beyond = (top + 2 ** (_BITS - 1)) >> _BITS != 0
    if len(limbs) == 2 and not beyond.any():
        return pl.Series((top << _BITS) | limbs[0]), beyond
    if len(limbs) == 2:
        beyond[:] = False
    total = pl.Series(np.where(beyond, 0, top)).cast(pl.Int128)
    for limb in reversed(limbs[:-1]):
        total = total * _int128(2**_BITS) + pl.Series(limb).cast(pl.Int128)
    return total, beyond


def to_type(whole: pl.Series, scale: int, counts: Indices | None, dtype: pl.DataType) -> pl.Series:
    """Numbers with `scale` decimal places, divided by `counts`, as an exact type; NULL where they overflow it."""
    if isinstance(dtype, pl.Duration):
        return to_type(whole, scale, counts, pl.Int64()).cast(dtype)
    places = dtype.scale if isinstance(dtype, pl.Decimal) else 0
    if counts is not None or places != scale:
        whole = _divide(whole.cast(pl.Int128), counts, places - scale)
    if not isinstance(dtype, pl.Decimal):
        return whole.cast(dtype, strict=False)
    units = whole.cast(pl.Decimal(dtype.precision, 0), strict=False)
    one_unit = pl.Series([Decimal(1).scaleb(-places)], dtype=pl.Decimal(38, places))
    return (units * one_unit).cast(dtype)


def _divide(whole: pl.Series, counts: Indices | None, more_places: int) -> pl.Series:
    """Long division, since the dividend may have no room for more places. Halves go away from zero."""
    divisor = _int128(10 ** max(-more_places, 0))
    if counts is not None:
        divisor = divisor * pl.Series(counts).cast(pl.Int128)
    size = whole.abs()
    quotient, rest = size // divisor, size % divisor
    while more_places > 0:
        places = min(more_places, _INT64_DIGITS)
        shift = _int128(10**places)
        quotient = quotient.cast(pl.Decimal(38 - places, 0), strict=False).to_physical()
        quotient, rest = quotient * shift + rest * shift // divisor, rest * shift % divisor
        more_places -= places
    return (quotient + (rest >= divisor - rest).cast(pl.Int128)) * whole.sign()


def _int128(value: int) -> pl.Series:
    return pl.Series([value], dtype=pl.Int128)
