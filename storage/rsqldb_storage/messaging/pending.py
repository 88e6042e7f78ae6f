"""Messages that are stored but not yet in their topic: delayed ones, and transactions' half messages.

They wait in a compacted topic. Each is delivered exactly once, in three writes: a release to that topic, the messages
to theirs, stamped with the release's offset, and then deletes of the entry and the release. A restart repeats the rest.
"""

from __future__ import annotations

import heapq
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from rsqldb_storage import metadata, records, routing
from rsqldb_storage.errors import SettingError, StorageError, UnavailableError, UnknownTopicError
from rsqldb_storage.messages import Messages, Stamp
from rsqldb_storage.messaging.members import dead_letter_topic
from rsqldb_storage.settings import MAX_MESSAGE_BYTES, TopicConfig, check_name, check_number
from rsqldb_storage.waking import Alarm

if TYPE_CHECKING:
    from rsqldb_storage.store import Store

logger = logging.getLogger("rsqldb.storage")

JOURNAL = "sys.pending"
_RELEASE = "release "
_RETRY_MS = 1000
_LONGEST_SLEEP_S = 60.0  # Due times go by the wall clock, which can be set.


class HalfMessages(NamedTuple):
    transaction_id: str
    topic: str
    messages: Messages


class NobodyToAskError(StorageError):
    """A checker raises it when the producer is out of reach. That does not count as a check."""


@dataclass
class _Entry:
    offset: int  # In the journal, which has the messages.
    topic: str
    shard: int | None
    producer: str | None  # None for delayed messages.
    due_ms: int  # When to deliver, or when to check back.
    check_interval_ms: int
    checks_left: int


class Pending:
    def __init__(self, store: Store, background: bool) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._due: list[tuple[int, int, str]] = []  # A heap of due time, offset and id.
        self._released: dict[str, int] = {}  # The offsets of the releases that are not yet finished, in order.
        self._checkers: dict[str, Callable[[HalfMessages], bool | None]] = {}
        self._is_loaded = False
        self._alarm = Alarm("delayed delivery", self.deliver, background)

    def delay(
        self, topic: str, messages: Messages, due_ms: int, *, shard: int | None = None, caller_flushes: bool = False
    ) -> None:
        """Append the messages to the topic at that time, in epoch milliseconds, or at the first start after it.

        `caller_flushes` promises to flush the topic as its policy asks, which may then serve for many calls.
        """
        check_number("the time of delivery", due_ms, -(2**62))
        self._add(_Entry(0, topic, shard, None, due_ms, 0, 0), messages, caller_flushes)

    def prepare(
        self,
        topic: str,
        messages: Messages,
        producer: str,
        *,
        shard: int | None = None,
        check_interval_ms: int = 60_000,
        max_checks: int = 15,
        caller_flushes: bool = False,
    ) -> str:
        """Store half messages, unseen until `commit`, and give their transaction's id.

        While it is open, the producer's `on_check` is asked at each interval. After `max_checks` answers of
        "unknown" the messages go to the topic `PRODUCER.dead-letter`.
        """
        check_name("producer", producer, longest=200)
        check_number("check_interval_ms", check_interval_ms, 1)
        check_number("max_checks", max_checks, 1)
        due_ms = self._store.clock() + check_interval_ms
        entry = _Entry(0, topic, shard, producer, due_ms, check_interval_ms, max_checks)
        return self._add(entry, messages, caller_flushes)

    def owner(self, transaction_id: str) -> tuple[str, str]:
        """An open transaction's producer and topic."""
        with self._lock:
            self._check_open(transaction_id)
            entry = self._entries[transaction_id]
            return entry.producer or "", entry.topic

    def commit(self, transaction_id: str) -> None:
        """Once the decision is stored, the messages are delivered, even if this call fails or the process dies."""
        with self._lock:
            self._check_open(transaction_id)
            self._release(transaction_id)
            self._finish(self._entries[transaction_id].topic)

    def rollback(self, transaction_id: str) -> None:
        with self._lock:
            self._check_open(transaction_id)
            if transaction_id in self._released:
                raise SettingError(f"the transaction {transaction_id} has been committed")
            self._forget(transaction_id, flush=None)

    def on_check(self, producer: str, checker: Callable[[HalfMessages], bool | None] | None) -> None:
        """Set who answers for a producer: True commits, False rolls back, None is unknown. Till then none is asked."""
        with self._lock:
            self._checkers.pop(producer, None)
            if checker is not None:
                self._checkers[producer] = checker

    def transactions(self) -> list[HalfMessages]:
        """Those that are open."""
        with self._lock:
            self._load()
            open_ids = [key for key, entry in self._entries.items() if entry.producer and key not in self._released]
            return [self._half(key) for key in open_ids]

    def deliver(self) -> float | None:
        """Deliver and check what is due. Gives the seconds until more is."""
        now_ms = self._store.clock()
        while (check := self._deliver_until_a_check(now_ms)) is not None:
            self._check(*check)
        with self._lock:
            fault = None
            for topic in dict.fromkeys(self._entries[key].topic for key in self._released):
                try:
                    self._finish(topic)
                except StorageError as error:  # One engine that is down must not hold up other topics.
                    fault = error
            if fault is not None:
                raise fault
            return min((self._due[0][0] - self._store.clock()) / 1000, _LONGEST_SLEEP_S) if self._due else None

    def start(self) -> None:
        if self._store.has_topic(JOURNAL):
            try:
                delay_s = self.deliver()  # At once, so that even a short-lived reader sees what is overdue.
            except StorageError:
                delay_s = 0  # The alarm reports the fault, and tries again.
            if delay_s is not None:
                self._alarm.set(delay_s)

    def stop(self) -> None:
        self._alarm.stop()

    def _add(self, entry: _Entry, messages: Messages, caller_flushes: bool) -> str:
        topic = self._store.topic(entry.topic)
        routing.check_sizes(topic, messages)
        if entry.shard is not None:
            routing.check_shard(topic, entry.shard)
        span = records.Span(0, len(messages), 0, 0)
        fields = vars(entry) | {
            "timed": messages.times is not None,
            "record": records.encode(span, messages, "none").joined(),
        }
        key = f"{secrets.randbits(63):016x}{secrets.randbits(63):016x}"  # It fits two signed longs, for RocketMQ.
        with self._lock:
            self._load()
            config = TopicConfig(compact=True, tombstone_retention_ms=0, max_message_bytes=MAX_MESSAGE_BYTES)
            if self._store.folder is not None:  # Durable and at hand, whatever the default engine.
                config = replace(config, storage_type="commitlog")
            journal = self._store.create_topic(JOURNAL, config, exist_ok=True)
            is_covered = caller_flushes and journal.engine == topic.engine
            flush = self._store.flushes_at_once(topic) and not is_covered
            entry.offset = self._journal([key], [metadata.pack(fields)], flush)
            self._remember(key, entry)
        self._alarm.set(min((entry.due_ms - self._store.clock()) / 1000, _LONGEST_SLEEP_S))
        return key

    def _deliver_until_a_check(self, now_ms: int) -> tuple[Callable[[HalfMessages], bool | None], HalfMessages] | None:
        with self._lock:
            self._load()
            while self._due and self._due[0][0] <= now_ms:
                key = self._due[0][2]
                entry = self._entries.get(key) if key not in self._released else None
                if entry is not None and entry.producer is None:
                    self._release(key)
                heapq.heappop(self._due)
                if entry is not None and entry.producer is not None:
                    entry.due_ms = now_ms + entry.check_interval_ms
                    self._remember(key, entry)
                    if entry.producer in self._checkers:
                        return self._checkers[entry.producer], self._half(key)
        return None

    def _check(self, checker: Callable[[HalfMessages], bool | None], half: HalfMessages) -> None:
        key = half.transaction_id
        try:
            verdict = checker(half)
        except NobodyToAskError:
            return
        except Exception as error:
            logger.warning("The check of transaction %s failed: %r.", key, error)
            verdict = None
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or key in self._released:
                return
            entry.checks_left -= 1
            if verdict:
                self._release(key)
            elif verdict is not None:
                self._forget(key, flush=None)
            elif entry.checks_left <= 0:
                dead_letters = dead_letter_topic(self._store, entry.producer or "")
                logger.warning("Transaction %s was never decided; its messages go to '%s'.", key, dead_letters)
                self._release(key, dead_letters)

    def _release(self, key: str, instead_to: str | None = None) -> None:
        if key not in self._released:
            self._released[key] = self._journal([_RELEASE + key], [metadata.pack(instead_to)], flush=False)
            if instead_to is not None:
                self._entries[key].topic, self._entries[key].shard = instead_to, None

    def _finish(self, topic: str) -> None:
        """Deliver a topic's releases, in order, as their stamps demand."""
        keys = [key for key in self._released if self._entries[key].topic == topic]
        writer = f"{JOURNAL} {self._store.topic(JOURNAL).id}"
        try:
            for key in keys:
                stamp, shard = Stamp(writer, 0, self._released[key]), self._entries[key].shard
                messages = self._half(key).messages
                try:
                    self._store.write(topic, messages, shard=shard, stamp=stamp, flush=False, after=[JOURNAL])
                except (UnknownTopicError, SettingError) as error:
                    logger.warning("Dropped %d delayed or committed messages: %s.", len(messages), error)
            self._store.flush([topic] if self._store.has_topic(topic) else [])
        except UnavailableError:
            self._alarm.set(_RETRY_MS / 1000)
            raise
        for key in keys:
            self._forget(key, flush=False)

    def _forget(self, key: str, flush: bool | None) -> None:
        self._journal([key, _RELEASE + key], [None, None], flush)
        del self._entries[key]
        self._released.pop(key, None)

    def _journal(self, keys: list[str], values: list[bytes | None], flush: bool | None) -> int:
        try:
            return self._store.write(JOURNAL, Messages.of(values, keys), flush=flush)[0].start
        except StorageError:
            self._is_loaded = False  # The write may have been made all the same.
            self._alarm.set(_RETRY_MS / 1000)
            raise

    def _remember(self, key: str, entry: _Entry) -> None:
        self._entries[key] = entry
        heapq.heappush(self._due, (entry.due_ms, entry.offset, key))

    def _half(self, key: str) -> HalfMessages:
        entry = self._entries[key]
        value = self._store.read(JOURNAL, 0, entry.offset, end_offset=entry.offset + 1).messages.values[0]
        fields = metadata.unpack(value or b"", JOURNAL)
        kept = records.decode([records.check(fields["record"], JOURNAL)])
        times = kept.times if fields["timed"] else None
        return HalfMessages(
            key, entry.topic, Messages(kept.values, kept.keys, kept.tags, kept.headers, kept.index_keys, times)
        )

    def _check_open(self, transaction_id: str) -> None:
        self._load()
        entry = self._entries.get(transaction_id)
        if entry is None or entry.producer is None:
            raise SettingError(f"there is no open transaction {transaction_id}: it may have been decided already")

    def _load(self) -> None:
        if self._is_loaded or not self._store.has_topic(JOURNAL):
            return
        self._entries, self._released, self._due = {}, {}, []
        offset, end_offset = self._store.bounds(JOURNAL, 0)
        while offset < end_offset:
            messages, offset = self._store.read(JOURNAL, 0, offset)
            keys = messages.keys.to_list() if messages.keys else []
            assert messages.offsets is not None
            for key, value, at in zip(keys, messages.values.to_list(), messages.offsets.tolist(), strict=True):
                self._replay((key or b"").decode(), value, at)
        self._due = sorted((entry.due_ms, entry.offset, key) for key, entry in self._entries.items())
        self._is_loaded = True

    def _replay(self, key: str, value: bytes | None, offset: int) -> None:
        entry_key = key.removeprefix(_RELEASE)
        if value is None:
            self._entries.pop(entry_key, None)
            self._released.pop(entry_key, None)
        elif entry_key == key:
            fields = metadata.unpack(value, JOURNAL)
            del fields["record"], fields["timed"]
            self._entries[key] = _Entry(**fields | {"offset": offset})
        elif entry_key in self._entries:
            self._released[entry_key] = offset
            if (instead_to := metadata.unpack(value, JOURNAL)) is not None:
                self._entries[entry_key].topic, self._entries[entry_key].shard = instead_to, None
