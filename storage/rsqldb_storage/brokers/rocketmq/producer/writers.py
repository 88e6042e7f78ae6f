"""Idempotent writes. When a write's outcome is unknown, the writer reads the end of each queue to see what arrived."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from rsqldb_storage.adapter import Bounds
from rsqldb_storage.brokers.rocketmq.producer.leases import Lease, LeaseLog
from rsqldb_storage.brokers.rocketmq.pulls import Puller
from rsqldb_storage.brokers.rocketmq.remoting.client import RemotingClient
from rsqldb_storage.brokers.rocketmq.routes import Queue
from rsqldb_storage.brokers.rocketmq.sequence_header import SequenceHeader, labelled_runs
from rsqldb_storage.errors import BrokerDownError, FencedError
from rsqldb_storage.messages import Messages

_SETTLE_S = 0.5  # A broker still carries out the requests of a connection that broke, unless they wait over 200 ms.


def own_runs(puller: Puller, queue: Queue, bounds: Bounds, writer: str) -> Iterator[tuple[SequenceHeader, Messages]]:
    """A writer's messages, from the last run of them backwards."""
    for pages in puller.backwards(queue, *bounds):
        for page in reversed(pages):
            for start, stop, label in reversed(list(labelled_runs(page.stamps()))):
                if label.writer == writer:
                    yield label, page.messages.slice(start, stop)


class IdempotentWriter:
    """One writer's state for one topic's queues on one broker."""

    def __init__(self, client: RemotingClient, puller: Puller, name: str) -> None:
        self._client, self._puller, self._name = client, puller, name
        self.lease: Lease | None = None
        self._in_doubt = False
        self._last: dict[int, tuple[int, int]] = {}  # By queue id, its last sequence there and the offset after.

    def is_ready(self, epoch: int, address: str) -> bool:
        lease = self.lease
        if lease is None or self._in_doubt or lease.claim.epoch != epoch:
            return False
        return lease.connection.address == address and lease.connection.is_ready()

    def open(self, lease_log: LeaseLog, queues: Sequence[Queue], epoch: int, what: str) -> None:
        self._settle(lease_log.queue.address)
        topic, address = queues[0].topic, queues[0].address
        ends = {id_: bounds.next_offset for id_, bounds in self._puller.bounds(address, topic).items()}
        lease = Lease(self._client, lease_log, what)
        try:
            lease.take(epoch, ends)
            bounds = self._puller.bounds(address, topic)
            lasts = {queue.id: self._find_last(lease, queue, bounds.get(queue.id, Bounds(0, 0))) for queue in queues}
            found = {id_: last for id_, last in lasts.items() if last is not None}
        except BaseException:
            lease.connection.close()
            raise
        known, self._last, self.lease = self._last, found, lease
        for id_, (sequence, end) in known.items():
            if id_ in bounds and end > bounds[id_].first_offset and found.get(id_, (-1, 0))[0] < sequence:
                raise BrokerDownError(
                    f"RocketMQ at {self._client.address} has lost messages of topic '{topic}' that it had "
                    "acknowledged; with flushDiskType=SYNC_FLUSH it would not"
                )

    def last_sequence(self, queue: Queue) -> int:
        return self._last.get(queue.id, (-1, 0))[0]

    def landed(self, queue: Queue, sequence: int) -> Iterator[tuple[SequenceHeader, Messages]]:
        """The messages of the writer's last write in the queue, if that write has this sequence."""
        if self.lease is not None and self.last_sequence(queue) == sequence:
            for _ in self._client.attempts("does not yet show what it has stored"):
                if (bounds := self._puller.bounds_of(queue)).next_offset >= self._last[queue.id][1]:
                    break
            for label, messages in own_runs(self._puller, queue, _above_floor(self.lease, queue, bounds), self._name):
                if label.sequence != sequence:
                    return
                yield label, messages

    def wrote(self, sequence: int, ends: Mapping[int, int]) -> None:
        self._last |= {id_: (sequence, end) for id_, end in ends.items()}

    @contextmanager
    def sending(self) -> Iterator[Lease]:
        """A context for sending. After any error in it, the writer must be opened again."""
        assert self.lease is not None
        self._in_doubt = True
        try:
            yield self.lease
        except FencedError:  # It is raised between two sends.
            self._close()
            raise
        self._in_doubt = False

    def check(self) -> None:
        with self.sending() as lease:
            lease.check()

    def release(self) -> None:
        if not self._in_doubt:
            self._close()

    def _close(self) -> None:
        if self.lease is not None:
            self.lease.connection.close()
        self.lease, self._in_doubt = None, False

    def _settle(self, address: str) -> None:
        """A send that timed out may yet be stored. While the broker can still answer it, nothing may follow it."""
        if self.lease is not None and self._in_doubt:
            if self.lease.connection.address == address:
                self.lease.connection.settle()
            time.sleep(_SETTLE_S)
        self._close()

    def _find_last(self, lease: Lease, queue: Queue, bounds: Bounds) -> tuple[int, int] | None:
        for label, messages in own_runs(self._puller, queue, _above_floor(lease, queue, bounds), self._name):
            assert messages.offsets is not None
            return label.sequence, int(messages.offsets[-1]) + 1
        return None


def still_missing(messages: Messages, landed: Sequence[tuple[SequenceHeader, Messages]]) -> Messages:
    """The part of a repeated write that is not stored yet.

    Messages are matched by content, as a replay may order them differently, or find more queues. The loop covers one
    write, once after a crash.
    """
    count = sum(len(part) for _, part in landed)
    if count >= landed[0][0].total:
        return messages.slice(0, 0)
    present = Counter(content for _, part in landed for content in _contents(part))
    keep = np.ones(len(messages), np.bool_)
    for row, content in enumerate(_contents(messages)):
        if present[content]:
            present[content] -= 1
            keep[row] = False
    keep[np.flatnonzero(keep)[: present.total()]] = False  # Those that came out otherwise, as a float may.
    return messages.filter(keep)


def _contents(messages: Messages) -> Iterator[tuple[bytes | None, ...]]:
    columns = messages.values, messages.keys, messages.tags
    return zip(*([None] * len(messages) if column is None else column.to_list() for column in columns), strict=True)


def _above_floor(lease: Lease, queue: Queue, bounds: Bounds) -> Bounds:
    return Bounds(max(bounds.first_offset, lease.claim.floors.get(queue.id, 0)), bounds.next_offset)
