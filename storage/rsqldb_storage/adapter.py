"""The one interface between the store and an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rsqldb_storage.common.disk import Disk
from rsqldb_storage.format import metadata
from rsqldb_storage.format.records import RecordBatch, Span
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import Compression


class ShardState(NamedTuple):
    """What is known of a shard besides its messages. It outlasts them."""

    first_offset: int = 0
    next_offset: int = 0
    size_bytes: int = 0
    max_time_ms: int = -(2**63)
    writers: Mapping[str, tuple[int, int]] = {}  # The last epoch and sequence of each.
    groups: Mapping[str, int] = {}  # The offset that each has committed.

    @staticmethod
    def from_list(fields: list[Any]) -> ShardState:
        state = ShardState(*fields[: len(ShardState._fields)])  # An engine may keep more of its own after them.
        return state._replace(writers={writer: (last[0], last[1]) for writer, last in state.writers.items()})

    @staticmethod
    def unpack(data: bytes, place: str) -> ShardState:
        return ShardState.from_list(metadata.unpack(data, place))

    def after(self, span: Span, stamp: ProducerSequence | None) -> ShardState:
        """The state once a record has been appended."""
        writers = self.writers if stamp is None else {**self.writers, stamp.writer: (stamp.epoch, stamp.sequence)}
        size_bytes = self.size_bytes + span.size_bytes
        return ShardState(self.first_offset, span.end, size_bytes, span.max_time_ms, writers, self.groups)


class Bounds(NamedTuple):
    first_offset: int
    next_offset: int


class FetchResult(NamedTuple):
    messages: Messages  # With times and offsets. It may be empty though `next_offset` moved, as over a gap.
    next_offset: int  # Where to read next.


class EngineContext(NamedTuple):
    """What an engine is opened with, beside its own settings."""

    folder: Path | None  # The engine's own, which may not exist yet. None where the store is in memory.
    disk: Disk
    clock: Callable[[], int]  # Epoch milliseconds.


class Adapter(Protocol):
    """Shards of messages. Thread-safe. A shard's name is made of hex digits and dashes, never of a user's text.

    Each change is atomic, and changes become durable in the order in which they were made, at `flush` at the latest.
    A server that is down or a full disk raises UnavailableError; what an engine cannot do raises StorageError.
    """

    is_local: bool  # Whether it keeps its data in the data folder, so that the disk limits apply.

    def create_shard(self, shard: str) -> None: ...

    def list_shards(self) -> list[str]: ...

    def delete_shard(self, shard: str) -> None:
        """No error if it is not there."""

    def state(self, shard: str) -> ShardState: ...

    def append(
        self, shard: str, messages: Messages, stamp: ProducerSequence | None = None, compression: Compression = "none"
    ) -> range | None:
        """Gives the messages' offsets, or None for a repeated stamp. An older epoch raises FencedError."""

    def read(self, shard: str, offset: int, end_offset: int, max_messages: int, max_bytes: int) -> FetchResult:
        """From `offset`, or the first offset if that is higher. At least one message, if there is one."""

    def read_by_tag(
        self, shard: str, tags: list[bytes], offset: int, end_offset: int, max_messages: int, max_bytes: int
    ) -> FetchResult:
        """As `read`, less the messages that have none of the tags."""

    def read_by_key(self, shard: str, key: bytes, max_messages: int) -> Messages:
        """The latest messages that have it as their key or as one of their index keys, oldest first."""

    def offset_for_time(self, shard: str, time_ms: int) -> int:
        """The first offset whose time is at least `time_ms`, or else the next offset."""

    def commit_offset(self, shard: str, group: str, offset: int | None) -> None:
        """None forgets the group. `state` fetches what was committed."""

    def expiry_offset(self, shard: str, stored_before_ms: int | None, max_bytes: int | None) -> int:
        """Where to `trim` so as to meet these limits of age and size."""

    def trim(self, shard: str, offset: int) -> None:
        """Delete the messages below `offset`. Past the next offset, it moves that too."""

    def compact(self, shard: str, end_offset: int, deletes_before_ms: int, compression: Compression = "none") -> None:
        """Among the messages below `end_offset`, keep each key's latest, unless that is an old delete."""

    def export(self, shard: str, offset: int) -> RecordBatch | None:
        """The batch that holds `offset`, from there on, for another engine to `adopt`. None at the end."""

    def adopt(self, shard: str, batch: RecordBatch, compression: Compression = "none") -> None:
        """Append a batch with its own offsets and times."""

    def adopt_state(self, shard: str, state: ShardState) -> None:
        """Take over another shard's writers and groups."""

    def reclaim(self, thorough: bool) -> None:
        """Give back the space of deleted messages: where it is cheap or, if `thorough`, most of it."""

    def verify(self, shards: Mapping[str, str]) -> list[str]:
        """Check these shards, each given with the words to call it by, and the engine's own files. Gives the faults."""

    def flush(self) -> None: ...

    def close(self) -> None: ...
