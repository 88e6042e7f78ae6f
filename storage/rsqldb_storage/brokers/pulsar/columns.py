"""Converts between the client's message objects and our columns. The client handles one message at a time."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from _pulsar import Message, MessageBuilder, MessageId

from rsqldb_storage.brokers.pulsar import offsets
from rsqldb_storage.common.values import Integers
from rsqldb_storage.messages import Messages, Values

_SAMPLE_EVERY = 24
_TAG = "rsqldb.tag"
_INDEX_KEYS = "rsqldb.keys"
# A key that is not text, or is empty, travels as base64, as the Java client's `keyBytes` does. This says so.
_KEY_ENCODING = "rsqldb.key-encoding"
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_columns(received: Sequence[Any]) -> Messages:
    places = _offsets(received)
    times = np.array(list(map(Message.event_timestamp, received)), np.uint64).astype(np.int64)
    if not times.all():
        times = np.where(times == 0, _publish_times(received, places), times)
    values = list(map(Message.data, received))
    if b"" in values:
        values = [None if message.has_null_value() else value for message, value in zip(received, values, strict=True)]
    keys = _read_all(Message.partition_key, received)
    properties = _read_all(Message.properties, received)
    if not any(properties):
        return Messages(Values.from_list(values), _column([key or None for key in keys]), times=times, offsets=places)
    properties = [each if isinstance(each, dict) else {} for each in properties]
    keys = [_key(key, each.pop(_KEY_ENCODING, None)) for key, each in zip(keys, properties, strict=True)]
    tags, index_keys = ([each.pop(name, None) for each in properties] for name in (_TAG, _INDEX_KEYS))
    headers = [_to_json(each) if each else None for each in properties]
    texts = _column(keys), _column(tags), _column(headers), _column(index_keys)
    return Messages(Values.from_list(values), *texts, times, places)


def to_builders(messages: Messages, sequence_id: int | None) -> list[Any]:
    builders = [MessageBuilder() for _ in range(len(messages))]
    for builder, value in zip(builders, messages.values.to_list(), strict=True):
        builder.set_null_value() if value is None else builder.content(value)
    if sequence_id is not None:  # By its version, the client takes a batch's id from its first or its last message.
        builders[0].sequence_id(sequence_id)
        builders[-1].sequence_id(sequence_id)
    for builder, key, text in _present(builders, messages.keys, as_text(messages.keys)):
        builder.partition_key(text)
        if not key or text != key:
            builder.property(_KEY_ENCODING, "base64")
    for builder, headers in _present(builders, messages.headers):
        builder.properties(_properties(headers))
    for name, column in ((_TAG, messages.tags), (_INDEX_KEYS, messages.index_keys)):
        for builder, text in _present(builders, column):
            builder.property(name, text.decode(errors="replace"))
    if messages.times is not None:
        for builder, time_ms in zip(builders, messages.times.astype(np.uint64).tolist(), strict=True):
            builder.event_timestamp(time_ms)
    return builders


def as_text(keys: Values | None) -> Values | None:
    if keys is None or _is_utf8(keys.data.tobytes()):
        return keys
    return Values.from_list(key if key is None or _is_utf8(key) else base64.b64encode(key) for key in keys.to_list())


def partitions_of(keys: Values, count: int) -> Integers:
    """Each key's partition, as the Java client chooses it by default: `String.hashCode`, without its sign bit."""
    text = as_text(keys) or keys
    units = np.frombuffer(text.data.tobytes().decode().encode("utf-16-le"), "<u2")
    # A character's first byte stands for one unit of UTF-16, or for two if three more bytes follow.
    widths = ((text.data & 0xC0) != 0x80).astype(np.int64) + (text.data >= 0xF0)
    sizes = np.add.reduceat(widths, text.offsets[:-1])
    ends = sizes.cumsum()
    # The newline after each key gets the first of these factors, and the key's last unit the second.
    factors = np.concatenate(([0, 1], np.full(sizes.max(), 31).astype(np.uint32).cumprod(dtype=np.uint32)))
    terms = factors.astype(np.uint32)[np.repeat(ends - 1, sizes) - np.arange(len(units))] * units
    hashes = np.add.reduceat(terms, ends - sizes, dtype=np.uint32)
    return (hashes & 0x7FFFFFFF).astype(np.int64) % count


def _properties(headers: bytes) -> dict[bytes, bytes]:
    """Our headers as Pulsar properties, which are text and never NULL.

    Text that is no JSON object becomes one property.
    """
    try:
        found = json.loads(headers).items()
    except (ValueError, AttributeError, RecursionError):
        found = {"headers": headers.decode(errors="replace")}.items()
    return {_encoded(name): _encoded(value) for name, value in found if value is not None}


def _encoded(value: object) -> bytes:
    return (value if isinstance(value, str) else _to_json(value)).encode(errors="replace")


def _offsets(received: Sequence[Any]) -> Integers:
    """The messages' offsets. Reading an id takes four calls, so those within a batch are inferred from its ends."""

    def ask(numbers: Integers) -> Integers:
        ids = [received[number].message_id() for number in numbers.tolist()]
        parts = (MessageId.ledger_id, MessageId.entry_id, MessageId.batch_index)
        return offsets.of_ids(*(list(map(part, ids)) for part in parts))

    numbers = np.arange(len(received))
    samples = np.append(numbers[::_SAMPLE_EVERY], numbers[-1])
    sampled, stretches = ask(samples), numbers // _SAMPLE_EVERY
    places = sampled[stretches] + numbers % _SAMPLE_EVERY
    is_broken = (np.diff(sampled) != np.diff(samples)) | (np.diff(sampled // offsets.ENTRY) != 0)
    if len(unknown := numbers[is_broken[stretches]]):
        places[unknown] = ask(unknown)
    return places


def _publish_times(received: Sequence[Any], places: Integers) -> Integers:
    """The messages' publish times. All messages of a batch share one."""
    firsts = np.flatnonzero(np.diff(places // offsets.ENTRY, prepend=-1))
    times = np.array([received[number].publish_timestamp() for number in firsts.tolist()], np.int64)
    return times.repeat(np.diff(firsts, append=len(received)))


def _present(builders: list[Any], *columns: Values | None) -> list[tuple[Any, ...]]:
    lists = [column.to_list() for column in columns if column is not None]
    return [row for row in zip(builders, *lists, strict=True) if row[1] is not None] if lists else []


def _column(items: list[Any]) -> Values | None:
    return None if items.count(None) == len(items) else Values.from_list(items)


def _key(text: str | bytes, encoding: str | None) -> str | bytes | None:
    try:
        return base64.b64decode(text, validate=True) if encoding == "base64" else text or None
    except ValueError:
        return text


def _read_all(read: Any, received: Sequence[Any]) -> list[Any]:
    """Some clients put bytes where Pulsar expects text. The decoding error then carries those bytes."""
    results: list[Any] = []
    remaining = iter(received)
    while True:
        try:
            results.extend(map(read, remaining))
            return results
        except UnicodeDecodeError as error:
            results.append(error.object)


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
