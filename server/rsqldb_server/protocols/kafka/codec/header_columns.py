"""Converts a whole batch's record headers at once if they are plain text. Other batches go through `headers.py`."""

from functools import cache
from itertools import repeat
from typing import TypeAlias

import numpy as np
import pyarrow.compute as pc

from rsqldb_server.protocols.common.rows import PRIVATE_MARK
from rsqldb_server.protocols.kafka.codec import headers
from rsqldb_storage.common import pieces, varints
from rsqldb_storage.common.pieces import Piece
from rsqldb_storage.common.values import Integers
from rsqldb_storage.messages import PLAIN_IN_JSON, Messages, Values

Places: TypeAlias = dict[bytes, tuple[Integers, Integers]]
"""By a header's name, where its value starts in each record, and its length."""

_QUOTE = ord('"')
_TEXT = r'"[^"\\]*"'
_PLAIN_OBJECT = rf"^(\{{{_TEXT}:{_TEXT}(,{_TEXT}:{_TEXT})*\}})?\n$"
_MAX_NAME_BYTES, _MAX_TEXT_BYTES = 2**13 - 1, 2**20 - 1  # Their lengths fit over `{"` and `":"`.
_ROWS_FOR_A_HEADER = 8  # With fewer, a loop over the records is quicker than one over the headers.


def from_wire(records: bytes, starts: Integers, ends: Integers) -> list[Values | None]:
    """Tags, headers and index keys, from where each of the padded records has its headers.

    Raises IndexError or ValueError.
    """
    first = headers.parse(records[starts[0] : ends[0]])
    if 0 < len(first) * _ROWS_FOR_A_HEADER <= len(starts):
        places = _same_names([name for name, _ in first], records, starts, ends)
        if places is not None and (labels := _plain_labels(records, places)) is not None:
            return labels
    convert = cache(headers.from_wire)
    rows = [convert(records[start:end]) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return [None if column.count(None) == len(rows) else Values.from_list(column) for column in zip(*rows, strict=True)]


def to_wire(messages: Messages) -> tuple[Integers, list[Piece]]:
    """Each record's count of headers, and the pieces of its headers."""
    counts: Integers = np.zeros(len(messages), np.int64)
    parts: list[Piece] = []
    if messages.headers is not None:
        if (entries := _entries(messages.headers)) is None:
            return _one_by_one(messages)
        counts, parts = entries
    for name, column in ((headers.TAG, messages.tags), (headers.INDEX_KEYS, messages.index_keys)):
        if column is not None:
            parts.append(_named(name, column))
            counts += ~column.is_missing()
    return counts, parts


def _same_names(names: list[bytes], records: bytes, starts: Integers, ends: Integers) -> Places | None:
    """If every record has just these headers, each once and not null."""
    reader, places, at, lead = varints.VarintReader(records), {}, starts, varints.write(len(names))
    for name in names:
        lead += varints.write(len(name)) + name
        after = at + len(lead)
        if np.count_nonzero(after >= ends):
            return None
        windows = np.ndarray(len(records) - len(lead), f"V{len(lead)}", records, strides=(1,))
        if windows[at].tobytes() != lead * len(at):
            return None
        lengths, at = reader.read(after)
        if np.count_nonzero(lengths < 0):
            return None
        places[name], at, lead = (at, lengths), at + lengths, b""
    return None if len(places) < len(names) or np.count_nonzero(at != ends) else places


def _plain_labels(records: bytes, places: Places) -> list[Values | None] | None:
    data = np.frombuffer(records, np.uint8)
    tags, index_keys = (
        pieces.cut(data, *places.pop(name)) if name in places else None for name in (headers.TAG, headers.INDEX_KEYS)
    )
    if not places:
        return [tags, None, index_keys]
    if any(name.startswith(PRIVATE_MARK.encode()) for name in places):
        return None
    parts: list[Piece | bytes] = []
    for name, (at, lengths) in places.items():
        parts += [b'%s"%s":"' % (b'",' if parts else b"{", name), pieces.stretches(data, at, at + lengths)]
    objects = Values(*pieces.buffers(pieces.join(*parts, b'"}\n')))
    return [tags, objects, index_keys] if _need_no_escapes(objects, len(places)) else None


def _need_no_escapes(objects: Values, entries_each: int) -> bool:
    """Whether they are UTF-8, with no byte that JSON escapes but their own quotes and newlines."""
    text = objects.data.tobytes()
    if len(text.translate(None, PLAIN_IN_JSON)) != len(objects) * (4 * entries_each + 1):
        return False
    return text.isascii() or text.decode(errors="ignore").encode() == text


def _one_by_one(messages: Messages) -> tuple[Integers, list[Piece]]:
    columns = messages.tags, messages.headers, messages.index_keys
    lists = [repeat(None, len(messages)) if column is None else column.to_list() for column in columns]
    counts, entries = zip(*map(cache(headers.to_wire), *lists), strict=True)
    return np.array(counts, np.int64), [pieces.bare(Values.from_list(entries))]


def _entries(objects: Values) -> tuple[Integers, list[Piece]] | None:
    """How many public entries each object has, and those as headers. None unless all the objects are plain.

    A plain entry has exactly four quotes. Each text's length is written over the punctuation before it.
    """
    if pc.match_substring_regex(pieces.lines(objects), _PLAIN_OBJECT).false_count:
        return None
    quotes = np.flatnonzero(objects.data == _QUOTE).reshape(-1, 4)
    if np.count_nonzero(is_private := objects.data[quotes[:, 0] + 1] == ord(PRIVATE_MARK)):
        if headers.EXACT.encode() in objects.data.tobytes():
            return None
        quotes = quotes[~is_private]
    if not len(quotes):
        return np.zeros(len(objects), np.int64), []
    opening, closing = quotes.reshape(-1, 2).T
    lengths = closing - opening - 1
    if lengths[0::2].max() > _MAX_NAME_BYTES or lengths[1::2].max() > _MAX_TEXT_BYTES:
        return None
    data, written = objects.data.copy(), varints.column(lengths)
    starts = opening + 1 - written.sizes
    for place, (digits, used) in enumerate(zip(written.digits, written.used, strict=True)):
        which = slice(None) if used is None else used
        data[starts[which] + place] = digits[which]
    data, bounds = pieces.buffers(pieces.stretches(data, starts, closing))
    firsts = _first_entries(quotes[:, 0], objects.offsets)
    return np.diff(firsts), [pieces.piece(data, bounds[2 * firsts])]


def _first_entries(starts: Integers, offsets: Integers) -> Integers:
    """For each object, and for the end, how many entries start before it."""
    each, rest = divmod(len(starts), len(offsets) - 1)
    # Mostly all have as many, which is quicker to check than to search.
    if each and not rest and (starts[::each] >= offsets[:-1]).all() and (starts[each - 1 :: each] < offsets[1:]).all():
        return np.arange(0, len(starts) + 1, each)
    return starts.searchsorted(offsets)


def _named(name: bytes, column: Values) -> Piece:
    """A header for each value, and nothing where it is missing."""
    lengths = varints.interleave([varints.column(column.lengths())])
    whole = pieces.join(varints.write(len(name)) + name, lengths, pieces.bare(column))
    if column.missing is None:
        return whole
    data, bounds = pieces.buffers(whole)
    return pieces.stretches(data, bounds[:-1], np.where(column.missing, bounds[:-1], bounds[1:]))
