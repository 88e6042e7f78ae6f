"""The functions by which the approximate aggregates are planned as exact ones over few distinct values.

APPROX_PERCENTILE is a percentile of values that are cut to their leading bits, as in an HDR histogram.

APPROX_COUNT_DISTINCT counts distinct coupons, as the CPC sketch's ICON estimator does. A value's hash picks one of many
rows evenly, and a column with chances of 1/2, 1/4 and so on. So the coupons grow with the logarithm of the values.

Neither depends on the order of rows, and both can retract one. A stored job's state depends on the constants below.
"""

from functools import cache

import numpy as np
import polars as pl

from rsqldb.sql.functions.kernel_context import KernelContext
from rsqldb.sql.functions.registry import function
from rsqldb_engine.core.arrays import Floats, physical
from rsqldb_engine.state.hashing import hash_rows

_FRACTION_BITS = 7
"""A cut value is nearer to zero by less than 2**-7 of itself."""
_ROW_BITS = 12
"""The count's standard error is ln 2 over the root of the number of rows, which is 1.1%."""
_COLUMNS = 64 - _ROW_BITS


@function("leading_bits(value DOUBLE) DOUBLE", "The value with its lower bits cleared.", internal=True)
def _leading_bits(_: KernelContext, value: pl.Expr) -> pl.Expr:
    def cut(values: pl.Series) -> pl.Series:
        return pl.Series((physical(values).view(np.int64) & -(1 << 52 - _FRACTION_BITS)).view(np.float64))

    return pl.when(value.is_not_null()).then(value.map_batches(cut, pl.Float64, is_elementwise=True))


@function("coupon(value ANY) INT", "The value's cell in a sketch of distinct values.", internal=True)
def _coupon(_: KernelContext, value: pl.Expr) -> pl.Expr:
    def hashed(values: pl.Series) -> pl.Series:
        return pl.Series(hash_rows(values.to_frame("value"), ["value"]))

    hashes = value.map_batches(hashed, pl.UInt64, is_elementwise=True)
    return pl.when(value.is_not_null()).then(hashes.map_batches(_cells, pl.Int32, is_elementwise=True))


def _cells(hashes: pl.Series) -> pl.Series:
    words = hashes.to_numpy()
    # The state's hash only has to spread keys. SplitMix64's finalizer makes its bits independent.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    words = words ^ words >> np.uint64(31)
    columns = pl.Series(words | np.uint64(1 << _COLUMNS - 1)).bitwise_trailing_zeros().to_numpy()
    return pl.Series(((words >> np.uint64(_COLUMNS)) * np.uint64(_COLUMNS) + columns).astype(np.int32))


@function("distinct_from_coupons(coupons INTEGER) BIGINT", "How many values give so many coupons.", internal=True)
def _distinct_from_coupons(_: KernelContext, coupons: pl.Expr) -> pl.Expr:
    def estimated(counts: pl.Series) -> pl.Series:
        return pl.Series(np.rint(np.interp(physical(counts), *_expected_coupons())).astype(np.int64))

    return pl.when(coupons.is_not_null()).then(coupons.map_batches(estimated, pl.Int64, is_elementwise=True))


@cache
def _expected_coupons() -> tuple[Floats, Floats]:
    """How many coupons to expect, and of how many distinct values."""
    values = np.append(0, np.exp2(np.arange(0, 56, 1 / 32)))
    chances = np.exp2(-np.arange(1.0, _COLUMNS + 1) - _ROW_BITS)
    return -np.expm1(np.outer(values, np.log1p(-chances))).sum(axis=1) * 2**_ROW_BITS, values
