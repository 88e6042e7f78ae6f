"""Encodes messages as batch sends, and picks each key's queue."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rsqldb_storage.brokers.rocketmq.remoting.client import TURNED_AWAY, RemotingClient, request
from rsqldb_storage.brokers.rocketmq.routes import Queue
from rsqldb_storage.brokers.rocketmq.sequence_header import STAMP, TIME, SequenceHeader
from rsqldb_storage.codecs.rocketmq import batches, properties
from rsqldb_storage.codecs.rocketmq.codes import RequestCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.codecs.rocketmq.splicing import ByteRanges, is_utf8, weave_values
from rsqldb_storage.common.values import Integers, Mask
from rsqldb_storage.errors import SettingError
from rsqldb_storage.messages import Messages, Values

# The broker adds properties to a batch's messages, and does not check that they still fit.
_MAX_PROPERTY_BYTES = properties.MAX_BYTES - 512
_ROW_PROPERTY_BYTES = _MAX_PROPERTY_BYTES - len(f"{TIME}\1{-(2**63)}\2")
# Some releases hold a batch to their limit as it is stored, and the reply has an id for each of its messages.
_BATCH_BYTES, _STORED_EXTRA_BYTES = 4 << 20, 256
_ROUND_BYTES = 8 << 20


class Send(NamedTuple):
    """One encoded batch send."""

    command: Command
    length: int  # In messages.


def java_shards(keys: Values, count: int) -> Integers:
    """What SelectMessageQueueByHash picks among `count` queues for each key, as a String: by its UTF-16 hashCode."""
    if not is_utf8(keys.data.tobytes()):
        keys = Values.from_list((key or b"").decode(errors="replace") for key in keys.to_list())
    units, ends = keys.data.astype(np.uint32), keys.offsets
    if (keys.data >= 0x80).any():
        units = np.frombuffer(keys.data.tobytes().decode().encode("utf-16-le"), "<u2").astype(np.uint32)
        units_per_byte = (keys.data >> 6 != 2).astype(np.int64) + (keys.data >= 0xF0)
        ends = np.concatenate(([0], np.cumsum(units_per_byte)))[ends]
    sizes = np.diff(ends)
    # The newline after each key has the weight 0, the unit before it 1, the one before that 31, and so on.
    weights = np.zeros(sizes.max() + 1, np.uint32)
    weights[1], weights[2:] = 1, np.cumprod(np.full(len(weights) - 2, 31), dtype=np.uint32)
    from_end = np.repeat(ends[1:] - 1, sizes) - np.arange(len(units))
    hashes = np.add.reduceat(units * weights[from_end], ends[:-1], dtype=np.uint32).view(np.int32)
    shards: Integers = np.abs(hashes.astype(np.int64)) % count
    return shards


def to_sends(
    client: RemotingClient, queue: Queue, messages: Messages, label: SequenceHeader | None, max_bytes: int
) -> list[Send]:
    """Batches of at most `max_bytes`. The broker gives a batch's own properties to each of its messages."""
    texts, born_ms = properties.of_messages(messages), time.time_ns() // 1_000_000
    if messages.times is not None:
        born_ms = int(messages.times[0])
        texts = texts if (messages.times == born_ms).all() else _with_times(texts, messages.times)
    sizes = batches.OVERHEAD_BYTES + messages.values.lengths() + texts.lengths()
    _check_size(client, queue, "key, tag and headers take", int(texts.lengths().max()), _MAX_PROPERTY_BYTES)
    _check_size(client, queue, "size is", int(sizes.max()), max_bytes)
    shared = properties.to_text({} if label is None else {STAMP: label.to_text()})
    # "c" is the topic to copy if this one is missing. As it is the same, the broker cannot create it.
    fields = {"a": client.group, "b": queue.topic, "c": queue.topic, "d": 0, "e": queue.id, "f": 0, "g": born_ms}
    fields |= {"h": 0, "i": shared or None, "j": 0, "k": False, "m": True}
    body, ends = batches.encode(messages.values, texts), np.concatenate(([0], np.cumsum(sizes)))
    stored_ends = ends + (_STORED_EXTRA_BYTES + len(queue.topic) + len(shared)) * np.arange(len(ends))
    return [
        Send(request(RequestCode.SEND_BATCH_MESSAGE, body[ends[start] : ends[stop]], **fields), stop - start)
        for start, stop in cuts(stored_ends, min(max_bytes, _BATCH_BYTES))
    ]


def unfit(messages: Messages) -> dict[str, Mask]:
    """The messages whose key, tag and headers cannot become properties, by the reason."""
    malformed = properties.malformed(messages)
    too_long = np.zeros(len(messages), np.bool_)
    # No byte becomes more than two, so most batches need not be converted.
    texts = (column for column in (messages.keys, messages.tags, messages.headers) if column is not None)
    if 2 * sum(column.lengths().max(initial=0) for column in texts) + 100 > _ROW_PROPERTY_BYTES:
        too_long[~malformed] = properties.of_messages(messages.filter(~malformed)).lengths() > _ROW_PROPERTY_BYTES
    reasons = {
        "RocketMQ takes only headers that are a JSON object, without the characters U+0001 and U+0002": malformed,
        f"its key, tag and headers take more than the {_ROW_PROPERTY_BYTES} bytes that RocketMQ allows": too_long,
    }
    return {reason: refused for reason, refused in reasons.items() if refused.any()}


def deliver(
    client: RemotingClient,
    address: str,
    sends: Mapping[int, Sequence[Send]],
    exchange: Callable[[list[Command]], list[Command]],
) -> dict[int, range]:
    """Sends each shard's batches one at a time, as the broker may reorder concurrent ones. Shards run concurrently."""
    waiting = {shard: list(batch) for shard, batch in sends.items()}
    offsets: dict[int, range] = {}
    while waiting:
        sizes = np.cumsum([len(rest[0].command.body) for rest in waiting.values()])
        shards = list(waiting)[: 1 + sizes.searchsorted(_ROUND_BYTES)]
        asked = [waiting[shard][0].command for shard in shards]
        stored: dict[int, Command] = {}
        for _ in client.attempts("is still too busy to take a write"):
            replies = client.checked(address, asked, exchange(asked), TURNED_AWAY)
            if stored := {shard: r for shard, r in zip(shards, replies, strict=True) if r.code not in TURNED_AWAY}:
                break
        for shard, reply in stored.items():
            first = reply.integer("queueOffset")
            start = offsets[shard].start if shard in offsets else first
            offsets[shard] = range(start, first + waiting[shard].pop(0).length)
            if not waiting[shard]:
                del waiting[shard]
    return offsets


def append(client: RemotingClient, queue: Queue, message: Messages, max_bytes: int) -> int:
    """Gives its offset."""
    batch = to_sends(client, queue, message, None, max_bytes)
    return deliver(client, queue.address, {0: batch}, lambda asked: client.call_all(queue.address, asked))[0].start


def cuts(ends: Integers, max_bytes: int) -> Iterator[tuple[int, int]]:
    """Row ranges of at most `max_bytes`, or of one row. `ends` has the bytes before each row, and the total."""
    start = 0
    while start < len(ends) - 1:
        stop = max(start + 1, int(ends.searchsorted(ends[start] + max_bytes, "right")) - 1)
        yield start, stop
        start = stop


def _with_times(texts: Values, times: Integers) -> Values:
    import pyarrow as pa

    numbers = pa.Array.from_buffers(pa.int64(), len(times), [None, pa.py_buffer(np.ascontiguousarray(times))])
    digits, every = Values.from_arrow(numbers.cast(pa.string())), np.ones(len(times), np.bool_)
    name, end = ByteRanges.constant(f"{TIME}\1".encode(), every), ByteRanges.constant(b"\2", every)
    return weave_values([ByteRanges.of(texts), name, ByteRanges.of(digits), end])


def _check_size(client: RemotingClient, queue: Queue, what: str, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise SettingError(
            f"a message for topic '{queue.topic}' is too large: its {what} {size_bytes} bytes, "
            f"and RocketMQ at {client.address} allows {max_bytes}"
        )
