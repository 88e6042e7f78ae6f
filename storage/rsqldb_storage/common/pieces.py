"""Cuts a byte range out of every record, and joins such pieces into records, with Arrow's kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rsqldb_storage.common.values import NEWLINE, Bytes, Integers, Mask, Values

Piece: TypeAlias = Any
"""An Arrow array of binaries, with an entry for each record."""

_SHORT_BYTES = 256  # Only such constants are kept, as a header's name is a client's text.


def piece(data: Bytes, bounds: Integers) -> Piece:
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def lines(column: Values) -> Piece:
    """Each value with its newline."""
    return piece(column.data, column.offsets)


def sizes(parts: Sequence[Piece]) -> Integers:
    """How many bytes each record has in all of them."""
    first, *others = (np.frombuffer(part.buffers()[1], np.int64, len(part) + 1) for part in parts)
    bounds = sum(others, first)
    return bounds[1:] - bounds[:-1]


def buffers(made: Piece) -> tuple[Bytes, Integers]:
    """Of a piece that Arrow has just made, so that they may be changed."""
    _, offsets, data = made.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(made) + 1)
    return np.frombuffer(data, np.uint8, bounds[-1]), bounds


def stretches(data: Bytes, starts: Integers, ends: Integers, present: Mask | None = None, *, text: bool = False) -> Any:
    """A copy of each byte range, which must be within the data, or null where it is not `present`.

    With `text` the result is an array of strings, and each range must be UTF-8.
    """
    count = len(starts)
    bounds = np.zeros(2 * count + 1, np.int64)
    bounds[0:-1:2], bounds[1::2] = starts, ends
    # Every other string of this array is a range. Those in between, whose bounds mean nothing, are never looked at.
    bounds[-1] = len(data)
    kind = pa.large_string() if text else pa.large_binary()
    strings = pa.Array.from_buffers(kind, 2 * count, [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    valid = None if present is None or present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return strings.take(pa.Array.from_buffers(pa.int64(), count, [valid, pa.py_buffer(np.arange(0, 2 * count, 2))]))


def cut(data: Bytes, starts: Integers, lengths: Integers) -> Values:
    """A negative length is a missing value. Each is taken with the byte after it, which then becomes its newline."""
    taken, offsets = buffers(stretches(data, starts, starts + np.maximum(lengths, 0) + 1))
    taken[offsets[1:] - 1] = NEWLINE
    missing = lengths < 0
    return Values(taken, offsets, missing if np.count_nonzero(missing) else None)


def bare(column: Values) -> Piece:
    """Without newlines, and empty where a value is missing."""
    return Values(column.data, column.offsets).to_arrow()


def join(*parts: Piece | bytes) -> Piece:
    """Joins the pieces record by record. A plain `bytes` is repeated in every record."""
    arguments = [_constant(part) if isinstance(part, bytes) else part for part in (*parts, b"")]
    return pc.call_function("binary_join_element_wise", arguments)


def _constant(text: bytes) -> Any:
    return _short_constant(text) if len(text) <= _SHORT_BYTES else _scalar(text)


def _scalar(text: bytes) -> Any:
    """Made from buffers, since Arrow imports pandas to convert a Python object."""
    return piece(np.frombuffer(text, np.uint8), np.array([0, len(text)], np.int64))[0]


_short_constant = lru_cache(256)(_scalar)
