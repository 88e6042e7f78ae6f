"""Single messages, as wire formats have them, to and from the store's columns."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from rsqldb_storage.messages import Messages, Values

Row: TypeAlias = tuple[bytes | None, bytes | None, bytes | None, bytes | None, bytes | None, int]
"""Value, key, tag, headers, index keys, and the time in epoch milliseconds. A plain tuple, as there are millions."""

PRIVATE_MARK = "$"
"""A header such as `$mqtt.qos` is one protocol's own note, which no client is shown."""
TAG_HEADER, INDEX_KEYS_HEADER = "rsqldb.tag", "rsqldb.keys"
"""These carry the two columns in protocols that lack them."""

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def pack_headers(headers: Mapping[str, str]) -> bytes | None:
    return _encode(headers).encode() if headers else None


def unpack_headers(packed: bytes | None) -> dict[str, str]:
    return json.loads(packed) if packed else {}


def size_bytes_of(row: Row) -> int:
    """As a topic's `max_message_bytes` counts."""
    return sum(len(text or b"") for text in row[:5])


def messages_of(rows: Sequence[Row]) -> Messages:
    values, keys, tags, headers, index_keys, times = zip(*rows, strict=True)
    return Messages(
        _column(values) or Values.repeat(None, len(rows)),
        _column(keys),
        _column(tags),
        _column(headers),
        _column(index_keys),
        np.array(times, np.int64),
    )


def rows_of(messages: Messages) -> list[Row]:
    """Of messages that were read, and so have times."""
    assert messages.times is not None
    absent = [None] * len(messages)
    values, keys, tags, headers, index_keys = (absent if c is None else c.to_list() for c in messages.text_columns)
    return list(zip(values, keys, tags, headers, index_keys, messages.times.tolist(), strict=True))


def _column(items: tuple[bytes | None, ...]) -> Values | None:
    absent = items.count(None)
    if absent == len(items):
        return None
    present = [item or b"" for item in items]
    offsets = np.array([0, *accumulate([len(item) + 1 for item in present])], np.int64)
    missing = np.array([item is None for item in items]) if absent else None
    return Values(np.frombuffer(b"\n".join([*present, b""]), np.uint8), offsets, missing)
