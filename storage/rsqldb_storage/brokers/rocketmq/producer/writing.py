"""Carries out a write to a topic: finds what is still missing, picks each message's queue, and sends to each broker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rsqldb_storage.brokers.rocketmq import sends
from rsqldb_storage.brokers.rocketmq.producer.leases import LeaseLog, LeaseLostError
from rsqldb_storage.brokers.rocketmq.producer.writers import IdempotentWriter, still_missing
from rsqldb_storage.brokers.rocketmq.pulls import Puller
from rsqldb_storage.brokers.rocketmq.remoting.client import TURNED_AWAY, RemotingClient
from rsqldb_storage.brokers.rocketmq.routes import Queue, TopicRoute
from rsqldb_storage.brokers.rocketmq.sequence_header import SequenceHeader, short_name
from rsqldb_storage.brokers.rocketmq.topics import Topics
from rsqldb_storage.errors import BrokerDownError, FencedError
from rsqldb_storage.local import routing
from rsqldb_storage.messages import Messages, ProducerSequence

_MAX_OPEN_WRITERS = 256


@dataclass
class _Writers:
    """One writer of one topic, on each of its brokers."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    by_broker: dict[str, IdempotentWriter] = field(default_factory=dict)


class TopicWrites:
    """The write path for all topics of one cluster."""

    def __init__(self, client: RemotingClient, puller: Puller, topics: Topics) -> None:
        self._client, self._puller, self._topics = client, puller, topics
        self._writers: dict[tuple[str, str, str], _Writers] = {}  # By topic, writer and the topic's id.
        self._keyless_writes = 0

    def write(
        self, route: TopicRoute, messages: Messages, shard: int | None, stamp: ProducerSequence | None
    ) -> dict[int, range]:
        if stamp is None:
            self._keyless_writes += 1
            return self._send(route, self._split(route, messages, shard, self._keyless_writes - 1), None, {})
        writers = self._writers.setdefault((route.queues[0].topic, stamp.writer, route.id), _Writers())
        if not writers.by_broker and len(self._writers) > _MAX_OPEN_WRITERS:
            self.release()
        try:
            with writers.lock:
                try:
                    return self._write_stamped(route, messages, shard, stamp, writers.by_broker)
                except LeaseLostError:
                    return self._write_stamped(route, messages, shard, stamp, writers.by_broker)
        except FencedError:
            self.release()  # The run that has taken over need not then wait for our other leases to end.
            raise

    def lease_log(self, route: TopicRoute, queue: Queue, writer: str) -> LeaseLog:
        """The lease log of the queue's broker."""
        place = Queue(f"{self._client.own_prefix}-writers", queue.broker, queue.address, 0)
        self._topics.create_on(place.address, place.topic)
        return LeaseLog(self._client, self._puller, place, short_name(f"{queue.topic} {route.id} {writer}"))

    def release(self, only: tuple[str, str] | None = None) -> None:
        """Give up the leases that are not in use just now, or one topic's and writer's. A write claims again."""
        for key, writers in list(self._writers.items()):
            if only in (None, key[:2]) and writers.lock.acquire(blocking=False):
                for writer in writers.by_broker.values():
                    writer.release()
                writers.lock.release()

    def _write_stamped(
        self,
        route: TopicRoute,
        messages: Messages,
        shard: int | None,
        stamp: ProducerSequence,
        writers: dict[str, IdempotentWriter],
    ) -> dict[int, range]:
        label = SequenceHeader(short_name(stamp.writer), stamp.epoch, stamp.sequence, len(messages))
        for address, by_shard in route.by_address().items():
            queues = list(by_shard.values())
            writer = writers.setdefault(queues[0].broker, IdempotentWriter(self._client, self._puller, label.writer))
            if not writer.is_ready(stamp.epoch, address):
                what = f"the writer '{stamp.writer}' of topic '{queues[0].topic}'"
                writer.open(self.lease_log(route, queues[0], stamp.writer), queues, stamp.epoch, what)
        scope = route.queues if shard is None else [route.queues[shard]]
        # A write begins only when the one before it is whole, so only the last can have landed in part.
        if (last := max(writers[queue.broker].last_sequence(queue) for queue in scope)) >= stamp.sequence:
            for broker in {queue.broker for queue in scope}:
                writers[broker].check()
            landed = [run for queue in scope for run in writers[queue.broker].landed(queue, stamp.sequence)]
            if last > stamp.sequence or not landed or not len(messages := still_missing(messages, landed)):
                return {}
        if not len(messages):
            self._send(route, {shard or 0: Messages.of([None])}, label, writers)
            return {}
        return self._send(route, self._split(route, messages, shard, stamp.sequence), label, writers)

    def _split(self, route: TopicRoute, messages: Messages, shard: int | None, turn: int) -> dict[int, Messages]:
        if not len(messages):
            return {}
        if shard is not None:
            return {shard: messages}
        if not (count := len(route.writable)):
            topic = route.queues[0].topic
            raise BrokerDownError(f"topic '{topic}' of RocketMQ at {self._client.address} has no writable queue")
        keys = messages.keys if count > 1 else None
        key_shards = None if keys is None else np.array(route.writable)[sends.java_shards(keys, count)]
        return routing.split(messages, key_shards, route.writable[turn % count])

    def _send(
        self,
        route: TopicRoute,
        parts: Mapping[int, Messages],
        label: SequenceHeader | None,
        writers: Mapping[str, IdempotentWriter],
    ) -> dict[int, range]:
        """Encodes everything before it sends anything, so that a message that is too large fails the whole write."""
        by_broker: dict[tuple[str, str], dict[int, list[sends.Send]]] = {}
        for shard, part in parts.items():
            queue = route.queues[shard]
            batches = sends.to_sends(self._client, queue, part, label, self._topics.limits(queue.address).send_bytes)
            by_broker.setdefault((queue.broker, queue.address), {})[shard] = batches
        offsets: dict[int, range] = {}
        for (broker, address), by_shard in by_broker.items():
            deliver: Callable[..., dict[int, range]] = partial(sends.deliver, self._client, address, by_shard)
            if label is None:
                offsets |= deliver(partial(self._client.call_all, address, allowed=TURNED_AWAY))
            else:
                with writers[broker].sending() as lease:
                    offsets |= (written := deliver(lease.exchange))
                writers[broker].wrote(label.sequence, {route.queues[s].id: span.stop for s, span in written.items()})
        return offsets
