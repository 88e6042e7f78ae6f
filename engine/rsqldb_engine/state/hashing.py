"""A hash of rows that is the same in every process and release, since stored state is sorted by it.

Values that SQL groups together hash alike: all NULLs, all NaNs, both zeros, and an integer of any width.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl
import polars_hash
from numpy.typing import NDArray

from rsqldb_engine.core.arrays import Indices, expand, physical
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import shift_right

Hashes = NDArray[np.uint64]

HASH_BITS = 53
"""How much of a hash state is indexed by: what a float holds exactly."""

_WHOLE_NUMBERS = frozenset({pl.Int64, pl.Int32, pl.Datetime, pl.Date})
"""The commonest types of key, which skip the tests for the others."""
_NULL = np.uint64(0x6A09E667F3BCC908)
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (
    word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def hash_rows(frame: pl.DataFrame, columns: Sequence[str]) -> Hashes:
    """64 well-mixed bits for each row's values in `columns`. Names do not count; their order does."""
    return _combine([frame.get_column(name) for name in columns], frame.height)


def mix(words: Hashes) -> Hashes:
    hashes = np.zeros(len(words), np.int64)
    _mix_in(hashes, np.ascontiguousarray(words).view(np.int64))
    return hashes.view(np.uint64)


@subroutine
def mixed(word: int) -> int:
    """SplitMix64's step: a one-to-one scramble."""
    word += _GOLDEN
    word = (word ^ shift_right(word, 30)) * _FIRST_FACTOR
    word = (word ^ shift_right(word, 27)) * _SECOND_FACTOR
    return word ^ shift_right(word, 31)


@kernel
def _mix_in(hashes: Out[Indices], words: Indices) -> None:
    for row in range(len(hashes)):
        hashes[row] = mixed(hashes[row] ^ words[row])


def _combine(columns: Sequence[pl.Series], height: int) -> Hashes:
    hashes = np.zeros(height, np.int64)
    for column in columns:
        _mix_in(hashes, _words(column).view(np.int64))
    return hashes.view(np.uint64)


def _words(values: pl.Series) -> Hashes:
    words = _words_of_present(values)
    return np.where(values.is_null().to_numpy(), _NULL, words) if values.has_nulls() else words


def _words_of_present(values: pl.Series) -> Hashes:
    dtype = values.dtype
    if type(dtype) in _WHOLE_NUMBERS:
        return physical(values).astype(np.int64, copy=False).view(np.uint64)
    if dtype in (pl.String, pl.Binary):
        return physical(values.to_frame().select(_bytes_hash()).to_series())
    if dtype.is_float():
        floats = physical(values).astype(np.float64) + 0.0
        return np.where(np.isnan(floats), np.nan, floats).view(np.uint64)
    if dtype.is_decimal() or dtype in (pl.Int128, pl.UInt128):
        values = values.to_physical().cast(pl.Int64, wrap_numerical=True)
    elif isinstance(dtype, pl.Struct):
        return _combine(values.struct.unnest().get_columns(), len(values))
    elif dtype.is_nested():
        return _list_words(values.arr.to_list() if isinstance(dtype, pl.Array) else values.to_physical())
    elif dtype in (pl.Categorical, pl.Enum):
        return _words_of_present(values.cast(pl.String))
    return physical(values).astype(np.int64, copy=False).view(np.uint64)


@cache
def _bytes_hash() -> pl.Expr:
    hashed: pl.Expr = polars_hash.NonCryptographicHashingNameSpace(pl.first()).xxh3_64()
    return hashed


def _list_words(lists: pl.Series) -> Hashes:
    lengths = physical(lists.list.len()).astype(np.int64)
    words = lengths.astype(np.uint64)
    if lengths.any():
        owners, positions = expand(np.zeros_like(lengths), lengths)
        elements = lists.filter(pl.Series(lengths > 0)).explode()
        np.add.at(words, owners, mix(mix(positions.view(np.uint64)) ^ _words(elements)))
    return words
