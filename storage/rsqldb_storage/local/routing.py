"""The partitioner: which shard each message of a write goes to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsqldb_storage.adapter import Adapter
from rsqldb_storage.errors import SettingError
from rsqldb_storage.local.partitioners import shards_of
from rsqldb_storage.local.topic_registry import Topic, TopicHandle
from rsqldb_storage.messages import Messages, ProducerSequence


def route(
    handle: TopicHandle, messages: Messages, shard: int | None, stamp: ProducerSequence | None
) -> dict[int, Messages]:
    """A stamped write is routed the same way however often it is repeated."""
    if shard is not None:
        check_shard(handle.topic, shard)
        return {shard: messages}
    if not len(messages):
        return {}
    count = _shard_count(handle.topic, stamp)
    if count == 1:
        return {0: messages}
    handle.keyless_writes += 1
    keyless = (handle.keyless_writes - 1 if stamp is None else stamp.sequence) % count
    if messages.keys is None:
        return {keyless: messages}
    return split(messages, shards_of(messages.keys, count, handle.topic.partitioner), keyless)


def has_sequences(topic: Topic) -> bool:
    """One shard's offsets give the order of writing already, and no table with a primary key reads an internal one."""
    return topic.config.shards > 1 and not topic.internal


def sequenced(handle: TopicHandle, adapter: Adapter, messages: Messages, now_ms: int) -> Messages:
    """The messages, numbered after all that the topic has had.

    The numbers start from the clock in nanoseconds, so that they also rise above those of messages that have expired.
    """
    if not has_sequences(handle.topic):
        return messages if messages.sequences is None else replace(messages, sequences=None)
    if handle.last_sequence is None:
        handle.last_sequence = max(_last_sequence(adapter, shard) for shard in handle.topic.shard_names())
    first = max(handle.last_sequence + 1, now_ms * 1_000_000)
    handle.last_sequence = first + len(messages) - 1
    return replace(messages, sequences=np.arange(first, first + len(messages)))


def _last_sequence(adapter: Adapter, shard: str) -> int:
    batch = adapter.export(shard, adapter.state(shard).next_offset - 1)
    return 0 if batch is None else int(batch.messages.sequences_or_zeros().max(initial=0))


def split(messages: Messages, key_shards: NDArray[np.integer[Any]] | None, keyless: int) -> dict[int, Messages]:
    """Each shard's part, in order. `key_shards` has an entry for each message; those with no key go to `keyless`."""
    if messages.keys is None or key_shards is None:
        return {keyless: messages}
    shards = np.where(messages.keys.is_missing(), keyless, key_shards).astype(np.int16)
    sizes = np.bincount(shards)
    used = np.flatnonzero(sizes).tolist()
    if len(used) > 1:
        messages = messages.take(shards.argsort(kind="stable"))
    ends = np.cumsum(sizes)
    return {shard: messages.slice(int(ends[shard] - sizes[shard]), int(ends[shard])) for shard in used}


def check_shard(topic: Topic, shard: int) -> None:
    if not 0 <= shard < topic.config.shards:
        raise SettingError(f"topic '{topic.name}' has no shard {shard}: its last is {topic.config.shards - 1}")


def check_sizes(topic: Topic, messages: Messages) -> None:
    limit_bytes = topic.config.max_message_bytes
    if messages.size_bytes > limit_bytes:
        sizes = sum(column.lengths() for column in messages.text_columns if column is not None)
        if np.max(sizes) > limit_bytes:
            raise SettingError(
                f"message {np.argmax(sizes) + 1} of this write has {np.max(sizes)} bytes, and topic '{topic.name}' "
                f"takes at most {limit_bytes} (max_message_bytes); none of the write was stored"
            )


def _shard_count(topic: Topic, stamp: ProducerSequence | None) -> int:
    for growth in topic.growths:
        if stamp is not None and stamp.sequence <= growth.sequences.get(stamp.writer, stamp.sequence - 1):
            return len(growth.next_offsets)
    return topic.config.shards
