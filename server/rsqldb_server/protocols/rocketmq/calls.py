"""The context of one RocketMQ request."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from rsqldb_server.auth import NAMESPACE_MARK, Right
from rsqldb_server.errors import log
from rsqldb_server.protocols.rocketmq.scope import RETRY, TRACES, RemotingError, RequestScope, group_of_topic
from rsqldb_storage.codecs.rocketmq import bodies, frames
from rsqldb_storage.codecs.rocketmq.codes import MalformedError, ResponseCode
from rsqldb_storage.codecs.rocketmq.frames import Command
from rsqldb_storage.errors import Error, SettingError, UnavailableError, UnknownTopicError

if TYPE_CHECKING:
    from rsqldb_server.protocols.rocketmq.connection import RemotingConnection

Model = TypeVar("Model", bound=BaseModel)

_MAX_JSON_BYTES = 1 << 20  # It is read on the event loop.


class RemotingCall:
    """One request that is being answered. A handler returns its reply, or None if it will `answer` later."""

    __slots__ = ("peer", "request", "scope", "store")

    def __init__(self, peer: RemotingConnection, request: Command, scope: RequestScope) -> None:
        self.peer, self.request, self.scope, self.store = peer, request, scope, peer.port.store

    def topic(self, right: Right | None) -> str:
        return self.scope.topic(self.request.text("topic"), right)

    def group(self, field: str = "consumerGroup") -> str:
        return self.scope.group(self.request.text(field))

    def shards(self, topic: str) -> range:
        return range(1 if self.is_still_to_come(topic) else self.store.topic(topic).config.shards)

    def is_still_to_come(self, topic: str) -> bool:
        """Whether it is a retry or trace topic that does not exist yet.

        Clients count on those, so they read as empty.
        """
        if self.store.has_topic(topic):
            return False
        own = group_of_topic(topic)
        return own[0] == RETRY if own else topic.rpartition(NAMESPACE_MARK)[2] == TRACES

    def body(self, model: type[Model]) -> Model:
        if len(self.request.body) > _MAX_JSON_BYTES:
            raise MalformedError(f"the body of this request may have {_MAX_JSON_BYTES} bytes at most")
        try:
            return model.model_validate_json(self.request.body)
        except ValidationError as errors:
            error = errors.errors()[0]
            raise MalformedError(f"the body, at {'.'.join(map(str, error['loc']))!r}: {error['msg']}") from None

    def success(self, **fields: object) -> Command:
        return self.request.reply(ResponseCode.SUCCESS, fields)

    def json(self, body: Mapping[Any, Any]) -> Command:
        return self.request.reply(ResponseCode.SUCCESS, body=bodies.dumps(body))

    def answer(self, outcome: Command | Exception) -> None:
        answer(self.peer, self.request, outcome)

    def in_turn(self, action: Callable[[], Command], topics: Collection[str] = (), size_bytes: int = 0) -> None:
        """Runs an action on the group committer's thread, in arrival order, even if the client leaves.

        It flushes `topics`.
        """
        size_bytes += len(self.request.body) + sum(map(len, self.request.fields.values()))
        self.peer.port.group_committer.run(action, self.answer, topics, size_bytes)


def answer(peer: RemotingConnection, request: Command, outcome: Command | Exception) -> None:
    reply = _refusal(request, outcome) if isinstance(outcome, Exception) else outcome
    if not request.is_one_way:
        peer.send(frames.encode(reply))
    elif reply.code != ResponseCode.SUCCESS:
        log.debug("rocketmq: a one-way request from %s failed: %s", peer.peer[0], reply.remark)


def _refusal(request: Command, fault: Exception) -> Command:
    code, text = ResponseCode.SYSTEM_ERROR, str(fault)
    if isinstance(fault, RemotingError):
        code = fault.code
    elif isinstance(fault, UnknownTopicError):  # Its near miss may be a name that this user must not see.
        code, text = ResponseCode.TOPIC_NOT_EXIST, text.partition("; did you mean")[0]
    elif isinstance(fault, SettingError | MalformedError):
        code = ResponseCode.INVALID_PARAMETER
    elif isinstance(fault, UnavailableError):
        code = ResponseCode.SERVICE_NOT_AVAILABLE
    elif not isinstance(fault, Error):
        log.error("rocketmq: request %d failed", request.code, exc_info=fault)
        text = "the server failed; its log has the cause"
    return request.reply(code, remark=text[:1000])
