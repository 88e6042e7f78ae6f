"""Record batches (Kafka's message format 2), to and from messages in columns.

A record is: length, attributes, time delta, offset delta, key length, key, value length, value, headers. All its
numbers are varints. Only finding where records start needs a loop; each field is then read for all of them at once.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from rsqldb_server.wire.kafka import header_columns, pieces, varints
from rsqldb_server.wire.kafka.codes import Code, RefusedError
from rsqldb_server.wire.kafka.compression import Unpacker
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.values import Bytes, Integers

MAX_RECORDS = 1_000_000  # In a batch: the most that librdkafka can be set to send.

_FRONT = struct.Struct(">qiibI")  # First offset, length of all that follows it, leader epoch, magic, CRC of the rest.
_CHECKED = struct.Struct(">hiqqqhii")  # Attributes, last offset delta, first and highest time, producer, count.
HEADER_BYTES = _FRONT.size + _CHECKED.size
_UNCOUNTED_BYTES, _MAGIC_AT, _MAGIC = 12, 16, 2
_CODEC_BITS, _TRANSACTION_BITS = 0b111, 0b110000
_NO_TIME = -1


class Producer(NamedTuple):
    id: int  # Negative if it is not idempotent.
    epoch: int
    first_sequence: int


def decode(batch: bytes, unpacker: Unpacker, now_ms: int) -> tuple[Messages, Producer]:
    """What a producer sends for one partition: exactly one batch. Raises RefusedError."""
    _check_front(batch)
    attributes, last_delta, first_time_ms, _, *producer, count = _CHECKED.unpack_from(batch, _FRONT.size)
    if attributes & _TRANSACTION_BITS:
        raise RefusedError(Code.INVALID_RECORD, "this server has no Kafka transactions")
    if count < 1 or last_delta != count - 1:
        raise RefusedError(Code.INVALID_RECORD, f"the batch has {count} records, but {last_delta + 1} offsets")
    if count > MAX_RECORDS:
        raise RefusedError(Code.MESSAGE_TOO_LARGE, f"a batch may have {MAX_RECORDS} records, and this has {count}")
    records = batch[HEADER_BYTES:]
    if attributes & _CODEC_BITS:
        records = unpacker.unpack(attributes & _CODEC_BITS, records)
    try:
        return _messages(records, count, first_time_ms, now_ms), Producer(*producer)
    except ValueError as error:
        raise RefusedError(Code.INVALID_RECORD, f"the batch is malformed: {error}") from None


def encode(messages: Messages, first_offset: int, next_offset: int, max_bytes: int) -> tuple[bytes, int]:
    """One batch for the offsets in this range, or for as many as fit, but for one message at least; and where it ends.

    Offsets without a message count too, as after compaction in Kafka, so that a consumer moves past them.
    """
    records: Any = b""
    count, first_time_ms, max_time_ms = 0, _NO_TIME, _NO_TIME
    if len(messages):
        assert messages.offsets is not None and messages.times is not None
        first_time_ms = int(messages.times[0])
        data, ends = _records(messages, messages.offsets - first_offset, messages.times - first_time_ms)
        count = max(1, int(ends.searchsorted(max_bytes - HEADER_BYTES, "right")))
        if count < len(messages):
            next_offset = int(messages.offsets[count])
        records, max_time_ms = data[: ends[count - 1]], int(messages.times[:count].max())
    checked = _CHECKED.pack(0, next_offset - first_offset - 1, first_time_ms, max_time_ms, -1, -1, -1, count)
    length = HEADER_BYTES - _UNCOUNTED_BYTES + len(records)
    front = _FRONT.pack(first_offset, length, -1, _MAGIC, crc32c(records, crc32c(checked)))
    return b"".join([front, checked, records]), next_offset


def _check_front(batch: bytes) -> None:
    if len(batch) > _MAGIC_AT and batch[_MAGIC_AT] != _MAGIC:
        raise RefusedError(Code.UNSUPPORTED_FOR_MESSAGE_FORMAT, "only the message format of Kafka 0.11 on is taken")
    if len(batch) < HEADER_BYTES or _FRONT.unpack_from(batch)[1] != len(batch) - _UNCOUNTED_BYTES:
        raise RefusedError(Code.INVALID_RECORD, "a partition takes exactly one whole batch in a request")
    if crc32c(memoryview(batch)[_FRONT.size :]) != _FRONT.unpack_from(batch)[4]:
        raise RefusedError(Code.CORRUPT_MESSAGE, "the CRC of the batch does not match")


def _messages(records: bytes, count: int, first_time_ms: int, now_ms: int) -> Messages:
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
        raise ValueError("a record's lengths or offset are wrong")
    times += first_time_ms
    times[times == _NO_TIME] = now_ms
    keys = pieces.cut(data, keys_at, key_lengths) if np.count_nonzero(key_lengths >= 0) else None
    labels: list[Values | None] = [None, None, None]
    if np.count_nonzero(data[value_ends]) or np.count_nonzero(value_ends + 1 != ends):
        labels = header_columns.from_wire(records, value_ends, ends)
    return Messages(pieces.cut(data, values_at, value_lengths), keys, labels[0], labels[1], labels[2], times)


def _record_bounds(records: bytes, count: int) -> Integers:
    bounds, at = [0], 0
    try:
        for _ in range(count):
            if (low := records[at]) < 128:
                at += 1 + (low >> 1)
            elif (high := records[at + 1]) < 128:
                at += (low >> 1) + (high << 6) - 62  # Two for the length itself, less the flag in `low`.
            else:
                doubled, at = varints.read_unsigned(records, at)
                at += doubled >> 1
            bounds.append(at)
    except IndexError:
        raise ValueError("it has fewer records than it says") from None
    if at != len(records):
        raise ValueError("its last record does not end with it")
    return np.array(bounds, np.int64)


def _records(messages: Messages, offset_deltas: Integers, time_deltas: Integers) -> tuple[Bytes, Integers]:
    """The records end to end, and where each ends."""
    count, keys, values = len(messages), messages.keys, messages.values
    key_lengths = np.full(count, -1) if keys is None else _wire_lengths(keys)
    numbers = (np.zeros(count, np.int64), time_deltas, offset_deltas, key_lengths, _wire_lengths(values))
    *front, value_lengths = columns = [varints.Column(column) for column in numbers]
    headers = header_columns.to_wire(messages)
    lengths = values.lengths() + sum(column.sizes for column in columns) + (0 if keys is None else keys.lengths())
    front.insert(0, varints.Column(lengths + (1 if headers is None else np.diff(pieces.buffers(headers)[1]))))
    if keys is None:
        parts = [varints.interleave([*front, value_lengths])]
    else:
        parts = [varints.interleave(front), pieces.bare(keys), varints.interleave([value_lengths])]
    parts += [pieces.piece(values.data, values.offsets)] if headers is None else [pieces.bare(values), headers]
    data, bounds = pieces.buffers(pieces.join(*parts))
    if headers is None:
        data[bounds[1:] - 1] = 0  # The value's newline stands where the count of headers belongs.
    return data, bounds[1:]


def _wire_lengths(column: Values) -> Integers:
    return column.lengths() if column.missing is None else np.where(column.missing, -1, column.lengths())
