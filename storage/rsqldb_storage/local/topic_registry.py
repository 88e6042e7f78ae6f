"""The registry of topics: their settings, and the engine and shards that hold each one's messages."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rsqldb_storage.adapter import Adapter, EngineContext
from rsqldb_storage.common.disk import Disk, explain, write_file
from rsqldb_storage.common.suggestions import did_you_mean
from rsqldb_storage.engines import check_engine_name, open_engine
from rsqldb_storage.errors import CorruptionError, StorageError, TopicExistsError, UnknownTopicError
from rsqldb_storage.format import metadata
from rsqldb_storage.local.partitioners import Partitioner
from rsqldb_storage.settings import StoreConfig, TopicConfig, check_name

logger = logging.getLogger("rsqldb.storage")


class ShardExpansion(NamedTuple):
    """A topic's state at the moment when shards were added."""

    # The end offsets of the old shards. A key's messages below these precede those in a new shard.
    next_offsets: list[int]
    sequences: dict[str, int]  # Each writer's highest sequence. A repeat of such a write is routed as it was then.


class Topic(NamedTuple):
    """A topic's stored definition."""

    name: str
    id: str  # Differs when a topic is dropped and created again; survives migration.
    config: TopicConfig
    place: str  # What its shards' names start with, in its engine.
    growths: tuple[ShardExpansion, ...] = ()
    partitioner: Partitioner = "murmur2"
    time_limits_ms: tuple[int, int] | None = None  # How far a time may be behind and ahead of a broker's clock.

    @property
    def internal(self) -> bool:
        return self.name.startswith("sys.")

    @property
    def engine(self) -> str:
        assert self.config.storage_type is not None
        return self.config.storage_type

    def shard_name(self, shard: int) -> str:
        return f"{self.place}-{shard}"

    def shard_names(self) -> list[str]:
        return [self.shard_name(shard) for shard in range(self.config.shards)]


@dataclass
class TopicHandle:
    """The locks and the current definition of one topic. `topic` changes only under both locks, taken in this order."""

    topic: Topic
    upkeep_lock: threading.RLock = field(default_factory=threading.RLock)  # For long work: cleaning and migrating.
    lock: threading.RLock = field(default_factory=threading.RLock)  # For each read and write.
    is_dropped: bool = False
    keyless_writes: int = 0
    synchronous_writes: int = 0  # How many writes readers may see only once they are flushed.
    flushed_writes: int = 0  # At least so many of those are.
    last_sequence: int | None = None  # Of the last message written. None until the shards have been asked.


class TopicRegistry:
    """The list of topics, which is kept in one file, and the open engines."""

    def __init__(self, folder: Path | None, config: StoreConfig, disk: Disk, clock: Callable[[], int]) -> None:
        self._folder, self._config, self._disk, self._clock = folder, config, disk, clock
        self.default_engine = config.storage_type or ("memory" if folder is None else "commitlog")
        for name in (self.default_engine, *config.engines):
            check_engine_name(name)
        self._lock = threading.RLock()
        self._engine_locks: dict[str, threading.Lock] = {}
        self._adapters: dict[str, Adapter] = {}
        self._handles: dict[str, TopicHandle] = {}
        self._leftovers: list[Topic] = []  # Shards that no topic needs, and that may still be in their engine.
        self._drafts: list[Topic] = []  # Shards that a migration is filling. A crash makes leftovers of them.
        self._is_closed = False
        self.saving: Callable[[list[Topic], bytes], AbstractContextManager[None]] = lambda *_: nullcontext()
        """A context that is entered around each write of the list of topics."""

    def load(self) -> None:
        if self._folder is None:
            return
        self._disk.make_folder(self._folder, private=True)  # The data folder may be one that others can read.
        self._disk.sync_folder(self._folder)  # After a kill, the last rename may not be durable yet.
        path = self._folder / "topics"
        if path.name not in (names := self._disk.names(self._folder)):
            if any(not name.endswith(".new") for name in names):
                raise CorruptionError(f"{path}, the list of topics, is missing: restore it from a copy")
            self._save([], [])
            return
        saved = metadata.unpack(self._disk.map(path), path)
        self._leftovers = [_topic_from(fields) for fields in saved["leftovers"]]
        for topic in map(_topic_from, saved["topics"]):
            if topic.engine == "memory":  # Its messages are gone, so to a job it is another topic.
                topic = self._create_shards(Topic(topic.name, new_id(), topic.config, new_id()))
            self._handles[topic.name] = TopicHandle(topic)
        if any(topic.engine == "commitlog" for topic in self.topics()):
            self.adapter("commitlog")

    def save(self) -> None:
        with self._lock:
            self._save(self.topics(), self._leftovers)

    @contextmanager
    def frozen(self, engines: Container[str]) -> Iterator[bytes]:
        """Keeps the list of topics from changing, and gives its file, with only these engines' leftovers."""
        with self._lock:
            unused = [topic for topic in (*self._leftovers, *self._drafts) if topic.engine in engines]
            yield _packed(self.topics(), unused)

    def adopt(self, listed: bytes | None) -> None:
        """Take a list that `saving` was given, here or in another store. Nothing else may change the list meanwhile."""
        assert self._folder is not None
        listed, path = listed or metadata.pack({"topics": [], "leftovers": []}), self._folder / "topics"
        saved = metadata.unpack(listed, "the commit log's list of topics")
        topics = {topic.name: topic for topic in map(_topic_from, saved["topics"])}
        for name, handle in list(self._handles.items()):
            with handle.lock:
                if name in topics:
                    handle.topic = topics.pop(name)
                else:
                    handle.is_dropped = True
                    del self._handles[name]
        self._handles.update({name: TopicHandle(topic) for name, topic in topics.items()})
        self._leftovers = [_topic_from(fields) for fields in saved["leftovers"]]
        try:
            if bytes(self._disk.map(path)) != listed:
                write_file(self._disk, path, [listed])
        except OSError as error:
            raise explain(error, self._folder) from error

    def close(self) -> None:
        self._is_closed = True
        with ExitStack() as stack:
            for handle in list(self._handles.values()):
                stack.enter_context(handle.lock)
            for adapter in self.open_adapters():
                stack.callback(adapter.close)

    def adapter(self, engine: str) -> Adapter:
        """An engine's adapter. It is opened at first use, so that a server that is down affects only its own topics."""
        if self._is_closed:
            raise StorageError("the store is closed")
        if engine not in self._adapters:
            with self._engine_locks.setdefault(engine, threading.Lock()):
                if engine not in self._adapters:
                    self._adapters[engine] = self._open(engine)
        return self._adapters[engine]

    def opened(self, engine: str) -> Adapter | None:
        return self._adapters.get(engine)

    def open_adapters(self) -> list[Adapter]:
        return list(self._adapters.values())

    def topics(self) -> list[Topic]:
        return [handle.topic for handle in list(self._handles.values())]

    def has(self, name: str) -> bool:
        return name in self._handles

    def find(self, name: str) -> TopicHandle | None:
        return self._handles.get(name)

    def handle(self, name: str) -> TopicHandle:
        handle = self._handles.get(name)
        if handle is None:
            known = [topic.name for topic in self.topics() if not topic.internal]
            raise UnknownTopicError(f"there is no topic '{name}'{did_you_mean(name, known)}")
        return handle

    @contextmanager
    def using(self, name: str, *, upkeep: bool = False) -> Iterator[TopicHandle]:
        """Locks the topic against being changed or dropped. Without `upkeep`, reads and writes wait too."""
        while True:
            handle = self.handle(name)
            with handle.upkeep_lock if upkeep else handle.lock:
                if not handle.is_dropped:
                    yield handle
                    return

    def create(self, name: str, config: TopicConfig, exist_ok: bool) -> Topic:
        if (handle := self._handles.get(name)) is not None and exist_ok:
            return handle.topic
        check_name("topic", name)
        with self._lock:
            if name in self._handles:
                if exist_ok:
                    return self._handles[name].topic
                raise TopicExistsError(f"the topic '{name}' exists already")
            config = replace(config, storage_type=config.storage_type or self.default_engine)
            topic = self._create_shards(Topic(name, new_id(), config, new_id()))
            self._save([*self.topics(), topic], self._leftovers)
            self._handles[name] = TopicHandle(topic, last_sequence=0)
            return topic

    def update(self, handle: TopicHandle, topic: Topic | None) -> None:
        """Puts `topic` in the handle, or with None drops it. Shards that it no longer uses are left for `sweep`."""
        with self._lock:
            old = handle.topic
            others = [other for other in self.topics() if other is not old]
            leftovers = self._leftovers if topic is not None and topic.place == old.place else [*self._leftovers, old]
            self._save(others if topic is None else [*others, topic], leftovers)
            self._leftovers = leftovers
            if topic is None:
                handle.is_dropped = True
                del self._handles[old.name]
            else:
                handle.topic = topic

    @contextmanager
    def draft(self, topic: Topic) -> Iterator[None]:
        """Create the topic's shards. They become leftovers unless `update` has taken them into use by the end."""
        self.adapter(topic.engine).list_shards()  # An engine that cannot be reached should leave nothing to sweep.
        self._drafts.append(topic)
        try:
            with self._lock:
                self._save(self.topics(), self._leftovers)
            self._create_shards(topic)
            yield
        finally:
            with self._lock:
                self._drafts.remove(topic)
                if all(other.place != topic.place for other in self.topics()):
                    self._leftovers = [*self._leftovers, topic]

    def sweep(self) -> None:
        """Delete leftovers. Those whose engine is down wait for the next time."""
        for topic in self._leftovers:
            try:
                adapter = self.adapter(topic.engine)
                for shard in topic.shard_names():
                    adapter.delete_shard(shard)
                adapter.flush()
                with self._lock:
                    self._leftovers = [other for other in self._leftovers if other is not topic]
                    self._save(self.topics(), self._leftovers)
            except StorageError as error:
                logger.warning("The old messages of topic '%s' will be deleted later: %s.", topic.name, error)

    def _create_shards(self, topic: Topic) -> Topic:
        adapter = self.adapter(topic.engine)
        for shard in topic.shard_names():
            adapter.create_shard(shard)
        adapter.flush()
        return topic

    def _open(self, engine: str) -> Adapter:
        folder = None if self._folder is None else self._folder / engine
        try:
            return open_engine(
                engine, EngineContext(folder, self._disk, self._clock), self._config.engines.get(engine, {})
            )
        except OSError as error:
            raise explain(error, folder or Path()) from error

    def _save(self, topics: list[Topic], leftovers: list[Topic]) -> None:
        if self._folder is None:
            return
        if self._is_closed:
            raise StorageError("the store is closed")
        try:
            with self.saving(topics, listed := _packed(topics, [*leftovers, *self._drafts])):
                write_file(self._disk, self._folder / "topics", [listed])
        except OSError as error:
            raise explain(error, self._folder) from error


def new_id() -> str:
    return secrets.token_hex(8)


def _packed(topics: list[Topic], leftovers: list[Topic]) -> bytes:
    in_use = {topic.place for topic in topics}
    unused = [topic for topic in leftovers if topic.place not in in_use]
    return metadata.pack({"topics": list(map(_fields_of, topics)), "leftovers": list(map(_fields_of, unused))})


def _fields_of(topic: Topic) -> dict[str, Any]:
    fields = topic._asdict() | {"config": vars(topic.config)}
    del fields["time_limits_ms"]
    return fields


def _topic_from(fields: dict[str, Any]) -> Topic:
    growths = tuple(ShardExpansion(*growth) for growth in fields["growths"])
    partitioner = fields.get("partitioner", "polynomial")
    return Topic(fields["name"], fields["id"], TopicConfig(**fields["config"]), fields["place"], growths, partitioner)
