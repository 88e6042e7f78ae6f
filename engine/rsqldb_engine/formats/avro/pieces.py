"""Columns of encoded values, as Arrow arrays of bytes that can be joined side by side."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from rsqldb_storage.common import varints
from rsqldb_storage.common.pieces import join, piece
from rsqldb_storage.common.values import Bytes, Integers, Mask

Pieces = Any
_DECIMAL_BYTES = 16


def of_rows(rows: Bytes, sizes: Integers | None = None) -> Pieces:
    """Each row of a matrix, or the first so many bytes of it."""
    if sizes is None:
        return _pieces(rows.ravel(), np.full(len(rows), rows.shape[1]))
    return _pieces(rows[np.arange(rows.shape[1]) < sizes[:, None]], sizes)


def constant(content: bytes, count: int) -> Pieces:
    return of_rows(np.tile(np.frombuffer(content, np.uint8), (count, 1)))


def numbers(values: Integers) -> Pieces:
    """As zigzag varints."""
    return varints.interleave([varints.column(values)]) if len(values) else constant(b"", 0)


def decimals(column: pl.Series, size: int | None) -> tuple[Pieces, Mask]:
    """In two's complement, in `size` bytes or the fewest; and which do not fit."""
    array = column.rechunk().to_arrow()
    digits = np.frombuffer(array.buffers()[1], np.uint8).reshape(-1, _DECIMAL_BYTES)[array.offset :][: len(array)]
    fill = np.where(digits[:, -1:] > 0x7F, 0xFF, 0).astype(np.uint8)
    differing = digits ^ fill
    differing[:, 1:] |= differing[:, :-1] >> 7  # The top bit of the first byte written is the sign.
    needed = np.maximum(((differing > 0) * np.arange(1, _DECIMAL_BYTES + 1)).max(axis=1), 1)
    sizes = needed if size is None else np.full(len(digits), size)
    places = sizes[:, None] - 1 - np.arange(int(sizes.max(initial=1)))
    rows = np.take_along_axis(np.hstack([digits, fill]), places.clip(0, _DECIMAL_BYTES), axis=1)
    return of_rows(rows, sizes), needed > sizes


def with_lengths(pieces: Pieces) -> Pieces:
    return join(numbers(pl.Series(pc.binary_length(pieces)).to_numpy()), pieces)


def runs(pieces: Pieces, counts: Integers) -> Pieces:
    """Each joins the next so many."""
    bounds = np.frombuffer(pieces.buffers()[1], np.int64)[pieces.offset :][np.concatenate(([0], counts.cumsum()))]
    return pa.Array.from_buffers(pa.large_binary(), len(counts), [None, pa.py_buffer(bounds), pieces.buffers()[2]])


def chosen(columns: list[Pieces], rows: Integers) -> Pieces:
    """Of all the columns, end to end."""
    return pa.concat_arrays(columns).take(pl.Series(rows).to_arrow())


def _pieces(data: Bytes, sizes: Integers) -> Pieces:
    return piece(np.ascontiguousarray(data), np.concatenate(([0], sizes.cumsum())))
