"""The interfaces of a store. Each extends the one before it, and code asks for the narrowest that it needs.

| protocol | used by | implemented by |
|---|---|---|
| `TopicStore` | producers, consumers and look-ups | the HTTP client's `RemoteStore`, and all below |
| `JobStore` | the engine | a worker's `StoreRpcClient`, and all below |
| `DatabaseStore` | the process that owns the database | the local `Store` and `BrokerStore` |

The local `Store` documents each method in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

if TYPE_CHECKING:
    from rsqldb_storage.adapter import Bounds, FetchResult
    from rsqldb_storage.common.notify import Watch
    from rsqldb_storage.local.replica.role import Role
    from rsqldb_storage.local.topic_registry import Topic
    from rsqldb_storage.messages import Messages, ProducerSequence
    from rsqldb_storage.messaging.groups import ConsumerGroups
    from rsqldb_storage.messaging.pending import DelayedMessages
    from rsqldb_storage.settings import StoreConfig, TopicConfig


class TopicStore(Protocol):
    """Topics, their messages, and the offsets that consumer groups have committed."""

    def topic(self, name: str) -> Topic: ...

    def has_topic(self, name: str) -> bool: ...

    def topics(self, *, internal: bool = False) -> list[Topic]: ...

    def create_topic(self, name: str, *, exist_ok: bool = False) -> Topic: ...

    def write(
        self, topic: str, messages: Messages, *, shard: int | None = None, flush: bool | None = None
    ) -> dict[int, range]: ...

    def flush(self, topics: Iterable[str]) -> None: ...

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
    ) -> FetchResult: ...

    def read_by_key(self, topic: str, shard: int, key: bytes, *, max_messages: int = 1000) -> Messages: ...

    def bounds(self, topic: str, shard: int) -> Bounds: ...

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int: ...

    def committed_offsets(self, topic: str, shard: int) -> dict[str, int]: ...

    def commit_offsets(self, group: str, topic: str, offsets: Mapping[int, int]) -> None: ...


class JobStore(TopicStore, Protocol):
    """What a job needs as well: idempotent writes, internal topics, and pinning the input that it may replay."""

    def create_topic(self, name: str, config: TopicConfig | None = None, *, exist_ok: bool = False) -> Topic: ...

    def drop_topic(self, name: str, *, missing_ok: bool = False) -> None: ...

    def write(
        self,
        topic: str,
        messages: Messages,
        *,
        shard: int | None = None,
        stamp: ProducerSequence | None = None,
        flush: bool | None = None,
        after: Iterable[str] = (),
    ) -> dict[int, range]: ...

    def writer_name(self, topic: str, job: str, writer: str) -> str: ...

    def end_writer(self, topic: str, writer: str) -> None: ...

    def is_taken_over(self, topic: str, writer: str) -> bool: ...

    def last_stamp(self, topic: str, shard: int, writer: str) -> ProducerSequence | None: ...

    def shard_bounds(self, topic: str) -> list[Bounds]: ...

    def distance(self, topic: str, start: int, end: int) -> int: ...

    def watch(self, topics: Iterable[str], on_change: Callable[[], None] | None = None) -> Watch: ...

    def trim(self, topic: str, shard: int, offset: int) -> None: ...

    def group_offsets(self, group: str, topic: str) -> dict[int, int]: ...

    def commit_offsets(
        self, group: str, topic: str, offsets: Mapping[int, int | None], *, flush: bool | None = None
    ) -> None: ...

    def hold(self, holder: str, topic: str, offsets: Mapping[int, int]) -> None: ...

    def holds(self, topic: str, shard: int) -> dict[str, int]: ...

    def release(self, holder: str, topic: str) -> None: ...


@runtime_checkable
class DatabaseStore(JobStore, Protocol):
    """A whole store, as its owner has it: with administration, consumer groups, delayed messages and replication."""

    folder: Path | None
    config: StoreConfig
    clock: Callable[[], int]
    role: Role
    groups: ConsumerGroups
    pending: DelayedMessages

    @property
    def keeps_jobs(self) -> bool: ...

    @property
    def flushes(self) -> tuple[int, float]: ...

    def check_config(self, config: TopicConfig) -> TopicConfig: ...

    def alter_topic(self, name: str, *, strategy: str | None = None, **changes: Any) -> Topic: ...

    def size_bytes(self, topic: str, shard: int) -> int: ...

    def first_offset(self, topic: str, shard: int) -> int: ...

    def without_waiting(self, topic: str, shard: int | None, size_bytes: int, write: Callable[[], None]) -> bool: ...

    def flush(self, topics: Iterable[str] | None = None) -> None: ...

    def flushes_at_once(self, topic: Topic) -> bool: ...

    def has_room(self) -> bool: ...

    def writers(self, topic: str, shard: int) -> list[str]: ...

    def forget_writers(self, topic: str, shard: int, writers: Iterable[str]) -> None: ...

    def verify(self) -> list[str]: ...

    def close(self) -> None: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...
