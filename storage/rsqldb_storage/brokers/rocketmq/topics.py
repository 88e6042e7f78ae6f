"""Listing, creating, growing and deleting topics, and the brokers' limits."""

from __future__ import annotations

import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from rsqldb_storage.brokers.rocketmq.remoting.client import RemotingClient, request
from rsqldb_storage.brokers.rocketmq.routes import COMPACT, ID_SHIFT, Routes
from rsqldb_storage.codecs.rocketmq import bodies
from rsqldb_storage.codecs.rocketmq.codes import READABLE, WRITABLE, RequestCode, ResponseCode
from rsqldb_storage.errors import BrokerDownError

_MAX_SEND_BYTES = 15 << 20  # Whatever the broker allows, a frame must stay under 16 MiB.
_SYSTEM_TOPIC = re.compile(
    r"(%RETRY%|%DLQ%|rmq_sys_|RMQ_SYS_).*|.*_REPLY_TOPIC|TBW102|SCHEDULE_TOPIC_XXXX|BenchmarkTest|SELF_TEST_TOPIC"
    r"|OFFSET_MOVED_EVENT|TRANS_CHECK_MAX_TIME_TOPIC|CHECKPOINT_TOPIC"
)


class Limits(NamedTuple):
    """A broker's limits."""

    send_bytes: int = 4 << 20
    retention_ms: int = 72 * 3_600_000


class Topics:
    """The admin operations on topics."""

    def __init__(self, client: RemotingClient, routes: Routes, cluster: str | None) -> None:
        self._client = client
        self._routes = routes
        self._cluster = cluster
        self._limits: dict[str, Limits] = {}

    def names(self) -> list[str]:
        """The topics' names, without RocketMQ's internal topics and our helper topics."""
        self._routes.masters()
        info, listed = (
            bodies.loads(self._client.ask_name_server(request(code)).body)
            for code in (RequestCode.GET_BROKER_CLUSTER_INFO, RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER)
        )
        names = set(listed["topicList"]) - {*info["brokerAddrTable"], *info["clusterAddrTable"]}
        helpers = f"{self._client.own_prefix}-"
        return sorted(name for name in names if not _SYSTEM_TOPIC.fullmatch(name) and not name.startswith(helpers))

    def limits(self, address: str) -> Limits:
        """The broker's limits, or RocketMQ's defaults if the user may not read its settings."""
        if address not in self._limits:
            reply = self._client.call(address, request(RequestCode.GET_BROKER_CONFIG), list(ResponseCode))
            found = dict(re.findall(rb"^(maxMessageSize|fileReservedTime)=(\d+)", reply.body, re.MULTILINE))
            send_bytes = min(int(found.get(b"maxMessageSize", Limits().send_bytes)), _MAX_SEND_BYTES)
            hours = found.get(b"fileReservedTime")
            self._limits[address] = Limits(send_bytes, int(hours) * 3_600_000) if hours else Limits(send_bytes)
        return self._limits[address]

    def create(self, topic: str, shards: int, compact: bool) -> None:
        """Creates the topic on every broker, on some with no queue, so that it is known while its own broker is
        down.
        """
        if self._routes.find(topic) is None:
            addresses = list(self._routes.masters(self._cluster).values())
            sys_flag = (1 + secrets.randbelow(1 << 27)) << ID_SHIFT | (COMPACT if compact else 0)
            for place, address in enumerate(addresses):
                self.create_on(address, topic, len(range(place, shards, len(addresses))), sys_flag)
            for _ in self._client.attempts(f"does not yet show the new topic '{topic}'"):
                if len(self._routes.shares(topic)) >= len(addresses):
                    break

    def create_on(self, address: str, topic: str, queues: int = 1, sys_flag: int = 0) -> None:
        if not self._routes.is_on(address, topic):
            self._put(address, topic, queues, sys_flag)

    def grow(self, topic: str, shards: int) -> None:
        shares = self._routes.get(topic).shares
        counts = [share.queues for share in shares]
        while sum(counts) < shards:
            counts[counts.index(min(counts))] += 1
        for share, count in zip(shares, counts, strict=True):
            if count != share.queues:
                self._put(share.address, topic, count, share.sys_flag)
        for _ in self._client.attempts(f"does not yet show the new queues of topic '{topic}'"):
            if sum(share.queues for share in self._routes.shares(topic)) >= shards:
                break
        self._routes.find(topic)

    def delete(self, topic: str) -> None:
        route = self._routes.find(topic)
        for share in route.shares if route else ():
            self._client.call(share.address, request(RequestCode.DELETE_TOPIC_IN_BROKER, topic=topic))
        for address in self._client.name_servers if route else ():
            with suppress(BrokerDownError):  # One that starts again learns all anew from the brokers.
                self._client.call(address, request(RequestCode.DELETE_TOPIC_IN_NAMESRV, topic=topic))
        self._routes.forget(topic)

    def _put(self, address: str, topic: str, queues: int, sys_flag: int) -> None:
        asked = request(
            RequestCode.UPDATE_AND_CREATE_TOPIC,
            topic=topic,
            defaultTopic="TBW102",
            readQueueNums=queues,
            writeQueueNums=queues,
            perm=READABLE | WRITABLE,
            topicFilterType="SINGLE_TAG",
            topicSysFlag=sys_flag,
            order=False,
        )
        self._client.call(address, asked)
