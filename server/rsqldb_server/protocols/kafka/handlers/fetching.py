"""Fetch and ListOffsets."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from rsqldb_server.auth import Right
from rsqldb_server.protocols.kafka.call import KafkaCall, for_each_partition
from rsqldb_server.protocols.kafka.codec import batches
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError, code_of
from rsqldb_server.protocols.kafka.codec.frames import Fields, Reply
from rsqldb_storage.common.disk import Buffer
from rsqldb_storage.errors import Error
from rsqldb_storage.store import Bounds

MAX_REPLY_BYTES = 8 << 20  # Whatever the client allows. It is what a consumer that stops reading holds of our memory.
_MAX_OFFSET_DELTA = 2**31 - 1
_LEAST_RECORD_BYTES = 7
_LATEST, _EARLIEST = -1, -2
_UNKNOWN = Bounds(-1, -1)


@dataclass
class _Partition:
    topic: str
    index: int
    offset: int  # The next to read.
    room_bytes: int
    bounds: Bounds = _UNKNOWN
    code: Code = Code.NONE
    batches: list[Buffer] = field(default_factory=list)

    def reply(self) -> Reply:
        return {
            "partition_index": self.index,
            "error_code": self.code,
            "high_watermark": self.bounds.next_offset,
            "last_stable_offset": self.bounds.next_offset,
            "log_start_offset": self.bounds.first_offset,
            "records": self.batches,
        }


class _Fetch:
    """One Fetch request. It keeps what it has read while it waits for more."""

    def __init__(self, call: KafkaCall) -> None:
        self._call = call
        self._max_bytes, self._size_bytes = min(call.body.max_bytes, MAX_REPLY_BYTES), 0
        self._topics = [
            (t.topic, [_Partition(t.topic, p.partition, p.fetch_offset, p.partition_max_bytes) for p in t.partitions])
            for t in call.body.topics
        ]

    def read(self) -> bool:
        """Reads what has arrived, and returns whether it is time to answer."""
        is_due = False
        for _, partitions in self._topics:
            for partition in partitions:
                try:
                    self._read(partition)
                except Error as error:
                    partition.code, partition.batches = code_of(error), []
                is_due |= partition.code != Code.NONE or partition.offset < partition.bounds.next_offset
        return is_due or self._size_bytes >= self._call.body.min_bytes

    def reply(self) -> Reply:
        return {
            "responses": [{"topic": name, "partitions": [p.reply() for p in parts]} for name, parts in self._topics]
        }

    def _read(self, partition: _Partition) -> None:
        store, offset = self._call.store, partition.offset
        name = self._call.topic(partition.topic, Right.READ, partition.index).name
        partition.bounds = first_offset, next_offset = store.bounds(name, partition.index)
        if not first_offset <= offset <= next_offset:
            raise RefusedError(Code.OFFSET_OUT_OF_RANGE)
        room_bytes = min(partition.room_bytes, self._max_bytes - self._size_bytes)
        if offset == next_offset or (self._size_bytes and room_bytes <= batches.HEADER_BYTES):
            return
        page = store.read(
            name,
            partition.index,
            offset,
            max_messages=max(1, room_bytes // _LEAST_RECORD_BYTES),
            max_bytes=max(1, room_bytes),
            end_offset=min(next_offset, offset + _MAX_OFFSET_DELTA),
        )
        batch, end_offset = batches.encode(page.messages, offset, page.next_offset, room_bytes)
        size_bytes = sum(map(len, batch))
        # The first message of a reply goes out however large it is, or its consumer would be stuck.
        if size_bytes <= room_bytes or not self._size_bytes:
            partition.batches += batch
            partition.offset, partition.room_bytes = end_offset, partition.room_bytes - size_bytes
        self._size_bytes += size_bytes  # Also one that is left out, so that the limit bounds the work as well.


async def fetch(call: KafkaCall) -> Reply:
    """It opens no fetch sessions, which the protocol allows: each request then names all its partitions."""
    if call.body.session_epoch > 0:
        return {"error_code": Code.FETCH_SESSION_ID_NOT_FOUND}
    port, work = call.broker.port, _Fetch(call)
    deadline_s = port.loop.time() + min(call.body.max_wait_ms / 1000, port.settings.idle_timeout_s)
    with port.arrivals(call.rights.stored(topic.topic) for topic in call.body.topics) as poll:
        while not await asyncio.to_thread(work.read):
            if (left_s := deadline_s - port.loop.time()) <= 0 or not await poll.wait(left_s):
                break
    return work.reply()


def list_offsets(call: KafkaCall) -> Reply:
    def find(name: str, partition: Fields) -> Reply:
        shard, time_ms = partition.partition_index, partition.timestamp
        topic = call.topic(name, None, shard).name
        first_offset, next_offset = call.store.bounds(topic, shard)
        if time_ms in (_LATEST, _EARLIEST):
            return {"offset": next_offset if time_ms == _LATEST else first_offset}
        if time_ms < 0:
            raise RefusedError(Code.UNSUPPORTED_VERSION)
        found = call.store.read(
            topic, shard, call.store.offset_for_time(topic, shard, time_ms), max_messages=1
        ).messages
        if not len(found) or found.offsets is None or found.times is None:
            return {}
        return {"offset": int(found.offsets[0]), "timestamp": int(found.times[0])}

    return {"topics": for_each_partition(call.body.topics, find)}
