"""The encoding of web forms."""

import string

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import as_texts
from rsqldb_engine.formats.text.spans import spans_of
from rsqldb_engine.kernels import Out, kernel
from rsqldb_storage.common.values import Bytes, Integers

_UNESCAPED = (string.ascii_letters + string.digits + ".*_-").encode()
_WRITTEN_AS = np.zeros(256, np.uint8)
"""Zero for a byte that is escaped."""
_WRITTEN_AS[list(_UNESCAPED + b" ")] = list(_UNESCAPED + b"+")
_DIGITS = np.array(list(b"0123456789ABCDEF"), np.uint8)
_PERCENT = ord("%")


def url_encode(texts: pl.Series) -> pl.Series:
    data, spans = spans_of(texts)
    encoded, offsets = np.empty(3 * len(data), np.uint8), np.zeros(len(texts) + 1, np.int64)
    _encode(data, spans.starts, spans.ends, encoded, offsets)
    return as_texts(encoded[: offsets[-1]], offsets, texts.is_not_null().to_numpy())


@kernel
def _encode(data: Bytes, starts: Integers, ends: Integers, encoded: Out[Bytes], offsets: Out[Integers]) -> None:
    to = 0
    for row in range(len(starts)):
        for byte in data[starts[row] : ends[row]]:
            encoded[to] = _WRITTEN_AS[byte] or _PERCENT
            encoded[to + 1], encoded[to + 2] = _DIGITS[byte >> 4], _DIGITS[byte & 15]
            to += 1 if _WRITTEN_AS[byte] else 3
        offsets[row + 1] = to
