"""Sort orders. Every sort is stable, so that ties keep their order of arrival."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class SortKey:
    """One column of a sort order."""

    column: str
    descending: bool = False
    nulls_last: bool = True
    """Where NULLs stand in the result, whichever the direction."""


def sort(frame: pl.DataFrame, order: Sequence[SortKey]) -> pl.DataFrame:
    if not order or frame.height < 2:
        return frame
    return frame.sort(
        [key.column for key in order],
        descending=[key.descending for key in order],
        nulls_last=[key.nulls_last for key in order],
        maintain_order=True,
    )


def sorted_by(values: pl.Expr, order: Sequence[SortKey]) -> pl.Expr:
    """`values` in that order, as within a group."""
    if not order:
        return values
    return values.sort_by(
        [key.column for key in order],
        descending=[key.descending for key in order],
        nulls_last=[key.nulls_last for key in order],
        maintain_order=True,
    )
