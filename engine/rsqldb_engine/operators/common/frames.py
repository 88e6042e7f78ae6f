"""Operations on whole batches that several operators share."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, Mask, gather, stable_order, stack
from rsqldb_engine.core.batch import ORIGIN, SHARD_WATERMARK, WEIGHT, WRITE_SEQUENCE
from rsqldb_engine.operators.common.groups import GroupIndex, differs


def count_in(groups: GroupIndex, chosen: Mask) -> Indices:
    """How many of each group's rows are chosen."""
    return np.bincount(groups.ids[chosen], minlength=groups.count)


def places_in(groups: GroupIndex, chosen: Mask) -> Indices:
    """For each chosen row, how many chosen rows of its group come before it. It is 0 for the others."""
    (rows,) = chosen.nonzero()
    rows = rows[stable_order(groups.ids[rows])]
    places = np.zeros(len(chosen), np.int64)
    places[rows] = places_within(groups.ids[rows])
    return places


def last_rows(groups: GroupIndex) -> Indices:
    return groups.reduce(np.maximum, np.arange(len(groups.ids)), 0)


def starts_of_runs(values: NDArray[Any]) -> Mask:
    """Where a value differs from the one before."""
    starts = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def places_within(values: NDArray[Any]) -> Indices:
    """Each value's place in its run of equal ones, from 0."""
    positions = np.arange(len(values))
    return positions - np.maximum.accumulate(positions * starts_of_runs(values))


def same_rows(left: pl.DataFrame, right: pl.DataFrame, columns: Collection[str]) -> Mask:
    """Where two frames of one height agree in all these columns. NULL equals NULL."""
    return ~differs(map(left.get_column, columns), map(right.get_column, columns), left.height)


def where(rows: pl.DataFrame, chosen: Mask) -> pl.DataFrame:
    return rows if chosen.all() else gather(rows, chosen.nonzero()[0])


def with_column(rows: pl.DataFrame, name: str, values: NDArray[Any]) -> pl.DataFrame:
    return rows.hstack([pl.Series(name, values)])


def integers(rows: pl.DataFrame, name: str) -> Indices:
    """A column of integers or times that has no NULLs."""
    return rows.get_column(name).cast(pl.Int64).to_numpy()


def hidden_columns(rows: pl.DataFrame) -> list[str]:
    names = rows.columns
    return [name for name in (WEIGHT, ORIGIN, SHARD_WATERMARK, WRITE_SEQUENCE) if name in names]


def weights_of(rows: pl.DataFrame) -> Indices:
    """The rows' weights, which are all 1 in an append-only batch."""
    return integers(rows, WEIGHT) if WEIGHT in rows.columns else np.ones(rows.height, np.int64)


def weighted(rows: pl.DataFrame, weight: int | Indices) -> pl.DataFrame:
    return with_column(rows, WEIGHT, np.full(rows.height, weight, np.int8))


def repeated(rows: pl.DataFrame, copies: Indices, *, updating: bool) -> pl.DataFrame:
    """Each row so many times; a negative number removes it so many times."""
    sizes = np.abs(copies)
    if not (sizes == 1).all():
        owners = np.repeat(np.arange(rows.height), sizes)
        rows, copies = gather(rows, owners), np.sign(copies)[owners]
    return weighted(rows, copies) if updating else rows


def uncancelled(changes: pl.DataFrame) -> Mask:
    """Which changes are left once each removal has cancelled an addition of an equal row, if there is one."""
    added = weights_of(changes) > 0
    if added.all() or not added.any():
        return np.ones(changes.height, np.bool_)
    groups = GroupIndex.by(changes, [name for name in changes.columns if name != WEIGHT])
    cancelled = np.minimum(count_in(groups, added), count_in(groups, ~added))
    if not cancelled.any():
        return np.ones(changes.height, np.bool_)
    return places_in(groups, added) + places_in(groups, ~added) >= cancelled[groups.ids]


def one_batch(parts: Iterable[pl.DataFrame | None]) -> pl.DataFrame | None:
    """The parts end to end, or None if they have no rows."""
    filled = [part for part in parts if part is not None and part.height]
    return stack(filled) if filled else None
