"""Reading partitions by offset, with consumers that fetch ahead."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from rsqldb_storage.adapter import FetchResult
from rsqldb_storage.brokers.kafka.clients import Clients
from rsqldb_storage.brokers.kafka.columns import CHUNK_MESSAGES, to_columns
from rsqldb_storage.messages import Messages

Partition = tuple[str, str, int]
"""A topic's name and id, and a partition's number."""

_MAX_READERS = 32
_UNUSED_S = 30.0
_WAIT_S = 0.02

_FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
}
_DEFAULTS = {
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    "fetch.error.backoff.ms": 100,
    "queued.min.messages": 20_000,  # More would only wait, and grow cold, while other partitions are read.
    "queued.max.messages.kbytes": 16 << 10,
}


class OutOfRangeError(Exception):
    """The partition does not have the offset."""


class PartitionReader:
    """A consumer that reads one partition from one offset on.

    It joins no group, though the client wants a group name.
    """

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._consumer = clients.make(
            Consumer, {**_FIXED, "group.id": f"{clients.broker_config.own_prefix}reader"}, _DEFAULTS
        )
        self.partition: Partition = ("", "", 0)
        self.offset = -1
        self.used_s = 0.0
        self._ahead: list[Messages] = []
        self._fetched = 0  # What lies between `offset` and this is in `_ahead`.
        self._has_heard = self._is_lean = False

    def read(
        self, partition: Partition, offset: int, end_offset: int, max_messages: int, max_bytes: int, lean: bool
    ) -> FetchResult:
        if (partition, offset, lean) != (self.partition, self.offset, self._is_lean):
            self._is_lean = lean
            self._consumer.assign([TopicPartition(partition[0], partition[2], offset)])
            self.partition, self._fetched, self._ahead, self._has_heard = partition, offset, [], False
        count, size_bytes = sum(map(len, self._ahead)), sum(part.size_bytes for part in self._ahead)
        while self._fetched < end_offset and count < max_messages and size_bytes < max_bytes:
            if (part := self._fetch(end_offset)) is not None:
                self._ahead.append(part)
                count, size_bytes = count + len(part), size_bytes + part.size_bytes
        page = self._cut(end_offset, max_messages, max_bytes)
        self.offset, self.used_s = page.next_offset, time.monotonic()
        return page

    def close(self) -> None:
        self._consumer.close()

    def _cut(self, end_offset: int, max_messages: int, max_bytes: int) -> FetchResult:
        ahead = self._ahead[0] if len(self._ahead) == 1 else Messages.concat(self._ahead)
        assert ahead.offsets is not None
        fitting = max(int(ahead.byte_offsets().searchsorted(max_bytes, "right")) - 1, 1)
        count = min(int(ahead.offsets.searchsorted(end_offset)), max_messages, fitting)
        if count == len(ahead):
            self._ahead = []
            return FetchResult(ahead, min(self._fetched, end_offset))
        self._ahead = [ahead.slice(count, len(ahead))]
        return FetchResult(ahead.slice(0, count), min(int(ahead.offsets[count]), end_offset))

    def _fetch(self, end_offset: int) -> Messages | None:
        """Advances `_fetched`. Returns None if it passed only transaction markers, aborted messages or a gap."""
        began_s, before = time.monotonic(), self._fetched
        while self._fetched == before:
            records = self._consumer.consume(CHUNK_MESSAGES, 0)
            if not records and not self._has_passed(end_offset):
                records = [record for record in [self._consumer.poll(_WAIT_S)] if record is not None]
            self._has_heard = self._has_heard or bool(records)
            if any(map(Message.error, records)):
                records = self._without_events(records)
            if records:
                self._fetched = max(self._fetched, (records[-1].offset() or 0) + 1)
                return to_columns(records, self._is_lean)
            self._clients.check_login(began_s)
            if time.monotonic() - began_s > self._clients.broker_config.timeout_s:
                raise self._clients.silence()
        return None

    def _has_passed(self, end_offset: int) -> bool:
        """The client skips markers, and tells of the end only a fetch later. Its position shows it at once."""
        if self._has_heard:  # Until then it may still be that of the last assignment.
            asked = TopicPartition(self.partition[0], self.partition[2])
            self._fetched = max(self._fetched, self._consumer.position([asked])[0].offset)
        return self._fetched >= end_offset

    def _without_events(self, records: list[Any]) -> list[Any]:
        for event in filter(Message.error, records):
            if (error := event.error()).code() == KafkaError._PARTITION_EOF:
                self._fetched = max(self._fetched, event.offset())
            elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
                raise OutOfRangeError
            else:
                raise self._clients.explain(error, f"read topic '{self.partition[0]}'")
        return [record for record in records if not record.error()]


class PartitionReaders:
    """A pool of idle readers. Each stays at its offset, as the next read most likely continues from there."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._lock = threading.Lock()
        self._idle: list[PartitionReader] = []

    @contextmanager
    def near(self, partition: Partition, offset: int) -> Iterator[PartitionReader]:
        reader = self._take(partition, offset) or PartitionReader(self._clients)
        try:
            yield reader
        except BaseException:
            reader.close()
            raise
        with self._lock:
            self._idle.append(reader)

    def close(self, *, unused_s: float = 0.0, topic: str | None = None) -> None:
        with self._lock:
            before_s = time.monotonic() - unused_s
            old = [each for each in self._idle if each.used_s <= before_s and topic in (None, each.partition[0])]
            self._idle = [each for each in self._idle if each not in old]
        for reader in old:
            reader.close()

    def close_unused(self) -> None:
        self.close(unused_s=_UNUSED_S)

    def _take(self, partition: Partition, offset: int) -> PartitionReader | None:
        """Takes a reader from the pool. A partition may have two, so that an ad hoc read does not disturb a job's."""
        with self._lock:
            same = [reader for reader in self._idle if reader.partition == partition]
            is_own = partition[0].startswith(self._clients.broker_config.own_prefix)
            fit = [reader for reader in same if reader.offset == offset] or (same if is_own or same[1:] else [])
            if chosen := next(iter(fit or self._idle[_MAX_READERS - 1 :]), None):
                self._idle.remove(chosen)
            return chosen
