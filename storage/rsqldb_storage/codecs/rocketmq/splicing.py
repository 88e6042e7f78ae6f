"""Cuts byte ranges out of buffers and joins them, a whole column at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rsqldb_storage.common.values import NEWLINE, Bytes, Integers, Mask, Values


class ByteRanges(NamedTuple):
    """One range of `data` for each row."""

    data: Bytes
    starts: Integers
    sizes: Integers

    @staticmethod
    def of(column: Values) -> ByteRanges:
        return ByteRanges(column.data, column.offsets[:-1], column.lengths())

    @staticmethod
    def of_records(records: Any) -> ByteRanges:
        """The bytes of each element of a numpy array."""
        count, size = len(records), records.dtype.itemsize
        return ByteRanges(records.view(np.uint8), np.arange(count) * size, np.full(count, size))

    @staticmethod
    def constant(text: bytes, where: Mask) -> ByteRanges:
        """`text` in the rows that are marked, and nothing in the others."""
        return ByteRanges(np.frombuffer(text, np.uint8), np.zeros(len(where), np.int64), where * len(text))

    def joined(self) -> Bytes:
        bounds = np.stack([self.starts, self.starts + self.sizes], axis=1).ravel()
        return Values(self.data, bounds).take(np.arange(0, len(bounds), 2)).data

    def to_values(self, missing: Mask | None = None) -> Values:
        """The ranges as a column. Each range must have a byte after it."""
        data = np.require(self._replace(sizes=self.sizes + 1).joined(), requirements="W")
        offsets = np.concatenate(([0], np.cumsum(self.sizes + 1)))
        data[offsets[1:] - 1] = NEWLINE
        return Values(data, offsets, missing if missing is not None and missing.any() else None)


def weave(parts: Sequence[ByteRanges]) -> Bytes:
    """Concatenates, row after row, each row's range from every part."""
    bases = np.cumsum([0, *(len(part.data) for part in parts)])
    starts = np.stack([part.starts + base for part, base in zip(parts, bases, strict=False)], axis=1)
    sizes = np.stack([part.sizes for part in parts], axis=1)
    return ByteRanges(np.concatenate([part.data for part in parts]), starts.ravel(), sizes.ravel()).joined()


def weave_values(parts: Sequence[ByteRanges]) -> Values:
    parts = [*parts, ByteRanges.constant(b"\n", np.ones(len(parts[0].sizes), np.bool_))]
    return Values(weave(parts), np.concatenate(([0], np.cumsum(sum(part.sizes for part in parts)))))


def read_at(data: Bytes, places: Integers, dtype: Any) -> Any:
    """The value of that type at each position, aligned or not. A position out of bounds raises IndexError."""
    size = np.dtype(dtype).itemsize
    return np.ndarray(max(len(data) - size + 1, 0), dtype, data, strides=(1,))[places]


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
