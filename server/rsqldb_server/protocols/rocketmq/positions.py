"""The one number by which RocketMQ names a stored message: 23 bits for the topic and shard, and 40 for the offset.

Nothing is kept for it, so the 23 bits can fit more than one topic. The topics that a request names are tried first.
"""

from collections.abc import Iterable, Iterator
from zlib import crc32

from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.store import Topic

_OFFSET_BITS = 40
_QUEUES = 1 << 23


def of_offset_zero(topic: Topic, shard: int) -> int:
    return (crc32(topic.id.encode()) + shard) % _QUEUES << _OFFSET_BITS


def meanings(store: DatabaseStore, position: int, names: Iterable[str]) -> Iterator[tuple[Topic, int, int]]:
    """Each topic, shard and offset that the number can mean."""
    queue, offset = divmod(position, 1 << _OFFSET_BITS)
    for topic in map(store.topic, filter(store.has_topic, names)):
        shard = (queue - crc32(topic.id.encode())) % _QUEUES
        if position >= 0 and shard < topic.config.shards:
            yield topic, shard, offset
