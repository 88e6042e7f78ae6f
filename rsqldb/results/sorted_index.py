"""A secondary index of a row cache: the positions of its rows, in the order of one column."""

import numpy as np
import numpy.typing as npt
import polars as pl

Positions = npt.NDArray[np.int64]

_MIN_UNSORTED_ROWS = 10_000


class SortedIndex:
    """Covers the first `length` rows, dead or alive. Readers scan the rows after those, until it is built again."""

    def __init__(self, column: pl.Series) -> None:
        self.length = len(column)
        order = column.arg_sort(nulls_last=True)
        known = self.length - column.null_count()
        self._values = column.gather(order[:known]).rechunk()
        positions = order.to_numpy().astype(np.int64)
        self._positions, self._nulls = positions[:known], positions[known:]

    def is_outdated(self, rows: int) -> bool:
        return rows - self.length > max(_MIN_UNSORTED_ROWS, self.length // 50)

    def between(self, low: pl.Series | None, high: pl.Series | None) -> Positions:
        """Each bound is one value, and is included."""
        start = 0 if low is None else self._values.search_sorted(low, "left").item()
        end = len(self._values) if high is None else self._values.search_sorted(high, "right").item()
        return self._positions[start:end]

    def first(self, count: int, *, descending: bool, nulls_last: bool) -> Positions:
        """At least so many from the start of that order, with all that tie with the last of them."""
        if count >= len(self._values):
            return np.concatenate([self._positions, self._nulls])
        bound = self._values.slice(-count if descending else count - 1, 1)
        found = self.between(bound, None) if descending else self.between(None, bound)
        return found if nulls_last else np.concatenate([found, self._nulls])
