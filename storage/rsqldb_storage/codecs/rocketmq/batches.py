"""The body of a batch send. Each message is: size, two unused words, flag, body, properties."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from rsqldb_storage.codecs.rocketmq.codes import MalformedError
from rsqldb_storage.codecs.rocketmq.properties import MAX_BYTES
from rsqldb_storage.codecs.rocketmq.splicing import ByteRanges, read_at, weave
from rsqldb_storage.common.values import Integers, Values

_FRONT = np.dtype([("size", ">i4"), ("unused", ">i8"), ("flag", ">i4"), ("body_bytes", ">i4")])
OVERHEAD_BYTES = _FRONT.itemsize + 2
_size_at = struct.Struct(">i").unpack_from


class SendBatch(NamedTuple):
    """The decoded messages of a batch send, in columns."""

    bodies: Values
    properties: Values
    flags: Integers


def encode(bodies: Values, properties: Values) -> bytes:
    front = np.zeros(len(bodies), _FRONT)
    front["body_bytes"] = bodies.lengths()
    front["size"] = OVERHEAD_BYTES + bodies.lengths() + properties.lengths()
    return weave([ByteRanges.of_records(front), ByteRanges.of(bodies), *sized_properties(properties)]).tobytes()


def decode(body: bytes) -> SendBatch:
    """The bodies of several sends may be joined and decoded at once."""
    bounds = walk(body, OVERHEAD_BYTES)
    data = np.frombuffer(body + b"\n", np.uint8)
    front = read_at(data, bounds[:-1], _FRONT)
    body_starts, body_sizes = bounds[:-1] + _FRONT.itemsize, front["body_bytes"].astype(np.int64)
    ends = body_starts + body_sizes + 2
    check(body_sizes >= 0, ends <= bounds[1:])
    sizes = bounds[1:] - ends
    check(read_at(data, ends - 2, ">i2") == sizes)
    bodies, properties = ByteRanges(data, body_starts, body_sizes), ByteRanges(data, ends, sizes)
    return SendBatch(bodies.to_values(), properties.to_values(), front["flag"].astype(np.int64))


def sized_properties(properties: Values) -> list[ByteRanges]:
    sizes = properties.lengths()
    if sizes.max(initial=0) > MAX_BYTES:
        raise MalformedError(
            f"the key, tag and headers of a message take {sizes.max()} bytes, and RocketMQ allows {MAX_BYTES}"
        )
    return [ByteRanges.of_records(sizes.astype(">i2")), ByteRanges.of(properties)]


def walk(body: bytes, min_bytes: int) -> Integers:
    """The start of each message, and the end of the last. It needs a loop, as each size gives the next start."""
    bounds, at, last = [0], 0, len(body) - min_bytes
    while at <= last and (size := _size_at(body, at)[0]) >= min_bytes:
        at += size
        bounds.append(at)
    if at != len(body):
        raise MalformedError(f"RocketMQ messages of {len(body)} bytes are cut short or have a wrong size, at byte {at}")
    return np.array(bounds, np.int64)


def check(*conditions: np.typing.NDArray[np.bool_]) -> None:
    for holds in conditions:
        if not holds.all():
            raise MalformedError(f"RocketMQ message {np.argmin(holds) + 1} of {len(holds)} is not laid out as it says")
