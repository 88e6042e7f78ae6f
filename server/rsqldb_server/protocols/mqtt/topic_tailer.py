"""Reads each topic that has subscribers once, whoever wrote it, and offers its messages to them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rsqldb_server.errors import log
from rsqldb_server.protocols.common.listener import Listener
from rsqldb_server.protocols.common.rows import Row, rows_of
from rsqldb_server.protocols.mqtt.packets.message import is_name, message_of, name_of
from rsqldb_server.protocols.mqtt.subscriptions import FilterIndex, MqttSubscription, Tree
from rsqldb_storage.errors import Error, ExpiredError, UnknownTopicError
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.store import Topic

if TYPE_CHECKING:
    from rsqldb_server.protocols.mqtt.outbound_queue import OutboundQueue

_PAGE_MESSAGES, _PAGE_BYTES = 1000, 256 << 10
_LISTING_INTERVAL_S = 0.2
RETRY_S = 1.0
_OFFERS_IN_A_TURN = 2000

Lane = tuple[str, int]
"""A topic's id and a shard."""


class MessagePage(NamedTuple):
    """The messages of one read."""

    rows: Iterable[tuple[int, Row]]
    """With their offsets."""
    next_offset: int


@dataclass
class TopicTailer:
    """The read position in one topic."""

    topic: Topic
    heads: list[int]
    """By shard, the offset that is offered next."""
    task: asyncio.Task[None] | None = None

    def head(self, shard: int) -> int:
        return self.heads[shard] if shard < len(self.heads) else 0


class TopicTailers:
    """Reads all topics that have subscribers."""

    def __init__(self, port: Listener) -> None:
        self.tree: Tree[OutboundQueue] = Tree()
        self.by_id: dict[str, TopicTailer] = {}
        self._port, self._store = port, port.store
        self._listed: set[str] = set()
        self._is_stale = asyncio.Event()
        self._has_shrunk = False

    def ends(self, reach: FilterIndex | None) -> list[TopicTailer]:
        """The topics that it has, or all, and where those end now. It blocks."""
        found = []
        for topic in filter(lambda topic: is_name(topic.name), self._store.topics()):
            if reach is None or reach.has(topic.name):
                with suppress(UnknownTopicError):
                    bounds = [self._store.bounds(topic.name, shard) for shard in range(topic.config.shards)]
                    found.append(TopicTailer(topic, [each.next_offset for each in bounds]))
        return found

    def subscribe(self, owner: OutboundQueue, subscription: MqttSubscription, ends: Iterable[TopicTailer]) -> None:
        for end in ends:
            if end.topic.id not in self.by_id:
                # If an earlier filter reaches it, it is new, and all its messages are due.
                self.open(TopicTailer(end.topic, [] if self.tree.reaches(end.topic.name) else [*end.heads]))
        self.tree.add(owner, subscription)
        self._listed = set()

    def unsubscribe(self, owner: OutboundQueue, subscription: MqttSubscription) -> None:
        self.tree.remove(owner, subscription)
        self._has_shrunk = True

    def lanes(self, subscriptions: Iterable[MqttSubscription]) -> Iterator[tuple[Lane, int]]:
        """Those that they reach, with their heads."""
        reach = FilterIndex(subscriptions)
        for topic_id, tailer in self.by_id.items():
            if reach.has(tailer.topic.name):
                yield from (((topic_id, shard), head) for shard, head in enumerate(tailer.heads))

    def open(self, tailer: TopicTailer) -> None:
        self.by_id[tailer.topic.id] = tailer
        tailer.task = self._port.loop.create_task(self._follow(tailer))

    def look_again(self) -> None:
        self._is_stale.set()

    async def run(self) -> None:
        """Opens tailers for new topics, and closes those that nobody needs."""
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LISTING_INTERVAL_S):
                        await self._is_stale.wait()
                self._is_stale.clear()
                if not self.tree.is_empty:
                    with suppress(Error):
                        self._notice(await self.topics())
                if self._has_shrunk:
                    self._has_shrunk = False
                    self._close([tailer for tailer in self.by_id.values() if not self.tree.reaches(tailer.topic.name)])
        finally:
            self._close([*self.by_id.values()])

    async def topics(self) -> list[Topic]:
        return await asyncio.to_thread(self._store.topics)

    async def read(self, topic: Topic, shard: int, offset: int, end_offset: int) -> MessagePage:
        try:
            return await asyncio.to_thread(_page, self._store, topic, shard, offset, end_offset)
        except UnknownTopicError:
            return MessagePage((), end_offset)

    def _notice(self, topics: list[Topic]) -> None:
        for topic in topics:
            is_new = topic.id not in self._listed and topic.id not in self.by_id
            if is_new and is_name(topic.name) and self.tree.reaches(topic.name):
                self.open(TopicTailer(topic, []))
        self._listed = {topic.id for topic in topics}

    def _close(self, tailers: list[TopicTailer]) -> None:
        for tailer in tailers:
            del self.by_id[tailer.topic.id]
            if tailer.task:
                tailer.task.cancel()

    async def _follow(self, tailer: TopicTailer) -> None:
        with self._port.arrivals([tailer.topic.name]) as poll:
            while True:
                try:
                    pages, is_more = await asyncio.to_thread(_news, self._store, tailer.topic, [*tailer.heads])
                except UnknownTopicError:
                    del self.by_id[tailer.topic.id]
                    return
                except Error as error:
                    log.warning("mqtt: the subscribers of '%s' wait: %s", tailer.topic.name, error)
                    await asyncio.sleep(RETRY_S)
                    continue
                for shard, page in pages.items():
                    tailer.heads += [0] * (shard + 1 - len(tailer.heads))
                    await self._offer(tailer, shard, page)
                if not is_more:
                    await poll.wait()

    async def _offer(self, tailer: TopicTailer, shard: int, page: MessagePage) -> None:
        """In turns, as a page for a thousand subscribers would keep every connection waiting for seconds."""
        lane, topic, matching, offers = (tailer.topic.id, shard), tailer.topic.name, self.tree.matching, 0
        for offset, row in page.rows:
            if found := matching(name := name_of(topic, row[1])):
                message = message_of(name, row)
                for owner, subscriptions in found.items():
                    owner.offer(lane, offset, message, subscriptions)
                if (offers := offers + len(found)) >= _OFFERS_IN_A_TURN:
                    tailer.heads[shard], offers = offset + 1, 0
                    await asyncio.sleep(0)
        tailer.heads[shard] = page.next_offset


def _news(store: DatabaseStore, topic: Topic, heads: list[int]) -> tuple[dict[int, MessagePage], bool]:
    """A page of each shard that has any, and whether there is more."""
    pages, is_more = {}, False
    for shard in range(_current(store, topic).config.shards):
        offset, end_offset = heads[shard] if shard < len(heads) else 0, store.bounds(topic.name, shard).next_offset
        if offset < end_offset:
            pages[shard] = _page(store, topic, shard, offset, end_offset)
            is_more |= pages[shard].next_offset < end_offset
    return pages, is_more


def _page(store: DatabaseStore, topic: Topic, shard: int, offset: int, end_offset: int) -> MessagePage:
    try:
        messages, next_offset = store.read(
            topic.name, shard, offset, max_messages=_PAGE_MESSAGES, max_bytes=_PAGE_BYTES, end_offset=end_offset
        )
    except ExpiredError as gap:
        return MessagePage((), min(gap.first_offset, end_offset))
    _current(store, topic)
    assert messages.offsets is not None
    return MessagePage(zip(messages.offsets.tolist(), rows_of(messages), strict=True), min(next_offset, end_offset))


def _current(store: DatabaseStore, topic: Topic) -> Topic:
    if (current := store.topic(topic.name)).id != topic.id:
        raise UnknownTopicError(f"the topic '{topic.name}' was dropped")
    return current
