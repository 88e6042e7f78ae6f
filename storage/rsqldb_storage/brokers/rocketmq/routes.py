"""Topic routes: which broker has each queue, and which shard number the queue has.

RocketMQ numbers queues within each broker. A job keeps its offsets by shard, so a queue must keep its shard number when
queues or brokers are added, or a broker is down. A broker can store such notes only as a group's offsets, so ours are
stored there, under queue ids that no topic has. They are deleted with the topic.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rsqldb_storage.brokers.rocketmq.groups import ConsumerOffsets
from rsqldb_storage.brokers.rocketmq.remoting.client import RemotingClient, request
from rsqldb_storage.codecs.rocketmq import bodies
from rsqldb_storage.codecs.rocketmq.codes import WRITABLE, RequestCode, ResponseCode
from rsqldb_storage.errors import AccessError, BrokerDownError, SettingError, UnknownTopicError

ID_SHIFT = 3  # A topic that we create has an id in its sysFlag, above RocketMQ's two bits and one for compaction.
COMPACT = 4
_FRESH_S = 1.0
_NOTES = 1 << 30  # From here up, the shard of each queue. Just below, notes on the whole topic.
_ID_NOTE, _BROKERS_NOTE = _NOTES - 1, _NOTES - 2


class Queue(NamedTuple):
    """One queue on one broker."""

    topic: str
    broker: str
    address: str
    id: int


class BrokerQueues(NamedTuple):
    """The queues that one broker has of a topic."""

    broker: str
    address: str
    queues: int
    writable_queues: int
    sys_flag: int


@dataclass
class TopicRoute:
    """All of a topic's queues, by shard."""

    shares: Sequence[BrokerQueues]
    id: str
    queues: Sequence[Queue]  # By shard.
    writable: Sequence[int]  # Shards, in the order of the Java client's list.
    asked_s: float = field(default_factory=time.monotonic)

    @property
    def is_compact(self) -> bool:
        return any(share.sys_flag & COMPACT for share in self.shares)

    def by_address(self) -> dict[str, dict[int, Queue]]:
        found: dict[str, dict[int, Queue]] = {}
        for shard, queue in enumerate(self.queues):
            found.setdefault(queue.address, {})[shard] = queue
        return found


class Routes:
    """Looks up routes at the name server, and assigns shard numbers to new queues."""

    def __init__(self, client: RemotingClient, groups: ConsumerOffsets) -> None:
        self._client = client
        self._groups = groups
        self._known: dict[str, TopicRoute] = {}

    def get(self, topic: str) -> TopicRoute:
        route = self._known.get(topic)
        if route is None or time.monotonic() - route.asked_s > _FRESH_S:
            route = self.find(topic)
        if route is None:
            raise UnknownTopicError(f"RocketMQ at {self._client.address} has no topic '{topic}'")
        return route

    def queue(self, topic: str, shard: int) -> Queue:
        queues = self.get(topic).queues
        if not 0 <= shard < len(queues):
            raise SettingError(f"topic '{topic}' has no shard {shard}: its last is {len(queues) - 1}")
        return queues[shard]

    def find(self, topic: str) -> TopicRoute | None:
        """The route, never cached. None only if the topic does not exist, and not if its broker is down."""
        known = self._known.get(topic)
        try:
            shares = self.shares(topic)
            if not shares and known is None and self.masters():
                shares = self.shares(topic)  # Its broker may have come back between the two questions.
        except BrokerDownError:
            if known is None:
                raise
            shares = []
        if not shares and known is not None:
            shares = list(known.shares)  # The name server may be down, or have just started.
        if not any(self._may_be_on(share.address, topic) for share in shares):
            self.forget(topic)
            return None
        route = known if known is not None and known.shares == shares else self._numbered(topic, shares)
        route.asked_s = time.monotonic()
        self._known[topic] = route
        return route

    def forget(self, topic: str) -> None:
        self._known.pop(topic, None)

    def shares(self, topic: str) -> list[BrokerQueues]:
        """Each broker's queues according to the name server, ordered by broker name."""
        asked = request(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic=topic)
        reply = self._client.ask_name_server(asked, [ResponseCode.TOPIC_NOT_EXIST])
        if reply.code == ResponseCode.TOPIC_NOT_EXIST:
            return []
        route = bodies.loads(reply.body)
        if route.get("topicQueueMappingByBroker"):
            raise SettingError(f"topic '{topic}' of RocketMQ at {self._client.address} is static, which is unsupported")
        masters = {broker["brokerName"]: self._master(broker) for broker in route["brokerDatas"]}
        return sorted(_share(part, masters[part["brokerName"]]) for part in route["queueDatas"])

    def masters(self, cluster: str | None = None) -> dict[str, str]:
        """The address of each broker by its name. There is at least one."""
        info = bodies.loads(self._client.ask_name_server(request(RequestCode.GET_BROKER_CLUSTER_INFO)).body)
        if not (brokers := list((info.get("brokerAddrTable") or {}).values())):
            raise BrokerDownError(
                f"the name server of RocketMQ at {self._client.address} knows of no broker that is up"
            )
        if not (chosen := [broker for broker in brokers if cluster in (None, broker["cluster"])]):
            names = ", ".join(sorted({broker["cluster"] for broker in brokers}))
            raise SettingError(f"RocketMQ at {self._client.address} has no cluster '{cluster}' (it has: {names})")
        return dict(sorted((broker["brokerName"], self._master(broker)) for broker in chosen))

    def is_on(self, address: str, topic: str) -> bool:
        reply = self._client.call(
            address, request(RequestCode.GET_TOPIC_CONFIG, topic=topic), [ResponseCode.TOPIC_NOT_EXIST]
        )
        return reply.code == ResponseCode.SUCCESS

    def _may_be_on(self, address: str, topic: str) -> bool:
        """A name server lists a deleted topic for good, if a broker's regular report was on its way at the time."""
        try:
            return self.is_on(address, topic)
        except (AccessError, SettingError):  # A user who may only write cannot ask.
            return True

    def _master(self, broker: Mapping[str, Any]) -> str:
        if "0" not in broker["brokerAddrs"]:
            raise BrokerDownError(f"broker {broker['brokerName']} of RocketMQ at {self._client.address} has no master")
        return str(broker["brokerAddrs"]["0"])

    def _numbered(self, topic: str, shares: Sequence[BrokerQueues]) -> TopicRoute:
        used = [share for share in shares if share.queues]
        notes: dict[str, dict[int, int]] = {}
        # Until it is read twice alike, as another process may be writing them just now.
        while notes != (notes := {share.broker: self._notes(topic, share) for share in used}):
            pass
        self._check_all_are_up(topic, used, max((note.get(_BROKERS_NOTE, 0) for note in notes.values()), default=1))
        queues = [Queue(topic, share.broker, share.address, id_) for share in used for id_ in range(share.queues)]
        # `mqadmin updateTopic` clears the flag, and a crash takes a note that is under 5 s old; so it is in both.
        topic_id = max(max(share.sys_flag >> ID_SHIFT, notes[share.broker].get(_ID_NOTE, 0)) for share in used)
        ordered = sorted(queues, key=lambda queue: notes[queue.broker].get(_NOTES + queue.id, _NOTES))
        shards = {queue: shard for shard, queue in enumerate(ordered)}
        if any(notes[queue.broker].get(_NOTES + queue.id, shard) != shard for queue, shard in shards.items()):
            topic_id += 1  # Queues were taken away and others move up, so that offsets by shard no longer hold.
        # One by one, in the order of the shards: whoever finds only the first few then numbers the rest as we do.
        wanted: list[tuple[BrokerQueues | Queue, int, int]] = [(share, _ID_NOTE, topic_id) for share in used]
        wanted += [(share, _BROKERS_NOTE, len(used)) for share in used]
        wanted += [(queue, _NOTES + queue.id, shard) for queue, shard in shards.items()]
        with suppress(AccessError, SettingError):
            for place, id_, value in wanted:
                if notes[place.broker].get(id_) != value:
                    self._groups.commit(place.address, self._client.group, topic, {id_: value})
        limits = {share.broker: share.writable_queues for share in used}
        writable = [shards[queue] for queue in queues if queue.id < limits[queue.broker]]
        return TopicRoute(shares, f"{topic_id:x}" if topic_id else "", ordered, writable)

    def _notes(self, topic: str, share: BrokerQueues) -> dict[int, int]:
        """Our notes on shard numbers. A user who may only write gets none, and has no offsets to keep either."""
        ids = [_ID_NOTE, _BROKERS_NOTE, *range(_NOTES, _NOTES + share.queues)]
        try:
            return self._groups.offsets(share.address, self._client.group, topic, ids)
        except (AccessError, SettingError):
            return {}

    def _check_all_are_up(self, topic: str, used: Sequence[BrokerQueues], expected: int) -> None:
        if len(used) < expected or not used:
            up = ", ".join(share.broker for share in used) or "none"
            raise BrokerDownError(
                f"topic '{topic}' of RocketMQ at {self._client.address} has queues on a broker that is down (up: {up})"
            )


def _share(part: Mapping[str, Any], address: str) -> BrokerQueues:
    writable = part["writeQueueNums"] if part["perm"] & WRITABLE else 0
    return BrokerQueues(part["brokerName"], address, part["readQueueNums"], writable, part.get("topicSysFlag", 0))
