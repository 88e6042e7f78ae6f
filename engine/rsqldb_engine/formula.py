"""Column computations in which single rows may fail."""

from dataclasses import dataclass

import polars as pl

NOW = "_now"
"""An `INSTANT` column with the step's processing time, which a formula with `reads_clock` may read."""

RANDOM = "_random"
"""A UInt64 column of random bits, the same when a step is replayed, which a formula with `reads_random` may read."""


@dataclass(frozen=True, eq=False)
class Formula:
    """Named outputs computed from a batch's columns. None of its expressions may raise, whatever the data."""

    outputs: tuple[pl.Expr, ...]
    stages: tuple[tuple[pl.Expr, ...], ...] = ()
    """Intermediate columns, added stage by stage before the outputs, so that each is computed once."""
    failed: pl.Expr | None = None
    """True, and never null, where a row fails. Such a row's outputs mean nothing."""
    reason: pl.Expr | None = None
    """Why, as text. It is computed for the failed rows alone, and may read the stages."""
    reads_clock: bool = False
    reads_random: bool = False
