"""Follows a path of keys and indexes into a column of JSON documents. A number keeps every digit, as it is written."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rsqldb_engine.core.arrays import as_lists, as_texts
from rsqldb_engine.formats.json.grammar import (
    ARRAY,
    BACKSLASH,
    OBJECT,
    QUOTE,
    SPACE,
    new_stack,
    read_escape,
    skip_space,
    skip_value,
)
from rsqldb_engine.formats.json.items import find_items
from rsqldb_engine.formats.json.members import find_members
from rsqldb_engine.formats.json.scalars import put_utf8, read_strings
from rsqldb_engine.formats.protocols import MAX_NESTING
from rsqldb_engine.formats.text.spans import Spans, spans_of
from rsqldb_engine.kernels import Out, kernel
from rsqldb_engine.kernels.intrinsics import byte_at, put_byte
from rsqldb_storage.common.values import Bytes, Integers, Mask

Step = str | int | None
"""A key, an index, or None for every member."""

_NAN, _INFINITY = b"NI"


def scalar_at(documents: pl.Series, steps: Sequence[Step]) -> pl.Series:
    """The string, number or truth value at a path with no None, as text."""
    data, values = _follow(documents, steps)
    return read_strings(data, _only(values, ~(_opens(data, values, OBJECT) | _opens(data, values, ARRAY))))[0]


def json_at(documents: pl.Series, steps: Sequence[Step]) -> pl.Series:
    """The value at a path with no None, as compact JSON. NULL where there is none, or it breaks the standard."""
    return _compact(*_follow(documents, steps))


def all_at(documents: pl.Series, steps: Sequence[Step]) -> pl.Series:
    """A list of all the values at any path, each as compact JSON. NULL for what is no document."""
    data, values = _follow(documents, ())
    is_valid, offsets = values.is_filled(), np.arange(len(values) + 1)
    for step in steps:
        if step is None:
            values, firsts = _children(data, values)
            offsets = firsts[offsets]
        else:
            values = _child(data, values, step)
    found = _compact(data, values)
    offsets = np.append(0, found.is_not_null().to_numpy().cumsum())[offsets]
    return as_lists(found.drop_nulls(), offsets, is_valid)


def elements(documents: pl.Series) -> pl.Series:
    """A list of each array's elements: the contents of strings, and other values as they are written."""
    data, values = _follow(documents, ())
    is_array = _opens(data, values, ARRAY)
    items = find_items(data, _only(values, is_array), ARRAY)
    return as_lists(read_strings(data, items.values)[0], items.offsets, is_array)


def _follow(documents: pl.Series, steps: Sequence[Step]) -> tuple[Bytes, Spans]:
    """The spans are empty where a document is not valid, or has nothing at the path."""
    data, given = spans_of(documents)
    values = Spans.empty(len(given))
    _find_roots(data, given.starts, given.ends, new_stack(), values.starts, values.ends)
    for step in steps:
        assert step is not None
        values = _child(data, values, step)
    return data, values


def _child(data: Bytes, values: Spans, step: str | int) -> Spans:
    if isinstance(step, str):
        return find_members(data, _only(values, _opens(data, values, OBJECT)), (step,), exact=True).values[0]
    items = find_items(data, _only(values, _opens(data, values, ARRAY)), ARRAY)
    firsts, stops = items.offsets[:-1], items.offsets[1:]
    places = (stops if step < 0 else firsts) + step
    is_there = (places >= firsts) & (places < stops)
    children = Spans.empty(len(values))
    children[is_there] = items.values[places[is_there]]
    return children


def _children(data: Bytes, values: Spans) -> tuple[Spans, Integers]:
    """The elements or the members' values of each container, and where each container's begin."""
    arrays, objects = (find_items(data, _only(values, _opens(data, values, kind)), kind) for kind in (ARRAY, OBJECT))
    order = np.append(arrays.owners, objects.owners).argsort(kind="stable")
    both = Spans(
        np.append(arrays.values.starts, objects.values.starts), np.append(arrays.values.ends, objects.values.ends)
    )
    return both[order], arrays.offsets + objects.offsets


def _opens(data: Bytes, values: Spans, bracket: int) -> Mask:
    if not len(data):
        return np.zeros(len(values), np.bool_)
    opens: Mask = values.is_filled() & (data.take(values.starts, mode="clip") == bracket)
    return opens


def _only(values: Spans, where: Mask) -> Spans:
    return values if where.all() else Spans(values.starts, np.where(where, values.ends, values.starts))


def _compact(data: Bytes, values: Spans) -> pl.Series:
    text, offsets = np.empty(int((values.ends - values.starts).sum()), np.uint8), np.zeros(len(values) + 1, np.int64)
    _write_compact(data, values.starts, values.ends, text, offsets)
    return as_texts(text, offsets, offsets[1:] > offsets[:-1])


@kernel
def _find_roots(
    data: Bytes, starts: Integers, ends: Integers, stack: Out[Bytes], firsts: Out[Integers], stops: Out[Integers]
) -> None:
    for row in range(len(starts)):
        first = skip_space(data, starts[row], ends[row])
        stop = skip_value(data, first, ends[row], stack, MAX_NESTING)
        if skip_space(data, stop, ends[row]) == ends[row]:
            firsts[row], stops[row] = first, stop


@kernel
def _write_compact(data: Bytes, starts: Integers, ends: Integers, text: Out[Bytes], offsets: Out[Integers]) -> None:
    """Drops spaces and needless escapes. A value with a bad escape, a raw control character or NaN gives nothing."""
    to = 0
    for row in range(len(starts)):
        at, end, in_string = starts[row], ends[row], False
        while at < end:
            byte, after = byte_at(data, at), at + 1
            point = byte
            if byte == BACKSLASH:
                point, after = read_escape(data, at, end)
            if point < 0 or (byte < SPACE if in_string else byte in (_NAN, _INFINITY)):
                to = offsets[row]
                break
            if byte == BACKSLASH and point >= SPACE and point != QUOTE and point != BACKSLASH:
                to = put_utf8(text, to, point)
            elif in_string or byte > SPACE:
                for kept in range(at, after):
                    put_byte(text, to + kept - at, byte_at(data, kept))
                to += after - at
            at, in_string = after, in_string != (byte == QUOTE)
        offsets[row + 1] = to
