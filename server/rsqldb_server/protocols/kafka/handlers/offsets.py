"""The requests on groups' committed offsets. These are the store's offsets, which every protocol and command shares."""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

from rsqldb_server.auth import Right
from rsqldb_server.protocols.kafka.call import KafkaCall, attempt, for_each_partition
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.frames import Fields, Reply, subscribed_topics
from rsqldb_server.protocols.kafka.coordinator import offset_metadata
from rsqldb_server.protocols.kafka.coordinator.group import GroupCoordinator
from rsqldb_storage.errors import UnavailableError
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.store import Topic

CONSUMER = "consumer"
MAX_NOTE_CHARACTERS = 4096
_NO_OFFSET = -1

Places: TypeAlias = dict[str, list[tuple[Topic, int]]]
"""By group, the shards in which it has an offset."""


async def commit(call: KafkaCall) -> Reply:
    def record(topic_name: str, partition: Fields) -> None:
        topic = call.topic(topic_name, Right.READ, partition.partition_index)
        offset, note = partition.committed_offset, partition.committed_metadata or ""
        if len(note) > MAX_NOTE_CHARACTERS:
            raise RefusedError(Code.OFFSET_METADATA_TOO_LARGE)
        _put(call, name, topic, partition.partition_index, offset if offset >= 0 else None, note)

    body, name = call.body, call.group_name(call.body.group_id)
    if (group := call.broker.groups.get(name)) is not None:
        group.check_commit(body.member_id, body.group_instance_id, body.generation_id_or_member_epoch)
    elif body.generation_id_or_member_epoch >= 0:
        raise RefusedError(Code.UNKNOWN_MEMBER_ID)
    return {"topics": await _stored(call, lambda: for_each_partition(body.topics, record), _named_topics(call))}


def fetch(call: KafkaCall) -> Reply:
    committed = cache(partial(groups_with_offsets, call.store))
    if call.request.version < 8:
        return _fetch_group(call, call.body, committed)
    groups = {asked.group_id: asked for asked in call.body.groups}
    return {"groups": [{"group_id": n, **attempt(_fetch_group, call, asked, committed)} for n, asked in groups.items()]}


async def delete(call: KafkaCall) -> Reply:
    def forget(topic_name: str, partition: Fields) -> None:
        topic = call.topic(topic_name, Right.READ, partition.partition_index)
        if topic_name in subscribed:
            raise RefusedError(Code.GROUP_SUBSCRIBED_TO_TOPIC)
        _put(call, name, topic, partition.partition_index, None, "")

    def forget_all() -> list[Reply]:
        if group is None and name not in groups_with_offsets(call.store):
            raise RefusedError(Code.GROUP_ID_NOT_FOUND)
        return for_each_partition(call.body.topics, forget)

    name = call.group_name(call.body.group_id)
    group = call.broker.groups.get(name)
    subscribed = set() if group is None else _subscriptions(group)
    return {"topics": await _stored(call, forget_all, _named_topics(call))}


async def delete_groups(call: KafkaCall) -> Reply:
    def forget(shown: str, places: Places) -> None:
        name = call.group_name(shown)
        if name in call.broker.groups:
            raise RefusedError(Code.NON_EMPTY_GROUP)
        if name not in places:
            raise RefusedError(Code.GROUP_ID_NOT_FOUND)
        for topic, shard in places.pop(name):
            _put(call, name, topic, shard, None, "")
            touched.append(topic.name)

    def forget_all() -> list[Reply]:
        places = groups_with_offsets(call.store)
        return [{"group_id": name, **attempt(forget, name, places)} for name in call.body.groups_names]

    touched: list[str] = []
    return {"results": await _stored(call, forget_all, touched)}


def groups_with_offsets(store: DatabaseStore) -> Places:
    places: Places = {}
    for topic in store.topics():
        for shard in range(topic.config.shards):
            for group in store.committed_offsets(topic.name, shard):
                places.setdefault(group, []).append((topic, shard))
    return places


def _fetch_group(call: KafkaCall, asked: Fields, committed: Callable[[], Places]) -> Reply:
    def look_up(topic_name: str, shard: int) -> Reply:
        stored = call.allowed(topic_name, None)
        topic = call.store.topic(stored) if call.store.has_topic(stored) else None
        if topic is None or not 0 <= shard < topic.config.shards:
            return {}
        offset = call.store.committed_offsets(stored, shard).get(name, _NO_OFFSET)
        return {"committed_offset": offset, "metadata": call.broker.notes.get(name, topic, shard, offset)}

    def outcome(topic_name: str, shard: int) -> Reply:
        return {"partition_index": shard, "committed_offset": _NO_OFFSET, **attempt(look_up, topic_name, shard)}

    name = call.group_name(asked.group_id)
    wanted: dict[str, dict[int, None]] = {}  # Each once, as an answer can be a thousand times as long as its question.
    for topic, shard in committed().get(name, ()) if asked.topics is None else ():
        if call.rights.sees(topic.name):
            wanted.setdefault(call.rights.shown(topic.name) or "", {})[shard] = None
    for named in asked.topics or ():
        wanted.setdefault(named.name, {}).update(dict.fromkeys(named.partition_indexes))
    return {"topics": [{"name": t, "partitions": [outcome(t, n) for n in shards]} for t, shards in wanted.items()]}


def _put(call: KafkaCall, group: str, topic: Topic, shard: int, offset: int | None, note: str) -> None:
    try:
        call.broker.notes.put(group, topic, shard, offset, note)
        call.store.commit_offsets(group, topic.name, {shard: offset}, flush=False)
    except UnavailableError as error:
        raise RefusedError(Code.COORDINATOR_NOT_AVAILABLE, str(error)) from None


async def _stored(call: KafkaCall, action: Callable[[], list[Reply]], topics: list[str]) -> list[Reply]:
    """The action may add to `topics`, which are flushed after it."""
    topics.append(offset_metadata.TOPIC)
    try:
        return await call.broker.port.group_committer.result_of(action, topics)
    except UnavailableError as error:  # In a group's requests, this is the code at which clients try again.
        raise RefusedError(Code.COORDINATOR_NOT_AVAILABLE, str(error)) from None


def _named_topics(call: KafkaCall) -> list[str]:
    return [call.rights.stored(topic.name) for topic in call.body.topics]


def _subscriptions(group: GroupCoordinator) -> set[str]:
    try:
        return {t for member in group.active() for sent in member.protocols.values() for t in subscribed_topics(sent)}
    except ValueError:  # Its members are no consumers, so there is no telling what they read.
        raise RefusedError(Code.NON_EMPTY_GROUP) from None
