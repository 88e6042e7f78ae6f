"""Numbers the groups of a batch, so that the rest is numpy, whose calls cost far less than those of Polars."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.ordering import SortKey, sort
from rsqldb_engine.state.arrays import Indices, Mask, stable_order
from rsqldb_engine.state.probing import project

Array = NDArray[Any]

_ROW = "_row"
_GROUP = "_by"
_SLOTS_PER_ROW = 8
"""Whole numbers address a table directly where their range is no more than this many times their count."""


@dataclass(frozen=True)
class Groups:
    """Which of `count` groups each row is in. A group may be empty."""

    ids: Indices
    count: int

    @classmethod
    def of(cls, keys: Sequence[pl.Series | Indices], height: int) -> Self:
        """Rows with equal keys, NULL being equal to NULL, numbered in the order in which they first appear."""
        varying = [key for key in keys if height > 1 and not _constant(key)]
        if not varying:
            return cls(np.zeros(height, np.int64), min(height, 1))
        rows = np.arange(height)
        leaders = _leaders_by_address(varying, rows)
        if leaders is None:
            leaders = _leaders_by_hash(varying)
        first = np.flatnonzero(leaders == rows)
        rows[first] = np.arange(len(first))
        return cls(rows[leaders], len(first))

    @classmethod
    def by(cls, frame: pl.DataFrame, names: Sequence[str]) -> Self:
        return cls.of([frame.get_column(name) for name in names], frame.height)

    @cached_property
    def first(self) -> Indices:
        """Each group's first row."""
        return self.reduce(np.minimum, np.arange(len(self.ids)), len(self.ids))

    def reduce(self, operation: np.ufunc, values: Array, identity: float) -> Array:
        result = np.full(self.count, identity, values.dtype)
        with np.errstate(all="ignore"):
            operation.at(result, self.ids, values)
        return result

    def sum(self, values: Array) -> Array:
        return self.reduce(np.add, values, 0)


def sort_indices(frame: pl.DataFrame, order: Sequence[SortKey], ids: Indices | None = None) -> Indices:
    """The rows in a stable order: by `ids`, if given, and then by the keys."""
    if frame.height < 2 or not order:
        return np.arange(frame.height) if ids is None else stable_order(ids)
    columns = project(frame, list(dict.fromkeys(key.column for key in order)))
    if ids is not None:
        columns, order = columns.hstack([pl.Series(_GROUP, ids)]), [SortKey(_GROUP), *order]
    return sort(columns.with_row_index(_ROW), order).get_column(_ROW).to_numpy().astype(np.int64)


def take_or_null(values: pl.Series, indices: Indices) -> pl.Series:
    """The values at some places, and NULL for each negative one."""
    missing = indices < 0
    places = pl.Series(indices.astype(np.uint32))
    if missing.any():
        places = places.scatter(np.flatnonzero(missing), None)
    return values.gather(places)


def spread(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[i]` copies of each i: which i each copy is of, and which copy it is, from zero."""
    source = np.repeat(np.arange(len(counts)), counts)
    return source, np.arange(len(source)) - (np.cumsum(counts) - counts)[source]


def run_starts(*keys: Array) -> Mask:
    """True where a row differs from the one before it."""
    starts = np.zeros(len(keys[0]), np.bool_)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def differs(old: Iterable[pl.Series], new: Iterable[pl.Series], height: int) -> Mask:
    """True where two sets of columns differ. NULL equals NULL, and NaN equals NaN."""
    different = np.zeros(height, np.bool_)
    for before, after in zip(old, new, strict=True):
        if different.all():
            break
        plain = not before.dtype.is_nested() and not before.has_nulls() and not after.has_nulls()
        different |= (before != after if plain else before.ne_missing(after)).to_numpy()
    return different


def _constant(key: pl.Series | Indices) -> bool:
    """A cheap test for text that is the same throughout, as a batch's day is."""
    if isinstance(key, np.ndarray) or key.dtype != pl.String or key.has_nulls():
        return False
    return bool(key[0] == key[-1] == key[len(key) // 2] and (key == key[0]).all())


def _leaders_by_address(keys: Sequence[pl.Series | Indices], rows: Indices) -> Indices | None:
    """The first row with each row's keys, where those are whole numbers close together."""
    limit = max(_SLOTS_PER_ROW * len(rows), 1024)
    addresses, slots = np.zeros(len(rows), np.int64), 1
    for key in keys:
        numbers = _whole_numbers(key)
        if numbers is None:
            return None
        low, high = int(numbers.min()), int(numbers.max())
        if low == high:
            continue
        offsets, width = numbers.astype(np.int64, copy=False) - low, high - low + 1
        if slots * width > limit and width < 2**63:
            # The bounds of windows are far apart, but evenly so.
            stride = int(np.gcd.reduce(offsets[:: len(rows) // 64 + 1], initial=high - low))
            width = (high - low) // stride + 1
            if slots * width > limit or ((strides := offsets // stride) * stride != offsets).any():
                return None
            offsets = strides
        if slots * width > limit:
            return None
        addresses, slots = addresses * width + offsets, slots * width
    table = np.full(slots, len(rows), np.int32)
    np.minimum.at(table, addresses, rows.astype(np.int32))
    return table[addresses].astype(np.int64)


def _whole_numbers(key: pl.Series | Indices) -> Array | None:
    if isinstance(key, np.ndarray):
        return key
    whole = key.dtype.is_temporal() or key.dtype in (pl.Int64, pl.Int32, pl.Int16, pl.Int8)
    return key.to_physical().to_numpy() if whole and not key.has_nulls() else None


def _leaders_by_hash(keys: Sequence[pl.Series | Indices]) -> Indices:
    frame = pl.DataFrame([pl.Series(str(place), key) for place, key in enumerate(keys)])
    leaders = frame.with_row_index(_ROW).select(pl.col(_ROW).first().over(frame.columns))
    return leaders.to_series().to_numpy().astype(np.int64)
