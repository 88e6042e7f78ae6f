"""Produce and InitProducerId."""

import secrets
from collections.abc import Callable

from rsqldb_server.rights import Right
from rsqldb_server.wire.kafka import batches
from rsqldb_server.wire.kafka.call import Call
from rsqldb_server.wire.kafka.codes import Code, RefusedError, fault
from rsqldb_server.wire.kafka.compression import Unpacker
from rsqldb_server.wire.kafka.frames import Fields, Reply
from rsqldb_storage.errors import Error
from rsqldb_storage.messages import Messages
from rsqldb_storage.store import Topic

NO_TRANSACTIONS = "this server has no Kafka transactions: leave out transactional.id"
_UNPACKED_FRAMES = 4  # A request may unpack to this many times the limit for a frame.
_FIRST_TIME_MS, _LAST_TIME_MS = -62_135_596_800_000, 253_402_300_799_999  # The years 1 to 9999, which SQL has.


class Production:
    """One Produce request."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._unpacker = Unpacker(_UNPACKED_FRAMES * call.broker.port.settings.max_frame_bytes)
        self.topics = [call.rights.stored(topic.name) for topic in call.body.topic_data]
        parts = (part for topic in call.body.topic_data for part in topic.partition_data)
        self.is_compressed = any(batches.is_compressed(part.records or b"") for part in parts)

    def store(self) -> Reply:
        """On the gatherer's thread, which flushes afterwards."""
        return self._reply(self._append)

    def failure(self, error: Error) -> Reply:
        return self._reply(lambda *_: fault(error))

    def _reply(self, outcome: Callable[[str, Fields], Reply]) -> Reply:
        responses = [
            {
                "name": topic.name,
                "partition_responses": [
                    {"index": part.index, "base_offset": -1, **outcome(topic.name, part)}
                    for part in topic.partition_data
                ],
            }
            for topic in self._call.body.topic_data
        ]
        return {"responses": responses}

    def _append(self, name: str, part: Fields) -> Reply:
        call = self._call
        try:
            if call.body.acks not in (0, 1, -1):
                raise RefusedError(Code.INVALID_REQUIRED_ACKS)
            topic = call.topic(name, Right.WRITE, part.index)
            messages, producer = batches.decode(part.records or b"", self._unpacker, call.store.clock())
            _check(messages, name, topic)
            offset = call.broker.producers.append(topic, part.index, messages, producer)
            return {"base_offset": offset, "log_start_offset": call.store.bounds(topic.name, part.index).first_offset}
        except Error as error:
            return fault(error, bad_setting=Code.MESSAGE_TOO_LARGE)


def _check(messages: Messages, name: str, topic: Topic) -> None:
    if topic.config.compact and (messages.keys is None or messages.keys.missing is not None):
        raise RefusedError(Code.INVALID_RECORD, f"the topic '{name}' is compacted, so each record needs a key")
    assert messages.times is not None
    if messages.times.min() < _FIRST_TIME_MS or messages.times.max() > _LAST_TIME_MS:
        raise RefusedError(Code.INVALID_TIMESTAMP, "a timestamp must be in milliseconds, and in the years 1 to 9999")


def first_fault(reply: Reply) -> str | None:
    parts = (part for topic in reply["responses"] for part in topic["partition_responses"])
    return next((part["error_message"] for part in parts if "error_message" in part), None)


async def init_producer_id(call: Call) -> Reply:
    if call.body.transactional_id is not None:
        raise RefusedError(Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, NO_TRANSACTIONS)
    return {"producer_id": secrets.randbits(63), "producer_epoch": 0}  # Random, so that no counter has to be stored.
