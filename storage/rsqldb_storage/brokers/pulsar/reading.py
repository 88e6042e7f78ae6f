"""Reads a partition from an offset, and keeps each reader open for the next read."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import repeat
from typing import Any

import _pulsar
import numpy as np

from rsqldb_storage.adapter import FetchResult
from rsqldb_storage.brokers.pulsar import offsets
from rsqldb_storage.brokers.pulsar.client import PulsarClient, discard
from rsqldb_storage.brokers.pulsar.columns import to_columns
from rsqldb_storage.messages import Messages, Values

_QUEUE_MESSAGES = 5000
_FIRST_FETCH_MESSAGES = 16  # Until it is known how large they are.
_WAIT_MS = 2
_READERS_OF_A_PARTITION = 8
_NOTHING = Messages(Values.from_list([]), times=np.zeros(0, np.int64), offsets=np.zeros(0, np.int64))


class PulsarReader:
    """Reads one partition, moving forward from an offset."""

    def __init__(self, client: PulsarClient, partition: str, offset: int) -> None:
        self.partition, self.offset = partition, offset
        self._client = client
        self._native = client.reader(partition, _message_id(offset), _QUEUE_MESSAGES)
        self._ahead = _NOTHING
        self._fetched_to = offset
        self._message_bytes = 0

    def read(self, end_offset: int, max_messages: int, max_bytes: int, is_settled: Callable[[], bool]) -> FetchResult:
        """`is_settled` tells that no open transaction holds messages back."""
        parts, count, size_bytes = [self._ahead], len(self._ahead), self._ahead.size_bytes
        deadline = time.monotonic() + self._client.options.timeout_s
        while self._fetched_to < end_offset and count < max_messages and size_bytes < max(max_bytes, 1):
            fitting = (max_bytes - size_bytes) // self._message_bytes if self._message_bytes else _FIRST_FETCH_MESSAGES
            if len(fetched := self._fetch(min(max_messages - count, fitting + 1, _QUEUE_MESSAGES))):
                parts.append(fetched)
                count, size_bytes = count + len(fetched), size_bytes + fetched.size_bytes
                deadline = time.monotonic() + self._client.options.timeout_s
            elif self._has_all_before(end_offset, is_settled):
                self._fetched_to = end_offset
            elif time.monotonic() > deadline:
                raise self._client.fault(self.partition, "its next message does not arrive")
        return self._page(Messages.concat(parts), end_offset, max_messages, max_bytes)

    def is_connected(self) -> bool:
        return bool(self._native.is_connected())

    def close(self) -> None:
        discard(self._native)

    def _fetch(self, count: int) -> Messages:
        received: list[Any] = []
        with suppress(_pulsar.Timeout):
            received.extend(map(self._native.read_next, repeat(_WAIT_MS, count)))
        if not received:
            return _NOTHING
        messages = to_columns(received)
        assert messages.offsets is not None
        self._message_bytes = messages.size_bytes // len(messages)
        # A reader starts at the beginning of a batch, and after a new connection it repeats some messages.
        reached = np.maximum.accumulate(np.concatenate(([self._fetched_to], messages.offsets + 1)))
        self._fetched_to = int(reached[-1])
        return messages.filter(messages.offsets >= reached[:-1])

    def _has_all_before(self, end_offset: int, is_settled: Callable[[], bool]) -> bool:
        """The last entries may be ones that no reader is given, such as those of an aborted transaction."""
        if self._native.has_message_available():
            return False
        return self._fetched_to > end_offset - offsets.ENTRY or (
            is_settled() and not self._native.has_message_available()
        )

    def _page(self, messages: Messages, end_offset: int, max_messages: int, max_bytes: int) -> FetchResult:
        assert messages.offsets is not None
        before_end = int(messages.offsets.searchsorted(end_offset))
        fitting = max(int(messages.byte_offsets().searchsorted(max_bytes, "right")) - 1, 1)
        count = min(before_end, max_messages, fitting)
        is_complete = count == before_end and self._fetched_to >= end_offset
        self.offset = end_offset if is_complete else int(messages.offsets[count - 1]) + 1
        self._ahead = messages.slice(count, len(messages))
        return FetchResult(messages.slice(0, count), self.offset)


class IdleReaders:
    """A pool of idle readers. Several jobs may read one partition, each at its own offset."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers: dict[str, list[PulsarReader]] = {}

    def take(self, partition: str, offset: int) -> PulsarReader | None:
        with self._lock:
            readers = self._readers.get(partition, [])
            if (reader := next((each for each in readers if each.offset == offset), None)) is None:
                return None
            readers.remove(reader)
        if reader.is_connected():
            return reader
        reader.close()
        return None

    def put(self, reader: PulsarReader) -> None:
        with self._lock:
            readers = self._readers.setdefault(reader.partition, [])
            readers.append(reader)
            if len(readers) > _READERS_OF_A_PARTITION:
                readers.pop(0).close()

    def close(self, partition: str) -> None:
        with self._lock:
            for reader in self._readers.pop(partition, []):
                reader.close()


def committed_end(client: PulsarClient, partition: str, known_end: int) -> int:
    """The offset after the last visible message. The client can tell it only by reading that message."""
    with ExitStack() as stack:
        stack.callback(discard, probe := client.reader(partition, _message_id(known_end), 1))
        if not probe.has_message_available():
            return known_end
        stack.callback(discard, reader := client.reader(partition, _pulsar.MessageId.latest, 1))
        reader.has_message_available()  # This takes it back to the last message, whatever it answers.
        last = reader.read_next(round(client.options.timeout_s * 1000)).message_id()
        return max(known_end, offsets.of_entry(last.ledger_id(), last.entry_id() + 1))


def _message_id(offset: int) -> Any:
    return _pulsar.MessageId(-1, *offsets.entry_of(offset), -1)
