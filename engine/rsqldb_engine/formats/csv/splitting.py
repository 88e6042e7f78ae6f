"""The kernel that splits rows of CSV into cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.text.spans import Spans
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import VECTOR_BYTES, byte_at, bytes_equal, trailing_zeros
from rsqldb_storage.common.values import Bytes, Integers

NULL, PLAIN, ESCAPED = range(3)
"""The kinds of cell. An escaped one holds doubled quotes."""

UNSOUND = -1
"""The count of a row in which a quote is not closed, or text follows it."""

_SPACE, _DOUBLE_QUOTE, _RETURN, _NEWLINE = b' "\r\n'
_NO_QUOTE = -1


@dataclass(frozen=True)
class Cells:
    counts: Integers
    """How many cells each row has. Those past the dialect's last column count only if one of them holds something."""
    initials: Bytes
    """The first byte of each row's first cell, or 0 if that is empty."""
    spans: list[Spans]
    """For each wanted place, its cell in each row, without the quotes. NULL has an empty span."""
    kinds: list[Bytes]


def split_rows(data: Bytes, rows: Spans, dialect: Dialect, wanted: Sequence[int] = ()) -> Cells:
    """`wanted` are distinct places in a row. An empty cell is NULL, and a pair of quotes is the empty string."""
    count, slots = len(rows), np.full(len(dialect.names), -1)
    slots[list(wanted)] = np.arange(len(wanted))
    counts, initials = np.empty(count, np.int64), np.empty(count, np.uint8)
    found, kinds = np.zeros((len(wanted), 2, count), np.int64), np.zeros((len(wanted), count), np.uint8)
    marks = ord(dialect.separator), ord(dialect.quote) if dialect.quote else _NO_QUOTE
    null = np.frombuffer((dialect.null or "").encode(), np.uint8)
    outputs = counts, initials, found.ravel(), kinds.ravel()
    _split(data, rows.starts, rows.ends, *marks, dialect.padded, dialect.quotes_all, null, slots, *outputs)
    return Cells(counts, initials, [Spans(*each) for each in found], list(kinds))


@subroutine
def _find(data: Bytes, at: int, end: int, byte: int) -> int:
    """Or else `end`."""
    while at < end:
        if at + VECTOR_BYTES <= len(data):
            found = bytes_equal(data, at, byte)
            if found != 0:
                return min(at + trailing_zeros(found), end)
            at += VECTOR_BYTES
        elif byte_at(data, at) == byte:
            return at
        else:
            at += 1
    return end


@subroutine
def _skip_spaces(data: Bytes, at: int, end: int, separator: int) -> int:
    while at < end and byte_at(data, at) == _SPACE != separator:
        at += 1
    return at


@subroutine
def _is_null(data: Bytes, start: int, stop: int, null: Bytes) -> bool:
    same = 0
    while same < len(null) == stop - start and byte_at(data, start + same) == byte_at(null, same):
        same += 1
    return same == stop - start


@kernel
def _split(
    data: Bytes,
    starts: Integers,
    ends: Integers,
    separator: int,
    quote: int,
    is_padded: bool,
    quotes_all: bool,
    null: Bytes,
    slots: Integers,
    counts: Out[Integers],
    initials: Out[Bytes],
    found: Out[Integers],
    kinds: Out[Bytes],
) -> None:
    rows = len(starts)
    for row in range(rows):
        at, end, count, has_surplus = starts[row], ends[row], 0, False
        while end > at and (byte_at(data, end - 1) == _RETURN or byte_at(data, end - 1) == _NEWLINE):
            end -= 1
        initials[row] = 0
        while at <= end:
            first, kind = _skip_spaces(data, at, end, separator), PLAIN
            is_quoted = first < end and byte_at(data, first) == quote
            if is_quoted:
                start, stop = first + 1, _find(data, first + 1, end, quote)
                while stop + 1 < end and byte_at(data, stop + 1) == quote:
                    stop, kind = _find(data, stop + 2, end, quote), ESCAPED
                at = _skip_spaces(data, stop + 1, end, separator)
                if stop == end or (at < end and byte_at(data, at) != separator):
                    count = UNSOUND
                    break
            else:
                start = first if is_padded else at
                stop = at = _find(data, first, end, separator)
                while is_padded and stop > start and byte_at(data, stop - 1) == _SPACE:
                    stop -= 1
            if not count and stop > start:
                initials[row] = byte_at(data, start)
            if count >= len(slots):
                for place in range(start, stop):
                    has_surplus |= byte_at(data, place) > _SPACE and byte_at(data, place) != _DOUBLE_QUOTE
            elif slots[count] >= 0 and not ((quotes_all or not is_quoted) and _is_null(data, start, stop, null)):
                slot = slots[count]
                found[np.uint64(2 * slot * rows + row)], found[np.uint64((2 * slot + 1) * rows + row)] = start, stop
                kinds[np.uint64(slot * rows + row)] = kind
            at, count = at + 1, count + 1
        counts[row] = count if has_surplus else min(count, len(slots))
