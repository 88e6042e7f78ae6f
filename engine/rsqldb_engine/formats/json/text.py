"""A buffer of JSON, with the places of its quotes."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rsqldb_engine.formats.spans import Spans, count_within, cut, places_of
from rsqldb_engine.formats.spelling import computed, overlay
from rsqldb_storage.values import Bytes, Integers, Mask

QUOTE, BACKSLASH = b'"\\'

_PADDING = 256
"""Bytes past the end, so that a word or a name may be read from any place."""
MAX_LITERAL_BYTES = _PADDING // 4

_BARE = r"^(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null|NaN|-?Infinity)$"
_PLAIN_UNIT = r"u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})"
_SURROGATE_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPED_WELL = rf'^(?:[^\\]|\\(?:["\\/bfnrt]|{_PLAIN_UNIT}|{_SURROGATE_PAIR}))*$'
_CONTROLS = {chr(code): f"\\u{code:04x}" for code in range(32)}

_ZEROS, _SIXES, _HIGH_HALVES = (np.uint64(byte * 0x0101010101010101) for byte in (0x30, 0x06, 0xF0))
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class JsonText:
    def __init__(self, data: Bytes) -> None:
        size = len(data)
        buffer = bytearray().join((data.data, bytes(_PADDING)))
        self.data = np.frombuffer(buffer, np.uint8)
        self._words: NDArray[np.uint64] = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
        self.data[size + 8 : size + 16] = QUOTE  # So that a look for the next quotes always finds some.
        is_quote = self.data == QUOTE
        self._escapes = _escapes(self.data) if BACKSLASH in buffer else None
        if self._escapes is not None:
            is_quote[self._escapes + 1] = False
        self.quotes: Integers = is_quote.nonzero()[0]
        """The places of those that open or close a string."""

    def holds(self, places: Integers, literal: bytes) -> Mask:
        """Whether these bytes stand at each place."""
        found: Mask | None = None
        for at in range(0, len(literal), 8):
            part = literal[at : at + 8]
            words = self._words[at:][places]
            if len(part) < 8:
                words &= _FIRST_BYTES[len(part)]
            same = words == np.uint64(int.from_bytes(part, "little"))
            found = same if found is None else found & same
        assert found is not None
        return found

    def likely_ends(self, openings: Integers) -> Integers:
        """Where the objects or arrays that open at these places end, unless a string's brackets mislead."""
        brackets, partners = self._brackets
        return partners[brackets.searchsorted(openings)] + 1

    @cached_property
    def _brackets(self) -> tuple[Integers, Integers]:
        """The place of each bracket, and of the next at the same level."""
        folded = self.data | np.uint8(ord("{") ^ ord("["))
        brackets = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        closing = folded[brackets] == ord("}")
        order = ((1 - 2 * closing).cumsum() + closing).astype(np.uint8).argsort(kind="stable")
        partners = brackets.copy()
        partners[order[:-1]] = brackets[order[1:]]
        return brackets, partners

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

    def counts(self, spans: Spans) -> Integers | None:
        """The numbers that the spans spell, if each is one to sixteen digits and nothing else."""
        lengths = spans.ends - spans.starts
        longest = lengths.max(initial=0)
        if lengths.min(initial=1) < 1 or longest > 16:
            return None
        if longest <= 8:
            return _spelled(self._words[spans.starts], lengths)
        last_lengths = np.minimum(lengths, 8)
        first = _spelled(self._words[spans.starts], lengths - last_lengths)
        last = _spelled(self._words[spans.ends - last_lengths], last_lengths)
        return None if first is None or last is None else first * 10**8 + last

    def strings(self, spans: Spans, present: Mask | None = None, quoted: Mask | None = None) -> Any:
        """As an Arrow array, the contents of the `quoted` spans and the text of the others. A bad escape gives null."""
        inner = 1 if quoted is None else quoted
        spans = Spans(spans.starts + inner, spans.ends - inner)
        strings = cut(self.data, spans, present)
        if self._escapes is None:
            return strings
        escaped = count_within(self._escapes, spans) > 0
        if quoted is not None:
            escaped &= quoted
        if not escaped.any():
            return strings
        text, where = pl.Series(strings), pl.Series(escaped)
        return overlay(text, where, _unescaped(text.filter(where))).to_arrow().cast(strings.type)


def _are_digits(words: NDArray[np.uint64], lengths: Integers) -> Mask:
    """Whether the first bytes of each word are digits, up to eight of them."""
    values = (words ^ _ZEROS) & _FIRST_BYTES.take(lengths, mode="clip")
    digits: Mask = (values | (values + _SIXES)) & _HIGH_HALVES == 0
    return digits


def _spelled(words: NDArray[np.uint64], lengths: Integers) -> Integers | None:
    """The number in the first bytes of each word, by joining neighbouring digits in three rounds."""
    digits = (words ^ _ZEROS) << (64 - 8 * lengths).view(np.uint64)
    if ((digits | (digits + _SIXES)) & _HIGH_HALVES).any():
        return None
    pairs = (digits * np.uint64(10 << 8 | 1)) >> 8 & np.uint64(0x00FF00FF00FF00FF)
    fours = (pairs * np.uint64(100 << 16 | 1)) >> 16 & np.uint64(0x0000FFFF0000FFFF)
    numbers: Integers = ((fours * np.uint64(10_000 << 32 | 1)) >> 32).view(np.int64)
    return numbers


def _escapes(data: Bytes) -> Integers:
    """The places of the backslashes that start an escape: the first, third and so on of each run."""
    places = places_of(data, BACKSLASH)
    starts_run = np.diff(places, prepend=-2) != 1
    run_starts = np.maximum.accumulate(np.where(starts_run, places, 0))
    escapes: Integers = places[(places - run_starts) % 2 == 0]
    return escapes


def _unescaped(text: pl.Series) -> pl.Series:
    sound = pl.when(pl.first().str.contains(_ESCAPED_WELL)).then(pl.first().str.replace_many(_CONTROLS))
    return computed(text, ('"' + sound + '"').str.json_decode(pl.String))
