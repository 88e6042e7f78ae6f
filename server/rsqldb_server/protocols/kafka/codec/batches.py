"""Record batches (Kafka's message format 2), to and from messages in columns."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from rsqldb_server.protocols.kafka.codec import records
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.compression import Unpacker
from rsqldb_storage.common.disk import Buffer
from rsqldb_storage.messages import Messages

MAX_RECORDS = 1_000_000  # In a batch: the most that librdkafka can be set to send.

_FRONT = struct.Struct(">qiibI")  # First offset, length of all that follows it, leader epoch, magic, CRC of the rest.
_CHECKED = struct.Struct(">hiqqqhii")  # Attributes, last offset delta, first and highest time, producer, count.
HEADER_BYTES = _FRONT.size + _CHECKED.size
_UNCOUNTED_BYTES, _MAGIC_AT, _MAGIC = 12, 16, 2
_CODEC_BITS, _TRANSACTION_BITS = 0b111, 0b110000
_NO_TIME = -1


class BatchProducer(NamedTuple):
    """The producer fields of a batch's header."""

    id: int  # Negative if it is not idempotent.
    epoch: int
    first_sequence: int


class KafkaBatch(NamedTuple):
    """A record batch whose header has been checked, but not its records."""

    body: records.Body
    first_time_ms: int
    producer: BatchProducer


def unpack(batch: bytes, unpacker: Unpacker) -> KafkaBatch:
    """Parses what a producer sends for one partition: exactly one batch. Raises RefusedError."""
    _check_front(batch)
    attributes, last_delta, first_time_ms, _, *producer, count = _CHECKED.unpack_from(batch, _FRONT.size)
    if attributes & _TRANSACTION_BITS:
        raise RefusedError(Code.INVALID_RECORD, "this server has no Kafka transactions")
    if count < 1 or last_delta != count - 1:
        raise RefusedError(Code.INVALID_RECORD, f"the batch has {count} records, but {last_delta + 1} offsets")
    if count > MAX_RECORDS:
        raise RefusedError(Code.MESSAGE_TOO_LARGE, f"a batch may have {MAX_RECORDS} records, and this has {count}")
    body = batch[HEADER_BYTES:]
    if attributes & _CODEC_BITS:
        body = unpacker.unpack(attributes & _CODEC_BITS, body)
    return KafkaBatch(records.Body(body, count), first_time_ms, BatchProducer(*producer))


def decode(batches: Sequence[KafkaBatch], now_ms: int) -> Messages:
    """The messages of all the batches, in order. Raises RefusedError if any is malformed."""
    try:
        messages = records.decode([batch.body for batch in batches])
    except ValueError as error:
        raise RefusedError(Code.INVALID_RECORD, f"the batch is malformed: {error}") from None
    times = messages.times
    assert times is not None
    times += np.array([batch.first_time_ms for batch in batches]).repeat([batch.body.length for batch in batches])
    times[times == _NO_TIME] = now_ms
    return messages


def is_compressed(batch: bytes) -> bool:
    return len(batch) > HEADER_BYTES and bool(_CHECKED.unpack_from(batch, _FRONT.size)[0] & _CODEC_BITS)


def encode(messages: Messages, first_offset: int, next_offset: int, max_bytes: int) -> tuple[list[Buffer], int]:
    """One batch for the offsets in this range, or for as many as fit, but for one message at least; and where it ends.

    Offsets without a message count too, as after compaction in Kafka, so that a consumer moves past them. The batch
    comes in parts, which are copied only once, into the reply.
    """
    body: Buffer = b""
    count, first_time_ms, max_time_ms = 0, _NO_TIME, _NO_TIME
    if len(messages):
        assert messages.offsets is not None and messages.times is not None
        first_time_ms = int(messages.times[0])
        data, ends = records.encode(messages, messages.offsets - first_offset, messages.times - first_time_ms)
        count = max(1, int(ends.searchsorted(max_bytes - HEADER_BYTES, "right")))
        if count < len(messages):
            next_offset = int(messages.offsets[count])
        body, max_time_ms = data[: ends[count - 1]].data, int(messages.times[:count].max())
    checked = _CHECKED.pack(0, next_offset - first_offset - 1, first_time_ms, max_time_ms, -1, -1, -1, count)
    length = HEADER_BYTES - _UNCOUNTED_BYTES + len(body)
    front = _FRONT.pack(first_offset, length, -1, _MAGIC, crc32c(body, crc32c(checked)))
    return [front, checked, body], next_offset


def _check_front(batch: bytes) -> None:
    if len(batch) > _MAGIC_AT and batch[_MAGIC_AT] != _MAGIC:
        raise RefusedError(Code.UNSUPPORTED_FOR_MESSAGE_FORMAT, "only the message format of Kafka 0.11 on is taken")
    if len(batch) < HEADER_BYTES or _FRONT.unpack_from(batch)[1] != len(batch) - _UNCOUNTED_BYTES:
        raise RefusedError(Code.INVALID_RECORD, "a partition takes exactly one whole batch in a request")
    if crc32c(memoryview(batch)[_FRONT.size :]) != _FRONT.unpack_from(batch)[4]:
        raise RefusedError(Code.CORRUPT_MESSAGE, "the CRC of the batch does not match")
