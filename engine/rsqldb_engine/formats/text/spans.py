"""Byte ranges of a buffer, and their conversion to columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from rsqldb_engine.kernels import Out, kernel
from rsqldb_engine.kernels.intrinsics import VECTOR_BYTES, byte_at, bytes_equal, trailing_zeros
from rsqldb_storage.common import pieces
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

Selection = Mask | NDArray[np.integer[Any]] | slice

_USUAL_LINE_BYTES = 16


@dataclass(frozen=True, slots=True, eq=False)
class Spans:
    starts: Integers
    ends: Integers

    @staticmethod
    def empty(count: int) -> "Spans":
        return Spans(np.zeros(count, np.int64), np.zeros(count, np.int64))

    @staticmethod
    def of(values: Values) -> "Spans":
        return Spans(values.offsets[:-1].copy(), values.offsets[1:] - 1)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: Selection) -> "Spans":
        return Spans(self.starts[which], self.ends[which])

    def __setitem__(self, which: Selection, spans: "Spans") -> None:
        self.starts[which], self.ends[which] = spans.starts, spans.ends

    def is_filled(self) -> Mask:
        return self.ends > self.starts


def cut(data: Bytes, spans: Spans, present: Mask | None = None, *, binary: bool = False) -> Any:
    """A copy of each span, as an Arrow array: null where it is not `present`. Unless `binary`, each must be UTF-8."""
    return pieces.stretches(data, spans.starts, spans.ends, present, text=not binary)


def spans_of(texts: pl.Series) -> tuple[Bytes, Spans]:
    """The bytes of texts, end to end, and where each lies. NULL is empty."""
    array = (texts.fill_null("") if texts.has_nulls() else texts).to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return np.frombuffer(data or b"", np.uint8), Spans(bounds[:-1], bounds[1:])


def places_of(data: Bytes, byte: int) -> Integers:
    return np.flatnonzero(data == byte)


def line_ends(data: Bytes, start: int, stop: int, line_end: int) -> Integers:
    """The place after each one from `start` up to `stop`."""
    ends = np.empty((stop - start) // _USUAL_LINE_BYTES + 2 * VECTOR_BYTES, np.int64)
    count = _find_line_ends(data, start, stop, line_end, ends)
    if count > len(ends):
        _find_line_ends(data, start, stop, line_end, ends := np.empty(count, np.int64))
    return ends[:count]


def count_of(data: Bytes, byte: int) -> int:
    return _find_line_ends(data, 0, len(data), byte, np.empty(0, np.int64))


@kernel
def _find_line_ends(data: Bytes, at: int, stop: int, line_end: int, ends: Out[Integers]) -> int:
    """Gives their number, even if `ends` has no room for all."""
    count = 0
    while at < stop:
        if at + 2 * VECTOR_BYTES <= stop:
            found = bytes_equal(data, at, line_end) | bytes_equal(data, at + VECTOR_BYTES, line_end) << VECTOR_BYTES
            size = 2 * VECTOR_BYTES
        else:
            found, size = 1 if byte_at(data, at) == line_end else 0, 1
        while found:
            if count < len(ends):
                ends[count] = at + trailing_zeros(found) + 1
            count, found = count + 1, found & found - 1
        at += size
    return count


def count_within(places: Integers, spans: Spans) -> Integers:
    """How many of some rising places lie in each span."""
    return places.searchsorted(spans.ends) - places.searchsorted(spans.starts)


def is_ascii(data: Bytes) -> bool:
    return bool(data.max(initial=0) < 128)


def invalid_utf8(data: Bytes) -> Integers:
    """The places of the bytes that are no part of a character."""
    if is_ascii(data) or _is_utf8(data):
        return np.zeros(0, np.int64)
    marked = str(data.data, "utf-8", "surrogateescape").encode("utf-8", "replace")
    return np.flatnonzero(np.frombuffer(marked, np.uint8) != data)


def _is_utf8(data: Bytes) -> bool:
    buffers = [None, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(np.ascontiguousarray(data))]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def without_byte_order_marks(data: Bytes, spans: Spans) -> Spans:
    marked = data.take(spans.starts, mode="clip") == 0xEF
    if not marked.any():
        return spans
    marked &= (data.take(spans.starts + 1, mode="clip") == 0xBB) & (data.take(spans.starts + 2, mode="clip") == 0xBF)
    return Spans(spans.starts + 3 * marked, spans.ends)


def without_carriage_returns(data: Bytes, spans: Spans) -> Spans:
    return Spans(spans.starts, spans.ends - (spans.is_filled() & (data[spans.ends - 1] == ord("\r"))))


def blocks(values: Values, size_bytes: int) -> Iterator[Values]:
    """Consecutive parts of about this size, and at least one. A larger value is a part by itself."""
    if len(values.data) <= size_bytes:
        yield values
        return
    start = 0
    while start < len(values):
        stop = max(int(values.offsets.searchsorted(values.offsets[start] + size_bytes, "right")) - 1, start + 1)
        yield values.slice(start, stop)
        start = stop


def values_of(text: pl.Series) -> Values:
    """Each text as a value; null as a missing one."""
    return Values.from_arrow(text.to_arrow())


def readable(values: Values) -> pl.Series:
    """Values as text for a person to read, whatever bytes they hold."""
    data, invalid = values.data, invalid_utf8(values.data)
    if len(invalid):
        data = data.copy()
        data[invalid] = ord("?")
    return pl.Series(cut(data, Spans.of(values), ~values.is_missing()))
