"""The connected clients, their groups and their queue locks. Clients register again after a restart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from rsqldb_server.protocols.rocketmq import transactions
from rsqldb_server.protocols.rocketmq.scope import RemotingError, RequestScope
from rsqldb_storage.codecs.rocketmq.codes import RequestCode, ResponseCode
from rsqldb_storage.settings import check_name

if TYPE_CHECKING:
    from rsqldb_server.protocols.common.listener import Listener
    from rsqldb_server.protocols.common.long_poll import LongPoll
    from rsqldb_server.protocols.rocketmq.calls import RemotingCall
    from rsqldb_server.protocols.rocketmq.connection import RemotingConnection
    from rsqldb_server.protocols.rocketmq.handlers.members import ConsumerData
    from rsqldb_storage.messaging.pending import HalfMessages

_SILENCE_S, _LOCK_S = 120, 60  # As RocketMQ has them. Clients renew after 30 and 20.
_MAX_GROUPS = 1024
MAX_SUBSCRIPTION_BYTES = 1 << 20  # Of one connection, as JSON: what one heartbeat can hold.


@dataclass
class RegisteredClient:
    """One connection's membership of one group."""

    peer: RemotingConnection
    scope: RequestScope
    group_name: str  # As this client has it.
    id: str
    version: int
    heard_s: float
    consumer: ConsumerData | None = None
    consumer_bytes: int = 0
    tags: dict[str, tuple[int, str]] = field(default_factory=dict)  # By topic: the filter's version and text.
    moves: dict[tuple[str, int], int] = field(default_factory=dict)  # Offsets of a reset that it has yet to hear of.
    polls: set[LongPoll] = field(default_factory=set)


class ClientRegistry:
    """The registered producers and consumers, and their queue locks."""

    def __init__(self, port: Listener) -> None:
        self._port = port
        self.consumers: dict[str, dict[RemotingConnection, RegisteredClient]] = {}
        self.producers: dict[str, dict[RemotingConnection, RegisteredClient]] = {}
        self._group_counts: Counter[RemotingConnection] = Counter()
        self._subscription_bytes: Counter[RemotingConnection] = Counter()
        self._locks: dict[tuple[str, str, int], tuple[str, float]] = {}  # The holder's id, and until when.

    def members(self, group: str) -> list[RegisteredClient]:
        return list(self.consumers.get(group, {}).values())

    def member(self, group: str, peer: RemotingConnection) -> RegisteredClient | None:
        return self.consumers.get(group, {}).get(peer)

    def add_consumer(self, call: RemotingCall, group: str, client_id: str, consumer: ConsumerData) -> RegisteredClient:
        known, others = self.member(group, call.peer), self.members(group)
        size_bytes = len(consumer.model_dump_json(exclude_unset=True))
        more_bytes = size_bytes - (known.consumer_bytes if known else 0)
        if self._subscription_bytes[call.peer] + more_bytes > MAX_SUBSCRIPTION_BYTES:
            text = f"the subscriptions of one connection may have {MAX_SUBSCRIPTION_BYTES} bytes at most"
            raise RemotingError(ResponseCode.SYSTEM_BUSY, text)
        for other in others:
            if other.id == client_id and other.peer is not call.peer:  # It has connected anew.
                self.remove_consumer(group, other.peer)
        is_changed = known is None or known.id != client_id or known.consumer != consumer
        client = self._add(self.consumers, group, call, consumer.group_name)
        client.id, client.consumer, client.consumer_bytes = client_id, consumer, size_bytes
        self._subscription_bytes[call.peer] += more_bytes
        if known is None:  # A reset that is under way holds for whoever takes its queues.
            for other in others:
                if other.id == client_id or not consumer.is_broadcast:
                    client.moves |= other.moves
        if is_changed:
            self._call_for_rebalancing(group)
        return client

    def add_producer(self, call: RemotingCall, name: str, client_id: str | None = None) -> str:
        """Gives the group's stored name. It needs no right: a check-back goes only to who may write its topic."""
        check_name("producer group", group := call.scope.stored(name))
        if group.startswith("sys."):
            raise RemotingError(ResponseCode.NO_PERMISSION, "names that start with 'sys.' are reserved")
        is_new = group not in self.producers
        client = self._add(self.producers, group, call, name)
        client.id = client_id or client.id
        if is_new:
            self._set_checker(group, partial(transactions.check, self.producers[group]))
        return group

    def remove_consumer(self, group: str, peer: RemotingConnection) -> None:
        if self._remove(self.consumers, group, peer):
            self._call_for_rebalancing(group)

    def remove_producer(self, group: str, peer: RemotingConnection) -> None:
        if self._remove(self.producers, group, peer) and group not in self.producers:
            self._set_checker(group, None)

    def forget(self, peer: RemotingConnection) -> None:
        """Removes a connection. Its locks expire by themselves, as it may still be at work on their messages."""
        if peer in self._group_counts:
            for group in list(self.consumers):
                self.remove_consumer(group, peer)
            for group in list(self.producers):
                self.remove_producer(group, peer)
            del self._group_counts[peer], self._subscription_bytes[peer]

    def lock(self, queue: tuple[str, str, int], client_id: str) -> bool:
        """`queue` is the group, topic and shard."""
        now_s = self._port.loop.time()
        holder, until_s = self._locks.get(queue, (client_id, 0))
        if is_granted := holder == client_id or until_s <= now_s:
            self._locks[queue] = client_id, now_s + _LOCK_S
        return is_granted

    def unlock(self, queue: tuple[str, str, int], client_id: str) -> None:
        if queue in self._locks and self._locks[queue][0] == client_id:
            del self._locks[queue]

    def expire(self, now_s: float) -> None:
        self._locks = {queue: lock for queue, lock in self._locks.items() if lock[1] > now_s}
        for groups, remove in ((self.consumers, self.remove_consumer), (self.producers, self.remove_producer)):
            for group, client in [(group, client) for group, all_ in groups.items() for client in all_.values()]:
                if now_s - client.heard_s > _SILENCE_S:
                    remove(group, client.peer)

    def _add(
        self, groups: dict[str, dict[RemotingConnection, RegisteredClient]], group: str, call: RemotingCall, name: str
    ) -> RegisteredClient:
        peer = call.peer
        if peer not in groups.get(group, {}):
            if self._group_counts[peer] >= _MAX_GROUPS:
                raise RemotingError(ResponseCode.SYSTEM_BUSY, f"one connection may be in {_MAX_GROUPS} groups at most")
            self._group_counts[peer] += 1
            groups.setdefault(group, {})[peer] = RegisteredClient(peer, call.scope, name, "", call.request.version, 0)
        client = groups[group][peer]
        client.scope, client.heard_s = call.scope, self._port.loop.time()
        return client

    def _remove(
        self, groups: dict[str, dict[RemotingConnection, RegisteredClient]], group: str, peer: RemotingConnection
    ) -> bool:
        if (client := groups.get(group, {}).pop(peer, None)) is None:
            return False
        self._subscription_bytes[peer] -= client.consumer_bytes
        self._group_counts[peer] -= 1
        if not groups[group]:
            del groups[group]
        return True

    def _call_for_rebalancing(self, group: str) -> None:
        for member in self.members(group):
            member.peer.tell(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": member.group_name})

    def _set_checker(self, group: str, checker: Callable[[HalfMessages], None] | None) -> None:
        on_check = partial(self._port.store.pending.on_check, group, checker, undecided=transactions.undecided_topic)
        self._port.group_committer.run(on_check, lambda _: None)
