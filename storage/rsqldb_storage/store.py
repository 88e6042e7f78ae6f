"""The store: topics over any engine. This is what the layers above use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rsqldb_storage.messages import Messages, Stamp
from rsqldb_storage.settings import StoreConfig, TopicConfig


class Topic(NamedTuple):
    name: str
    id: str  # Differs when a topic is dropped and created again; survives migration.
    config: TopicConfig
    internal: bool  # The name starts with "sys.". Listed only on request.


class Bounds(NamedTuple):
    first_offset: int
    next_offset: int


class Page(NamedTuple):
    messages: Messages  # With times and offsets. Can be empty though next_offset moved (gaps, tag filter).
    next_offset: int  # Where to read next.


class Watch:
    def wait(self, timeout_s: float | None = None) -> bool:
        """Sleep until a watched topic was written, altered, created or dropped SINCE THE LAST wait() (or since the
        watch was made), or wake() was called. False on time-out. So: read until empty, wait, repeat; no wake is lost."""

    def wake(self) -> None:
        """Interrupt wait(), from any thread."""

    def close(self) -> None: ...


class Store:
    """Thread-safe, and a context manager. Without a folder, in memory. Uses `folder/store/` and locks `folder/lock`."""

    def __init__(self, folder: Path | str | None = None, config: StoreConfig | None = None, *, disk: Any = None,
                 clock: Callable[[], int] = lambda: time.time_ns() // 1_000_000, background: bool = True) -> None: ...

    def close(self) -> None: ...

    def create_topic(self, name: str, config: TopicConfig | None = None, *, exist_ok: bool = False) -> Topic: ...

    def topic(self, name: str) -> Topic:
        """Raises UnknownTopicError, with the near miss."""

    def has_topic(self, name: str) -> bool: ...

    def topics(self, *, internal: bool = False) -> list[Topic]: ...

    def alter_topic(self, name: str, *, strategy: str | None = None, **changes: Any) -> Topic:
        """Change fields of TopicConfig. `shards` only grows. `storage_type` needs strategy "migrate" or "drop"."""

    def drop_topic(self, name: str, *, missing_ok: bool = False) -> None: ...

    def write(self, topic: str, messages: Messages, *, shard: int | None = None, stamp: Stamp | None = None,
              flush: bool | None = None, after: Iterable[str] = ()) -> dict[int, range]:
        """Append to an existing topic; gives the offsets by shard (a shard that dropped a repeat is left out).

        Without `shard`, a key's hash picks it, and keyless messages go together to one. After a crash, repeat a
        stamped write whole: the shards that have it drop it. `flush`: None follows the topic. `after`: topics whose
        messages so far must be durable no later than this write; free where they share this topic's commit log.
        """

    def flush(self, topics: Iterable[str] | None = None) -> None:
        """Make everything written so far to these topics (or all) durable."""

    def last_stamp(self, topic: str, shard: int, writer: str) -> Stamp | None: ...

    def read(self, topic: str, shard: int, offset: int, *, max_messages: int = 1 << 20, max_bytes: int = 8 << 20,
             end_offset: int | None = None, tags: str | None = None) -> Page:
        """Messages from `offset` and below `end_offset`; at least one if there is one, however large. Never waits.

        `tags` is a filter such as "a || b". Raises ExpiredError if `offset` is below the shard's first.
        """

    def bounds(self, topic: str, shard: int) -> Bounds: ...

    def size_bytes(self, topic: str, shard: int) -> int: ...

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int:
        """The first offset whose time is at least `time_ms`, or the next offset."""

    def watch(self, topics: Iterable[str]) -> Watch:
        """Also a context manager. The topics need not exist yet."""

    def trim(self, topic: str, shard: int, offset: int) -> None:
        """Delete the messages below `offset`."""

    def hold(self, holder: str, topic: str, offsets: Mapping[int, int]) -> None:
        """Exempt messages from these offsets on from compaction, and make retention warn. Kept across restarts."""

    def release(self, holder: str, topic: str) -> None: ...

    def clean(self) -> None:
        """Expire, compact and free disk space now. A background thread does so regularly."""

    def verify(self) -> list[str]:
        """Check every CRC and index; gives one line for each fault."""
