"""Finding named members in objects."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rsqldb_engine.formats.json.grammar import (
    BACKSLASH,
    BLANK,
    BROKEN,
    COMMA,
    INVALID,
    LOOKAHEAD_BYTES,
    OBJECT,
    OBJECT_END,
    SOUND,
    errors_of,
    new_stack,
    peek,
    read_escape,
    skip_name,
    skip_plain_value,
    skip_space,
    skip_value,
)
from rsqldb_engine.formats.parsed import RowErrors
from rsqldb_engine.formats.protocols import MAX_NESTING
from rsqldb_engine.formats.text.spans import Spans
from rsqldb_engine.kernels import Out, kernel, subroutine
from rsqldb_engine.kernels.intrinsics import VECTOR_BYTES, byte_at, bytes_differing, leading_zeros, trailing_zeros
from rsqldb_storage.common.values import Bytes, Integers, Mask

_UNWANTED = -1
_CASES = 4
"""A wanted letter is noted as it is declared, and in three other cases."""
_RARE_CAPITALS = {"i": "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "ß": "\N{LATIN CAPITAL LETTER SHARP S}"}
_PREDICTED_MEMBERS = 512


@dataclass(frozen=True)
class Members:
    values: list[Spans]
    """For each name, its value in each document; an empty span where there is none."""
    blank: Mask
    errors: RowErrors


def find_members(
    data: Bytes, documents: Spans, names: tuple[str, ...], declared: tuple[str, ...] = (), *, exact: bool = False
) -> Members:
    """A name matches in any letter case, unless `exact`. Of several matches the exact one counts, then the last.

    Names that differ only in case match only exactly. `declared` may add names, not wanted here, to that comparison.
    """
    letters, bounds = _spellings(names, declared, exact)
    count = len(documents)
    found, statuses = np.zeros(2 * len(names) * count, np.int64), np.empty(count, np.uint8)
    scratch = np.zeros(3 * _PREDICTED_MEMBERS + len(names) + len(letters) // _CASES, np.int64)
    unsound = _scan(data, documents.starts, documents.ends, letters, bounds, scratch, new_stack(), found, statuses)
    values = [Spans(*each) for each in found.reshape(len(names), 2, count)]
    return Members(values, statuses == BLANK, errors_of(data, documents, statuses) if unsound else [])


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...], declared: tuple[str, ...], exact: bool) -> tuple[Integers, Integers]:
    """The code points of each letter's cases, and the letter at which each name begins."""
    namesakes = Counter(name.lower() for name in {*names, *declared})
    letters: list[int] = []
    for name in names:
        for letter in name:
            lower, upper = letter.lower()[0], letter.upper() if len(letter.upper()) == 1 else letter
            others = lower + upper + _RARE_CAPITALS.get(lower, letter)
            letters += map(ord, letter + (others if namesakes[name.lower()] == 1 and not exact else letter * 3))
    return np.array(letters, np.int64), np.cumsum([0, *map(len, names)])


@subroutine
def _match(data: Bytes, at: int, end: int, letters: Integers, bounds: Integers, given: Out[Integers]) -> int:
    """Twice the place of the wanted name that a name matches, plus one if it does so exactly."""
    length = 0
    while at < end:
        if length == len(given):
            return _UNWANTED
        point = byte_at(data, at)
        if point == BACKSLASH:
            point, at = read_escape(data, at, end)
        else:
            stop = min(at + max(leading_zeros(~(point << 56)), 1), end)
            point &= 0x7F >> (stop - at - 1)
            for following in range(at + 1, stop):
                point = point << 6 | byte_at(data, following) & 0x3F
            at = stop
        given[length] = point
        length += 1
    match = _UNWANTED
    for place in range(len(bounds) - 1):
        if bounds[place + 1] - bounds[place] != length:
            continue
        is_exact, same = True, 0
        while same < length:
            point, cases = given[same], (bounds[place] + same) * _CASES
            if point != letters[cases]:
                is_exact = False
                if point != letters[cases + 1] and point != letters[cases + 2] and point != letters[cases + 3]:
                    break
            same += 1
        if is_exact:
            return 2 * place + 1
        if same == length and match == _UNWANTED:
            match = 2 * place
    return match


@subroutine
def _repeats(data: Bytes, at: int, earlier: int, size: int) -> bool:
    """Whether some bytes equal earlier ones. Near the buffer's end, it says no."""
    while max(at, earlier) + VECTOR_BYTES <= len(data):
        same = trailing_zeros(bytes_differing(data, at, earlier) | 1 << VECTOR_BYTES)
        if same >= size or same < VECTOR_BYTES:
            return same >= size
        at, earlier, size = at + VECTOR_BYTES, earlier + VECTOR_BYTES, size - VECTOR_BYTES
    return False


@subroutine
def _skip_predicted(
    data: Bytes,
    at: int,
    end: int,
    gaps: Integers,
    found: Out[Integers],
    row: int,
    count: int,
    last_exact: Out[Integers],
) -> tuple[int, int]:
    """Notes a document's leading members, while they are named as before and their values are plain.

    Gives the position after them, and their number. It is a loop of its own so that its variables fit in registers.
    """
    member = 0
    while member < _PREDICTED_MEMBERS:
        gap = np.uint64(3 * member)
        size, match = gaps[gap + np.uint64(1)], gaps[gap + np.uint64(2)]
        if not 0 < size < end - at or trailing_zeros(bytes_differing(data, at, gaps[gap]) | 1 << VECTOR_BYTES) < size:
            break
        stop = skip_plain_value(data, at + size, end)
        if not stop:
            break
        _note(match, at + size, stop, found, row, count, last_exact)
        at, member = stop, member + 1
    return at, member


@subroutine
def _note(match: int, at: int, end: int, found: Out[Integers], row: int, count: int, last_exact: Out[Integers]) -> None:
    place = match >> 1
    if match >= 0 and (match & 1 or last_exact[np.uint64(place)] != row + 1):
        last_exact[np.uint64(place)] = (row + 1) * (match & 1)
        found[np.uint64(2 * place * count + row)] = at
        found[np.uint64((2 * place + 1) * count + row)] = end


@kernel
def _scan(
    data: Bytes,
    starts: Integers,
    ends: Integers,
    letters: Integers,
    bounds: Integers,
    scratch: Out[Integers],
    stack: Out[Bytes],
    found: Out[Integers],
    statuses: Out[Bytes],
) -> int:
    """Fills `found` with each name's starts and then its ends, and gives the number of broken documents.

    Most producers write the same members in the same order. So the bytes between two values, such as `, "name": `, are
    first compared with those at that member of an earlier document, and are parsed only if they differ.
    """
    count, names, broken, reach = len(starts), len(bounds) - 1, 0, 0
    gaps = scratch[: 3 * _PREDICTED_MEMBERS]
    last_exact = scratch[len(gaps) : len(gaps) + names]
    given = scratch[len(gaps) + names :]
    for row in range(count):
        at, end, member, status = starts[row], ends[row], 0, SOUND
        reach = max(reach, end + LOOKAHEAD_BYTES)  # The documents need not be in order.
        if reach <= len(data):
            at, member = _skip_predicted(data, at, end, gaps, found, row, count, last_exact)
            if member and at + 1 == end and byte_at(data, at) == OBJECT_END:
                statuses[row] = SOUND
                continue
        while True:
            gap = np.uint64(3 * min(member, _PREDICTED_MEMBERS - 1))
            size_at, match_at = gap + np.uint64(1), gap + np.uint64(2)
            if 0 < gaps[size_at] < end - at and _repeats(data, at, gaps[gap], gaps[size_at]):
                start = skip_space(data, at + gaps[size_at], end)
            else:
                mark = skip_space(data, at, end)
                if not member and mark >= end:
                    status = BLANK
                    break
                name = skip_space(data, mark + 1, end)
                if peek(data, mark, end) != (COMMA if member else OBJECT):
                    at = name if member and peek(data, mark, end) == OBJECT_END else INVALID
                    break
                if not member and peek(data, name, end) == OBJECT_END:
                    at = skip_space(data, name + 1, end)
                    break
                name_end, start = skip_name(data, name, end)
                if start > end:
                    at = INVALID
                    break
                gaps[gap], gaps[size_at] = at, start - at
                gaps[match_at] = _match(data, name + 1, name_end - 1, letters, bounds, given)
            at = skip_value(data, start, end, stack, MAX_NESTING - 1)
            _note(gaps[match_at], start, at, found, row, count, last_exact)
            member += 1
        if status == SOUND and at != end:
            status = BROKEN
            broken += 1
            for place in range(2 * names):
                found[place * count + row] = 0
        statuses[row] = status
    return broken
