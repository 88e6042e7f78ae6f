"""Finding messages by ID and by key."""

from collections.abc import Iterator
from itertools import chain

from rsqldb_server.auth import Right
from rsqldb_server.protocols.rocketmq import mapping, positions
from rsqldb_server.protocols.rocketmq.calls import RemotingCall
from rsqldb_server.protocols.rocketmq.scope import RemotingError
from rsqldb_storage.codecs.rocketmq.codes import ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.lookup import Found
from rsqldb_storage.messages import Messages

_MAX_MESSAGES, _MAX_BYTES = 64, 8 << 20
_MAX_SEARCHED = 4096


def at_position(call: RemotingCall, position: int, named: list[str]) -> Found:
    others = (topic.name for topic in call.store.topics())
    for topic, shard, offset in positions.meanings(call.store, position, chain(named, others)):
        first_offset, next_offset = call.store.bounds(topic.name, shard)
        if call.scope.may(Right.READ, topic.name) and first_offset <= offset < next_offset:
            messages = call.store.read(topic.name, shard, offset, end_offset=offset + 1).messages
            if len(messages):
                return Found(topic, shard, messages)
    raise RemotingError(ResponseCode.NO_MESSAGE, "no topic that this user may read has a message with that ID")


def by_id(call: RemotingCall) -> Command:
    named = call.scope.stored_topic(call.request.fields.get("topic", ""))
    found = at_position(call, call.request.integer("offset"), [named])
    name = call.request.text("topic") if found.topic.name == named else call.scope.shown_topic(found.topic.name)
    return call.request.reply(body=mapping.encode(name, *found, call.peer.packed_address))


def by_key(call: RemotingCall) -> Command:
    """The latest first."""
    request, topic = call.request, call.store.topic(call.topic(Right.READ))
    count = min(max(request.integer("maxNum"), 1), _MAX_MESSAGES)
    latest: list[tuple[int, bytes]] = []
    for shard in range(topic.config.shards):
        for time_ms, one in _matches(call, topic.name, shard, count):
            latest.append((time_ms, mapping.encode(request.text("topic"), topic, shard, one, call.peer.packed_address)))
        latest = sorted(latest, key=lambda found: -found[0])[:count]
        while len(latest) > 1 and sum(len(encoded) for _, encoded in latest) > _MAX_BYTES:
            latest.pop()
    fields = {"indexLastUpdateTimestamp": call.store.clock(), "indexLastUpdatePhyoffset": 0}
    if not latest:
        return request.reply(ResponseCode.QUERY_NOT_FOUND, fields, remark="no message of that time has that key")
    return request.reply(ResponseCode.SUCCESS, fields, b"".join(encoded for _, encoded in latest))


def _matches(call: RemotingCall, topic: str, shard: int, count: int) -> Iterator[tuple[int, Messages]]:
    key = call.request.text("key").encode()
    begin_ms, end_ms = call.request.integer("beginTimestamp"), call.request.integer("endTimestamp")
    for searched in (count, _MAX_SEARCHED):  # Further back only if the latest are too late.
        messages = call.store.read_by_key(topic, shard, key, max_messages=searched)
        times = [] if messages.times is None else messages.times.tolist()
        if len(times) < searched or max(times) <= end_ms:
            break
    rows = [row for row, time_ms in enumerate(times) if begin_ms <= time_ms <= end_ms]
    return ((times[row], messages.slice(row, row + 1)) for row in reversed(rows[-count:]))
