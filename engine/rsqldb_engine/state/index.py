"""How a collection's rows are sorted, and what to search for.

A row's sort key is made of floats: 53 bits of its key's hash, and its order value mapped to a *place*. The mapping
keeps the order but may give different values one place, so whatever a search finds is confirmed on the true columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rsqldb_engine.ordering import SortKey
from rsqldb_engine.state.arrays import Floats, Indices, Keys, physical
from rsqldb_engine.state.hashing import hash_rows

_EXACT_INTEGERS = 2.0**53
_LARGEST_PLACE = 1e308


@dataclass
class Ranges:
    """Inclusive ranges of sort keys, one for each probe."""

    low: Keys
    high: Keys
    limit: Indices | None = None
    """How many live rows are wanted, ties aside."""
    from_end: bool = False

    def take(self, which: Indices) -> "Ranges":
        low = self.low[which]
        high = low if self.high is self.low else self.high[which]
        return Ranges(low, high, None if self.limit is None else self.limit[which], self.from_end)


@dataclass(frozen=True)
class Index:
    key: tuple[str, ...]
    order: SortKey | None
    order_first: bool

    def sort_keys(self, rows: pl.DataFrame) -> Keys:
        if self.order is None:
            return self._hashes(rows)
        return self._join(self._hashes(rows), self.places(rows.get_column(self.order.column)))

    def ranges(self, probes: pl.DataFrame, low: pl.Series | None, high: pl.Series | None) -> Ranges:
        hashes = self._hashes(probes)
        if self.order is None:
            return Ranges(hashes, hashes)
        if low is not None and low is high:
            point = self._join(hashes, self.places(low))
            return Ranges(point, point)
        if self.order.descending:
            low, high = high, low
        return Ranges(
            self._join(hashes, -np.inf if low is None else self.places(low)),
            self._join(hashes, np.inf if high is None else self.places(high)),
        )

    def places(self, values: pl.Series) -> Floats:
        """Floats that never fall as the values go on in the collection's order."""
        assert self.order is not None
        return self._directed(_approximate(values), values)

    def exact_places(self, columns: Sequence[pl.Series]) -> list[Floats]:
        """Places for the values of all the columns, which are equal only where the values are."""
        approximate = [_approximate(column) for column in columns]
        if not all(map(_is_exact, columns, approximate)):
            ranks = physical(pl.concat(columns, how="vertical").rank("dense")).astype(np.float64)
            approximate = np.split(ranks, np.cumsum([len(column) for column in columns[:-1]], dtype=np.int64))
        return list(map(self._directed, approximate, columns))

    def _directed(self, places: Floats, values: pl.Series) -> Floats:
        assert self.order is not None
        if self.order.descending:
            places = 0.0 - places
        if values.has_nulls():
            places = np.where(values.is_null().to_numpy(), np.inf if self.order.nulls_last else -np.inf, places)
        return places

    def _hashes(self, rows: pl.DataFrame) -> Floats:
        return (hash_rows(rows, self.key) >> np.uint64(11)).view(np.int64).astype(np.float64)

    def _join(self, hashes: Floats, places: Floats | float) -> Keys:
        keys = np.empty(len(hashes), np.complex128)
        keys.real, keys.imag = (places, hashes) if self.order_first else (hashes, places)
        return keys


def _is_whole(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype.is_temporal() or dtype in (pl.Boolean, pl.Null)


def _is_exact(values: pl.Series, places: Floats) -> bool:
    if not (_is_whole(values.dtype) or values.dtype.is_float() or values.dtype.is_decimal()):
        return False
    return bool(np.abs(places).max(initial=0) < (_LARGEST_PLACE if values.dtype.is_float() else _EXACT_INTEGERS))


def _approximate(values: pl.Series) -> Floats:
    dtype = values.dtype
    if dtype.is_float():
        # `fmin` also turns NaN, which sorts above all numbers, into the largest place.
        floats: Floats = np.maximum(np.fmin(physical(values).astype(np.float64), _LARGEST_PLACE), -_LARGEST_PLACE)
        return floats + 0.0
    if dtype.is_decimal() or dtype in (pl.Int128, pl.UInt128):
        return physical(values.to_physical().cast(pl.Float64))
    if _is_whole(dtype):
        return physical(values).astype(np.float64)
    if dtype in (pl.String, pl.Binary):
        prefixes = values.cast(pl.Binary).fill_null(b"").bin.slice(0, 8).to_numpy().astype("S8")
        return prefixes.view(">u8").astype(np.float64)
    return np.zeros(len(values))
