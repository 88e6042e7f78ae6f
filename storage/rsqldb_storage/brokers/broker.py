"""The interface that each outside broker (Kafka, Pulsar, RocketMQ) implements for the store.

The package `rsqldb_storage.brokers.NAME` has a `KIND`, and imports its client only when `KIND.connect` is called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from rsqldb_storage.adapter import Bounds, FetchResult
from rsqldb_storage.common.values import Mask
from rsqldb_storage.messages import Messages, ProducerSequence
from rsqldb_storage.settings import TopicConfig


class BrokerConfig(NamedTuple):
    """The settings with which a broker's client is opened."""

    address: str  # As the user gave it: `host:port`, or several of them.
    options: Mapping[str, str]  # Options of this kind of broker, with `${env:NAME}` already replaced.
    own_prefix: str  # Topics whose names start with it are the database's own. No other client reads or writes them.
    timeout_s: float  # The longest that a call may go without progress.


class TopicMetadata(NamedTuple):
    """What a broker reports about one topic."""

    id: str
    """Must differ after the topic is deleted and created again, as a job's writers are named after the id of its step
    log.

    On a broker without topic ids, it may be empty for a topic that another client created.
    """
    config: TopicConfig  # At least `shards`, `compact` and `max_message_bytes` are the broker's.
    time_limits_ms: tuple[int, int] | None = None  # As in `Topic`.


class Broker(Protocol):
    """A client of one outside broker.

    Thread-safe. Names are the broker's own, and a shard is a partition or a queue, numbered from 0.

    Offsets rise within a shard, and may have gaps of any size. What a call has changed is durable when it returns.
    Values, keys, tags, headers and times come back as they were written, be they binary, empty or missing, and are the
    plain ones of the broker, as its other clients know them.

    No call waits longer than `BrokerConfig.timeout_s` without progress. It then raises BrokerDownError, and a later
    call connects anew. A topic that is not there raises UnknownTopicError, and refused credentials raise AccessError.
    What the broker cannot do raises SettingError. Every text names the broker's address, and never a secret.
    """

    def topics(self) -> list[str]:
        """The names of the topics, without the broker's internal ones."""

    def describe(self, topic: str) -> TopicMetadata | None:
        """The topic's metadata, or None if it does not exist.

        It must not create it. The store caches this for a second.
        """

    def create_topic(self, topic: str, config: TopicConfig) -> None:
        """No error if it is there. It can be described, written and read on return.

        The database's own topics have one shard, and must not expire. For a user's, None means the broker's default.
        """

    def alter_topic(self, topic: str, old: TopicConfig, new: TopicConfig) -> None: ...

    def delete_topic(self, topic: str) -> None:
        """Deletes the topic with its messages, its groups' offsets and its writers' sequences."""

    def bounds(self, topic: str) -> list[Bounds]:
        """Each shard's bounds, never cached. The end covers committed messages only. Waiting readers call it often."""

    def read(
        self,
        topic: str,
        shard: int,
        offset: int,
        end_offset: int,
        max_messages: int,
        max_bytes: int,
        lean: bool = False,
    ) -> FetchResult:
        """Committed messages from `offset` and below `end_offset`, which is at most an end that `bounds` gave.

        The page always moves on, be it only over a gap, and `next_offset` is at most `end_offset`. Reads mostly follow
        one another, so it pays to fetch ahead. Raises ExpiredError below the shard's first offset.
        Of a `lean` read, only the values, keys and offsets are needed.
        """

    def offset_for_time(self, topic: str, shard: int, time_ms: int) -> int:
        """The first offset whose time is at least `time_ms`, or else the shard's end."""

    def write(
        self, topic: str, messages: Messages, shard: int | None, stamp: ProducerSequence | None
    ) -> dict[int, range]:
        """Gives, by shard, the offsets from the first message's to past the last's. See `routing.split`.

        A stamped write that is repeated, by any process and after any error, adds just what is not there yet, and a
        shard that got nothing is left out. Once a writer's epoch has written, an older one raises FencedError.
        Only on the database's own topics can `messages` be empty: that raises the epoch, and readers see nothing.
        """

    def last_stamp(self, topic: str, shard: int, writer: str) -> ProducerSequence | None:
        """A writer's last stamp in an internal topic.

        Only a writer that is taking over calls it, so it may fence others.
        """

    def trim(self, topic: str, shard: int, offset: int) -> None:
        """Moves the start of `bounds` here. A crash may undo that, and it need not free any space."""

    def commit_offsets(self, group: str, topic: str, offsets: Mapping[int, int | None]) -> None:
        """The offset that the group reads next in each shard, for the broker's tools to show. None forgets it."""

    def group_offsets(self, group: str, topic: str) -> dict[int, int]:
        """The group's committed offsets, by shard."""

    def groups(self, topic: str) -> list[str]:
        """The groups that may have offsets in the topic."""

    def close(self) -> None: ...


@runtime_checkable
class HoldsWriters(Protocol):
    """A broker client that keeps a resource for each writer, such as a connection or a lock for its job."""

    def end_writer(self, topic: str, writer: str) -> None:
        """Releases the writer's resources, without waiting for the broker."""


@runtime_checkable
class ChecksSinks(Protocol):
    """A broker on which only some topics can take stamped writes."""

    def check_sink(self, topic: str) -> None:
        """Raises SettingError if this one cannot."""


def _difference(start: int, end: int) -> int:
    return end - start


@dataclass(frozen=True)
class BrokerKind:
    """The static description of a kind of broker, which is available without importing its client."""

    name: str  # The connector, the extra, and the scheme in `kafka://host:9092`.
    title: str  # The name that error messages use.
    connect: Callable[[BrokerConfig], Broker]
    """Checks the options, raising SettingError, and reaches nothing outside until the first call."""
    address_option: str
    options: tuple[str, ...]  # In lower case. One that ends in a dot stands for all that start so.
    topic_pattern: str  # A regular expression for the names that it allows. Ours use letters, digits, `_` and `-`.
    group_pattern: str  # The same for groups.
    allowed_for_untrusted: Callable[[str], bool] = lambda option: True
    """Whether SQL that is sent to a server may set the option: not if it names a file, a program or another host."""
    has_tags: bool = False
    compaction_needs_keys: bool = False
    keeps_jobs: bool = True
    """It can hold the database's own topics. If not, they stay in the data folder, and `last_stamp`, `trim` and
    empty writes are never asked of it."""
    refusals: Callable[[Messages], dict[str, Mask]] = lambda messages: {}
    """For each reason, the messages that it cannot hold at any size. No message has two reasons."""
    distance: Callable[[int, int], int] = _difference  # Roughly how many messages lie between two offsets.
