"""Converts between the client's message objects and our columns. `map` runs the loops, as the client has no batches."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from confluent_kafka import Message

from rsqldb_storage.messages import Messages, Values

TAG_HEADER = "rsqldb.tag"
INDEX_KEYS_HEADER = "rsqldb.keys"
CHUNK_MESSAGES = 2048  # The client's objects for so many stay in the processor's cache.

Headers = list[tuple[str, bytes | None]]

_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def to_columns(records: Sequence[Any], lean: bool) -> Messages:
    count, first, last = len(records), records[0].offset(), records[-1].offset()
    is_dense = last - first + 1 == count
    offsets = np.arange(first, last + 1) if is_dense else np.fromiter(map(Message.offset, records), np.int64, count)
    values, keys = Values.from_list(map(Message.value, records)), _column(list(map(Message.key, records)))
    if lean:
        return Messages(values, keys, offsets=offsets)
    times = np.fromiter(map(itemgetter(1), map(Message.timestamp, records)), np.int64, count)
    tags = headers = index_keys = None
    if any(found := _headers(records)):
        tags, headers, index_keys = map(_column, zip(*map(_from_headers, found), strict=True))
    return Messages(values, keys, tags, headers, index_keys, times, offsets)


def headers_of(messages: Messages) -> Iterable[Headers] | None:
    columns = messages.tags, messages.headers, messages.index_keys
    if all(column is None for column in columns):
        return None
    return map(_to_headers, *([None] * len(messages) if column is None else column.to_list() for column in columns))


def _column(items: Sequence[bytes | None]) -> Values | None:
    return None if items.count(None) == len(items) else Values.from_list(items)


def _headers(records: Sequence[Any]) -> list[Any]:
    """A message's headers, or none if a name is not UTF-8: the client then fails, and must not be asked again."""
    found: list[Any] = []
    asking = map(Message.headers, records)
    while len(found) < len(records):
        try:
            found.extend(asking)
        except (SystemError, UnicodeDecodeError):
            found.append(None)
    return found


def _from_headers(headers: Any) -> tuple[bytes | None, bytes | None, bytes | None]:
    """If a header's name is repeated, the last value counts."""
    named = dict(headers or ())
    tag, index_keys = named.pop(TAG_HEADER, None), named.pop(INDEX_KEYS_HEADER, None)
    texts = {name: None if value is None else value.decode(errors="replace") for name, value in named.items()}
    return tag, _JSON.encode(texts).encode() if texts else None, index_keys


def _to_headers(tag: bytes | None, headers: bytes | None, index_keys: bytes | None) -> Headers:
    named: Headers = [] if headers is None else list(_named(headers))
    return named + [(name, text) for name, text in ((TAG_HEADER, tag), (INDEX_KEYS_HEADER, index_keys)) if text]


def _named(headers: bytes) -> Iterable[tuple[str, bytes | None]]:
    """Our headers as Kafka's. Text that is no JSON object becomes a single header."""
    try:
        texts = json.loads(headers).items()
    except (ValueError, AttributeError, RecursionError):
        return [("headers", headers)]
    return [(_encoded(name).decode(), None if text is None else _encoded(text)) for name, text in texts]


def _encoded(text: object) -> bytes:
    return (text if isinstance(text, str) else _JSON.encode(text)).encode(errors="replace")
