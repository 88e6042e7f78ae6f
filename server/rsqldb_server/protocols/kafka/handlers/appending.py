"""Stores a connection's record batches together: one decode for each topic, and one write for each partition.

If a joint write is refused, its batches are tried again one by one, so each gets the result that it would get alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rsqldb_server.protocols.kafka.call import BrokerState
from rsqldb_server.protocols.kafka.codec import batches
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError, fault
from rsqldb_server.protocols.kafka.codec.frames import Reply
from rsqldb_server.protocols.kafka.producers import follows
from rsqldb_storage.errors import Error, SettingError
from rsqldb_storage.messages import Messages
from rsqldb_storage.store import Topic

JOIN_BYTES = 1 << 20  # Joining more would save no time, and hold more of what was unpacked.
_FIRST_TIME_MS, _LAST_TIME_MS = -62_135_596_800_000, 253_402_300_799_999  # The years 1 to 9999, which SQL has.


@dataclass(slots=True)
class PartitionResult:
    """A produce request's batch for one partition, and its result."""

    topic: str  # As the client writes it.
    shard: int
    records: bytes
    outcome: Reply = field(default_factory=lambda: {"error_code": Code.UNKNOWN_SERVER_ERROR})

    def refuse(self, error: Error) -> None:
        self.outcome = fault(error, bad_setting=Code.MESSAGE_TOO_LARGE)


_Entry = tuple[PartitionResult, batches.KafkaBatch]


class BatchAppender:
    """Appends batches, on the group committer's thread. Each has its result after `store` at the latest."""

    def __init__(self, broker: BrokerState) -> None:
        self._producers, self._store = broker.producers, broker.port.store
        self._by_topic_id: dict[str, tuple[Topic, list[_Entry]]] = {}
        self._size_bytes = 0

    def add(self, topic: Topic, sent: PartitionResult, batch: batches.KafkaBatch) -> None:
        self._by_topic_id.setdefault(topic.id, (topic, []))[1].append((sent, batch))
        self._size_bytes += len(batch.body.records)
        if self._size_bytes >= JOIN_BYTES:
            self.store()

    def store(self) -> None:
        waiting, self._by_topic_id, self._size_bytes = self._by_topic_id, {}, 0
        for topic, entries in waiting.values():
            self._decode(topic, sorted(entries, key=lambda entry: entry[0].shard))

    def _decode(self, topic: Topic, entries: list[_Entry]) -> None:
        try:
            messages = batches.decode([batch for _, batch in entries], self._store.clock())
            _check(messages, entries[0][0].topic, topic)
        except Error as error:
            if len(entries) == 1:
                entries[0][0].refuse(error)
            else:
                for entry in entries:
                    self._decode(topic, [entry])
            return
        self._append_each(topic, list(_runs(entries)), messages)

    def _append_each(self, topic: Topic, runs: list[list[_Entry]], messages: Messages) -> None:
        stop = 0
        for run in runs:
            start, stop = stop, stop + sum(batch.body.length for _, batch in run)
            self._append(topic, run, messages.slice(start, stop))

    def _append(self, topic: Topic, run: list[_Entry], messages: Messages) -> None:
        shard = run[0][0].shard
        try:
            first_offset = self._store.first_offset(topic.name, shard)
            offsets = self._producers.append(topic, shard, [batch for _, batch in run], messages)
        except Error as error:
            if len(run) > 1 and isinstance(error, RefusedError | SettingError):  # Nothing was stored.
                self._append_each(topic, [[entry] for entry in run], messages)
            else:
                for sent, _ in run:
                    sent.refuse(error)
            return
        for (sent, _), offset in zip(run, offsets, strict=True):
            sent.outcome = {"base_offset": offset, "log_start_offset": first_offset}


def _runs(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Groups neighbouring batches that one write can store."""
    run = entries[:1]
    for sent, batch in entries[1:]:
        if sent.shard != run[-1][0].shard or not follows(batch, run[-1][1]):
            yield run
            run = []
        run.append((sent, batch))
    yield run


def _check(messages: Messages, name: str, topic: Topic) -> None:
    if topic.config.compact and (messages.keys is None or messages.keys.missing is not None):
        raise RefusedError(Code.INVALID_RECORD, f"the topic '{name}' is compacted, so each record needs a key")
    assert messages.times is not None
    if messages.times.min() < _FIRST_TIME_MS or messages.times.max() > _LAST_TIME_MS:
        raise RefusedError(Code.INVALID_TIMESTAMP, "a timestamp must be in milliseconds, and in the years 1 to 9999")
