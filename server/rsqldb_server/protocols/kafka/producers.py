"""Idempotent producers: a batch that is sent again is stored once, also after a crash.

A shard stores each producer's epoch and sequence together with its batch, as a stamp.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from rsqldb_server.protocols.kafka.codec.batches import BatchProducer, KafkaBatch
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.store import Topic

MAX_PRODUCERS = 1000  # That a shard remembers. Each run of a client is a new one.
_MAX_IN_FLIGHT = 5  # Batches of one producer for one partition, by the protocol.
_WRAP = 1 << 31
_EPOCH_STRIDE = 1 << 47
_PREFIX = "kafka-"

Recent: TypeAlias = OrderedDict[str, deque[tuple[BatchProducer, int]]]
"""By writer, the one that wrote last at the end: its latest batches in a shard, with their first offsets."""


class StoredBatch(NamedTuple):
    """The range of sequences of a producer's epoch that a shard has. They keep counting where Kafka's wrap around."""

    epoch: int
    start: int
    end: int

    @staticmethod
    def of(stamp: ProducerSequence) -> StoredBatch:
        return StoredBatch(*divmod(stamp.epoch, _WRAP), stamp.sequence % _EPOCH_STRIDE)

    def stamp(self, writer: str) -> ProducerSequence:
        """Both of its numbers may only rise, while sequences start again with each epoch."""
        return ProducerSequence(writer, self.epoch * _WRAP + self.start, self.epoch * _EPOCH_STRIDE + self.end)


class Producers:
    """The state of idempotent producers.

    Only the group committer's thread uses it, so a check and its write are atomic.
    """

    def __init__(self, store: DatabaseStore) -> None:
        self._store = store
        self._by_topic_id: dict[str, dict[int, Recent]] = {}

    def append(self, topic: Topic, shard: int, batches: Sequence[KafkaBatch], messages: Messages) -> list[int]:
        """The messages of batches that each `follows` the one before, without a flush. Gives each one's first offset.

        Several are refused, with nothing stored, unless all of them are new and due.
        """
        producer, lengths = batches[0].producer, [batch.body.length for batch in batches[:-1]]
        if producer.id < 0:
            written = self._store.write(topic.name, messages, shard=shard, flush=False)
            return list(accumulate(lengths, initial=written[shard].start))
        if producer.epoch < 0 or producer.first_sequence < 0:
            raise RefusedError(Code.INVALID_RECORD, "a batch with a producer ID needs an epoch and a sequence")
        recent, writer = self._recent(topic, shard), f"{_PREFIX}{producer.id}"
        last = self._store.last_stamp(topic.name, shard, writer)
        stored = _after(last and StoredBatch.of(last), producer, len(messages))
        if stored is None:
            for sent, offset in recent.get(writer, ()):
                if sent == producer and len(batches) == 1:
                    return [offset]
            raise RefusedError(Code.DUPLICATE_SEQUENCE_NUMBER)  # To clients, a success without an offset.
        if last is None:
            self._make_room(topic, shard, recent)
        written = self._store.write(topic.name, messages, shard=shard, stamp=stored.stamp(writer), flush=False)
        offsets = list(accumulate(lengths, initial=written[shard].start))
        latest = recent.setdefault(writer, deque(maxlen=_MAX_IN_FLIGHT))
        latest.extend(zip([batch.producer for batch in batches], offsets, strict=True))
        recent.move_to_end(writer)
        return offsets

    def _recent(self, topic: Topic, shard: int) -> Recent:
        if topic.id not in self._by_topic_id:
            self._by_topic_id = {other.id: self._by_topic_id.get(other.id, {}) for other in self._store.topics()}
        return self._by_topic_id.setdefault(topic.id, {}).setdefault(shard, OrderedDict())

    def _make_room(self, topic: Topic, shard: int, recent: Recent) -> None:
        """Forgets the tenth of the producers that have been silent for longest."""
        writers = [writer for writer in self._store.writers(topic.name, shard) if writer.startswith(_PREFIX)]
        if len(writers) >= MAX_PRODUCERS:
            oldest_first = [*(writer for writer in writers if writer not in recent), *recent]
            silent = oldest_first[: len(writers) - MAX_PRODUCERS * 9 // 10]
            self._store.forget_writers(topic.name, shard, silent)
            for writer in silent:
                recent.pop(writer, None)


def follows(batch: KafkaBatch, before: KafkaBatch) -> bool:
    """Whether storing the two as one comes to the same as storing one after the other."""
    producer_id, epoch, first = before.producer
    if producer_id < 0:
        return batch.producer.id < 0
    return batch.producer == (producer_id, epoch, (first + before.body.length) % _WRAP)


def _after(stored: StoredBatch | None, producer: BatchProducer, count: int) -> StoredBatch | None:
    """What the shard has with this batch, or None if it has the batch already."""
    _, epoch, first = producer
    # Like Kafka, take any sequence from an unknown producer: it may have been forgotten, or its topic made anew.
    if stored is None or (epoch > stored.epoch and first == 0):
        return StoredBatch(epoch, first, first + count)
    if epoch < stored.epoch:
        raise RefusedError(Code.INVALID_PRODUCER_EPOCH, f"epoch {stored.epoch} has replaced {epoch}")
    behind = (stored.end - first) % _WRAP
    if epoch == stored.epoch and behind == 0:
        return stored._replace(end=stored.end + count)
    if epoch == stored.epoch and count <= behind <= min(stored.end - stored.start, _WRAP // 2):
        return None
    raise RefusedError(Code.OUT_OF_ORDER_SEQUENCE_NUMBER, f"sequence {stored.end % _WRAP} is due, not {first}")
