"""A stored batch of messages: the one format that all engines keep. See docs/storage.md for its layout."""

from __future__ import annotations

import struct
from bisect import bisect_right
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from rsqldb_storage.disk import Buffer
from rsqldb_storage.errors import DamageError
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.metadata import VERSION, check_version
from rsqldb_storage.settings import Compression
from rsqldb_storage.values import Integers

BATCH_BYTES = 1 << 20  # A larger write becomes several records, so that reading a little of it stays cheap.

_HEADER = struct.Struct("<IBBHIIqqqq")  # CRC, version, codec, flags, count, payload bytes, then the span.
HEADER_BYTES = _HEADER.size
_SPAN = struct.Struct("<5q")
_CODECS: tuple[Compression, ...] = ("none", "lz4", "zstd")
_HAS_OFFSETS, _HAS_TIMES = 1 << 10, 1 << 11  # The flags below these are two for each text column: present, has missing.
_ENDS = np.dtype("<u4")
_INTEGERS = np.dtype("<i8")


class Span(NamedTuple):
    """The offsets that a record stands for. A shard's spans follow each other without a gap, whatever was compacted."""

    start: int
    end: int
    stored_ms: int
    max_time_ms: int  # Of the shard's messages up to here. It never falls, so it can be bisected.
    size_bytes: int = 0

    def packed(self) -> bytes:
        return _SPAN.pack(*self)

    @staticmethod
    def unpack(data: bytes) -> Span:
        if len(data) != _SPAN.size:
            raise DamageError("the engine's index of batches is damaged")
        return Span._make(_SPAN.unpack(data))


class Batch(NamedTuple):
    span: Span
    messages: Messages  # With times and offsets.

    @property
    def offsets(self) -> Integers:
        assert self.messages.offsets is not None
        return self.messages.offsets

    @property
    def times(self) -> Integers:
        assert self.messages.times is not None
        return self.messages.times

    def between(self, start: int, end: int) -> Messages:
        if start <= self.span.start and self.span.end <= end:
            return self.messages
        low, high = self.offsets.searchsorted([start, end]).tolist()
        return self.messages.slice(low, high)


class Record(NamedTuple):
    """A batch on its way to an engine, as buffers, so that the values need not be copied."""

    span: Span
    buffers: list[Buffer]
    messages: Messages

    def joined(self) -> bytes:
        return b"".join(self.buffers)


def encode(span: Span, messages: Messages, compression: Compression) -> Record:
    """Where the messages have no offsets they fill the span, and where they have no times they take `stored_ms`."""
    flags = 0
    payload: list[Buffer] = []
    if messages.offsets is not None and len(messages) != span.end - span.start:
        flags |= _HAS_OFFSETS
        payload.append(_raw(messages.offsets, _INTEGERS))
    if messages.times is not None and (messages.times != span.stored_ms).any():
        flags |= _HAS_TIMES
        payload.append(_raw(messages.times, _INTEGERS))
    for number, column in enumerate(messages.text_columns):
        if column is not None:
            flags |= 1 << 2 * number
            payload += [_raw(column.offsets, _ENDS), column.data.data]
            if column.missing is not None:
                flags |= 2 << 2 * number
                payload.append(_raw(column.missing, np.uint8))
    payload_bytes = sum(map(len, payload))
    if compression != "none":
        payload = [_codec(compression).compress(b"".join(payload), asbytes=True)]
    header = _HEADER.pack(0, VERSION, _CODECS.index(compression), flags, len(messages), payload_bytes, *span[:4])[4:]
    crc = crc32(header)
    for buffer in payload:
        crc = crc32(buffer, crc)
    size_bytes = _HEADER.size + sum(map(len, payload))
    return Record(Span(*span[:4], size_bytes), [crc.to_bytes(4, "little") + header, *payload], messages)


def span_of(record: Buffer) -> Span:
    """Without checking the CRC."""
    return Span._make((*_HEADER.unpack_from(record)[6:], len(record)))


def is_whole(record: Buffer) -> bool:
    return len(record) >= _HEADER.size and crc32(memoryview(record)[4:]) == int.from_bytes(record[:4], "little")


def decode(record: Buffer, place: object) -> Batch:
    """Check the CRC, and give messages whose values are views of `record`."""
    if not is_whole(record):
        raise DamageError(f"damage at {place}: the CRC of a batch of messages does not match")
    _, version, codec, flags, count, payload_bytes, start, end, stored_ms, max_time_ms = _HEADER.unpack_from(record)
    check_version(version, place)
    payload, at = record, _HEADER.size
    if codec:
        payload, at = _codec(_CODECS[codec]).decompress(memoryview(record)[at:], payload_bytes, asbytes=True), 0

    def section(dtype: Any, length: int) -> Any:
        nonlocal at
        array = np.frombuffer(payload, dtype, length, at)
        at += array.nbytes
        return array

    def text_column(number: int) -> Values:
        ends = section(_ENDS, count + 1).astype(np.int64)
        data = section(np.uint8, ends.item(count))
        return Values(data, ends, section(np.bool_, count) if flags & 2 << 2 * number else None)

    offsets = section(_INTEGERS, count) if flags & _HAS_OFFSETS else np.arange(start, end)
    times = section(_INTEGERS, count) if flags & _HAS_TIMES else np.full(count, stored_ms)
    values = text_column(0)
    keys, tags, headers, index_keys = [text_column(n) if flags & 1 << 2 * n else None for n in (1, 2, 3, 4)]
    span = Span(start, end, stored_ms, max_time_ms, len(record))
    return Batch(span, Messages(values, keys, tags, headers, index_keys, times, offsets))


def _raw(array: Any, dtype: Any) -> bytes:
    raw: bytes = array.astype(dtype, copy=False).tobytes()
    return raw


def _codec(name: Compression) -> Any:
    import pyarrow as pa

    return pa.Codec(name)


Item = TypeVar("Item")


class SpanList(Generic[Item]):
    """Items in the order of their spans, which do not overlap."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.items: list[Item] = []

    def put(self, span: Span, item: Item) -> list[Item]:
        """Gives the items that the new one covers, and so replaces."""
        low, high = self._index(span.start), self._index(span.end)
        replaced = self.items[low:high]
        self.spans[low:high], self.items[low:high] = [span], [item]
        return replaced

    def drop_before(self, offset: int) -> list[Item]:
        count = self._index(offset)
        dropped = self.items[:count]
        del self.spans[:count], self.items[:count]
        return dropped

    def after(self, offset: int, limit: int) -> list[tuple[Span, Item]]:
        """The first `limit` whose span ends after `offset`."""
        low = self._index(offset)
        return list(zip(self.spans[low : low + limit], self.items[low : low + limit], strict=True))

    def _index(self, offset: int) -> int:
        return bisect_right(self.spans, offset, key=attrgetter("end"))
