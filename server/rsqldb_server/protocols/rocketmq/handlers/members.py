"""Joining and leaving groups, and locking queues. The clients themselves share the queues out, given the members."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from rsqldb_server.auth import Right
from rsqldb_server.protocols.rocketmq.calls import RemotingCall
from rsqldb_server.protocols.rocketmq.client_registry import RegisteredClient
from rsqldb_server.protocols.rocketmq.scope import RemotingError
from rsqldb_storage.codecs.rocketmq import signatures
from rsqldb_storage.codecs.rocketmq.codes import ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command

_Name = Annotated[str, Field(max_length=512)]


class _Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class SubscriptionData(_Body):
    topic: _Name
    sub_string: str | None = None
    sub_version: int = 0
    tags_set: list[str] | None = None
    expression_type: str | None = None


class ProducerData(_Body):
    group_name: _Name


class ConsumerData(_Body):
    """The C++ client gives the kinds as numbers."""

    group_name: _Name
    consume_type: str | int = "CONSUME_PASSIVELY"
    message_model: str | int = "CLUSTERING"
    consume_from_where: str | int = "CONSUME_FROM_LAST_OFFSET"
    subscription_data_set: list[SubscriptionData] | None = None

    @property
    def is_broadcast(self) -> bool:
        return self.message_model in ("BROADCASTING", 0)


class _Heartbeat(_Body):
    client_id: _Name = Field(alias="clientID")
    producer_data_set: list[ProducerData] | None = None
    consumer_data_set: list[ConsumerData] | None = None


class _Check(_Body):
    subscription_data: SubscriptionData


class _Queue(_Body):
    topic: _Name
    broker_name: _Name
    queue_id: int


class _Locks(_Body):
    consumer_group: _Name
    client_id: _Name
    mq_set: list[_Queue]


def heartbeat(call: RemotingCall) -> Command:
    beat, registry = call.body(_Heartbeat), call.peer.registry
    for producer in beat.producer_data_set or ():
        registry.add_producer(call, producer.group_name, beat.client_id)
    for consumer in beat.consumer_data_set or ():
        tags = {
            call.scope.topic(wanted.topic, Right.READ): (wanted.sub_version, wanted.sub_string or "*")
            for wanted in consumer.subscription_data_set or ()
        }
        registry.add_consumer(call, call.scope.group(consumer.group_name), beat.client_id, consumer).tags = tags
    return call.success()


def leave(call: RemotingCall) -> Command:
    fields, registry = call.request.fields, call.peer.registry
    registry.remove_consumer(call.scope.stored(fields.get("consumerGroup", "")), call.peer)
    registry.remove_producer(call.scope.stored(fields.get("producerGroup", "")), call.peer)
    return call.success()


def check_subscription(call: RemotingCall) -> Command:
    check_filter_kind(call.body(_Check).subscription_data.expression_type)
    return call.success()


def check_filter_kind(kind: str | None) -> None:
    if kind and kind != "TAG":
        text = f"RSQLDB filters by TAG, not by {kind}: let a SQL job write the wanted messages to a topic"
        raise RemotingError(ResponseCode.SUBSCRIPTION_PARSE_FAILED, text)


def member_ids(call: RemotingCall) -> Command:
    """A client keeps its queues if this fails, and would give them all up for an empty list."""
    return call.json({"consumerIdList": [member.id for member in _members(call)]})


def lock(call: RemotingCall) -> Command:
    asked = call.body(_Locks)
    held = [queue for queue, key in _queues(call, asked) if call.peer.registry.lock(key, asked.client_id)]
    return call.json({"lockOKMQSet": [queue.model_dump(by_alias=True) for queue in held]})


def unlock(call: RemotingCall) -> Command:
    asked = call.body(_Locks)
    for _, key in _queues(call, asked):
        call.peer.registry.unlock(key, asked.client_id)
    return call.success()


def consumer_connections(call: RemotingCall) -> Command:
    members = _members(call)
    described = [member.consumer.model_dump(by_alias=True, exclude_none=True) for member in members if member.consumer]
    subscriptions = {one["topic"]: one for consumer in described for one in consumer.pop("subscriptionDataSet", ())}
    return call.json(described[0] | {"connectionSet": _connections(members), "subscriptionTable": subscriptions})


def producer_connections(call: RemotingCall) -> Command:
    name = call.request.text("producerGroup")
    producers = call.peer.registry.producers.get(call.scope.stored(name), {}).values()
    if not (able := [producer for producer in producers if _may_inspect(call, producer)]):
        raise RemotingError(ResponseCode.SYSTEM_ERROR, f"no producer of the group '{name}' is connected")
    return call.json({"connectionSet": _connections(able)})


async def running_info(call: RemotingCall) -> Command:
    """Only the consumer knows. Its answer can tell of its whole process, so it is not for its fellow members."""
    client_id = call.request.text("clientId")
    member = next((member for member in _members(call) if member.id == client_id), None)
    if member is None:
        raise RemotingError(ResponseCode.CONSUMER_NOT_ONLINE, f"the consumer '{client_id}' is not connected")
    if not _may_inspect(call, member):
        raise RemotingError(ResponseCode.NO_PERMISSION, f"the consumer '{client_id}' is another user's")
    fields = call.request.fields | {"consumerGroup": member.group_name}
    for secret in (signatures.ACCESS_KEY, signatures.SIGNATURE):
        fields.pop(secret, None)
    reply = await member.peer.ask(call.request.code, fields)
    return call.request.reply(reply.code, reply.fields, reply.body, reply.remark)


def _may_inspect(call: RemotingCall, client: RegisteredClient) -> bool:
    return client.scope.rights is call.scope.rights or call.scope.rights.is_admin


def _members(call: RemotingCall) -> list[RegisteredClient]:
    if not (members := call.peer.registry.members(call.group())):
        name = call.request.text("consumerGroup")
        raise RemotingError(ResponseCode.CONSUMER_NOT_ONLINE, f"no consumer of the group '{name}' is connected")
    return members


def _connections(clients: list[RegisteredClient]) -> list[dict[str, Any]]:
    return [
        {"clientId": one.id, "clientAddr": "{}:{}".format(*one.peer.peer), "language": "OTHER", "version": one.version}
        for one in clients
    ]


def _queues(call: RemotingCall, asked: _Locks) -> Iterator[tuple[_Queue, tuple[str, str, int]]]:
    """A client goes on naming a topic that was deleted. That must not cost it the locks of its other topics."""
    group = call.scope.group(asked.consumer_group)
    for queue in asked.mq_set:
        topic = call.scope.topic(queue.topic, Right.READ)
        exists = call.store.has_topic(topic) or call.is_still_to_come(topic)
        if exists and queue.queue_id in call.shards(topic):
            yield queue, (group, topic, queue.queue_id)
