"""The table of RocketMQ requests: which handler answers each, and on which thread."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from rsqldb_server.protocols.common.listener import Listener
from rsqldb_server.protocols.rocketmq import routes, transactions
from rsqldb_server.protocols.rocketmq.calls import RemotingCall
from rsqldb_server.protocols.rocketmq.client_registry import ClientRegistry
from rsqldb_server.protocols.rocketmq.connection import Handler, RemotingConnection
from rsqldb_server.protocols.rocketmq.handlers import finding, members, offsets, pulling, sending, topics
from rsqldb_storage.codecs.rocketmq.codes import RequestCode
from rsqldb_storage.codecs.rocketmq.frames import Command

_EXPIRY_INTERVAL_S = 10


def _in_a_task(work: Callable[[RemotingCall], Awaitable[Command]]) -> Handler:
    return lambda call: call.peer.later(call, work)


def _on_a_thread(work: Callable[[RemotingCall], Command]) -> Handler:
    return _in_a_task(lambda call: call.peer.read(partial(work, call)))


_HANDLERS: dict[int, Handler] = {
    RequestCode.GET_ROUTEINFO_BY_TOPIC: _on_a_thread(routes.route),
    RequestCode.GET_BROKER_CLUSTER_INFO: routes.cluster,
    RequestCode.GET_BROKER_RUNTIME_INFO: routes.runtime_info,
    RequestCode.GET_KV_CONFIG: _on_a_thread(routes.order_of_queues),
    RequestCode.PUT_KV_CONFIG: _on_a_thread(routes.order_of_queues),
    RequestCode.DELETE_KV_CONFIG: _on_a_thread(routes.order_of_queues),
    RequestCode.SEND_MESSAGE: sending.send_with_long_names,
    RequestCode.SEND_MESSAGE_V2: sending.send,
    RequestCode.SEND_BATCH_MESSAGE: sending.send,
    RequestCode.CONSUMER_SEND_MSG_BACK: sending.send_back,
    RequestCode.END_TRANSACTION: transactions.end,
    RequestCode.HEART_BEAT: members.heartbeat,
    RequestCode.UNREGISTER_CLIENT: members.leave,
    RequestCode.CHECK_CLIENT_CONFIG: members.check_subscription,
    RequestCode.GET_CONSUMER_LIST_BY_GROUP: members.member_ids,
    RequestCode.LOCK_BATCH_MQ: members.lock,
    RequestCode.UNLOCK_BATCH_MQ: members.unlock,
    RequestCode.GET_CONSUMER_CONNECTION_LIST: members.consumer_connections,
    RequestCode.GET_PRODUCER_CONNECTION_LIST: members.producer_connections,
    RequestCode.GET_CONSUMER_RUNNING_INFO: _in_a_task(members.running_info),
    RequestCode.PULL_MESSAGE: _in_a_task(pulling.pull),
    RequestCode.LITE_PULL_MESSAGE: _in_a_task(pulling.pull),
    RequestCode.GET_MIN_OFFSET: _on_a_thread(offsets.first_offset),
    RequestCode.GET_MAX_OFFSET: _on_a_thread(offsets.next_offset),
    RequestCode.SEARCH_OFFSET_BY_TIMESTAMP: _on_a_thread(offsets.offset_for_time),
    RequestCode.GET_EARLIEST_MSG_STORETIME: _on_a_thread(offsets.earliest_time),
    RequestCode.QUERY_CONSUMER_OFFSET: offsets.committed,
    RequestCode.UPDATE_CONSUMER_OFFSET: offsets.commit,
    RequestCode.INVOKE_BROKER_TO_RESET_OFFSET: _in_a_task(offsets.reset),
    RequestCode.GET_CONSUME_STATS: _on_a_thread(offsets.of_group),
    RequestCode.QUERY_TOPIC_CONSUME_BY_WHO: _on_a_thread(offsets.groups_of_topic),
    RequestCode.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: _on_a_thread(offsets.create_group),
    RequestCode.DELETE_SUBSCRIPTIONGROUP: _on_a_thread(offsets.delete_group),
    RequestCode.UPDATE_AND_CREATE_TOPIC: _on_a_thread(topics.create_or_expand),
    RequestCode.DELETE_TOPIC_IN_BROKER: _on_a_thread(topics.delete),
    RequestCode.DELETE_TOPIC_IN_NAMESRV: topics.delete_route,
    RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: _on_a_thread(topics.names),
    RequestCode.GET_TOPICS_BY_CLUSTER: _on_a_thread(topics.names),
    RequestCode.GET_TOPIC_CONFIG: _on_a_thread(topics.config),
    RequestCode.GET_TOPIC_STATS_INFO: _on_a_thread(topics.status),
    RequestCode.VIEW_MESSAGE_BY_ID: _on_a_thread(finding.by_id),
    RequestCode.QUERY_MESSAGE: _on_a_thread(finding.by_key),
}


@asynccontextmanager
async def serve(port: Listener) -> AsyncIterator[None]:
    registry = ClientRegistry(port)
    connect = partial(RemotingConnection, port, _HANDLERS, registry, await _advertised_ip(port))
    expiring = port.loop.create_task(_expire(port, registry))
    try:
        async with port.accepting(connect):
            yield
    finally:
        expiring.cancel()


async def _advertised_ip(port: Listener) -> str | None:
    """A message's ID has room for an address, but not for a name."""
    if host := port.settings.advertised_host:
        with suppress(OSError):
            found = await port.loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])
    return None


async def _expire(port: Listener, registry: ClientRegistry) -> None:
    while True:
        await asyncio.sleep(_EXPIRY_INTERVAL_S)
        registry.expire(port.loop.time())
