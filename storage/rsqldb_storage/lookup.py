"""Finding messages: by ID, by key and by time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rsqldb_storage.errors import SettingError
from rsqldb_storage.messages import Messages
from rsqldb_storage.protocol import TopicStore
from rsqldb_storage.store import Topic

_ID = re.compile(r"([0-9a-f]{16})-(\d{1,9})-(\d{1,18})")


class Found(NamedTuple):
    """Messages that a look-up found in one shard."""

    topic: Topic
    shard: int
    messages: Messages  # With times and offsets.


def message_id(topic: Topic, shard: int, offset: int) -> str:
    """A message's ID. It survives compaction and migration, and is never reused."""
    return f"{topic.id}-{shard}-{offset}"


def by_id(store: TopicStore, text: str) -> Found:
    """The message with this ID. Raises, with the reason, if there is none."""
    parts = _ID.fullmatch(text.strip().lower())
    if parts is None:
        raise SettingError(f"{text!r} is not a message ID, which is like 3f9c2b7a1d04e6f8-0-42")
    shard, offset = int(parts[2]), int(parts[3])
    topic = next((topic for topic in store.topics(internal=True) if topic.id == parts[1]), None)
    if topic is None:
        raise SettingError(f"the topic of message {text} was dropped, or is in another data folder")
    messages = store.read(topic.name, shard, offset, end_offset=offset + 1).messages
    if not len(messages):
        was_written = offset < store.bounds(topic.name, shard).next_offset
        reason = "compaction removed it" if was_written else "the shard ends before it"
        raise SettingError(f"topic '{topic.name}', shard {shard}, has no message at offset {offset}: {reason}")
    return Found(topic, shard, messages)


def by_key(store: TopicStore, name: str, key: bytes | str, *, max_messages: int = 1000) -> Iterator[Found]:
    """In each shard, the latest `max_messages` that have `key` as their key or as an index key."""
    topic, key = store.topic(name), key.encode() if isinstance(key, str) else key
    for shard in range(topic.config.shards):
        if len(messages := store.read_by_key(name, shard, key, max_messages=max_messages)):
            yield Found(topic, shard, messages)


def by_time(store: TopicStore, name: str, start_ms: int, end_ms: int) -> Iterator[Found]:
    """The messages from `start_ms` and before `end_ms`, shard by shard, a page at a time.

    Producers can set times out of order, so each shard is read from its first such message to its end.
    """
    topic = store.topic(name)
    for shard in range(topic.config.shards):
        offset, end_offset = store.offset_for_time(name, shard, start_ms), store.bounds(name, shard).next_offset
        while offset < end_offset:
            messages, offset = store.read(name, shard, offset, end_offset=end_offset)
            assert messages.times is not None
            if len(messages := messages.filter((start_ms <= messages.times) & (messages.times < end_ms))):
                yield Found(topic, shard, messages)
