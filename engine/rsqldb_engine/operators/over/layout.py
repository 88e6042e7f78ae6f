"""Computes the bounds of partitions, peer groups and frames among sorted rows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import Indices, Mask, gather, physical, project
from rsqldb_engine.core.ordering import SortKey
from rsqldb_engine.core.zones import DAY_US
from rsqldb_engine.operators.common.frames import starts_of_runs
from rsqldb_engine.operators.common.groups import Array, differs
from rsqldb_engine.operators.over.calls import Frame

Spans = tuple[Indices, Indices]
"""For each row, a first row and the one after a last."""

_INT64 = np.iinfo(np.int64)


class FrameLayout:
    """Rows sorted by the ascending numbers of their partitions, and then by `order`."""

    def __init__(self, rows: pl.DataFrame, partitions: Indices, order: Sequence[SortKey]) -> None:
        self.rows = rows
        self.places = np.arange(rows.height)
        self.begins_partition = starts_of_runs(partitions)
        self._partitions = partitions
        self._order = order

    @cached_property
    def partition(self) -> Spans:
        return _runs(self.begins_partition)

    @cached_property
    def begins_peers(self) -> Mask:
        begins, count = self.begins_partition.copy(), max(self.rows.height - 1, 0)
        if self._order:
            values = project(self.rows, list(dict.fromkeys(key.column for key in self._order)))
            begins[1:] |= differs(values.head(count), values.tail(count), count)
        return begins

    @cached_property
    def peers(self) -> Spans:
        return _runs(self.begins_peers)

    def only(self, places: Indices) -> "FrameLayout":
        return FrameLayout(gather(self.rows, places), self._partitions[places], self._order)

    def frames(self, frame: Frame) -> Spans:
        starts = self._bound(frame, frame.start, side=0)
        return starts, np.maximum(starts, self._bound(frame, frame.end, side=1))

    def _bound(self, frame: Frame, offset: float | None, side: int) -> Indices:
        if offset is None:
            return self.partition[side]
        if frame.unit == "rows":
            shift = max(-len(self.places) - 1, min(int(offset), len(self.places)))
            return np.clip(self.places + (shift + side), *self.partition)
        if offset == 0 or not len(self.places):
            return self.peers[side]
        return self._bound_by_value(offset, side)

    def _bound_by_value(self, offset: float, side: int) -> Indices:
        """Values become their ranks, so that one search of exact integers serves all partitions."""
        key = self._order[0]
        column = self.rows[key.column]
        values = _numbers(column)
        distance = in_units(offset, column.dtype)
        if values.dtype.kind != "f":
            distance = math.floor(distance) if side else math.ceil(distance)
        distinct, ranks = np.unique(values, return_inverse=True)
        moved = _saturating_add(distinct, -distance if key.descending else distance)
        bounds = distinct.searchsorted(moved, "right" if side != key.descending else "left")[ranks]
        if key.descending:
            ranks, bounds = len(distinct) - 1 - ranks, len(distinct) - bounds
        nulls = column.is_null().to_numpy() if column.has_nulls() else np.zeros(len(values), np.bool_)
        ranks[nulls] = len(distinct) if key.nulls_last else -1
        base = self._partitions * (len(distinct) + 2)
        return np.where(nulls, self.peers[side], (base + ranks).searchsorted(base + bounds))


def in_units(offset: float, dtype: pl.DataType) -> Fraction | int:
    """A range's offset in the units of the numbers behind a column."""
    exact = Fraction(str(offset))
    if isinstance(dtype, pl.Decimal):
        return exact * int(10**dtype.scale)
    return exact / DAY_US if dtype == pl.Date else exact * 1000 if dtype == pl.Time else exact


def _numbers(column: pl.Series) -> Array:
    if not column.dtype.is_float():
        whole = (column.to_physical() if column.dtype.is_decimal() else column).cast(pl.Int64, strict=False)
        if whole.null_count() == column.null_count():
            return physical(whole)
    return physical(column.to_physical().cast(pl.Float64))


def _saturating_add(values: Array, distance: Fraction | int) -> Array:
    if values.dtype.kind == "f":
        return np.asarray(values + float(distance))
    whole = max(-_INT64.max, min(int(distance), _INT64.max))
    return np.asarray(np.clip(values, _INT64.min - min(whole, 0), _INT64.max - max(whole, 0)) + whole)


def _runs(begins: Mask) -> Spans:
    edges = np.append(np.flatnonzero(begins), len(begins))
    runs = np.cumsum(begins)
    return edges[runs - 1], edges[runs]
