"""The format in which a broker stores messages, and in which pulls, queries and transaction checks carry them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from rsqldb_storage.codecs.rocketmq import batches, compression
from rsqldb_storage.codecs.rocketmq.batches import check
from rsqldb_storage.codecs.rocketmq.codes import (
    BORN_HOST_V6,
    COMPRESSED,
    NEEDS_UNWRAPPING,
    STORE_HOST_V6,
    MalformedError,
)
from rsqldb_storage.codecs.rocketmq.splicing import ByteRanges, read_at, weave
from rsqldb_storage.common.values import Integers, Values

_MAGIC, _MAGIC_LONG_TOPIC = -626843481, -626843477
_MIN_BYTES = 91
_MAX_UNPACKED_BYTES = 1 << 30  # Of all the messages that are decoded at once.
_LEADING = [
    *((name, ">i4") for name in ("size", "magic", "crc", "queue_id", "flag")),
    ("offset", ">i8"),
    ("position", ">i8"),
    ("sys_flag", ">i4"),
    ("born_ms", ">i8"),
]


class StoredMessages(NamedTuple):
    """Decoded messages of this format, in columns."""

    bodies: Values
    properties: Values
    offsets: Integers
    born_ms: Integers
    stored_ms: Integers
    sys_flags: Integers


def encode(
    topic: str,
    bodies: Values,
    properties: Values,
    *,
    host: bytes,
    queue_id: Integers | int,
    offsets: Integers | int,
    positions: Integers | int,
    born_ms: Integers | int,
    stored_ms: Integers | int,
    flags: Integers | int = 0,
    sys_flags: Integers | int = 0,
    reconsume_times: Integers | int = 0,
) -> bytes:
    """`host` comes from `ids.pack_host`. With a message's position, it makes the id that clients show."""
    name = topic.encode()
    is_long = len(name) > 127
    name = len(name).to_bytes(1 + is_long, "big") + name
    front = np.zeros(len(bodies), _front(len(host)))
    front["size"] = front.itemsize + len(name) + 2 + bodies.lengths() + properties.lengths()
    front["magic"] = _MAGIC_LONG_TOPIC if is_long else _MAGIC
    front["crc"] = np.fromiter((crc32(body or b"") for body in bodies.to_list()), np.int64) & 0x7FFFFFFF
    front["queue_id"], front["offset"], front["position"], front["flag"] = queue_id, offsets, positions, flags
    front["sys_flag"] = sys_flags | (BORN_HOST_V6 | STORE_HOST_V6 if len(host) > 8 else 0)
    front["born_ms"], front["stored_ms"], front["reconsume_times"] = born_ms, stored_ms, reconsume_times
    front["born_host"] = front["store_host"] = host
    front["body_bytes"] = bodies.lengths()
    names = ByteRanges.constant(name, np.ones(len(bodies), np.bool_))
    parts = [ByteRanges.of_records(front), ByteRanges.of(bodies), names, *batches.sized_properties(properties)]
    return weave(parts).tobytes()


def decode(body: bytes) -> StoredMessages:
    """The bodies of several replies may be joined and decoded at once. See `unpacked` for what is compressed."""
    bounds = batches.walk(body, _MIN_BYTES)
    data, ends = np.frombuffer(body + b"\n", np.uint8), bounds[1:]
    leading = read_at(data, bounds[:-1], _LEADING)
    sys_flags, is_long = leading["sys_flag"].astype(np.int64), leading["magic"] == _MAGIC_LONG_TOPIC
    stored_at = bounds[:-1] + leading.itemsize + np.where(sys_flags & BORN_HOST_V6, 20, 8)
    body_at = stored_at + 8 + np.where(sys_flags & STORE_HOST_V6, 20, 8) + 16
    check(is_long | (leading["magic"] == _MAGIC), body_at <= ends)
    body_sizes = read_at(data, body_at - 4, ">u4").astype(np.int64)
    topic_at = body_at + body_sizes
    check(topic_at + 3 <= ends)
    properties_at = topic_at + np.where(is_long, read_at(data, topic_at, ">u2"), data[topic_at]) + is_long + 3
    check(properties_at <= ends)
    check(read_at(data, properties_at - 2, ">u2") == ends - properties_at)
    return StoredMessages(
        ByteRanges(data, body_at, body_sizes).to_values(),
        ByteRanges(data, properties_at, ends - properties_at).to_values(),
        leading["offset"].astype(np.int64),
        leading["born_ms"].astype(np.int64),
        read_at(data, stored_at, ">i8").astype(np.int64),
        sys_flags,
    )


def unpacked(stored: StoredMessages) -> StoredMessages:
    """With compressed bodies unpacked, and batches that are stored whole taken apart.

    A body that cannot be unpacked stays as it is, so that its reader rejects that message and no other. Messages are
    left off the end once those before them have come to a gigabyte.
    """
    if (stored.sys_flags & COMPRESSED).any():
        bodies, total_bytes = [], 0
        for body, sys_flag in zip(stored.bodies.to_list(), stored.sys_flags.tolist(), strict=True):
            bodies.append(_unpacked_if_sound(body or b"", sys_flag))
            if (total_bytes := total_bytes + len(bodies[-1])) > _MAX_UNPACKED_BYTES:
                break
        numbers = (column[: len(bodies)] for column in stored[2:])
        stored = StoredMessages(Values.from_list(bodies), stored.properties.slice(0, len(bodies)), *numbers)
    return _unwrapped(stored) if (stored.sys_flags & NEEDS_UNWRAPPING).any() else stored


def _unpacked_if_sound(body: bytes, sys_flag: int) -> bytes:
    try:
        return compression.unpack(body, sys_flag)
    except MalformedError:
        return body


def _unwrapped(stored: StoredMessages) -> StoredMessages:
    parts = [
        batches.decode(stored.bodies[row] or b"")[:2]
        if sys_flag & NEEDS_UNWRAPPING
        else (stored.bodies.slice(row, row + 1), stored.properties.slice(row, row + 1))
        for row, sys_flag in enumerate(stored.sys_flags)
    ]
    counts = np.array([len(bodies) for bodies, _ in parts])
    offsets, *numbers = (column.repeat(counts) for column in stored[2:])
    offsets += np.arange(len(offsets)) - (np.cumsum(counts) - counts).repeat(counts)
    return StoredMessages(Values.concat([p[0] for p in parts]), Values.concat([p[1] for p in parts]), offsets, *numbers)


@cache
def _front(host_bytes: int) -> Any:
    host = f"S{host_bytes}"
    trailing = [("reconsume_times", ">i4"), ("prepared_position", ">i8"), ("body_bytes", ">i4")]
    return np.dtype([*_LEADING, ("born_host", host), ("stored_ms", ">i8"), ("store_host", host), *trailing])
