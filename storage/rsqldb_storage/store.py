"""The store: topics over any engine. This is what the layers above use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from rsqldb_storage import altering, routing
from rsqldb_storage.adapter import Adapter, Bounds, Page, ShardState
from rsqldb_storage.catalog import Catalog, Topic
from rsqldb_storage.cleaner import HOLD_PREFIX, Cleaner, holds_of
from rsqldb_storage.disk import Disk, LocalDisk, explain
from rsqldb_storage.engines import check_engine_name
from rsqldb_storage.errors import DamageError, ExpiredError, SettingError, StorageError
from rsqldb_storage.matching import parse_tags
from rsqldb_storage.messages import Messages, Stamp
from rsqldb_storage.messaging.groups import Groups
from rsqldb_storage.messaging.pending import Pending
from rsqldb_storage.replication.role import Role
from rsqldb_storage.settings import StoreConfig, TopicConfig, check_number
from rsqldb_storage.waking import Alarm, Watch, Watchers

__all__ = ["Bounds", "Page", "Store", "Topic", "Watch"]


def wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


def check_read(offset: int, max_messages: int, max_bytes: int) -> None:
    if offset < 0 or max_messages < 1 or max_bytes < 1:
        raise SettingError(f"cannot read {max_messages} messages or {max_bytes} bytes from offset {offset}")


class Store:
    """Thread-safe, and a context manager. Without a folder, in memory. Uses `folder/store/` and locks `folder/lock`.

    Without `background` it starts no thread: flushing, cleaning and delayed delivery then wait for `tick`.
    """

    def __init__(
        self,
        folder: Path | str | None = None,
        config: StoreConfig | None = None,
        *,
        disk: Disk | None = None,
        clock: Callable[[], int] = wall_clock_ms,
        background: bool = True,
    ) -> None:
        self.folder = None if folder is None else Path(folder).absolute()
        self.config, self.clock = config or StoreConfig(), clock
        disk = disk or LocalDisk()
        self.flushes = (0, 0.0)
        """How many there have been, and the seconds that they took. Threads that race may lose one."""
        self._watchers = Watchers()
        self._catalog = Catalog(self.folder and self.folder / "store", self.config, disk, clock)
        self.role = Role(self.folder and self.folder / "store", self._catalog, disk, self._watchers.wake)
        self._cleaner = Cleaner(self._catalog, self.folder, self.config, disk, clock)
        self._flusher = Alarm("flushing", self.flush, background)
        self.groups = Groups(self)
        self.pending = Pending(self, background)
        with ExitStack() as closing:
            if self.folder is not None:
                try:
                    disk.make_folder(self.folder)
                    closing.callback(disk.lock(self.folder / "lock").close)
                    closing.callback(self._catalog.close)
                    with self.role.recovering():
                        self._catalog.load()
                except OSError as error:
                    raise explain(error, self.folder) from error
            else:
                closing.callback(self._catalog.close)
            cleaning = Alarm("clean-up", self._cleaner.tick, background)
            if background and self.folder is not None:
                closing.callback(self._cleaner.close)
            for stop in (self._flusher.stop, cleaning.stop, self.pending.stop):
                closing.callback(stop)
            if background and self.role.leads:
                cleaning.set(self._cleaner.tick(brief=True))
            if self.role.leads:
                self.pending.start()
            self._closing = closing.pop_all()

    def close(self) -> None:
        self._cleaner.is_stopping = True
        try:
            self._closing.close()
        finally:
            self._watchers.wake_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def keeps_jobs(self) -> bool:
        """Whether the database's own topics outlast the data folder."""
        return False

    def check_config(self, config: TopicConfig) -> TopicConfig:
        """Raises SettingError unless a topic here can be so."""
        if config.storage_type is not None:
            check_engine_name(config.storage_type)
        return config

    def create_topic(self, name: str, config: TopicConfig | None = None, *, exist_ok: bool = False) -> Topic:
        is_new = not self.has_topic(name)
        with self.role.changing_topics() if is_new else nullcontext():
            topic = self._catalog.create(name, config or TopicConfig(), exist_ok)
        if is_new:
            self._watchers.wake(name)
        return topic

    def topic(self, name: str) -> Topic:
        return self._catalog.slot(name).topic

    def has_topic(self, name: str) -> bool:
        return self._catalog.has(name)

    def topics(self, *, internal: bool = False) -> list[Topic]:
        """By name. Those whose names start with `sys.` are internal, and listed only on request."""
        return sorted(topic for topic in self._catalog.topics() if internal or not topic.internal)

    def alter_topic(self, name: str, *, strategy: str | None = None, **changes: Any) -> Topic:
        """Change fields of TopicConfig. `shards` only grows. `storage_type` needs the strategy "migrate" or "drop"."""
        with self.role.changing_topics(), self._catalog.using(name, upkeep=True) as slot:
            altering.alter(self._catalog, slot, changes, strategy, self.config.compression)
        self._watchers.wake(name)
        return slot.topic

    def drop_topic(self, name: str, *, missing_ok: bool = False) -> None:
        if missing_ok and not self.has_topic(name):
            return
        with self.role.changing_topics(), self._catalog.using(name, upkeep=True) as slot, slot.lock:
            self._catalog.update(slot, None)
        self._catalog.sweep()
        self._watchers.wake(name)

    def write(
        self,
        topic: str,
        messages: Messages,
        *,
        shard: int | None = None,
        stamp: Stamp | None = None,
        flush: bool | None = None,
        after: Iterable[str] = (),
    ) -> dict[int, range]:
        """Append to a topic that exists. Gives the offsets by shard; a shard that dropped a repeat is left out.

        Without `shard`, a key's hash picks it, and keyless messages go together to one. Each shard takes its part whole
        or not at all, so after a fault, repeat a stamped write whole. `flush`: None follows the topic. `after`: topics
        whose messages so far must be durable no later than this write, which is free where they share its engine.
        """
        self.role.check_writable()
        written = {}
        with self._catalog.using(topic) as slot:
            known, adapter = slot.topic, self._catalog.adapter(slot.topic.engine)
            routing.check_sizes(known, messages)
            if adapter.is_local:
                self._cleaner.check_room()
            self._cleaner.note_write(adapter, known)
            for engine in {self.topic(name).engine for name in after} - {known.engine}:
                self._catalog.adapter(engine).flush()
            compression = known.config.compression or self.config.compression
            try:
                for number, part in routing.route(slot, messages, shard, stamp).items():
                    if (offsets := adapter.append(known.shard_name(number), part, stamp, compression)) is not None:
                        written[number] = offsets
            except StorageError:
                self._watchers.wake(topic)
                raise
        try:
            self._settle(known, flush)
        finally:  # What no follower has confirmed can be read all the same.
            self._watchers.wake(topic)
        return written

    def flush(self, topics: Iterable[str] | None = None) -> None:
        """Make everything durable that has been written to these topics, or to all."""
        adapters = self._catalog.open_adapters()
        if topics is not None:
            adapters = [self._catalog.adapter(engine) for engine in {self.topic(name).engine for name in topics}]
        for adapter in adapters:
            self._flush(adapter)

    def flushes_at_once(self, topic: Topic) -> bool:
        """Whether a write to it is flushed before it is acknowledged, unless the write itself says otherwise."""
        return (topic.config.flush or self.config.flush) == "sync" or self.role.waits

    def writer_name(self, topic: str, job: str, writer: str) -> str:
        """What a job's sink is called in its stamps."""
        return writer

    def end_writer(self, topic: str, writer: str) -> None:
        """The run of a job that wrote under this name has ended."""

    def is_taken_over(self, topic: str, writer: str) -> bool:
        """Whether another process has written under a later epoch than this one has. None can, to a data folder."""
        return False

    def last_stamp(self, topic: str, shard: int, writer: str) -> Stamp | None:
        last = self._state(topic, shard).writers.get(writer)
        return None if last is None else Stamp(writer, *last)

    def writers(self, topic: str, shard: int) -> list[str]:
        """Those whose last stamp the shard keeps, in the order in which they first wrote."""
        return list(self._state(topic, shard).writers)

    def forget_writers(self, topic: str, shard: int, writers: Iterable[str]) -> None:
        """For writers that have gone for good: a write that one of them repeats would be stored again."""
        gone = set(writers)
        with self._shard(topic, shard) as (adapter, name):
            state = adapter.state(name)
            kept = {writer: last for writer, last in state.writers.items() if writer not in gone}
            adapter.adopt_state(name, state._replace(writers=kept))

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
    ) -> Page:
        """Messages from `offset` and below `end_offset`; at least one if there is one, however large. Never waits.

        `tags` is a filter such as "a || b". An offset below the shard's first raises ExpiredError. A `lean` reader
        needs only values, keys and offsets, and the rest may be left out.
        """
        check_read(offset, max_messages, max_bytes)
        wanted = parse_tags(tags)
        with self._shard(topic, shard) as (adapter, name):
            state = adapter.state(name)
            end_offset = state.next_offset if end_offset is None else end_offset
            if offset < min(state.first_offset, end_offset):
                raise ExpiredError(topic, shard, offset, state.first_offset)
            if offset >= end_offset:
                return Page(Messages.concat([]), offset)
            if wanted is None:
                return adapter.read(name, offset, end_offset, max_messages, max_bytes)
            return adapter.read_by_tag(name, wanted, offset, end_offset, max_messages, max_bytes)

    def read_by_key(self, topic: str, shard: int, key: bytes, *, max_messages: int = 1000) -> Messages:
        """The latest messages that have it as their key or as one of their index keys, oldest first."""
        check_number("max_messages", max_messages, 1)
        with self._shard(topic, shard) as (adapter, name):
            return adapter.read_by_key(name, key, max_messages)

    def bounds(self, topic: str, shard: int) -> Bounds:
        state = self._state(topic, shard)
        return Bounds(state.first_offset, state.next_offset)

    def shard_bounds(self, topic: str) -> list[Bounds]:
        return [self.bounds(topic, shard) for shard in range(self.topic(topic).config.shards)]

    def distance(self, topic: str, start: int, end: int) -> int:
        """Roughly how many messages lie between two offsets of a shard."""
        return end - start

    def size_bytes(self, topic: str, shard: int) -> int:
        return self._state(topic, shard).size_bytes

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int:
        """The first offset whose time is at least `time_ms`, or else the next offset."""
        with self._shard(topic, shard) as (adapter, name):
            return adapter.offset_for_time(name, min(max(time_ms, -(2**63)), 2**63 - 1))

    def watch(self, topics: Iterable[str], on_change: Callable[[], None] | None = None) -> Watch:
        """Wakes when one of the topics is written, altered, created or dropped. They need not exist yet.

        `on_change` is called too, on the writer's thread, so it must be quick and must not raise.
        """
        return Watch(self._watchers, topics, on_change)

    def trim(self, topic: str, shard: int, offset: int) -> None:
        """Delete the messages below `offset`."""
        with self._shard(topic, shard) as (adapter, name):
            adapter.trim(name, min(offset, adapter.state(name).next_offset))
        self._settle(self.topic(topic), flush=False)

    def committed_offsets(self, topic: str, shard: int) -> dict[str, int]:
        """By consumer group."""
        groups = self._state(topic, shard).groups
        return {group: offset for group, offset in groups.items() if not group.startswith(HOLD_PREFIX)}

    def group_offsets(self, group: str, topic: str) -> dict[int, int]:
        """By shard, where the group has committed any."""
        by_shard = (self.committed_offsets(topic, shard) for shard in range(self.topic(topic).config.shards))
        return {shard: offsets[group] for shard, offsets in enumerate(by_shard) if group in offsets}

    def commit_offsets(
        self, group: str, topic: str, offsets: Mapping[int, int | None], *, flush: bool | None = None
    ) -> None:
        """Record, by shard, the offset that a group reads next. None forgets it."""
        self.role.check_writable()
        for shard, offset in offsets.items():
            with self._shard(topic, shard) as (adapter, name):
                adapter.commit_offset(name, group, offset)
        self._settle(self.topic(topic), flush)

    def hold(self, holder: str, topic: str, offsets: Mapping[int, int]) -> None:
        """Exempt messages from these offsets on from compaction, and make retention warn. Kept across restarts."""
        # Losing a move forward only keeps more, so that needs no flush.
        is_wider = any(at < self.holds(topic, shard).get(holder, at + 1) for shard, at in offsets.items())
        with ExitStack() as stack:
            if is_wider and self.topic(topic).config.compact:  # Let a compaction that did not know of it finish.
                stack.enter_context(self._catalog.using(topic, upkeep=True))
            self.commit_offsets(HOLD_PREFIX + holder, topic, offsets, flush=is_wider)

    def holds(self, topic: str, shard: int) -> dict[str, int]:
        return holds_of(self._state(topic, shard))

    def release(self, holder: str, topic: str) -> None:
        if self.has_topic(topic):
            self.commit_offsets(HOLD_PREFIX + holder, topic, dict.fromkeys(range(self.topic(topic).config.shards)))

    def clean(self) -> None:
        """Expire, compact and free disk space now, whatever the hour."""
        for fault in self._cleaner.clean(thorough=True, wait=True):
            raise fault

    def tick(self) -> None:
        """Do once what the background threads do."""
        self.pending.deliver()
        self._cleaner.tick()
        self.flush()

    def verify(self) -> list[str]:
        """Check every CRC and index. Gives one line for each fault. A lost index is rebuilt, with a warning."""
        labels: dict[str, dict[str, str]] = {}
        for topic in sorted(self._catalog.topics()):
            for shard, name in enumerate(topic.shard_names()):
                labels.setdefault(topic.engine, {})[name] = f"topic '{topic.name}', shard {shard}"
        faults = []
        for engine, shards in labels.items():
            try:
                faults += self._catalog.adapter(engine).verify(shards)
            except StorageError as error:
                faults.append(str(error))
        return faults

    def has_room(self) -> bool:
        """False while the disk is so full that writes are refused."""
        try:
            self._cleaner.check_room()
        except StorageError:
            return False
        return True

    def _flush(self, adapter: Adapter) -> None:
        began_s = time.perf_counter()
        adapter.flush()
        self.flushes = self.flushes[0] + 1, self.flushes[1] + time.perf_counter() - began_s
        self.role.confirm()

    def _settle(self, topic: Topic, flush: bool | None) -> None:
        if flush or (flush is None and self.flushes_at_once(topic)):
            self._flush(self._catalog.adapter(topic.engine))
        elif topic.engine != "memory":
            self._flusher.set(self.config.flush_interval_ms / 1000)

    def _state(self, topic: str, shard: int) -> ShardState:
        with self._shard(topic, shard) as (adapter, name):
            return adapter.state(name)

    @contextmanager
    def _shard(self, topic: str, shard: int) -> Iterator[tuple[Adapter, str]]:
        with self._catalog.using(topic) as slot:
            routing.check_shard(slot.topic, shard)
            try:
                yield self._catalog.adapter(slot.topic.engine), slot.topic.shard_name(shard)
            except DamageError as error:
                raise DamageError(f"topic '{topic}', shard {shard}: {error}") from None
