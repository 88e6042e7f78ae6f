"""Pulls, which is also how push consumers get their messages. One that finds nothing waits for a write."""

from contextlib import ExitStack
from functools import partial

from rsqldb_server.auth import Right
from rsqldb_server.protocols.rocketmq import mapping
from rsqldb_server.protocols.rocketmq.calls import RemotingCall
from rsqldb_server.protocols.rocketmq.client_registry import RegisteredClient
from rsqldb_server.protocols.rocketmq.handlers import members, offsets
from rsqldb_storage.codecs.rocketmq.codes import PULL_COMMITS, PULL_HAS_SUBSCRIPTION, PULL_WAITS, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.errors import ExpiredError

_MAX_MESSAGES, _MAX_BYTES = 4096, 1 << 20
_LONGEST_WAIT_S = 60
_MAX_TAGS = 256  # Each takes a pass over what is read.


async def pull(call: RemotingCall) -> Command:
    request, loop = call.request, call.peer.port.loop
    group, topic, shard = call.group(), call.topic(Right.READ), request.integer("queueId")
    members.check_filter_kind(request.fields.get("expressionType"))
    flags, offset = request.integer("sysFlag"), request.integer("queueOffset")
    member = call.peer.registry.member(group, call.peer)
    tags = _tags(request.fields.get("subscription") if flags & PULL_HAS_SUBSCRIPTION else _filter(call, member, topic))
    if flags & PULL_COMMITS:
        offsets.commit_in_passing(call, group, topic, shard)
    wait_s = min(request.integer("suspendTimeoutMillis", 0) / 1000, _LONGEST_WAIT_S) if flags & PULL_WAITS else 0
    deadline_s = loop.time() + wait_s
    with ExitStack() as stack:
        poll = stack.enter_context(call.peer.port.arrivals([topic]))
        if member:
            member.polls.add(poll)
            stack.callback(member.polls.discard, poll)
        while True:
            if (moved_to := offsets.take_move(call, group, topic, shard)) not in (None, offset):
                return await call.peer.read(partial(_moved, call, topic, shard, moved_to))
            reply = await call.peer.read(partial(_read, call, topic, shard, offset, tags))
            left_s = deadline_s - loop.time()
            if reply.code != ResponseCode.PULL_NOT_FOUND or left_s <= 0 or not await poll.wait(left_s):
                return reply


def _filter(call: RemotingCall, member: RegisteredClient | None, topic: str) -> str | None:
    """Clients filter by tag again, so until a heartbeat has brought the present filter, they can be sent everything."""
    version, text = member.tags.get(topic, (0, None)) if member else (0, None)
    return text if version >= call.request.integer("subVersion", 0) else None


def _tags(text: str | None) -> str | None:
    """RocketMQ allows more in a filter than the store does. What is odd, or long, is left to the client."""
    tags = [tag.strip() for tag in (text or "").split("||", _MAX_TAGS - 1) if tag.strip()]
    return None if any(tag == "*" or "|" in tag for tag in tags) else "||".join(tags) or None


def _read(call: RemotingCall, topic: str, shard: int, offset: int, tags: str | None) -> Command:
    first_offset, next_offset = bounds = offsets.bounds(call, topic, shard)
    if offset == next_offset:
        return _reply(call, ResponseCode.PULL_NOT_FOUND, offset, bounds)
    if offset < first_offset:
        return _reply(call, ResponseCode.PULL_OFFSET_MOVED, first_offset, bounds)
    if offset > next_offset:  # The topic was made anew, or lost its unflushed end. Going to the end would skip some.
        committed = {} if first_offset == next_offset else call.store.committed_offsets(topic, shard)
        offset = min(max(committed.get(call.group(), 0), first_offset), next_offset)
        return _reply(call, ResponseCode.PULL_OFFSET_MOVED, offset, bounds)
    max_messages = min(max(call.request.integer("maxMsgNums"), 1), _MAX_MESSAGES)
    max_bytes = min(call.request.integer("maxMsgBytes", 0) % 2**63 or _MAX_BYTES, _MAX_BYTES)
    try:
        messages, offset = call.store.read(
            topic, shard, offset, max_messages=max_messages, max_bytes=max_bytes, end_offset=next_offset, tags=tags
        )
    except ExpiredError as expired:
        return _reply(call, ResponseCode.PULL_OFFSET_MOVED, expired.first_offset, bounds)
    if not len(messages):
        return _reply(call, ResponseCode.PULL_RETRY_IMMEDIATELY, offset, bounds)
    name, address = call.request.text("topic"), call.peer.packed_address
    body = mapping.encode(name, call.store.topic(topic), shard, messages, address)
    return _reply(call, ResponseCode.SUCCESS, offset, bounds, body)


def _moved(call: RemotingCall, topic: str, shard: int, offset: int) -> Command:
    return _reply(call, ResponseCode.PULL_OFFSET_MOVED, offset, offsets.bounds(call, topic, shard))


def _reply(call: RemotingCall, code: ResponseCode, offset: int, bounds: tuple[int, int], body: bytes = b"") -> Command:
    fields = {"suggestWhichBrokerId": 0, "nextBeginOffset": offset, "minOffset": bounds[0], "maxOffset": bounds[1]}
    return call.request.reply(code, fields, body)
