"""Leases, which give one writer the exclusive right to write a topic's queues on one broker.

RocketMQ has no conditional write, and its queue locks would keep a job waiting for a minute after a crash. So claims go
to the lease log, a small topic on the same broker, whose order decides: the last claim of the highest epoch wins. A
holder writes only for `_GOOD_S` after it has seen no later claim, and only on the connection that it claimed with. Its
successor waits longer than that, unless the broker says that this connection is gone.

The lease log also serves as a barrier. A broker builds all its queues from one log, in order, so once an entry can be
read, so can everything that the broker had stored before it.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgpack

from rsqldb_storage.brokers.rocketmq import sends
from rsqldb_storage.brokers.rocketmq.pulls import Puller
from rsqldb_storage.brokers.rocketmq.remoting.client import RemotingClient, request
from rsqldb_storage.brokers.rocketmq.routes import Queue
from rsqldb_storage.codecs.rocketmq import bodies
from rsqldb_storage.codecs.rocketmq.codes import RequestCode, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.errors import FencedError, StorageError
from rsqldb_storage.messages import Messages

_VERSION = 1
_CHECK_EVERY_S, _GOOD_S, _TAKEOVER_S = 0.2, 2.0, 3.0
_HEARTBEAT_EVERY_S = 20.0  # The broker forgets a client after 120 s.
_REMIND_EVERY_S = 600.0  # So that the claim never expires from the lease log while it is in use.
_ENTRY_BYTES = 1 << 20


class Claim(NamedTuple):
    """One entry of the lease log: a client's claim to an epoch."""

    holder: str
    epoch: int
    floors: Mapping[int, int]  # By queue id, an offset below which the writer has nothing.
    is_reminder: bool = False


class LeaseLog:
    """The claims under one key in one broker's lease log."""

    def __init__(self, client: RemotingClient, puller: Puller, queue: Queue, key: str) -> None:
        self._client, self._puller, self._key = client, puller, key
        self.queue = queue
        self.claim: Claim | None = None
        self.holders: set[str] = set()  # All who have claimed.
        self.is_complete = True  # Whether no entry has expired.
        self._offset = 0

    def append(self, claim: Claim | None = None) -> None:
        """Appends an entry, and returns once it has been read back. With no claim, the entry is only a barrier."""
        entry = Messages.of([msgpack.packb([_VERSION, claim])], [self._key])
        offset = sends.append(self._client, self.queue, entry, _ENTRY_BYTES)
        for _ in self._client.attempts("does not yet show what it has stored"):
            self.catch_up()
            if self._offset > offset:
                break

    def catch_up(self) -> None:
        first, end = self._puller.bounds_of(self.queue)
        self.is_complete = first == 0
        for page in self._puller.pages(self.queue, max(first, self._offset), end):
            if page.messages.keys is not None:
                for entry in page.messages.filter(page.messages.keys.equals(self._key.encode())).values.to_list():
                    self._apply(*msgpack.unpackb(entry, strict_map_key=False))
        self._offset = end

    def _apply(self, version: int, fields: list[object] | None, *_: object) -> None:
        if version > _VERSION:
            raise StorageError(f"topic '{self.queue.topic}' was written by a newer release, in format {version}")
        if fields is not None:
            claim = Claim._make(fields)
            self.holders.add(claim.holder)
            if self.claim is None or (claim.epoch >= self.claim.epoch and not claim.is_reminder):
                self.claim = claim


class LeaseLostError(FencedError):
    """Another process has claimed the same epoch. It may be claimed back, but what it wrote must be read first."""


class Lease:
    """One writer's lease on one topic's queues on one broker."""

    def __init__(self, client: RemotingClient, lease_log: LeaseLog, what: str) -> None:
        """`what` names the writer and the topic, for errors."""
        self._client, self._lease_log, self._what = client, lease_log, what
        self.connection = client.connect(lease_log.queue.address)
        self.claim = Claim(f"rsqldb-{secrets.token_hex(8)}", -1, {})
        self._checked_s = self._beaten_s = self._reminded_s = 0.0

    def take(self, epoch: int, ends: Mapping[int, int]) -> None:
        """Acquires the lease. On return no earlier holder can write any more, and all that they wrote can be read.

        `ends` are the recent end offsets of the topic's queues.
        """
        lease_log = self._lease_log
        self._beat()
        lease_log.append()
        if (earlier := lease_log.claim) is None:
            floors = dict(ends) if epoch <= 1 or lease_log.is_complete else {}
        elif earlier.epoch > epoch:
            raise self._fenced(FencedError)
        else:
            floors = {id_: min(floor, ends.get(id_, 0)) for id_, floor in earlier.floors.items()}
        self.claim = Claim(self.claim.holder, epoch, floors)
        lease_log.append(self.claim)
        self._reminded_s = time.monotonic()
        if others := lease_log.holders - {self.claim.holder}:
            # The broker's list can lose a producer that came as another left. After this, that one checks first.
            time.sleep(_CHECK_EVERY_S)
            while time.monotonic() < self._reminded_s + _TAKEOVER_S and self._may_be_connected(others):
                time.sleep(0.05)
            lease_log.append()
        if not self._holds():
            raise self._fenced(FencedError)

    def exchange(self, asked: list[Command]) -> list[Command]:
        for _ in self._client.attempts("answers too slowly for a write to be safe"):
            if time.monotonic() > self._checked_s + _CHECK_EVERY_S:
                self.check()
            if time.monotonic() < self._checked_s + _GOOD_S:
                break
        return self._client.exchange(self.connection, asked)

    def check(self) -> None:
        if time.monotonic() > self._beaten_s + _HEARTBEAT_EVERY_S:
            self._beat()
        began_s = time.monotonic()
        self._lease_log.catch_up()
        if began_s > self._reminded_s + _REMIND_EVERY_S and self._holds():
            self._lease_log.append(self.claim._replace(is_reminder=True))
            self._reminded_s = began_s
        if not self._holds():
            is_same_epoch = self._lease_log.claim is None or self._lease_log.claim.epoch == self.claim.epoch
            raise self._fenced(LeaseLostError if is_same_epoch else FencedError)
        self._checked_s = began_s

    def _holds(self) -> bool:
        return self._lease_log.claim is not None and self._lease_log.claim.holder == self.claim.holder

    def _beat(self) -> None:
        self._beaten_s = time.monotonic()
        producers = [{"groupName": self._client.group}]
        beat = {"clientID": self.claim.holder, "producerDataSet": producers, "consumerDataSet": []}
        asked = [request(RequestCode.HEART_BEAT, bodies.dumps(beat))]
        self._client.checked(self.connection.address, asked, self._client.exchange(self.connection, asked))

    def _may_be_connected(self, holders: set[str]) -> bool:
        """A broker that does not list us either may be keeping no list, or keeping it from us."""
        asked = request(RequestCode.GET_PRODUCER_CONNECTION_LIST, producerGroup=self._client.group)
        reply = self._client.call(self.connection.address, asked, list(ResponseCode))
        listed = bodies.loads(reply.body)["connectionSet"] if reply.code == ResponseCode.SUCCESS else []
        connected = {connection["clientId"] for connection in listed}
        return self.claim.holder not in connected or bool(holders & connected)

    def _fenced(self, kind: type[FencedError]) -> FencedError:
        return kind(f"another run has taken over as {self._what} on RocketMQ at {self._client.address}")
