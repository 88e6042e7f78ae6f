"""`headers` for a whole batch. Plain text goes in columns; a batch with anything else goes record by record."""

from functools import cache
from itertools import repeat

import numpy as np
import pyarrow.compute as pc

from rsqldb_server.wire.kafka import headers, pieces, varints
from rsqldb_server.wire.kafka.pieces import Piece
from rsqldb_server.wire.rows import PRIVATE_MARK
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.values import Bytes, Integers

_QUOTE, _BACKSLASH, _SPACE = b'"\\ '
_TEXT = r'"[^"\\]*"'
_PLAIN_OBJECT = rf"^(\{{{_TEXT}:{_TEXT}(,{_TEXT}:{_TEXT})*\}})?\n$"
_ROWS_FOR_A_HEADER = 8  # With fewer, a loop over the records is quicker than one over the headers.


def from_wire(records: bytes, starts: Integers, ends: Integers) -> list[Values | None]:
    """Tags, headers and index keys, from where each record has its headers. Raises ValueError."""
    first = headers.parse(records[starts[0] : ends[0]])
    if 0 < len(first) * _ROWS_FOR_A_HEADER <= len(starts):
        columns = _same_names([name for name, _ in first], np.frombuffer(records, np.uint8), starts, ends)
        if columns is not None and (labels := _plain_labels(columns)) is not None:
            return labels
    convert = cache(headers.from_wire)
    rows = [convert(records[start:end]) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return [None if column.count(None) == len(rows) else Values.from_list(column) for column in zip(*rows, strict=True)]


def to_wire(messages: Messages) -> Piece | None:
    """Each record's count of headers, and its headers. None if there are none at all."""
    columns = tags, objects, index_keys = messages.tags, messages.headers, messages.index_keys
    if all(column is None for column in columns):
        return None
    if objects is not None and not _are_plain_objects(objects):
        lists = [repeat(None, len(messages)) if column is None else column.to_list() for column in columns]
        return pieces.bare(Values.from_list(map(cache(headers.to_wire), *lists)))
    parts, counts = ([], np.zeros(len(messages), np.int64)) if objects is None else _entries(objects)
    for name, column in ((headers.TAG, tags), (headers.INDEX_KEYS, index_keys)):
        if column is not None:
            parts.append(_named(name, column))
            counts += ~column.is_missing()
    return pieces.join(_numbers(counts), *parts)


def _same_names(names: list[bytes], data: Bytes, starts: Integers, ends: Integers) -> dict[bytes, Values] | None:
    """The values by name, if every record has just these, each once and not null."""
    places, at, lead = {}, starts, varints.write(len(names))
    for name in names:
        lead += varints.write(len(name)) + name
        if np.count_nonzero(at + len(lead) >= ends):
            return None
        if data[at[:, None] + np.arange(len(lead))].tobytes() != lead * len(at):
            return None
        lengths, at = varints.read_column(data, at + len(lead))
        if np.count_nonzero(lengths < 0):
            return None
        places[name], at, lead = (at, lengths), at + lengths, b""
    if len(places) < len(names) or np.count_nonzero(at != ends):
        return None
    padded = np.append(data, np.uint8(0))
    return {name: pieces.cut(padded, *place) for name, place in places.items()}


def _plain_labels(columns: dict[bytes, Values]) -> list[Values | None] | None:
    tags, index_keys = columns.pop(headers.TAG, None), columns.pop(headers.INDEX_KEYS, None)
    if not columns:
        return [tags, None, index_keys]
    if any(name.startswith(PRIVATE_MARK.encode()) for name in columns):
        return None
    if not _is_plain_text(Values.concat([Values.from_list(columns), *columns.values()])):
        return None
    parts: list[Piece | bytes] = []
    for name, column in columns.items():
        parts += [b'%s"%s":"' % (b'",' if parts else b"{", name), pieces.bare(column)]
    return [tags, Values(*pieces.buffers(pieces.join(*parts, b'"}\n'))), index_keys]


def _is_plain_text(column: Values) -> bool:
    """Whether JSON has each value just as it is."""
    data = column.data
    if np.count_nonzero((data < _SPACE) | (data == _QUOTE) | (data == _BACKSLASH)) != len(column):  # Its newlines.
        return False
    text = data.tobytes()
    return text.decode(errors="ignore").encode() == text


def _are_plain_objects(objects: Values) -> bool:
    matches = pc.match_substring_regex(pieces.piece(objects.data, objects.offsets), _PLAIN_OBJECT)
    return not matches.false_count and headers.EXACT.encode() not in objects.data.tobytes()


def _entries(objects: Values) -> tuple[list[Piece], Integers]:
    """Each plain object's entries as headers, and how many they are. Such an entry has exactly four quotes."""
    quotes = np.flatnonzero(objects.data == _QUOTE).reshape(-1, 4)
    quotes = quotes[objects.data[quotes[:, 0] + 1] != ord(PRIVATE_MARK)]
    firsts = quotes[:, 0].searchsorted(objects.offsets)
    if not len(quotes):
        return [], np.diff(firsts)
    parts = []
    for opening, closing in ((quotes[:, 0], quotes[:, 1]), (quotes[:, 2], quotes[:, 3])):
        parts += [_numbers(closing - opening - 1), pieces.stretches(objects.data, opening + 1, closing)]
    data, bounds = pieces.buffers(pieces.join(*parts))
    return [pieces.piece(data, bounds[firsts])], np.diff(firsts)


def _named(name: bytes, column: Values) -> Piece:
    """A header for each value, and nothing where it is missing."""
    whole = pieces.join(varints.write(len(name)) + name, _numbers(column.lengths()), pieces.bare(column))
    if column.missing is None:
        return whole
    data, bounds = pieces.buffers(whole)
    return pieces.stretches(data, bounds[:-1], np.where(column.missing, bounds[:-1], bounds[1:]))


def _numbers(numbers: Integers) -> Piece:
    return varints.interleave([varints.Column(numbers)])
