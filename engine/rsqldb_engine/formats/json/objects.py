"""Columns joined into lines of JSON by the compiled encoder, which itself spells integers, strings and timestamps."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl

from rsqldb_engine import native
from rsqldb_storage.common.values import Bytes, Values

_VALUE_BYTES = len('"9999-12-31 23:59:59.999999Z"')
"""The most that a number or a time takes."""
_ESCAPE_BYTES = len("\\u0000") - 1


class ValueKind(IntEnum):
    SPELT = 0
    """Texts that are JSON already."""
    STRING = 1
    FLOAT = 2
    """Floats, cast to texts."""
    INTEGER = 3
    TIMESTAMP = 4
    INSTANT = 5
    """A timestamp that ends in `Z`."""


def join_objects(openings: Sequence[Bytes], kinds: Sequence[ValueKind], columns: Sequence[pl.Series]) -> Values | None:
    """Each column follows its opening. None if a time lies outside the years 1 to 9999."""
    rows = len(columns[0])
    arrays = [
        (column if kind <= ValueKind.FLOAT else column.cast(pl.Int64)).to_arrow(compat_level=pl.CompatLevel.oldest())
        for column, kind in zip(columns, kinds, strict=True)
    ]
    layouts, escapes = np.zeros((len(arrays), 7), np.int64), np.zeros(len(arrays), np.int64)
    room_bytes = rows * len("}\n")
    for place, (opening, kind, array) in enumerate(zip(openings, kinds, arrays, strict=True)):
        validity, values, text = (0 if buffer is None else buffer.address for buffer in [*array.buffers(), None][:3])
        layouts[place] = kind, opening.ctypes.data, len(opening), validity, array.offset, values, text
        room_bytes += rows * (len(opening) + (len("null") if kind <= ValueKind.STRING else _VALUE_BYTES))
        if kind <= ValueKind.FLOAT and len(letters := _letters(array)):
            if kind == ValueKind.STRING:
                native.call("count_escapes", letters, len(letters), escapes[place:])
            room_bytes += len(letters) + _ESCAPE_BYTES * int(escapes[place])
    data, offsets = np.empty(room_bytes, np.uint8), np.zeros(rows + 1, np.int64)
    if not native.call("write_objects", layouts, escapes, len(arrays), rows, data, offsets[1:]):
        return None
    return Values(data[: offsets[-1]], offsets)


def _letters(texts: Any) -> Bytes:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)
    return np.frombuffer(data or b"", np.uint8)[bounds[texts.offset] : bounds[texts.offset + len(texts)]]
