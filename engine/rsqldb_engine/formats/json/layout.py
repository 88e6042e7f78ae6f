"""The quick pass: flat objects that name their members in the same order, with the same spacing.

A cursor for each document steps from quote to quote, one member at a time. Members may be missing, and values quoted
or not. A document counts only if the cursor has accounted for each of its bytes outside strings.
"""

import json
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from rsqldb_engine.formats.json.text import MAX_LITERAL_BYTES, QUOTE, JsonText
from rsqldb_engine.formats.spans import Spans
from rsqldb_storage.values import Integers, Mask

_SAMPLES = 24
_MAX_SAMPLE_BYTES = 1 << 14
_MAX_SPARSENESS = 8
"""With more names than this for each member of a typical document, the thorough pass is the quicker one."""


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    colon: bytes
    comma: bytes


@dataclass(frozen=True)
class Member:
    found: Mask
    values: Spans


def guess_layout(text: JsonText, documents: Spans) -> Layout | None:
    """From a few documents. A wrong guess costs time, and changes no result."""
    picked = documents[np.linspace(0, len(documents) - 1, _SAMPLES).astype(np.int64)]
    samples = [
        (source, names)
        for start, end in zip(picked.starts.tolist(), picked.ends.tolist(), strict=True)
        if end - start < _MAX_SAMPLE_BYTES and (names := _flat_names(source := text.data[start:end].tobytes()))
    ]
    if len(samples) < _SAMPLES // 4:
        return None
    names = _merged([names for _, names in samples])
    if len(names) * _SAMPLES > _MAX_SPARSENESS * sum(len(names) for _, names in samples):
        return None
    source = samples[len(samples) // 2][0]
    return Layout(names, b": " if b'": ' in source else b":", b", " if b', "' in source else b",")


def walk(text: JsonText, documents: Spans, layout: Layout, wanted: set[int]) -> tuple[Mask, dict[int, Member]]:
    """Which documents follow the layout, and the wanted members, by their places in it."""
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


def _flat_names(source: bytes) -> list[str]:
    try:
        members = json.loads(source) if source.count(b"[") + source.count(b"{") < 100 else None
    except ValueError:
        return []
    if not isinstance(members, dict) or any(isinstance(value, dict | list) for value in members.values()):
        return []
    return list(members) if all(map(_is_plain, members)) else []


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
