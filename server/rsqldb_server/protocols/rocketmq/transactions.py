"""Transactional messages: ending a transaction, and checking back. A client's two numbers are the halves of our id."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rsqldb_server.auth import Right
from rsqldb_server.protocols.rocketmq import mapping
from rsqldb_server.protocols.rocketmq.routes import BROKER
from rsqldb_server.protocols.rocketmq.scope import RemotingError
from rsqldb_storage.codecs.rocketmq import ids
from rsqldb_storage.codecs.rocketmq.codes import TRANSACTION_COMMIT, TRANSACTION_ROLLBACK, RequestCode, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.messages import Messages, Values
from rsqldb_storage.messaging.pending import HalfMessages, ProducerUnreachableError

if TYPE_CHECKING:
    from rsqldb_server.protocols.rocketmq.calls import RemotingCall
    from rsqldb_server.protocols.rocketmq.client_registry import RegisteredClient
    from rsqldb_server.protocols.rocketmq.connection import RemotingConnection

MARK = "TRAN_MSG"
_GROUP = "PGROUP"
_MAX_CHECKS = 15 + 1  # An answer comes after its check has been counted, so the last is one to spare.


def prepare(call: RemotingCall, topic: str, shard: int, messages: Messages, found: Mapping[str, str]) -> None:
    producer = call.peer.registry.add_producer(call, found.get(_GROUP) or call.request.text("a"))
    immunity_s = found.get("CHECK_IMMUNITY_TIME_IN_SECONDS", "")
    interval_s = call.peer.port.settings.rocketmq_check_interval_s
    if immunity_s.isdecimal() and len(immunity_s) < 10:
        interval_s = max(interval_s, int(immunity_s))

    def keep() -> Command:
        transaction = call.store.pending.prepare(
            topic,
            messages,
            producer,
            shard=shard,
            check_interval_ms=round(1000 * interval_s),
            max_checks=_MAX_CHECKS,
            caller_flushes=True,
        )
        position, offset = _numbers(transaction)
        message_id = ids.message_id(call.peer.packed_address, position)
        unique_key = found.get(mapping.UNIQUE_KEY)
        return call.success(msgId=message_id, queueId=shard, queueOffset=offset, transactionId=unique_key)

    call.in_turn(keep, [topic], messages.size_bytes)


def end(call: RemotingCall) -> None:
    request, pending = call.request, call.store.pending
    numbers = request.integer("commitLogOffset"), request.integer("tranStateTableOffset")
    transaction = "".join(f"{number % 2**64:016x}" for number in numbers)
    verdict = request.integer("commitOrRollback")

    def decide() -> Command:
        producer, topic = pending.owner(transaction)
        if producer != call.scope.stored(request.text("producerGroup")) or not call.scope.may(Right.WRITE, topic):
            raise RemotingError(
                ResponseCode.NO_PERMISSION, "the transaction is another producer group's, or another user's"
            )
        if verdict == TRANSACTION_COMMIT:
            pending.commit(transaction)
        elif verdict == TRANSACTION_ROLLBACK:
            pending.rollback(transaction)
        return call.success()

    call.in_turn(decide)


def check(producers: Mapping[RemotingConnection, RegisteredClient], half: HalfMessages) -> None:
    """On the store's thread. The answer comes later, as a request to `end`."""
    able = [one for one in list(producers.values()) if one.scope.may(Right.WRITE, half.topic) and one.peer.is_writable]
    if not able:
        raise ProducerUnreachableError
    producer, first = random.choice(able), half.messages.slice(0, 1)
    peer, (position, offset) = producer.peer, _numbers(half.transaction_id)
    # A client finds its producer by this property, and names differ with where the namespace was set.
    headers = mapping.headers_of(first.headers[0] if first.headers else None) | {_GROUP: producer.group_name}
    note = mapping.ExtraProperties.of(headers, now_ms := peer.port.store.clock())
    packed = Values.from_list([mapping.with_note(headers, note)])
    first = replace(first, headers=packed, times=np.array([now_ms]), offsets=np.zeros(1, np.int64))
    name, unique_key = producer.scope.shown_topic(half.topic), headers.get(mapping.UNIQUE_KEY)
    fields = {
        "topic": name,
        "bname": BROKER,
        "commitLogOffset": position,
        "tranStateTableOffset": offset,
        "msgId": unique_key,
        "transactionId": unique_key,
        "offsetMsgId": ids.message_id(peer.packed_address, position),
    }
    body = mapping.encode_at(name, 0, first, peer.packed_address, position)
    peer.port.loop.call_soon_threadsafe(peer.tell, RequestCode.CHECK_TRANSACTION_STATE, fields, body)


def undecided_topic(topic: str) -> str:
    """Not named after the producer's group, which a client chooses freely: it could then write where it may not."""
    return f"{topic[:245]}-undecided"


def _numbers(transaction: str) -> list[int]:
    return [int.from_bytes(bytes.fromhex(half), "big", signed=True) for half in (transaction[:16], transaction[16:])]
