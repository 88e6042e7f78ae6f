"""A copy of some JSON documents, with the places of their quotes."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.formats.json.text import QUOTE
from rsqldb_engine.formats.spans import Spans, cut, places_of
from rsqldb_storage.common.values import Bytes, Integers, Mask, Values

_BACKSLASH = ord("\\")
_PADDING = bytes(16)
"""Past the end, so that two words may be read from any place."""

_BARE = r"^(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null|NaN|-?Infinity)$"
_ZEROS, _SIXES, _HIGH_HALVES = (np.uint64(byte * 0x0101010101010101) for byte in (0x30, 0x06, 0xF0))
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Lexed:
    def __init__(self, data: Bytes, documents: Spans) -> None:
        lines = Values.from_arrow(cut(data, documents))
        buffer = bytearray().join((lines.data.data, _PADDING))
        self.data = np.frombuffer(buffer, np.uint8)
        self.documents = Spans.of(lines)
        self._words: NDArray[np.uint64] = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
        is_quote = self.data == QUOTE
        if _BACKSLASH in buffer:
            is_quote[_escapes(self.data) + 1] = False
        self.quotes: Integers = is_quote.nonzero()[0]
        """The places of those that open or close a string."""

    def is_bare_value(self, spans: Spans) -> Mask:
        """Whether each span is a number, `true`, `false` or `null`. Python's `NaN` and `Infinity` count too."""
        lengths = spans.ends - spans.starts
        first = self._words[spans.starts]
        valid: Mask = (
            _are_digits(first, lengths) & (lengths > 0) & ((first.astype(np.uint8) != ord("0")) | (lengths == 1))
        )
        if lengths.max(initial=0) > 8:
            long = (lengths > 8).nonzero()[0]
            more = lengths[long] - 8
            valid[long] &= _are_digits(self._words[spans.starts[long] + 8], more) & (more <= 8)
        if valid.all():
            return valid
        valid |= (lengths == 4) & (first.astype(np.uint32) == int.from_bytes(b"null", "little"))
        others = (~valid & (lengths > 0)).nonzero()[0]
        if len(others):
            valid[others] = pl.Series(cut(self.data, spans[others])).str.contains(_BARE).to_numpy()
        return valid


def _are_digits(words: NDArray[np.uint64], lengths: Integers) -> Mask:
    """Whether the first bytes of each word are digits, up to eight of them."""
    values = (words ^ _ZEROS) & _FIRST_BYTES.take(lengths, mode="clip")
    digits: Mask = (values | (values + _SIXES)) & _HIGH_HALVES == 0
    return digits


def _escapes(data: Bytes) -> Integers:
    """The places of the backslashes that start an escape: the first, third and so on of each run."""
    places = places_of(data, _BACKSLASH)
    starts_run = np.diff(places, prepend=-2) != 1
    run_starts = np.maximum.accumulate(np.where(starts_run, places, 0))
    escapes: Integers = places[(places - run_starts) % 2 == 0]
    return escapes
