"""The admin requests on topics, which mqadmin sends. A queue is a shard."""

from rsqldb_server.auth import Right
from rsqldb_server.protocols.rocketmq.calls import RemotingCall
from rsqldb_server.protocols.rocketmq.handlers import offsets
from rsqldb_server.protocols.rocketmq.routes import BROKER
from rsqldb_server.protocols.rocketmq.scope import RETRY, RemotingError
from rsqldb_storage.codecs.rocketmq.bodies import Key
from rsqldb_storage.codecs.rocketmq.codes import READABLE, WRITABLE, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.settings import TopicConfig

_COMPACTED = "+cleanup.policy=COMPACTION"


def create_or_expand(call: RemotingCall) -> Command:
    topic, shards = call.topic(Right.MANAGE), call.request.integer("writeQueueNums")
    if call.request.integer("perm", READABLE | WRITABLE) & (READABLE | WRITABLE) != READABLE | WRITABLE:
        raise RemotingError(
            ResponseCode.INVALID_PARAMETER, "a topic's perm must be 6: in RSQLDB, rights belong to users"
        )
    compact = _COMPACTED in call.request.fields.get("attributes", "").split(",")
    config = call.store.create_topic(topic, TopicConfig(shards=shards, compact=compact), exist_ok=True).config
    if config.shards != shards or (compact and not config.compact):
        call.store.alter_topic(topic, shards=shards, compact=compact or config.compact)
    return call.success()


def delete(call: RemotingCall) -> Command:
    call.store.drop_topic(call.topic(Right.MANAGE), missing_ok=True)
    return call.success()


def delete_route(call: RemotingCall) -> Command:
    """Does nothing, as the route was deleted with the topic."""
    call.topic(Right.MANAGE)
    return call.success()


def names(call: RemotingCall) -> Command:
    """mqadmin finds the groups by their retry topics, so those are listed before they have been needed."""
    scope = call.scope
    topics = [topic.name for topic in call.store.topics() if scope.may(None, topic.name)]
    groups = {*call.peer.registry.consumers}.union(*(offsets.groups_with_offsets(call, topic) for topic in topics))
    retries = [RETRY + scope.shown(group) for group in groups if scope.sees_group(group)]
    return call.json({"topicList": sorted({*map(scope.shown_topic, topics), *retries})})


def config(call: RemotingCall) -> Command:
    count = len(call.shards(call.topic(None)))
    queues = {"readQueueNums": count, "writeQueueNums": count, "perm": READABLE | WRITABLE}
    return call.json({"topicName": call.request.text("topic"), "topicFilterType": "SINGLE_TAG", **queues})


def status(call: RemotingCall) -> Command:
    topic, table = call.topic(None), {}
    for shard in call.shards(topic):
        first, end = offsets.bounds(call, topic, shard)
        time_ms = offsets.time_at(call, topic, shard, end - 1)
        queue = Key(call.request.text("topic"), BROKER, shard)
        table[queue] = {"minOffset": first, "maxOffset": end, "lastUpdateTimestamp": time_ms}
    return call.json({"offsetTable": table})
