"""Produce and InitProducerId."""

import secrets
from collections import deque

from rsqldb_server.auth import Right
from rsqldb_server.protocols.kafka.call import BrokerState, KafkaCall
from rsqldb_server.protocols.kafka.codec import batches
from rsqldb_server.protocols.kafka.codec.codes import Code, RefusedError, fault
from rsqldb_server.protocols.kafka.codec.compression import Unpacker
from rsqldb_server.protocols.kafka.codec.frames import Reply
from rsqldb_server.protocols.kafka.handlers.appending import BatchAppender, PartitionResult
from rsqldb_storage.errors import Error

NO_TRANSACTIONS = "this server has no Kafka transactions: leave out transactional.id"
_UNPACKED_FRAMES = 4  # A request may unpack to this many times the limit for a frame.


class PendingProduce:
    """One Produce request."""

    def __init__(self, call: KafkaCall) -> None:
        self._call = call
        self._by_topic = [
            (
                topic.name,
                [PartitionResult(topic.name, part.index, part.records or b"") for part in topic.partition_data],
            )
            for topic in call.body.topic_data
        ]
        self._sent = [sent for _, parts in self._by_topic for sent in parts]
        self.topics = [call.rights.stored(name) for name, _ in self._by_topic]
        self.is_compressed = any(batches.is_compressed(sent.records) for sent in self._sent)
        self.is_taken = False

    def add_to(self, appender: BatchAppender) -> None:
        call, self.is_taken = self._call, True
        unpacker = Unpacker(_UNPACKED_FRAMES * call.broker.port.settings.max_frame_bytes)
        for sent in self._sent:
            try:
                if call.body.acks not in (0, 1, -1):
                    raise RefusedError(Code.INVALID_REQUIRED_ACKS)
                topic, batch = call.topic(sent.topic, Right.WRITE, sent.shard), batches.unpack(sent.records, unpacker)
            except Error as error:
                sent.refuse(error)
            else:
                appender.add(topic, sent, batch)

    def fail(self, error: Error) -> None:
        for sent in self._sent:
            sent.outcome = fault(error)

    def reply(self) -> Reply:
        responses = [
            {"name": name, "partition_responses": [{"index": s.shard, "base_offset": -1, **s.outcome} for s in parts]}
            for name, parts in self._by_topic
        ]
        return {"responses": responses}

    def first_error(self) -> str | None:
        return next((sent.outcome["error_message"] for sent in self._sent if "error_message" in sent.outcome), None)


class Backlog:
    """A connection's produce requests that wait for the group committer. The first to get its turn stores them all.

    Each of the others is still answered in its own turn, and so after a flush of its own topics.
    """

    def __init__(self, broker: BrokerState) -> None:
        self._broker = broker
        self._waiting: deque[PendingProduce] = deque()

    def add(self, produce: PendingProduce) -> None:
        self._waiting.append(produce)

    def store(self, produce: PendingProduce) -> None:
        """On the group committer's thread, which flushes afterwards."""
        if not produce.is_taken:
            appender = BatchAppender(self._broker)
            for _ in range(len(self._waiting)):
                self._waiting.popleft().add_to(appender)
            appender.store()


async def init_producer_id(call: KafkaCall) -> Reply:
    if call.body.transactional_id is not None:
        raise RefusedError(Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, NO_TRANSACTIONS)
    return {"producer_id": secrets.randbits(63), "producer_epoch": 0}  # Random, so that no counter has to be stored.
