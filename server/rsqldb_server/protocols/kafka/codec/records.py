"""The records of a batch.

A record is: length, attributes, time delta, offset delta, key length, key, value length, value, headers. All its
numbers are varints. Only finding where records start needs a loop; each field is then read for all of them at once,
also across batches, since the calls to numpy take longer than their work on one batch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rsqldb_server.protocols.common.rows import Row, messages_of
from rsqldb_server.protocols.kafka.codec import header_columns, headers
from rsqldb_storage.common import pieces, varints
from rsqldb_storage.common.values import Bytes, Integers
from rsqldb_storage.messages import Messages, Values

FEW = 32  # Up to so many records, a loop takes less time than the calls to numpy.
_NO_HEADERS = b"\0"
_WRONG = "a record's lengths or offset are wrong"


class Body(NamedTuple):
    """What follows a batch's header, unpacked."""

    records: bytes
    length: int  # In records.


def decode(bodies: Sequence[Body]) -> Messages:
    """With time deltas for times. Raises ValueError."""
    try:
        if sum(body.length for body in bodies) > FEW:
            return _decode_in_columns(bodies)
        return messages_of([row for body in bodies for row in _rows(*body)])
    except IndexError:
        raise ValueError("its records run past its end") from None


def encode(messages: Messages, offset_deltas: Integers, time_deltas: Integers) -> tuple[Bytes, Integers]:
    """The records end to end, and where each ends.

    Keys and values are copied with their newlines, each of which then becomes the first byte of the next number.
    """
    count, keys, values = len(messages), messages.keys, messages.values
    header_counts, header_pieces = header_columns.to_wire(messages)
    key_lengths = np.full(count, -1) if keys is None else _wire_lengths(keys)
    numbers = (np.zeros(count, np.int64), time_deltas, offset_deltas, key_lengths, _wire_lengths(values), header_counts)
    *front, value_lengths, counts = map(varints.column, numbers)
    if keys is None:
        front, middle = [*front, value_lengths], []
    else:
        middle = [pieces.lines(keys), *varints.tail(value_lengths)]
    back = [*varints.tail(counts), *header_pieces]
    rest = [*middle, pieces.lines(values), *back]
    lengths = pieces.sizes(rest) + sum(column.sizes for column in front)
    start = varints.interleave([varints.column(lengths), *front])
    data, bounds = pieces.buffers(pieces.join(start, *rest))
    if keys is not None:
        data[bounds[:-1] + pieces.sizes([start]) + keys.lengths()] = value_lengths.digits[0]
    data[bounds[1:] - 1 - (pieces.sizes(back) if back else 0)] = counts.digits[0]
    return data, bounds[1:]


def _wire_lengths(column: Values) -> Integers:
    return column.lengths() if column.missing is None else np.where(column.missing, -1, column.lengths())


def _rows(records: bytes, count: int) -> Iterator[Row]:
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
        yield value, key, tag, texts, index_keys, time_delta
    if end != len(records):
        raise ValueError(_WRONG)


def _decode_in_columns(bodies: Sequence[Body]) -> Messages:
    records = b"".join([*(body.records for body in bodies), varints.PADDING])
    data, reader, bounds = (
        np.frombuffer(records, np.uint8),
        varints.VarintReader(records),
        _record_bounds(records, bodies),
    )
    ends = bounds[1:]
    lengths, at = reader.read(bounds[:-1])
    is_wrong = at + lengths != ends
    times, at = reader.read(at + 1, varints.LONG_BYTES)
    offset_deltas, at = reader.read(at)
    is_wrong |= offset_deltas != np.concatenate([np.arange(body.length) for body in bodies])
    key_lengths, keys_at = reader.read(at)
    has_keys = key_lengths.max() >= 0
    value_lengths, values_at = reader.read(keys_at + np.maximum(key_lengths, 0) if has_keys else keys_at)
    value_ends = values_at + np.maximum(value_lengths, 0)
    if np.count_nonzero(is_wrong | (value_ends >= ends)):
        raise ValueError(_WRONG)
    keys = pieces.cut(data, keys_at, key_lengths) if has_keys else None
    labels: list[Values | None] = [None, None, None]
    if np.count_nonzero(data[value_ends]) or np.count_nonzero(value_ends + 1 != ends):
        labels = header_columns.from_wire(records, value_ends, ends)
    return Messages(pieces.cut(data, values_at, value_lengths), keys, labels[0], labels[1], labels[2], times)


def _record_bounds(records: bytes, bodies: Sequence[Body]) -> Integers:
    """In the bodies end to end, each of which must end with its own last record."""
    bounds, at, end, sizes = [0], 0, 0, varints.FIELD_BYTES
    for body in bodies:
        bounds += [
            at := at + (sizes[records[at]][records[at + 1]] or _long_size(records, at)) for _ in range(body.length)
        ]
        if at != (end := end + len(body.records)):
            raise ValueError(_WRONG)
    return np.fromiter(bounds, np.int64, len(bounds))


def _long_size(records: bytes, start: int) -> int:
    length, at = varints.read(records, start)
    return at - start + max(length, 0)
