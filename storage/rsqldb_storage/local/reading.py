"""The read path of the local store: finding topics, and reading their shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rsqldb_storage.adapter import Adapter, Bounds, FetchResult, ShardState
from rsqldb_storage.common.disk import Disk
from rsqldb_storage.common.notify import Watch, Watchers
from rsqldb_storage.errors import CorruptionError, ExpiredError, SettingError, StorageError
from rsqldb_storage.format.matching import parse_tags
from rsqldb_storage.local import routing
from rsqldb_storage.local.replica.role import Role
from rsqldb_storage.local.topic_registry import Topic, TopicHandle, TopicRegistry
from rsqldb_storage.messages import Messages
from rsqldb_storage.settings import check_number


def check_read(offset: int, max_messages: int, max_bytes: int) -> None:
    if offset < 0 or max_messages < 1 or max_bytes < 1:
        raise SettingError(f"cannot read {max_messages} messages or {max_bytes} bytes from offset {offset}")


class ReadableStore:
    """The methods of `Store` that change nothing.

    A reader of a user's topic gets no message that could still be lost against the topic's promise. It stops at the
    high watermark of synchronous replication, and it shares the flush that a synchronous write is waiting for.
    """

    def __init__(self, registry: TopicRegistry, folder: Path | None, disk: Disk) -> None:
        self._registry = registry
        self.watchers = Watchers()
        self.role = Role(folder, registry, disk, self.watchers.wake)

    def topic(self, name: str) -> Topic:
        return self._registry.handle(name).topic

    def has_topic(self, name: str) -> bool:
        return self._registry.has(name)

    def topics(self, *, internal: bool = False) -> list[Topic]:
        """The topics, ordered by name. Those whose names start with `sys.` are internal, and listed only on request."""
        return sorted(topic for topic in self._registry.topics() if internal or not topic.internal)

    def read(
        self,
        topic: str,
        shard: int,
        offset: int,
        *,
        max_messages: int = 1 << 20,
        max_bytes: int = 8 << 20,
        end_offset: int | None = None,
        tags: str | None = None,
        lean: bool = False,
    ) -> FetchResult:
        """Messages from `offset` and below `end_offset`; at least one if there is one, however large. Never waits.

        `tags` is a filter such as "a || b". An offset below the shard's first raises ExpiredError. A `lean` reader
        needs only values, keys and offsets, and the rest may be left out.
        """
        check_read(offset, max_messages, max_bytes)
        wanted = parse_tags(tags)
        with self._reading(topic) as handle, self._shard_of(handle, shard) as (adapter, name):
            first_offset, next_offset = self._visible(handle.topic, shard)
            end_offset = next_offset if end_offset is None else min(end_offset, next_offset)
            if offset < min(first_offset, end_offset):
                raise ExpiredError(topic, shard, offset, first_offset)
            if offset >= end_offset:
                return FetchResult(Messages.concat([]), offset)
            if wanted is None:
                return adapter.read(name, offset, end_offset, max_messages, max_bytes)
            return adapter.read_by_tag(name, wanted, offset, end_offset, max_messages, max_bytes)

    def read_by_key(self, topic: str, shard: int, key: bytes, *, max_messages: int = 1000) -> Messages:
        """The latest messages that have `key` as their key or as an index key, oldest first."""
        check_number("max_messages", max_messages, 1)
        with self._reading(topic) as handle, self._shard_of(handle, shard) as (adapter, name):
            end_offset = self._visible(handle.topic, shard).next_offset
            hidden = adapter.state(name).next_offset - end_offset
            found = adapter.read_by_key(name, key, max_messages + hidden)
        if not hidden or found.offsets is None:
            return found
        stop = int(found.offsets.searchsorted(end_offset))
        return found.slice(max(0, stop - max_messages), stop)

    def bounds(self, topic: str, shard: int) -> Bounds:
        with self._reading(topic) as handle, self._shard_of(handle, shard):
            return self._visible(handle.topic, shard)

    def first_offset(self, topic: str, shard: int) -> int:
        """Unlike `bounds`, it waits for no flush, so a writer can ask between the writes that are to share one."""
        return self._state(topic, shard).first_offset

    def shard_bounds(self, topic: str) -> list[Bounds]:
        """All as of one moment, so that a reader never sees a write without those that came before it."""
        with self._reading(topic) as handle:
            return [self._visible(handle.topic, shard) for shard in range(handle.topic.config.shards)]

    def distance(self, topic: str, start: int, end: int) -> int:
        """Roughly how many messages lie between two offsets of a shard."""
        return end - start

    def size_bytes(self, topic: str, shard: int) -> int:
        return self._state(topic, shard).size_bytes

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int:
        """The first offset whose time is at least `time_ms`, or else the next offset."""
        with self._reading(topic) as handle, self._shard_of(handle, shard) as (adapter, name):
            offset = adapter.offset_for_time(name, min(max(time_ms, -(2**63)), 2**63 - 1))
            return min(offset, self._visible(handle.topic, shard).next_offset)

    def watch(self, topics: Iterable[str], on_change: Callable[[], None] | None = None) -> Watch:
        """Wakes when one of the topics is written, altered, created or dropped. They need not exist yet.

        `on_change` is called too, on the writer's thread, so it must be quick and must not raise.
        """
        return Watch(self.watchers, topics, on_change)

    def verify(self) -> list[str]:
        """Check every CRC and index. Gives one line for each error. A lost index is rebuilt, with a warning."""
        labels: dict[str, dict[str, str]] = {}
        for topic in sorted(self._registry.topics()):
            for shard, name in enumerate(topic.shard_names()):
                labels.setdefault(topic.engine, {})[name] = f"topic '{topic.name}', shard {shard}"
        errors = []
        for engine, shards in labels.items():
            try:
                errors += self._registry.adapter(engine).verify(shards)
            except StorageError as error:
                errors.append(str(error))
        return errors

    def _state(self, topic: str, shard: int) -> ShardState:
        with self._shard(topic, shard) as (adapter, name):
            return adapter.state(name)

    def _visible(self, topic: Topic, shard: int) -> Bounds:
        name = topic.shard_name(shard)
        state, watermark = self._registry.adapter(topic.engine).state(name), self.role.high_watermark(topic, name)
        next_offset = state.next_offset if watermark is None else max(watermark, state.first_offset)
        return Bounds(state.first_offset, next_offset)

    @contextmanager
    def _reading(self, topic: str) -> Iterator[TopicHandle]:
        """Locks the topic for a read. Leaving waits until the synchronous writes that it could see are flushed."""
        with self._registry.using(topic) as handle:
            yield handle
            writes, engine = handle.synchronous_writes, handle.topic.engine
        if handle.flushed_writes < writes:  # Outside the lock, so that writers go on and share the flush.
            self._registry.adapter(engine).flush()
            handle.flushed_writes = writes

    @contextmanager
    def _shard(self, topic: str, shard: int) -> Iterator[tuple[Adapter, str]]:
        with self._registry.using(topic) as handle, self._shard_of(handle, shard) as found:
            yield found

    @contextmanager
    def _shard_of(self, handle: TopicHandle, shard: int) -> Iterator[tuple[Adapter, str]]:
        topic = handle.topic
        routing.check_shard(topic, shard)
        try:
            yield self._registry.adapter(topic.engine), topic.shard_name(shard)
        except CorruptionError as error:
            raise CorruptionError(f"topic '{topic.name}', shard {shard}: {error}") from None
