"""Metadata, and creating, growing, trimming and deleting topics."""

import re
import uuid

from rsqldb_server.auth import Right
from rsqldb_server.protocols.kafka.call import NODE_ID, KafkaCall, attempt, for_each_partition
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_server.protocols.kafka.codec.frames import Fields, Reply
from rsqldb_server.protocols.kafka.handlers import configs
from rsqldb_storage.settings import MAX_SHARDS, TopicConfig
from rsqldb_storage.store import Topic

_CLUSTER_ID = "rsqldb"
_LEGAL_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_UNSET = _END = -1


def metadata(call: KafkaCall) -> Reply:
    asked = call.body.topics
    if asked is None or (not asked and call.request.version == 0):
        topics = [{"name": name, **_layout(topic)} for name, topic in call.visible_topics().items()]
    else:
        topics = [
            {"name": name or "", "topic_id": topic_id, **attempt(_look_up, call, name)}
            for name, topic_id in _identities(call, asked)
        ]
    return {"brokers": [call.node], "cluster_id": _CLUSTER_ID, "controller_id": NODE_ID, "topics": topics}


def create_topics(call: KafkaCall) -> Reply:
    def create(asked: Fields) -> Reply:
        stored, flush = call.allowed(asked.name, Right.MANAGE), call.store.config.flush
        if call.store.has_topic(stored):
            raise RefusedError(Code.TOPIC_ALREADY_EXISTS, f"the topic '{asked.name}' exists already")
        _check_name(asked.name)
        settings = {entry.name: entry.value for entry in asked.configs}
        config = configs.changed(TopicConfig(shards=_partition_count(asked)), settings, flush)
        return {
            "topic_id": None if call.body.validate_only else _id(call.store.create_topic(stored, config)),
            "num_partitions": config.shards,
            "replication_factor": 1,
            "configs": configs.described(config, flush),
        }

    return {"topics": [{"name": asked.name, **attempt(create, asked)} for asked in call.body.topics]}


def create_partitions(call: KafkaCall) -> Reply:
    def grow(asked: Fields) -> None:
        topic = call.topic(asked.name, Right.MANAGE)
        _check_count(asked.count, topic.config.shards + 1)
        _check_assignments(asked.assignments or [])
        if not call.body.validate_only:
            call.store.alter_topic(topic.name, shards=asked.count)

    return {"results": [{"name": asked.name, **attempt(grow, asked)} for asked in call.body.topics]}


def delete_topics(call: KafkaCall) -> Reply:
    def delete(name: str | None) -> None:
        call.store.drop_topic(call.topic(_known(name), Right.MANAGE).name)

    asked = [*((name, None) for name in call.body.topic_names), *_identities(call, call.body.topics)]
    return {"responses": [{"name": name, "topic_id": id_, **attempt(delete, name)} for name, id_ in asked]}


def delete_records(call: KafkaCall) -> Reply:
    def trim(name: str, partition: Fields) -> Reply:
        shard = partition.partition_index
        topic = call.topic(name, Right.MANAGE, shard).name
        next_offset = call.store.bounds(topic, shard).next_offset
        if not _END <= partition.offset <= next_offset:
            raise RefusedError(Code.OFFSET_OUT_OF_RANGE)
        call.store.trim(topic, shard, next_offset if partition.offset == _END else partition.offset)
        call.store.flush([topic])
        return {"low_watermark": call.store.bounds(topic, shard).first_offset}

    return {"topics": for_each_partition(call.body.topics, trim)}


def _identities(call: KafkaCall, entries: Fields) -> list[tuple[str | None, uuid.UUID | None]]:
    """Each topic once: its name, or None for an unknown ID, and its ID if it was asked for by that.

    Java asks for an ID with an empty name.
    """
    asked = dict.fromkeys((entry.name or "", None if entry.name else entry.topic_id) for entry in entries)
    names = {_id(topic): name for name, topic in call.visible_topics().items()} if any(i for _, i in asked) else {}
    return [(names.get(topic_id) if topic_id else name, topic_id) for name, topic_id in asked]


def _known(name: str | None) -> str:
    if name is None:
        raise RefusedError(Code.UNKNOWN_TOPIC_ID)
    return name


def _look_up(call: KafkaCall, name: str | None) -> Reply:
    stored = call.allowed(name := _known(name), None)
    if not call.store.has_topic(stored):
        _check_name(name)
        is_wanted = call.body.allow_auto_topic_creation and call.rights.may(Right.WRITE, stored)
        if is_wanted and not call.broker.port.refusal_to_create():
            call.store.create_topic(stored, exist_ok=True)
    return _layout(call.topic(name, None))


def _layout(topic: Topic) -> Reply:
    nodes = {"leader_id": NODE_ID, "replica_nodes": [NODE_ID], "isr_nodes": [NODE_ID]}
    return {"topic_id": _id(topic), "partitions": [{"partition_index": n, **nodes} for n in range(topic.config.shards)]}


def _id(topic: Topic) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, topic.id)


def _check_name(name: str) -> None:
    """Checks the name of a new topic. A topic that was created in another way is served whatever its name."""
    if not _LEGAL_NAME.fullmatch(name):
        reason = f"a topic's name must be 1 to 249 ASCII letters, digits, '.', '_' and '-', not {name[:300]!r}"
        raise RefusedError(Code.INVALID_TOPIC_EXCEPTION, reason)


def _partition_count(asked: Fields) -> int:
    if asked.replication_factor not in (1, _UNSET):
        reason = f"there is one broker, so the replication factor must be 1, not {asked.replication_factor}"
        raise RefusedError(Code.INVALID_REPLICATION_FACTOR, reason)
    _check_assignments(asked.assignments)
    count: int = (len(asked.assignments) or 1) if asked.num_partitions == _UNSET else asked.num_partitions
    _check_count(count, 1)
    return count


def _check_count(count: int, least: int) -> None:
    if not least <= count <= MAX_SHARDS:
        raise RefusedError(
            Code.INVALID_PARTITIONS, f"the topic can have {least} to {MAX_SHARDS} partitions, not {count}"
        )


def _check_assignments(assignments: Fields) -> None:
    if any(assignment.broker_ids != [NODE_ID] for assignment in assignments):
        raise RefusedError(Code.INVALID_REPLICA_ASSIGNMENT, f"the only broker is {NODE_ID}")
