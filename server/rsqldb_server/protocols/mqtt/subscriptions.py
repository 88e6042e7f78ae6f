"""Topic filters, and who has subscribed to which."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

from rsqldb_server.auth import NAMESPACE_MARK
from rsqldb_server.protocols.mqtt.memory_quota import LEVEL_BYTES, SUBSCRIPTION_BYTES, TOPIC_BYTES

Owner = TypeVar("Owner")


@dataclass(eq=False)
class MqttSubscription:
    """One session's subscription to one topic filter."""

    pattern: str
    prefix: str
    """That of its owner's namespace, or empty."""
    qos: int
    no_local: bool
    retain_as_published: bool
    identifier: int | None
    since: dict[str, list[int]]
    """By a topic's id, where its shards ended when this was made."""

    @cached_property
    def levels(self) -> list[str]:
        return self.pattern.split("/")

    @property
    def size_bytes(self) -> int:
        return SUBSCRIPTION_BYTES + len(self.pattern) + LEVEL_BYTES * len(self.levels) + TOPIC_BYTES * len(self.since)

    @property
    def fields(self) -> list[object]:
        return [
            self.pattern,
            self.prefix,
            self.qos,
            self.no_local,
            self.retain_as_published,
            self.identifier,
            self.since,
        ]

    def matches(self, name: str, *, or_below: bool = False) -> bool:
        """With `or_below`, whether it may match any name within a topic."""
        if not name.startswith(self.prefix):
            return False
        levels = name.removeprefix(self.prefix).split("/")
        if levels[0].startswith("$") and self.levels[0] != levels[0]:  # [MQTT-4.7.2-1]
            return False
        for wanted, level in zip(self.levels, levels, strict=False):
            if wanted == "#":
                return True
            if wanted not in ("+", level):
                return False
        return len(self.levels) >= len(levels) and (or_below or self.levels[len(levels) :] in ([], ["#"]))

    def was_made_before(self, topic_id: str, shard: int, offset: int) -> bool:
        ends = self.since.get(topic_id, ())
        return shard >= len(ends) or offset >= ends[shard]


class FilterIndex:
    """Which of one session's filters may match within a topic, without trying each on every topic."""

    def __init__(self, subscriptions: Iterable[MqttSubscription]) -> None:
        self._prefix = ""
        self._by_first_level: dict[str, list[MqttSubscription]] = {}
        for each in subscriptions:
            self._prefix = each.prefix
            self._by_first_level.setdefault(each.levels[0], []).append(each)

    def has(self, topic: str) -> bool:
        if not topic.startswith(self._prefix):
            return False
        levels = (topic.removeprefix(self._prefix).partition("/")[0], "+", "#")
        return any(each.matches(topic, or_below=True) for at in levels for each in self._by_first_level.get(at, ()))


@dataclass
class _Node(Generic[Owner]):
    children: dict[str, _Node[Owner]] = field(default_factory=dict)
    subscribed: dict[Owner, MqttSubscription] = field(default_factory=dict)


class Tree(Generic[Owner]):
    """A trie of topic filters. Matching a name costs in proportion to its levels, however many filters there are."""

    def __init__(self) -> None:
        self._root: _Node[Owner] = _Node()
        self._subscribers = lru_cache(1 << 14)(self._find_subscribers)
        """It holds the nodes' own tables: a copy for each name would grow as names times subscribers."""

    @property
    def is_empty(self) -> bool:
        return not self._root.children

    def add(self, owner: Owner, subscription: MqttSubscription) -> None:
        node = self._root
        for level in (subscription.prefix, *subscription.levels):
            node = node.children.setdefault(level, _Node())
        node.subscribed[owner] = subscription
        self._subscribers.cache_clear()

    def remove(self, owner: Owner, subscription: MqttSubscription) -> None:
        levels, path = [subscription.prefix, *subscription.levels], [self._root]
        for level in levels:
            path.append(path[-1].children[level])
        del path[-1].subscribed[owner]
        while levels and not (path[-1].subscribed or path[-1].children):
            path.pop()
            del path[-1].children[levels.pop()]
        self._subscribers.cache_clear()

    def reaches(self, topic: str) -> bool:
        """Whether any filter may match a name within it."""
        return any(self._walk(topic))

    def matching(self, name: str) -> dict[Owner, list[MqttSubscription]]:
        found: dict[Owner, list[MqttSubscription]] = {}
        for subscribed in self._subscribers(name):
            for owner, subscription in subscribed.items():
                found.setdefault(owner, []).append(subscription)
        return found

    def matching_of(self, owner: Owner, name: str) -> list[MqttSubscription]:
        return [subscribed[owner] for subscribed in self._subscribers(name) if owner in subscribed]

    def _find_subscribers(self, name: str) -> list[Mapping[Owner, MqttSubscription]]:
        passed, ends = self._walk(name)
        nodes = (*passed, *ends, *(end.children["#"] for end in ends if "#" in end.children))
        return [node.subscribed for node in nodes if node.subscribed]

    def _walk(self, name: str) -> tuple[list[_Node[Owner]], list[_Node[Owner]]]:
        """The nodes of `#` on the way, and those at which the name ends: as a whole, and within its namespace."""
        passed: list[_Node[Owner]] = []
        ends: list[_Node[Owner]] = []
        for prefix in {"", name[: name.find(NAMESPACE_MARK) + 1]} & self._root.children.keys():
            nodes = [self._root.children[prefix]]
            for depth, level in enumerate(name.removeprefix(prefix).split("/")):
                is_wild = depth > 0 or not level.startswith("$")
                passed += [node.children["#"] for node in nodes if is_wild and "#" in node.children]
                steps = (level, "+") if is_wild else (level,)
                nodes = [node.children[step] for node in nodes for step in steps if step in node.children]
            ends += nodes
        return passed, ends
