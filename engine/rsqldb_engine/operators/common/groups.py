"""Numbers the groups of a batch, so that the rest is numpy, whose calls cost far less than those of Polars."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, Mask, expand, is_sorted, project, stable_order
from rsqldb_engine.core.ordering import SortKey, sort
from rsqldb_engine.state.hashing import hash_rows, mix

Array = NDArray[Any]

_ROW = "_row"
_GROUP = "_by"
_WHOLE = (pl.Int64, pl.Int32, pl.Int16, pl.Int8, pl.Boolean)
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
"""Odd, so multiplying by it is one to one."""


@dataclass(frozen=True)
class GroupIndex:
    """Which of `count` groups each row is in. A group may be empty."""

    ids: Indices
    count: int
    known_first: Indices | None = None

    @classmethod
    def of(cls, keys: Sequence[pl.Series | Indices], height: int) -> Self:
        """Rows with equal keys, NULL being equal to NULL, numbered in the order in which they first appear."""
        varying = [key for key in map(_as_numbers, keys) if not _constant(key)] if height > 1 else []
        if not varying:
            return cls(np.zeros(height, np.int64), min(height, 1), np.zeros(min(height, 1), np.int64))
        leaders, numbers = _leaders(varying), np.arange(height)
        (first,) = (leaders == numbers).nonzero()
        numbers[first] = np.arange(len(first))
        return cls(numbers.take(leaders), len(first), first)

    @classmethod
    def by(cls, frame: pl.DataFrame, names: Sequence[str]) -> Self:
        return cls.of([frame.get_column(name) for name in names], frame.height)

    @cached_property
    def first(self) -> Indices:
        """Each group's first row."""
        if self.known_first is not None:
            return self.known_first
        return self.reduce(np.minimum, np.arange(len(self.ids)), len(self.ids))

    def reduce(self, operation: np.ufunc, values: Array, identity: float) -> Array:
        result = np.full(self.count, identity, values.dtype)
        with np.errstate(all="ignore"):
            operation.at(result, self.ids, values)
        return result

    def sum(self, values: Array) -> Array:
        if self.count == 1 and values.dtype.kind == "i":
            return np.asarray(values.sum(keepdims=True))
        return self.reduce(np.add, values, 0)


def sort_indices(frame: pl.DataFrame, order: Sequence[SortKey], ids: Indices | None = None) -> Indices:
    """The rows in a stable order: by `ids`, if given, and then by the keys."""
    if frame.height < 2 or not order:
        return np.arange(frame.height) if ids is None else stable_order(ids)
    numbers = [values for key in order if isinstance(values := _as_numbers(frame[key.column]), np.ndarray)]
    if len(numbers) == len(order):
        passes = [~values if key.descending else values for key, values in zip(order, numbers, strict=True)]
        return order_by(passes if ids is None else [ids, *passes])
    columns = project(frame, list(dict.fromkeys(key.column for key in order)))
    if ids is not None:
        columns, order = columns.hstack([pl.Series(_GROUP, ids)]), [SortKey(_GROUP), *order]
    return sort(columns.with_row_index(_ROW), order).get_column(_ROW).to_numpy().astype(np.int64)


def order_by(keys: Sequence[Indices]) -> Indices:
    """The rows in a stable order by some whole numbers, the first of which counts most."""
    indices = np.arange(len(keys[0]))
    for key in reversed(keys):
        if not is_sorted(values := key.take(indices)):
            indices = indices.take(stable_order(values))
    return indices


def take_or_null(values: pl.Series, indices: Indices) -> pl.Series:
    """The values at some places, and NULL for each negative one."""
    missing = indices < 0
    places = pl.Series(indices.astype(np.uint32))
    if missing.any():
        places = places.scatter(np.flatnonzero(missing), None)
    return values[places]


def spread(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[i]` copies of each i: which i each copy is of, and which copy it is, from zero."""
    return expand(np.zeros_like(counts), counts)


def differs(old: Iterable[pl.Series], new: Iterable[pl.Series], height: int) -> Mask:
    """True where two sets of columns differ. NULL equals NULL, and NaN equals NaN."""
    different = np.zeros(height, np.bool_)
    for before, after in zip(old, new, strict=True) if height else ():
        plain = not before.dtype.is_nested() and not before.has_nulls() and not after.has_nulls()
        different |= (before != after if plain else before.ne_missing(after)).to_numpy()
        if different.all():
            break
    return different


def _constant(key: pl.Series | Indices) -> bool:
    """A cheap test for a key that is the same throughout, as a batch's day or window is."""
    if not isinstance(key, np.ndarray) and (key.dtype != pl.String or key.has_nulls()):
        return False
    return bool(key[0] == key[-1] == key[len(key) // 2] and (key == key[0]).all())


def _leaders(columns: Sequence[pl.Series | Indices]) -> Array:
    """The first row with each row's keys. Hashes propose it, and the keys themselves confirm it."""
    hashes = _words(columns[0]) * _SCRAMBLE
    for column in columns[1:]:
        hashes ^= _words(column)
        hashes *= _SCRAMBLE
    leaders = _first_equal(hashes)
    if (len(columns) == 1 and isinstance(columns[0], np.ndarray)) or all(_follows(key, leaders) for key in columns):
        return leaders
    frame = pl.DataFrame([pl.Series(str(place), key) for place, key in enumerate(columns)])
    return frame.with_row_index(_ROW).select(pl.col(_ROW).first().over(frame.columns)).to_series().to_numpy()


def _first_equal(hashes: Array) -> Indices:
    """The first row in each slot of a table claims it. The rows that differ from that one try again."""
    count = len(hashes)
    bits = count.bit_length() + 1
    slots = (hashes >> np.uint64(64 - bits)).view(np.int64)
    table = np.full(2**bits, count, np.int32)
    np.minimum.at(table, slots, np.arange(count, dtype=np.int32))
    leaders = table.take(slots).astype(np.int64)
    (displaced,) = (hashes.take(leaders) != hashes).nonzero()
    if len(displaced):
        leaders[displaced] = displaced[_first_equal(mix(hashes[displaced]))]
    return leaders


def _as_numbers(key: pl.Series | Indices) -> pl.Series | Indices:
    if isinstance(key, np.ndarray) or key.has_nulls():
        return key
    return key.cast(pl.Int64).to_numpy() if key.dtype.is_temporal() or type(key.dtype) in _WHOLE else key


def _words(key: pl.Series | Indices) -> Array:
    if isinstance(key, np.ndarray):
        return key.view(np.uint64)
    # Polars's hash of text is faster than the stable one, and no result depends on it.
    return key.hash().to_numpy() if key.dtype == pl.String else hash_rows(key.to_frame(), [key.name])


def _follows(key: pl.Series | Indices, leaders: Indices) -> bool:
    if isinstance(key, np.ndarray):
        return bool((key.take(leaders) == key).all())
    return not differs([key], [take_or_null(key.rechunk(), leaders)], len(leaders)).any()
