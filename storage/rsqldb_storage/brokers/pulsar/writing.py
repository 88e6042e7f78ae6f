"""Writing to a topic, so that the broker's deduplication drops whatever a repeated write has stored before.

For each producer's name, a partition remembers the highest sequence id, and drops a batch whose id is not above it.
It goes by one id for a whole batch. So a write is always cut into the same batches, and a batch is sent only once
the one before it is stored.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from queue import Empty, SimpleQueue
from typing import Any

import _pulsar

from rsqldb_storage.brokers.pulsar import offsets
from rsqldb_storage.brokers.pulsar.client import PulsarClient, discard
from rsqldb_storage.brokers.pulsar.columns import partitions_of, to_builders
from rsqldb_storage.errors import FencedError, SettingError
from rsqldb_storage.local.routing import split
from rsqldb_storage.messages import Messages, ProducerSequence

# A sequence id is the stamp's sequence, the batch's number, and the low bits of the number of partitions. Brokers
# remember ids, so a change to their layout or to the size of batches needs a new version in the producers' names.
_NAME = "rsqldb-1-{}"
_BATCH_BITS, _COUNT_BITS = 16, 10
_BATCH_MESSAGES, _BATCH_BYTES = 4000, 512 << 10
_BUSY_WAIT_S = 5  # The broker may not yet have noticed that a killed process is gone.


class PulsarProducer:
    """The producer for one partition."""

    def __init__(self, client: PulsarClient, partition: str, writer: str | None) -> None:
        self._client, self._partition = client, partition
        self._native = _open(client, partition, writer and _NAME.format(writer), writer)
        self._receipts: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._unconfirmed = 0
        self._stored: list[range] = []
        self.last_sequence_id: int = self._native.last_sequence_id()

    def send(self, batch: Messages, sequence_id: int | None) -> None:
        *others, last = map(_pulsar.MessageBuilder.build, to_builders(batch, sequence_id))
        self._wait()
        send, receipts = self._native.send_async, self._receipts
        for message in others:
            send(message, None)
        send(last, lambda *receipt: receipts.put(receipt))
        self._native.flush_async(lambda _: None)
        self._unconfirmed = len(batch)

    def finish(self) -> range | None:
        """The offsets of what was stored since the last call."""
        self._wait()
        stored, self._stored = self._stored, []
        return range(stored[0].start, stored[-1].stop) if stored else None

    def close(self) -> None:
        discard(self._native)

    def _wait(self) -> None:
        if not self._unconfirmed:
            return
        try:
            result, message_id = self._receipts.get(timeout=self._client.options.timeout_s)
        except Empty:
            # When a batch is refused, the client silently reconnects and sends it again.
            doubt = f"a max-message-size policy that refuses a batch of up to {_BATCH_BYTES >> 10} KiB looks the same"
            raise self._client.fault(self._partition, f"a write is not confirmed; {doubt}") from None
        if result != _pulsar.Result.Ok:
            raise self._client.fault(self._partition, result.name)
        if message_id.entry_id() >= 0:  # A repeat has no id.
            first = offsets.of_entry(message_id.ledger_id(), message_id.entry_id())
            self._stored.append(range(first, first + offsets.ENTRY))
        self._unconfirmed = 0


class TopicWriter:
    """The producers for all of a topic's partitions. Hold `lock` to use it.

    After an error it must be closed, and a new one asks the broker how far it got.
    """

    def __init__(self, client: PulsarClient, writer: str | None) -> None:
        self.lock = threading.Lock()
        self.epoch = 0
        self.locked_partition: str | None = None
        self._client, self._writer = client, writer
        self._producers: dict[str, PulsarProducer] = {}
        self._writes = 0

    @property
    def is_open(self) -> bool:
        return bool(self._producers)

    def write(
        self, partitions: Sequence[str], messages: Messages, shard: int | None, stamp: ProducerSequence | None
    ) -> dict[int, range]:
        for partition in partitions:
            if partition not in self._producers:
                self._producers[partition] = PulsarProducer(self._client, partition, self._writer)
        producers = [self._producers[partition] for partition in partitions]
        count = len(partitions) if stamp is None else _count_when_begun(producers, stamp)
        if count is None:
            return {}
        self._writes += 1
        keyless = (self._writes if stamp is None else stamp.sequence) % count
        parts = {shard: messages} if shard is not None else _route(messages, count, keyless)
        for number, batches in enumerate(zip_longest(*map(_batches, parts.values()))):
            sequence_id = None if stamp is None else _sequence_id(stamp, number, count)
            for target, batch in zip(parts, batches, strict=True):
                if batch is not None:
                    producers[target].last_sequence_id = max(producers[target].last_sequence_id, sequence_id or 0)
                    producers[target].send(batch, sequence_id)
        return {target: stored for target in parts if (stored := producers[target].finish())}

    def close(self) -> None:
        while self._producers:
            self._producers.popitem()[1].close()


class JobLocks:
    """Locks that keep a second copy of a job out.

    Each is a producer named after the job: Pulsar allows one for each name.
    """

    def __init__(self, client: PulsarClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._held: dict[tuple[str, str], Any] = {}

    def hold(self, partition: str, writer: str) -> None:
        job = job_of(writer)
        with self._lock:
            if (held := self._held.get((partition, job))) is not None and held.is_connected():
                return
            if held is not None:
                discard(self._held.pop((partition, job)))
            self._held[partition, job] = _open(self._client, partition, f"rsqldb-lock-{job}", writer)

    def release(self, partition: str, writer: str) -> None:
        with self._lock:
            if (held := self._held.pop((partition, job_of(writer)), None)) is not None:
                discard(held)


def job_of(writer: str) -> str:
    return writer.rpartition("/")[0] or writer


def _open(client: PulsarClient, partition: str, name: str | None, writer: str | None) -> Any:
    deadline = None
    while True:
        try:
            return client.producer(partition, name)
        except _pulsar.ProducerBusy:
            if writer is None:
                raise
            deadline = deadline or time.monotonic() + _BUSY_WAIT_S  # From its first answer, however long that took.
            if time.monotonic() > deadline:
                raise FencedError(
                    f"another copy of this job is writing to '{partition}' on Pulsar at {client.options.service_url} "
                    f"as producer '{name}', or the topic admits no further producer; this copy writes nothing"
                ) from None
            time.sleep(0.1)


def _count_when_begun(producers: Sequence[PulsarProducer], stamp: ProducerSequence) -> int | None:
    """The number of partitions that the write is split over; for a repeat, the original number. None if it is done."""
    last_id = max(producer.last_sequence_id for producer in producers)
    last_sequence = last_id >> (_BATCH_BITS + _COUNT_BITS)
    if stamp.sequence == last_sequence:
        return len(producers) - (len(producers) - last_id) % (1 << _COUNT_BITS)
    return len(producers) if stamp.sequence > last_sequence else None


def _sequence_id(stamp: ProducerSequence, number: int, count: int) -> int:
    if number >> _BATCH_BITS:
        raise SettingError(f"one write to a partition of Pulsar can have at most {1 << _BATCH_BITS:,} batches")
    return (stamp.sequence << _BATCH_BITS | number) << _COUNT_BITS | count % (1 << _COUNT_BITS)


def _route(messages: Messages, count: int, keyless: int) -> dict[int, Messages]:
    is_keyed = messages.keys is not None and count > 1
    return split(messages, partitions_of(messages.keys, count) if messages.keys and is_keyed else None, keyless)


def _batches(messages: Messages) -> Iterator[Messages]:
    ends, start = messages.byte_offsets(), 0
    while start < len(messages):
        fitting = int(ends.searchsorted(ends[start] + _BATCH_BYTES, "right")) - 1
        stop = min(max(fitting, start + 1), start + _BATCH_MESSAGES)
        yield messages.slice(start, stop)
        start = stop
