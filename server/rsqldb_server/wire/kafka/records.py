"""The records of a batch.

A record is: length, attributes, time delta, offset delta, key length, key, value length, value, headers. All its
numbers are varints. Only finding where records start needs a loop; each field is then read for all of them at once.
"""

import numpy as np

from rsqldb_server.wire.kafka import header_columns, headers, pieces, varints
from rsqldb_server.wire.rows import Row, messages_of
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.values import Bytes, Integers

FEW = 32  # Up to so many records, a loop takes less time than the calls to numpy.
_NO_HEADERS = b"\0"
_WRONG = "a record's lengths or offset are wrong"


def decode(records: bytes, count: int) -> Messages:
    """With time deltas for times. Raises ValueError."""
    try:
        return _decode_one_by_one(records, count) if count <= FEW else _decode_in_columns(records, count)
    except IndexError:
        raise ValueError("its records run past its end") from None


def encode(messages: Messages, offset_deltas: Integers, time_deltas: Integers) -> tuple[Bytes, Integers]:
    """The records end to end, and where each ends."""
    count, keys, values = len(messages), messages.keys, messages.values
    key_lengths = np.full(count, -1) if keys is None else _wire_lengths(keys)
    numbers = (np.zeros(count, np.int64), time_deltas, offset_deltas, key_lengths, _wire_lengths(values))
    *front, value_lengths = columns = [varints.Column(column) for column in numbers]
    sections = header_columns.to_wire(messages)
    lengths = values.lengths() + sum(column.sizes for column in columns) + (0 if keys is None else keys.lengths())
    front.insert(0, varints.Column(lengths + (1 if sections is None else np.diff(pieces.buffers(sections)[1]))))
    if keys is None:
        parts = [varints.interleave([*front, value_lengths])]
    else:
        parts = [varints.interleave(front), pieces.bare(keys), varints.interleave([value_lengths])]
    parts += [pieces.piece(values.data, values.offsets)] if sections is None else [pieces.bare(values), sections]
    data, bounds = pieces.buffers(pieces.join(*parts))
    if sections is None:
        data[bounds[1:] - 1] = 0  # The value's newline stands where the count of headers belongs.
    return data, bounds[1:]


def _wire_lengths(column: Values) -> Integers:
    return column.lengths() if column.missing is None else np.where(column.missing, -1, column.lengths())


def _decode_one_by_one(records: bytes, count: int) -> Messages:
    rows: list[Row] = []
    end = 0
    for number in range(count):
        length, at = varints.read(records, end)
        end = at + length
        time_delta, at = varints.read(records, at + 1, varints.LONG_BYTES)
        offset_delta, at = varints.read(records, at)
        key, at = varints.read_bytes(records, at)
        value, at = varints.read_bytes(records, at)
        if at >= end or offset_delta != number:
            raise ValueError(_WRONG)
        section = records[at:end]
        tag, texts, index_keys = (None, None, None) if section == _NO_HEADERS else headers.from_wire(section)
        rows.append((value, key, tag, texts, index_keys, time_delta))
    if end != len(records):
        raise ValueError(_WRONG)
    return messages_of(rows)


def _decode_in_columns(records: bytes, count: int) -> Messages:
    data, bounds = np.frombuffer(records, np.uint8), _record_bounds(records, count)
    ends = bounds[1:]
    lengths, at = varints.read_column(data, bounds[:-1])
    is_wrong = at + lengths != ends
    times, at = varints.read_column(data, at + 1, varints.LONG_BYTES)
    offset_deltas, at = varints.read_column(data, at)
    key_lengths, keys_at = varints.read_column(data, at)
    key_ends = keys_at + np.maximum(key_lengths, 0)
    value_lengths, values_at = varints.read_column(data, key_ends)
    value_ends = values_at + np.maximum(value_lengths, 0)
    if np.count_nonzero(is_wrong | (value_ends >= ends) | (offset_deltas != np.arange(count))):
        raise ValueError(_WRONG)
    keys = pieces.cut(data, keys_at, key_lengths) if np.count_nonzero(key_lengths >= 0) else None
    labels: list[Values | None] = [None, None, None]
    if np.count_nonzero(data[value_ends]) or np.count_nonzero(value_ends + 1 != ends):
        labels = header_columns.from_wire(records, value_ends, ends)
    return Messages(pieces.cut(data, values_at, value_lengths), keys, labels[0], labels[1], labels[2], times)


def _record_bounds(records: bytes, count: int) -> Integers:
    bounds, at = [0], 0
    for _ in range(count):
        if (low := records[at]) < 128:
            at += 1 + (low >> 1)
        elif (high := records[at + 1]) < 128:
            at += (low >> 1) + (high << 6) - 62  # Two for the length itself, less the flag in `low`.
        else:
            doubled, at = varints.read_unsigned(records, at)
            at += doubled >> 1
        bounds.append(at)
    if at != len(records):
        raise ValueError(_WRONG)
    return np.array(bounds, np.int64)
