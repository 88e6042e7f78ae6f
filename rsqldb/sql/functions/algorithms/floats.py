"""Float functions that Polars computes loosely, or differently where an operand has one value.

It divides by a constant through its reciprocal, which makes 49 / 49 less than 1, and it makes LOG10(1000) less than 3.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl


def by_numpy(function: np.ufunc, *operands: pl.Expr, dtype: pl.DataType | None = None) -> pl.Expr:
    return pl.map_batches(operands, partial(_compute, function), dtype or pl.Float64, is_elementwise=True)


def quotient(a: pl.Expr, b: pl.Expr, dtype: pl.DataType | None = None) -> pl.Expr:
    return by_numpy(np.divide, a, b, dtype=dtype)


def _compute(function: np.ufunc, operands: Sequence[pl.Series]) -> pl.Series:
    columns = np.broadcast_arrays(*(operand.to_numpy() for operand in operands))
    # NumPy has short cuts of its own for a single value, which a spare row keeps it from taking.
    with np.errstate(all="ignore"):
        results = pl.Series(function(*(np.append(column, np.float32(1)) for column in columns))[:-1])
    for operand in operands:
        if operand.has_nulls():
            results = results.set(pl.Series(np.broadcast_to(operand.is_null().to_numpy(), len(results))), None)
    return results
