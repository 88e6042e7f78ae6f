"""Messages that are stored but not yet in their topic: delayed ones, and the half messages of transactions.

They wait in a compacted topic, the journal. Each is delivered exactly once, in three writes: a release record to the
journal; the messages to their topic, stamped with the release's offset; and deletes of the entry and the release. A
restart repeats the writes that are missing.
"""

from __future__ import annotations

import heapq
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from rsqldb_storage.common.notify import ScheduledTask
from rsqldb_storage.errors import SettingError, StorageError, UnavailableError, UnknownTopicError
from rsqldb_storage.format import metadata
from rsqldb_storage.local import routing
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.messaging import pending_journal
from rsqldb_storage.messaging.members import dead_letter_topic
from rsqldb_storage.messaging.pending_journal import RELEASE, PendingEntry
from rsqldb_storage.settings import JOURNAL, check_name, check_number

if TYPE_CHECKING:
    from rsqldb_storage.protocol import DatabaseStore

__all__ = ["JOURNAL", "DelayedMessages", "HalfMessages", "ProducerUnreachableError"]

logger = logging.getLogger("rsqldb.storage")

_RETRY_MS = 1000
_LONGEST_STEM = 188  # With its ending, a name that SQL and the commands take.
_AT_A_TIME = 256  # Then threads that wait for the lock get a turn.
_LONGEST_SLEEP_S = 60.0  # Due times go by the wall clock, which can be set.


class HalfMessages(NamedTuple):
    """The messages of one open transaction."""

    transaction_id: str
    topic: str
    messages: Messages


class ProducerUnreachableError(StorageError):
    """A checker raises it when the producer is out of reach. That does not count as a check."""


class _Checker(NamedTuple):
    ask: Callable[[HalfMessages], bool | None]
    undecided: Callable[[str], str] | None


class DelayedMessages:
    """Holds delayed and transactional messages, and delivers them when they are due or committed."""

    def __init__(self, store: DatabaseStore, background: bool) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._entries: dict[str, PendingEntry] = {}
        self._due: list[tuple[int, int, str]] = []  # A heap of due time, offset and id.
        self._released: dict[str, int] = {}  # The offsets of the releases that are not yet finished, in order.
        self._checkers: dict[str, _Checker] = {}
        self._is_loaded = False
        self._timer = ScheduledTask("delayed delivery", self.deliver, background)

    def delay(
        self, topic: str, messages: Messages, due_ms: int, *, shard: int | None = None, caller_flushes: bool = False
    ) -> None:
        """Append the messages to the topic at that time, in epoch milliseconds, or at the first start after it.

        `caller_flushes` promises to flush the topic as its policy asks, which may then serve for many calls.
        """
        check_number("the time of delivery", due_ms, -(2**62))
        self._add(PendingEntry(0, topic, shard, None, due_ms, 0, 0), messages, caller_flushes)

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
        entry = PendingEntry(0, topic, shard, producer, due_ms, check_interval_ms, max_checks)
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

    def on_check(
        self,
        producer: str,
        checker: Callable[[HalfMessages], bool | None] | None,
        *,
        undecided: Callable[[str], str] | None = None,
    ) -> None:
        """Sets a producer's check callback: True commits, False rolls back, None is unknown.

        Without one, no check is made.

        `undecided` maps a topic to where its undecided messages go, in place of `PRODUCER.dead-letter`.
        """
        with self._lock:
            self._checkers.pop(producer, None)
            if checker is not None:
                self._checkers[producer] = _Checker(checker, undecided)

    def transactions(self) -> list[HalfMessages]:
        """The open transactions."""
        with self._lock:
            self._load()
            open_ids = [key for key, entry in self._entries.items() if entry.producer and key not in self._released]
            return [self._half(key) for key in open_ids]

    def deliver(self) -> float | None:
        """Deliver and check what is due. Gives the seconds until more is."""
        now_ms = self._store.clock()
        errors: dict[str, StorageError] = {}
        while True:
            may_be_more = all(self._take_next(now_ms) for _ in range(_AT_A_TIME))
            self._finish_all(errors)
            if not may_be_more:
                break
            time.sleep(0.001)
        for error in errors.values():
            raise error
        with self._lock:
            return min((self._due[0][0] - self._store.clock()) / 1000, _LONGEST_SLEEP_S) if self._due else None

    def start(self) -> None:
        if self._store.has_topic(JOURNAL):
            try:
                delay_s = self.deliver()  # At once, so that even a short-lived reader sees what is overdue.
            except StorageError:
                delay_s = 0  # The scheduled task reports the error, and tries again.
            if delay_s is not None:
                self._timer.set(delay_s)

    def stop(self) -> None:
        self._timer.stop()

    def _add(self, entry: PendingEntry, messages: Messages, caller_flushes: bool) -> str:
        topic = self._store.topic(entry.topic)
        routing.check_sizes(topic, messages)
        if entry.shard is not None:
            routing.check_shard(topic, entry.shard)
        packed = pending_journal.pack(entry, messages)
        key = f"{secrets.randbits(63):016x}{secrets.randbits(63):016x}"  # It fits two signed longs, for RocketMQ.
        with self._lock:
            self._load()
            journal = pending_journal.create(self._store)
            is_covered = caller_flushes and journal.engine == topic.engine
            flush = self._store.flushes_at_once(topic) and not is_covered
            entry.offset = self._journal([key], [packed], flush)
            self._remember(key, entry)
        self._timer.set(min((entry.due_ms - self._store.clock()) / 1000, _LONGEST_SLEEP_S))
        return key

    def _take_next(self, now_ms: int) -> bool:
        """Releases or checks the first entry that is due. False if none is."""
        with self._lock:
            self._load()
            if not self._due or self._due[0][0] > now_ms:
                return False
            key = self._due[0][2]
            entry = self._entries.get(key) if key not in self._released else None
            if entry is not None and entry.producer is None:
                self._release(key)
            heapq.heappop(self._due)
            if entry is None or entry.producer is None:
                return True
            entry.due_ms = now_ms + entry.check_interval_ms
            self._remember(key, entry)
            if (checker := self._checkers.get(entry.producer)) is None:
                return True
            half = self._half(key)
        self._check(checker, half)
        return True

    def _finish_all(self, errors: dict[str, StorageError]) -> None:
        """One engine that is down must not hold up other topics."""
        with self._lock:
            for topic in dict.fromkeys(self._entries[key].topic for key in self._released):
                try:
                    if topic not in errors:
                        self._finish(topic)
                except StorageError as error:
                    errors[topic] = error

    def _check(self, checker: _Checker, half: HalfMessages) -> None:
        key = half.transaction_id
        try:
            verdict = checker.ask(half)
        except ProducerUnreachableError:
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
                name = checker.undecided(entry.topic) if checker.undecided else f"{entry.producer}.dead-letter"
                dead_letters = dead_letter_topic(self._store, name)
                logger.warning("Transaction %s was never decided; its messages go to '%s'.", key, dead_letters)
                self._release(key, dead_letters)

    def _release(self, key: str, instead_to: str | None = None) -> None:
        if key not in self._released:
            self._released[key] = self._journal([RELEASE + key], [metadata.pack(instead_to)], flush=False)
            if instead_to is not None:
                self._entries[key].topic, self._entries[key].shard = instead_to, None

    def _finish(self, topic: str) -> None:
        """Deliver a topic's releases, in order, as their stamps demand."""
        keys = [key for key in self._released if self._entries[key].topic == topic]
        writer = f"{JOURNAL} {self._store.topic(JOURNAL).id}"
        try:
            for key in keys:
                stamp, shard = ProducerSequence(writer, 0, self._released[key]), self._entries[key].shard
                messages = self._half(key).messages
                try:
                    self._store.write(topic, messages, shard=shard, stamp=stamp, flush=False, after=[JOURNAL])
                except (UnknownTopicError, SettingError) as error:
                    self._dead_letter(topic, messages, stamp, error)
            self._store.flush([topic] if self._store.has_topic(topic) else [])
        except UnavailableError:
            self._timer.set(_RETRY_MS / 1000)
            raise
        for key in keys:
            self._forget(key, flush=False)

    def _dead_letter(self, topic: str, messages: Messages, stamp: ProducerSequence, cause: StorageError) -> None:
        """Keeps messages whose topic is gone, or refuses them, in `TOPIC.dead-letter`."""
        name = dead_letter_topic(self._store, f"{topic[:_LONGEST_STEM]}.dead-letter")
        # Sequences rise only among the releases of one topic, so each topic has a writer of its own.
        stamp = stamp._replace(writer=f"{stamp.writer} {topic}")
        self._store.write(name, messages, shard=0, stamp=stamp, flush=True, after=[JOURNAL])
        logger.warning("%d delayed or committed messages went to '%s': %s.", len(messages), name, cause)

    def _forget(self, key: str, flush: bool | None) -> None:
        self._journal([key, RELEASE + key], [None, None], flush)
        del self._entries[key]
        self._released.pop(key, None)

    def _journal(self, keys: list[str], values: list[bytes | None], flush: bool | None) -> int:
        try:
            return self._store.write(JOURNAL, Messages.of(values, keys), flush=flush)[0].start
        except StorageError:
            self._is_loaded = False  # The write may have been made all the same.
            self._timer.set(_RETRY_MS / 1000)
            raise

    def _remember(self, key: str, entry: PendingEntry) -> None:
        self._entries[key] = entry
        heapq.heappush(self._due, (entry.due_ms, entry.offset, key))

    def _half(self, key: str) -> HalfMessages:
        entry = self._entries[key]
        return HalfMessages(key, entry.topic, pending_journal.messages_of(self._store, entry))

    def _check_open(self, transaction_id: str) -> None:
        self._load()
        entry = self._entries.get(transaction_id)
        if entry is None or entry.producer is None:
            raise SettingError(f"there is no open transaction {transaction_id}: it may have been decided already")

    def _load(self) -> None:
        if self._is_loaded or not self._store.has_topic(JOURNAL):
            return
        self._entries, self._released = pending_journal.load(self._store)
        self._due = sorted((entry.due_ms, entry.offset, key) for key, entry in self._entries.items())
        self._is_loaded = True
