"""The quick pass: objects that name their members in the same order, with the same spacing.

A cursor for each document steps from quote to quote, one member at a time. Members may be missing, and values quoted
or not. A document counts only if the cursor has accounted for each of its bytes outside strings.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from rsqldb_engine.formats.json.text import MAX_LITERAL_BYTES, QUOTE, JsonText
from rsqldb_engine.formats.spans import Spans
from rsqldb_storage.values import Integers, Mask

_OPENINGS = list(b"{[")
_SAMPLES = 24
_MAX_SAMPLE_BYTES = 1 << 14
_MAX_SPARSENESS = 8
"""With more names than this for each member of a typical document, the thorough pass is the quicker one."""


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    colon: bytes
    comma: bytes
    nested: frozenset[str]
    """The members that may hold an object or an array."""


@dataclass(frozen=True)
class Member:
    found: Mask
    values: Spans


def guess_layout(text: JsonText, documents: Spans) -> Layout | None:
    """From a few documents. A wrong guess costs time, and changes no result."""
    picked = documents[np.linspace(0, len(documents) - 1, _SAMPLES).astype(np.int64)]
    samples = [
        (source, members)
        for start, end in zip(picked.starts.tolist(), picked.ends.tolist(), strict=True)
        if end - start < _MAX_SAMPLE_BYTES and (members := _members(source := text.data[start:end].tobytes()))
    ]
    if len(samples) < _SAMPLES // 4:
        return None
    order = _merged([list(members) for _, members in samples])
    if len(order) * _SAMPLES > _MAX_SPARSENESS * sum(len(members) for _, members in samples):
        return None
    source = samples[len(samples) // 2][0]
    nested = frozenset(name for _, members in samples for name in members if isinstance(members[name], dict | list))
    return Layout(order, b": " if b'": ' in source else b":", b", " if b', "' in source else b",", nested)


def walk(
    text: JsonText, documents: Spans, layout: Layout, wanted: set[int], check: Callable[[Spans], Mask]
) -> tuple[Mask, dict[int, Member]]:
    """Which documents follow the layout, and the wanted members, by their places in it.

    `check` tells which of some nested values are valid.
    """
    closings = documents.ends - 1
    follows = (text.data[documents.starts] == ord("{")) & (text.data[closings] == ord("}"))
    quote = text.quotes.searchsorted(documents.starts)
    cursor = documents.starts + 1
    members = {}
    for number, name in enumerate(layout.names):
        literal = f'"{name}"'.encode() + layout.colon
        found = text.holds(cursor, literal)
        starts = cursor + len(literal)
        next_quote, ends, sound = _values(text, quote, starts, closings, found, len(layout.comma))
        if name in layout.nested:
            rows = np.flatnonzero(found & follows & np.isin(text.data[starts], _OPENINGS))
            likely = text.likely_ends(starts[rows])
            ends[rows] = _either((starts[rows] < likely) & (likely <= closings[rows]), likely, starts[rows])
            next_quote[rows], sound[rows] = text.quotes.searchsorted(ends[rows]), check(Spans(starts[rows], ends[rows]))
        parted = text.data[ends] == ord(",") if layout.comma == b"," else text.holds(ends, layout.comma)
        sound &= parted | (ends == closings)
        if found.all():
            follows &= sound
            quote, cursor = next_quote, ends + len(layout.comma)
        else:
            follows &= sound | ~found
            quote, cursor = _either(found, next_quote, quote), _either(found, ends + len(layout.comma), cursor)
        if number in wanted:
            members[number] = Member(found, Spans(starts, ends))
    return follows & (cursor == closings + len(layout.comma)), members


def _values(
    text: JsonText, quote: Integers, starts: Integers, closings: Integers, found: Mask, comma_bytes: int
) -> tuple[Integers, Integers, Mask]:
    """For the value after each name: the number of the next quote, where it ends, and whether it is sound."""
    quoted = text.data[starts] == QUOTE
    bare = found & ~quoted
    if not bare.any():
        return quote + 4, text.quotes[3:].take(quote, mode="clip") + 1, quoted
    ends = np.minimum(text.quotes[2:].take(quote, mode="clip") - comma_bytes, closings)
    if not (found & quoted).any():
        return quote + 2, ends, text.is_bare_value(Spans(starts, ends if bare.all() else ends * bare))
    sound = quoted | text.is_bare_value(Spans(starts, ends * bare))
    return quote + 2 + 2 * quoted, _either(quoted, text.quotes[3:].take(quote, mode="clip") + 1, ends), sound


def _either(condition: Mask, chosen: Integers, other: Integers) -> Integers:
    """`np.where` without its branches, which the processor cannot predict."""
    return other + (chosen - other) * condition


def _members(source: bytes) -> dict[str, object]:
    try:
        members = json.loads(source)
    except (ValueError, RecursionError):
        return {}
    return members if isinstance(members, dict) and all(map(_is_plain, members)) else {}


@lru_cache(maxsize=1024)
def _is_plain(name: str) -> bool:
    return name.isprintable() and '"' not in name and "\\" not in name and len(name.encode()) + 4 <= MAX_LITERAL_BYTES


def _merged(orders: list[list[str]]) -> tuple[str, ...]:
    """One order that agrees with all of these or, if they disagree, one of them."""
    sorter = TopologicalSorter[str]()
    for order in dict.fromkeys(map(tuple, orders)):
        sorter.add(order[0])
        for earlier, later in pairwise(order):
            sorter.add(later, earlier)
    try:
        return tuple(sorter.static_order())
    except CycleError:
        return tuple(max(orders, key=orders.count))
