"""Finding named members in objects: the quick pass where it pays, then the thorough one over what is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from rsqldb_engine.connectors.protocols import INDEX
from rsqldb_engine.formats.json.grammar import ARRAY, OBJECT, find_items
from rsqldb_engine.formats.json.layout import Layout, guess_layout, walk
from rsqldb_engine.formats.json.text import JsonText
from rsqldb_engine.formats.parsed import Faults, moved
from rsqldb_engine.formats.spans import Spans
from rsqldb_storage.values import Integers, Mask

MIN_QUICK_DOCUMENTS = 400
_MAX_LAYOUTS = 3
_MAX_QUICK_DEPTH = 3


@dataclass(frozen=True)
class Members:
    values: list[Spans]
    """For each name, its value in each document; an empty span where there is none."""
    blank: Mask
    faults: Faults


def find_members(text: JsonText, documents: Spans, names: tuple[str, ...], depth: int = 0) -> Members:
    """A name matches in any letter case. Of several matches the exact one counts, and then the last."""
    blank = ~documents.is_filled()
    values = [Spans.empty(len(documents)) for _ in names]
    left = (~blank).nonzero()[0]
    remembered = _last_layout(names, depth)
    known = remembered[:]
    for _ in range(_MAX_LAYOUTS + len(known) if depth <= _MAX_QUICK_DEPTH else 0):
        rest, is_guess = documents if len(left) == len(documents) else documents[left], not known
        if len(left) < MIN_QUICK_DOCUMENTS or not (layout := known.pop() if known else guess_layout(text, rest)):
            break
        follows = _take_by_layout(text, rest, layout, names, values, left, depth)
        left = left[~follows]
        if len(follows) - len(left) > len(documents) / 2:
            remembered[:] = [layout]
        elif not is_guess:
            remembered.clear()
        elif len(left) > 0.8 * len(follows):
            break
    if not len(left):
        return Members(values, blank, [])
    items = find_items(text, documents[left], OBJECT, depth)
    blank[left] = items.blank
    if names and len(items.owners):
        for slots in _slots(text.strings(items.names), names):
            for slot, spans in enumerate(values):
                if len(chosen := (slots == slot).nonzero()[0]):
                    spans[left[items.owners[chosen]]] = items.values[chosen]
    return Members(values, blank, moved(items.faults, left))


@lru_cache(maxsize=256)
def _last_layout(names: tuple[str, ...], depth: int) -> list[Layout]:
    """A place for the layout that last served most documents, which saves guessing it again for each block."""
    return []


def _take_by_layout(
    text: JsonText,
    documents: Spans,
    layout: Layout,
    names: tuple[str, ...],
    values: list[Spans],
    rows: Integers,
    depth: int,
) -> Mask:
    matches = _matches(layout.names, names)
    follows, members = walk(
        text, documents, layout, {number for number, _ in matches}, partial(_are_valid, text, depth + 1)
    )
    for number, slot in matches:
        found = members[number].found & follows
        if len(rows) == len(values[slot]) and found.all():
            values[slot][:] = members[number].values
        else:
            chosen = found.nonzero()[0]
            values[slot][rows[chosen]] = members[number].values[chosen]
    return follows


def _are_valid(text: JsonText, depth: int, containers: Spans) -> Mask:
    valid = containers.is_filled()
    is_object = text.data[containers.starts] == ord("{")
    objects, arrays = np.flatnonzero(is_object), np.flatnonzero(~is_object)
    faults = moved(find_members(text, containers[objects], (), depth).faults, objects)
    if len(arrays):
        faults += moved(find_items(text, containers[arrays], ARRAY, depth).faults, arrays)
    for frame in faults:
        valid[frame[INDEX].to_numpy()] = False
    return valid


@lru_cache(maxsize=256)
def _matches(given: Sequence[str], names: tuple[str, ...]) -> list[tuple[int, int]]:
    """The places of a given name and of the wanted one that it matches. Later pairs overrule earlier ones."""
    found = _slots(_arrow(given), names)
    return [(number, slot) for slots in found for number, slot in enumerate(slots.tolist()) if slot >= 0]


def _slots(given: Any, names: tuple[str, ...]) -> list[Integers]:
    """For each given name the place of the wanted one, or -1: first those in another letter case, then exact ones."""
    exact, lowered = _lookups(names)
    distinct = given.dictionary_encode(null_encoding="encode")
    codes = _integers(distinct.indices)
    exactly = _integers(pc.index_in(distinct.dictionary, exact))
    loosely = np.where(exactly < 0, _integers(pc.index_in(pc.utf8_lower(distinct.dictionary), lowered)), -1)
    return [slots.take(codes) for slots in (loosely, exactly) if slots.max(initial=-1) >= 0]


@lru_cache(maxsize=256)
def _lookups(names: tuple[str, ...]) -> tuple[Any, Any]:
    exact = _arrow(names)
    return exact, pc.utf8_lower(exact)


def _integers(array: Any) -> Integers:
    """Int32 values, with -1 for null. Arrow's own conversion would import pandas, which takes long."""
    assert array.type == pa.int32()
    assert array.offset == 0
    valid, data = array.buffers()
    values = np.frombuffer(data, np.int32, len(array)).astype(np.int64)
    if array.null_count:
        values[np.unpackbits(np.frombuffer(valid, np.uint8), count=len(array), bitorder="little") == 0] = -1
    return values


def _arrow(names: Sequence[str]) -> Any:
    return pl.Series(names, dtype=pl.String).to_arrow().cast(pa.large_string())
