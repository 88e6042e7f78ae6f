"""A request's namespace and rights: what its names mean in the store, and what it may do with them."""

import re

from rsqldb_server.auth import NAMESPACE_MARK, Right, Rights
from rsqldb_storage.codecs.rocketmq.codes import ResponseCode
from rsqldb_storage.errors import Error
from rsqldb_storage.settings import check_name

RETRY, DEAD_LETTERS = "%RETRY%", "%DLQ%"
TRACES = "RMQ_SYS_TRACE_TOPIC"
_STORED_GROUP_TOPIC = re.compile(f"([^%]+%)?({RETRY}|{DEAD_LETTERS})(.+)", re.DOTALL)
_VERBS = {Right.READ: "read", Right.WRITE: "write to", Right.MANAGE: "manage"}


class RemotingError(Error):
    """An error that is sent as a response code. The connection stays open."""

    def __init__(self, code: ResponseCode, text: str) -> None:
        super().__init__(text)
        self.code = code


def topic_of_group(kind: str, group: str) -> str:
    """Clients put the namespace after the kind. The store has it first, as for any other topic."""
    namespace, mark, name = group.partition(NAMESPACE_MARK)
    return f"{namespace}{mark}{kind}{name}" if namespace and name else kind + group


def group_of_topic(topic: str) -> tuple[str, str] | None:
    """The reverse: the kind and the group, if it is a group's own topic."""
    parts = _STORED_GROUP_TOPIC.fullmatch(topic) if "%" in topic else None
    return parts and (parts[2], (parts[1] or "") + parts[3])


class RequestScope:
    """One client's namespace and rights.

    `topic` and `group` take a client's name and give the stored one. All else takes stored names.
    """

    def __init__(self, rights: Rights, namespace: str) -> None:
        self.rights = rights
        self._prefix = rights.stored(namespace + NAMESPACE_MARK if namespace else "")
        self._last_allowed: tuple[str, Right | None, str] | None = None  # A producer asks the same with each message.

    def topic(self, name: str, right: Right | None) -> str:
        """With None, any right will do."""
        if (last := self._last_allowed) and last[0] == name and last[1] is right:
            return last[2]
        topic = self.stored_topic(name)
        if not self.may(right, topic):
            raise self._denial(f"{'see' if right is None else _VERBS[right]} the topic '{name}'")
        self._last_allowed = name, right, topic
        return topic

    def group(self, name: str) -> str:
        check_name("group", name)
        if not self.rights.may_use_group(group := self.stored(name)):
            raise self._denial(f"use the group '{name}'")
        return group

    def stored(self, name: str) -> str:
        return name if name.startswith(self._prefix) else self._prefix + name

    def stored_topic(self, name: str) -> str:
        for kind in (RETRY, DEAD_LETTERS):
            if name.startswith(kind):
                return topic_of_group(kind, self.stored(name.removeprefix(kind)))
        return self.stored(name)

    def may(self, right: Right | None, topic: str) -> bool:
        """A user who may use a group may read and write its retry and dead-letter topics."""
        own = group_of_topic(topic)
        if not (topic.startswith(self.rights.prefix) and (own[1] if own else topic).startswith(self._prefix)):
            return False
        if self.rights.sees(topic) if right is None else self.rights.may(right, topic):
            return True
        return own is not None and right is not Right.MANAGE and self.rights.may_use_group(own[1])

    def sees_group(self, group: str) -> bool:
        return group.startswith(self._prefix) and self.rights.may_use_group(group)

    def shown(self, group: str) -> str:
        return group.removeprefix(self._prefix)

    def shown_topic(self, topic: str) -> str:
        own = group_of_topic(topic)
        return own[0] + self.shown(own[1]) if own else self.shown(topic)

    def _denial(self, what: str) -> RemotingError:
        who = f"the user '{self.rights.name}'" if self.rights.name else "a client"
        return RemotingError(ResponseCode.NO_PERMISSION, f"{who} may not {what}")
