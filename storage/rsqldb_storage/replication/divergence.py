"""Saves the messages that a former leader has and the new leader lacks, in a data folder of their own."""

from __future__ import annotations

import logging

from rsqldb_storage.engines.commitlog.copying import survey_tail
from rsqldb_storage.local.topic_registry import Topic
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig
from rsqldb_storage.store import Store

logger = logging.getLogger("rsqldb.storage")

FOLDER_NAME = "diverged"


def set_aside(store: DatabaseStore, position: int) -> int:
    """Saves the messages past `position`, and returns where to truncate the log. It is safe to repeat after a crash."""
    role, log = store.role, store.role.log
    assert store.folder is not None
    appended, stored, can_cut = log.locked(lambda: survey_tail(log, position))
    offsets = appended if can_cut else stored
    last = [term for term in role.replica_state.terms if term.start < log.log_state.position][-1]
    folder = store.folder / FOLDER_NAME / f"epoch-{last.epoch}-{last.id}"
    starts = {
        topic.name: {shard: offsets[number] for shard, number in _numbers(store, topic) if number in offsets}
        for topic in store.topics(internal=True)
    }
    counts = {}
    if any(starts.values()):
        with Store(folder, disk=role.disk, clock=store.clock, background=False) as aside:
            counts = {name: _copy(store, aside, name, shards) for name, shards in starts.items() if shards}
    kept = ", ".join(f"{count} of topic '{name}'" for name, count in counts.items())
    logger.warning(
        "The leader's log lacks the last %d bytes of this one, so they are dropped. %s",
        log.log_state.position - position,
        f"Their messages are kept in the data folder {folder}: {kept}." if counts else "They held no messages.",
    )
    return position if can_cut else 0


def _numbers(store: DatabaseStore, topic: Topic) -> list[tuple[int, int]]:
    return [(shard, store.role.log.log_state.numbers[name]) for shard, name in enumerate(topic.shard_names())]


def _copy(store: DatabaseStore, aside: DatabaseStore, topic: str, starts: dict[int, int]) -> int:
    aside.drop_topic(topic, missing_ok=True)
    aside.create_topic(topic, TopicConfig(store.topic(topic).config.shards, max_message_bytes=MAX_MESSAGE_BYTES))
    count = 0
    for shard, start in starts.items():
        first_offset, end = store.bounds(topic, shard)
        offset = max(start, first_offset)
        while offset < end:
            messages, offset = store.read(topic, shard, offset)
            aside.write(topic, messages, shard=shard, flush=False)
            count += len(messages)
    return count
